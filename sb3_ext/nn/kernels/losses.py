"""The losses of ``nn.losses`` with their gradients, and generalised advantage estimation.

The first argument of a loss holds a minibatch's predictions. ``rows`` holds the minibatch's indices into the other
arrays, which cover the whole rollout. The gradient at the predictions goes into the last argument.
"""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel


@helper
def _standardiser(advantages: np.ndarray, rows: np.ndarray, standardise: bool) -> tuple[float, float]:
    if not standardise or len(rows) < 2:
        return 0.0, 1.0
    mean = squares = 0.0
    for row in rows:
        mean += advantages[row]
    mean /= len(rows)
    for row in rows:
        squares += (advantages[row] - mean) ** 2
    return mean, 1.0 / (math.sqrt(squares / (len(rows) - 1)) + 1e-8)


@kernel
def policy_gradient_loss(
    log_probs: np.ndarray, advantages: np.ndarray, rows: np.ndarray, standardise: bool, d_log_probs: np.ndarray
) -> float:
    """A2C's policy loss."""
    mean, scale = _standardiser(advantages, rows, standardise)
    loss = 0.0
    for i in range(len(rows)):
        weight = -(advantages[rows[i]] - mean) * scale / len(rows)
        d_log_probs[i] = weight
        loss += weight * log_probs[i]
    return loss


@kernel
def clipped_surrogate_loss(
    log_probs: np.ndarray,
    old_log_probs: np.ndarray,
    advantages: np.ndarray,
    rows: np.ndarray,
    standardise: bool,
    clip_range: float,
    d_log_probs: np.ndarray,
) -> tuple[float, float, float]:
    """PPO's policy loss, the approximate KL divergence, and the clip fraction."""
    mean, scale = _standardiser(advantages, rows, standardise)
    share = 1.0 / len(rows)
    loss = divergence = n_clipped = 0.0
    for i in range(len(rows)):
        weight = -(advantages[rows[i]] - mean) * scale * share
        log_ratio = log_probs[i] - old_log_probs[rows[i]]
        ratio = math.exp(log_ratio)
        free = weight * ratio
        clipped = weight * min(max(ratio, 1.0 - clip_range), 1.0 + clip_range)
        # A NaN fails this test, and so reaches the loss.
        is_held = clipped > free
        loss += clipped if is_held else free
        d_log_probs[i] = 0.0 if is_held else free
        divergence += ratio - 1.0 - log_ratio
        n_clipped += abs(ratio - 1.0) > clip_range
    return loss, divergence * share, n_clipped * share


@kernel
def value_loss(
    values: np.ndarray,
    old_values: np.ndarray,
    returns: np.ndarray,
    rows: np.ndarray,
    clip_range: float,
    huber: bool,
    coefficient: float,
    d_values: np.ndarray,
) -> float:
    """The critic's loss on ``values``, ``(batch, 1)``. The gradient is that of ``coefficient`` times the loss."""
    share = 1.0 / len(rows)
    loss = 0.0
    for i in range(len(rows)):
        old = old_values[rows[i]]
        is_held = abs(values[i, 0] - old) > clip_range
        error = (old + math.copysign(clip_range, values[i, 0] - old) if is_held else values[i, 0]) - returns[rows[i]]
        if huber:
            slope = min(max(error, -1.0), 1.0)
            loss += slope * (error - 0.5 * slope)
            d_values[i, 0] = 0.0 if is_held else coefficient * share * slope
        else:
            loss += error * error
            d_values[i, 0] = 0.0 if is_held else 2.0 * coefficient * share * error
    return loss * share


@kernel
def generalised_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    episode_starts: np.ndarray,
    last_values: np.ndarray,
    last_dones: np.ndarray,
    gamma: float,
    gae_lambda: float,
    advantages: np.ndarray,
) -> None:
    """GAE (Schulman et al., 2016). The ``last_`` arrays are ``(n_envs,)``, and the others ``(n_steps, n_envs)``."""
    for env in range(rewards.shape[1]):
        is_last = last_dones[env]
        next_value = last_values[env]
        advantage = 0.0
        for step in range(len(rewards) - 1, -1, -1):
            future = 0.0 if is_last else next_value + gae_lambda * advantage
            advantage = rewards[step, env] + gamma * future - values[step, env]
            advantages[step, env] = advantage
            is_last = episode_starts[step, env] != 0
            next_value = values[step, env]
