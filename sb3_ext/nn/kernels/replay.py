"""Reading and writing SB3's replay buffers, whose arrays are ``(positions, n_envs, ...)``."""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel
from sb3_ext.nn.kernels.normalization import scaled_and_clipped

Standardising = tuple[np.ndarray, np.ndarray, float]
"""Each feature's mean, the inverse of its standard deviation, and the bound at which results are clipped."""


@helper
def _copy_entry(column: np.ndarray, position: int, env: int, rows: np.ndarray, row: int) -> None:
    for index in range(rows.shape[1]):
        rows[row, index] = column[position, env, index]


@helper
def _standardise_entry(
    column: np.ndarray, position: int, env: int, standardising: Standardising, rows: np.ndarray, row: int
) -> None:
    means, scales, clip = standardising
    for index in range(rows.shape[1]):
        rows[row, index] = scaled_and_clipped(column[position, env, index] - means[index], scales[index], clip)


@kernel
def gather_transitions(
    indices: np.ndarray,
    gamma: float,
    n_steps: int,
    newest: int,
    standardising: Standardising | None,
    stored_observations: np.ndarray,
    stored_actions: np.ndarray,
    stored_next_observations: np.ndarray,
    stored_rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    observations: np.ndarray,
    actions: np.ndarray,
    next_observations: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
) -> None:
    """Gather n-step transitions into the last five arrays, a row each. An index is ``position * n_envs + env``.

    A transition spans ``n_steps``, unless its episode ends sooner or it reaches the ``newest`` position.
    """
    for row in range(len(indices)):
        first, env = divmod(indices[row], dones.shape[1])
        last = first
        total = np.float64(stored_rewards[first, env])
        discount = gamma
        for _ in range(1, n_steps):
            if dones[last, env] != 0 or last == newest:
                break
            last = (last + 1) % len(dones)
            total += discount * stored_rewards[last, env]
            discount *= gamma
        rewards[row, 0] = total
        discounts[row, 0] = discount * (1 - dones[last, env] * (1 - timeouts[last, env]))
        _copy_entry(stored_actions, first, env, actions, row)
        if standardising is None:
            _copy_entry(stored_observations, first, env, observations, row)
            _copy_entry(stored_next_observations, last, env, next_observations, row)
        else:
            _standardise_entry(stored_observations, first, env, standardising, observations, row)
            _standardise_entry(stored_next_observations, last, env, standardising, next_observations, row)


@kernel
def store_transitions(
    position: int,
    observations: np.ndarray,
    actions: np.ndarray,
    next_observations: np.ndarray,
    rewards: np.ndarray,
    stored_observations: np.ndarray,
    stored_actions: np.ndarray,
    stored_next_observations: np.ndarray,
    stored_rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
) -> bool:
    """Store a step in which no episode ended in the last six arrays.

    :return: False, with nothing written, if the step does not fit them, or a reward or next observation is not finite.
    """
    n_envs, size = stored_observations.shape[1:]
    is_sound = observations.shape == (n_envs, size) and next_observations.shape == (n_envs, size)
    is_sound &= actions.shape == stored_actions.shape[1:] and len(rewards) == n_envs and 0 <= position < len(dones)
    for env in range(n_envs if is_sound else 0):
        is_sound &= math.isfinite(rewards[env])
        for index in range(size):
            is_sound &= math.isfinite(next_observations[env, index])
    if not is_sound:
        return False
    for env in range(n_envs):
        for index in range(size):
            stored_observations[position, env, index] = observations[env, index]
            stored_next_observations[position, env, index] = next_observations[env, index]
        for index in range(actions.shape[1]):
            stored_actions[position, env, index] = actions[env, index]
        stored_rewards[position, env] = rewards[env]
        dones[position, env] = 0.0
        timeouts[position, env] = 0.0
    return True


@kernel
def count_open_rows(episode_lengths: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
    """For each env of a ring buffer, count the consecutive rows from ``starts[env]`` on whose episode length is 0."""
    size = len(episode_lengths)
    for env in range(len(counts)):
        count = 0
        while count < size and episode_lengths[(starts[env] + count) % size, env] == 0:
            count += 1
        counts[env] = count
