"""``make_vec_env``."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common import env_util
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.lean_vec_env import LeanDummyVecEnv
from sb3_ext.envs.normalization import LeanVecNormalize
from sb3_ext.envs.pettingzoo_env import PettingZooEnv


def make_vec_env(
    env_id: str | Callable[..., Any],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: type[DummyVecEnv] | type[SubprocVecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    *,
    normalize: bool | Mapping[str, Any] = False,
) -> VecEnv:
    """SB3's ``make_vec_env``, with more ids, PettingZoo envs, and less overhead per step.

    :param env_id: A Gymnasium id, ``mpe2/<module>``, ``mamujoco/<Scenario>-<split>``, or a function that returns
        a Gymnasium env or a PettingZoo parallel env.
    :param normalize: Whether to add a ``VecNormalize``, or its arguments. In a Dict observation it takes the Box
        entries that are not images, unless ``norm_obs_keys`` says otherwise.
    """
    if n_envs < 1:
        raise ValueError(f"n_envs must be at least 1, not {n_envs}.")
    if not isinstance(env_id, str) and not callable(env_id):
        raise TypeError(f"env_id must be an id or a function that returns a new env, not {env_id!r}. Try `lambda: MyEnv()`.")
    env = env_util.make_vec_env(
        partial(_build, env_constructor(env_id) if isinstance(env_id, str) else env_id),
        n_envs=n_envs,
        seed=seed,
        start_index=start_index,
        monitor_dir=monitor_dir,
        wrapper_class=wrapper_class,
        env_kwargs=env_kwargs,
        vec_env_cls=vec_env_cls or LeanDummyVecEnv,
        vec_env_kwargs=vec_env_kwargs,
        monitor_kwargs=monitor_kwargs,
        wrapper_kwargs=wrapper_kwargs,
    )
    if isinstance(normalize, Mapping):
        return normalized(env, **normalize)
    return normalized(env) if normalize else env


def normalized(env: VecEnv, **kwargs: Any) -> VecEnv:
    """Add a ``VecNormalize`` that leaves alone the entries of a Dict observation that are discrete or images."""
    if isinstance(env.observation_space, spaces.Dict):
        entries = env.observation_space.items()
        kwargs.setdefault("norm_obs_keys", [k for k, s in entries if isinstance(s, spaces.Box) and not is_image_space(s)])
    return LeanVecNormalize(env, **kwargs)


def as_vec_env(env: Any, n_envs: int = 1) -> VecEnv:
    """A VecEnv from whatever a user may call an env. Only an id or a function gives ``n_envs`` copies."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, str) or callable(env):
        return make_vec_env(env, n_envs)
    if isinstance(env, gym.Env) and env_util.is_wrapped(env, env_util.Monitor):
        return LeanDummyVecEnv([lambda: env])
    return make_vec_env(lambda: env)


def _build(constructor: Callable[..., Any], /, **kwargs: Any) -> Any:
    env = constructor(**kwargs)
    return PettingZooEnv(env) if not isinstance(env, gym.Env) and hasattr(env, "possible_agents") else env
