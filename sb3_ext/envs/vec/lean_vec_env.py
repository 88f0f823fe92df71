"""A ``DummyVecEnv`` with less overhead per step."""

import sys
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.carried_state import layers_of
from sb3_ext.envs.monitor import PatientMonitor

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})
_BLIND_TO_ACTIONS = frozenset({Monitor, PatientMonitor, TimeLimit, OrderEnforcing, PassiveEnvChecker})


def _snapshot(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy, without ``deepcopy``'s bookkeeping for the dicts of numbers that most infos are.

    :param copies: By the original's id, as in ``deepcopy``, since an info may refer to itself.
    """
    kind = type(value)
    if kind is not dict:
        return value if kind in _IMMUTABLE else deepcopy(value, copies)
    if _IMMUTABLE.issuperset(map(type, value.values())):
        return value.copy()
    copies = {} if copies is None else copies
    if id(value) not in copies:
        copy = copies[id(value)] = {}
        for key, item in value.items():
            copy[key] = _snapshot(item, copies)
    return copies[id(value)]


def stop_mujoco_profiler() -> None:
    """MuJoCo times every stage of every step unless told not to, which takes a tenth of a small model's step."""
    mujoco = sys.modules.get("mujoco")
    # The built-in clock reads as None. A clock that the user installed is left running.
    if mujoco is not None and mujoco.get_mjcb_time() is None:
        mujoco.set_mjcb_time(None)


def _takes_plain_integers(env: gym.Env) -> bool:
    """Whether only Gymnasium's own code sees its discrete actions. Checking a NumPy one takes a third of CartPole's step."""
    *wrappers, base = layers_of(env)
    is_stock = type(base).__module__.startswith("gymnasium.envs.") and _BLIND_TO_ACTIONS.issuperset(map(type, wrappers))
    return is_stock and type(env.action_space) is gym.spaces.Discrete


class LeanDummyVecEnv(DummyVecEnv):
    """Gives what ``DummyVecEnv`` gives: new arrays and infos on every step, which the envs cannot change later."""

    _has_plain_actions = False

    def reset(self) -> VecEnvObs:
        self._has_plain_actions = all(map(_takes_plain_integers, self.envs))
        stop_mujoco_profiler()
        self.reset_seeds = list(self._seeds)  # For a recorder that is added afterwards.
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        actions, rewards, dones, infos = self.actions, [], [], []
        if self._has_plain_actions and type(actions) is np.ndarray and actions.ndim == 1:
            actions = actions.tolist()
        elif type(actions) is np.ndarray:
            actions = actions.copy()  # An env may edit its action, which SB3's own classes go on to store.
        flat_obs = self.buf_obs.get(None)  # type: ignore[call-overload]
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(actions[index])
            info = _snapshot(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            if done := terminated or truncated:
                info["terminal_observation"] = deepcopy(obs)
                obs, self.reset_infos[index] = env.reset()
            if flat_obs is None:
                self._save_obs(index, obs)
            else:
                flat_obs[index] = obs
            rewards.append(float(reward))
            dones.append(bool(done))
            infos.append(info)
        self.buf_rews, self.buf_dones, self.buf_infos = np.array(rewards, np.float32), np.array(dones, bool), infos
        return self._obs_from_buf() if flat_obs is None else flat_obs.copy(), self.buf_rews, self.buf_dones, infos

    def _obs_from_buf(self) -> VecEnvObs:
        if isinstance(self.keys[0], str):
            return {key: batch.copy() for key, batch in self.buf_obs.items()}
        return super()._obs_from_buf()
