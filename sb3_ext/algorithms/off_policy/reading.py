"""Reading given transitions from a buffer that has SB3's arrays, flat or by key."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize


class Rows(NamedTuple):
    """Normalised as SB3 does. The last three are ``(batch,)``, and a discount of one step is just a number."""

    obs: Any
    actions: np.ndarray
    next_obs: Any
    rewards: np.ndarray
    terminated: np.ndarray
    discounts: Any


def _take(column: Any, indices: np.ndarray) -> Any:
    if isinstance(column, dict):
        return {key: _take(each, indices) for key, each in column.items()}
    return column.reshape(-1, *column.shape[2:]).take(indices, axis=0)


def read_rows(buffer: ReplayBuffer, indices: np.ndarray, normalizer: VecNormalize | None, n_steps: int, gamma: float) -> Rows:
    """The transitions at ``position * n_envs + env``, each over ``n_steps`` or to the end of its episode or of the data."""
    if n_steps == 1:
        lasts, rewards, discounts = indices, buffer._normalize_reward(buffer.rewards.take(indices), normalizer), gamma
    else:
        spans = (indices[:, None] + np.arange(n_steps) * buffer.n_envs) % buffer.dones.size
        is_last = (buffer.dones.take(spans) != 0) | (spans // buffer.n_envs == (buffer.pos - 1) % buffer.buffer_size)
        is_last[:, -1] = True
        n_further, powers = is_last.argmax(axis=1), gamma ** np.arange(n_steps + 1, dtype=np.float32)
        each_reward = buffer._normalize_reward(buffer.rewards.take(spans), normalizer)
        rewards = (each_reward * powers[:-1] * (np.arange(n_steps) <= n_further[:, None])).sum(axis=1)
        lasts, discounts = spans[np.arange(len(spans)), n_further], powers[n_further + 1]
    return Rows(
        buffer._normalize_obs(_take(buffer.observations, indices), normalizer),
        _take(buffer.actions, indices),
        buffer._normalize_obs(_take(buffer.next_observations, lasts), normalizer),
        rewards,
        buffer.dones.take(lasts) * (1 - buffer.timeouts.take(lasts)),
        discounts,
    )
