"""From a team's raw transitions to what each learning agent reads and earns."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.envs.vec.normalization import normalized_batch
from sb3_ext.multiagent.central import CentralTable
from sb3_ext.multiagent.outcomes import RewardScaler
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.views import JointObservation
from sb3_ext.nn import ops
from sb3_ext.nn.network import Network
from sb3_ext.nn.ops import NetworkInput
from sb3_ext.training.off_policy.replay import Batch
from sb3_ext.training.off_policy.team_replay import TeamRows


class TeamBatch(NamedTuple):
    """The same transitions for every agent that learns.

    :param agents: Each agent's batch. Its ``weights`` are 0 where it did not act, and ``None`` if its group always acted.
    :param central: What central critics read, if there are any.
    """

    agents: dict[str, Batch]
    central: NetworkInput | None
    next_central: NetworkInput | None


class TeamBatchReader:
    """Turns ``TeamRows`` into a ``TeamBatch``, normalised with the env's current statistics.

    :param scalers: The reward scalers of the agents that have rewards of their own.
    """

    def __init__(self, policy: SplitPolicy, central: CentralTable | None, scalers: Mapping[str, RewardScaler]) -> None:
        self._policy = policy
        self._central = central
        self._scalers = scalers
        self._index_of = {name: index for index, name in enumerate(policy.views)}
        sizes = [math.prod(adapter.space.shape or ()) for adapter in policy.action_adapters.values()]
        ends = np.cumsum(sizes).tolist()
        self.action_columns = {name: slice(end - size, end) for name, size, end in zip(policy.views, sizes, ends, strict=True)}
        self.n_actions = sum(sizes)

    def read(
        self, rows: TeamRows, normalizer: VecNormalize | None, gammas: Mapping[str, float], network: Network[Any]
    ) -> TeamBatch:
        """Split ``rows`` among the agents that learn.

        :param gammas: Each agent's discount factor.
        :param network: Any network on the back end that the batch is for.
        """
        joints = [self._joint(raw, len(rows.lengths), normalizer) for raw in (rows.obs, rows.next_obs)]
        steps = np.arange(rows.rewards.shape[1])
        is_included = steps < rows.lengths[:, None]
        agents = {}
        for name, weights in self._weights(rows.acted).items():
            index = self._index_of[name]
            view = self._policy.views[name]
            obs, next_obs = (network.observe(view.take(joint), view.space) for joint in joints)
            rewards = self._scaled(name, rows.rewards[:, :, index], normalizer)
            returns = (rewards * is_included) @ gammas[name] ** steps
            goes_on = rows.acted[:, index] & ~rows.terminated[:, index]
            discounts = goes_on * gammas[name] ** rows.lengths
            agents[name] = Batch(
                obs,
                network.constant(rows.actions[:, self.action_columns[name]]),
                next_obs,
                network.constant(returns[:, None]),
                network.constant(discounts[:, None]),
                None if weights is None else network.constant(weights[:, None]),
            )
        table = self._central
        if table is None:
            return TeamBatch(agents, None, None)
        central, next_central = (network.observe(table.entries_of(joint.obs), table.space) for joint in joints)
        return TeamBatch(agents, central, next_central)

    def _joint(self, raw: Observations, n_rows: int, normalizer: VecNormalize | None) -> JointObservation:
        return JointObservation(normalized_batch(normalizer, raw), raw, np.zeros(n_rows))

    def _weights(self, acted: np.ndarray) -> dict[str, np.ndarray | None]:
        """Each learning agent's row weights, which turn a mean over a group's rows into one over the rows where it acted."""
        frozen = self._policy.frozen
        if acted.all():
            return {name: None for name in self._index_of if name not in frozen}
        weights: dict[str, np.ndarray | None] = {}
        for names in self._policy.groups.values():
            columns = {name: acted[:, self._index_of[name]] for name in names if name not in frozen}
            share = np.mean(list(columns.values())) if columns else 0
            weights |= {name: None if share == 1 else own / (share or 1) for name, own in columns.items()}
        return {name: weights[name] for name in self._index_of if name in weights}

    def _scaled(self, name: str, rewards: np.ndarray, normalizer: VecNormalize | None) -> np.ndarray:
        if normalizer is None or not normalizer.norm_reward:
            return rewards
        if name in self._scalers:
            return self._scalers[name].scale_stored(rewards, normalizer)
        return normalizer.normalize_reward(rewards)


def acting_rows(values: ops.Value, own: Batch) -> np.ndarray:
    """The rows of ``values`` in which an agent acted."""
    numbers = ops.to_numpy(values)
    return numbers if own.weights is None else numbers[ops.to_numpy(own.weights)[:, 0] > 0]
