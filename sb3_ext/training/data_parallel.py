"""Data-parallel training: several ranks collect rollouts and train one model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import set_random_seed

from sb3_ext.core import plain_data
from sb3_ext.core.overrides import trusted
from sb3_ext.distributed.gpus import check_gpus_are_spread
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.distributed.statistics import Moments, merged
from sb3_ext.envs.restoring import write_episodes

Replicated = th.nn.Module | th.optim.Optimizer
"""A part of a model that must be the same on every rank."""


class _RolloutSummary(NamedTuple):
    """What each rank sends to the others at the end of a rollout."""

    continue_training: bool
    n_steps: int
    moments: list[Moments]
    episode_infos: list[dict[str, Any]]
    returns: dict[str, list[float]]
    weight_sums: list[float]


@trusted
class JobProgressBar(ProgressBarCallback):
    """A progress bar over the steps of all ranks. SB3's own would count only this rank's."""

    _is_stateless = True

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first = self.model.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._first - self.pbar.n)
        return True


class DataParallel:
    """Keeps a model in sync on all ranks during one ``learn``: at its start, and at the end of each rollout.

    Methods take a model's parts and its running statistics anew each time, since resuming and callbacks may replace them.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.recent_returns: dict[str, list[float]] = {}
        """Each agent's recent returns on all ranks, at the end of the last rollout."""
        self.other_episode_infos: list[dict[str, Any]] = []
        """The infos of the episodes that ended on the other ranks in that rollout."""

    def start_training(self, model: BaseAlgorithm, parts: Sequence[Replicated], running: Sequence[RunningMeanStd]) -> None:
        """Give every rank the leader's weights, optimisers and statistics."""
        if model.device.type == "cuda":
            check_gpus_are_spread(self.ranks, model.policy.device.index)
        self._broadcast(parts, model.device)
        for own, moments in zip(running, self.ranks.broadcast([*map(Moments.of, running)]), strict=True):
            moments.put(own)

    def _broadcast(self, parts: Sequence[Replicated], device: th.device) -> None:
        # As plain data, in which a tensor has no device.
        text, arrays = plain_data.encode([part.state_dict() for part in parts if self.ranks.is_leader])
        text = self.ranks.broadcast(text)
        arrays = self.ranks.broadcast_bytes(arrays, device)
        if not self.ranks.is_leader:
            for part, state in zip(parts, plain_data.decode(text, arrays), strict=True):
                part.load_state_dict(state)

    def seed_each_rank(self, model: BaseAlgorithm, seeds_envs: bool) -> None:
        """Give each rank its own seed, since all have probably been seeded alike so far.

        :param seeds_envs: Whether to seed the envs too.
        """
        assert model.env is not None
        base_seed = int(np.random.randint(2**31)) if model.seed is None else model.seed
        seed = self.ranks.broadcast(base_seed) + model.num_timesteps
        own = int(np.random.SeedSequence([seed, self.ranks.rank]).generate_state(1)[0])
        set_random_seed(own)
        model.action_space.seed(own)
        if seeds_envs:  # Consecutive seeds, as if one process held all the envs.
            model.env.seed(seed + self.ranks.rank * model.n_envs)

    def start_steps(self, timesteps: int, running: Sequence[RunningMeanStd]) -> None:
        """Record the step count and the statistics before this rank adds to them."""
        self._first_timestep = timesteps
        self._first_moments = [*map(Moments.of, running)]
        self._episode_infos: list[dict[str, Any]] = []

    def record_episode_ends(self, dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> None:
        """Keep the episodes that a step has ended, for the other ranks."""
        for env in dones.nonzero()[0].tolist():
            self._episode_infos.append({key: infos[env][key] for key in ("episode", "is_success") if key in infos[env]})

    def all_reduce_moments(self, running: Sequence[RunningMeanStd]) -> None:
        """Add to these statistics what the other ranks have added since ``start_steps``."""
        self._merge_moments(running, self.ranks.gather([*map(Moments.of, running)]))

    def _merge_moments(self, running: Sequence[RunningMeanStd], every_rank: list[list[Moments]]) -> None:
        for own, start, *grown in zip(running, self._first_moments, *every_rank, strict=True):
            merged(start, grown).put(own)

    def finish_steps(
        self,
        model: BaseAlgorithm,
        continue_training: bool,
        parts: Sequence[Replicated],
        running: Sequence[RunningMeanStd],
        recent_returns: Mapping[str, Sequence[float]],
    ) -> bool:
        """Exchange step counts, statistics and finished episodes. Return whether every rank wants to continue.

        If the ranks' weights have drifted apart, warn and broadcast the leader's ``parts``.
        """
        summary = _RolloutSummary(
            continue_training,
            n_steps=(model.num_timesteps - self._first_timestep) // self.ranks.size,
            moments=[*map(Moments.of, running)],
            episode_infos=self._episode_infos,
            returns={name: list(returns) for name, returns in recent_returns.items()},
            weight_sums=th.stack([each.detach().sum() for each in model.policy.parameters()]).tolist(),
        )
        summaries = self.ranks.gather(summary)
        if not all(np.allclose(each.weight_sums, summaries[0].weight_sums, rtol=1e-5, atol=1e-5) for each in summaries):
            warnings.warn(
                "The ranks' weights had drifted apart, so all have taken those of rank 0. A callback that changes the model "
                "must run on every rank, which those under EvalCallback do not.",
                stacklevel=1,
            )
            self._broadcast(parts, model.device)
        model.num_timesteps = self._first_timestep + sum(each.n_steps for each in summaries)
        self._merge_moments(running, [each.moments for each in summaries])
        self.recent_returns = {name: [value for each in summaries for value in each.returns[name]] for name in recent_returns}
        others = [each for rank, each in enumerate(summaries) if rank != self.ranks.rank]
        self.other_episode_infos = [info for each in others for info in each.episode_infos]
        if self.ranks.is_leader and model.env is not None:
            write_episodes(model.env, [info["episode"] for info in self.other_episode_infos if "episode" in info])
        return all(each.continue_training for each in summaries)
