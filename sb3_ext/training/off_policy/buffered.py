"""Building, checking and loading an off-policy model's replay buffer."""

import io
import math
import os
import warnings
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.core.checks import check_flag
from sb3_ext.core.errors import InputError
from sb3_ext.core.overrides import overrides
from sb3_ext.core.trust import safe_mode
from sb3_ext.nn.policies.layer_norm import with_layer_norm
from sb3_ext.nn.precision import OffPolicyPrecision, asks_for_bf16
from sb3_ext.persistence.replay_files import BlockedBuffer
from sb3_ext.persistence.vetting import vetted_pickle, vetted_pickle_file
from sb3_ext.spaces.policy_spaces import ActionAdapter, ObservationAdapter, has_start, is_integer_box
from sb3_ext.spaces.sizes import available_memory, bytes_of
from sb3_ext.training.algorithm import Algorithm
from sb3_ext.training.device import choose_device, first_device
from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.replay import STOCK_BUFFERS

_CONTENTS = ("buffer_size", "pos", "full", "observations", "next_observations", "actions", "rewards", "dones", "timeouts")
PRIORITY_OPTIONS = (
    "prioritized_replay",
    "prioritized_replay_alpha",
    "prioritized_replay_beta0",
    "prioritized_replay_beta_iters",
)


class OtherEnvCountError(InputError):
    """A saved replay buffer has a column for each env, and the model has another number of envs."""


class Buffered(Algorithm, OffPolicyAlgorithm):
    """SB3's off-policy class, plus a memory check of the replay buffer, prioritized replay, and loading in blocks."""

    _option_names: ClassVar[tuple[str, ...]] = ("backend", "precision")
    precision: OffPolicyPrecision = "float32"
    _saves_buffer_in_blocks = True
    _updates_priorities = False
    """Whether updates set priorities. Such a class has ``PRIORITY_OPTIONS`` among its arguments."""
    prioritized_replay = False
    prioritized_replay_alpha = 0.6
    prioritized_replay_beta0 = 0.4
    prioritized_replay_beta_iters: int | None = None

    def __init__(
        self,
        *args: object,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        device: th.device | str = "auto",
        **kwargs: object,
    ) -> None:
        self._is_device_auto = device == "auto"
        # Copies, since SB3 writes into both.
        super().__init__(
            *args,
            replay_buffer_kwargs=dict(replay_buffer_kwargs or {}),
            policy_kwargs=dict(policy_kwargs or {}),
            device=first_device(device),
            **kwargs,
        )

    def _setup_model(self) -> None:
        self._take_schedules()
        for name in ("tau", "gamma"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {getattr(self, name)!r}.")
        asks_for_bf16(self.precision)  # Raises for an unknown precision.
        check_normalizer(self._vec_normalize_env, self.observation_space)
        size = self.buffer_size * bytes_per_transition(
            self.observation_space, self.action_space, not self.optimize_memory_usage
        )
        too_large = f"A replay buffer of {self.buffer_size:,} transitions takes {size / 1e9:,.1f} GB when it is full"
        if self.env is not None:
            available = available_memory()
            if size > available:
                warnings.warn(f"{too_large}, and {available / 1e9:.1f} GB are free. Lower buffer_size.", stacklevel=1)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This system does not have apparently enough memory")
                if self.replay_buffer_kwargs.get("n_steps") == self.n_steps:  # SB3 would warn on loading its own setting.
                    warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
                self._make_buffer_and_policy()
        except MemoryError as error:
            raise ValueError(f"{too_large}, which the system refused. Lower buffer_size.") from error
        choose_device(self)
        self.policy = self.policy.to(self.device)
        assert self.replay_buffer is not None
        self.replay_buffer.device = self.device
        is_prioritized = isinstance(self.replay_buffer, PrioritizedReplayBuffer)
        if is_prioritized and not self._updates_priorities and not overrides(self, "train"):
            warnings.warn(f"{type(self).__name__} never updates priorities, so it will replay uniformly.", stacklevel=1)
        self._choose_backend()

    def _make_buffer_and_policy(self) -> None:
        # The saved attributes stay SB3's. Ours stand in for them only while SB3 builds.
        stand_ins = self._policy_stand_ins() | (self._buffer_stand_ins() if self._updates_priorities else {})
        buffer_class: Any = self.replay_buffer_class or ReplayBuffer
        is_hindsight = issubclass(buffer_class, HerReplayBuffer)
        if is_hindsight and has_start(self.observation_space["desired_goal"]):  # type: ignore[index]
            raise ValueError("HER would pass compute_reward its goals counted from 0. Give their spaces no start.")
        stand_ins["observation_space"], stand_ins["action_space"] = self._adapt_spaces()
        given = {name: getattr(self, name) for name in stand_ins}
        vars(self).update(stand_ins)
        if self.env is None and is_hindsight:  # SB3 would refuse to load a HER model without an env.
            both = self.observation_space, self.action_space
            self.replay_buffer = buffer_class(self.buffer_size, *both, None, n_envs=self.n_envs, **self.replay_buffer_kwargs)
        super()._setup_model()
        vars(self).update(given)
        if self.seed is not None:
            self.action_space.seed(self.seed)

    def _policy_stand_ins(self) -> dict[str, object]:
        """The ``policy_class`` and the ``policy_kwargs`` to build with."""
        policy_class, policy_kwargs = with_layer_norm(self.policy_class, self.policy_kwargs)
        return {"policy_class": policy_class, "policy_kwargs": policy_kwargs}

    def _buffer_stand_ins(self) -> dict[str, object]:
        check_flag("prioritized_replay", self.prioritized_replay)
        given = self.replay_buffer_class
        is_chosen = given is not None and issubclass(given, PrioritizedReplayBuffer)
        # SB3 has no n-step returns for a Dict. Our buffer has, and at alpha 0 it is uniform.
        lacks_stock = given is None and self.n_steps > 1 and isinstance(self.observation_space, spaces.Dict)
        keeps_masks = bool(vars(self).get("action_masks"))  # Only our buffer returns the indices of a sample.
        if not (self.prioritized_replay or is_chosen or lacks_stock or keeps_masks):
            return {}
        option = "action_masks" if keeps_masks else "prioritized_replay"
        if keeps_masks and self.optimize_memory_usage:
            raise ValueError("action_masks does not support optimize_memory_usage. Leave one of them out.")
        if not is_chosen and given not in (None, *STOCK_BUFFERS):
            raise ValueError(
                f"{option} needs a PrioritizedReplayBuffer, which {given.__name__} is not. "
                "Derive it from that class, or leave one of them out."
            )
        alpha = self.prioritized_replay_alpha if self.prioritized_replay or is_chosen else 0.0
        settings = {"alpha": alpha, "beta": self.prioritized_replay_beta0, "n_steps": self.n_steps, "gamma": self.gamma}
        for key, argument in {"alpha": "prioritized_replay_alpha", "beta": "prioritized_replay_beta0"}.items():
            if key in self.replay_buffer_kwargs:
                raise ValueError(f"The model sets the buffer's {key}. Pass {argument}, and not replay_buffer_kwargs.")
        # SB3 copies n_steps and gamma into replay_buffer_kwargs, where they go stale if the model's change.
        given_kwargs = {
            k: v
            for k, v in self.replay_buffer_kwargs.items()
            if k not in settings or given is not NStepReplayBuffer or self.n_steps == 1
        }
        return {
            "replay_buffer_class": given if is_chosen else PrioritizedReplayBuffer,
            "replay_buffer_kwargs": settings | given_kwargs,
            "n_steps": 1,
        }

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name == "gamma" and hasattr(self.replay_buffer, "gamma"):  # For n-step returns.
            vars(self.replay_buffer)["gamma"] = value
            if "gamma" in self.replay_buffer_kwargs:
                self.replay_buffer_kwargs["gamma"] = value

    def _anneal_importance_weights(self, buffer: PrioritizedReplayBuffer) -> None:
        steps = self.prioritized_replay_beta_iters
        progress = 1 - self._current_progress_remaining if steps is None else self.num_timesteps / steps
        buffer.beta = self.prioritized_replay_beta0 + (1 - self.prioritized_replay_beta0) * min(progress, 1.0)
        if buffer.alpha:
            self.logger.record("train/prioritized_replay_beta", buffer.beta)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.env = self.env

    def _waits_for_an_episode(self) -> bool:
        """Whether updates must wait, because HER's buffer cannot be sampled until an episode has ended."""
        buffer = self.replay_buffer
        if not isinstance(buffer, HerReplayBuffer):
            return False
        # Scanning the whole buffer is slow, and its first row nearly always belongs to a finished episode.
        if buffer.ep_length[0].any() or buffer.ep_length.any():
            return False
        if self._n_updates == 0:
            warnings.warn(
                "HER needs a whole episode, so updates wait for one to end. Raise learning_starts above the steps of an "
                "episode of every env, and give the env a time limit if it has none.",
                stacklevel=1,
            )
        return True

    def load_replay_buffer(
        self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True, *, safe: bool = False
    ) -> None:
        """Load a replay buffer as in SB3, or from a checkpoint's buffer file, whose arrays are in a folder of blocks.

        :param safe: Run no code from the file, as for ``load``.
        """
        own = self.replay_buffer
        try:
            with safe_mode(safe):
                self._read_replay_buffer(path, truncate_last_traj)
            loaded: Any = self.replay_buffer
            if not hasattr(loaded, "agent_names"):  # A team's buffer holds the env's own observations.
                adapt_to_policy(loaded)
            if own is not None and describe_shape(loaded) != describe_shape(own):
                raise (InputError if loaded.n_envs == own.n_envs else OtherEnvCountError)(
                    f"The saved replay buffer has {describe_shape(loaded)}, but the model needs {describe_shape(own)}. "
                    "Load it into a model with the same env and n_envs."
                )
            self.replay_buffer = loaded if own is None else fitted_to(own, loaded)
        except BaseException:
            self.replay_buffer = own
            raise

    def _read_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool) -> None:
        blocked = BlockedBuffer.read(Path(path)) if isinstance(path, (str, os.PathLike)) else None
        if blocked is None:
            return super().load_replay_buffer(vetted_pickle_file(path), truncate_last_traj)
        arrays = blocked.read_arrays()
        super().load_replay_buffer(io.BytesIO(vetted_pickle(blocked.shell(), str(path))), truncate_last_traj=False)
        blocked.fill(self.replay_buffer, arrays)
        if truncate_last_traj:
            getattr(self.replay_buffer, "truncate_last_trajectory", lambda: None)()


def adapt_to_policy(buffer: Any) -> None:
    """Convert a buffer from the env's spaces to the policy's. SB3's buffers need this, and ours up to version 0.3.0."""
    observations = ObservationAdapter(buffer.observation_space)
    if observations.is_needed:
        for name in vars(buffer).keys() & {"observations", "next_observations"}:
            setattr(buffer, name, observations.to_policy(getattr(buffer, name)))
        buffer.observation_space = observations.space
        buffer.obs_shape = get_obs_shape(observations.space)
    if is_integer_box(buffer.action_space):
        raise InputError("The replay buffer cut its actions to whole numbers as it stored them. Go on without it.")
    actions = ActionAdapter(buffer.action_space)
    if actions.is_needed:
        buffer.actions = np.maximum(actions.to_policy(buffer.actions), 0)  # Rows that were never written hold zeros.
        buffer.action_space = actions.space


def fitted_to(own: Any, loaded: Any) -> ReplayBuffer:
    """A buffer with the transitions of ``loaded``, and the prioritization and settings of the model's ``own`` buffer."""
    if getattr(own, "_next_masks", None) is not None and getattr(loaded, "_next_masks", None) is None:
        raise InputError("The saved replay buffer holds no action masks, which this model needs. Go on without it.")
    is_own_prioritized = isinstance(own, PrioritizedReplayBuffer)
    is_loaded_prioritized = isinstance(loaded, PrioritizedReplayBuffer)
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
    """The shapes that must match for a buffer to serve another model. Its capacity may differ."""
    obs_shape = dict(sorted(buffer.obs_shape.items())) if isinstance(buffer.obs_shape, dict) else buffer.obs_shape
    actions = buffer.action_space if isinstance(buffer.action_space, spaces.Discrete) else buffer.action_space.shape
    agents = f" for the agents {buffer.agent_names}" if hasattr(buffer, "agent_names") else ""
    return f"observations of {obs_shape} and actions of {actions}{agents} from {buffer.n_envs} env(s)"


def check_normalizer(normalizer: VecNormalize | None, observation_space: spaces.Space) -> None:
    """Refuse wrappers that reshape observations after ``VecNormalize``, since a replay buffer stores its raw input."""
    if normalizer is not None and get_obs_shape(normalizer.observation_space) != get_obs_shape(observation_space):
        raise ValueError(
            "A replay buffer cannot store observations that are stacked or transposed outside VecNormalize. "
            "Do not normalise, or put VecNormalize outside the stack. For a single policy, "
            "gymnasium.wrappers.FrameStackObservation around each env works too."
        )


def bytes_per_transition(observation_space: spaces.Space, action_space: spaces.Space, stores_next_obs: bool) -> int:
    """The bytes that SB3's buffers store for the observations, the action, the reward and the two flags."""
    return (1 + stores_next_obs) * bytes_of(observation_space) + 4 * math.prod(action_space.shape or ()) + 12
