"""``make_vec_env``, and what can later be asked about the VecEnvs that it built."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

from sb3_ext.core.checks import is_count
from sb3_ext.core.plain_data import is_plain
from sb3_ext.envs.adapters.tuple_agents import TupleAgents, has_tuple_agents
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.env_index import building_env
from sb3_ext.envs.foreign.constructor import ForeignConstructor, Python
from sb3_ext.envs.single_env import VECTOR_RUNS_ALONE, EnvBuilder, as_gymnasium, check_no_text
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv
from sb3_ext.envs.vec.lean_vec_env import LeanDummyVecEnv
from sb3_ext.envs.vec.normalization import LeanVecNormalize
from sb3_ext.envs.vec.preprocessing import preprocessors_of, wrappers_of
from sb3_ext.envs.vec.remote import RemoteVecEnv
from sb3_ext.envs.vec.watched_vec_env import WatchedSubprocVecEnv
from sb3_ext.envs.vector_factory import adapted, is_only_vectorized, vector_env_of
from sb3_ext.envs.workers.pool import WorkerPoolVecEnv

# Not attributes of the VecEnvs, since a closure there would keep them from being pickled.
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
    vec_env_cls: type[DummyVecEnv] | type[SubprocVecEnv] | type[RemoteVecEnv] | type[GymnasiumVecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    *,
    normalize: bool | Mapping[str, Any] = False,
    n_workers: int = 1,
    python: Python | None = None,
) -> VecEnv:
    """Build a monitored VecEnv. This is SB3's ``make_vec_env``, with more ids, multi-agent envs and less overhead per step.

    Arguments that are not listed here are as in SB3.

    :param env_id: A Gymnasium id, ``pettingzoo/<module>``, ``mpe2/<module>``, ``open_spiel/<game>``,
        ``mamujoco/<Scenario>-<split>``, ``assistive_gym/<Task>``, or a function that returns a Gymnasium env, a Gymnasium
        vector env or a PettingZoo env.
    :param vec_env_cls: The class of the VecEnv. With ``GymnasiumVecEnv``, the id's vector entry point builds all the envs.
        With ``RemoteVecEnv``, the envs run on the other ranks of a ``torchrun`` job.
    :param normalize: ``True`` to add a ``VecNormalize``, or a dict of its arguments. In a Dict observation it normalises the
        Box entries that are not images, unless ``norm_obs_keys`` says otherwise.
    :param n_workers: How many processes step the envs, this one included. At most ``n_envs`` are used. More than one cannot be
        combined with ``vec_env_cls``.
    :param python: The path of another Python interpreter, which then runs the simulators. ``env_id`` must be an id. Wrappers
        still run under this interpreter.
    """
    if n_envs < 1:
        raise ValueError(f"n_envs must be at least 1, not {n_envs}.")
    if not isinstance(env_id, str) and not callable(env_id):
        raise TypeError(f"env_id must be an id or a function that returns a new env, not {env_id!r}. Try `lambda: MyEnv()`.")
    if python is not None:
        env_function: Callable[..., Any] = ForeignConstructor(env_id, python)
    else:
        env_function = env_constructor(env_id) if isinstance(env_id, str) else env_id
    constructor = partial(env_function, **(env_kwargs or {}))
    vec_env_class = _vec_env_class(vec_env_cls, n_envs, n_workers)
    if python is not None and _derives_from(vec_env_class, SubprocVecEnv):
        constructor().close()  # Fail here rather than in a subprocess, which would hide the error.
    # Envs in other processes cannot be given a recorder later. Its cost is small beside their communication.
    is_remote = _derives_from(vec_env_class, SubprocVecEnv) or _derives_from(vec_env_class, RemoteVecEnv)
    if _derives_from(vec_env_class, RemoteVecEnv):  # Other machines may not have the folder.
        vec_env_kwargs = {"monitor_dir": monitor_dir, "monitor_kwargs": monitor_kwargs, **(vec_env_kwargs or {})}
        monitor_dir = None

    build = EnvBuilder(constructor, seed, monitor_dir, monitor_kwargs or {}, wrapper_class, wrapper_kwargs or {}, is_remote)
    env: VecEnv
    if vec_env_cls is GymnasiumVecEnv or (python is None and is_only_vectorized(env_id)):
        if n_workers > 1 or python is not None or vec_env_cls not in (None, GymnasiumVecEnv):
            raise ValueError(VECTOR_RUNS_ALONE)
        env = vector_env_of(env_id, env_kwargs or {}, n_envs, build, start_index, vec_env_kwargs or {})
    elif callable(env_id) and vec_env_class is LeanDummyVecEnv:
        env = _from_function(build, n_envs, n_workers, start_index, vec_env_kwargs or {})
    else:
        env = vec_env_class([partial(build, start_index + index) for index in range(n_envs)], **(vec_env_kwargs or {}))
    env.seed(seed)
    _COPY_BUILDERS[env] = partial(replace(build, monitor_dir=None), start_index)
    if isinstance(env_id, str) and is_plain(dict(env_kwargs or {})):
        _RECIPES[env] = {"id": env_id, "kwargs": dict(env_kwargs or {})}
        if isinstance(env, GymnasiumVecEnv):
            _RECIPES[env]["vec_env"] = "vector"
    if isinstance(normalize, Mapping):
        return normalized(env, **normalize)
    return normalized(env) if normalize else env


def _from_function(build: EnvBuilder, n_envs: int, n_workers: int, start_index: int, kwargs: dict[str, Any]) -> VecEnv:
    """Build the VecEnv from a function. Only its first result tells whether it builds a single env or a vector env."""
    with building_env(start_index):
        first = build.constructor()
    if isinstance(first, VectorEnv):
        if n_workers > 1:
            first.close()
            raise ValueError(VECTOR_RUNS_ALONE)
        return adapted(first, n_envs, build, start_index, kwargs)
    builders = [replace(build, constructor=lambda: first), *[build] * (n_envs - 1)]
    return LeanDummyVecEnv([partial(each, index) for index, each in enumerate(builders, start_index)], **kwargs)


def _vec_env_class(chosen: Callable[..., VecEnv] | None, n_envs: int, n_workers: int) -> Callable[..., VecEnv]:
    if not is_count(n_workers):
        raise ValueError(f"n_workers must be a whole number from 1 up, not {n_workers!r}. It counts this process too.")
    if n_workers > 1 and chosen is not None:
        raise ValueError(f"n_workers={n_workers} and vec_env_cls both say where the envs run. Leave out one of them.")
    if min(n_workers, n_envs) > 1:
        return partial(WorkerPoolVecEnv, n_workers=n_workers)
    return WatchedSubprocVecEnv if chosen is SubprocVecEnv else chosen or LeanDummyVecEnv


def _derives_from(constructor: Callable[..., VecEnv], parent: type[VecEnv]) -> bool:
    return isinstance(constructor, type) and issubclass(constructor, parent)


def copy_builder(env: VecEnv) -> Callable[[], gym.Env]:
    """A function that builds one more of the envs inside ``env``, without a Monitor file."""
    if env.unwrapped not in _COPY_BUILDERS:
        raise ValueError("Workers cannot copy a live env. Pass an id, a function, or a result of sb3_ext.make_vec_env.")
    return _COPY_BUILDERS[env.unwrapped]


def spare_env(env: VecEnv) -> VecEnv | None:
    """A new VecEnv with one more of the envs inside ``env``.

    Returns ``None`` unless ``make_vec_env`` built them as single envs, and every VecEnv wrapper is a ``VecMonitor`` or one of
    ``preprocessors_of(env)``.
    """
    has_other_wrappers = any(type(each) is not VecMonitor for each in set(wrappers_of(env)) - set(preprocessors_of(env)))
    if has_other_wrappers or env.unwrapped not in _COPY_BUILDERS or isinstance(env.unwrapped, GymnasiumVecEnv):
        return None
    return LeanDummyVecEnv([copy_builder(env)])


def recipe_of(env: VecEnv) -> dict[str, Any]:
    """The ``id`` and ``kwargs`` from which ``make_vec_env`` built ``env``. Empty if they are unknown or not plain data."""
    return _RECIPES.get(env.unwrapped, {})


def normalized(env: VecEnv, **kwargs: Any) -> VecEnv:
    """Wrap ``env`` in a ``VecNormalize`` that skips the discrete and image entries of a Dict observation."""
    if isinstance(env.observation_space, spaces.Dict):
        entries = env.observation_space.items()
        kwargs.setdefault("norm_obs_keys", [k for k, s in entries if isinstance(s, spaces.Box) and not is_image_space(s)])
    return LeanVecNormalize(env, **kwargs)


def as_vec_env(env: Any, n_envs: int = 1) -> VecEnv:
    """A VecEnv from an id, a function or an env of any supported API. ``n_envs`` applies only to an id or a function."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, VectorEnv):
        return GymnasiumVecEnv(env)
    seed = secrets.randbits(31)  # Without one, SB3 would draw from the global generator.
    if isinstance(env, str) or is_only_vectorized(env):
        return make_vec_env(env, n_envs, seed)
    if callable(env):
        built = [env()]
        n_copies = 1 if isinstance(built[0], VectorEnv) else n_envs
        return make_vec_env(lambda: built.pop() if built else env(), n_copies, seed)
    single = as_gymnasium(TupleAgents(env) if has_tuple_agents(env) else env)
    check_no_text(single.observation_space)
    return LeanDummyVecEnv([lambda: single if is_wrapped(single, Monitor) else Monitor(single)])
