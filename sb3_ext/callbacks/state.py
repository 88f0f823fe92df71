"""The state of a run's callbacks, as plain data."""

import inspect
import warnings
from collections import Counter
from copy import deepcopy
from functools import cache
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from sb3_ext.core.plain_data import is_plain, plain_state_of
from sb3_ext.core.watch import Watch, is_equal
from sb3_ext.training.callback_tree import walk

_STATELESS_CLASSES = (CallbackList, ConvertCallback, ProgressBarCallback)
_NEVER_STATE = ("locals", "globals", "parent", "_before_rollouts")
# Attributes that SB3 sets, and the methods that run_before_rollouts and PhaseTimerCallback replace on an instance.
_UNWATCHED = (*_NEVER_STATE, "model", "on_rollout_start", "_on_step", "_save", "_save_standby")


def _by_name(root: BaseCallback) -> dict[str, Any]:
    """Each callback that may have state, keyed by its class's name and its ordinal in that class, as in ``EvalCallback 1``."""
    counts = Counter[str]()
    named = {}
    for callback in walk(root):
        if type(callback) in _STATELESS_CLASSES or hasattr(callback, "_is_stateless"):
            continue
        name = type(callback).__name__
        counts[name] += 1
        named[f"{name} {counts[name]}"] = callback
    return named


@cache
def _arguments(cls: type) -> frozenset[str]:
    constructors = (vars(parent)["__init__"] for parent in cls.__mro__ if "__init__" in vars(parent))
    return frozenset(name for constructor in constructors for name in inspect.signature(constructor).parameters)


def _declares_state(callback: BaseCallback) -> bool:
    # A state_dict() that is only inherited knows nothing of the subclass's own attributes.
    return "state_dict" in vars(type(callback))


class CallbackStates:
    """The state of each callback of a run: its ``state_dict()``, or else its attributes. Build it as training starts."""

    def __init__(self, root: BaseCallback) -> None:
        self._callbacks = _by_name(root)
        self._initial = {name: vars(callback).copy() for name, callback in self._callbacks.items()}
        undeclared = {name: callback for name, callback in self._callbacks.items() if not _declares_state(callback)}
        self._watches = {
            name: Watch({0: callback}, skipped_names=[(0, key) for key in (*_UNWATCHED, *_not_state(callback))])
            for name, callback in undeclared.items()
        }

    @classmethod
    def of_run(cls, run_locals: dict[str, Any]) -> "CallbackStates":
        """The instance that the callbacks of a run share through their ``locals``, created on first use."""
        if "callback_states" not in run_locals:
            run_locals["callback_states"] = cls(run_locals["callback"])
        return run_locals["callback_states"]

    def are_among(self, states: dict[str, Any]) -> bool:
        """Whether ``states``, a result of ``capture``, has an entry for every one of these callbacks."""
        return self._callbacks.keys() <= states.keys()

    def capture(self) -> dict[str, Any]:
        """Every callback's state as plain data. Unchanged settings are left out, so that a resumed run may use others."""
        return {name: self._state_of(name) for name in self._callbacks}

    def _state_of(self, name: str) -> dict[str, Any]:
        callback = self._callbacks[name]
        own = plain_state_of(callback) if hasattr(callback, "state_dict") else None
        if name not in self._watches:
            return {"attributes": {"n_calls": callback.n_calls, "num_timesteps": callback.num_timesteps}, "own": own}
        changes = self._watches[name].changes(is_thorough=True)
        lost = {change.path[1] for change in changes if change.how == "lost"}
        kept = {change.path[1] for change in changes} - lost
        attributes = {
            key: value for key, value in vars(callback).items() if key not in kept and self._is_state(name, key, value)
        }
        return {"attributes": attributes, "changes": [tuple(change) for change in changes], "own": own}

    def _is_state(self, name: str, key: str, value: object) -> bool:
        callback = self._callbacks[name]
        if key in _NEVER_STATE or key in _not_state(callback):
            return False
        is_setting = key in _arguments(callback.__class__) or value is None or isinstance(value, str)
        return (not is_setting or value is not self._initial[name].get(key)) and is_plain(value)

    def restore(self, states: dict[str, Any]) -> list[str]:
        """Restore a ``capture``, and return the names of what could not be restored. A new callback starts afresh."""
        missing = [name.split()[0] for name in states if name not in self._callbacks]
        if missing:
            warnings.warn(
                f"The run had {', '.join(missing)}, and goes on without. Pass resume() the same callbacks.", stacklevel=1
            )
        lost = []
        for name in filter(states.__contains__, self._callbacks):
            callback = self._callbacks[name]
            state = deepcopy(states[name])
            watch = self._watches.get(name, Watch({}))
            watch.restore(state.get("changes", ()))
            for key, value in state["attributes"].items():
                if key not in vars(callback) or not is_equal(vars(callback)[key], value):  # An equal value may be shared.
                    vars(callback)[key] = value
            if state["own"] is not None:
                callback.load_state_dict(state["own"])
            lost += watch.unrestored(state.get("changes", ()))
        return lost


def _not_state(callback: BaseCallback) -> tuple[str, ...]:
    return getattr(callback, "_not_state", ())
