"""A ``DummyVecEnv`` with less overhead per step."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})


def _snapshot(value: Any) -> Any:
    """A deep copy, without ``deepcopy``'s bookkeeping for the dicts of numbers that most infos are."""
    kind = type(value)
    if kind is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: _snapshot(item) for key, item in value.items()}
    return value if kind in _IMMUTABLE else deepcopy(value)


class LeanDummyVecEnv(DummyVecEnv):
    """Gives what ``DummyVecEnv`` gives: new arrays and infos on every step, which the envs cannot change later."""

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones, actions, infos = self.buf_rews, self.buf_dones, self.actions, []
        flat_obs = self.buf_obs.get(None)  # type: ignore[call-overload]
        for index, env in enumerate(self.envs):
            obs, rewards[index], terminated, truncated, info = env.step(actions[index])
            dones[index] = done = terminated or truncated
            self.buf_infos[index] = info = _snapshot(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            infos.append(info)
            if done:
                info["terminal_observation"] = deepcopy(obs)
                obs, self.reset_infos[index] = env.reset()
            if flat_obs is None:
                self._save_obs(index, obs)
            else:
                flat_obs[index] = obs
        return self._obs_from_buf() if flat_obs is None else flat_obs.copy(), rewards.copy(), dones.copy(), infos

    def _obs_from_buf(self) -> VecEnvObs:
        if isinstance(self.keys[0], str):
            return {key: batch.copy() for key, batch in self.buf_obs.items()}
        return super()._obs_from_buf()
