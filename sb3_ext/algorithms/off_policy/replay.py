"""Reading SB3's replay buffers as arrays for the kernels, and knowing their size before they are made."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.support import why_not_unaltered

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Transitions(NamedTuple):
    """A minibatch in float32. The last two are ``(batch,)``, and ``discounts`` is 0 where an episode terminated."""

    features: np.ndarray
    actions: np.ndarray
    next_features: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray


def sample_transitions(buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Transitions:
    """What ``buffer.sample`` would give, from the same random numbers. Only SB3's plain buffer is read directly."""
    if why_not_unaltered(buffer, (ReplayBuffer,)) or buffer.optimize_memory_usage:
        batch = buffer.sample(batch_size, env=normalizer)
        obs, actions, next_obs, dones, rewards = map(_array, batch[:5])
        discounts = gamma if getattr(batch, "discounts", None) is None else _array(batch.discounts)
    else:
        where = np.random.randint(0, buffer.size(), batch_size), np.random.randint(0, buffer.n_envs, batch_size)
        obs, next_obs = (
            buffer._normalize_obs(each[where], normalizer) for each in (buffer.observations, buffer.next_observations)
        )
        actions, rewards = buffer.actions[where], buffer._normalize_reward(buffer.rewards[where], normalizer)
        dones, discounts = buffer.dones[where] * (1 - buffer.timeouts[where]), gamma
    n_rows, space = len(actions), buffer.observation_space
    return Transitions(
        flat_features(obs, space, n_rows),
        actions.astype(np.float32, copy=False),
        flat_features(next_obs, space, n_rows),
        rewards.astype(np.float32, copy=False).reshape(n_rows),
        ((1 - dones) * discounts).astype(np.float32, copy=False).reshape(n_rows),
    )


def _array(tensors: Any) -> Any:
    return {key: _array(each) for key, each in tensors.items()} if isinstance(tensors, dict) else tensors.cpu().numpy()


def check_normalizer(normalizer: VecNormalize | None, observation_space: spaces.Space) -> None:
    """A replay buffer stores what the normaliser was given, so nothing may reshape observations after it."""
    if normalizer is not None and get_obs_shape(normalizer.observation_space) != get_obs_shape(observation_space):
        raise ValueError(
            "A replay buffer cannot store observations that are stacked or transposed outside VecNormalize. "
            "Wrap each env in gymnasium.wrappers.FrameStackObservation instead, or do not normalise."
        )


def _bytes_of(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_bytes_of, space.values()))
    return math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize


def bytes_per_transition(observation_space: spaces.Space, action_space: spaces.Space, stores_next_obs: bool) -> int:
    """What SB3's buffers take for the observations, the action, the reward and the two flags."""
    return (1 + stores_next_obs) * _bytes_of(observation_space) + 4 * math.prod(action_space.shape or ()) + 12


def available_memory() -> int:
    """The bytes that this process can still expect to get. A container may be held to less than the machine has."""
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):
            pass  # No such control group, or no limit.
    return min(limits)
