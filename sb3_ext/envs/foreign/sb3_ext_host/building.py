"""Importing and building a simulator, with error messages that say how to fix a failure."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from .bullet import BulletTask
from .simulators import GymnasiumSimulator, OldGymSimulator, ProcgenSimulator, Simulator


class UsersError(Exception):
    """A mistake in the user's setup or arguments. The message says how to fix it."""


def _import(name: str) -> ModuleType:
    try:
        return import_module(name)
    except Exception as error:  # A package with mismatched dependencies may raise anything.
        raise UsersError(f"it cannot import {name} ({type(error).__name__}: {error}). Install or repair it there.") from None


def _nearest_hint(name: str, names: list[str]) -> str:
    return "".join(f" Did you mean {nearest!r}?" for nearest in difflib.get_close_matches(name, names, n=1))


def _library_with(env_id: str) -> ModuleType:
    """The library that has ``env_id``: ``gymnasium`` or ``gym``. One that the env's package has imported is tried first."""
    known: list[str] = []
    failures = []
    for name in sorted(("gymnasium", "gym"), key=lambda name: name not in sys.modules):
        try:
            registry = import_module(f"{name}.envs.registration").registry
        except ImportError as error:
            failures.append(f"{name} ({error})")
            continue
        ids = list(registry if isinstance(registry, dict) else registry.env_specs)
        if any(env_id in (each, each.rpartition("-v")[0]) for each in ids):
            return sys.modules[name]
        known += ids
    if not known:
        raise UsersError(f"it can import neither {' nor '.join(failures)}. Install the one that the env needs there.")
    raise UsersError(
        f"no env is registered as {env_id!r} there.{_nearest_hint(env_id, known)} Name the module that registers it, "
        "as module:id or with --gym-packages."
    )


def _make_registered(
    env_id: str, kwargs: dict[str, Any], modules: list[str], optional_modules: list[str], registration: dict[str, Any] | None
) -> Simulator:
    failures = []
    for module in optional_modules:
        try:
            _import(module)
        except UsersError as error:
            failures.append(error)
    for module in modules:
        _import(module)
    if registration is not None and env_id not in _import("gymnasium").registry:
        _import("gymnasium").register(env_id, **registration)
    try:
        library = _library_with(env_id)
    except UsersError as error:
        raise (failures[0] if failures else error) from None
    if library.__name__ == "gymnasium" or tuple(map(int, library.__version__.split(".")[:2])) >= (0, 26):
        return GymnasiumSimulator(library, env_id, kwargs)
    is_procgen = str(library.spec(env_id).entry_point).startswith("procgen.")
    return (ProcgenSimulator if is_procgen else OldGymSimulator)(library, env_id, kwargs)


def _member_of(module: str, name: str) -> Any:
    members = _import(module)
    if not hasattr(members, name):
        raise UsersError(f"{module} has no {name!r} there.{_nearest_hint(name, dir(members))} Check the id.")
    return getattr(members, name)


def _construct(module: str, name: str, args: list[Any], kwargs: dict[str, Any], info_keys: list[str] | None) -> Simulator:
    return Simulator(_member_of(module, name)(*args, **kwargs), info_keys)


def _make_assistive_gym(env_id: str, kwargs: dict[str, Any]) -> Simulator:
    """Build a task from its class, since Assistive Gym 1.0 registers its co-op ids only with Ray."""
    task, _, asked = env_id.partition("-v")
    env_class = _member_of("assistive_gym.envs", f"{task}Env")
    registry = _import("gym.envs.registration").registry
    specs = (registry if isinstance(registry, dict) else registry.env_specs).values()
    versions = {spec.id.rpartition("-v")[2] for spec in specs if str(spec.entry_point).startswith("assistive_gym")}
    if asked and versions and asked not in versions:
        raise UsersError(f"its Assistive Gym has {task}-v{min(versions)}. Use that id, or a Python with the other version.")
    return Simulator(BulletTask(env_class(**kwargs)))


BUILDERS: dict[str, Callable[..., Simulator]] = {
    "make": _make_registered,
    "construct": _construct,
    "assistive_gym": _make_assistive_gym,
}


def build(how: str, args: list[Any]) -> Simulator:
    try:
        return BUILDERS[how](*args)
    except Exception as error:
        if isinstance(error, ImportError) or type(error).__name__ == "DependencyNotInstalled":
            raise UsersError(f"it cannot import all that the env needs ({error}). Install that there.") from None
        if isinstance(error, TypeError) and "argument" in str(error):
            raise UsersError(f"{error}. Check the env's arguments (--env-kwargs).") from None
        raise
