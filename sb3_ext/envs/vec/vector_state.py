"""Saving a Gymnasium vector env in mid-episode.

Its envs never all begin an episode together, so it cannot be replayed as a whole. Its attributes are saved instead, provided
that they hold its whole state: plain data, random generators, and objects with a ``state_dict``. The single envs of a
``SyncVectorEnv`` are replayed one by one.
"""

from collections.abc import Hashable, Iterator
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from sb3_ext.core.objects import Kind, describe, generator_state, kind_of, members_of, set_generator_state
from sb3_ext.core.plain_data import is_plain
from sb3_ext.envs.recorder import RECORDER, Replay, add_recorders, comparable
from sb3_ext.envs.vec.autoreset import vector_layers
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv
from sb3_ext.envs.vec.vector_arrays import is_tensor

Path = tuple[Hashable, ...]

# The attributes that Gymnasium uses to rebuild or render an env.
_NOT_STATE = frozenset(
    {"metadata", "_metadata", "render_mode", "env_fns", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"screen", "screens", "surf", "window", "clock"}
)
_STATELESS_PACKAGES = ("gymnasium", "pygame", "logging")
_STATELESS_CLASSES = ("device", "dtype")
_IMMUTABLE_TYPE = 1 << 8  # The flag of classes that are written in C.
_MACHINE_ARGUMENTS = ("render_mode", "num_envs", "num_threads", "thread_affinity_offset")


class _OpaqueError(Exception):
    """Raised for an attribute whose state cannot be read. The message is its path and its class."""


def describe_vector_env(env: VectorEnv) -> dict[str, Any]:
    """``describe_layers`` for a vector env."""
    *wrappers, base = vector_layers(env)
    arguments = {} if base.spec is None else {k: v for k, v in base.spec.kwargs.items() if k not in _MACHINE_ARGUMENTS}
    arguments.pop("vectorization_mode", None)
    time_limit = arguments.pop("max_episode_steps", None if base.spec is None else base.spec.max_episode_steps)
    return {
        "id": type(base).__name__ if base.spec is None else base.spec.id,
        "package": type(base).__module__.partition(".")[0],
        "arguments": comparable(arguments),
        "time limit": comparable(time_limit),
        "wrappers": [type(wrapper).__name__ for wrapper in wrappers],
    }


def _is_torch_generator(value: object) -> bool:
    return type(value).__name__ == "Generator" and type(value).__module__.startswith("torch")


def _declares_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _members(value: object) -> dict[Hashable, Any]:
    if isinstance(value, gym.Space):  # An env may draw from it.
        return {"_np_random": value.np_random, "spaces": getattr(value, "spaces", None)}
    return {key: member for key, member in members_of(value).items() if isinstance(value, dict) or key not in _NOT_STATE}


def _states(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """The plain data below ``value``, each piece with the attributes and keys that lead to it."""
    kind = kind_of(value)
    if is_plain(value):
        yield path, value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if kind is Kind.GENERATOR:
        yield path, generator_state(value)
    elif _is_torch_generator(value):
        yield path, value.get_state()
    elif _declares_state(value) and is_plain(value.state_dict()):
        yield path, value.state_dict()
        if isinstance(value, (gym.Wrapper, gym.vector.VectorWrapper)):
            yield from _states(value.env, (*path, "env"), seen)
    elif _is_transparent(value, kind):
        for key, member in _members(value).items():
            yield from _states(member, (*path, key), seen)
    elif not _is_stateless(value, kind):
        raise _OpaqueError(f"{'.'.join(map(str, path)) or 'it'}, a {type(value).__name__}")


def _is_transparent(value: object, kind: Kind) -> bool:
    """Whether the members of ``value`` hold its whole state, which is not so for a class with native memory."""
    cls = type(value)
    is_pure_python = kind is Kind.OBJECT and cls.__new__ is object.__new__ and not cls.__flags__ & _IMMUTABLE_TYPE
    return is_pure_python or kind is Kind.CONTAINER or isinstance(value, gym.Space)


def _is_stateless(value: object, kind: Kind) -> bool:
    is_harmless = kind is Kind.IGNORED and type(value).__module__.partition(".")[0] in _STATELESS_PACKAGES
    return (
        is_harmless
        or kind in (Kind.SEALED, Kind.SCALAR)
        or isinstance(value, np.dtype)
        or (type(value).__name__ in _STATELESS_CLASSES)
    )


def _put(holder: Any, key: Hashable, saved: Any) -> None:
    """Restore the member ``key`` of ``holder``, in place where possible, since the env may hold views of it."""
    present: Any = _members(holder).get(key)
    is_alike = type(present) is type(saved) and getattr(present, "dtype", None) == getattr(saved, "dtype", None)
    if is_alike and describe(present, {}) == describe(saved, {}):
        return
    if kind_of(present) is Kind.GENERATOR and saved is not None:
        set_generator_state(present, saved)
    elif _is_torch_generator(present):
        present.set_state(saved)
    elif _declares_state(present):
        present.load_state_dict(saved)
    elif is_alike and is_tensor(saved) and present.shape == saved.shape:
        present.detach().copy_(saved)
    elif is_alike and type(saved) is np.ndarray and present.shape == saved.shape and present.flags.writeable:
        present[...] = saved
    elif is_alike and type(saved) is dict and list(present) == list(saved):
        for own_key, member in saved.items():
            _put(present, own_key, member)
    else:
        value = saved.to(present.device, copy=True) if is_tensor(saved) and is_tensor(present) else deepcopy(saved)
        entries: Any = holder if isinstance(holder, (dict, list)) else vars(holder)
        entries[key] = value


def _checksum(states: list[tuple[Path, Any]]) -> int:
    """A checksum that ignores order, since attributes may have been added in another order."""
    return sum(describe(each, {}) for each in states)


def _replayed_envs(env: GymnasiumVecEnv) -> list[gym.Env]:
    """The single envs that are restored by replay: those of a ``SyncVectorEnv`` without reset steps.

    With reset steps, an env may be waiting at the end of its episode, and a recorder can replay only a running one.
    """
    base = env.vector_env.unwrapped
    return base.envs if isinstance(base, SyncVectorEnv) and not env.has_reset_steps else []


def _own_states(env: GymnasiumVecEnv) -> list[tuple[Path, Any]]:
    return list(_states(env.vector_env, (), set(map(id, _replayed_envs(env)))))


def record_single_envs(env: GymnasiumVecEnv, is_reset: bool) -> None:
    """Give a recorder to each single env that can be replayed."""
    singles = _replayed_envs(env)
    add_recorders(singles, [None] * len(singles), is_reset)


def vector_env_state(env: GymnasiumVecEnv, has_crashed: bool) -> dict[str, Any]:
    """The state of the adapter and its vector env, as plain data. If the latter cannot be saved, a string says why."""
    simulator: str | list[tuple[Path, Any]]
    try:
        simulator = "a simulator had crashed" if has_crashed else deepcopy(_own_states(env))
    except _OpaqueError as error:
        simulator = (
            f"the state of {env.vector_env} is not plain data: see {error} (give the env state_dict() and "
            "load_state_dict(), or use single envs)"
        )
    if not is_plain(simulator):
        simulator = f"{env.vector_env} has a dict whose keys are not plain data"
    if not isinstance(simulator, str) and not all(RECORDER in vars(each) for each in _replayed_envs(env)):
        simulator = "its episodes were not recorded"
    episodes = [] if isinstance(simulator, str) else [vars(each)[RECORDER]("recording") for each in _replayed_envs(env)]
    return {"adapter": env.state_dict(), "simulator": simulator, "episodes": episodes}


def set_vector_env_state(env: GymnasiumVecEnv, state: dict[str, Any]) -> Replay:
    """Restore a ``vector_env_state``, as far as that is possible."""
    env.load_state_dict(state["adapter"])  # Before any reset, which would empty the Monitor file.
    if isinstance(state["simulator"], str):
        return Replay(state["simulator"], [])
    singles = _replayed_envs(env)
    if len(singles) != len(state["episodes"]):
        return Replay(f"{env.vector_env} is not built as the run's env was", [])
    if not singles:
        env.seed(0)
        env.reset()  # Creates the generators whose state is restored below.
        env.load_state_dict(state["adapter"])
    env._reset_seeds()  # Loading a model queues its seed for the next reset.
    record_single_envs(env, is_reset=False)
    replays = [vars(each)[RECORDER]("replay", episode) for each, episode in zip(singles, state["episodes"], strict=True)]
    failures = [f"env {index} cannot be restored: {each.failure}" for index, each in enumerate(replays) if each.failure]
    if not _restore_attributes(env, state["simulator"]):
        failures.append(f"the attributes of {env.vector_env} did not all come back")
    return Replay(next(iter(failures), None), list(dict.fromkeys(name for each in replays for name in each.lost)))


def _restore_attributes(env: GymnasiumVecEnv, saved: list[tuple[Path, Any]]) -> bool:
    try:
        for path, value in saved:
            holder: object = [env.vector_env]
            keys: Path = (0, *path)
            for parent in keys[:-1]:
                holder = _members(holder)[parent]
            _put(holder, keys[-1], value)
        return _checksum(_own_states(env)) == _checksum(saved)
    except (KeyError, TypeError, _OpaqueError):
        return False
