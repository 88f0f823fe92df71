"""Merging the running statistics, such as ``VecNormalize``'s, that each rank updates from its own data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd


class Moments(NamedTuple):
    """A snapshot of a ``RunningMeanStd``."""

    mean: np.ndarray
    var: np.ndarray
    size: float

    @classmethod
    def of(cls, running: RunningMeanStd) -> "Moments":
        """Copy the statistics of ``running``, in float64."""
        return cls(np.array(running.mean, np.float64), np.array(running.var, np.float64), float(running.count))

    def put(self, running: RunningMeanStd) -> None:
        """Overwrite the statistics of ``running`` with this snapshot."""
        running.mean, running.var, running.count = self


def merged(start: Moments, every_rank: Sequence[Moments]) -> Moments:
    """The moments of all ranks' data, in which the data behind their common ``start`` counts once."""
    grown = [own for own in every_rank if own.size != start.size]
    if not grown:
        return start
    # Sums are taken about the mean at the start, where they do not cancel.
    count = start.size + sum(own.size - start.size for own in grown)
    shift = sum(own.size * (own.mean - start.mean) for own in grown) / count
    squares = start.size * start.var
    squares = squares + sum(own.size * (own.var + (own.mean - start.mean) ** 2) - squares for own in grown)
    return Moments(start.mean + shift, np.maximum(squares / count - shift**2, 0.0), count)
