"""The router of a team, whose agents may share policies, have central critics, or be played by partners."""

from collections.abc import Mapping, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.infos import Infos, Observations
from sb3_ext.envs.vec.masks import NO_MASKS_OFFERED, MaskReader
from sb3_ext.envs.vec.preprocessing import preprocessing_of
from sb3_ext.multiagent.central import CENTRAL_ROW, CentralTable
from sb3_ext.multiagent.contests import outcome_of
from sb3_ext.multiagent.masks import TeamMasks
from sb3_ext.multiagent.outcomes import TeamOutcomes
from sb3_ext.multiagent.outside_agents import Partner
from sb3_ext.multiagent.pools import NOBODY, Pool
from sb3_ext.multiagent.router import AgentGroup, AgentRouter, Batch, Outcome, Shared
from sb3_ext.multiagent.scaling import Scaling, newest_raw
from sb3_ext.multiagent.self_play import SelfPlay, sides_of
from sb3_ext.multiagent.views import JointObservation, View
from sb3_ext.spaces.extra_inputs import with_extra
from sb3_ext.spaces.masks import STORED_MASKS
from sb3_ext.spaces.policy_spaces import ActionAdapter
from sb3_ext.spaces.split import Split

_ONE_STEP = np.ones((), np.int64)  # NumPy would convert a Python number at every call.


class TeamLayout(Protocol):
    """What the router needs of a ``SplitPolicy``. ``frozen`` and ``partners`` may change between steps."""

    observation_space: spaces.Space
    split: Split
    views: dict[str, View]
    action_adapters: dict[str, ActionAdapter]
    groups: dict[str, list[str]]
    frozen: set[str]
    partners: dict[str, Partner | Pool]
    past_selves: dict[str, Pool]
    masks: TeamMasks
    obeys_masks: bool

    @property
    def reads_raw(self) -> bool:
        """Whether any agent needs the observations as they were before the normaliser."""


class _PastActions(NamedTuple):
    """The actions of an agent's past selves, and the envs in which they play."""

    actions: np.ndarray
    playing: np.ndarray


def _with_extras(name: str, view: View, joint: JointObservation) -> Observations:
    obs = view.take(joint)
    if joint.central is not None:
        obs = with_extra(obs, CENTRAL_ROW, joint.central)
    return with_extra(obs, STORED_MASKS, joint.masks[name]) if name in joint.masks else obs


class TeamRouter(AgentRouter):
    """Routes observations, actions and rewards between an env and the groups of a team.

    A frozen agent never counts as having acted, so nothing learns from its steps. When a partner plays an agent, that agent's
    own actions are still given to the router, which discards them. The groups therefore never change in a run.

    :param window: How many of each agent's returns ``recent_returns`` keeps.
    :param central: The table that stores the observations of central critics, if there are any.
    :param self_play: If given, past selves play some agents in some episodes.
    """

    def __init__(
        self,
        layout: TeamLayout,
        n_envs: int,
        window: int,
        central: CentralTable | None = None,
        self_play: SelfPlay | None = None,
    ) -> None:
        self._layout = layout
        self._central = central
        self._names = list(layout.split.specs)
        has_extras = central is not None or layout.obeys_masks
        views = {name: partial(_with_extras, name, view) if has_extras else view.take for name, view in layout.views.items()}
        self._mask_reader = MaskReader() if layout.obeys_masks and layout.masks.unobserved else None
        self.groups = [AgentGroup(group, {name: views[name] for name in names}) for group, names in layout.groups.items()]
        self.outcomes = TeamOutcomes(layout.split.specs, window)
        self._indices = [[self._names.index(name) for name in names] for names in layout.groups.values()]
        self._shares_policies = len(self.groups) < len(self._names)
        self._adapts_actions = any(adapter.is_needed for adapter in layout.action_adapters.values())
        self._steps = np.zeros(n_envs, np.int64)
        self._steps_at_end = self._steps
        self.partner_actions: dict[str, np.ndarray] = {}
        """The partners' actions in the latest step, as the env took them."""
        self._self_play = self_play
        self._past_selves: dict[str, Pool] = {}
        self._past_actions: dict[str, _PastActions] = {}

    def restart(self, env: VecEnv) -> None:
        self.outcomes.restart(env)
        if self._mask_reader is not None:
            self._mask_reader.restart(env)
            if self._mask_reader.source is None and not self._layout.masks.are_any_observed:
                raise InputError(NO_MASKS_OFFERED)
        self._steps = np.zeros(env.num_envs, np.int64)
        for partner in (*self._layout.partners.values(), *self._layout.past_selves.values()):
            partner.memory = None

    def start_rollout(
        self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None, n_steps: int = 0
    ) -> list[np.ndarray]:
        if self._central is not None:
            # Two more steps: the rollout's last observations, and moves carried over from the previous rollout.
            self._central.clear((n_steps + 2) * len(env_starts))
        self._env = env
        self._normalizer = normalizer
        if self._self_play is not None:
            self._past_selves = {
                name: pool for name, pool in self._layout.past_selves.items() if name not in self._layout.frozen
            }
            self._sides = sides_of(self._layout.groups, self._layout.frozen)
        for partner in (*self._layout.partners.values(), *self._past_selves.values()):
            partner.reset_noise(len(env_starts))
        return self._per_group(self.outcomes.team.starts)

    def waiting(self) -> list[np.ndarray] | None:
        waiting = self.outcomes.team.waiting
        return None if waiting is None else self._per_group(waiting)

    def _per_group(self, flags: np.ndarray) -> list[np.ndarray]:
        return [flags[indices].reshape(-1) for indices in self._indices]

    def _raw(self, obs: Observations, known: Observations | None) -> Observations:
        if known is not None:
            return known
        return Scaling.of(preprocessing_of(self._env), self._layout.observation_space).invert(obs)

    def share(self, obs: Observations) -> JointObservation:
        layout = self._layout
        raw = self._raw(obs, newest_raw(obs, self._normalizer)) if layout.reads_raw or self._past_selves else None
        joint = JointObservation(obs, raw, self._steps, None if self._central is None else self._central.add(obs))
        if not (layout.obeys_masks or layout.partners or self._past_selves):
            return joint
        flags = self.outcomes.team.acting
        acting = {} if flags is None else dict(zip(self._names, flags, strict=True))
        if not layout.obeys_masks:
            return joint._replace(acting=acting)
        offered = None if self._mask_reader is None else self._mask_reader.offered(obs)
        return joint._replace(acting=acting, masks=layout.masks.of_team(obs, offered, acting))

    def share_last(self, obs: Observations, envs: np.ndarray) -> JointObservation:
        raw = self._raw(obs, None) if self._layout.reads_raw else None
        central = None if self._central is None else self._central.add(obs, is_kept=False)
        return JointObservation(obs, raw, self._steps_at_end[envs], central)

    def env_actions(self, actions: Sequence[np.ndarray], shared: Shared) -> np.ndarray:
        assert isinstance(shared, JointObservation)
        self.partner_actions = {}
        for name, partner in self._layout.partners.items():
            starts = self.outcomes.team.starts[self._names.index(name)]
            self.partner_actions[name], partner.memory = partner.act(shared, partner.memory, starts, deterministic=False)
        self._past_actions = self._act_as_past_selves(self._self_play, shared) if self._self_play and self._past_selves else {}
        return self.join(actions)

    def _act_as_past_selves(self, self_play: SelfPlay, joint: JointObservation) -> dict[str, _PastActions]:
        past_actions = {}
        for name, choices in self_play.draw_members(self._past_selves, self._sides, joint.steps == 0).items():
            pool = self._past_selves[name]
            starts = self.outcomes.team.starts[self._names.index(name)]
            actions, pool.memory = pool.act_as(choices, joint, pool.memory, starts, deterministic=False)
            past_actions[name] = _PastActions(actions, choices != NOBODY)
        return past_actions

    def _with_past_actions(self, name: str, own: np.ndarray) -> np.ndarray:
        if name not in self._past_actions:
            return own
        actions, playing = self._past_actions[name]
        mixed = own.copy()
        mixed[playing] = actions[playing]
        return mixed

    def join(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        if self._shares_policies:
            actions = self.per_agent(actions)
        if self._adapts_actions:
            adapters = self._layout.action_adapters.values()
            actions = [adapter.to_env(own) for adapter, own in zip(adapters, actions, strict=True)]
        if self.partner_actions:
            actions = [self.partner_actions.get(name, own) for name, own in zip(self._names, actions, strict=True)]
        if self._past_actions:
            actions = [self._with_past_actions(name, own) for name, own in zip(self._names, actions, strict=True)]
        return self._layout.split.join(actions)

    def per_agent(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        if not self._shares_policies:
            return batches
        n_envs = len(self._steps)
        by_agent = {}
        for indices, batch in zip(self._indices, batches, strict=True):
            for position, agent in enumerate(indices):
                by_agent[agent] = batch[position * n_envs : (position + 1) * n_envs]
        return [by_agent[agent] for agent in range(len(self._names))]

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> list[Outcome]:
        self._steps_at_end = self._steps + _ONE_STEP
        self._steps = self._steps_at_end * ~dones if True in dones.tolist() else self._steps_at_end
        if self._mask_reader is not None:
            self._mask_reader.advance(env, dones, infos)
        self._latest = self.outcomes.read(env, self._normalizer, rewards, dones, infos, self._layout.frozen)
        for name, (_, playing) in self._past_actions.items():
            agent = self._names.index(name)
            acted = self._latest[agent].acted
            self._latest[agent] = self._latest[agent]._replace(acted=~playing if acted is None else acted & ~playing)
        if self.outcomes.finished:
            self._record_results()
        if not self._shares_policies:
            return self._latest
        return [_concatenated([self._latest[agent] for agent in indices]) for indices in self._indices]

    def _record_results(self) -> None:
        for name, pool in (*self._layout.partners.items(), *self._past_selves.items()):
            if isinstance(pool, Pool):
                for env, returns in self.outcomes.finished.items():
                    pool.record(env, outcome_of([name], returns))

    def is_frozen(self, group: AgentGroup) -> bool:
        return self._layout.frozen.issuperset(group.agents)

    def agent_rewards(self) -> dict[str, np.ndarray]:
        return {name: outcome.rewards for name, outcome in zip(self._names, self._latest, strict=True)}

    def recent_returns(self) -> Mapping[str, MutableSequence[float]]:
        return self.outcomes.recent_returns

    def running_moments(self) -> list[RunningMeanStd]:
        return [scaler.moments for scaler in self.outcomes.scalers.values()]

    def state_dict(self) -> dict[str, Any]:
        masks = {} if self._mask_reader is None else {"masks": self._mask_reader.state_dict()}
        return {**self.outcomes.state_dict(), "steps": self._steps.copy(), **masks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.outcomes.load_state_dict(state)
        self._steps = state.get("steps", self._steps).copy()
        if self._mask_reader is not None and "masks" in state:
            self._mask_reader.load_state_dict(state["masks"])


def _concatenated(outcomes: list[Outcome]) -> Outcome:
    rewards, ended, acted = zip(*outcomes, strict=True)
    joined = None
    if any(each is not None for each in acted):
        everywhere = np.ones(len(ended[0]), dtype=bool)
        joined = np.concatenate([everywhere if each is None else each for each in acted])
    return Outcome(np.concatenate(rewards), np.concatenate(ended), joined)
