"""A run's curves, from its Monitor files, its evaluations and its ``progress.csv``."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_ext.core.log_keys import STEPS_COLUMN
from sb3_ext.evaluation.history import read_evaluations
from sb3_ext.zoo.analysis.csv_log import CsvLog, monitor_files

_MOST_POINTS = 300
"""The most points in a line that is smoothed, or that aggregates several runs."""
_LOGGED_STEPS = "time/total_timesteps"
_LOGGED_SECONDS = "time/time_elapsed"


class Curve(NamedTuple):
    """Values in order, with the step count and the time of each. All three arrays are ``(n_points,)``."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @property
    def is_empty(self) -> bool:
        """Whether the curve has no points."""
        return not len(self.values)

    def finite(self) -> "Curve":
        """The curve without the points whose step count or value is not finite."""
        is_kept = np.isfinite(self.steps) & np.isfinite(self.values)
        return Curve(*(column[is_kept] for column in self))

    def smoothed(self, share: float) -> "Curve":
        """The moving average over windows that span this share of the steps.

        Steps and seconds are averaged like the values, so the curve does not lag, and a straight line stays as it is.
        """
        centres = np.unique(self.steps)
        if len(centres) > _MOST_POINTS and share > 0:
            centres = np.unique(centres[np.searchsorted(centres, np.linspace(centres[0], centres[-1], _MOST_POINTS))])
        radius = share * (self.steps[-1] - self.steps[0]) / 2
        starts = np.searchsorted(self.steps, centres - radius, side="left")
        ends = np.searchsorted(self.steps, centres + radius, side="right")
        columns = np.array(self)
        return Curve(*np.array([columns[:, start:end].mean(axis=1) for start, end in zip(starts, ends, strict=True)]).T)

    def final_score(self, share: float) -> float:
        """The mean over the last ``share`` of the steps, which for 0 is the last value."""
        start = self.steps[-1] - share * (self.steps[-1] - self.steps[0])
        return float(self.values[self.steps >= start].mean())


NO_CURVE = Curve(*np.empty((3, 0)))


def aligned(curves: Sequence[Curve], smoothing: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Smooth several runs, and interpolate them at the same steps.

    The steps go from where every run has a value to where the longest ends. A run that ends earlier keeps its last value.

    :return: The steps and the median of the seconds that they took, ``(n_points,)``, and the values, ``(n_runs, n_points)``.
    """
    smoothed = [curve.smoothed(smoothing) for curve in curves]
    start = max(curve.steps[0] for curve in smoothed)
    end = max(curve.steps[-1] for curve in curves)
    steps = np.unique(np.concatenate([[end], *(curve.steps for curve in smoothed)]).clip(start, end))
    if len(steps) > _MOST_POINTS and len(curves) > 1:
        steps = np.linspace(start, end, _MOST_POINTS)
    values = np.array([np.interp(steps, curve.steps, curve.values) for curve in smoothed])
    # The times of runs that have ended are extrapolated, or the median would jump to the longest run's time.
    seconds = np.median([_seconds_at(steps, curve.steps, curve.seconds) for curve in curves], axis=0)
    return steps, seconds, values


def _seconds_at(steps: np.ndarray, known_steps: np.ndarray, known_seconds: np.ndarray) -> np.ndarray:
    """The time at ``steps``: interpolated between the known steps, and extrapolated after them at their mean pace."""
    pace = (known_seconds[-1] - known_seconds[0]) / max(known_steps[-1] - known_steps[0], 1)
    return np.interp(steps, known_steps, known_seconds) + pace * np.maximum(steps - known_steps[-1], 0)


class RunLogs:
    """The logs in a folder. Each file is read when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _monitors(self) -> list[CsvLog]:
        return [CsvLog(file, required_column="r") for file in monitor_files(self.folder)]

    @cached_property
    def _progress(self) -> CsvLog | None:
        path = self.folder / "progress.csv"
        return CsvLog(path) if path.exists() else None

    @cached_property
    def returns(self) -> Curve:
        """The raw return of each training episode."""
        return self.episodes("r")

    @property
    def episode_keys(self) -> list[str]:
        """The columns that all Monitor files have."""
        headers = [monitor.columns for monitor in self._monitors if monitor.columns]
        return [key for key in headers[0] if all(key in header for header in headers)] if headers else []

    @property
    def logged_keys(self) -> list[str]:
        """The columns of ``progress.csv``."""
        return [] if self._progress is None else self._progress.columns

    def episodes(self, column: str) -> Curve:
        """A column of the Monitor files, in the order in which the episodes ended."""
        if not self._monitors:
            return NO_CURVE
        steps, seconds, values = np.concatenate([_episodes_in(monitor, column) for monitor in self._monitors], axis=1)
        order = np.argsort(steps, kind="stable")
        # The envs step together, so all of them have taken as many steps as the one whose episode ends.
        return Curve(steps[order] * len(self._monitors), np.maximum.accumulate(seconds[order]), values[order]).finite()

    def evaluations(self, name: str) -> Curve:
        """The mean of each evaluation, from an array of ``evaluations.npz``."""
        path = self.folder / "evaluations.npz"
        saved = read_evaluations(path) if path.exists() else {}
        if name not in saved or len(saved[name]) != len(saved["timesteps"]):
            return NO_CURVE
        return self._timed(saved["timesteps"].astype(float), saved[name].mean(axis=1))

    def logged(self, key: str) -> Curve:
        """A column of ``progress.csv``."""
        if self._progress is None or key not in self._progress.columns:
            return NO_CURVE
        return self._timed(self._progress.numbers(_LOGGED_STEPS), self._progress.numbers(key))

    def _timed(self, steps: np.ndarray, values: np.ndarray) -> Curve:
        seconds = _seconds_at(steps, *self._clock())
        order = np.argsort(steps, kind="stable")
        return Curve(steps[order], seconds[order], values[order]).finite()

    def _clock(self) -> tuple[np.ndarray, np.ndarray]:
        """Step counts of the model, and the seconds at which it reached them.

        ``progress.csv`` is preferred, since a Monitor counts steps differently on Atari and in a continued run. The Monitor
        files serve if a script has called ``learn`` in a loop, since the logger's clock restarts with each call.
        """
        if self._progress is not None and _LOGGED_SECONDS in self._progress.columns:
            steps = self._progress.numbers(_LOGGED_STEPS)
            seconds = self._progress.numbers(_LOGGED_SECONDS)
            is_known = np.isfinite(steps + seconds)
            # SB3 rounds down to whole seconds, so the first row of each second is the most accurate.
            ticks, first_rows = np.unique(seconds[is_known], return_index=True)
            if len(ticks) > 2 and (np.diff(seconds[is_known]) >= 0).all():
                return steps[is_known][first_rows], ticks
        return np.append(0, self.returns.steps), np.append(0, self.returns.seconds)


def _episodes_in(monitor: CsvLog, column: str) -> np.ndarray:
    """``(3, n_episodes)``: the file's own steps, the seconds and the values."""
    values = monitor.numbers(column, is_required=column == "r")
    if STEPS_COLUMN in monitor.columns:
        steps = monitor.numbers(STEPS_COLUMN, is_required=True)
    else:
        steps = monitor.numbers("l", is_required=True).cumsum()
    seconds = monitor.numbers("t", is_required=True)
    # A script that appends to its file starts the clock again.
    has_restarted = seconds[1:] < seconds[:-1] / 2
    seconds[1:] += np.cumsum(seconds[:-1] * has_restarted)
    return np.array([steps, seconds, values])


def training_curve(folder: Path) -> Curve:
    """The returns in a folder's Monitor files."""
    return RunLogs(folder).returns
