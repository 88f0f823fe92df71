"""The seating of several agents, who may share a learner, read more than their part, or leave the acting to a partner."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.algorithms.on_policy.seating import Outcome, Seating
from sb3_ext.algorithms.on_policy.team.outcomes import TeamOutcomes
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.base.parts import Part
from sb3_ext.base.policy_spaces import ObservationAdapter
from sb3_ext.common.central_critic import CENTRAL
from sb3_ext.common.extra_inputs import with_extra
from sb3_ext.common.scaling import Scaling, newest_raw
from sb3_ext.common.split_policy import SplitPolicy
from sb3_ext.common.views import JointObservation, View
from sb3_ext.envs.preprocessing import preprocessing_of


class CentralView:
    """An agent's view, with what central critics read beside it."""

    def __init__(self, own: View) -> None:
        self._own = own

    def take(self, moment: JointObservation) -> dict[str, Any]:
        """A batch for a ``CentralCriticPolicy``."""
        return with_extra(self._own.take(moment), CENTRAL, moment.central)


class TeamSeating(Seating):
    """There is a learner for each of the policy's ``groups``. Its batches hold its agents' envs side by side.

    A frozen agent counts as absent, so that nothing learns from its steps. So does one that a partner acts for. Its own
    policy still chooses actions, which are dropped, so that the learners never change.

    :param central: The part of the observation that central critics read, if there are any.
    """

    def __init__(self, policy: SplitPolicy, central: Part | None, n_envs: int, window: int) -> None:
        self._policy, self._central, self._names = policy, central, list(policy.split.specs)
        self._central_adapter = None if central is None else ObservationAdapter(central.space)
        self._adapts_actions = any(adapter.is_needed for adapter in policy.action_adapters.values())
        self.outcomes = TeamOutcomes(policy.split.specs, window)
        self._groups = [[self._names.index(name) for name in names] for names in policy.groups.values()]
        self._is_shared = len(self._groups) < len(self._names)
        self._steps = self._steps_at_end = np.zeros(n_envs, np.int64)
        self._partner_actions: dict[str, np.ndarray] = {}

    def restart(self, env: VecEnv) -> None:
        self.outcomes.restart(env)
        self._steps = np.zeros(env.num_envs, np.int64)
        for partner in self._policy.partners.values():
            partner.memory = None

    def start_rollout(self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None) -> list[np.ndarray]:
        self._env, self._normalizer = env, normalizer
        for partner in self._policy.partners.values():
            partner.reset_noise(len(env_starts))
        starts = self.outcomes.episode_starts()
        return [np.concatenate([starts[agent] for agent in group]) for group in self._groups]

    def _moment(self, obs: Any, raw: Any, steps: np.ndarray) -> JointObservation:
        if raw is None and self._policy.reads_raw:
            raw = Scaling.of(preprocessing_of(self._env), self._policy.observation_space).invert(obs)
        adapter = self._central_adapter
        if self._central is None or adapter is None:
            return JointObservation(obs, raw, steps)
        return JointObservation(
            obs, raw, steps, flat_features(adapter.to_policy(self._central.take(obs)), adapter.space, len(steps))
        )

    def moment(self, obs: Any) -> JointObservation:
        return self._moment(obs, newest_raw(obs, self._normalizer) if self._policy.reads_raw else None, self._steps)

    def last_moment(self, obs: Any, env: int) -> JointObservation:
        return self._moment(obs, None, self._steps_at_end[env : env + 1])

    def env_actions(self, actions: Sequence[np.ndarray], moment: JointObservation) -> np.ndarray:
        self._partner_actions = {}
        for name, partner in self._policy.partners.items():
            starts = self.outcomes.episode_starts()[self._names.index(name)]
            self._partner_actions[name], partner.memory = partner.act(moment, partner.memory, starts, deterministic=False)
        return self.join(actions)

    def join(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        actions = self.per_agent(actions)
        if self._adapts_actions:
            adapters = self._policy.action_adapters.values()
            actions = [adapter.to_env(own) for adapter, own in zip(adapters, actions, strict=True)]
        if self._partner_actions:
            actions = [self._partner_actions.get(name, own) for name, own in zip(self._names, actions, strict=True)]
        return self._policy.split.join(actions)

    def per_agent(self, batches: Sequence[Any]) -> Sequence[Any]:
        if not self._is_shared:
            return batches
        n_envs, result = len(self._steps), list[Any]([None] * len(self._names))
        for group, batch in zip(self._groups, batches, strict=True):
            for place, agent in enumerate(group):
                result[agent] = batch[place * n_envs : (place + 1) * n_envs]
        return result

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> list[Outcome]:
        self._steps_at_end = self._steps + 1
        self._steps = self._steps_at_end * ~dones
        self._latest = self.outcomes.read(env, self._normalizer, rewards, dones, infos, self._policy.frozen)
        return (
            [_side_by_side([self._latest[agent] for agent in group]) for group in self._groups]
            if self._is_shared
            else self._latest
        )

    def agent_rewards(self) -> dict[str, np.ndarray]:
        return {name: outcome.rewards for name, outcome in zip(self._names, self._latest, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return {**self.outcomes.state_dict(), "steps": self._steps.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.outcomes.load_state_dict(state)
        self._steps = state.get("steps", self._steps).copy()


def _side_by_side(outcomes: list[Outcome]) -> Outcome:
    rewards, ended, present = zip(*outcomes, strict=True)
    everywhere = None if all(each is None for each in present) else np.ones(len(ended[0]), dtype=bool)
    joined = None if everywhere is None else np.concatenate([everywhere if each is None else each for each in present])
    return Outcome(np.concatenate(rewards), np.concatenate(ended), joined)
