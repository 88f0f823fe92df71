"""Reading SB3's replay buffers, whose arrays are ``(positions, n_envs, ...)``."""

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel


@helper
def _copy_entry(column: np.ndarray, position: int, env: int, rows: np.ndarray, row: int) -> None:
    for index in range(rows.shape[1]):
        rows[row, index] = column[position, env, index]


@kernel
def gather_transitions(
    indices: np.ndarray,
    gamma: float,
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
    """Write the transitions at ``position * n_envs + env`` into the last five arrays, a row each."""
    for row in range(len(indices)):
        position, env = divmod(indices[row], dones.shape[1])
        _copy_entry(stored_observations, position, env, observations, row)
        _copy_entry(stored_actions, position, env, actions, row)
        _copy_entry(stored_next_observations, position, env, next_observations, row)
        rewards[row, 0] = stored_rewards[position, env]
        discounts[row, 0] = gamma * (1 - dones[position, env] * (1 - timeouts[position, env]))


@kernel
def count_open_rows(episode_lengths: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
    """For each column of a ring buffer, write how many rows from its start on have a length of 0."""
    size = len(episode_lengths)
    for env in range(len(counts)):
        count = 0
        while count < size and episode_lengths[(starts[env] + count) % size, env] == 0:
            count += 1
        counts[env] = count
