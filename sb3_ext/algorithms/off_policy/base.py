"""SB3's off-policy base class with two back ends, a lean loop, and guards against what is not finite."""

import math
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.off_policy.buffered import Buffered
from sb3_ext.algorithms.off_policy.replay import KNOWN_BUFFERS
from sb3_ext.base.batches import map_entries
from sb3_ext.base.checks import checked_learning_rate
from sb3_ext.base.errors import NonFiniteError, RankError, WorkerError
from sb3_ext.base.finite import is_finite
from sb3_ext.base.policy_spaces import has_start
from sb3_ext.common.callback_tree import needs_scores, report_env_crash
from sb3_ext.common.overrides import overrides
from sb3_ext.envs.checked_steps import checked_results, is_trusted
from sb3_ext.envs.lean_vec_env import stop_mujoco_profiler
from sb3_ext.envs.normalization import has_finite_statistics


class RunsPolicy(Protocol):
    """The least that a back end offers."""

    def is_current(self, policy: Any) -> bool:
        """Whether this back end still runs ``policy`` as it now is."""


Backend = TypeVar("Backend", bound=RunsPolicy)


class _AdaptingBuffer:
    """Stands in for a replay buffer as a step is stored, and hands it on in the policy's spaces."""

    def __init__(self, buffer: ReplayBuffer, model: "OffPolicyBase[Any]") -> None:
        self._buffer = buffer
        self._model = model

    def add(self, obs: Any, next_obs: Any, action: np.ndarray, *rest: Any) -> None:
        model = self._model
        own_action = model._policy_actions(action) if has_start(model.action_space) else action  # A Box's is scaled already.
        self._buffer.add(model._policy_obs(obs), model._policy_obs(next_obs), own_action, *rest)


class OffPolicyBase(Buffered, Generic[Backend]):
    """A subclass gives its torch and tuned back ends, ``_choose_action`` and ``train``."""

    _backend_classes: tuple[Any, Any]
    _why_not_kernels: Callable[[Any], str | None]
    """Why the tuned back end cannot run a policy."""
    _alias_names: tuple[str, ...] = ()
    """Parts of the policy that SB3's class also has as attributes of its own."""
    _backend: Backend | None = None
    _is_undisturbed = False  # Whether no code of the user's can reach the policy until learn() ends.
    _is_checked = False
    _is_env_trusted = False
    _is_chosen: bool | None = None  # In a rollout, whether the back end has been chosen since it began.
    _stepping_from: int | None = None  # The step count while the env has control, or has returned what cannot be stored.
    _callback: BaseCallback | None = None

    def _why_not_tuned(self, buffer: Any) -> str | None:
        reason = self._why_not_kernels(self.policy)
        return reason and f"the tuned back end cannot run the policy: {reason}"

    def _attached_backend(self) -> Backend:
        """The back end for the policy as it is now. Looking costs as much as a small update, so it is skipped if it can be."""
        if self._backend is None or not (self._is_checked or (self._is_chosen and self._backend.is_current(self.policy))):
            backend_class = self._backend_classes[self._choose_backend()]
            if type(self._backend) is not backend_class or self._backend is None or not self._backend.is_current(self.policy):
                self._backend = backend_class(self.policy)
            self._is_checked, self._is_chosen = self._is_undisturbed, None if self._is_chosen is None else True
        assert self._backend is not None
        return self._backend

    def _acts_on_kernels(self, stock_predict: Any) -> bool:
        """Whether the tuned back end may stand in for ``predict``, which the user may have replaced."""
        # An update in torch would unbind the kernels' views each time.
        is_stock = getattr(self.predict, "__func__", None) is stock_predict and not (
            self._has_own_train() or self._has_rebound_aliases()
        )
        return is_stock and type(self._attached_backend()) is self._backend_classes[True]

    def _has_own_train(self) -> bool:
        return not self._is_checked and overrides(self, "train")

    def _has_rebound_aliases(self, needs_own_update: bool = False) -> bool:
        """Whether the user has put another network in such a place. SB3's code trains that one, and ours the policy's."""
        if self._is_checked or all(vars(self)[name] is getattr(self.policy, name) for name in self._alias_names):
            return False
        if needs_own_update:
            raise ValueError(
                f"The model's options work on its policy's {self._alias_names}. Replace those as well as the model's."
            )
        return True

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().learn(*args, **kwargs)
        except Exception as error:
            has_env_failed = self._stepping_from == self.num_timesteps or isinstance(error, WorkerError)
            # SB3's own normaliser takes in a NaN, and would spoil the newest checkpoint.
            # After a rank has died, the last checkpoint is the one that resumes exactly.
            if (
                has_env_failed
                and not isinstance(error, RankError)
                and self._callback is not None
                and has_finite_statistics(self._vec_normalize_env)
            ):
                report_env_crash(self._callback)
            raise
        finally:
            self._is_undisturbed = self._is_checked = False
            self._callback = self._stepping_from = None

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        stop_mujoco_profiler()
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._check_finite("an observation", self._last_obs)
        self._is_checked = False
        self._is_undisturbed = not overrides(self) and not needs_scores(callback) and not self._has_rebound_aliases()
        self._is_env_trusted = self.env is not None and is_trusted(self.env)
        self._callback, self._stepping_from = callback, None
        return total_timesteps, callback

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        # SB3's loop first visits every module to set its mode, which takes as long as an update on kernels. They have no mode.
        is_on_kernels = self._is_checked and type(self._backend) is self._backend_classes[True]
        if not (is_on_kernels and self._is_env_trusted) or train_freq.unit is not TrainFrequencyUnit.STEP:
            try:
                self._is_chosen = False
                return super().collect_rollouts(
                    env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
                )
            finally:
                self._is_chosen = None
        callback.on_rollout_start()
        n_envs, first_episode = env.num_envs, self._episode_num
        for step in range(1, train_freq.frequency + 1):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, n_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += n_envs
            callback.update_locals({"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos})
            if not callback.on_step():
                return RolloutReturn(step * n_envs, self._episode_num - first_episode, continue_training=False)
            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for index in dones.nonzero()[0].tolist():
                self._end_episode(index, action_noise, log_interval)
        callback.on_rollout_end()
        return RolloutReturn(train_freq.frequency * n_envs, self._episode_num - first_episode, continue_training=True)

    def _end_episode(self, env: int, action_noise: Any, log_interval: int | None) -> None:
        self._episode_num += 1
        if action_noise is not None:
            action_noise.reset(**({"indices": [env]} if self.n_envs > 1 else {}))
        if log_interval is not None and self._episode_num % log_interval == 0:
            self.dump_logs()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, buffer_actions = self._choose_action(learning_starts, action_noise, n_envs)
        if actions is buffer_actions:
            actions = actions.copy()  # An env may edit its action.
        elif self._actions is not None:  # The env gets whole numbers, and the critics learn the value of those.
            actions = self._actions.to_env(actions)
            buffer_actions = self.policy.scale_action(actions)
        self._stepping_from = self.num_timesteps
        return actions, buffer_actions

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        if dones is None or len(dones) == len(infos):  # Otherwise storing the step says what is wrong.
            super()._update_info_buffer(infos, dones)

    def _choose_action(self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int) -> tuple[Any, Any]:
        """The actions for the env, and for the buffer."""
        return super()._sample_action(learning_starts, action_noise, n_envs)

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: list[Any]
    ) -> None:
        if not self._is_env_trusted and self.env is not None:
            new_obs, reward, dones, infos = checked_results(self.env, new_obs, reward, dones, infos)
        if self._observations is not None or self._actions is not None:
            replay_buffer = _AdaptingBuffer(replay_buffer, self)  # type: ignore[assignment]
        self._check_finite("an observation", new_obs)
        self._check_finite("a reward", reward)
        for info in infos:
            if (last := info.get("terminal_observation")) is not None:
                self._check_finite("a last observation", map_entries(np.asarray, last))
        is_plain = self._vec_normalize_env is None and type(new_obs) is np.ndarray and type(replay_buffer) in KNOWN_BUFFERS
        if is_plain and True not in dones.tolist():  # SB3 would make a deep copy, to put last observations into.
            replay_buffer.add(self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _check_finite(self, what: str, batch: Any) -> None:
        if not is_finite(batch):
            self._stepping_from = self.num_timesteps
            raise NonFiniteError(
                f"At step {self.num_timesteps} the env returned {what} that is not finite (NaN or infinity). It has not "
                "reached the replay buffer. Look for an unstable simulation or a division by zero in the env."
            )

    def _check_loss(self, whose: str, loss: float) -> None:
        if not math.isfinite(loss):
            raise NonFiniteError(
                f"The loss of {whose} is {loss} in the update after step {self.num_timesteps}. Its weights did not take "
                "this step. Lower the learning rate, or normalise observations and rewards."
            )

    def _schedule_learning_rate(self, optimizers: list[Any]) -> float:
        self._update_learning_rate(optimizers)
        return checked_learning_rate(float(optimizers[0].param_groups[0]["lr"]), self.num_timesteps)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "_backend",
            "_is_undisturbed",
            "_is_checked",
            "_is_env_trusted",
            "_is_chosen",
            "_stepping_from",
            "_callback",
        ]
