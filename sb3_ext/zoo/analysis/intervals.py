"""Statistics over runs, with bootstrap intervals (Agarwal et al., 2021)."""

from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
INTERVAL_NAME = f"{CONFIDENCE:.0%} interval"
_N_RESAMPLES = 2000
_QUANTILES = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)

ScorePair = tuple[np.ndarray, np.ndarray]
"""The scores of two variants on one task, ``(n_runs,)`` and ``(n_other_runs,)``."""


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis without its lowest and its highest quarter, each rounded down."""
    cut = len(values) // 4
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """The percentile interval of ``interquartile_mean``, ``(2, ...)``, for ``values`` of ``(n_runs, ...)``."""
    resamples = np.random.default_rng(0).integers(len(values), size=(_N_RESAMPLES, len(values)))
    means = [interquartile_mean(values[runs]) for runs in resamples]
    return np.quantile(means, _QUANTILES, axis=0)


def _wins(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """``(n_runs, n_other_runs)``: 1 for a higher score, 0 for a lower one, and 1/2 for a tie."""
    return (scores[:, None] > other_scores) + 0.5 * (scores[:, None] == other_scores)


def probability_of_improvement(tasks: Sequence[ScorePair]) -> float:
    """The chance that a run of the first variant scores higher than a run of the second, on a task drawn at random."""
    return float(np.mean([_wins(*pair).mean() for pair in tasks]))


def improvement_interval(tasks: Sequence[ScorePair]) -> np.ndarray:
    """The percentile interval of ``probability_of_improvement``, ``(2,)``, from a bootstrap that is stratified by task."""
    rng = np.random.default_rng(0)
    probabilities = []
    for scores, other_scores in tasks:
        shares = _resampled_shares(len(scores), rng)
        other_shares = _resampled_shares(len(other_scores), rng)
        probabilities.append((shares @ _wins(scores, other_scores) * other_shares).sum(axis=1))
    return np.quantile(np.mean(probabilities, axis=0), _QUANTILES).clip(0, 1)


def _resampled_shares(n_runs: int, rng: np.random.Generator) -> np.ndarray:
    """``(n_resamples, n_runs)``: each run's weight in each resample. A row sums to 1."""
    return rng.multinomial(n_runs, np.full(n_runs, 1 / n_runs), _N_RESAMPLES) / n_runs
