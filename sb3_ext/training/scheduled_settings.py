"""Schedules for the settings that an algorithm reads as plain numbers, such as ``ent_coef`` and ``gamma``."""

import math
from collections.abc import Mapping

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.core.entry import class_from
from sb3_ext.core.ranges import CONFIG_RANGES, Range
from sb3_ext.core.registry import adjustable_of, entry_of, why_constant
from sb3_ext.core.schedules import Schedule, ScheduleFunction, extremes_of
from sb3_ext.core.signatures import arguments_of


class ScheduledSettings:
    """Holds a model's schedules, and keeps each one's present value in the model's attribute.

    Updates, callbacks and SB3's ``load`` therefore only ever see numbers. Changing an attribute ends its schedule.
    """

    def __init__(self) -> None:
        self._schedules: dict[str, ScheduleFunction] = {}
        self._values: dict[str, float] = {}

    def take_from(self, model: BaseAlgorithm) -> dict[str, ScheduleFunction]:
        """Move any schedules out of the model's attributes, and return all the schedules that the model now follows."""
        refuse_schedules_of_constants(type(model), vars(model))
        self._drop_replaced(model)
        for name in adjustable_of(type(model)):
            schedule = getattr(model, name, None)
            if callable(schedule):
                _check_range(type(model), name, schedule)
                self._schedules[name] = schedule
                self._set(model, name)
        return dict(self._schedules)

    def advance(self, model: BaseAlgorithm) -> Mapping[str, float]:
        """Set the attributes for the model's progress, and return their values."""
        self._drop_replaced(model)
        for name in self._schedules:
            self._set(model, name)
        return self._values

    def _set(self, model: BaseAlgorithm, name: str) -> None:
        remaining = max(model._current_progress_remaining, 0.0)  # The last rollout may pass the total.
        value = float(self._schedules[name](remaining))
        if not math.isfinite(value):
            raise ValueError(f"The schedule of {name} gives {value} at step {model.num_timesteps}. Make it finite.")
        self._values[name] = value
        setattr(model, name, value)

    def _drop_replaced(self, model: BaseAlgorithm) -> None:
        for name in [name for name, value in self._values.items() if getattr(model, name) != value]:
            del self._schedules[name]
            del self._values[name]


def refuse_schedules_of_constants(cls: type, settings: Mapping[str, object]) -> None:
    """Refuse a ``Schedule`` for an argument that ``cls`` would read only once, or not as a number."""
    entry = entry_of(cls)
    if entry is None:
        return
    for name, value in settings.items():
        # What an unregistered subclass does with its own arguments is unknown.
        if isinstance(value, Schedule) and name in arguments_of(class_from(entry.source)):
            reason = why_constant(cls, name)
            if reason is not None:
                raise ValueError(f"{name} {reason}")


def _check_range(cls: type, name: str, schedule: ScheduleFunction) -> None:
    entry = entry_of(cls)
    assert entry is not None
    for ranges in (CONFIG_RANGES, entry.ranges):
        allowed = ranges.get(name, Range(-math.inf))
        for value in extremes_of(schedule):
            if float(value) not in allowed:
                raise ValueError(f"Every value in the schedule of {name} {allowed.complaint(value)}")
