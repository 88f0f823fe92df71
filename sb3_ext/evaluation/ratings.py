"""Ratings from a table of games, under the model of Bradley and Terry (1952)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ext.envs.catalog import install_hint

_ELO_SCALE = 400 / math.log(10)
_PRIOR_GAMES = 0.5
"""Each pair starts with so many wins for either, which keeps the rating of one who never lost finite."""
_N_RESAMPLES = 500


class Rating(NamedTuple):
    """On Elo's scale, where 400 points are odds of ten to one, with a 95% interval. The mean rating is 0."""

    elo: float
    low: float | None
    high: float | None


def rate(outcomes: Sequence[Sequence[Sequence[int]]]) -> list[Rating]:
    """A rating for each player. A draw is half a win for both, and the intervals resample the games of each cell.

    :param outcomes: For each row's player against each column's, the games as 1, 0 or -1. The diagonal is not read.
    """
    try:
        import choix
        from scipy import stats
    except ImportError as error:
        raise ImportError(f"Ratings need choix, which cannot be imported ({error}). {install_hint('multiagent')}") from error
    n_players = len(outcomes)
    rows, columns = np.nonzero(~np.eye(n_players, dtype=bool))
    points = [(np.array(outcomes[row][column]) + 1) / 2 for row, column in zip(rows.tolist(), columns.tolist(), strict=True)]

    def elos(*cells: np.ndarray) -> np.ndarray:
        wins = np.zeros((n_players, n_players))
        wins[rows, columns] += [cell.sum() + _PRIOR_GAMES for cell in cells]
        wins[columns, rows] += [(1 - cell).sum() for cell in cells]
        return _ELO_SCALE * choix.ilsr_pairwise_dense(wins, max_iter=10_000, tol=1e-6)

    estimates = elos(*points)
    if min(map(len, points)) < 2:
        return [Rating(elo, None, None) for elo in estimates.tolist()]
    resampled = stats.bootstrap(points, elos, n_resamples=_N_RESAMPLES, vectorized=False, method="percentile", rng=0)
    return list(map(Rating, estimates.tolist(), *np.array(resampled.confidence_interval).tolist()))
