"""What makes an on-policy algorithm one of several ranks that train one model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import set_random_seed

from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.algorithms.on_policy.parallel.backend import RankedBackend
from sb3_ext.algorithms.on_policy.parallel.description import describe_run
from sb3_ext.algorithms.on_policy.parallel.statistics import Moments, merged
from sb3_ext.base import plain_data
from sb3_ext.base.batches import entries_of
from sb3_ext.base.gpus import check_gpus_are_spread, select_gpu
from sb3_ext.base.ranks import Ranks, joined_ranks
from sb3_ext.common.algorithm import Algorithm
from sb3_ext.common.overrides import trusted
from sb3_ext.envs.restoring import write_episodes


class _Report(NamedTuple):
    """What a rank tells the others when it has taken its steps."""

    goes_on: bool
    n_steps: int
    moments: list[Moments]
    endings: list[dict[str, Any]]
    windows: dict[Any, list[float]]
    weight_sums: list[float]


@trusted
class _JobProgressBar(ProgressBarCallback):
    """SB3's counts one rank's steps."""

    _is_stateless = True

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first = self.model.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._first - self.pbar.n)
        return True


class DataParallel(Algorithm):
    """With ``distributed``, the ranks meet at the start of ``learn``, at the end of each rollout, and at each gradient."""

    _option_names: ClassVar[tuple[str, ...]] = ("backend", "distributed")
    distributed: bool
    _has_own_seed = False
    _pooled_windows: dict[Any, list[float]] | None = None

    def _running_moments(self) -> list[RunningMeanStd]:
        """Those that rollouts advance."""
        normalizer = self.get_vec_normalize_env()
        return [] if normalizer is None else [normalizer.ret_rms, *entries_of(vars(normalizer).get("obs_rms", {})).values()]

    def _episode_windows(self) -> dict[Any, Sequence[float]]:
        """Recent returns that are logged beside the env's. ``_pooled_windows`` gets those of all ranks."""
        return {}

    def _shared_parts(self) -> list[Any]:
        """The networks and the optimisers, which must be the same on every rank."""
        return [self.policy, self.policy.optimizer]

    def _follow_leader(self, ranks: Ranks) -> None:
        # As plain data, in which a tensor has no device.
        text, arrays = plain_data.encode([part.state_dict() for part in self._shared_parts() if ranks.is_leader])
        text, arrays = ranks.broadcast(text), ranks.broadcast_bytes(arrays, self.device)
        if not ranks.is_leader:
            for part, state in zip(self._shared_parts(), plain_data.decode(text, arrays), strict=True):
                part.load_state_dict(state)

    def _weight_sums(self) -> list[float]:
        return th.stack([each.detach().sum() for each in self.policy.parameters()]).tolist()

    def _select_gpu(self) -> None:
        if self.distributed and self.device.type == "cuda":
            select_gpu(self.device.index)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._has_own_seed = False

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._has_own_seed = False

    def _join_ranks(self) -> Ranks | None:
        self._ranks = joined_ranks() if self.distributed else None
        if self._ranks is not None and not self._ranks.is_leader:
            self.verbose = 0
            self.set_logger(Logger(None, []))
        return self._ranks

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if self._ranks is None:
            return super()._init_callback(callback, progress_bar)
        root = super()._init_callback(callback)
        return (
            super()._init_callback(CallbackList([root, _JobProgressBar()])) if progress_bar and self._ranks.is_leader else root
        )

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if (ranks := self._join_ranks()) is None:
            return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        root = super()._init_callback(callback)
        last_step = total_timesteps + (0 if reset_num_timesteps else self.num_timesteps)
        ranks.check_alike({**describe_run(self, root), "total_timesteps": last_step})
        if self.device.type == "cuda":
            check_gpus_are_spread(ranks, self.policy.device.index)
        self._follow_leader(ranks)
        for running, moments in zip(own := self._running_moments(), ranks.broadcast([*map(Moments.of, own)]), strict=True):
            moments.put(running)
        if not self._has_own_seed:
            self._take_own_seed(ranks, seeds_envs=reset_num_timesteps or self._last_obs is None)
        self._start_steps()
        setup = super()._setup_learn(total_timesteps, root, reset_num_timesteps, *args, **kwargs)
        self._merge_moments(ranks.gather([*map(Moments.of, own)]))  # A reset has added to them.
        return setup

    def _take_own_seed(self, ranks: Ranks, seeds_envs: bool) -> None:
        """Whatever the ranks were seeded with so far, it was probably the same."""
        assert self.env is not None
        seed = ranks.broadcast(int(np.random.randint(2**31)) if self.seed is None else self.seed) + self.num_timesteps
        own = int(np.random.SeedSequence([seed, ranks.rank]).generate_state(1)[0])
        set_random_seed(own)
        self.action_space.seed(own)
        if seeds_envs:  # As the envs of one process would be.
            self.env.seed(seed + ranks.rank * self.n_envs)
        self._has_own_seed = True

    def _start_steps(self) -> None:
        """Note what ``_finish_steps`` will add to."""
        if self._ranks is not None:
            self._start = self.num_timesteps, [*map(Moments.of, self._running_moments())]
            self._endings: list[dict[str, Any]] = []

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        if self._ranks is not None and dones is not None:
            for info in (infos[env] for env in dones.nonzero()[0].tolist()):
                self._endings.append({key: info[key] for key in ("episode", "is_success") if key in info})

    def _finish_steps(self, goes_on: bool) -> bool:
        """Whether every rank goes on. Each then has the steps, the statistics and the episodes of all."""
        if (ranks := self._ranks) is None:
            return goes_on
        n_steps, moments = (self.num_timesteps - self._start[0]) // ranks.size, [*map(Moments.of, self._running_moments())]
        windows = {key: list(each) for key, each in self._episode_windows().items()}
        reports = ranks.gather(_Report(goes_on, n_steps, moments, self._endings, windows, self._weight_sums()))
        if not all(np.allclose(each.weight_sums, reports[0].weight_sums, rtol=1e-5, atol=1e-5) for each in reports):
            warnings.warn(
                "The ranks' weights had drifted apart, so all have taken those of rank 0. A callback that changes the model "
                "must run on every rank, which those under EvalCallback do not.",
                stacklevel=1,
            )
            self._follow_leader(ranks)
        self.num_timesteps = self._start[0] + sum(each.n_steps for each in reports)
        self._merge_moments([each.moments for each in reports])
        self._pooled_windows = {key: [value for each in reports for value in each.windows[key]] for key in windows}
        others = [ending for rank, each in enumerate(reports) if rank != ranks.rank for ending in each.endings]
        super()._update_info_buffer(others, np.ones(len(others), bool))
        if ranks.is_leader and self.env is not None:
            write_episodes(self.env, [ending["episode"] for ending in others if "episode" in ending])
        return all(each.goes_on for each in reports)

    def _merge_moments(self, every_rank: list[list[Moments]]) -> None:
        for running, start, *own in zip(self._running_moments(), self._start[1], *every_rank, strict=True):
            merged(start, own).put(running)

    @contextmanager
    def _updating_together(self, learners: Sequence[Learner]) -> Iterator[None]:
        """Inside, every gradient of ``learners`` is the mean over the ranks."""
        if (ranks := self._ranks) is None:
            yield
            return
        own_backends = [learner.backend for learner in learners]
        for learner in learners:
            learner.backend, learner.ranks = RankedBackend(learner.backend, ranks, learner.policy), ranks
        try:
            yield
        finally:
            for learner, backend in zip(learners, own_backends, strict=True):
                learner.backend, learner.ranks = backend, None
        ranks.broadcast_tensors(list(self.policy.buffers()))  # Such as a batch norm's, which no gradient moves.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_has_own_seed", "_pooled_windows", "_start", "_endings"]
