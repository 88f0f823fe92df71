"""Running normalisation of observations and rewards, with the formulas of SB3's ``VecNormalize``.

A batch with a NaN or an infinity in it never enters the statistics, and such entries come out as NaN, where
clipping would have hidden them.
"""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel


@helper
def _merged(mean: float, var: float, count: float, batch_mean: float, squares: float, n: int) -> tuple[float, float]:
    """The mean and variance after ``n`` more values (Chan's update). ``squares`` is their sum of squared deviations."""
    shift = batch_mean - mean
    both = count + n
    return mean + shift * n / both, (var * count + squares + shift * shift * count * n / both) / both


@helper
def scaled_and_clipped(value: float, scale: float, clip: float) -> float:
    return min(max(value * scale, -clip), clip) if math.isfinite(value) else math.nan


@kernel
def normalize_observations(
    batch: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    normalized: np.ndarray,
    count: float,
    update: bool,
    epsilon: float,
    clip: float,
) -> float:
    """Standardise ``batch``, ``(n, size)``, and return the new count. With ``update``, add it to the statistics first."""
    n, size = batch.shape
    for i in range(n):
        for k in range(size):
            update &= math.isfinite(batch[i, k])
    for k in range(size):
        if update:
            batch_mean = squares = 0.0
            for i in range(n):
                batch_mean += batch[i, k]
            batch_mean /= n
            for i in range(n):
                squares += (batch[i, k] - batch_mean) ** 2
            mean[k], var[k] = _merged(mean[k], var[k], count, batch_mean, squares, n)
        scale = 1.0 / math.sqrt(var[k] + epsilon)
        for i in range(n):
            normalized[i, k] = scaled_and_clipped(batch[i, k] - mean[k], scale, clip)
    return count + n if update else count


@kernel
def normalize_rewards(
    rewards: np.ndarray,
    ended: np.ndarray,
    returns: np.ndarray,
    mean: float,
    var: float,
    count: float,
    update: bool,
    gamma: float,
    epsilon: float,
    clip: float,
    normalized: np.ndarray,
) -> tuple[float, float, float]:
    """Divide ``rewards``, ``(n,)``, by the standard deviation of the discounted ``returns``, which are updated in place.

    :return: The new mean, variance and count of the returns.
    """
    n = len(rewards)
    for i in range(n):
        update &= math.isfinite(rewards[i])
    if update:
        batch_mean = squares = 0.0
        for i in range(n):
            returns[i] = returns[i] * gamma + rewards[i]
            batch_mean += returns[i] / n
        for i in range(n):
            squares += (returns[i] - batch_mean) ** 2
        mean, var = _merged(mean, var, count, batch_mean, squares, n)
        count += n
    scale = 1.0 / math.sqrt(var + epsilon)
    for i in range(n):
        normalized[i] = scaled_and_clipped(rewards[i], scale, clip)
        if ended[i]:
            returns[i] = 0.0
    return mean, var, count


@kernel
def running_returns(rewards: np.ndarray, starts: np.ndarray, gamma: float, carried: np.ndarray, returns: np.ndarray) -> None:
    """Fill ``returns``, ``(n_steps, n_envs)``, with ``R = gamma * R + reward``, where ``R`` restarts from 0 at ``starts``.

    :param carried: Each env's ``R`` from the previous call, updated in place.
    """
    for step in range(rewards.shape[0]):
        for env in range(rewards.shape[1]):
            carried[env] = (0.0 if starts[step, env] else gamma * carried[env]) + rewards[step, env]
            returns[step, env] = carried[env]
