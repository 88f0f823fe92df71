"""Minibatches from SB3's replay buffers, for either back end."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.core.overrides import acting_type
from sb3_ext.envs.vec.infos import LAST_OBSERVATION_KEY, TIMEOUT_KEY
from sb3_ext.envs.vec.normalization import normalizes_as_stock
from sb3_ext.nn.features import flat_features
from sb3_ext.nn.kernels.replay import Standardising, gather_transitions, store_transitions
from sb3_ext.nn.ops import NetworkInput, Value, to_numpy
from sb3_ext.nn.support import why_not_unaltered
from sb3_ext.spaces.batches import map_entries
from sb3_ext.training.off_policy.hindsight import read_with_hindsight
from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.reading import read_rows

STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
KNOWN_BUFFERS = (*STOCK_BUFFERS, PrioritizedReplayBuffer)
_READ_DIRECTLY = (*KNOWN_BUFFERS, HerReplayBuffer)


class Batch(NamedTuple):
    """Transitions from the replay buffer, normalised as the env's are now. Continuous actions lie in ``[-1, 1]``.

    :param rewards: ``(batch, 1)``. With n-step returns, their discounted sum.
    :param discounts: The factors for the next values in a TD target, ``(batch, 1)``. They are 0 where an episode terminated.
    :param weights: A prioritized buffer's importance weights, ``(batch, 1)``.
    :param indices: The indices of the transitions in a prioritized buffer, ``(batch,)``.
    """

    observations: NetworkInput
    actions: Value
    next_observations: NetworkInput
    rewards: Value
    discounts: Value
    weights: Value | None = None
    indices: np.ndarray | None = None


def takes_plain_steps(buffer: ReplayBuffer) -> bool:
    """Whether ``add_plain_step`` does what the buffer's own ``add`` does."""
    is_known = type(buffer) in KNOWN_BUFFERS or acting_type(buffer) is PrioritizedReplayBuffer
    return is_known and not buffer.optimize_memory_usage and "add" not in vars(buffer)


def is_plain(buffer: ReplayBuffer) -> bool:
    """Whether ``buffer`` is a stock ``ReplayBuffer`` of vectors, as ``try_to_add_usual_step`` and ``sample_plain`` need."""
    is_stock = why_not_unaltered(buffer, [ReplayBuffer]) is None
    return is_stock and not buffer.optimize_memory_usage and _holds_vectors(buffer)


def add_plain_step(
    buffer: ReplayBuffer,
    obs: np.ndarray,
    next_obs: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    infos: Sequence[Mapping[str, object]],
) -> None:
    """Store a step of flat observations as SB3's loop does, without the copies that it makes on the way."""
    position = buffer.pos
    shape = buffer.observations.shape[1:]
    buffer.observations[position] = obs.reshape(shape)
    buffer.next_observations[position] = next_obs.reshape(shape)
    buffer.actions[position] = actions.reshape(buffer.n_envs, buffer.action_dim)
    buffer.rewards[position] = rewards
    buffer.dones[position] = dones
    buffer.timeouts[position] = 0
    for env, info in enumerate(infos):
        if info.get(TIMEOUT_KEY) and buffer.handle_timeout_termination:
            buffer.timeouts[position, env] = 1
        if info.get(LAST_OBSERVATION_KEY) is not None and dones[env]:
            buffer.next_observations[position, env] = info[LAST_OBSERVATION_KEY]
    buffer.pos = (position + 1) % buffer.buffer_size
    buffer.full = buffer.full or buffer.pos == 0
    if type(buffer) is not ReplayBuffer and isinstance(buffer, PrioritizedReplayBuffer):  # isinstance is slow on an ABC.
        buffer._set_to_largest(position * buffer.n_envs, (position + 1) * buffer.n_envs)


def try_to_add_usual_step(
    buffer: ReplayBuffer,
    obs: np.ndarray,
    next_obs: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    infos: Sequence[Mapping[str, object]],
) -> bool:
    """``add_plain_step`` as one kernel call, for a buffer that ``is_plain``.

    :return: False if the step ends an episode or is not finite. The caller must then store it another way.
    """
    if True in dones.tolist():
        return False
    for info in infos:
        if info.get(TIMEOUT_KEY) or LAST_OBSERVATION_KEY in info:
            return False
    stored = (buffer.observations, buffer.actions, buffer.next_observations, buffer.rewards, buffer.dones, buffer.timeouts)
    if not store_transitions(buffer.pos, obs, actions.reshape(len(dones), -1), next_obs, rewards, *stored):
        return False
    buffer.pos = (buffer.pos + 1) % buffer.buffer_size
    buffer.full = buffer.full or buffer.pos == 0
    return True


def sample_tensors(buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Batch:
    """A batch for the torch back end."""
    samples = buffer.sample(batch_size, env=normalizer)
    own_discounts = getattr(samples, "discounts", None)
    discounts = (1 - samples.dones) * (gamma if own_discounts is None else own_discounts)
    batch = Batch(samples.observations, samples.actions, samples.next_observations, samples.rewards, discounts)
    if not isinstance(buffer, PrioritizedReplayBuffer):
        return batch
    return batch._replace(weights=samples.weights.reshape(-1, 1), indices=samples.indices)  # type: ignore[attr-defined]


def sample_plain(buffer: ReplayBuffer, batch_size: int, gamma: float) -> Batch:
    """What ``sample_arrays`` gives without a normaliser, from a buffer that ``is_plain``."""
    return Batch(*_gather(buffer, draw_uniformly(buffer, batch_size), gamma))


def sample_arrays(
    buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float, space: spaces.Space | None = None
) -> Batch:
    """A batch for the tuned back end, from the same random numbers. Only buffers of known types are read directly.

    :param space: The policy's observation space, whose keys may be in another order than those of a loaded buffer.
    """
    space = buffer.observation_space if space is None else space
    if why_not_unaltered(buffer, _READ_DIRECTLY) or buffer.optimize_memory_usage:
        return _as_arrays(sample_tensors(buffer, batch_size, normalizer, gamma), space)
    weights = None
    indices = None
    if isinstance(buffer, HerReplayBuffer):
        rows = read_with_hindsight(buffer, batch_size, normalizer, gamma)
    else:
        if isinstance(buffer, PrioritizedReplayBuffer):
            indices, flat_weights = buffer._draw(batch_size)
            weights = flat_weights[:, None]
        drawn = draw_uniformly(buffer, batch_size) if indices is None else indices
        n_steps = getattr(buffer, "n_steps", 1)
        discount = gamma if n_steps == 1 else float(vars(buffer)["gamma"])
        if _holds_vectors(buffer) and _changes_only_vectors(normalizer, buffer):
            return Batch(*_gather(buffer, drawn, discount, n_steps, _standardising(normalizer)), weights, indices)
        rows = read_rows(buffer, drawn, normalizer, n_steps, discount)
    return Batch(
        flat_features(rows.obs, space, batch_size),
        rows.actions.astype(np.float32, copy=False),
        flat_features(rows.next_obs, space, batch_size),
        rows.rewards.astype(np.float32, copy=False)[:, None],
        ((1 - rows.terminated) * rows.discounts).astype(np.float32, copy=False)[:, None],
        weights,
        indices,
    )


def _holds_vectors(buffer: ReplayBuffer) -> bool:
    """Whether ``_gather`` can read ``buffer``. Kernels check no bounds, so its arrays must have their original shapes."""
    if type(buffer.observation_space) is not spaces.Box or len(buffer.obs_shape) != 1:
        return False
    layout = (buffer.buffer_size, buffer.n_envs)
    return (
        buffer.observations.dtype.char in "fd"
        and buffer.actions.dtype.char in "flq"
        and buffer.observations.shape == buffer.next_observations.shape
        and buffer.observations.shape[:-1] == buffer.actions.shape[:-1] == layout
        and buffer.rewards.shape == buffer.dones.shape == buffer.timeouts.shape == layout
    )


def _changes_only_vectors(normalizer: VecNormalize | None, buffer: ReplayBuffer) -> bool:
    """Whether ``_gather`` can do all that the normaliser does."""
    if normalizer is None:
        return True
    if not normalizes_as_stock(normalizer) or normalizer.norm_reward or not normalizer.norm_obs:
        return False
    moments = normalizer.obs_rms
    return not isinstance(moments, dict) and moments.mean.shape == moments.var.shape == buffer.observations.shape[2:]


def _standardising(normalizer: VecNormalize | None) -> Standardising | None:
    if normalizer is None:
        return None
    moments = cast(RunningMeanStd, normalizer.obs_rms)
    return moments.mean, (moments.var + normalizer.epsilon) ** -0.5, float(normalizer.clip_obs)


def _gather(
    buffer: ReplayBuffer, indices: np.ndarray, gamma: float, n_steps: int = 1, standardising: Standardising | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A ``Batch``'s first five fields in one call. NumPy's twenty calls would outlast a narrow network's forward pass."""
    n_rows = len(indices)
    observations = np.empty((n_rows, buffer.observations.shape[2]), np.float32)
    actions = np.empty((n_rows, buffer.actions.shape[2]), np.float32)
    rewards = np.empty((n_rows, 1), np.float32)
    fields = (observations, actions, np.empty(observations.shape, np.float32), rewards, np.empty(rewards.shape, np.float32))
    stored = (buffer.observations, buffer.actions, buffer.next_observations, buffer.rewards, buffer.dones, buffer.timeouts)
    newest = (buffer.pos - 1) % buffer.buffer_size
    gather_transitions(indices, gamma, n_steps, newest, standardising, *stored, *fields)
    return fields


def draw_uniformly(buffer: ReplayBuffer, batch_size: int) -> np.ndarray:
    """Draw indices ``position * n_envs + env`` uniformly, from the random numbers that SB3 would use."""
    positions = np.random.randint(0, buffer.size(), batch_size)
    # A choice among one env takes no random number.
    return positions if buffer.n_envs == 1 else positions * buffer.n_envs + np.random.randint(0, buffer.n_envs, batch_size)


def _as_arrays(batch: Batch, space: spaces.Space) -> Batch:
    n_rows = len(batch.actions)

    def features(observations: NetworkInput) -> np.ndarray:
        return flat_features(map_entries(to_numpy, observations), space, n_rows)

    def matrix(value: Value) -> np.ndarray:
        return to_numpy(value).astype(np.float32).reshape(n_rows, -1)

    return Batch(
        features(batch.observations),
        matrix(batch.actions),
        features(batch.next_observations),
        matrix(batch.rewards),
        matrix(batch.discounts),
        None if batch.weights is None else matrix(batch.weights),
        batch.indices,
    )
