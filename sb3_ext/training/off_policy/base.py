"""The off-policy loop: collecting steps, guarding against what is not finite, and running an algorithm's updates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.checks import checked_learning_rate
from sb3_ext.core.errors import NonFiniteError, RankError, WorkerError
from sb3_ext.core.finite import is_finite
from sb3_ext.core.log_keys import record_return_spread
from sb3_ext.core.overrides import overrides
from sb3_ext.core.schedules import ScheduleFunction
from sb3_ext.envs.vec.checked_steps import checked_results, is_trusted
from sb3_ext.envs.vec.infos import VectorInfos, episode_ends, last_observations_at, timeouts_at
from sb3_ext.envs.vec.normalization import ObservationBatch, has_finite_statistics
from sb3_ext.envs.vec.reset_steps import expect_reset_steps
from sb3_ext.envs.vec.stepping import stop_mujoco_profiler
from sb3_ext.envs.workers.pool import rest_workers
from sb3_ext.nn import ops, support
from sb3_ext.nn.actors import GaussianActor
from sb3_ext.nn.features import flat_features
from sb3_ext.nn.network import Network, in_their_precision, on_backend, why_not_together
from sb3_ext.nn.precision import asks_for_bf16, gains_from_bf16
from sb3_ext.spaces.batches import entries_of, map_entries
from sb3_ext.spaces.policy_spaces import has_start
from sb3_ext.training.callback_tree import needs_scores, report_env_crash
from sb3_ext.training.off_policy.buffered import Buffered
from sb3_ext.training.off_policy.exploration import batched_noise, random_actions, set_deviation
from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.replay import (
    Batch,
    add_plain_step,
    is_plain,
    sample_arrays,
    sample_plain,
    sample_tensors,
    takes_plain_steps,
    try_to_add_usual_step,
)
from sb3_ext.training.off_policy.vector_steps import Backlog, Transitions, add_transitions, check_takes_reset_steps, infos_for

Networks = TypeVar("Networks", bound=Sequence[Network[Any]])
Infos = list[dict[str, Any]]

_HOOKS = ("make_networks", "update", "_setup_model")
"""A subclass may override these and lose no speed. An update changes the policy only through its networks."""


class _AdaptingBuffer:
    """Stands in for a replay buffer as a step is stored, and hands it on in the policy's spaces."""

    def __init__(self, buffer: ReplayBuffer, model: Buffered) -> None:
        self._buffer = buffer
        self._model = model

    def add(
        self,
        obs: ObservationBatch,
        next_obs: ObservationBatch,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Infos,
    ) -> None:
        model = self._model
        own_action = model._policy_actions(action) if has_start(model.action_space) else action  # A Box's is scaled already.
        self._buffer.add(model._policy_obs(obs), model._policy_obs(next_obs), own_action, reward, done, infos)


class OffPolicyBase(Buffered, Generic[Networks]):
    """An algorithm on this loop is its ``make_networks``, its settings and its ``update``."""

    random_steps = 0
    noise_std: float | ScheduleFunction | None = None
    """Takes a schedule for the deviation of ``action_noise``."""
    _networks: Networks | None = None
    _acting_network: Network[Any] | None = None
    """The one whose kernels stand in for ``predict``, if any."""
    _is_undisturbed = False
    """Whether no code of the user's can reach the policy until ``learn`` ends."""
    _checked_for: Literal["learn", "rollout"] | None = None
    """How long the last choice of a back end holds. Choosing costs as much as a small update."""
    _plain_buffer: ReplayBuffer | None = None
    """The replay buffer, if until ``learn`` ends it ``is_plain`` and nothing converts its steps. Asking is slow."""
    _is_collecting = False
    _is_env_trusted = False
    _backlog: Backlog | None = None
    """Set if the env spends a step on each reset."""
    _batched_noise: Callable[[], np.ndarray] | None = None
    """What stands in for ``action_noise`` until ``learn`` ends."""
    _stepping_from: int | None = None
    """The step count while the env has control, or has returned what cannot be stored."""
    _callback: BaseCallback | None = None
    _gradient_step = 0
    """The number of the present update within its call of ``train``."""

    def make_networks(self) -> Networks:
        """Wrap the policy's modules, with the one that acts first. It is called again whenever they may have changed."""
        raise NotImplementedError

    def update(self, batch: Batch) -> Mapping[str, float | ops.Value]:
        """Learn from one minibatch through ``networks``. The means of what it returns are logged under ``train/``."""
        raise NotImplementedError

    @property
    def networks(self) -> Networks:
        """What ``make_networks`` gave, on the back end that runs the model."""
        return self._current_networks() if self._networks is None else self._networks

    def _part(self, name: str) -> Any:
        """A module of the policy. SB3 trains the model's own attribute of that name, which a user may have replaced."""
        return vars(self)[name] if name in vars(self) else getattr(self.policy, name)

    # The choice of a back end.

    @property
    def active_backend(self) -> Literal["tuned", "torch"]:
        """The back end that runs the model as it is now."""
        has_bypassed_networks = self._networks is None and overrides(self, "train")
        return "torch" if has_bypassed_networks else super().active_backend

    def _why_not_tuned(self, buffer: object) -> str | None:
        reason = support.why_altered_module(self.policy) or why_not_together(self.make_networks())
        return reason and f"the tuned back end cannot run the policy: {reason}"

    def _current_networks(self) -> Networks:
        """The networks of the policy as it is now."""
        if self._networks is not None and self._checked_for == "learn":
            return self._networks
        made = self.make_networks()
        running = self._networks if self._networks is not None and len(self._networks) == len(made) else None
        if running is not None and self._checked_for == "rollout" and all(map(Network.stands_for, running, made)):
            return running
        is_tuned = self._choose_backend()
        is_bf16 = asks_for_bf16(self.precision) and gains_from_bf16(self.device)
        pairs = zip(made, running or [None] * len(made), strict=True)
        networks = tuple(on_backend(new, is_tuned, old, is_bf16) for new, old in pairs)
        self._networks = cast(Networks, networks)
        self._acting_network = networks[0] if is_tuned and networks[0].acts_for(self.policy) else None
        self._checked_for = "learn" if self._is_undisturbed else "rollout" if self._is_collecting else None
        return self._networks

    def _kernel_actor(self) -> Network[Any] | None:
        """The network that may stand in for ``predict``. An update in torch would unbind its views each time."""
        if self._checked_for != "learn":
            if overrides(self, "predict", "train"):
                return None
            self._current_networks()
        return self._acting_network

    # Learning.

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run ``update`` on so many minibatches."""
        buffer = self.replay_buffer
        assert buffer is not None
        may_be_special = buffer is not self._plain_buffer
        if may_be_special and self._waits_for_an_episode():
            return
        if self.n_envs > 1:
            rest_workers(self.env)
        networks = self._current_networks()
        is_tuned = networks[0].is_tuned
        if not is_tuned:
            self.policy.set_training_mode(True)
        self._configure_optimizers()
        if may_be_special and self._updates_priorities and isinstance(buffer, PrioritizedReplayBuffer):
            self._anneal_importance_weights(buffer)
        history: dict[str, list[float]] = {}
        with in_their_precision(networks, self.device):
            for gradient_step in range(gradient_steps):
                self._gradient_step = gradient_step
                batch = self._sample_batch(buffer, batch_size, is_tuned)
                try:
                    figures = self.update(batch)
                except NonFiniteError as error:
                    raise NonFiniteError(f"The update after step {self.num_timesteps} failed. {error}") from None
                self._n_updates += 1
                for name, figure in figures.items():
                    history.setdefault(name, []).append(figure if isinstance(figure, (float, int)) else figure.item())
        logger = self.logger
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in history.items():
            logger.record(f"train/{name}", sum(values) / len(values))

    def _sample_batch(self, buffer: ReplayBuffer, batch_size: int, is_tuned: bool) -> Batch:
        normalizer = self._vec_normalize_env
        gamma = float(self.gamma)
        if not is_tuned:
            return sample_tensors(buffer, batch_size, normalizer, gamma)
        if buffer is self._plain_buffer:
            return sample_plain(buffer, batch_size, gamma)
        return sample_arrays(buffer, batch_size, normalizer, gamma, self.policy.observation_space)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        # SB3 asks the schedule again for each optimiser.
        rate = self.lr_schedule(self._current_progress_remaining)
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups:
                group["lr"] = rate

    def _configure_optimizers(self) -> None:
        optimizers = [network.optimizer for network in self.networks if network.optimizer is not None]
        self._update_learning_rate(optimizers)
        checked_learning_rate(float(optimizers[0].param_groups[0]["lr"]), self.num_timesteps)

    def _prioritize(self, batch: Batch, values: ops.Value, targets: ops.Value) -> None:
        """Give a prioritized buffer each transition's mean absolute error. ``values`` has a column for each critic."""
        if batch.indices is not None and self._updates_priorities:
            errors = np.abs(ops.to_numpy(values) - ops.to_numpy(targets))
            mean_errors = errors if errors.shape[1] == 1 else errors.mean(axis=1)
            cast(PrioritizedReplayBuffer, self.replay_buffer).update_priorities(batch.indices, mean_errors)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3."""
        try:
            return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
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
            self._is_undisturbed = False
            self._checked_for = None
            self._plain_buffer = None
            self._batched_noise = None
            self._callback = None
            self._stepping_from = None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        stop_mujoco_profiler()
        resets_env = reset_num_timesteps or self._last_obs is None
        total, root = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._check_finite("an observation", self._last_obs)
        self._checked_for = None
        self._is_undisturbed = not overrides(self, besides=_HOOKS) and not needs_scores(root)
        buffer = self.replay_buffer
        is_raw = self._vec_normalize_env is None and self._observations is None and self._actions is None
        self._plain_buffer = buffer if self._is_undisturbed and is_raw and buffer is not None and is_plain(buffer) else None
        self._is_env_trusted = self.env is not None and is_trusted(self.env)
        self._callback = root
        self._stepping_from = None
        is_noise_fixed = self._is_undisturbed and "noise_std" not in self._take_schedules()
        self._batched_noise = batched_noise(self.action_noise) if is_noise_fixed else None
        self._prepare_for_reset_steps(resets_env)
        return total, root

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name == "noise_std":
            set_deviation(self.action_noise, value)

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if "action_noise" in names and "noise_std" not in names:
            vars(self).pop("noise_std", None)

    def _prepare_for_reset_steps(self, has_reset_env: bool) -> None:
        if self.env is None or self.replay_buffer is None or not expect_reset_steps(self.env):
            self._backlog = None
            return
        check_takes_reset_steps(self.replay_buffer)
        if has_reset_env or self._backlog is None:
            self._backlog = Backlog()

    # Collecting.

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
        """As in SB3, whose names the callbacks find in ``locals``. Tests hold both loops to the same transitions."""
        assert train_freq.frequency > 0, "train_freq must be at least 1."
        assert env.num_envs == 1 or train_freq.unit is TrainFrequencyUnit.STEP, "Training by episodes takes only one env."
        # Visiting every module takes as long as an update on kernels, which have no mode.
        if self._checked_for != "learn" or self._acting_network is None:
            self.policy.set_training_mode(False)
        num_collected_steps = 0
        num_collected_episodes = 0
        continue_training = True
        callback.on_rollout_start()
        self._is_collecting = True
        try:
            # SB3 draws before the callbacks hear of the rollout. A run resumes there, and would not repeat the draw.
            if self.use_sde:
                self._redraw_noise(env.num_envs)
            while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
                if self.use_sde and self.sde_sample_freq > 0 and num_collected_steps % self.sde_sample_freq == 0:
                    self._redraw_noise(env.num_envs)
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
                new_obs, rewards, dones, infos = env.step(actions)
                if self._backlog is not None:
                    dones = episode_ends(dones, infos)
                self.num_timesteps += env.num_envs
                num_collected_steps += 1
                # Trusted callbacks read only these four, and listing every name takes as long as acting.
                step = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
                callback.update_locals(step if self._is_undisturbed else locals())
                if not callback.on_step():
                    return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training=False)
                self._update_info_buffer(infos, dones)
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                self._on_step()
                if type(infos) is VectorInfos:
                    num_collected_episodes += self._end_episodes(dones, infos, action_noise, log_interval)
                    continue
                for index in np.asarray(dones).nonzero()[0].tolist():
                    num_collected_episodes += 1
                    self._end_episode(index, action_noise, log_interval)
        finally:
            self._is_collecting = False
            if self._checked_for == "rollout":
                self._checked_for = None
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _redraw_noise(self, n_envs: int) -> None:
        actor = self._kernel_actor()
        if isinstance(actor, GaussianActor):
            actor.redraw_noise(n_envs)
        else:
            self._part("actor").reset_noise(n_envs)

    def dump_logs(self) -> None:
        record_return_spread(self.logger, self.ep_info_buffer)
        super().dump_logs()

    def _end_episode(self, env: int, action_noise: ActionNoise | None, log_interval: int | None) -> None:
        self._episode_num += 1
        if action_noise is not None:
            action_noise.reset(**({"indices": [env]} if self.n_envs > 1 else {}))
        if log_interval is not None and self._episode_num % log_interval == 0:
            self.dump_logs()

    def _end_episodes(
        self, dones: np.ndarray, infos: VectorInfos, action_noise: ActionNoise | None, log_interval: int | None
    ) -> int:
        """The same for all that a vector env has ended, with at most one log. It returns their number."""
        before = self._episode_num
        n_ended = int(dones.sum())
        self._episode_num += n_ended
        if action_noise is not None and self._batched_noise is None and len(infos.ended):
            action_noise.reset(**({"indices": infos.ended.tolist()} if self.n_envs > 1 else {}))
        if log_interval is not None and self._episode_num // log_interval > before // log_interval:
            self.dump_logs()
        return n_ended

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

    def _update_info_buffer(self, infos: Sequence[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        if dones is None or len(dones) == len(infos):  # Otherwise storing the step says what is wrong.
            super()._update_info_buffer(infos, dones)

    def _choose_action(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and for the buffer."""
        random_steps = max(learning_starts, self.random_steps)
        is_random = self.num_timesteps < random_steps and not (self.use_sde and self.use_sde_at_warmup)
        noise = None if action_noise is None else self._batched_noise or action_noise
        if is_random:
            actions = random_actions(self.action_space, n_envs)
            if not isinstance(self.action_space, spaces.Box):
                return actions, actions
            actions = self.policy.scale_action(actions)
        else:
            actor = self._kernel_actor()
            if actor is None:
                return super()._sample_action(random_steps, cast(ActionNoise | None, noise), n_envs)
            actions = actor.act(self._last_features(n_envs)).reshape(n_envs, *self.action_space.shape or ())
        if noise is not None:
            actions = np.clip(actions + noise(), -1, 1)
        return self.policy.unscale_action(actions), actions

    def _last_features(self, n_envs: int) -> np.ndarray:
        return flat_features(self._policy_obs(self._last_obs), self.policy.observation_space, n_envs)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: ObservationBatch,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        if not self._is_env_trusted and self.env is not None:
            new_obs, reward, dones, infos = checked_results(self.env, new_obs, reward, dones, infos)
        elif (
            replay_buffer is self._plain_buffer
            and type(infos) is list
            and try_to_add_usual_step(replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        ):
            self._last_original_obs = self._last_obs
            self._last_obs = new_obs
            return
        self._check_finite("an observation", new_obs)
        self._check_finite("a reward", reward)
        if type(infos) is VectorInfos:
            self._store_vector_step(replay_buffer, buffer_action, new_obs, reward, dones, infos)
            return
        if self._observations is not None or self._actions is not None:
            replay_buffer = _AdaptingBuffer(replay_buffer, self)  # type: ignore[assignment]
        for info in infos:
            last = info.get("terminal_observation")
            if last is not None:
                self._check_finite("a last observation", map_entries(np.asarray, last))
        is_raw_array = self._vec_normalize_env is None and type(new_obs) is np.ndarray
        if is_raw_array and takes_plain_steps(replay_buffer):
            add_plain_step(replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs = self._last_obs
            self._last_obs = new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _store_vector_step(
        self,
        buffer: ReplayBuffer,
        actions: np.ndarray,
        new_obs: ObservationBatch,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: VectorInfos,
    ) -> None:
        """What SB3's ``_store_transition`` does, for all envs at once."""
        normalizer = self._vec_normalize_env
        if normalizer is None:
            self._last_original_obs = self._last_obs
        raw_obs = new_obs if normalizer is None else normalizer.get_original_obs()
        next_obs = map_entries(np.copy, raw_obs)
        ended = dones.nonzero()[0]
        timeouts = np.zeros(len(dones), bool)
        if len(ended):
            timeouts[ended] = timeouts_at(infos, ended)
            last_obs = last_observations_at(infos, ended)
            self._check_finite("a last observation", last_obs)
            raw_last_obs = entries_of(last_obs if normalizer is None else normalizer.unnormalize_obs(last_obs))
            for key, batch in entries_of(next_obs).items():
                batch[ended] = raw_last_obs[key]
        step = Transitions(
            self._policy_obs(self._last_original_obs),
            self._policy_obs(next_obs),
            self._policy_actions(actions) if has_start(self.action_space) else actions,
            rewards if normalizer is None else normalizer.get_original_reward(),
            dones,
            timeouts,
            infos_for(buffer, infos),
        )
        if self._backlog is None or infos.reset_steps is None:
            add_transitions(buffer, step)
        else:
            self._backlog.add(buffer, step, ~infos.reset_steps)
        self._last_obs = new_obs
        if normalizer is not None:
            self._last_original_obs = raw_obs

    def _check_finite(self, what: str, batch: object) -> None:
        if not is_finite(batch):
            self._stepping_from = self.num_timesteps
            raise NonFiniteError(
                f"At step {self.num_timesteps} the env returned {what} that is not finite (NaN or infinity). It has not "
                "reached the replay buffer. Look for an unstable simulation or a division by zero in the env."
            )

    def _excluded_save_params(self) -> list[str]:
        of_the_back_end = ["_networks", "_acting_network", "_is_undisturbed", "_checked_for", "_plain_buffer"]
        of_the_loop = ["_is_collecting", "_is_env_trusted", "_stepping_from", "_callback", "_gradient_step"]
        return [*super()._excluded_save_params(), *of_the_back_end, *of_the_loop, "_backlog", "_batched_noise"]
