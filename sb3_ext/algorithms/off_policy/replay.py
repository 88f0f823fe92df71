"""Reading SB3's replay buffers as arrays for the kernels, and knowing their size before they are made."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.algorithms.off_policy.reading import read_rows
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.support import why_not_unaltered
from sb3_ext.base.batches import map_entries
from sb3_ext.base.errors import InputError
from sb3_ext.common.sizes import bytes_of

STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
KNOWN_BUFFERS = (*STOCK_BUFFERS, PrioritizedReplayBuffer)
_CONTENTS = ("buffer_size", "pos", "full", "observations", "next_observations", "actions", "rewards", "dones", "timeouts")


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


def fitted_to(own: Any, loaded: Any) -> ReplayBuffer:
    """A loaded buffer, prioritized or not as the model's ``own`` is, and with its settings."""
    is_own_prioritized, is_loaded_prioritized = (isinstance(each, PrioritizedReplayBuffer) for each in (own, loaded))
    if is_own_prioritized and is_loaded_prioritized:
        loaded._follow_settings(own)
    elif is_own_prioritized != is_loaded_prioritized:
        if (
            type(loaded if is_own_prioritized else own) not in STOCK_BUFFERS
            or own.optimize_memory_usage
            or loaded.optimize_memory_usage
        ):
            raise InputError(
                f"A {type(loaded).__name__} cannot become this model's {type(own).__name__}. Build the model as it was."
            )
        vars(own).update({name: vars(loaded)[name] for name in _CONTENTS})
        if is_own_prioritized:
            own._prioritize_all_alike()
        return own
    return loaded


def describe_shape(buffer: Any) -> str:
    """What must be the same for a buffer to serve another model. Its size need not."""
    obs_shape = dict(sorted(buffer.obs_shape.items())) if isinstance(buffer.obs_shape, dict) else buffer.obs_shape
    actions = buffer.action_space if isinstance(buffer.action_space, spaces.Discrete) else buffer.action_space.shape
    return f"observations of {obs_shape} and actions of {actions} from {buffer.n_envs} env(s)"


def _array(tensors: Any) -> Any:
    return map_entries(lambda tensor: tensor.cpu().numpy(), tensors)


def check_normalizer(normalizer: VecNormalize | None, observation_space: spaces.Space) -> None:
    """A replay buffer stores what the normaliser was given, so nothing may reshape observations after it."""
    if normalizer is not None and get_obs_shape(normalizer.observation_space) != get_obs_shape(observation_space):
        raise ValueError(
            "A replay buffer cannot store observations that are stacked or transposed outside VecNormalize. "
            "Wrap each env in gymnasium.wrappers.FrameStackObservation instead, or do not normalise."
        )


def bytes_per_transition(observation_space: spaces.Space, action_space: spaces.Space, stores_next_obs: bool) -> int:
    """What SB3's buffers take for the observations, the action, the reward and the two flags."""
    return (1 + stores_next_obs) * bytes_of(observation_space) + 4 * math.prod(action_space.shape or ()) + 12
