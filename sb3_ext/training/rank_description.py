"""What must be the same on every rank, as values that can be compared and printed."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.core.schedules import ScheduleFunction
from sb3_ext.core.versions import LIBRARIES, versions_of
from sb3_ext.envs.restoring import describe_env
from sb3_ext.envs.vec.preprocessing import preprocessing_of, settings_of
from sb3_ext.training.algorithm import Algorithm
from sb3_ext.training.callback_tree import walk

_MAY_DIFFER = {"self", "policy", "env", "seed", "device", "verbose", "tensorboard_log", "demonstrations", "n_threads"}
_SCHEDULES = {"learning_rate", "clip_range", "clip_range_vf"}


def _points_of(schedule: ScheduleFunction) -> float | list[float]:
    points = [schedule(remaining) for remaining in (1.0, 0.5, 0.0)]
    return points[0] if len(set(points)) == 1 else points


def _comparable(name: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _comparable(key, item) for key, item in value.items()}
    if name in _SCHEDULES and callable(value):
        return _points_of(value)
    return value if value is None or isinstance(value, (int, float, str)) else re.sub(r" at 0x\w+", "", repr(value))


def describe_run(model: Algorithm, callback: BaseCallback) -> dict[str, Any]:
    """The settings that all ranks must share: model arguments, env, collective callbacks and library versions."""
    assert model.env is not None
    constructors = (
        vars(cls)["__init__"]
        for cls in type(model).__mro__
        if cls.__module__.startswith("sb3_ext.") and "__init__" in vars(cls)
    )
    names = sorted({name for each in constructors for name in inspect.signature(each).parameters} - _MAY_DIFFER)
    env = describe_env(model.env)
    schedules = model._take_schedules()
    return {
        "the class": type(model).__name__,
        "the kind of device": model.device.type,
        **{
            name: _comparable(name, getattr(model, name))
            for name in (*names, "n_envs", "policy_class")
            if hasattr(model, name)
        },
        "the schedules": {name: _points_of(schedule) for name, schedule in schedules.items()},
        **{name: repr(getattr(model, name)) for name in ("observation_space", "action_space")},
        **{f"the env's {name}": env.get(name) for name in ("id", "time limit")},
        **{name: settings_of(step) for name, step in preprocessing_of(model.env).items()},
        "the list of callbacks that all ranks need": [
            type(each).__name__ for each in walk(callback) if hasattr(each, "_is_collective")
        ],
        **versions_of(LIBRARIES),
    }
