"""Ratings from a table of games, under the model of Bradley and Terry (1952)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ext.envs.catalog import install_hint

_ELO_SCALE = 400 / math.log(10)
_PRIOR_GAMES = 0.5
"""Each player starts with this many wins against every other, so that an unbeaten player's rating is finite."""
_N_RESAMPLES = 500


class Rating(NamedTuple):
    """An Elo rating with its 95% bootstrap interval. 400 points are odds of ten to one, and the mean rating is 0."""

    elo: float
    low: float | None
    high: float | None


def rate(outcomes: Sequence[Sequence[Sequence[int]]]) -> list[Rating]:
    """A rating for each player. A draw is half a win for both, and the intervals resample the games of each cell.

    :param outcomes: ``outcomes[i][j]`` lists the games of player ``i`` against player ``j``, as 1 for a win, 0 for a draw and
        -1 for a loss. The diagonal is not read.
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
