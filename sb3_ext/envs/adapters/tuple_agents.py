"""Gymnasium envs that hold several agents in Tuple spaces, as lbforaging, rware and highway-env do."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.core.errors import InputError
from sb3_ext.spaces.masks import MASK_KEY

ByAgent = dict[str, Any]


def has_tuple_agents(env: object) -> bool:
    """Whether ``env`` is a Gymnasium env whose observation and action spaces are Tuples of the same length."""
    if not isinstance(env, gym.Env):
        return False
    observations = getattr(env, "observation_space", None)
    actions = getattr(env, "action_space", None)
    return isinstance(observations, spaces.Tuple) and isinstance(actions, spaces.Tuple) and len(observations) == len(actions)


class TupleAgents:
    """A multi-agent Gymnasium env with Tuple spaces, such as lbforaging's or rware's, as a PettingZoo parallel env.

    The agents are named ``agent_0``, ``agent_1`` and so on. The env's reward, ``terminated`` and ``truncated`` may each be one
    value for all agents, or a sequence with one for each. If the reward is one value and ``info["agents_rewards"]`` exists, as
    in highway-env, the agents get those rewards instead. The episode ends when every agent is terminated or truncated.

    :param env: An env whose observation and action spaces are Tuples with one member for each agent.
    """

    def __init__(self, env: gym.Env) -> None:
        if not has_tuple_agents(env):
            raise TypeError(f"TupleAgents needs Tuples of observations and of actions that are equally long, not {env}.")
        self.single_agent_env = env
        self.metadata = env.metadata
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]  # type: ignore[arg-type]
        self.agents: list[str] = []
        self._observation_spaces = self._by_agent(env.observation_space)
        self._action_spaces = self._by_agent(env.action_space)

    def observation_space(self, agent: str) -> spaces.Space:
        """The agent's member of the env's observation space."""
        return self._observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        """The agent's member of the env's action space."""
        return self._action_spaces[agent]

    def _by_agent(self, values: Any) -> ByAgent:
        if len(values) != len(self.possible_agents):
            raise InputError(f"The env has {len(self.possible_agents)} agents, but gave {values!r:.200}. Give one for each.")
        return dict(zip(self.possible_agents, values, strict=True))

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        """Reset the env, and return the observations and the infos, each keyed by agent."""
        observations, info = self.single_agent_env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations), self._infos(info)

    def step(self, actions: Mapping[str, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Step the env, and return the observations, rewards, terminations, truncations and infos, each keyed by agent."""
        agents = self.possible_agents
        rewards: Any
        observations, rewards, terminated, truncated, info = self.single_agent_env.step(tuple(actions[a] for a in agents))
        if np.ndim(rewards) == 0:
            rewards = info.get("agents_rewards", [rewards] * len(agents))
        is_over = bool(np.all(np.logical_or(terminated, truncated)))
        terminations = self._by_agent((np.broadcast_to(terminated, len(agents)) & is_over).tolist())
        if is_over:
            self.agents = []
        return (
            self._by_agent(observations),
            self._by_agent(rewards),
            terminations,
            dict.fromkeys(agents, is_over),
            self._infos(info),
        )

    def _infos(self, info: dict[str, Any]) -> ByAgent:
        """The env's info for each agent. An action mask in it is a tuple, of which each agent gets its own member."""
        if MASK_KEY not in info:
            return dict.fromkeys(self.possible_agents, info)
        return {agent: {**info, MASK_KEY: mask} for agent, mask in self._by_agent(info[MASK_KEY]).items()}

    def render(self) -> Any:
        """Render the env."""
        return self.single_agent_env.render()

    def close(self) -> None:
        """Close the env."""
        self.single_agent_env.close()
