"""A study's files: the winning config, the table of all trials, and two plots."""

from typing import Any

import numpy as np
import optuna
from matplotlib.figure import Figure
from optuna.trial import FrozenTrial, TrialState

from sb3_ext.system.atomic import write_atomically
from sb3_ext.system.spreadsheets import csv_text
from sb3_ext.zoo.figures import save_figure
from sb3_ext.zoo.tuning.search import Candidate, ranked_trials
from sb3_ext.zoo.tuning.study import Study, config_of, failure_of
from sb3_ext.zoo.yaml_file import dump_yaml

_LEAST_TRIALS_FOR_IMPORTANCE = 4


def write_best(study: Study, winner: Candidate) -> None:
    """Write the winner's config to ``best.yml``, for ``train -conf``."""
    plan = study.plan
    header = (
        f"# For {plan.algo}: {winner.name}, with a mean return of {winner.mean:.6g} "
        f"after {plan.length} on {len(winner.scores)} unseen seeds.\n"
    )
    write_atomically(study.place.folder / "best.yml", header.encode() + dump_yaml({plan.env: winner.config}))


def state_of(trial: FrozenTrial) -> str:
    """The trial's state in one word. For a failed trial it is the kind of failure."""
    return failure_of(trial) or trial.state.name.lower()


def settings_of(trial: FrozenTrial) -> dict[str, Any]:
    """The parameters that a trial trained with. Its ``batch_size`` may be smaller than the sampled one."""
    config = config_of(trial) if "config" in trial.user_attrs else {}
    return {name: config.get(name, value) for name, value in trial.params.items()}


def write_table(study: Study) -> None:
    """Write the CSV report, with a row for each trial."""
    names = list(study.plan.space)
    header = ["number", "value", "state", "failure", "retry_of", "seconds", *(f"params_{name}" for name in names)]
    rows = []
    for trial in study.trials():
        row = [trial.number, trial.value, trial.state.name, failure_of(trial), trial.user_attrs.get("retry_of")]
        seconds = trial.duration and round(trial.duration.total_seconds(), 2)
        rows.append([*row, seconds, *map(settings_of(trial).get, names)])
    write_atomically(study.place.report, csv_text([header, *rows]).encode())


def draw_history(study: Study) -> None:
    """``history.png``: each trial's score, and the best so far."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for state, style in ((TrialState.PRUNED, {"marker": "x", "color": "gray"}), (TrialState.COMPLETE, {})):
        trials = [each for each in study.trials() if each.state == state and each.value is not None]
        numbers = [each.number for each in trials]
        scores = np.array([each.value for each in trials], float)
        axes.scatter(numbers, scores, label=state.name.lower(), **style)  # type: ignore[arg-type]
    axes.step(numbers, np.maximum.accumulate(scores), where="post", color="C1", label="best so far")
    axes.set(xlabel="trial", ylabel="mean return")
    axes.legend()
    save_figure(figure, study.place.folder / "history.png")


def draw_importance(study: Study) -> None:
    """``importance.png``: which settings set the best trials apart, by PED-ANOVA (Watanabe et al., 2023)."""
    figure = Figure((7, 1.2 + 0.3 * len(study.plan.space)), layout="constrained")
    axes = figure.subplots()
    if len(ranked_trials(study)) >= _LEAST_TRIALS_FOR_IMPORTANCE:
        importances = optuna.importance.get_param_importances(study.optuna)
        axes.barh([name.replace("$", r"\$") for name in importances][::-1], list(importances.values())[::-1])
    else:
        axes.text(0.5, 0.5, f"It takes {_LEAST_TRIALS_FOR_IMPORTANCE} complete trials to tell.", ha="center")
    axes.set(xlabel="importance")
    save_figure(figure, study.place.folder / "importance.png")
