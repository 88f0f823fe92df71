"""Rollouts of an agent that waits for its turns.

A move's transition closes at the agent's next turn, with the rewards gathered since, and is discounted once. One that is still
open when the rollout ends goes into the first row of the next rollout. That row is free, since the agent waits there.
"""

from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.multiagent.central import CENTRAL_ROW, CentralTable
from sb3_ext.spaces.batches import entries_of, map_entries


class OpenMoves(NamedTuple):
    """The moves in some ``columns`` of a buffer whose outcome is not yet known, with the ``rewards`` gathered so far."""

    columns: np.ndarray
    observations: Observations
    central: np.ndarray | None
    actions: np.ndarray
    rewards: np.ndarray
    episode_starts: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray

    @classmethod
    def taken_from(
        cls, buffer: RolloutBuffer, table: CentralTable | None, steps: np.ndarray, columns: np.ndarray, rewards: np.ndarray
    ) -> "OpenMoves":
        """Copies of the rows at ``steps`` and ``columns``."""
        indices = steps, columns
        return cls(
            columns,
            map_entries(lambda stored: stored[indices], buffer.observations),
            None if table is None else table.entries[entries_of(buffer.observations)[CENTRAL_ROW][indices][:, 0]],
            buffer.actions[indices],
            rewards,
            buffer.episode_starts[indices],
            buffer.values[indices],
            buffer.log_probs[indices],
        )

    def put_moves(self, buffer: RolloutBuffer, table: CentralTable | None) -> None:
        """Write the moves into the first row of the next rollout."""
        for key, stored in entries_of(buffer.observations).items():
            stored[0, self.columns] = entries_of(self.observations)[key]
        if table is not None and self.central is not None:
            entries_of(buffer.observations)[CENTRAL_ROW][0, self.columns] = table.add_entries(self.central)
        buffer.actions[0, self.columns] = self.actions
        buffer.rewards[0, self.columns] += self.rewards
        buffer.episode_starts[0, self.columns] = self.episode_starts

    def put_scores(self, buffer: RolloutBuffer) -> None:
        """Write the moves' values and log-probabilities into that row. They date from before the last update."""
        buffer.values[0, self.columns] = self.values
        buffer.log_probs[0, self.columns] = self.log_probs


class RolloutEnd(NamedTuple):
    """What follows the last step, for each column: its value, whether an episode starts, and whether the agent waits."""

    values: np.ndarray
    starts: np.ndarray
    waiting: np.ndarray


class TurnEstimates(NamedTuple):
    """The results of ``estimate_over_turns``. Each is ``(n_steps, n_columns)``, and meaningless where the agent waited.

    :param gathered: The rewards from a move up to the agent's next one.
    :param is_open: Where a move's transition has not closed. Its advantage is 0.
    """

    advantages: np.ndarray
    gathered: np.ndarray
    is_open: np.ndarray


def estimate_over_turns(
    buffer: RolloutBuffer, waited: np.ndarray, end: RolloutEnd, gae_lambda: float, segment_length: int | None
) -> TurnEstimates:
    """GAE over each column's own moves.

    :param waited: Where the agent waited for its turn, ``(n_steps, n_columns)``.
    :param segment_length: If given, the buffer holds consecutive rollouts of this length, and GAE restarts for each.
    """
    estimates = TurnEstimates(np.zeros_like(buffer.rewards), np.zeros_like(buffer.rewards), np.zeros_like(waited))
    goes_on = np.concatenate([buffer.episode_starts[1:], end.starts[None]]) == 0
    gathered = np.zeros(buffer.n_envs)
    next_advantages = np.zeros(buffer.n_envs)
    next_values = end.values
    is_waiting_to_the_end = end.waiting
    for step in reversed(range(buffer.buffer_size)):
        if segment_length is not None and (step + 1) % segment_length == 0:
            next_advantages = np.zeros(buffer.n_envs)
        gathered = buffer.rewards[step] + gathered * goes_on[step]
        next_values = next_values * goes_on[step]
        next_advantages = next_advantages * goes_on[step]
        is_open = is_waiting_to_the_end & goes_on[step]
        advantages = gathered + buffer.gamma * (next_values + gae_lambda * next_advantages) - buffer.values[step]
        advantages[is_open] = 0.0

        estimates.advantages[step] = advantages
        estimates.gathered[step] = gathered
        estimates.is_open[step] = is_open & ~waited[step]
        gathered = gathered * waited[step]
        next_values = np.where(waited[step], next_values, buffer.values[step])
        next_advantages = np.where(waited[step], next_advantages, advantages)
        is_waiting_to_the_end = is_open & waited[step]
    return estimates
