"""``make_vec_env``."""

import os
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_ext.core.plain_data import is_plain
from sb3_ext.envs.adapters.pettingzoo_env import PettingZooEnv
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.monitor import PatientMonitor
from sb3_ext.envs.recorder import EpisodeRecorder
from sb3_ext.envs.vec.lean_vec_env import LeanDummyVecEnv
from sb3_ext.envs.vec.normalization import LeanVecNormalize
from sb3_ext.envs.vec.remote import RemoteVecEnv
from sb3_ext.envs.vec.watched_vec_env import WatchedSubprocVecEnv

# Beside the VecEnvs and not in them, where a closure would keep them from being pickled.
_COPY_BUILDERS: WeakKeyDictionary[VecEnv, Callable[[], gym.Env]] = WeakKeyDictionary()
_RECIPES: WeakKeyDictionary[VecEnv, dict[str, Any]] = WeakKeyDictionary()


def make_vec_env(
    env_id: str | Callable[..., Any],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: type[DummyVecEnv] | type[SubprocVecEnv] | type[RemoteVecEnv] | None = None,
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
    constructor = partial(env_constructor(env_id) if isinstance(env_id, str) else env_id, **(env_kwargs or {}))
    vec_env_class = WatchedSubprocVecEnv if vec_env_cls is SubprocVecEnv else vec_env_cls or LeanDummyVecEnv
    # Envs in other processes cannot be given a recorder later, and there its cost does not show.
    is_remote = isinstance(vec_env_class, type) and issubclass(vec_env_class, (SubprocVecEnv, RemoteVecEnv))
    if is_remote and issubclass(vec_env_class, RemoteVecEnv):  # Other machines may not have the folder.
        vec_env_kwargs = {"monitor_dir": monitor_dir, "monitor_kwargs": monitor_kwargs, **(vec_env_kwargs or {})}
        monitor_dir = None

    def build(rank: int, monitor_dir: str | None = monitor_dir) -> gym.Env:
        env = as_gymnasium(constructor())
        if seed is not None:
            env.action_space.seed(seed + rank)
        file = None if monitor_dir is None else os.path.join(monitor_dir, f"{rank}.{Monitor.EXT}")
        env = PatientMonitor(env, file, **(monitor_kwargs or {}))
        if wrapper_class is not None:
            env = wrapper_class(env, **(wrapper_kwargs or {}))
        check_no_text(env.observation_space)
        if is_remote:
            EpisodeRecorder(env)
        return env

    env = vec_env_class([partial(build, start_index + index) for index in range(n_envs)], **(vec_env_kwargs or {}))
    env.seed(seed)
    _COPY_BUILDERS[env] = partial(build, start_index, monitor_dir=None)
    if isinstance(env_id, str) and is_plain(dict(env_kwargs or {})):
        _RECIPES[env] = {"id": env_id, "kwargs": dict(env_kwargs or {})}
    if isinstance(normalize, Mapping):
        return normalized(env, **normalize)
    return normalized(env) if normalize else env


def copy_builder(env: VecEnv) -> Callable[[], gym.Env]:
    """A function that builds one more of the envs inside ``env``, without a Monitor file."""
    if env.unwrapped not in _COPY_BUILDERS:
        raise ValueError("Workers cannot copy a live env. Pass an id, a function, or a result of sb3_ext.make_vec_env.")
    return _COPY_BUILDERS[env.unwrapped]


def recipe_of(env: VecEnv) -> dict[str, Any]:
    """The ``id`` and the ``kwargs`` from which ``make_vec_env`` built ``env``, or nothing if they are not plain data."""
    return _RECIPES.get(env.unwrapped, {})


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
        return make_vec_env(
            env, n_envs, seed=secrets.randbits(31)
        )  # Without a seed, SB3 would draw from the global generator.
    single = as_gymnasium(env)
    check_no_text(single.observation_space)
    return LeanDummyVecEnv([lambda: single if is_wrapped(single, Monitor) else Monitor(single)])


def check_no_text(space: Any, where: str = "The observation") -> None:
    """Refuse text, which no VecEnv can hold and no policy read."""
    members = space.spaces if isinstance(space, (spaces.Dict, spaces.Tuple)) else {}
    for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
        check_no_text(member, f"The observation's {key!r}")
    if isinstance(space, spaces.Text) or getattr(getattr(space, "dtype", None), "kind", "") in ("U", "S"):
        raise ValueError(
            f"{where} is text ({type(space).__name__}), which no policy can read. Remove it with Gymnasium's "
            "FilterObservation, or for MiniGrid with the wrapper sb3_ext.envs.MiniGridView."
        )


def as_gymnasium(env: Any) -> gym.Env:
    """A Gymnasium env from a PettingZoo parallel env, an env of the old ``gym``, or one that already is."""
    return PettingZooEnv(env) if not isinstance(env, gym.Env) and hasattr(env, "possible_agents") else _patch_env(env)
