"""Reading given transitions from a buffer that has SB3's arrays, flat or by key."""

from typing import NamedTuple, TypeVar, cast

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.envs.vec.normalization import normalized_batch

Column = TypeVar("Column", bound=Observations)
_ONE = np.ones((), np.float32)  # NumPy would convert a Python number at every call.


class Rows(NamedTuple):
    """Transitions, normalised as SB3 does. The last three fields are ``(batch,)``, but one-step ``discounts`` is a float."""

    obs: Observations
    actions: np.ndarray
    next_obs: Observations
    rewards: np.ndarray
    terminated: np.ndarray
    discounts: np.ndarray | float


def take_transitions(column: Column, indices: np.ndarray) -> Column:
    """The entries of a buffer's array, or of its dict of them, at ``position * n_envs + env``."""
    if isinstance(column, dict):
        return cast(Column, {key: _take_rows(each, indices) for key, each in column.items()})
    return cast(Column, _take_rows(column, indices))


def _take_rows(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return column.reshape(-1, *column.shape[2:]).take(indices, axis=0)


def spans_of(
    buffer: ReplayBuffer, indices: np.ndarray, n_steps: int, ends: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of ``n_steps`` consecutive transitions from each of ``indices``, ``(batch, n_steps)``.

    The second result, ``(batch,)``, counts those after the first that are stored and still belong to its episode.

    :param ends: The episode ends to use in place of the buffer's ``dones``.
    """
    ends = buffer.dones if ends is None else ends
    spans = (indices[:, None] + np.arange(n_steps) * buffer.n_envs) % buffer.dones.size
    is_last = (ends.take(spans) != 0) | (spans // buffer.n_envs == (buffer.pos - 1) % buffer.buffer_size)
    is_last[:, -1] = True
    return spans, is_last.argmax(axis=1)


def read_rows(buffer: ReplayBuffer, indices: np.ndarray, normalizer: VecNormalize | None, n_steps: int, gamma: float) -> Rows:
    """The transitions at ``position * n_envs + env``, each over ``n_steps`` or to the end of its episode or of the data."""
    if n_steps == 1:
        lasts = indices
        rewards = buffer._normalize_reward(buffer.rewards.take(indices), normalizer)
        discounts: np.ndarray | float = gamma
    else:
        spans, n_further = spans_of(buffer, indices, n_steps)
        powers = gamma ** np.arange(n_steps + 1, dtype=np.float32)
        each_reward = buffer._normalize_reward(buffer.rewards.take(spans), normalizer)
        rewards = (each_reward * powers[:-1] * (np.arange(n_steps) <= n_further[:, None])).sum(axis=1)
        lasts = spans[np.arange(len(spans)), n_further]
        discounts = powers[n_further + 1]
    return Rows(
        normalized_batch(normalizer, take_transitions(buffer.observations, indices)),
        _take_rows(buffer.actions, indices),
        normalized_batch(normalizer, take_transitions(buffer.next_observations, lasts)),
        rewards,
        buffer.dones.take(lasts) * (_ONE - buffer.timeouts.take(lasts)),
        discounts,
    )
