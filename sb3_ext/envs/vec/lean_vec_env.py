"""A ``DummyVecEnv`` with less overhead per step."""

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.vec.stepping import note_resets, step_envs, stop_mujoco_profiler, takes_plain_integers


class LeanDummyVecEnv(DummyVecEnv):
    """A faster ``DummyVecEnv`` with the same results: new arrays and infos at every step, which the envs cannot change."""

    _has_plain_actions = False

    def reset(self) -> VecEnvObs:
        self._has_plain_actions = all(map(takes_plain_integers, self.envs))
        stop_mujoco_profiler()
        self.reset_seeds = list(self._seeds)  # For a recorder that is added afterwards.
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        steps = step_envs(self.envs, self.actions, self.buf_obs, self._has_plain_actions)
        if steps.reset_infos:
            note_resets(steps, self.reset_infos)
        self.buf_rews = np.array(steps.rewards, np.float32)
        self.buf_dones = np.array(steps.dones, bool)
        self.buf_infos = steps.infos
        return self._obs_from_buf(), self.buf_rews, self.buf_dones, steps.infos

    def _obs_from_buf(self) -> VecEnvObs:
        first_key = self.keys[0]
        if first_key is None:
            return self.buf_obs[first_key].copy()
        if isinstance(first_key, str):
            return {key: batch.copy() for key, batch in self.buf_obs.items()}
        return super()._obs_from_buf()
