"""The state of a run's callbacks, as plain data."""

import inspect
import warnings
from collections import Counter
from copy import deepcopy
from functools import cache
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from sb3_ext.common.callback_tree import walk
from sb3_ext.common.plain_data import is_plain


def _by_name(root: BaseCallback) -> dict[str, Any]:
    """Each callback that may have state, under its class's name and its place among those of that class."""
    counts, named = Counter[str](), {}
    for callback in walk(root):
        if type(callback) not in (CallbackList, ConvertCallback, ProgressBarCallback):
            name = type(callback).__name__
            counts[name] += 1
            named[f"{name} {counts[name]}"] = callback
    return named


@cache
def _arguments(cls: type) -> frozenset[str]:
    constructors = (vars(parent)["__init__"] for parent in cls.__mro__ if "__init__" in vars(parent))
    return frozenset(name for constructor in constructors for name in inspect.signature(constructor).parameters)


def _plain_attributes(callback: Any) -> dict[str, Any]:
    settings = _arguments(callback.__class__) | {"locals", "globals", "parent"}
    return {
        name: value
        for name, value in vars(callback).items()
        if name not in settings and value is not None and not isinstance(value, str) and is_plain(value)
    }


def callback_states(root: BaseCallback) -> dict[str, Any]:
    """Each callback's ``state_dict()``, or else those of its attributes that are plain data and are not its settings."""
    return {
        name: {"attributes": {"n_calls": each.n_calls, "num_timesteps": each.num_timesteps}, "own": each.state_dict()}
        if hasattr(each, "state_dict")
        else {"attributes": _plain_attributes(each)}
        for name, each in _by_name(root).items()
    }


def set_callback_states(root: BaseCallback, states: dict[str, Any]) -> None:
    """Return to ``callback_states``. A callback that is new starts afresh."""
    callbacks = _by_name(root)
    if missing := [name.split()[0] for name in states if name not in callbacks]:
        warnings.warn(
            f"The run had {', '.join(missing)}, and goes on without. Pass resume() the same callbacks.", stacklevel=1
        )
    for name in states.keys() & callbacks.keys():
        state = deepcopy(states[name])
        vars(callbacks[name]).update(state["attributes"])
        if "own" in state:
            callbacks[name].load_state_dict(state["own"])
