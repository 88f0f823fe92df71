"""The state of a run's callbacks, as plain data."""

import inspect
import warnings
from collections import Counter
from copy import deepcopy
from functools import cache
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from sb3_ext.base.plain_data import is_plain, plain_state_of
from sb3_ext.common.callback_tree import walk

_NEVER_STATE = ("locals", "globals", "parent", "_before_rollouts")


def _by_name(root: BaseCallback) -> dict[str, Any]:
    """Each callback that may have state, under its class's name and its place among those of that class."""
    counts, named = Counter[str](), {}
    for callback in walk(root):
        if type(callback) not in (CallbackList, ConvertCallback, ProgressBarCallback) and not hasattr(
            callback, "_is_stateless"
        ):
            name = type(callback).__name__
            counts[name] += 1
            named[f"{name} {counts[name]}"] = callback
    return named


@cache
def _arguments(cls: type) -> frozenset[str]:
    constructors = (vars(parent)["__init__"] for parent in cls.__mro__ if "__init__" in vars(parent))
    return frozenset(name for constructor in constructors for name in inspect.signature(constructor).parameters)


def initial_attributes(root: BaseCallback) -> dict[str, dict[str, Any]]:
    """The callbacks' attributes as training starts, by which ``callback_states`` tells settings from state."""
    return {name: vars(callback).copy() for name, callback in _by_name(root).items()}


def _plain_attributes(callback: Any, initial: dict[str, Any]) -> dict[str, Any]:
    def is_state(name: str, value: Any) -> bool:
        is_setting = name in _arguments(callback.__class__) or value is None or isinstance(value, str)
        is_left_out = name in _NEVER_STATE or name in getattr(callback, "_not_state", ())
        return not is_left_out and (not is_setting or value is not initial.get(name)) and is_plain(value)

    return {name: value for name, value in vars(callback).items() if is_state(name, value)}


def _state_of(callback: Any, initial: dict[str, Any]) -> dict[str, Any]:
    # A state_dict() that is only inherited knows nothing of the subclass's own attributes.
    counters = {"n_calls": callback.n_calls, "num_timesteps": callback.num_timesteps}
    attributes = counters if "state_dict" in vars(type(callback)) else _plain_attributes(callback, initial)
    return {"attributes": attributes, "own": plain_state_of(callback) if hasattr(callback, "state_dict") else None}


def callback_states(root: BaseCallback, initial: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each callback's ``state_dict()``, or else its attributes that are plain data, less the settings that never changed."""
    return {name: _state_of(callback, initial.get(name, {})) for name, callback in _by_name(root).items()}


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
        if state["own"] is not None:
            callbacks[name].load_state_dict(state["own"])
