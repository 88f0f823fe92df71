"""Playing the models of several runs, and summing up each variant's results."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from sb3_ext.core.errors import InputError
from sb3_ext.zoo.analysis.curves import training_curve
from sb3_ext.zoo.analysis.intervals import bootstrap_interval, interquartile_mean
from sb3_ext.zoo.analysis.runs import Run
from sb3_ext.zoo.analysis.variants import Improvement, group_runs, improvements
from sb3_ext.zoo.playback import Playback, score

Results = dict[str, Any]
"""What ``playback.score`` returns."""


@dataclass(frozen=True)
class RunScore:
    """A run's results under one setting of the sweep.

    :param minutes: The training time, until the run's last training episode ended.
    :param counts: Whether the run is part of its variant's statistics.
    """

    run: Run
    results: Results
    minutes: float | None
    counts: bool


@dataclass(frozen=True)
class VariantScores:
    """A variant's results under one setting of the sweep, in the order of the seeds."""

    env: str
    label: str
    setting: dict[str, object]
    runs: list[RunScore]

    @property
    def counted(self) -> list[RunScore]:
        """The runs that are part of the variant's statistics."""
        return [each for each in self.runs if each.counts]

    @property
    def scores(self) -> list[float]:
        """The mean return of each counted run."""
        return [each.results["mean_reward"] for each in self.counted]

    def summary(self) -> dict[str, Any]:
        """The statistics as ``eval --json`` prints them. From ``success_rate`` on, each is a median over the runs."""
        results = [each.results for each in self.counted]
        scores = np.array(self.scores)
        return {
            "seeds": [each.run.seed for each in self.counted],
            "scores": self.scores,
            "median": median(self.scores),
            "iqm": float(interquartile_mean(scores)),
            "interval": bootstrap_interval(scores).tolist() if len(scores) > 1 else None,
            "success_rate": _median_of_known(each["success_rate"] for each in results),
            "agent_rewards": _medians_by_name([each["agent_rewards"] for each in results]),
            "episode_stats": _medians_by_name([each.get("episode_stats", {}) for each in results]),
            "timesteps": round(median(each["timesteps"] for each in results)),
            "minutes": _median_of_known(each.minutes for each in self.counted),
        }


def _median_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _medians_by_name(runs: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for values in runs for name in values)
    return {name: median(values[name] for values in runs if name in values) for name in names}


def settings_of(sweep: Mapping[str, Sequence[object]]) -> list[dict[str, object]]:
    """Each combination of the swept values. Without a sweep, that is a single empty setting."""
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def score_runs(
    runs: Iterable[Run], playback_of: Callable[[Path], Playback], settings: list[dict[str, object]], n_episodes: int
) -> dict[Path, tuple[Run, list[Results]]]:
    """Each run's results under each setting, on the same episodes.

    A run that cannot be played is left out with a warning. If no run can be played, the first run's error is raised.
    """
    scored = {}
    errors = {}
    for run in runs:
        try:
            playback = playback_of(run.path)
            results = [score(replace(playback, env_kwargs=playback.env_kwargs | each), n_episodes) for each in settings]
        except Exception as error:  # Such as torch's for the weights of a run that diverged.
            errors[run.path] = error
        else:
            scored[run.path] = (replace(run, env=playback.played.settings.env), results)
    if not scored:
        raise next(iter(errors.values()))
    for path, cause in errors.items():
        kind = "" if isinstance(cause, InputError) else f"{type(cause).__name__}: "
        warnings.warn(f"{path} is left out: {kind}{' '.join(str(cause).splitlines())}", stacklevel=1)
    return scored


def group_scores(
    scored: Mapping[Path, tuple[Run, list[Results]]], settings: list[dict[str, object]], at_same_step: bool
) -> list[VariantScores]:
    """An entry for each variant and setting. An unfinished run counts only if no run of its variant has finished.

    :param at_same_step: Whether all runs played their checkpoint of the same step, so that unfinished runs count too.
    """
    entries = []
    for variant in group_runs([run for run, _ in scored.values()]):
        all_count = at_same_step or all(run.is_unfinished for run in variant.runs)
        own = [VariantScores(variant.env, variant.label, setting, []) for setting in settings]
        for run in variant.runs:
            counts = all_count or not run.is_unfinished
            if not counts:
                warnings.warn(f"{run.path} ({run.state}) counts in no statistic.", stacklevel=1)
            minutes = _training_minutes(run)
            for entry, results in zip(own, scored[run.path][1], strict=True):
                entry.runs.append(RunScore(run, results, minutes, counts))
        entries += own
    return entries


def _training_minutes(run: Run) -> float | None:
    if run.folder is None:
        return None
    try:
        curve = training_curve(run.path)
    except InputError as error:
        warnings.warn(f"The training time is unknown, since {error}", stacklevel=1)
        return None
    return None if curve.is_empty else float(curve.seconds[-1]) / 60


def compare(entries: Sequence[VariantScores]) -> list[Improvement]:
    """The probability of improvement for each pair of variants, where a task is one env under one setting of the sweep."""
    return improvements({(each.label, f"{each.env} {each.setting}"): each.scores for each in entries})
