"""ACKTR's learner, and the Monte Carlo targets of its critic."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ext.multiagent.router import AgentGroup, Shared
from sb3_ext.nn.policies.informed_critic import with_time
from sb3_ext.training.on_policy.backend import Observations
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.natural.backends import NaturalTorchBackend, NaturalTunedBackend


def monte_carlo_returns(buffer: RolloutBuffer, segment_length: int | None = None) -> np.ndarray:
    """The discounted returns, bootstrapped only where a rollout or a time limit cuts an episode: GAE with lambda 1."""
    # With d the TD errors, A(lambda) = d + gamma lambda A'(lambda), so A(1) = A(lambda) + gamma (A'(1) - lambda A'(lambda)).
    own = buffer.advantages
    full = buffer.advantages.astype(np.float64)
    discounts = buffer.gamma * (1.0 - buffer.episode_starts.astype(np.float64))
    discounts[:: segment_length or len(own)] = 0.0
    for step in range(len(own) - 2, -1, -1):
        full[step] += discounts[step + 1] * (full[step + 1] - buffer.gae_lambda * own[step + 1])
    return (full + buffer.values).astype(np.float32)


class NaturalLearner(Learner):
    """A learner whose back ends also collect K-FAC's statistics.

    :param monte_carlo_targets: Whether the critic learns ``monte_carlo_returns``.
    :param is_timed: Whether the observations include the number of steps that each episode has taken.
    """

    backend_classes = (NaturalTorchBackend, NaturalTunedBackend)

    def __init__(self, group: AgentGroup, monte_carlo_targets: bool, is_timed: bool) -> None:
        super().__init__(group)
        self._monte_carlo_targets = monte_carlo_targets
        self._is_timed = is_timed
        self._steps = np.zeros(0, np.int64)  # For each env, the steps that the episode under way has taken.

    def observe(self, shared: Shared, starts: np.ndarray) -> Observations:
        if not self._is_timed:
            return self.group.observe(shared)
        self._steps = np.where(starts, 0, self._steps if len(self._steps) == len(starts) else 0)
        return with_time(self.group.observe(shared), self._steps)

    def observe_end(self, shared: Shared, member: int, columns: np.ndarray) -> Observations:
        obs = super().observe_end(shared, member, columns)
        return with_time(obs, self._steps[columns] + 1) if self._is_timed else obs

    def record(self, *step: Any) -> None:
        super().record(*step)
        if self._is_timed:
            self._steps = self._steps + 1

    def finish_rollout(self, last_obs: Observations, last_dones: np.ndarray, waiting: np.ndarray | None = None) -> None:
        super().finish_rollout(last_obs, last_dones, waiting)
        if self._monte_carlo_targets and self.state.waited is not None:
            self.buffer.returns = self.estimate_over_turns(gae_lambda=1.0).advantages + self.buffer.values
        elif self._monte_carlo_targets:
            self.buffer.returns = monte_carlo_returns(self.buffer, self.segment_length)

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one rollout to the next."""
        return {"steps": self._steps.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._steps = state["steps"].copy()
