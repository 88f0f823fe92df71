"""SB3's on-policy base class on our collector and back ends."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, ClassVar, Self

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.on_policy.backend import flatten
from sb3_ext.algorithms.on_policy.checks import check_fits_in_memory, naming_small_images, sequence_length_for, step_bytes
from sb3_ext.algorithms.on_policy.collector import Collector
from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.algorithms.on_policy.natural.optimizers import kfacs_of
from sb3_ext.algorithms.on_policy.parallel.base import DataParallel
from sb3_ext.algorithms.on_policy.precision import Precision, check_precision, dtype_of
from sb3_ext.algorithms.on_policy.rules import Update, UpdateRule
from sb3_ext.algorithms.on_policy.seating import Seating
from sb3_ext.algorithms.on_policy.tuned_backend import TunedBackend
from sb3_ext.algorithms.on_policy.tuned_support import why_not_tuned
from sb3_ext.algorithms.tuned.choice import choose_device
from sb3_ext.algorithms.tuned.support import why_not_observations
from sb3_ext.base.parts import Part
from sb3_ext.common.layer_norm import with_layer_norm
from sb3_ext.common.memory.policies import RecurrentPolicy
from sb3_ext.common.overrides import overrides
from sb3_ext.common.views import WholeObservation
from sb3_ext.envs.lean_vec_env import stop_mujoco_profiler


class OnPolicyBase(DataParallel, OnPolicyAlgorithm):
    """Goes after SB3's class among an algorithm's bases, so that SB3's ``super()`` calls arrive here."""

    _option_names: ClassVar[tuple[str, ...]] = (
        *DataParallel._option_names,
        "sequence_length",
        "huber_value_loss",
        "precision",
    )
    sequence_length: int | None
    huber_value_loss: bool
    precision: Precision
    _is_new: bool

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        with naming_small_images():
            self.policy = self._make_policy()
        choose_device(self, needs_gpu=self.precision == "fp16")
        self._select_gpu()
        self.policy = self.policy.to(self.device)
        if self._is_new:  # A loaded model may only have to play, so it is checked when it learns.
            self._check_settings()
        self.rollout_buffer = self._make_rollout_buffer()
        self._collector = self._make_collector()
        self._configure_sessions()
        self._choose_backend(self.rollout_buffer)
        if not self._is_device_auto:
            self._maybe_recommend_cpu()

    def _acting_policies(self) -> list[ActorCriticPolicy]:
        """Each agent's policy."""
        return [self.policy]

    def _check_settings(self) -> None:
        has_kfac = any(kfacs_of(policy.optimizer) for policy in self._acting_policies())
        check_precision(self.precision, self.device, has_kfac)
        if self.rollout_buffer_class not in (None, RolloutBuffer, DictRolloutBuffer):
            return  # It may keep its data elsewhere.
        each_step = sum(step_bytes(self._stored_space(policy), policy.action_space) for policy in self._acting_policies())
        check_fits_in_memory(each_step * self._rollout_length() * self.n_envs, self._rollout_length(), self.n_envs)

    def _configure_sessions(self) -> None:
        """Before each rollout too, since users change settings at any time."""
        dtype, sequence_length = dtype_of(self.precision), self._sequence_length()
        for session in (learner.state for learner in self._collector.learners):
            session.dtype, session.sequence_length = dtype, sequence_length
            session.loss_scaler = (session.loss_scaler or th.amp.GradScaler(self.device.type)) if dtype is th.float16 else None

    def _minibatch_size(self) -> int | None:
        """The rows of a minibatch, unless it always holds whole rollouts."""
        return None

    def _sequence_length(self) -> int:
        if any(isinstance(policy, RecurrentPolicy) for policy in self._acting_policies()):
            return sequence_length_for(self.sequence_length, self.n_steps, self._minibatch_size())
        if self.sequence_length is not None:
            raise ValueError("sequence_length is for a policy with memory. Leave it out, or use one such as MlpGruPolicy.")
        return self.n_steps

    def _make_policy(self) -> ActorCriticPolicy:
        policy_class, policy_kwargs = with_layer_norm(self.policy_class, self._policy_kwargs())
        return policy_class(*self._adapt_spaces(), self.lr_schedule, use_sde=self.use_sde, **policy_kwargs)

    def _policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs

    def _make_rollout_buffer(self) -> RolloutBuffer:
        buffer = self._buffer_for(self.policy)
        self.rollout_buffer_class = type(buffer)
        return buffer

    def _buffer_for(self, policy: ActorCriticPolicy, n_agents: int = 1) -> RolloutBuffer:
        space = self._stored_space(policy)
        default_class = DictRolloutBuffer if isinstance(space, spaces.Dict) else RolloutBuffer
        return (self.rollout_buffer_class or default_class)(
            self._rollout_length(),
            space,
            policy.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs * n_agents,
            **self.rollout_buffer_kwargs,
        )

    def _rollout_length(self) -> int:
        """The steps that each env takes between two updates."""
        return self.n_steps

    def _stored_space(self, policy: ActorCriticPolicy) -> spaces.Space:
        """The space of what the policy's learner observes."""
        return policy.observation_space

    def _make_learner(self, name: str | None, views: Mapping[Any, Any]) -> Learner:
        return Learner(name, views)

    def _make_collector(self) -> Collector:
        view = Part(self.observation_space, []) if self._observations is None else WholeObservation(self._observations)
        return Collector([self._make_learner(None, {None: view})], Seating(self._actions))

    def _members(self, rollout_buffer: Any) -> list[tuple[ActorCriticPolicy, RolloutBuffer]]:
        """Each learner's policy and buffer."""
        return [(self.policy, rollout_buffer)]

    def _why_not_tuned(self, buffer: Any) -> str | None:
        if self.precision != "float32":
            return f"the tuned back end cannot run precision={self.precision!r}"
        members = self._members(self.rollout_buffer if buffer is None else buffer)
        for learner, member in zip(self._collector.learners, members, strict=True):
            if reason := why_not_tuned(*member):
                return f"the tuned back end cannot run {learner}: {reason}"
        return None

    def _attach_learners(self, rollout_buffer: RolloutBuffer) -> None:
        tuned = self._choose_backend(rollout_buffer)
        for learner, (policy, buffer) in zip(self._collector.learners, self._members(rollout_buffer), strict=True):
            learner.attach(policy, buffer, tuned)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._check_settings()
        stop_mujoco_profiler()
        resets_env = reset_num_timesteps or self._last_obs is None
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if resets_env:
            assert self.env is not None
            self._collector.seating.restart(self.env)
        return setup

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "OnPolicyAlgorithm",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        # SB3's loop, but it counts iterations in the model, where a checkpoint can reach them.
        self._iteration = iteration = 0  # Callbacks find SB3's locals.
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None
        while self.num_timesteps < total_timesteps and self.collect_rollouts(
            self.env, callback, self.rollout_buffer, self._rollout_length()
        ):
            self._iteration += 1
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            if log_interval is not None and self._iteration % log_interval == 0:
                self.dump_logs(self._iteration)
            self.train()
        callback.on_training_end()
        return self

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        assert self._last_obs is not None, "No previous observation was provided"
        self._configure_sessions()
        self._attach_learners(rollout_buffer)
        callback.update_locals({"rollout_buffer": rollout_buffer})
        if not self._collector.collect(self, env, callback, n_rollout_steps):
            return False
        callback.on_rollout_end()
        return True

    def _train_with(self, rule: UpdateRule) -> None:
        """Update every agent that acted in the last rollout. SB3's log keys hold the mean over them."""
        self.policy.set_training_mode(True)
        self._attach_learners(self.rollout_buffer)
        self._schedule_learning_rates()
        n_updates, values = 0, dict[str, list[float]]()
        with self._updating_together(self._learning()):
            updates = list(self._updates(rule))
        for learner, update in updates:
            n_updates = max(n_updates, update.n_updates)
            metrics = {**update.metrics, **learner.diagnostics()}
            self._record_agent(learner, metrics)
            for key, value in metrics.items():
                values.setdefault(key, []).append(value)
        # SB3's update leaves its buffer flat, and a subclass's train() may go on from there. It takes a copy of the buffer.
        is_extended = overrides(self, "train")
        for learner in self._collector.learners:
            if is_extended or not (
                isinstance(learner.backend, TunedBackend) or why_not_observations(learner.buffer.observation_space)
            ):
                flatten(learner.buffer)
        for key, per_agent in values.items():
            self.logger.record(f"train/{key}", fmean(per_agent))
        self._n_updates += n_updates
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _learning(self) -> list[Learner]:
        """The learners that updates may change."""
        return [*self._collector.learners]

    def _updates(self, rule: UpdateRule) -> Iterator[tuple[Learner, Update]]:
        return ((each, rule.update(each)) for each in self._learning() if each.start_update(self.num_timesteps))

    def _schedule_learning_rates(self) -> None:
        self._update_learning_rate(self.policy.optimizer)

    def _record_agent(self, learner: Learner, metrics: dict[str, float]) -> None:
        """Log one agent's own metrics. A single policy has only SB3's keys."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collector", "_iteration", "_is_new"]

    def _own_state(self) -> dict[str, Any]:
        return {"collector": self._collector.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._collector.load_state_dict(state["collector"])
