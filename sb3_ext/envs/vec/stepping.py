"""Stepping a list of envs as SB3's ``DummyVecEnv`` does. Env workers use this too, so it imports no torch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor

from sb3_ext.core.errors import InputError
from sb3_ext.envs.carried_state import layers_of
from sb3_ext.envs.monitor import PatientMonitor
from sb3_ext.envs.vec.infos import LAST_OBSERVATION_KEY, TIMEOUT_KEY, Info

Buffers = Mapping[Any, np.ndarray]
"""A batch for each key of a Dict or a Tuple observation, or one under ``None``."""

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})
_BLIND_TO_ACTIONS = frozenset({Monitor, PatientMonitor, TimeLimit, OrderEnforcing, PassiveEnvChecker})


class Steps(NamedTuple):
    """The results of one step of several envs, without the observations."""

    rewards: list[float]
    dones: list[bool]
    infos: list[Info]
    reset_infos: list[Info]
    """One for each env that is done."""


def step_envs(envs: Sequence[gym.Env], actions: Any, observations: Buffers, has_plain_actions: bool) -> Steps:
    """Step each env, reset those that are done, and write their newest observations into ``observations``.

    :param has_plain_actions: Whether every env ``takes_plain_integers``.
    """
    if type(actions) is np.ndarray:
        # An env may edit its action, which SB3's own classes go on to store.
        actions = actions.tolist() if has_plain_actions and actions.ndim == 1 else actions.copy()
    rewards = []
    dones = []
    infos = []
    reset_infos = []
    flat_observations = observations.get(None)
    for index, env in enumerate(envs):
        obs, reward, terminated, truncated, own_info = env.step(actions[index])
        try:
            info = _snapshot(own_info)
        except TypeError as error:
            raise unsendable_info_error([own_info], deepcopy) or error from None
        info[TIMEOUT_KEY] = truncated and not terminated
        done = bool(terminated or truncated)
        if done:
            info[LAST_OBSERVATION_KEY] = deepcopy(obs)
            obs, reset_info = env.reset()
            reset_infos.append(reset_info)
        if flat_observations is None:
            write_observation(observations, index, obs)
        else:
            flat_observations[index] = obs
        rewards.append(float(reward))
        dones.append(done)
        infos.append(info)
    return Steps(rewards, dones, infos, reset_infos)


def note_resets(steps: Steps, reset_infos: list[Info]) -> None:
    """Copy the reset infos of ``steps`` into a VecEnv's ``reset_infos``, at the envs that are done."""
    ended = [index for index, done in enumerate(steps.dones) if done]
    for index, info in zip(ended, steps.reset_infos, strict=True):
        reset_infos[index] = info


def write_observation(observations: Buffers, index: int, obs: Any) -> None:
    """Write ``obs`` into the row ``index`` of the buffers."""
    for key, batch in observations.items():
        batch[index] = obs if key is None else obs[key]


def _snapshot(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy, without ``deepcopy``'s bookkeeping for the dicts of numbers that most infos are.

    :param copies: The copies so far by their originals' ids, like ``deepcopy``'s memo, since an info may refer to itself.
    """
    kind = type(value)
    if kind is not dict:
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy("K")
        return value if kind in _IMMUTABLE else deepcopy(value, copies)
    if _IMMUTABLE.issuperset(map(type, value.values())):
        return value.copy()
    copies = {} if copies is None else copies
    if id(value) not in copies:
        copy = copies[id(value)] = {}
        for key, item in value.items():
            copy[key] = item if type(item) in _IMMUTABLE else _snapshot(item, copies)
    return copies[id(value)]


def unsendable_info_error(infos: Sequence[Info], send: Callable[[object], object]) -> InputError | None:
    """An error that names the first entry of ``infos`` on which ``send`` raises, or ``None`` if there is none."""
    for info in infos:
        for key, value in info.items():
            try:
                send(value)
            except Exception as error:  # An object's own __reduce__ may raise anything.
                return InputError(
                    f"The env's info[{key!r}] cannot be copied or sent between processes ({error}). "
                    "Remove it in a wrapper, or make it plain data."
                )
    return None


def stop_mujoco_profiler() -> None:
    """Turn off MuJoCo's timing of each stage of a step, which is on by default and takes a tenth of a small model's step."""
    mujoco = sys.modules.get("mujoco")
    # The built-in clock reads as None. A clock that the user installed is left running.
    if mujoco is not None and mujoco.get_mjcb_time() is None:
        mujoco.set_mjcb_time(None)


def takes_plain_integers(env: gym.Env) -> bool:
    """Whether ``env`` can be given Python ints, because only Gymnasium's own code sees its discrete actions.

    Gymnasium's check of a NumPy integer takes a third of CartPole's step.
    """
    *wrappers, base = layers_of(env)
    is_stock = type(base).__module__.startswith("gymnasium.envs.") and _BLIND_TO_ACTIONS.issuperset(map(type, wrappers))
    return is_stock and type(env.action_space) is gym.spaces.Discrete
