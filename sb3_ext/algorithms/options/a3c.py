"""OptionA3C."""

import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.options.checks import check_arguments, check_picklable, single_raw_env
from sb3_ext.algorithms.options.cloning import Cloner, holds_finished_clones, take_behaviours
from sb3_ext.algorithms.options.player import Decision, Episode, Player, RewardName, Settings, Step
from sb3_ext.algorithms.options.policy import OptionPolicy
from sb3_ext.algorithms.options.sets import stored_options
from sb3_ext.algorithms.options.skills.base import Skills
from sb3_ext.algorithms.options.update import apply_gradient, compute_gradient
from sb3_ext.algorithms.options.usage import Usage
from sb3_ext.algorithms.options.workers import Workers
from sb3_ext.core.checks import checked_learning_rate
from sb3_ext.core.errors import WorkerError
from sb3_ext.core.log_keys import record_return_spread
from sb3_ext.core.option import Option
from sb3_ext.envs.factory import as_vec_env, copy_builder
from sb3_ext.envs.restoring import describe_env, write_episodes
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.spaces.batches import rows_of
from sb3_ext.training.algorithm import Algorithm, ThreadCount
from sb3_ext.training.callback_tree import report_env_crash


class OptionA3C(Algorithm):
    """An LSTM controller that learns by A3C which option to run next. It runs on the CPU, and reads raw observations.

    ``learn`` first clones the options that have ``clone=True``, and then trains the controller. Arguments not listed here
    are as for SB3's A2C.

    :param env: One env. With several workers it must be an id, a function, or a result of ``sb3_ext.make_vec_env``.
    :param n_steps: The maximum number of decisions in one update. The end of an episode also triggers an update.
    :param options: A dict from names to ``Option``, or a ``PickAndPlaceSkills`` or ``PushSkills``. By default Fetch's and
        Panda's tasks get their skills, and an env with Discrete actions gets ``"primitive"``: a one-step option per action.
    :param features: Maps a raw observation to the vector that the networks read. By default, the features of the skills, or
        else the flattened observation.
    :param n_workers: With more than one, each worker runs in its own process and updates shared weights without a lock.
    :param discount: An option of k steps is discounted by ``gamma ** k`` with ``"duration"``, and by ``gamma`` with
        ``"decision"``.
    :param controller_reward: ``"env"`` is the env's reward. ``"sparse"`` pays at the end of an episode: 10 with
        ``is_success``, and -1 without. ``"dense"`` pays 1 or -1 at the end, and 1 for each option's first success in
        an episode.
    :param cloning_steps: The length of the cloning phase, in env steps. During it, options are picked at random.
    :param behaviours: The zip of an earlier model with the same options. Its clones are reused, and cloning is skipped.
    :param n_threads: Has no effect, since this algorithm runs no kernels. Use ``n_workers``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(("MlpPolicy", "MultiInputPolicy"), OptionPolicy)
    _option_names: ClassVar[tuple[str, ...]] = ("n_workers", "discount", "controller_reward", "cloning_steps")
    policy: OptionPolicy
    _cloner: Cloner | None
    _is_in_callback = False

    def __init__(
        self,
        policy: str | type[OptionPolicy],
        env: GymEnv | str | Callable[[], Any],
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 32,
        gamma: float = 0.99,
        gae_lambda: float = 0.9,
        ent_coef: float = 0.01,
        vf_coef: float = 0.5,
        max_grad_norm: float = 250.0,
        *,
        options: Mapping[str, Option] | Skills | str | None = None,
        features: Callable[[Any], Any] | None = None,
        n_workers: int = 1,
        discount: Literal["duration", "decision"] = "duration",
        controller_reward: RewardName = "env",
        cloning_steps: int = 5000,
        behaviours: str | os.PathLike[str] | None = None,
        n_threads: ThreadCount = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        if str(device) not in ("auto", "cpu"):
            raise ValueError(f"OptionA3C decides one step at a time, and runs on the CPU, not on {device}. Pass device='cpu'.")
        self.n_threads = n_threads
        super().__init__(
            self._get_policy_from_name(policy) if isinstance(policy, str) else policy,  # SB3 refuses "MlpPolicy" for Dicts.
            None if env is None else as_vec_env(env),
            learning_rate,
            dict(policy_kwargs or {}),
            stats_window_size,
            tensorboard_log,
            verbose,
            "cpu",
            seed=seed,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        self.n_steps = n_steps
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.ent_coef = ent_coef
        self.vf_coef = vf_coef
        self.max_grad_norm = max_grad_norm
        self.options: Any = options
        self.features = features
        self.n_workers = n_workers
        self.discount = discount
        self.controller_reward = controller_reward
        self.cloning_steps = cloning_steps
        if _init_setup_model:
            self._setup_model()
            if behaviours is not None:
                self._take_behaviours(behaviours)

    def _take_behaviours(self, path: str | os.PathLike[str]) -> None:
        take_behaviours(self.policy, path)
        self._cloner = None

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return single_raw_env(env)

    def _setup_model(self) -> None:
        self._take_schedules()
        check_arguments(self)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        env_id = "" if self.env is None else describe_env(self.env).get("id", "")
        self.options = stored_options(self.options, env_id, self.action_space)
        self.policy = self.policy_class(  # type: ignore[assignment]
            self.observation_space, self.action_space, self.lr_schedule, self.options, self.features, **self.policy_kwargs
        )
        self._cloner = Cloner(self.policy) if self.policy.cloned else None
        self._episode = Episode(self.policy.empty_memory(), set())
        self._usage = Usage(self._stats_window_size)
        check_picklable(self.features, "features")
        for name, option in zip(self.policy.names, self.policy.options, strict=True):
            check_picklable(option, f"Option {name!r}")
        if self.n_workers > 1 and self.env is not None and self.num_timesteps == 0:
            self._env_factory()

    def _env_factory(self) -> Callable[[], Any]:
        assert self.env is not None
        build = copy_builder(self.env)
        check_picklable(build, "The env factory", "n_workers above 1")
        return build

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None:
            self._episode = Episode(self.policy.empty_memory(), set())
        if reset_num_timesteps:
            self._usage = Usage(self._stats_window_size)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if self.num_timesteps == 0:  # Fail now on an option whose actions do not fit, not when it is first picked.
            obs = rows_of(self._last_obs, 0)
            for index in np.flatnonzero(self.policy.allowed(obs)).tolist():
                self.policy.act_as_given(index, obs)
        if self._cloner is not None and self.cloning_steps - self._cloner.n_steps >= total_timesteps:
            warnings.warn(
                "These steps all go into cloning, so the controller learns nothing. See cloning_steps.", stacklevel=3
            )
        return result

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 20,
        tb_log_name: str = "OptionA3C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. ``total_timesteps`` counts env steps, including those of cloning. ``log_interval`` counts episodes."""
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        env = self.env
        with ExitStack() as stack:
            workers = None
            if self.n_workers > 1:
                workers = stack.enter_context(closing(Workers(self.n_workers, self._env_factory(), self.policy)))
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                callback.on_rollout_start()
                episodes_before = self._episode_num
                if not self._take_rollout(callback, workers):
                    break
                if log_interval and self._episode_num > episodes_before and self._episode_num % log_interval == 0:
                    self.dump_logs()
        callback.on_training_end()
        return self

    def _take_rollout(self, callback: BaseCallback, workers: Workers | None) -> bool:
        """Run one rollout and its update. Return False if a callback stopped training."""
        self._is_in_callback = False
        try:
            if workers is None or self._cloner is not None:
                return self._play_and_train(callback)
            return self._consume_worker_rollout(workers, callback)
        except Exception as error:
            if not self._is_in_callback or isinstance(error, WorkerError):
                report_env_crash(callback)
            raise

    def _settings(self) -> Settings:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        rate = checked_learning_rate(self.lr_schedule(self._current_progress_remaining), self.num_timesteps)
        return Settings._make(getattr(self, name) for name in Settings._fields)._replace(learning_rate=rate)

    def _play_and_train(self, callback: BaseCallback) -> bool:
        assert self.env is not None

        def on_step(step: Step) -> bool:
            self._last_obs = step.new_obs
            self._last_episode_starts = step.dones
            return self._on_step(callback, step, worker=0)

        settings = self._settings()
        cloner = self._cloner
        observer = None if cloner is None else cloner.observe
        rollout = Player(self.policy, self.env, self._episode, settings, on_step, observer).play(self._last_obs)
        if rollout is None:
            return False
        self._end_rollout(callback, rollout.decisions)
        if cloner is None:
            losses = compute_gradient(self.policy.controller, rollout, settings)
            apply_gradient(self.policy.controller, self.policy.optimizer, settings)
            self._record_update(losses, settings)
        else:
            progress = cloner.n_steps / self.cloning_steps
            n_new_steps = sum(decision.length for decision in rollout.decisions)
            loss = cloner.fit(n_new_steps, progress)
            self.logger.record("cloning/loss", loss)
            self.logger.record("cloning/progress", min(progress, 1.0))
            if progress >= 1:
                self._cloner = None
                if self.verbose >= 1:
                    print(f"Cloned the options in {self._episode_num} episodes. Training the controller.")
        return True

    def _consume_worker_rollout(self, workers: Workers, callback: BaseCallback) -> bool:
        """Pass a worker's next rollout through the callbacks and the logs, as if it had been collected in this process."""
        assert self.env is not None
        settings = self._settings()
        report = workers.next_report(settings)
        for step in report.steps:
            if "episode" in step.infos[0]:
                write_episodes(self.env, [step.infos[0]["episode"]])
            if not self._on_step(callback, step, report.worker):
                return False
        self._end_rollout(callback, report.decisions)
        self._record_update(report.losses, settings)
        return True

    def _on_step(self, callback: BaseCallback, step: Step, worker: int) -> bool:
        self.num_timesteps += 1
        self._episode_num += int(step.dones[0])
        self._update_info_buffer(step.infos, step.dones)
        callback.update_locals({**step._asdict(), "worker": worker})
        return bool(self._call_callback(callback.on_step))

    def _end_rollout(self, callback: BaseCallback, decisions: list[Decision]) -> None:
        self._usage.add(decisions)
        self._call_callback(callback.on_rollout_end)

    def _call_callback(self, method: Callable[[], Any]) -> Any:
        # The flag stays set if the callback raises. That is not an env crash, so an exact resume remains possible.
        self._is_in_callback = True
        result = method()
        self._is_in_callback = False
        return result

    def _record_update(self, losses: dict[str, float], settings: Settings) -> None:
        self._n_updates += 1
        for name, value in losses.items():
            self.logger.record_mean(f"train/{name}", value)
        self.logger.record("train/learning_rate", settings.learning_rate)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def dump_logs(self) -> None:
        """Write the statistics of the latest episodes and decisions."""
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", fmean(each["r"] for each in self.ep_info_buffer))
            self.logger.record("rollout/ep_len_mean", fmean(each["l"] for each in self.ep_info_buffer))
        record_return_spread(self.logger, self.ep_info_buffer)
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", fmean(self.ep_success_buffer))
        self._usage.record(self.logger, self.policy)
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. This ends the cloning phase, unless the parameters come from a zip that was saved during it."""
        super().set_parameters(load_path_or_dict, exact_match, device)
        if isinstance(load_path_or_dict, dict) or holds_finished_clones(ModelFile.read(load_path_or_dict)):
            self._cloner = None

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_cloner", "_episode", "_usage", "_is_in_callback"]

    def _own_state(self) -> dict[str, Any]:
        return {
            "has_features": self.features is not None,
            "example": self.policy.example,
            "names": self.policy.names,
            "cloned": self.policy.cloned,
            "cloner": self._cloner and self._cloner.state_dict(),
            "episode": dict(vars(self._episode)),
            "recent": self._usage.to_array(),
        }

    def _load_own_state(self, state: dict[str, Any]) -> None:
        if (state["names"], state["cloned"]) != (self.policy.names, self.policy.cloned):
            raise ValueError(f"The saved model has the options {state['names']}. Pass options= with those names and clones.")
        if state["has_features"] and self.features is None:
            raise ValueError("The saved model's features function cannot be found. Pass it as load(..., features=...).")
        self._cloner = state["cloner"] and Cloner(self.policy)
        if self._cloner is not None:
            self._cloner.load_state_dict(state["cloner"])
        self._episode = Episode(**state["episode"])
        self._usage.load_array(state["recent"])

    def _honour_overrides(self, names: set[str]) -> None:
        if "behaviours" in names:
            self._take_behaviours(vars(self).pop("behaviours"))
