"""The observations of central critics, stored once for each env step however many agents read them."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.nn.features import flat_features
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.parts import Part
from sb3_ext.spaces.policy_spaces import ObservationAdapter

CENTRAL_ROW = "_central_row"
"""The extra key of a learner's observation that holds the step's row index in the ``CentralTable``."""
ROW_SPACE = spaces.Box(0, np.iinfo(np.int32).max, (1,), np.int32)


class CentralTable:
    """The central observations of one rollout: a ``part`` of the joint observation, as an image or a flat vector.

    :param keeps_axes: Treat any Box with several axes as an image, for a features extractor to read.
    """

    def __init__(self, part: Part, keeps_axes: bool = False) -> None:
        self._part = part
        self._adapter = ObservationAdapter(part.space)
        has_axes = isinstance(part.space, spaces.Box) and len(part.space.shape) > 1
        self.is_image = has_axes if keeps_axes else is_image_space(part.space)
        self.space = part.space if self.is_image else spaces.Box(-np.inf, np.inf, (spaces.flatdim(part.space),))
        self.entries = np.empty((0, *(self.space.shape or ())), self.space.dtype)
        self._n_rows = 0

    def clear(self, n_expected: int) -> None:
        """Begin a rollout, with room for ``n_expected`` rows."""
        self._n_rows = 0
        self._reserve(n_expected)

    def _reserve(self, n_rows: int) -> None:
        if n_rows > len(self.entries):
            larger = np.empty((n_rows, *self.entries.shape[1:]), self.entries.dtype)
            larger[: self._n_rows] = self.entries[: self._n_rows]
            self.entries = larger

    def add(self, obs: Observations, is_kept: bool = True) -> np.ndarray:
        """Store a batch of joint observations, and return their row indices, ``(batch, 1)``.

        :param is_kept: If false, the next batch overwrites these rows.
        """
        return self.add_entries(self.entries_of(obs), is_kept)

    def entries_of(self, obs: Observations) -> np.ndarray:
        """What the critics read of a batch of joint observations."""
        own = self._part.take(obs)
        return own if self.is_image else flat_features(self._adapter.to_policy(own), self._adapter.space, count_rows(obs))

    def add_entries(self, entries: np.ndarray, is_kept: bool = True) -> np.ndarray:
        """Like ``add``, for a result of ``entries_of`` or for entries of an earlier rollout."""
        start = self._n_rows
        stop = start + len(entries)
        self._reserve(stop)
        self.entries[start:stop] = entries
        if is_kept:
            self._n_rows = stop
        return np.arange(start, stop, dtype=np.int32)[:, None]
