"""DualSAC's policy: one of SB3's SAC policies for each agent, with critics that may be the whole team's."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from sb3_ext.multiagent.split_policy import AgentOptimizers, SplitPolicy
from sb3_ext.nn.policies.extractors import cnn_for
from sb3_ext.nn.policies.layer_norm import with_layer_norm
from sb3_ext.spaces.agents import Agents


class LogCoefficient(nn.Module):
    """The logarithm of a learned entropy coefficient, with its optimiser."""

    def __init__(self, initial: float, learning_rate: float) -> None:
        super().__init__()
        self.value = nn.Parameter(th.full((1,), initial).log())
        self.optimizer = th.optim.Adam([self.value], lr=learning_rate)


class SoftSplitPolicy(SplitPolicy):
    """A ``SplitPolicy`` in which ``agents[name]`` is a ``SACPolicy``.

    :param central_space: If given, all agents share one ``critic`` and ``critic_target``. These read an observation of this
        space and every agent's action, and each Q-network has an output for each agent.
    :param initial_ent_coef: If given, each group learns an entropy coefficient that starts at this value.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        agents: Agents,
        *,
        central_space: spaces.Space | None = None,
        initial_ent_coef: float | None = None,
        policy_class: type[SACPolicy] = SACPolicy,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr_schedule, agents, policy_class=policy_class, **kwargs)
        self._arguments |= {"central_space": central_space, "initial_ent_coef": initial_ent_coef}
        self.central_space = central_space
        if central_space is not None:
            self._share_critics(self._central_policy(central_space, lr_schedule))
        learned = [] if initial_ent_coef is None else [LogCoefficient(initial_ent_coef, lr_schedule(1)) for _ in self.groups]
        self.log_ent_coefs = nn.ModuleList(learned)
        actors = [policy.actor for policy in self.group_policies]
        critics = [policy.critic for policy in self.critic_owners]
        self.optimizer = AgentOptimizers([*actors, *critics, *learned])  # type: ignore[assignment]

    @property
    def agents(self) -> Mapping[str, SACPolicy]:  # type: ignore[override]
        """Each agent's policy, by name."""
        return cast(Mapping[str, SACPolicy], super().agents)

    @property
    def group_policies(self) -> list[SACPolicy]:
        """The policy of each of ``groups``."""
        agents = self.agents
        return [agents[names[0]] for names in self.groups.values()]

    @property
    def critic_owners(self) -> list[SACPolicy]:
        """One policy for each distinct ``critic``."""
        return self.group_policies if self.central_space is None else self.group_policies[:1]

    def _check_agent(self, name: str, action_space: spaces.Space, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(action_space, spaces.Box):
            raise ValueError(f"DualSAC needs continuous actions, but agent {name!r} controls {action_space}. Use DualPPO.")
        for option in ("use_sde", "share_features_extractor"):
            if kwargs.get(option):
                raise ValueError(f"DualSAC does not support {option}. Leave it out of policy_kwargs.")
        super()._check_agent(name, action_space, kwargs)

    def _central_policy(self, space: spaces.Space, lr_schedule: Schedule) -> SACPolicy:
        """A policy for the whole team, built with the agents' shared arguments. Only its critics are used."""
        n_actions = sum(math.prod(adapter.space.shape or ()) for adapter in self.action_adapters.values())
        policy_class, kwargs = with_layer_norm(
            self._arguments["policy_class"], self._policy_kwargs | self._extractor_for(space)
        )
        return policy_class(space, spaces.Box(-1, 1, (n_actions,)), lr_schedule=lr_schedule, **kwargs)

    def _extractor_for(self, space: spaces.Space) -> dict[str, Any]:
        """The central critic's extractor: the user's if an agent observes the same shape, else a CNN or a flattening."""
        is_an_agents = any(view.space.shape == space.shape for view in self.views.values())
        if is_an_agents and "features_extractor_class" in self._policy_kwargs:
            return {}
        is_scaled = not self._policy_kwargs.get("normalize_images", True)
        if is_image_space(space, normalized_image=is_scaled):
            return {"features_extractor_class": cnn_for(space), "features_extractor_kwargs": {"normalized_image": is_scaled}}
        return {"features_extractor_class": FlattenExtractor, "features_extractor_kwargs": None}

    def _share_critics(self, central: SACPolicy) -> None:
        critic = central.critic
        for network in (*critic.q_networks, *central.critic_target.q_networks):
            layers = cast(nn.Sequential, network)
            layers[-1] = nn.Linear(cast(nn.Linear, layers[-1]).in_features, len(self.views))
        central.critic_target.load_state_dict(critic.state_dict())
        settings = {"lr": critic.optimizer.param_groups[0]["lr"], **central.optimizer_kwargs}
        critic.optimizer = central.optimizer_class(critic.parameters(), **settings)
        for policy in self.group_policies:
            policy.critic = critic
            policy.critic_target = central.critic_target

    def own_optimizers(self, name: str) -> list[th.optim.Optimizer]:
        policy = self.agents[name]
        owners: list[BasePolicy | nn.Module] = [policy.actor]
        if self.central_space is None:
            owners.append(policy.critic)
        if self.log_ent_coefs:
            owners.append(self.log_ent_coefs[self.group_policies.index(policy)])
        return [cast(th.optim.Optimizer, owner.optimizer) for owner in owners]
