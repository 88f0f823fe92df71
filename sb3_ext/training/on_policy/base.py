"""SB3's on-policy base class on our collector and back ends."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ext.core.checks import check_flag
from sb3_ext.core.log_keys import record_named, record_return_spread
from sb3_ext.core.overrides import overrides
from sb3_ext.distributed.gpus import select_gpu
from sb3_ext.distributed.ranks import Ranks, joined_ranks
from sb3_ext.envs.vec.infos import Infos, Observations
from sb3_ext.envs.vec.masks import PolicyMasks, warn_of_unused_masks
from sb3_ext.envs.vec.sharded import ShardedVecEnv
from sb3_ext.envs.vec.stepping import stop_mujoco_profiler
from sb3_ext.envs.workers.pool import rest_workers
from sb3_ext.multiagent.central import CENTRAL_ROW
from sb3_ext.multiagent.router import AgentGroup, AgentRouter
from sb3_ext.nn.kernels.threads import use_threads
from sb3_ext.nn.masking import masked
from sb3_ext.nn.policies.layer_norm import with_layer_norm
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.nn.precision import Precision, check_precision, dtype_of
from sb3_ext.nn.support import why_not_observations
from sb3_ext.spaces.batches import entries_of
from sb3_ext.spaces.masks import MaskLayout, choice_counts
from sb3_ext.training.algorithm import Algorithm
from sb3_ext.training.data_parallel import DataParallel, JobProgressBar, Replicated
from sb3_ext.training.device import choose_device
from sb3_ext.training.on_policy import side_by_side
from sb3_ext.training.on_policy.backend import flatten
from sb3_ext.training.on_policy.checks import check_fits_in_memory, naming_small_images, sequence_length_for, step_bytes
from sb3_ext.training.on_policy.collector import Collector
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.natural.optimizers import kfacs_of
from sb3_ext.training.on_policy.ranked_backend import averaged_gradients
from sb3_ext.training.on_policy.rules import PPORule, Update, UpdateRule
from sb3_ext.training.on_policy.tuned_backend import TunedBackend
from sb3_ext.training.on_policy.tuned_support import why_not_tuned
from sb3_ext.training.on_policy.value_normalization import why_not_normalizable
from sb3_ext.training.rank_description import describe_run


def _stock_buffer_class(space: spaces.Space) -> type[RolloutBuffer]:
    return DictRolloutBuffer if isinstance(space, spaces.Dict) else RolloutBuffer


def _with_float_boxes(space: spaces.Space) -> spaces.Space:
    """``space`` with its integer Boxes as floats, except for images and the central critic's row index.

    ``VecNormalize`` keeps such a Box's dtype, and an integer buffer would truncate the normalised observations.
    """
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, each if key == CENTRAL_ROW else _with_float_boxes(each)) for key, each in space.items()])
    is_integer = isinstance(space, spaces.Box) and space.dtype.kind != "f" and not is_image_space(space)
    return spaces.Box(-np.inf, np.inf, space.shape) if is_integer else space


class OnPolicyBase(Algorithm, OnPolicyAlgorithm):
    """The base class of our on-policy algorithms. List it after SB3's class, so that SB3's ``super()`` calls arrive here.

    It holds a ``Collector``, with the learners and the router, and on several ranks a ``DataParallel``.
    """

    _option_names: ClassVar[tuple[str, ...]] = (
        *("backend", "distributed", "sequence_length", "huber_value_loss", "precision"),
        *("action_masks", "normalize_values"),
    )
    _more_action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = ()
    """The action spaces that this class supports and its SB3 parent does not."""
    distributed: bool
    sequence_length: int | None
    huber_value_loss: bool
    precision: Precision
    action_masks: bool | None = None
    normalize_values: bool | None = False
    """``None`` stands for ACKTR's default, until its policies are built."""
    _is_new: bool
    _parallel: DataParallel | None = None
    _has_own_seed = False

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *,
        supported_action_spaces: tuple[type, ...],
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, supported_action_spaces=(*supported_action_spaces, *self._more_action_spaces), **kwargs)

    def _setup_model(self) -> None:
        if self.action_masks is not None:
            check_flag("action_masks", self.action_masks)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        with naming_small_images():
            self.policy = self._make_policy()
        for policy in self._acting_policies():
            self._prepare_policy(policy)
        if self.normalize_values is None:
            self.normalize_values = not any(map(why_not_normalizable, self._acting_policies()))
        choose_device(self, needs_gpu=self.precision == "fp16")
        if self.distributed and self.device.type == "cuda":
            select_gpu(self.device.index)
        self.policy = self.policy.to(self.device)
        if self._is_new:  # A loaded model may only have to play, so it is checked when it learns.
            self._check_settings()
        self.rollout_buffer = self._make_rollout_buffer()
        self._collector = self._make_collector()
        self._configure_learners()
        self._choose_backend(self.rollout_buffer)
        if not self._is_device_auto:
            self._maybe_recommend_cpu()

    def _acting_policies(self) -> list[ActorCriticPolicy]:
        """Each agent's policy."""
        return [self.policy]

    def _check_settings(self) -> None:
        has_kfac = any(kfacs_of(policy.optimizer) for policy in self._acting_policies())
        check_precision(self.precision, self.device, has_kfac)
        self._check_value_normalization()
        if self.rollout_buffer_class not in (None, RolloutBuffer, DictRolloutBuffer):
            return  # A custom buffer may keep its data elsewhere.
        check_fits_in_memory(self._step_bytes() * self._rollout_length() * self.n_envs, self._rollout_length(), self.n_envs)

    def _check_value_normalization(self) -> None:
        check_flag("normalize_values", self.normalize_values)
        if not self.normalize_values:
            return
        policies = set(self._acting_policies())
        reason = next(filter(None, map(why_not_normalizable, policies)), None)
        if reason is None and len({policy.value_net for policy in policies}) < len(policies):
            reason = "two agents' policies share their value_net"
        if reason is not None:
            raise ValueError(
                f"normalize_values rescales each critic's last layer, but {reason}. Pass normalize_values=False, and "
                "normalise the rewards with make_vec_env(..., normalize=True)."
            )

    def _step_bytes(self) -> int:
        """The bytes that a rollout stores for one step of one env."""
        return sum(step_bytes(self._stored_space(policy), policy.action_space) for policy in self._acting_policies())

    def _configure_learners(self) -> None:
        """Pass the precision and sequence length to the learners. Each rollout calls this, since users may change them."""
        dtype = dtype_of(self.precision)
        sequence_length = self._sequence_length()
        for learner in self._collector.learners:
            state = learner.state
            state.dtype = dtype
            state.sequence_length = sequence_length
            state.loss_scaler = (state.loss_scaler or th.amp.GradScaler(self.device.type)) if dtype is th.float16 else None

    def _minibatch_size(self) -> int | None:
        """The rows in a minibatch, or ``None`` if a minibatch always holds whole rollouts."""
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

    def _prepare_policy(self, policy: ActorCriticPolicy) -> None:
        """Complete an agent's new policy, before it moves to its device."""

    def _policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs

    def _make_rollout_buffer(self) -> RolloutBuffer:
        self.rollout_buffer_class = self.rollout_buffer_class or _stock_buffer_class(self._stored_space(self.policy))
        return self._buffer_for(self.policy)

    def _buffer_for(self, policy: ActorCriticPolicy, n_agents: int = 1) -> RolloutBuffer:
        space = self._stored_space(policy)
        if self.env is None or self.get_vec_normalize_env() is not None:
            space = _with_float_boxes(space)
        buffer_class = self.rollout_buffer_class or _stock_buffer_class(space)
        if self.action_masks and choice_counts(policy.action_space):
            space = MaskLayout(policy.action_space, "the policy").stored_space(space)
            buffer_class = DictRolloutBuffer if buffer_class is RolloutBuffer else buffer_class
            if not issubclass(buffer_class, DictRolloutBuffer):
                raise ValueError(
                    f"Action masks are stored as an entry of the observations, and {buffer_class.__name__} cannot hold one. "
                    "Derive it from DictRolloutBuffer."
                )
        return buffer_class(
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

    def _make_router(self) -> AgentRouter:
        return AgentRouter(self._observations, self._actions, self._make_masks())

    def _make_masks(self) -> PolicyMasks | None:
        return PolicyMasks(self.policy.action_space) if self.action_masks else None

    def _make_learner(self, group: AgentGroup) -> Learner:
        return Learner(group)

    def _make_collector(self) -> Collector:
        router = self._make_router()
        learners = [self._make_learner(group) for group in router.groups]
        if self._rollout_length() > self.n_steps:
            for learner in learners:
                learner.segment_length = self.n_steps
        return Collector(learners, router)

    def _members(self, rollout_buffer: Any) -> list[tuple[ActorCriticPolicy, RolloutBuffer]]:
        """Each learner's policy and buffer."""
        return [(self.policy, rollout_buffer)]

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name in ("gamma", "gae_lambda"):
            for _, buffer in self._members(self.rollout_buffer):
                setattr(buffer, name, value)

    def _why_not_tuned(self, buffer: Any) -> str | None:
        if self.precision != "float32":
            return f"the tuned back end cannot run precision={self.precision!r}"
        members = self._members(self.rollout_buffer if buffer is None else buffer)
        for learner, member in zip(self._collector.learners, members, strict=True):
            reason = why_not_tuned(*member)
            if reason:
                return f"the tuned back end cannot run {learner}: {reason}"
        return None

    def _attach_learners(self, rollout_buffer: RolloutBuffer) -> None:
        tuned = self._choose_backend(rollout_buffer)
        for learner, (policy, buffer) in zip(self._collector.learners, self._members(rollout_buffer), strict=True):
            learner.attach(policy, buffer, tuned)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._has_own_seed = False

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._has_own_seed = False

    def _join_ranks(self) -> Ranks | None:
        self._ranks = joined_ranks() if self.distributed else None
        self._parallel = None if self._ranks is None else DataParallel(self._ranks)
        if self._ranks is not None and not self._ranks.is_leader:
            self.verbose = 0
            self.set_logger(Logger(None, []))
        return self._ranks

    def _shared_parts(self) -> list[Replicated]:
        """The networks and the optimisers, which must be the same on every rank."""
        return [self.policy, self.policy.optimizer]

    def _running_moments(self) -> list[RunningMeanStd]:
        """The running statistics that rollouts update: the normaliser's and the router's."""
        normalizer = self.get_vec_normalize_env()
        own = [] if normalizer is None else [normalizer.ret_rms, *entries_of(vars(normalizer).get("obs_rms", {})).values()]
        return own + self._collector.router.running_moments()

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if self._ranks is None:
            return super()._init_callback(callback, progress_bar)
        root = super()._init_callback(callback)
        if progress_bar and self._ranks.is_leader:
            return super()._init_callback(CallbackList([root, JobProgressBar()]))
        return root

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
        if reset_num_timesteps:
            for returns in self._collector.router.recent_returns().values():
                returns.clear()
        self._join_ranks()
        parallel = self._parallel
        if parallel is not None:
            callback = super()._init_callback(callback)
            last_step = total_timesteps + (0 if reset_num_timesteps else self.num_timesteps)
            parallel.ranks.check_alike({**describe_run(self, callback), "total_timesteps": last_step})
            parallel.start_training(self, self._shared_parts(), self._running_moments())
            if not self._has_own_seed:
                parallel.seed_each_rank(self, seeds_envs=resets_env)
                self._has_own_seed = True
            parallel.start_steps(self.num_timesteps, self._running_moments())
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if parallel is not None:
            parallel.all_reduce_moments(self._running_moments())  # Resetting the env has updated them.
        assert self.env is not None
        if resets_env:
            self._collector.restart(self.env)
        if self.action_masks is None:
            warn_of_unused_masks(self.env)
        return setup

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Predict actions as in SB3, from observations as the training env gave them. For raw ones, use ``raw_policy``.

        :param action_masks: The legal actions. A model trained with masks reads them from the observation, if it has any.
        """
        with masked(self.policy, self._masks_to_predict_with(observation, action_masks)):
            return super().predict(observation, state, episode_start, deterministic)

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
        self._iteration = iteration = 0  # Callbacks may read SB3's local ``iteration``.
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None
        while self.num_timesteps < total_timesteps and self.collect_rollouts(
            self.env, callback, self.rollout_buffer, self._rollout_length()
        ):
            self._iteration += 1
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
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
        assert self._last_episode_starts is not None
        self._configure_learners()
        self._attach_learners(rollout_buffer)
        callback.update_locals({"rollout_buffer": rollout_buffer})
        self._collector.start(self, env, self._last_obs, self._last_episode_starts, n_rollout_steps)
        if isinstance(env.unwrapped, (ShardedVecEnv, SubprocVecEnv)):  # Its processes need the cores.
            use_threads(1)
        if not self._take_steps(env, callback):
            return False
        rest_workers(env)
        use_threads(self._count_threads())
        self._complete_rewards(rollout_buffer)
        self._collector.finish(callback, self.device)
        callback.on_rollout_end()
        return True

    def _take_steps(self, env: VecEnv, callback: BaseCallback) -> bool:
        """Take the rollout's steps. Return False if a callback on any rank asked to stop."""
        parallel = self._parallel
        if parallel is None:
            return self._collector.take_steps(self, env, callback, self._end_step, n_ranks=1)
        parallel.start_steps(self.num_timesteps, self._running_moments())
        continue_training = self._collector.take_steps(self, env, callback, self._end_step, parallel.ranks.size)
        returns = self._collector.router.recent_returns()
        continue_training = parallel.finish_steps(
            self, continue_training, self._shared_parts(), self._running_moments(), returns
        )
        super()._update_info_buffer(parallel.other_episode_infos, np.ones(len(parallel.other_episode_infos), bool))
        return continue_training

    def _end_step(self, new_obs: Observations, dones: np.ndarray, infos: Infos) -> None:
        self._update_info_buffer(infos, dones)
        if self._parallel is not None:
            self._parallel.record_episode_ends(dones, infos)
        self._last_obs = new_obs
        self._last_episode_starts = dones

    def _complete_rewards(self, rollout_buffer: RolloutBuffer) -> None:
        """A hook to change the rewards in the full buffer, before advantages are computed."""

    def dump_logs(self, iteration: int = 0) -> None:
        pooled = None if self._parallel is None else self._parallel.recent_returns
        self._record_returns(pooled or self._collector.router.recent_returns())
        record_return_spread(self.logger, self.ep_info_buffer)
        super().dump_logs(iteration)

    def _record_returns(self, returns: Mapping[str, Sequence[float]]) -> None:
        """Log each agent's recent returns. A single policy has no agents, and logs nothing here."""

    def _train_with(self, rule: UpdateRule, follows_schedule: bool = True) -> None:
        """Update every agent that acted in the last rollout. SB3's log keys hold the mean over them.

        :param follows_schedule: False if the rule sets the learning rates itself.
        """
        self.policy.set_training_mode(True)
        self._attach_learners(self.rollout_buffer)
        if follows_schedule:
            self._schedule_learning_rates()
        learners = [each for each in self._collector.learners if not self._collector.router.is_frozen(each.group)]
        with ExitStack() as stack:
            if self._ranks is not None:
                stack.enter_context(averaged_gradients(learners, self._ranks, self.policy))
            for learner in learners if self.normalize_values else ():
                stack.enter_context(learner.normalized_values())
            updates = list(self._updates(learners, rule))
        n_updates = 0
        values: dict[str, list[float]] = {}
        for learner, update in updates:
            n_updates = max(n_updates, update.n_updates)
            metrics = {**update.metrics, **learner.diagnostics()}
            if self.normalize_values:
                metrics["value_scale"] = learner.return_moments.scale
            self._record_agent(learner, metrics)
            for key, value in metrics.items():
                values.setdefault(key, []).append(value)
        # SB3's update leaves the buffer flattened, and a subclass's train() may rely on that. Flattening copies the buffer.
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

    def _updates(self, learners: list[Learner], rule: UpdateRule) -> Iterator[tuple[Learner, Update]]:
        if type(rule) is PPORule and side_by_side.is_possible(learners, rule):
            return side_by_side.updates(learners, rule, self.num_timesteps)
        return ((each, rule.update(each)) for each in learners if each.start_update(self.num_timesteps))

    def _schedule_learning_rates(self) -> None:
        self._update_learning_rate(self.policy.optimizer)

    def _record_agent(self, learner: Learner, metrics: dict[str, float]) -> None:
        """Log one agent's own metrics. A single policy has only SB3's keys."""
        if learner.group.name is None:
            return
        for key, value in {**metrics, "learning_rate": learner.policy.optimizer.param_groups[0]["lr"]}.items():
            record_named(self.logger, "train", learner.group.name, key, value)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collector", "_iteration", "_is_new", "_parallel", "_has_own_seed"]

    def _own_state(self) -> dict[str, Any]:
        return {"collector": self._collector.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._collector.load_state_dict(state["collector"])
