"""A PettingZoo AEC env, stepped one move at a time."""

from collections.abc import Hashable, Mapping
from typing import Any

ByAgent = dict[Hashable, Any]


def aec_env_of(env: Any) -> Any | None:
    """``env`` if it is an AEC env, the AEC env inside PettingZoo's ``turn_based_aec_to_parallel``, or else ``None``."""
    if type(env).__name__ == "turn_based_aec_to_parallel_wrapper":
        return env.aec_env
    return env if hasattr(env, "agent_iter") else None


class OneMoveAtATime:
    """An AEC env with the methods of a parallel env. In each step only the agent ``mover`` acts.

    An agent gets its observation and its accumulated rewards when its turn comes or its game ends, as from ``last()``.
    """

    def __init__(self, aec_env: Any) -> None:
        self.aec_env = aec_env
        self.possible_agents = list(aec_env.possible_agents)
        self.agents: list[Hashable] = []
        self.mover: Hashable | None = None
        self._owed: ByAgent = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        self.aec_env.reset(seed=seed, options=options)
        self.agents = []
        self._owed = {}
        observations, _, _, _, infos = self._go_to_next_move()
        return observations, infos

    def step(self, actions: Mapping[Hashable, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        self.aec_env.step(actions[self.mover])
        return self._go_to_next_move()

    def _go_to_next_move(self) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Advance to the next agent that can move. Each finished agent is selected once more, and must be given ``None``."""
        env = self.aec_env
        rewards = {agent: self._owed.pop(agent, 0.0) for agent in self.agents}
        observations: ByAgent = {}
        terminations: ByAgent = {}
        truncations: ByAgent = {}
        infos: ByAgent = {}
        self.mover = None
        while self.mover is None and env.agents:
            agent = env.agent_selection
            observations[agent], reward, terminations[agent], truncations[agent], infos[agent] = env.last()
            if agent in rewards:
                rewards[agent] += reward
            elif reward:  # The agent has just joined, and a step pays only the agents that were there before it.
                self._owed[agent] = reward
            if terminations[agent] or truncations[agent]:
                env.step(None)
            else:
                self.mover = agent
        self.agents = list(env.agents)
        return observations, rewards, terminations, truncations, infos
