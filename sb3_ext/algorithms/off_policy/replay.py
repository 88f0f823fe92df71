"""Reading SB3's replay buffers as arrays for the kernels."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.algorithms.off_policy.reading import read_rows
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.support import why_not_unaltered
from sb3_ext.base.batches import map_entries

STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
KNOWN_BUFFERS = (*STOCK_BUFFERS, PrioritizedReplayBuffer)


class Transitions(NamedTuple):
    """A minibatch in float32. All after the first three are ``(batch,)``, and a prioritized buffer adds the last two.

    :param discounts: 0 where an episode terminated.
    """

    features: np.ndarray
    actions: np.ndarray
    next_features: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    weights: np.ndarray | None
    indices: np.ndarray | None


def sample_transitions(buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Transitions:
    """What ``buffer.sample`` would give, from the same random numbers. Only buffers of known types are read directly."""
    weights = indices = None
    if why_not_unaltered(buffer, KNOWN_BUFFERS) or buffer.optimize_memory_usage:
        batch: Any = buffer.sample(batch_size, env=normalizer)
        obs, actions, next_obs, terminated, rewards = (
            _array(getattr(batch, name)) for name in ReplayBufferSamples._fields[:5]
        )
        discounts = gamma if getattr(batch, "discounts", None) is None else _array(batch.discounts)
        if isinstance(buffer, PrioritizedReplayBuffer):
            weights, indices = _array(batch.weights).astype(np.float32).reshape(len(actions)), batch.indices
    else:
        if isinstance(buffer, PrioritizedReplayBuffer):
            indices, weights = buffer._draw(batch_size)
        n_steps = getattr(buffer, "n_steps", 1)
        rows = _draw_uniformly(buffer, batch_size) if indices is None else indices
        gamma = gamma if n_steps == 1 else buffer.gamma  # type: ignore[attr-defined]
        obs, actions, next_obs, rewards, terminated, discounts = read_rows(buffer, rows, normalizer, n_steps, gamma)
    n_rows, space = len(actions), buffer.observation_space
    return Transitions(
        flat_features(obs, space, n_rows),
        actions.astype(np.float32, copy=False),
        flat_features(next_obs, space, n_rows),
        rewards.astype(np.float32, copy=False).reshape(n_rows),
        ((1 - terminated) * discounts).astype(np.float32, copy=False).reshape(n_rows),
        weights,
        indices,
    )


def _draw_uniformly(buffer: ReplayBuffer, batch_size: int) -> np.ndarray:
    positions = np.random.randint(0, buffer.size(), batch_size)
    # A choice among one env takes no random number.
    return positions if buffer.n_envs == 1 else positions * buffer.n_envs + np.random.randint(0, buffer.n_envs, batch_size)


def _array(tensors: Any) -> Any:
    return map_entries(lambda tensor: tensor.cpu().numpy(), tensors)
