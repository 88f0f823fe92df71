"""Schedules as plain values, so that a file depends on pickled ones only where the user wrote a function."""

import re
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_ext.core.registry import schedules_of

REPLACED_LR_SCHEDULE = "_replaced_lr_schedule"
"""Where a checkpoint keeps an ``lr_schedule`` that a callback put in place, since ``load`` builds a new one."""


def _unwrapped(schedule: Any) -> Any:
    schedule = schedule.value_schedule if type(schedule) is FloatSchedule else schedule
    return schedule.val if type(schedule) is ConstantSchedule else schedule


def unwrapped_schedules(model: BaseAlgorithm) -> dict[str, Any]:
    """The model's schedules as its constructor took them. A constant one is a number again."""
    schedules = {name: getattr(model, name, None) for name in schedules_of(type(model))}
    return {name: _unwrapped(schedule) for name, schedule in schedules.items() if schedule is not None}


def replaced_lr_schedule(model: BaseAlgorithm) -> Any:
    """The model's ``lr_schedule`` if it is not the one that its ``learning_rate`` gives, or else ``None``."""
    return model.lr_schedule if _unwrapped(model.lr_schedule) != _unwrapped(model.learning_rate) else None


def rebuilt_schedule_names(cls: type, stock_data: dict[str, Any]) -> list[str]:
    """The schedules that a file holds, but that ``load`` builds anew from other arguments, such as DQN's of epsilon."""
    return [name for name in stock_data if name.endswith("_schedule") and name not in schedules_of(cls)]


def plain_schedules(schedules: dict[str, Any]) -> dict[str, Any]:
    """Those of ``unwrapped_schedules`` that are numbers or straight lines."""
    plain = {name: schedule for name, schedule in schedules.items() if isinstance(schedule, (int, float))}
    return plain | {name: dict(vars(schedule)) for name, schedule in schedules.items() if type(schedule) is LinearSchedule}


def schedules_from_plain(plain: dict[str, Any]) -> dict[str, Any]:
    """The inverse of ``plain_schedules``."""
    return {name: LinearSchedule(**value) if isinstance(value, dict) else value for name, value in plain.items()}


def schedules_of_rl_zoo(stock_data: dict[str, Any]) -> dict[str, LinearSchedule]:
    """SB3's equals of those in a zip that RL Zoo wrote. Unpickling them would need ``rl_zoo3``, which patches Gymnasium."""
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
