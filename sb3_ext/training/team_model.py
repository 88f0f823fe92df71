"""What every Dual class has, whichever loop trains it: agents, partners, and a joint ``predict``."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.checks import check_flag
from sb3_ext.core.errors import InputError
from sb3_ext.core.log_keys import record_named
from sb3_ext.core.overrides import overrides
from sb3_ext.core.rng import borrowed_rng
from sb3_ext.deployment.writing import write_onnx
from sb3_ext.envs.discovery import count_frames, discover_agents, is_turn_based, pettingzoo_spaces
from sb3_ext.envs.vec.preprocessing import for_evaluation
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.multiagent import arguments
from sb3_ext.multiagent.arguments import AgentKwargs
from sb3_ext.multiagent.export import copy_weights
from sb3_ext.multiagent.masks import JointMasks
from sb3_ext.multiagent.outside_agents import Actor
from sb3_ext.multiagent.partners import Partners
from sb3_ext.multiagent.regrouping import regrouped_preprocessing, role_models
from sb3_ext.multiagent.sharing import SharedWeights, groups_of, plain_groups
from sb3_ext.multiagent.sources import Source, joint_scaling
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.team_steps import Team
from sb3_ext.persistence.model_file import ENV_ENTRIES, SAVED_ENV, ModelFile, model_preprocessing
from sb3_ext.spaces.agents import Agents, Selection, parse_agents, plain_selection
from sb3_ext.training.algorithm import Algorithm


class TeamModel(Algorithm):
    """The base class of multi-agent models. It goes before a loop's base class among a class's bases.

    A subclass's constructor sets the attributes below from the arguments of the same names.
    """

    policy: SplitPolicy
    agents: Agents | None
    agent_kwargs: AgentKwargs | None
    central_critic: bool | Selection
    sequential_updates: bool
    shared_weights: SharedWeights
    agent_ids: bool
    n_rollouts: int | None = None
    _n_frames: int | None = None
    """The depth of the env's frame stack, or ``None`` until the env has been inspected."""
    _is_turn_based = False
    _partner_functions: Mapping[str, Actor] = {}  # In SB3's part of the file, which is pickled.
    _agent_spaces: Mapping[str, tuple[spaces.Space, spaces.Space]] = {}
    """Each agent's observation and action space as PettingZoo has them, for ``raw_policy``."""

    def _settle_agents(self) -> None:
        """Before the policy is built, fill in missing arguments from the env and convert all to their plain forms."""
        check_flag("sequential_updates", self.sequential_updates)
        check_flag("agent_ids", self.agent_ids)
        if self._n_frames is None:
            if self.env is None:
                raise ValueError(f"{type(self).__name__} needs an env to divide among agents. Pass env=.")
            self._n_frames = count_frames(self.env)
            self._is_turn_based = is_turn_based(self.env)
            if self.agents is None:
                self.agents = arguments.agents_of_env(self.env, type(self).__name__)
                self._agent_spaces = pettingzoo_spaces(self.env)
        assert self.agents is not None
        self.agents = parse_agents(self.agents)
        if not isinstance(self.central_critic, bool):
            self.central_critic = plain_selection(self.central_critic, "central_critic")
        self._kwargs_by_agent = arguments.kwargs_by_agent(self.agent_kwargs, groups_of(self.shared_weights, list(self.agents)))

    def _check_team(self) -> None:
        """Check the agents' groups, once the policy is built."""
        groups = [names for names in self.policy.groups.values() if len(names) > 1]
        if self.sequential_updates and groups:
            raise ValueError(
                f"sequential_updates needs a policy for each agent, but {groups[0]} share one. Leave out one option."
            )
        if self.verbose >= 1:
            print(self.policy.split.describe())

    def _take_action_bounds(self) -> None:
        self.policy.take_action_bounds(self.action_space)

    def _record_team_returns(self, returns: Mapping[str, Sequence[float]]) -> None:
        """Log the mean recent return of each agent and of each group."""
        means = {name: fmean(own) for name, own in returns.items() if own}
        for name, mean in means.items():
            record_named(self.logger, "rollout", name, "ep_rew_mean", mean)
        for group, names in self.policy.groups.items():
            of_members = [means[name] for name in names if name in means]
            if group not in returns and of_members:
                record_named(self.logger, "rollout", group, "ep_rew_mean", fmean(of_members))

    @property
    def _partners(self) -> Partners:
        return Partners(self)

    @property
    def frozen_agents(self) -> list[str]:
        """The agents that do not learn, replaced ones included."""
        return self._partners.frozen_agents()

    def freeze(self, *names: str) -> None:
        """Stop training these agents. They still sample actions, and their observation statistics are fixed as of now."""
        self._partners.freeze(*names)

    def unfreeze(self, *names: str) -> None:
        """Train these agents again. They keep their own observation statistics, so that their inputs do not jump."""
        self._partners.unfreeze(*names)

    def replace_agent(self, name: str, source: Source, source_agent: str | None = None) -> None:
        """Have ``source`` act for an agent or a group, which is then frozen. The model's file will carry a copy of it.

        :param source: An SB3 model or the path of its zip, a function from one raw observation to one action, ``"random"``,
            or a list or a ``PartnerPool`` of those.
        :param source_agent: If ``source`` is a Dual model, which of its agents to take. By default, the one called ``name``.
        """
        self._partners.replace(name, source, source_agent)
        self._partner_functions = self._partners.functions()

    def export_agent(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a zip that SB3's ``PPO.load``, or for DualSAC ``SAC.load``, runs on the agent's raw observations.

        A path that ends in ``.onnx`` gets what ``sb3_ext.export`` writes.
        """
        if Path(path).suffix.lower() == ".onnx":
            write_onnx(RawPolicy(self, partial(model_preprocessing, self), name), Path(path))
        else:
            self._partners.export(name, path)

    def _configure_partners(self, partners: Mapping[str, Source] | None, frozen: Sequence[str] | None) -> None:
        self._partners.configure(partners, frozen)
        self._partner_functions = self._partners.functions()
        if self.verbose >= 1:
            for line in self._partners.describe():
                print(line)

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if names & {"partners", "frozen"}:
            self._configure_partners(vars(self).pop("partners", None), vars(self).pop("frozen", None))

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """Load weights as in SB3. Partners and the agents' own observation statistics are not loaded."""
        if isinstance(load_path_or_dict, (str, os.PathLike)):
            saved = ModelFile.read(load_path_or_dict).manifest.get("state", {}).get("roster", {})
            names = sorted({*saved.get("scalings", ()), *saved.get("partners", ())})
            if names:
                warnings.warn(f"The agents {names} need more of that file than its weights. Use load() instead.", stacklevel=2)
        super().set_parameters(load_path_or_dict, exact_match, device)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: JointMasks | None = None,
    ) -> tuple[np.ndarray, Any]:
        """Predict the joint action, as in SB3. With memory or a time feature, pass ``state`` and ``episode_start``.

        :param action_masks: The masks of the joint action, or a dict of masks by agent, which may leave agents out. A model
            that was trained with masks also reads any that the observation contains.
        """
        policy = self.policy
        if self._is_turn_based and policy.has_state:
            raise TypeError(
                "The joint observation does not say whose turn it is, which this model's memory or pool needs. Play with "
                "sb3_ext.evaluate, or with sb3_ext.raw_policy(model, agent=...) for each agent."
            )
        if not policy.reads_raw and action_masks is None:
            return Algorithm.predict(self, observation, state, episode_start, deterministic)
        raw_of = joint_scaling(self).invert if policy.reads_raw else lambda _: None
        return policy.predict_with(raw_of, observation, state, episode_start, deterministic, action_masks)

    def _predictor_for(self, env: VecEnv, team: Team) -> Callable[..., tuple[np.ndarray, Any]]:
        policy = self.policy
        if not (policy.reads_raw or policy.has_state or policy.obeys_masks) or overrides(self, "predict"):
            return self.predict
        return self._partners.predictor_for(env, team)

    def _for_agents_of(self, env: VecEnv) -> Self:
        """This model, or if ``env`` has other PettingZoo agents, a copy without an env whose policies serve those."""
        present = pettingzoo_spaces(env)
        if not present or not self._agent_spaces or present.keys() == self._agent_spaces.keys():
            return self
        if self.frozen_agents or self.policy.reads_raw or self.agent_ids:
            raise InputError(
                f"The env has the agents {list(present)}, but a model with agent_ids, partners or frozen agents serves only "
                f"its own, {list(self._agent_spaces)}. Pass the env that it was trained on."
            )
        trained = self.policy
        models = role_models(self._agent_spaces, present, trained.groups, self.shared_weights)
        agents = parse_agents(discover_agents(env) or {})
        steps = regrouped_preprocessing(model_preprocessing(self), trained.split.specs, agents, models)
        groups = {group: [each for each in models if models[each] in names] for group, names in trained.groups.items()}

        twin = copy(self)
        twin.env = None
        twin._last_obs = None
        if self.n_rollouts is None or self.n_rollouts % env.num_envs == 0:  # Otherwise it can only play there.
            twin.n_envs = env.num_envs
        twin.agents = agents
        twin._agent_spaces = present
        twin.shared_weights = {group: names for group, names in groups.items() if names}
        twin.agent_kwargs = {agent: self._kwargs_by_agent.get(model, {}) for agent, model in models.items()}
        setattr(twin, SAVED_ENV, {entry: {} for entry in ENV_ENTRIES} | {"preprocessing": steps})
        twin.action_space = env.action_space
        with for_evaluation(env, steps) as preprocessed:
            twin.observation_space = preprocessed.observation_space
        with borrowed_rng(0, twin.action_space):
            twin._setup_model()
        for agent, model in models.items():
            copy_weights(trained.agents[model], twin.policy.agents[agent])
        return twin

    def _own_state(self) -> dict[str, Any]:
        return {**super()._own_state(), "roster": self._partners.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        saved = state.get("roster", {"frozen": [], "scalings": {}, "partners": {}})
        self._partners.load_state_dict(saved, self._partner_functions)

    def _options(self) -> dict[str, Any]:
        agents = {name: vars(spec) for name, spec in self.policy.split.specs.items()}
        return {**super()._options(), "agents": agents, "shared_weights": plain_groups(self.shared_weights)}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_kwargs_by_agent"]
