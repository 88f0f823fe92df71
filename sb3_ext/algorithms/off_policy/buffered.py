"""Building, checking and loading an off-policy model's replay buffer."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.algorithms.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.algorithms.off_policy.replay import (
    bytes_per_transition,
    check_normalizer,
    describe_shape,
    fitted_to,
)
from sb3_ext.algorithms.tuned.choice import TwoBackends
from sb3_ext.base.errors import InputError
from sb3_ext.common.replay_files import BlockedBuffer
from sb3_ext.common.sizes import available_memory


class Buffered(TwoBackends, OffPolicyAlgorithm):
    """SB3's off-policy class, which knows a buffer's size before it is made and reads one in blocks."""

    _saves_buffer_in_blocks = True
    _updates_priorities = False

    def _setup_model(self) -> None:
        for name in ("tau", "gamma"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {getattr(self, name)!r}.")
        check_normalizer(self._vec_normalize_env, self.observation_space)
        size = self.buffer_size * bytes_per_transition(
            self.observation_space, self.action_space, not self.optimize_memory_usage
        )
        too_large = f"A replay buffer of {self.buffer_size:,} transitions takes {size / 1e9:,.1f} GB when it is full"
        if self.env is not None and size > (available := available_memory()):
            warnings.warn(f"{too_large}, and {available / 1e9:.1f} GB are free. Lower buffer_size.", stacklevel=1)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This system does not have apparently enough memory")
                if self.replay_buffer_kwargs.get("n_steps") == self.n_steps:  # SB3 would warn on loading its own setting.
                    warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
                self._make_buffer_and_policy()
        except MemoryError as error:
            raise ValueError(f"{too_large}, which the system refused. Lower buffer_size.") from error
        self._place_policy()
        assert self.replay_buffer is not None
        self.replay_buffer.device = self.device
        is_ours = type(self).__module__.startswith("sb3_ext.")
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer) and not self._updates_priorities and is_ours:
            warnings.warn(f"{type(self).__name__} never updates priorities, so it will replay uniformly.", stacklevel=1)
        self._choose_backend()

    def _make_buffer_and_policy(self) -> None:
        buffer_class: Any = self.replay_buffer_class or ReplayBuffer
        if self.env is None and issubclass(buffer_class, HerReplayBuffer):  # SB3 could not even load it to play.
            spaces = self.observation_space, self.action_space
            self.replay_buffer = buffer_class(self.buffer_size, *spaces, None, n_envs=self.n_envs, **self.replay_buffer_kwargs)
        given, self.policy_kwargs = self.policy_kwargs, self._policy_kwargs()
        super()._setup_model()
        self.policy_kwargs = given

    def _policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.env = self.env

    def _has_lost_its_episodes(self) -> bool:
        """Whether a trained model was loaded without its HER buffer, which cannot be sampled until an episode has ended."""
        return (
            self._n_updates > 0 and isinstance(self.replay_buffer, HerReplayBuffer) and not self.replay_buffer.ep_length.any()
        )

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """As in SB3. It also reads the file beside a checkpoint, whose arrays lie in a folder of blocks."""
        own = self.replay_buffer
        try:
            self._read_replay_buffer(path, truncate_last_traj)
            loaded: Any = self.replay_buffer
            if own is not None and describe_shape(loaded) != describe_shape(own):
                raise InputError(
                    f"The saved replay buffer has {describe_shape(loaded)}, but the model needs {describe_shape(own)}. "
                    "Load it into a model with the same env and n_envs."
                )
            self.replay_buffer = loaded if own is None else fitted_to(own, loaded)
        except BaseException:
            self.replay_buffer = own
            raise

    def _read_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool) -> None:
        if not isinstance(path, (str, os.PathLike)) or (blocked := BlockedBuffer.read(Path(path))) is None:
            return super().load_replay_buffer(path, truncate_last_traj)
        arrays = blocked.read_arrays()
        super().load_replay_buffer(io.BytesIO(blocked.shell()), truncate_last_traj=False)
        blocked.fill(self.replay_buffer, arrays)
        if truncate_last_traj:
            getattr(self.replay_buffer, "truncate_last_trajectory", lambda: None)()
