"""A rollout in which the env's reward never reaches the learner."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.envs.vec.infos import Infos, episode_ends, timeouts_at
from sb3_ext.multiagent.router import AgentRouter, Outcome


class UnrewardedRouter(AgentRouter):
    """Replaces every reward by 0, so that the rewards of a full buffer are only the bootstrap values at time limits."""

    def start_rollout(
        self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None, n_steps: int = 0
    ) -> list[np.ndarray]:
        self._zeros = np.zeros(env.num_envs, np.float32)
        self._step = 0
        self._ends: list[tuple[int, np.ndarray, np.ndarray]] = []
        return [env_starts]

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> list[Outcome]:
        if True in dones.tolist():
            envs = episode_ends(dones, infos).nonzero()[0]
            self._ends.append((self._step, envs, ~timeouts_at(infos, envs)))
        self._step += 1
        return super().read(env, self._zeros, dones, infos)

    def episode_ends(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the steps at which episodes ended, and at which they terminated. ``shape`` is ``(n_steps, n_envs)``."""
        ended, terminated = np.zeros((2, *shape), bool)
        for step, envs, is_terminal in self._ends:
            ended[step, envs] = True
            terminated[step, envs] = is_terminal
        return ended, terminated
