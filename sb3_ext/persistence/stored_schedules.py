"""Storing schedules in a model file as plain data. Only a function that the user wrote is pickled."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_ext.core.registry import adjustable_of, schedules_of
from sb3_ext.core.schedules import Schedule, ScheduleFunction, schedule_from

REPLACED_LR_SCHEDULE = "_replaced_lr_schedule"
"""The attribute in which a checkpoint keeps an ``lr_schedule`` that a callback set, since ``load`` builds a new one."""

FUNCTION_PREFIX = "_schedule_of_"
"""A file keeps the user's schedule function for an adjustable setting under this prefix plus the setting's name."""


class StoredSchedules(NamedTuple):
    """A model's schedules as saved: replacement ``attributes`` for SB3's part of the file, and ``manifest`` entries."""

    attributes: dict[str, Any]
    manifest: dict[str, Any]


def _unwrapped(schedule: Any) -> Any:
    schedule = schedule.value_schedule if type(schedule) is FloatSchedule else schedule
    return schedule.val if type(schedule) is ConstantSchedule else schedule


def unwrapped_schedules(model: BaseAlgorithm) -> dict[str, Any]:
    """The model's schedules as its constructor took them. A constant one is a number again."""
    schedules = {name: getattr(model, name, None) for name in schedules_of(type(model))}
    return {name: _unwrapped(schedule) for name, schedule in schedules.items() if schedule is not None}


def adjusted_schedules(model: BaseAlgorithm) -> dict[str, ScheduleFunction]:
    """The schedules of the model's adjustable settings: numbers that our training loops set as the run progresses."""
    return model._take_schedules() if hasattr(model, "_take_schedules") else {}


def replaced_lr_schedule(model: BaseAlgorithm) -> Any:
    """The model's ``lr_schedule`` if it is not the one that its ``learning_rate`` gives, or else ``None``."""
    return model.lr_schedule if _unwrapped(model.lr_schedule) != _unwrapped(model.learning_rate) else None


def _kept_names(cls: type) -> list[str]:
    """The attributes in which a constructor, such as ARS's, may keep a copy of a schedule that ``load`` does not rebuild."""
    return [f"{name}_schedule" for name in schedules_of(cls)]


def rebuilt_schedule_names(cls: type, stock_data: dict[str, Any]) -> list[str]:
    """The schedules that a file holds, but that ``load`` builds anew from other arguments, such as DQN's of epsilon."""
    loaded = (*schedules_of(cls), *_kept_names(cls))
    return [name for name in stock_data if name.endswith("_schedule") and name not in loaded]


def _as_data(schedules: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """Each of our ``Schedule`` and SB3's ``LinearSchedule`` objects as plain data. Other schedules are left out."""
    lines = {name: dict(vars(each)) for name, each in schedules.items() if type(each) is LinearSchedule}
    return lines | {name: each._as_data() for name, each in schedules.items() if type(each) is Schedule}


def _from_data(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return LinearSchedule(**data) if "end_fraction" in data else schedule_from(data)


def stored_schedules(model: BaseAlgorithm, excluded: Collection[str]) -> StoredSchedules:
    """Prepare the model's schedules for saving.

    SB3 must load the file without this package, so its part holds only the current value of each of our schedules.
    """
    remaining = model._current_progress_remaining
    adjusted = {name: schedule for name, schedule in adjusted_schedules(model).items() if name not in excluded}
    own = {name: schedule for name, schedule in unwrapped_schedules(model).items() if name not in excluded}
    ours = {name: schedule for name, schedule in own.items() if type(schedule) is Schedule}
    stock = own | {name: float(schedule(remaining)) for name, schedule in ours.items()}
    numbers = {name: value for name, value in stock.items() if isinstance(value, (int, float))}

    kept = {name: _unwrapped(getattr(model, name, None)) for name in _kept_names(type(model))}
    kept = {name: schedule for name, schedule in kept.items() if type(schedule) is Schedule}
    further = _as_data(ours | kept | adjusted)
    attributes = {
        **stock,
        **{name: FloatSchedule(schedule(remaining)) for name, schedule in kept.items()},
        **{FUNCTION_PREFIX + name: function for name, function in adjusted.items() if name not in further},
    }

    agent_kwargs = getattr(model, "agent_kwargs", None) or {}
    rates = {agent: kwargs.get("learning_rate") for agent, kwargs in agent_kwargs.items()}
    manifest = {"schedules": numbers | _as_data(stock), "further_schedules": further, "agent_schedules": _as_data(rates)}
    return StoredSchedules(attributes, manifest)


def with_agent_rates(agent_kwargs: Mapping[str, Any], rates: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``agent_kwargs`` in which some agents have another ``learning_rate``, which may be given as data."""
    replaced = {agent: {**agent_kwargs[agent], "learning_rate": _from_data(rate)} for agent, rate in rates.items()}
    return {**agent_kwargs, **replaced}


def schedules_from_data(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The schedules in an entry of the manifest."""
    return {name: _from_data(data) for name, data in entry.items()}


def followed_by(cls: type, schedules: Mapping[str, Any], file_name: str) -> dict[str, Any]:
    """The ``schedules`` of a file that ``cls`` supports. The others give a warning."""
    names = (*schedules_of(cls), *_kept_names(cls), *adjustable_of(cls))
    lost = [name for name in schedules if name not in names]
    if lost:
        warnings.warn(
            f"This {cls.__name__} cannot follow the schedule of {' and '.join(lost)} in {file_name}. The last value holds.",
            stacklevel=1,
        )
    return {name: schedule for name, schedule in schedules.items() if name in names}


def schedules_of_rl_zoo(stock_data: dict[str, Any]) -> dict[str, LinearSchedule]:
    """SB3's equivalents of RL Zoo's linear schedules in a zip. Unpickling imports ``rl_zoo3``, which patches Gymnasium."""
    schedules = {}
    for name, entry in stock_data.items():
        if not isinstance(entry, dict):
            continue
        # Beside each pickle, SB3 writes the object's attributes as text.
        if entry.get(":type:") == "<class 'rl_zoo3.utils.SimpleLinearSchedule'>":
            schedules[name] = LinearSchedule(entry["initial_value"], 0.0, 1.0)
        elif found := re.fullmatch(r"SimpleLinearSchedule\(initial_value=(.+)\)", str(entry.get("value_schedule"))):
            schedules[name] = LinearSchedule(float(found[1]), 0.0, 1.0)
    return schedules
