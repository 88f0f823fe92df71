"""Schedules as plain values, so that a file depends on pickled ones only where the user wrote a function."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

SCHEDULED = ("learning_rate", "clip_range", "clip_range_vf")


def unwrapped_schedules(model: BaseAlgorithm) -> dict[str, Any]:
    """The model's schedules as its constructor took them. A constant one is a number again."""
    schedules = {}
    for name in SCHEDULED:
        if (schedule := getattr(model, name, None)) is not None:
            schedule = schedule.value_schedule if type(schedule) is FloatSchedule else schedule
            schedules[name] = schedule.val if type(schedule) is ConstantSchedule else schedule
    return schedules


def plain_schedules(schedules: dict[str, Any]) -> dict[str, Any]:
    """Those of ``unwrapped_schedules`` that are numbers or straight lines."""
    plain = {name: schedule for name, schedule in schedules.items() if isinstance(schedule, (int, float))}
    return plain | {name: dict(vars(schedule)) for name, schedule in schedules.items() if type(schedule) is LinearSchedule}


def schedules_from_plain(plain: dict[str, Any]) -> dict[str, Any]:
    """The inverse of ``plain_schedules``."""
    return {name: LinearSchedule(**value) if isinstance(value, dict) else value for name, value in plain.items()}
