"""Checking the results of an unknown kind of VecEnv. NumPy would broadcast a wrong shape, and kernels would read past it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv
from sb3_ext.envs.vec.infos import VectorInfos
from sb3_ext.envs.vec.lean_vec_env import LeanDummyVecEnv
from sb3_ext.envs.vec.normalization import LeanVecNormalize
from sb3_ext.envs.vec.vector_arrays import fits_shape
from sb3_ext.envs.workers.pool import WorkerPoolVecEnv
from sb3_ext.spaces.batches import entries_of

Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]

# These write into arrays of the right shapes, and return new ones.
_TRUSTED = frozenset(
    {
        DummyVecEnv,
        LeanDummyVecEnv,
        WorkerPoolVecEnv,
        GymnasiumVecEnv,
        VecNormalize,
        LeanVecNormalize,
        VecFrameStack,
        VecTransposeImage,
        VecMonitor,
    }
)


def checked_step(env: VecEnv) -> Callable[[np.ndarray], Step]:
    """``env.step``, with results that are sure to have the right shapes and not to be overwritten by a later step."""
    return env.step if is_trusted(env) else partial(_step, env)


def is_trusted(env: VecEnv) -> bool:
    """Whether the results of ``env`` need no check."""
    while type(env) in _TRUSTED:
        if not isinstance(env, VecEnvWrapper):
            return True
        env = env.venv
    return False


def _step(env: VecEnv, actions: np.ndarray) -> Step:
    return checked_results(env, *env.step(actions))


def checked_results(env: VecEnv, obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> Step:
    """Copies of what ``env.step`` returned, in the shapes and types of SB3's own VecEnvs."""
    if len(infos) != env.num_envs:
        raise _shape_error(env, "infos", (len(infos),), (env.num_envs,))
    if not isinstance(infos, VectorInfos) and _has_reset_steps(env):
        raise InputError(
            f"{type(env).__name__}, or a wrapper inside it, returned a new list of infos, which hides the env's reset steps. "
            "Return the infos that it was given. It may write into infos[i], or replace it."
        )
    rewards = _checked(env, "rewards", rewards, ())
    dones = _checked(env, "dones", dones, ()).astype(bool)
    return checked_observations(env, obs), rewards, dones, infos


def _has_reset_steps(env: VecEnv) -> bool:
    base = env.unwrapped
    return isinstance(base, GymnasiumVecEnv) and base.has_reset_steps


def checked_observations(env: VecEnv, obs: Any) -> Any:
    """A checked copy of the observations of ``env``, which may write its next ones into the same array."""
    spaces = entries_of(env.observation_space)
    batches = entries_of(obs)
    if not spaces.keys() <= batches.keys():
        raise InputError(
            f"{type(env).__name__} returned observations that do not have the entries of {env.observation_space}. "
            "Correct its observation_space, or what it returns."
        )
    copies = {
        key: _checked(env, "observations" if key is None else f"observations under {key!r}", batches[key], space.shape)
        for key, space in spaces.items()
    }
    return {**obs, **copies} if isinstance(obs, dict) else copies[None]


def _checked(env: VecEnv, what: str, batch: Any, row_shape: tuple[int, ...] | None) -> Any:
    if row_shape is None:
        return batch
    array = np.array(batch, order="K")
    expected = (env.num_envs, *row_shape)
    if array.shape == expected:
        return array
    if not fits_shape(array, expected):
        raise _shape_error(env, what, array.shape, expected)
    return array.reshape(expected)


def _shape_error(env: VecEnv, what: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> InputError:
    return InputError(
        f"{type(env).__name__} returned {what} of shape {shape}, but its {env.num_envs} env(s) need {expected}. "
        "Correct what it, or a VecEnv inside it, returns."
    )
