"""Learning curves of run folders, in groups that differ only by seed."""

import csv
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sb3_ext.core.errors import InputError
from sb3_ext.core.log_keys import STEPS_COLUMN
from sb3_ext.evaluation.history import read_evaluations
from sb3_ext.zoo.figures import save_figure
from sb3_ext.zoo.intervals import bootstrap_interval, interquartile_mean
from sb3_ext.zoo.run_folder import RunFolder

Axis = Literal["steps", "seconds"]

FINAL_SHARE = 0.1
_N_POINTS = 50
_LONGEST_LABEL = 60


class Curve(NamedTuple):
    """A run's raw returns in order, and when each came."""

    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray

    def at(self, axis: Axis, points: np.ndarray) -> np.ndarray:
        """The mean return between each two ``points``, joined by lines and read off at them."""
        times = getattr(self, axis)
        _, bins = np.unique(np.searchsorted(points, times), return_inverse=True)
        is_shown = slice(max(np.searchsorted(times, points[-1], side="right"), 1))  # A longer run's later returns are not.
        counts = np.bincount(bins[is_shown])
        centres, means = (np.bincount(bins[is_shown], each[is_shown]) / counts for each in (times, self.returns))
        return np.interp(points, centres, means)

    def final_score(self, last_step: float, share: float) -> float:
        """The mean return over the last ``share`` of the steps up to ``last_step``, or else the last return before it."""
        end = max(int(np.searchsorted(self.steps, last_step, side="right")), 1)
        return float(self.returns[min(int(np.searchsorted(self.steps, (1 - share) * last_step)), end - 1) : end].mean())


@dataclass(frozen=True)
class Group:
    """The runs of one algorithm and config on one env."""

    env: str
    label: str
    curves: list[Curve]

    def end(self, axis: Axis) -> float:
        """How far every run got."""
        return min(float(getattr(curve, axis)[-1]) for curve in self.curves)


def training_curve(folder: Path) -> Curve:
    """The episodes in a run's Monitor files."""
    files = sorted(folder.glob("*.monitor.csv"))
    episodes = []
    for file in files:
        steps = 0
        for length, seconds, episode_return, timesteps in _episodes_in(file):
            # The envs step together. A vector env has one file for all, which says how far they were.
            steps = steps + length * len(files) if timesteps is None else timesteps * len(files)
            episodes.append((steps, seconds, episode_return))
    all_steps, all_seconds, returns = np.array(sorted(episodes), float).reshape(-1, 3).T
    return Curve(all_steps, np.maximum.accumulate(all_seconds), returns)


def _episodes_in(file: Path) -> Iterator[tuple[int, float, float, int | None]]:
    """Each row's length, time, return and step count, if any. Blank rows, and a last one that was cut, are left out."""
    lines = file.read_text(errors="replace").split("\n")[1:-1]
    rows = csv.DictReader(map(str.strip, lines))
    try:
        for row in rows:
            timesteps = int(row[STEPS_COLUMN]) if STEPS_COLUMN in row else None
            yield int(row["l"]), float(row["t"]), float(row["r"]), timesteps
    except (KeyError, TypeError, ValueError, csv.Error):
        line = rows.reader.line_num + 1
        raise InputError(f"{file} is damaged: line {line} has no numbers for r, l and t. Remove that row.") from None


def evaluation_curve(folder: Path) -> Curve:
    """The mean return of each evaluation of a run, on the clock of its episodes."""
    if not (path := folder / "evaluations.npz").exists():
        return Curve(*np.empty((3, 0)))
    saved = read_evaluations(path)
    steps = saved["timesteps"].astype(float)
    returns = saved["results"].mean(axis=1)
    training = training_curve(folder)
    return Curve(steps, np.interp(steps, [0, *training.steps], [0, *training.seconds]), returns)


def _run_folders(paths: Sequence[Path]) -> Iterator[RunFolder]:
    seen = set()
    for path in paths:
        found = sorted({file.parents[1] for file in path.glob("**/*/args.yml") if not file.parents[1].match(".*.partial")})
        if not found:
            raise InputError(f"{path} holds no run. Pass run folders, or a folder above them such as logs/ppo.")
        for each in found:
            if each.resolve() not in seen:
                seen.add(each.resolve())
                yield RunFolder.open(each)


def read_groups(paths: Sequence[Path], of_evaluations: bool) -> list[Group]:
    """The runs in and below ``paths``. A label names the algorithm, and the settings that set its configs apart."""
    groups: list[tuple[tuple[str, str], dict[str, Any], list[Curve]]] = []
    identities: list[Any] = []
    for folder in _run_folders(paths):
        curve = (evaluation_curve if of_evaluations else training_curve)(folder.path)
        if not len(curve.returns):
            warnings.warn(
                f"{folder.path} has no {'evaluation' if of_evaluations else 'episode'}, so it is left out.", stacklevel=1
            )
            continue
        settings = folder.settings
        maker = " (RL Zoo)" if folder.zoo_arguments is not None else " (stock)" if settings.stock else ""
        origin = " (continued)" if settings.trained_agent or (folder.zoo_arguments or {}).get("trained_agent") else ""
        key, config = (settings.env, settings.algo + maker + origin), folder.written_config()
        config |= {"eval_env_kwargs": settings.eval_env_kwargs} if of_evaluations and settings.eval_env_kwargs else {}
        if (identity := (key, config, settings.seed, settings.trained_agent)) in identities:
            warnings.warn(f"{folder.path} repeats another run's seed, so the intervals are too narrow.", stacklevel=1)
        identities.append(identity)
        if (curves := next((curves for *kind, curves in groups if kind == [key, config]), None)) is None:
            groups.append((key, config, curves := []))
        curves.append(curve)
    if not groups:
        raise InputError("No run has anything to plot yet.")
    return [
        Group(key[0], _label(key[1], config, [other for each, other, _ in groups if each == key]), curves)
        for key, config, curves in groups
    ]


def _label(algo: str, config: dict[str, Any], configs: list[dict[str, Any]]) -> str:
    keys = [key for key in config if any(other.get(key) != config[key] for other in configs)]
    label = " ".join([algo, *(f"{key}:{config[key]}" for key in keys)])
    return label if len(label) <= _LONGEST_LABEL else f"{algo} config {configs.index(config) + 1}"


def draw_curves(groups: list[Group], axis: Axis, y_label: str, path: Path) -> None:
    """A panel for each env, with each group's interquartile mean and its interval."""
    envs = list(dict.fromkeys(group.env for group in groups))
    n_columns = math.ceil(math.sqrt(len(envs)))
    n_rows = math.ceil(len(envs) / n_columns)
    figure = Figure((6 * n_columns, 4 * n_rows), layout="constrained")
    for index, env in enumerate(envs):
        axes = figure.add_subplot(n_rows, n_columns, index + 1)
        for group in (each for each in groups if each.env == env):
            points = np.linspace(0, group.end(axis), _N_POINTS + 1)
            values = np.array([curve.at(axis, points) for curve in group.curves])
            (line,) = axes.plot(points, interquartile_mean(values), label=f"{group.label} (n = {len(values)})")
            if len(values) > 1:
                axes.fill_between(points, *bootstrap_interval(values), color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(title=env, xlabel=axis, ylabel=y_label)
        for text in (axes.title, *axes.legend().get_texts()):
            text.set_parse_math(False)
    save_figure(figure, path)
