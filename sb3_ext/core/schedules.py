"""Schedules that are plain data, so that configs can spell them and files can hold them without pickle."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from sb3_ext.core.errors import nearest_hint

SHAPES = ("linear", "cosine", "piecewise", "stairs")

ScheduleFunction = Callable[[float], float]
"""As in SB3: from the progress remaining, which falls from 1 to 0, to a value."""


class Schedule:
    """A setting that changes over a run. Pass exactly one shape. A config gives the same arguments as a mapping.

    A position in the run is a fraction of its steps, from 0 to 1. Like SB3's schedules, a ``Schedule`` is called with the
    progress remaining.

    :param linear: ``[start, end]``, joined by a straight line.
    :param cosine: ``[start, end]``, joined by half a cosine wave.
    :param piecewise: ``{position: value}``, joined by straight lines.
    :param stairs: ``{position: value}``. Each value holds until the next position.
    :param until: The position at which ``linear`` or ``cosine`` reaches its end value, by default 1.
    """

    def __init__(
        self,
        *,
        linear: Sequence[float] | None = None,
        cosine: Sequence[float] | None = None,
        piecewise: Mapping[float, float] | None = None,
        stairs: Mapping[float, float] | None = None,
        until: float | None = None,
    ) -> None:
        shapes = zip(SHAPES, (linear, cosine, piecewise, stairs), strict=True)
        given = {shape: points for shape, points in shapes if points is not None}
        if len(given) != 1:
            raise ValueError(f"A schedule needs exactly one of {', '.join(SHAPES)}, not {len(given)}.")
        self._shape, written = given.popitem()
        if self._shape in ("linear", "cosine"):
            points = _end_points(self._shape, written, 1.0 if until is None else until)
        elif until is not None:
            raise ValueError(f"until is for linear and cosine. A {self._shape} schedule ends at its last position.")
        else:
            points = _listed_points(self._shape, written)
        self._places = sorted(points)
        self._values = [points[position] for position in self._places]

    def __call__(self, progress_remaining: float) -> float:
        positions = self._places
        values = self._values
        done = 1 - progress_remaining
        # 1 - (1 - 0.1) is below 0.1, which would make a stair late.
        index = bisect_right(positions, done + 1e-12) - 1
        if index < 0:
            return values[0]
        if index == len(positions) - 1 or self._shape == "stairs":
            return values[index]
        fraction = max(done - positions[index], 0.0) / (positions[index + 1] - positions[index])
        if self._shape == "cosine":
            fraction = (1 - math.cos(math.pi * fraction)) / 2
        return values[index] + fraction * (values[index + 1] - values[index])

    def _as_data(self) -> dict[str, Any]:
        """The constructor's arguments."""
        if self._shape in ("piecewise", "stairs"):
            return {self._shape: dict(zip(self._places, self._values, strict=True))}
        until = {} if self._places[1] == 1 else {"until": self._places[1]}
        return {self._shape: list(self._values), **until}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._shape, *self._places, *self._values))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self._as_data().items())
        return f"Schedule({arguments})"


def _finite(value: object) -> float:
    """``value`` as a finite Python number. Integers stay integers, since an env may use one as a count."""
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < 1e300:  # type: ignore[operator]
        raise ValueError(f"A schedule takes finite numbers, not {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def _position(written: object) -> float:
    position = _finite(written)
    if not 0 <= position <= 1:
        raise ValueError(f"A position in a schedule is a share of the run's steps, from 0 to 1, not {written!r}.")
    return float(position)


def _end_points(shape: str, ends: object, until: object) -> dict[float, float]:
    if not isinstance(ends, (list, tuple)) or len(ends) != 2:
        raise ValueError(f"{shape} takes [start, end], not {ends!r}.")
    if _position(until) == 0:
        raise ValueError("until must be above 0. For a constant, write the number itself.")
    return {0.0: _finite(ends[0]), _position(until): _finite(ends[1])}


def _listed_points(shape: str, points: object) -> dict[float, float]:
    if not isinstance(points, Mapping) or not points:
        raise ValueError(f"{shape} takes positions with their values, as in {{0: 0.1, 0.5: 0.2}}, not {points!r}.")
    return {_position(_from_json_key(position)): _finite(value) for position, value in points.items()}


def _from_json_key(position: object) -> object:
    """Undo JSON's conversion of keys to strings. A study stores its configs as JSON."""
    try:
        return float(position) if isinstance(position, str) else position
    except ValueError:
        return position


def has_shape(value: object) -> bool:
    """Whether ``value`` is a mapping that is meant as a schedule."""
    return isinstance(value, Mapping) and not value.keys().isdisjoint(SHAPES)


def schedule_from(data: Mapping[str, Any]) -> Schedule:
    """The schedule that a config or a file spells."""
    for key in data:
        if key not in (*SHAPES, "until"):
            raise ValueError(f"A schedule has no {key!r}. {nearest_hint(key, (*SHAPES, 'until'))}")
    return Schedule(**data)


def extremes_of(schedule: ScheduleFunction) -> tuple[float, float]:
    """The lowest and the highest value over a run. A plain function is sampled only at the start, the middle and the end."""
    values = schedule._values if isinstance(schedule, Schedule) else [schedule(remaining) for remaining in (1.0, 0.5, 0.0)]
    return min(values), max(values)


def with_peak(schedule: Schedule, peak: float) -> dict[str, Any] | float:
    """``schedule`` as config data, scaled so that its value farthest from 0 is ``peak``."""
    old_peak = max(schedule._values, key=abs)
    if old_peak == 0:
        return peak
    data = schedule._as_data()
    scaled = [value / old_peak * peak for value in schedule._values]
    is_listed = isinstance(data[schedule._shape], dict)
    return data | {schedule._shape: dict(zip(schedule._places, scaled, strict=True)) if is_listed else scaled}


def first_value(setting: float | ScheduleFunction) -> float:
    """The value of a number or a schedule at the start of a run."""
    return float(setting(1.0)) if callable(setting) else setting
