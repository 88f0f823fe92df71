"""The statistics over runs, against their definitions and SciPy's."""

import itertools

import numpy as np
import pytest
from scipy import stats

from sb3_ext.zoo.analysis.intervals import (
    bootstrap_interval,
    improvement_interval,
    interquartile_mean,
    probability_of_improvement,
)
from sb3_ext.zoo.analysis.variants import improvements


@pytest.mark.parametrize("n_runs", [1, 3, 4, 7, 10])
def test_the_interquartile_mean_is_scipys_trimmed_mean(n_runs):
    values = np.random.default_rng(n_runs).normal(size=(n_runs, 5))
    np.testing.assert_allclose(interquartile_mean(values), stats.trim_mean(values, 0.25))


def test_the_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).exponential(size=20)
    expected = stats.bootstrap((values,), lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=1)
    np.testing.assert_allclose(bootstrap_interval(values), expected.confidence_interval, atol=0.3 * expected.standard_error)


def tasks_with_ties(seed):
    """Of different scales and numbers of runs, which would show if runs were pooled over tasks."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(5, 12, size=(3, 2))
    return [(10**task * rng.integers(1, 7, n), 10**task * rng.integers(0, 6, m)) for task, (n, m) in enumerate(sizes)]


def mann_whitney(*samples, axis=-1):
    """The mean over tasks of U / (n m), as rliable defines the probability. ``samples`` alternate between the variants."""
    pairs = zip(samples[::2], samples[1::2], strict=True)
    shares = [stats.mannwhitneyu(x, y, axis=axis, method="asymptotic")[0] / (x.shape[axis] * y.shape[axis]) for x, y in pairs]
    return np.mean(shares, axis=0)


@pytest.mark.parametrize("seed", range(5))
def test_the_probability_of_improvement_counts_pairs_of_runs_within_each_task(seed):
    tasks = tasks_with_ties(seed)
    counted = [[1 if x > y else 0.5 if x == y else 0 for x, y in itertools.product(*pair)] for pair in tasks]
    assert probability_of_improvement(tasks) == pytest.approx(np.mean([np.mean(wins) for wins in counted]))
    assert probability_of_improvement(tasks) == pytest.approx(mann_whitney(*itertools.chain(*tasks)))


@pytest.mark.parametrize("seed", range(2))
def test_its_interval_is_scipys_bootstrap_of_each_variant_on_each_task(seed):
    tasks = tasks_with_ties(seed)
    expected = stats.bootstrap(list(itertools.chain(*tasks)), mann_whitney, method="percentile", n_resamples=5000, rng=1)
    np.testing.assert_allclose(improvement_interval(tasks), expected.confidence_interval, atol=0.25 * expected.standard_error)


def test_variants_are_compared_on_the_tasks_that_they_share_with_the_likelier_winner_first():
    scores = {("a", 1): [1, 3], ("b", 1): [2, 4], ("a", 2): [9, 9], ("c", 3): [0, 1], ("single", 1): [5]}
    (found,) = improvements(scores)
    assert found == ("b", "a", 1, 0.75, (0, 1))
