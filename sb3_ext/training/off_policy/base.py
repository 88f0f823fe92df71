"""The off-policy loop: setting up a run, and running an algorithm's updates between rollouts."""

from collections.abc import Mapping
from typing import Self, cast

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext.core.checks import checked_learning_rate
from sb3_ext.core.errors import NonFiniteError, RankError, WorkerError
from sb3_ext.core.overrides import overrides
from sb3_ext.core.schedules import ScheduleFunction
from sb3_ext.envs.vec.checked_steps import is_trusted
from sb3_ext.envs.vec.normalization import has_finite_statistics
from sb3_ext.envs.vec.stepping import stop_mujoco_profiler
from sb3_ext.envs.workers.pool import rest_workers
from sb3_ext.nn import ops
from sb3_ext.nn.network import in_their_precision
from sb3_ext.training.callback_tree import needs_scores, report_env_crash
from sb3_ext.training.off_policy.collecting import Collecting
from sb3_ext.training.off_policy.exploration import batched_noise, set_deviation
from sb3_ext.training.off_policy.networked import Networks
from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.replay import (
    Batch,
    is_plain,
    sample_arrays,
    sample_plain,
    sample_tensors,
)

_HOOKS = ("make_networks", "update", "_setup_model")
"""A subclass may override these and lose no speed. An update changes the policy only through its networks."""


class OffPolicyBase(Collecting[Networks]):
    """The base class of our off-policy algorithms. A subclass adds its settings, ``make_networks`` and ``update``."""

    noise_std: float | ScheduleFunction | None = None
    """A schedule for the standard deviation of ``action_noise``."""
    _callback: BaseCallback | None = None
    _gradient_step = 0
    """The index of the current update within its call of ``train``."""

    def update(self, batch: Batch) -> Mapping[str, float | ops.Value]:
        """Train ``networks`` on one minibatch.

        :return: Metrics by name. Their means over a call of ``train`` are logged under ``train/``.
        """
        raise NotImplementedError

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches."""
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
                    metrics = self.update(batch)
                except NonFiniteError as error:
                    raise NonFiniteError(f"The update after step {self.num_timesteps} failed. {error}") from None
                self._n_updates += 1
                for name, value in metrics.items():
                    history.setdefault(name, []).append(value if isinstance(value, (float, int)) else value.item())
        self._record_metrics({name: sum(values) / len(values) for name, values in history.items()})

    def _record_metrics(self, metrics: Mapping[str, float]) -> None:
        logger = self.logger
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in metrics.items():
            logger.record(f"train/{name}", value)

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
            # SB3's VecNormalize lets a NaN into its statistics, which would spoil the newest checkpoint.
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
        self._prepare_to_collect(resets_env)
        return total, root

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name == "noise_std":
            set_deviation(self.action_noise, value)

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if "action_noise" in names and "noise_std" not in names:
            vars(self).pop("noise_std", None)

    def _excluded_save_params(self) -> list[str]:
        of_the_back_end = ["_networks", "_acting_network", "_is_undisturbed", "_checked_for", "_plain_buffer"]
        of_the_loop = ["_is_collecting", "_is_env_trusted", "_stepping_from", "_callback", "_gradient_step"]
        return [*super()._excluded_save_params(), *of_the_back_end, *of_the_loop, "_backlog", "_batched_noise"]
