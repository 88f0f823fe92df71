"""A team's replay buffer. It holds the joint observation once, and what each step meant for each agent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.training.off_policy.reading import spans_of, take_transitions


class AgentSteps(NamedTuple):
    """One step of every env. The first three fields are ``(n_envs, n_agents)``.

    :param rewards: Not normalised.
    :param acted: Where the env took the agent's own action.
    :param terminated: Where the agent's episode ended, other than by a time limit.
    :param is_cut: Where the episode of any agent has ended, ``(n_envs,)``. No n-step return goes on from there.
    """

    rewards: np.ndarray
    acted: np.ndarray
    terminated: np.ndarray
    is_cut: np.ndarray


class TeamRows(NamedTuple):
    """Raw transitions of up to ``n_steps`` steps each.

    :param actions: All agents' actions concatenated, in ``[-1, 1]``.
    :param rewards: ``(batch, n_steps, n_agents)``. Only the first ``lengths`` of a row's steps belong to it.
    :param acted: In the first step, ``(batch, n_agents)``.
    :param terminated: In the last step, ``(batch, n_agents)``.
    """

    obs: Observations
    actions: np.ndarray
    next_obs: Observations
    rewards: np.ndarray
    lengths: np.ndarray
    acted: np.ndarray
    terminated: np.ndarray


class TeamReplayBuffer(ReplayBuffer):
    """SB3's buffer, with the agents' actions concatenated. Follow each ``add`` with ``add_agent_steps``."""

    def __init__(self, *args: Any, agent_names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.agent_names = list(agent_names)
        shape = (self.buffer_size, self.n_envs, len(agent_names))
        self.agent_rewards = np.zeros(shape, np.float32)
        self.acted = np.zeros(shape, bool)
        self.terminated = np.zeros(shape, bool)
        self.is_cut = np.zeros(shape[:2], bool)

    def add_agent_steps(self, steps: AgentSteps) -> None:
        """Add the agents' rewards and flags to the row that ``add`` has just written."""
        newest = self.pos - 1
        self.agent_rewards[newest] = steps.rewards
        self.acted[newest] = steps.acted
        self.terminated[newest] = steps.terminated
        self.is_cut[newest] = steps.is_cut

    def cut_episodes(self) -> None:
        """Note that the next row will not continue the newest."""
        if self.size():
            self.is_cut[self.pos - 1] = True

    def read(self, indices: np.ndarray, n_steps: int) -> TeamRows:
        """The transitions at ``position * n_envs + env``."""
        spans, n_further = spans_of(self, indices, n_steps, ends=self.is_cut)
        lasts = spans[np.arange(len(spans)), n_further]
        return TeamRows(
            take_transitions(self.observations, indices),
            take_transitions(self.actions, indices),
            take_transitions(self.next_observations, lasts),
            take_transitions(self.agent_rewards, spans),
            n_further + 1,
            take_transitions(self.acted, indices),
            take_transitions(self.terminated, lasts),
        )


class DictTeamReplayBuffer(TeamReplayBuffer, DictReplayBuffer):
    """A ``TeamReplayBuffer`` for Dict observations."""


def team_buffer_class(observation_space: spaces.Space) -> type[TeamReplayBuffer]:
    """The team buffer class for ``observation_space``."""
    return DictTeamReplayBuffer if isinstance(observation_space, spaces.Dict) else TeamReplayBuffer
