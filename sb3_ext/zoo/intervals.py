"""The interquartile mean over runs, and its bootstrap interval (Agarwal et al., 2021)."""

import numpy as np

CONFIDENCE = 0.95
_N_RESAMPLES = 2000


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis without its lowest and its highest quarter, each rounded down."""
    cut = len(values) // 4
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """The percentile interval of ``interquartile_mean``, ``(2, ...)``, for ``values`` of ``(n_runs, ...)``."""
    resamples = np.random.default_rng(0).integers(len(values), size=(_N_RESAMPLES, len(values)))
    means = [interquartile_mean(values[runs]) for runs in resamples]
    return np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
