"""The router of several agents, who may share a policy, read more than their part, or leave the acting to a partner."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.envs.vec.preprocessing import preprocessing_of
from sb3_ext.multiagent.outcomes import TeamOutcomes
from sb3_ext.multiagent.outside_agents import Partner
from sb3_ext.multiagent.router import AgentGroup, AgentRouter, Batch, Infos, Observations, Outcome, Shared
from sb3_ext.multiagent.scaling import Scaling, newest_raw
from sb3_ext.multiagent.views import JointObservation, View
from sb3_ext.nn.policies.central_critic import CENTRAL
from sb3_ext.spaces.extra_inputs import with_extra
from sb3_ext.spaces.policy_spaces import ActionAdapter
from sb3_ext.spaces.split import Split

_ONE_STEP = np.ones((), np.int64)  # NumPy would convert a Python number at every call.


class TeamLayout(Protocol):
    """Who the agents are, as a ``SplitPolicy`` says it. ``frozen`` and ``partners`` may change between steps."""

    observation_space: spaces.Space
    split: Split
    views: dict[str, View]
    action_adapters: dict[str, ActionAdapter]
    groups: dict[str, list[str]]
    frozen: set[str]
    partners: dict[str, Partner]

    @property
    def reads_raw(self) -> bool:
        """Whether any agent needs the observations as they were before the normaliser."""


def _with_central(view: View, joint: JointObservation) -> Observations:
    return with_extra(view.take(joint), CENTRAL, joint.central)


class TeamRouter(AgentRouter):
    """A frozen agent never counts as having acted, so nothing learns from its steps.

    When a partner plays an agent, that agent's own actions are still given to the router, which discards them. The groups
    therefore never change in a run.

    :param window: How many of each agent's returns ``recent_returns`` keeps.
    :param central: From the env's observations to what central critics read, ``(batch, n)``, if there are any.
    """

    def __init__(
        self, layout: TeamLayout, n_envs: int, window: int, central: Callable[[Observations], np.ndarray] | None = None
    ) -> None:
        self._layout = layout
        self._central = central
        self._names = list(layout.split.specs)
        views = {name: view.take if central is None else partial(_with_central, view) for name, view in layout.views.items()}
        self.groups = [AgentGroup(group, {name: views[name] for name in names}) for group, names in layout.groups.items()]
        self.outcomes = TeamOutcomes(layout.split.specs, window)
        self._indices = [[self._names.index(name) for name in names] for names in layout.groups.values()]
        self._shares_policies = len(self.groups) < len(self._names)
        self._adapts_actions = any(adapter.is_needed for adapter in layout.action_adapters.values())
        self._steps = np.zeros(n_envs, np.int64)
        self._steps_at_end = self._steps
        self._partner_actions: dict[str, np.ndarray] = {}

    def restart(self, env: VecEnv) -> None:
        self.outcomes.restart(env)
        self._steps = np.zeros(env.num_envs, np.int64)
        for partner in self._layout.partners.values():
            partner.memory = None

    def start_rollout(self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None) -> list[np.ndarray]:
        self._env = env
        self._normalizer = normalizer
        for partner in self._layout.partners.values():
            partner.reset_noise(len(env_starts))
        starts = self.outcomes.episode_starts()
        return [np.concatenate([starts[agent] for agent in indices]) for indices in self._indices]

    def _joint(self, obs: Observations, raw: Observations | None, steps: np.ndarray) -> JointObservation:
        if raw is None and self._layout.reads_raw:
            raw = Scaling.of(preprocessing_of(self._env), self._layout.observation_space).invert(obs)
        return JointObservation(obs, raw, steps, None if self._central is None else self._central(obs))

    def share(self, obs: Observations) -> JointObservation:
        if self._layout.reads_raw:
            return self._joint(obs, newest_raw(obs, self._normalizer), self._steps)
        return JointObservation(obs, None, self._steps, None if self._central is None else self._central(obs))

    def share_last(self, obs: Observations, envs: np.ndarray) -> JointObservation:
        return self._joint(obs, None, self._steps_at_end[envs])

    def env_actions(self, actions: Sequence[np.ndarray], shared: Shared) -> np.ndarray:
        assert isinstance(shared, JointObservation)
        self._partner_actions = {}
        for name, partner in self._layout.partners.items():
            starts = self.outcomes.episode_starts()[self._names.index(name)]
            self._partner_actions[name], partner.memory = partner.act(shared, partner.memory, starts, deterministic=False)
        return self.join(actions)

    def join(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        if self._shares_policies:
            actions = self.per_agent(actions)
        if self._adapts_actions:
            adapters = self._layout.action_adapters.values()
            actions = [adapter.to_env(own) for adapter, own in zip(adapters, actions, strict=True)]
        if self._partner_actions:
            actions = [self._partner_actions.get(name, own) for name, own in zip(self._names, actions, strict=True)]
        return self._layout.split.join(actions)

    def per_agent(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        if not self._shares_policies:
            return batches
        n_envs = len(self._steps)
        by_agent = {}
        for indices, batch in zip(self._indices, batches, strict=True):
            for place, agent in enumerate(indices):
                by_agent[agent] = batch[place * n_envs : (place + 1) * n_envs]
        return [by_agent[agent] for agent in range(len(self._names))]

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> list[Outcome]:
        self._steps_at_end = self._steps + _ONE_STEP
        self._steps = self._steps_at_end * ~dones if True in dones.tolist() else self._steps_at_end
        self._latest = self.outcomes.read(env, self._normalizer, rewards, dones, infos, self._layout.frozen)
        if not self._shares_policies:
            return self._latest
        return [_side_by_side([self._latest[agent] for agent in indices]) for indices in self._indices]

    def is_frozen(self, group: AgentGroup) -> bool:
        return self._layout.frozen.issuperset(group.agents)

    def agent_rewards(self) -> dict[str, np.ndarray]:
        return {name: outcome.rewards for name, outcome in zip(self._names, self._latest, strict=True)}

    def recent_returns(self) -> Mapping[str, MutableSequence[float]]:
        return self.outcomes.recent_returns

    def running_moments(self) -> list[RunningMeanStd]:
        return [scaler.moments for scaler in self.outcomes.scalers.values()]

    def state_dict(self) -> dict[str, Any]:
        return {**self.outcomes.state_dict(), "steps": self._steps.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.outcomes.load_state_dict(state)
        self._steps = state.get("steps", self._steps).copy()


def _side_by_side(outcomes: list[Outcome]) -> Outcome:
    rewards, ended, acted = zip(*outcomes, strict=True)
    joined = None
    if any(each is not None for each in acted):
        everywhere = np.ones(len(ended[0]), dtype=bool)
        joined = np.concatenate([everywhere if each is None else each for each in acted])
    return Outcome(np.concatenate(rewards), np.concatenate(ended), joined)
