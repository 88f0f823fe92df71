"""One stock SB3 policy for each agent, behind the interface of a single policy."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, BasePolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.sac import policies as sac

from sb3_ext.envs.vec.masks import warn_of_missing_masks
from sb3_ext.multiagent.masks import JointMasks, TeamMasks
from sb3_ext.multiagent.outside_agents import Partner, held_memory
from sb3_ext.multiagent.pools import Pool
from sb3_ext.multiagent.sharing import SharedWeights, agents_named, check_alike, groups_of
from sb3_ext.multiagent.team_steps import Team
from sb3_ext.multiagent.views import JointObservation, View
from sb3_ext.nn.masking import masked
from sb3_ext.nn.policies.extractors import default_extractor
from sb3_ext.nn.policies.layer_norm import with_layer_norm
from sb3_ext.nn.policies.recurrent import RECURRENT_POLICIES, RecurrentPolicy, recurrent_class_for, starts_of
from sb3_ext.spaces.actions import env_action_map
from sb3_ext.spaces.agents import Agents
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.policy_spaces import ActionAdapter, ObservationAdapter
from sb3_ext.spaces.split import Split

STOCK_POLICIES = (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
SOFT_POLICIES = (sac.SACPolicy, sac.CnnPolicy, sac.MultiInputPolicy)
_EXTRACTORS = (FlattenExtractor, NatureCNN, CombinedExtractor)


def stock_class_for(space: spaces.Space, like: type = ActorCriticPolicy) -> type:
    """SB3's MLP, CNN or multi-input policy, whichever suits ``space``: SAC's if ``like`` is a SAC policy, else PPO's."""
    family = SOFT_POLICIES if issubclass(like, sac.SACPolicy) else STOCK_POLICIES
    return family[_EXTRACTORS.index(default_extractor(space))]


def _check_action_space(name: str, space: Any, use_sde: bool) -> None:
    if not isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        raise ValueError(f"Agent {name!r} controls {space}. Use Box, Discrete, MultiDiscrete or MultiBinary actions.")
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise ValueError(f"Continuous action space must have a finite lower and upper bound, but {name!r} controls {space}.")
    if use_sde and not isinstance(space, spaces.Box):
        raise ValueError(
            "generalized State-Dependent Exploration (gSDE) can only be used with continuous actions, "
            f"but agent {name!r} controls {space}. Pass use_sde=False."
        )


def _identities(groups: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Each agent's one-hot id within its group, for the groups with several agents."""
    shared = [names for names in groups.values() if len(names) > 1]
    if not shared:
        raise ValueError("agent_ids tells the agents of a group apart, and there is none. Pass shared_weights too.")
    return {name: row for names in shared for name, row in zip(names, np.eye(len(names), dtype=np.float32), strict=True)}


class HasOptimizer(Protocol):
    """A policy, or a part of a policy, with an optimiser of its own."""

    @property
    def optimizer(self) -> th.optim.Optimizer: ...


class AgentOptimizers:
    """The agents' optimisers as one object, since SB3 saves, loads and inspects a single ``policy.optimizer``."""

    def __init__(self, policies: Sequence[HasOptimizer]) -> None:
        self._policies = policies

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Every agent's parameter groups, in the agents' order."""
        return [group for policy in self._policies for group in policy.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Each optimiser's own state."""
        return {"agents": [policy.optimizer.state_dict() for policy in self._policies]}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Continue from a ``state_dict``."""
        for policy, own_state in zip(self._policies, state["agents"], strict=strict):
            policy.optimizer.load_state_dict(own_state)


class SplitPolicy(BasePolicy):
    """The policy of a Dual model. It splits an observation among the agents, and joins their actions.

    ``agents[name]`` is an agent's own policy, by default one of SB3's.

    :param agents: Maps each agent's name to an ``AgentSpec``, or to a dict of its fields.
    :param agent_kwargs: Per-agent overrides of ``lr_schedule``, ``policy_class`` or any of ``policy_kwargs``.
    :param n_frames: How many frames are stacked in a flat observation. The agents' indices refer to a single frame.
    :param horizons: For each agent with a time feature, the length of a whole episode in steps.
    :param shared_weights: Named groups of agents with like spaces. The agents of a group share one policy.
    :param agent_ids: Whether each agent of a group also observes its one-hot id.
    :param obeys_masks: Whether the agents obey action masks.
    :param policy_class: The class of the agents' policies. SB3's MLP, CNN and multi-input policies are interchangeable: each
        agent gets the one that suits its own observation space.
    :param policy_kwargs: Passed to the constructor of every agent's policy.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        agents: Agents,
        *,
        agent_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        n_frames: int = 1,
        horizons: Mapping[str, int | None] | None = None,
        shared_weights: SharedWeights = None,
        agent_ids: bool = False,
        obeys_masks: bool = False,
        policy_class: type[BasePolicy] = ActorCriticPolicy,
        **policy_kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.split = Split(agents, observation_space, action_space, n_frames)
        self._arguments: dict[str, Any] = {
            "agent_kwargs": agent_kwargs,
            "n_frames": n_frames,
            "policy_class": policy_class,
            **policy_kwargs,
            "horizons": horizons,
            "shared_weights": shared_weights,
            "obeys_masks": obeys_masks,
            "agent_ids": agent_ids,
        }
        self._policy_kwargs = policy_kwargs
        self.obeys_masks = obeys_masks
        self.masks = TeamMasks(self.split, action_space)
        if obeys_masks:
            self.masks.check_observations(n_frames)
        self.groups = groups_of(shared_weights, list(self.split.specs))
        identities = _identities(self.groups) if agent_ids else {}
        self.views = {
            name: View(part, (horizons or {}).get(name), identity=identities.get(name))
            for name, part in self.split.observations.items()
        }
        self.action_adapters = {name: ActionAdapter(part.space) for name, part in self.split.actions.items()}
        self.frozen: set[str] = set()
        self.partners: dict[str, Partner | Pool] = {}
        self.past_selves: dict[str, Pool] = {}
        """Under self-play, the pool of snapshots of each learning agent. They play only in training."""
        self.agent_arguments: dict[str, dict[str, Any]] = {}
        shared = {"lr_schedule": lr_schedule, "policy_class": policy_class, **policy_kwargs}
        policies = dict[str, Any]()
        for group, names in self.groups.items():
            arguments = {name: {**shared, **(agent_kwargs or {}).get(name, {})} for name in names}
            check_alike(group, {name: (self.views[name], self.split.actions[name].space, arguments[name]) for name in names})
            policies |= dict.fromkeys(names, self._build_agents(names, arguments[names[0]]))
        # Not a ModuleDict, since an agent's name need not be a valid module name.
        self.members = th.nn.ModuleList(policies[name] for name in self.views)
        self.optimizer = AgentOptimizers(self.members)  # type: ignore[assignment, arg-type]

    def _build_agents(self, names: list[str], kwargs: dict[str, Any]) -> ActorCriticPolicy:
        policy_class = kwargs.pop("policy_class")
        lr_schedule = kwargs.pop("lr_schedule")
        own_obs = self.views[names[0]].space
        own_action = self.action_adapters[names[0]].space
        self._check_agent(names[0], own_action, kwargs)
        shared_class = self._arguments["policy_class"]
        if issubclass(shared_class, RecurrentPolicy) and not issubclass(policy_class, RecurrentPolicy):
            kwargs = {key: value for key, value in kwargs.items() if key not in ("memory_size", "n_memory_layers")}
        self.agent_arguments |= dict.fromkeys(names, kwargs)
        if policy_class in (*STOCK_POLICIES, *SOFT_POLICIES):
            policy_class = stock_class_for(own_obs, policy_class)
        elif policy_class in RECURRENT_POLICIES.values():
            policy_class = recurrent_class_for(policy_class, own_obs)
        policy_class, kwargs = with_layer_norm(policy_class, kwargs)
        return policy_class(own_obs, own_action, lr_schedule=lr_schedule, **kwargs)

    def _check_agent(self, name: str, action_space: spaces.Space, kwargs: Mapping[str, Any]) -> None:
        _check_action_space(name, action_space, kwargs.get("use_sde", False))

    def own_optimizers(self, name: str) -> list[th.optim.Optimizer]:
        """The optimisers that train only this agent's group."""
        return [self.agents[name].optimizer]

    @property
    def reads_raw(self) -> bool:
        """Whether any agent needs the observations as they were before the normaliser."""
        for view in self.views.values():  # This runs at every step, and any() would take three times as long.
            if view.scaling is not None:
                return True
        return bool(self.partners)

    @property
    def agents(self) -> Mapping[str, ActorCriticPolicy]:
        """Each agent's policy, by name."""
        return MappingProxyType(dict(zip(self.split.specs, self.members, strict=True)))  # type: ignore[arg-type]

    def named(self, *names: str) -> list[str]:
        """Expand names of agents or groups to a list of agents' names."""
        return [agent for name in names for agent in agents_named(name, self.groups)]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        if self.reads_raw:
            raise TypeError("A policy's own file has no room for partners or an agent's statistics. Use model.save().")
        agents = {name: dict(vars(spec)) for name, spec in self.split.specs.items()}
        both_spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {**both_spaces, "lr_schedule": self._dummy_schedule, "agents": agents, **self._arguments}

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode
        for policy in self.agents.values():
            policy.set_training_mode(mode)

    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw new gSDE noise for every agent."""
        for names in self.groups.values():
            self.agents[names[0]].reset_noise(n_envs * len(names))

    def _sample(self, name: str, own_obs: PyTorchObs, deterministic: bool) -> th.Tensor:
        policy = self.agents[name]
        return policy._predict(own_obs, deterministic).reshape(-1, *(policy.action_space.shape or ()))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if isinstance(self.action_space, spaces.Dict):
            raise TypeError("Dict actions do not fit in one tensor. Call predict(), or each policy in `agents`.")
        adapts_actions = any(adapter.is_needed for adapter in self.action_adapters.values())
        if adapts_actions or ObservationAdapter(self.observation_space).is_needed:
            raise TypeError("The agents' policies have other spaces than the env. Call predict().")
        if self.reads_raw or self.has_state or self.obeys_masks:
            raise TypeError(
                "Some agents need more than this tensor: time, memory, masks or raw observations. Call the model's predict()."
            )
        actions = [self._sample(name, view.part.take(observation), deterministic) for name, view in self.views.items()]
        if self.split.is_undivided:
            return actions[0]
        joint = actions[0].new_empty((len(actions[0]), *(self.action_space.shape or ())))
        for part, batch in zip(self.split.actions.values(), actions, strict=True):
            part.put(joint, batch)
        return joint

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """The joint action, unclipped."""
        return self._predict(obs, deterministic)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The joint action for one observation or a batch. A Dict action is a dict, and a batch an array of dicts."""
        if self.reads_raw:
            raise TypeError(
                "Some agents read raw observations, which only the model can work out. Call the model's predict()."
            )
        return self.predict_with(lambda _: None, observation, state, episode_start, deterministic)

    def as_batch(self, observation: Any) -> tuple[Any, bool]:
        """Convert one observation or a batch to a batch of arrays, and say whether it was a batch already."""
        if isinstance(observation, tuple):
            super().predict(observation)  # type: ignore[arg-type]  # SB3 raises its error for (obs, info).
        tensors, is_batch = self.obs_to_tensor(observation)
        if isinstance(tensors, dict):
            return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}, is_batch
        return tensors.cpu().numpy(), is_batch

    def predict_with(
        self,
        raw_of: Callable[[Any], Any],
        observation: Any,
        state: Any,
        episode_start: np.ndarray | None,
        deterministic: bool,
        action_masks: JointMasks | None = None,
        team: Team | None = None,
    ) -> tuple[np.ndarray, Any]:
        """Like ``predict``, also for agents that read raw observations.

        :param raw_of: Maps the batch of observations to its form before normalisation.
        :param team: If given, it tracks the env, and says which agents join late or wait for their turn.
        """
        self.set_training_mode(False)
        obs, is_batch = self.as_batch(observation)
        n_envs = count_rows(obs)
        steps, memories = self._unpacked(state if self.has_state else None, n_envs)
        starts = starts_of(episode_start if self.has_state else None, n_envs)
        acting = self._acting(obs, team)
        joint_obs = JointObservation(obs, raw_of(obs), steps * ~starts, None, self._masks(obs, action_masks, acting), acting)
        actions = []
        for index, name in enumerate(self.views):
            own_starts = starts if team is None else team.starts[index]
            own, memories[name] = self.act(name, joint_obs, memories[name], own_starts, deterministic)
            actions.append(own)
        if self.has_state:
            state = joint_obs.steps + 1, *(part for memory in memories.values() for part in memory or ())
        joint = self.split.join(actions)
        return (joint if is_batch else joint[0]), state

    def _acting(self, obs: Any, team: Team | None) -> dict[str, np.ndarray]:
        if team is None:
            return self.masks.acting_by_observation(obs) if self.obeys_masks else {}
        return {} if team.acting is None else dict(zip(self.views, team.acting, strict=True))

    def _masks(self, obs: Any, given: JointMasks | None, acting: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if given is None and not self.obeys_masks:
            return {}
        if given is None and not self.masks.are_any_observed:
            warn_of_missing_masks("its agents")
        return self.masks.of_team(obs, given, acting)

    def act(
        self, name: str, joint_obs: JointObservation, memory: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        """One agent's batch of actions as the env takes them, and its memory for the next step."""
        if name in self.partners:
            return self.partners[name].act(joint_obs, memory, starts, deterministic)
        policy = self.agents[name]
        obs = self.views[name].take(joint_obs)
        if isinstance(policy, RecurrentPolicy):
            with masked(policy, joint_obs.masks.get(name)):
                actions, advanced = policy.predict(obs, memory, starts, deterministic)
            return self.action_adapters[name].to_env(actions), held_memory(memory, advanced, joint_obs.acting.get(name))
        with th.no_grad(), masked(policy, joint_obs.masks.get(name)):
            samples = self._sample(name, obs_as_tensor(obs, self.device), deterministic)
        actions = env_action_map(policy, len(starts))(samples.cpu().numpy())
        return self.action_adapters[name].to_env(actions), None

    def own_actions(self, name: str, joint_actions: Any) -> np.ndarray:
        """An agent's part of a batch of the env's actions, converted to its policy's action space."""
        return self.action_adapters[name].to_policy(self.split.actions[name].take(joint_actions))

    def take_action_bounds(self, action_space: spaces.Space) -> None:
        """Switch to an action space that differs from the current one only in its bounds."""
        self.action_space = action_space
        self.split = Split(self.split.specs, self.observation_space, action_space, self._arguments["n_frames"])
        for name, part in self.split.actions.items():
            self.action_adapters[name] = ActionAdapter(part.space)
            self.agents[name].action_space = self.action_adapters[name].space
            for partner in (self.partners.get(name), self.past_selves.get(name)):
                if partner is not None:
                    partner.take_action_bounds(part.space)

    def _state_counts(self) -> dict[str, int]:
        return {name: getattr(self.partners.get(name, policy), "n_state_arrays", 0) for name, policy in self.agents.items()}

    @property
    def has_state(self) -> bool:
        """Whether ``predict`` returns a state: each episode's step count, followed by each agent's memory."""
        views = *self.views.values(), *(partner.view for partner in self.partners.values())
        return any(view.horizon for view in views) or any(self._state_counts().values())

    def _unpacked(self, state: Any, n_envs: int) -> tuple[np.ndarray, dict[str, Any]]:
        if state is None:
            return np.zeros(n_envs, int), dict.fromkeys(self.views)
        counts = self._state_counts()
        if not isinstance(state, (tuple, list)) or len(state) != 1 + sum(counts.values()) or np.shape(state[0]) != (n_envs,):
            raise ValueError(
                f"For {n_envs} env(s), state must be a tuple of {1 + sum(counts.values())} arrays, of which the first has the "
                f"shape {(n_envs,)}. Pass what the last predict() on these envs returned, or None to start afresh."
            )
        parts = iter(state[1:])
        return state[0], {name: tuple(islice(parts, count)) or None for name, count in counts.items()}
