"""One stock SB3 policy for each agent, behind the interface of a single policy."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, BasePolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule

from sb3_ext.base.agents import Agents
from sb3_ext.base.split import Split
from sb3_ext.common.extractors import default_extractor

STOCK_POLICIES = (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
_STOCK_BY_EXTRACTOR = dict(zip((FlattenExtractor, NatureCNN, CombinedExtractor), STOCK_POLICIES, strict=True))


def env_action_map(policy: BasePolicy, n_envs: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a batch of the policy's samples to what an env may take: actions within the bounds of a Box."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return np.asarray
    if policy.squash_output:
        return policy.unscale_action
    # On a few numbers, np.clip and broadcasting each take longer than the arithmetic.
    low, high = (np.repeat(bound[None], n_envs, axis=0) for bound in (space.low, space.high))
    return partial(_clip, low, high)


def _clip(low: np.ndarray, high: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(actions, low), high)


def _class_for(policy_class: type[ActorCriticPolicy], space: spaces.Space) -> type[ActorCriticPolicy]:
    return _STOCK_BY_EXTRACTOR[default_extractor(space)] if policy_class in STOCK_POLICIES else policy_class


def _check_action_space(name: str, space: Any, use_sde: bool) -> None:
    if not isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        raise ValueError(f"Agent {name!r} controls {space}. Use Box, Discrete, MultiDiscrete or MultiBinary actions.")
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise ValueError(f"Continuous action space must have a finite lower and upper bound, but {name!r} controls {space}.")
    if np.any(getattr(space, "start", 0)):
        raise ValueError(f"Agent {name!r} controls {space}, but policies count from 0. Shift its actions in a wrapper.")
    if use_sde and not isinstance(space, spaces.Box):
        raise ValueError(
            "generalized State-Dependent Exploration (gSDE) can only be used with continuous actions, "
            f"but agent {name!r} controls {space}. Pass use_sde=False."
        )


class AgentOptimizers:
    """The agents' optimisers, where SB3 expects one to save, load and inspect."""

    def __init__(self, policies: Sequence[ActorCriticPolicy]) -> None:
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
    """Divides an observation among agents, and joins their actions. ``agents[name]`` is a stock SB3 policy.

    :param agents: Names with an ``AgentSpec``, or the same as a dict.
    :param agent_kwargs: For some agents, values that replace ``lr_schedule``, ``policy_class`` or ``policy_kwargs``.
    :param n_frames: How many frames a flat observation stacks. The agents' indices address one frame.
    :param policy_class: The agents' class. Any of SB3's three stands for the one that an agent's own space needs.
    :param policy_kwargs: For every agent's constructor.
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
        policy_class: type[ActorCriticPolicy] = ActorCriticPolicy,
        **policy_kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.split = Split(agents, observation_space, action_space, n_frames)
        self._arguments = {"agent_kwargs": agent_kwargs, "n_frames": n_frames, "policy_class": policy_class, **policy_kwargs}
        # A list, since torch would not take every agent's name for a module's.
        self.members = th.nn.ModuleList()
        for name in self.split.specs:
            own_obs, own_action = self.split.observations[name].space, self.split.actions[name].space
            kwargs = {"lr_schedule": lr_schedule, "policy_class": policy_class, **policy_kwargs}
            kwargs.update((agent_kwargs or {}).get(name, {}))
            _check_action_space(name, own_action, kwargs.get("use_sde", False))
            self.members.append(_class_for(kwargs.pop("policy_class"), own_obs)(own_obs, own_action, **kwargs))
        self.optimizer = AgentOptimizers(self.members)  # type: ignore[assignment, arg-type]

    @property
    def agents(self) -> Mapping[str, ActorCriticPolicy]:
        """Each agent's policy, by name."""
        return MappingProxyType(dict(zip(self.split.specs, self.members, strict=True)))  # type: ignore[arg-type]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        agents = {name: dict(vars(spec)) for name, spec in self.split.specs.items()}
        both_spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {**both_spaces, "lr_schedule": self._dummy_schedule, "agents": agents, **self._arguments}

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode
        for policy in self.agents.values():
            policy.set_training_mode(mode)

    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw new gSDE noise for every agent."""
        for policy in self.agents.values():
            policy.reset_noise(n_envs)

    def _predict_each(self, observation: PyTorchObs, deterministic: bool) -> list[th.Tensor]:
        parts = self.split.observations
        return [
            policy._predict(parts[name].take(observation), deterministic).reshape(-1, *(policy.action_space.shape or ()))
            for name, policy in self.agents.items()
        ]

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if isinstance(self.action_space, spaces.Dict):
            raise TypeError("Dict actions do not fit in one tensor. Call predict(), or each policy in `agents`.")
        actions = self._predict_each(observation, deterministic)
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
        if isinstance(observation, tuple):
            return super().predict(observation, state, episode_start, deterministic)  # SB3 explains the usual mistake.
        self.set_training_mode(False)
        obs_tensor, is_batch = self.obs_to_tensor(observation)
        with th.no_grad():
            samples = self._predict_each(obs_tensor, deterministic)
        pairs = zip(self.agents.values(), samples, strict=True)
        actions = self.split.join([env_action_map(policy, len(batch))(batch.cpu().numpy()) for policy, batch in pairs])
        return (actions if is_batch else actions[0]), state
