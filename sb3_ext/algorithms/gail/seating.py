"""A rollout in which the env's reward never reaches the learner."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.algorithms.on_policy.seating import Outcome, Seating
from sb3_ext.base.policy_spaces import ActionAdapter


class UnrewardedSeating(Seating):
    """Every reward reads 0, so that the buffer's hold only the bootstraps of time limits until ``relabel`` adds to them.

    :param relabel: Called with the full buffer, where episodes ended, and where they terminated, ``(n_steps, n_envs)``.
    """

    def __init__(
        self, relabel: Callable[[RolloutBuffer, np.ndarray, np.ndarray], None], actions: ActionAdapter | None
    ) -> None:
        super().__init__(actions)
        self._relabel = relabel

    def start_rollout(self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None) -> list[np.ndarray]:
        self._step, self._zeros = 0, np.zeros(env.num_envs, np.float32)
        self._ends: list[tuple[int, int, bool]] = []
        return [env_starts]

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> list[Outcome]:
        for index in dones.nonzero()[0].tolist():
            self._ends.append((self._step, index, not infos[index].get("TimeLimit.truncated", False)))
        self._step += 1
        return [Outcome(self._zeros, dones, None)]

    def finish_rollout(self, buffers: Sequence[RolloutBuffer]) -> None:
        ended, terminated = np.zeros((2, *buffers[0].rewards.shape), bool)
        for step, index, is_terminal in self._ends:
            ended[step, index], terminated[step, index] = True, is_terminal
        self._relabel(buffers[0], ended, terminated)
