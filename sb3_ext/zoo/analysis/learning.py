"""Each variant's curves of one metric, with the runs that stopped short set aside."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sb3_ext.core.errors import InputError
from sb3_ext.multiagent.contests import are_opposed
from sb3_ext.zoo.analysis.curves import Curve, RunLogs
from sb3_ext.zoo.analysis.metrics import Metric
from sb3_ext.zoo.analysis.runs import Run
from sb3_ext.zoo.analysis.variants import Variant, group_runs

_TOLERATED_SHORTFALL = 0.05


@dataclass(frozen=True)
class VariantCurves:
    """A variant's curves.

    :param curves: The curves of the runs that count towards its statistics. There is at least one.
    :param short_curves: The curves of the unfinished runs that stopped well before the longest run.
    """

    env: str
    label: str
    curves: list[Curve]
    short_curves: list[Curve]


def read_curves(runs: Sequence[Run], metric: Metric) -> list[VariantCurves]:
    """Read each run's curve, and group them by variant. A run that is empty, short or unfinished gets a warning."""
    curves: dict[Path, Curve] = {}
    episodes: dict[Path, Curve] = {}
    for run in runs:
        logs = RunLogs(run.path)
        curve = metric.curve(logs)
        if not curve.is_empty:
            curves[run.path] = curve
            episodes[run.path] = curve if logs.returns.is_empty else logs.returns
    if not curves:
        raise InputError(metric.why_missing([RunLogs(run.path) for run in runs]))
    if metric.name == "return" and metric.agent is None and not metric.of_evaluations:
        _warn_of_opposed_returns(RunLogs(next(iter(curves))))
    kept = []
    for run in runs:
        if run.path in curves:
            kept.append(_with_evaluation_env(run) if metric.of_evaluations else run)
        else:
            warnings.warn(f"{run.path} has no {metric.missing_part}, so it is left out.", stacklevel=1)
    return [_set_short_runs_aside(variant, curves, episodes) for variant in group_runs(kept)]


def _warn_of_opposed_returns(logs: RunLogs) -> None:
    keys = [key for key in logs.logged_keys if key.split("/")[::2] == ["rollout", "ep_rew_mean"]]
    curves = {key: logs.logged(key) for key in keys}
    rows = [dict(zip(keys, values, strict=True)) for values in zip(*(each.values for each in curves.values()), strict=False)]
    if are_opposed(rows):
        warnings.warn(
            f"The agents of {logs.folder} have opposed returns, so their mean says little. Name an agent or a group with "
            "--score, or show the --evaluations against an opponent.",
            stacklevel=1,
        )


def _with_evaluation_env(run: Run) -> Run:
    """The run with its ``--eval-env-kwargs`` in its config, so that runs evaluated on different envs are not grouped."""
    if run.folder is None or not run.folder.settings.eval_env_kwargs:
        return run
    return replace(run, config=run.config | {"eval_env_kwargs": run.folder.settings.eval_env_kwargs})


def _set_short_runs_aside(variant: Variant, curves: dict[Path, Curve], episodes: dict[Path, Curve]) -> VariantCurves:
    all_steps = [episodes[run.path].steps for run in variant.runs]
    longest = max(steps[-1] for steps in all_steps)
    # A run's last episode ends before the run does, by up to the time between two episodes.
    longest_gap = max(np.diff(steps).max(initial=0) for steps in all_steps)
    least_steps = longest - max(_TOLERATED_SHORTFALL * longest, longest_gap)
    result = VariantCurves(variant.env, variant.label, [], [])
    for run, steps in zip(variant.runs, all_steps, strict=True):
        is_short = steps[-1] < least_steps
        counts = not is_short or run.state == "finished"
        (result.curves if counts else result.short_curves).append(curves[run.path])
        if is_short or run.is_unfinished:
            reach = f"{steps[-1]:,.0f} steps" + (f" where another has {longest:,.0f}" if is_short else "")
            outcome = "It counts as it is." if counts else "It counts in no statistic."
            state = "" if run.state is None else f" ({run.state})"
            warnings.warn(f"{run.path}{state} has {reach}. {outcome}", stacklevel=1)
    return result
