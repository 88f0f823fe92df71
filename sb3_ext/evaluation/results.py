"""The result of an evaluation."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_ext.multiagent.contests import are_opposed, tally
from sb3_ext.spaces.presence import STATS_KEY


@dataclass(frozen=True)
class Evaluation:
    """The episodes of an evaluation, in the order in which they ended. All returns are raw."""

    episode_rewards: list[float] = field(default_factory=list)
    """Each episode's return. With a ``score`` or an ``opponent``, it is the mean of the scored agents' returns."""
    episode_lengths: list[int] = field(default_factory=list)
    episode_agent_rewards: list[dict[str, float]] = field(default_factory=list)
    """For each episode, the return of each agent that took part."""
    episode_infos: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The ``info`` of each episode's last step."""
    episode_outcomes: list[int] = field(default_factory=list, repr=False)
    """1 where the scored agents won, 0 for a draw and -1 for a loss. Empty unless they played against others."""
    episode_agent_outcomes: list[dict[str, int]] = field(default_factory=list, repr=False)
    """For each episode, each agent's outcome as 1, 0 or -1. Empty unless the agents compete."""

    @property
    def mean_reward(self) -> float:
        """The mean return."""
        return float(np.mean(self.episode_rewards))

    @property
    def std_reward(self) -> float:
        """The standard deviation of the return."""
        return float(np.std(self.episode_rewards))

    @property
    def success_rate(self) -> float | None:
        """The mean of the last step's ``info["is_success"]``, or ``None`` if no episode has that key.

        An episode without the key counts as a failure.
        """
        if all(info.get("is_success") is None for info in self.episode_infos):
            return None
        return float(np.mean(successes_in(self.episode_infos)))

    @property
    def episode_stats(self) -> dict[str, float]:
        """The mean of each number in ``info["episode_stats"]`` at the last step, if the env reports any."""
        return _means([info.get(STATS_KEY, {}) for info in self.episode_infos])

    @property
    def agent_rewards(self) -> dict[str, float]:
        """Each agent's mean return, over the episodes in which it took part. Empty for a model without agents."""
        return _means(self.episode_agent_rewards)

    @property
    def outcomes(self) -> dict[str, int] | None:
        """The ``wins``, ``draws`` and ``losses`` of the scored agents, if they played against others."""
        return tally(self.episode_outcomes) if self.episode_outcomes else None

    @property
    def agent_outcomes(self) -> dict[str, dict[str, int]]:
        """Each agent's ``wins``, ``draws`` and ``losses``. Empty unless the agents compete."""
        episodes = self.episode_agent_outcomes
        names = dict.fromkeys(name for outcomes in episodes for name in outcomes)
        return {name: tally(outcomes[name] for outcomes in episodes if name in outcomes) for name in names}


def successes_in(last_infos: list[dict[str, Any]]) -> list[bool | float]:
    """Each episode's ``is_success``. A missing key is a failure, since some envs set it only when they succeed."""
    return [info.get("is_success") or False for info in last_infos]


def _means(episodes: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for values in episodes for name in values)
    return {name: float(np.mean([values[name] for values in episodes if name in values])) for name in names}


def warn_of_opposed_returns(result: Evaluation) -> None:
    """Warn if the agents compete and no side is scored. Call it before a mean return is used to rank models."""
    if not result.episode_outcomes and are_opposed(result.episode_agent_rewards):
        warnings.warn(
            "The agents' returns are opposed, so their mean says little about who plays well. Name an agent or a group with "
            "score= (--score), and give it a fixed opponent with opponent= (--opponent), such as 'random'.",
            stacklevel=1,
        )
