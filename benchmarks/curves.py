"""Pictures of learning curves: the median over seeds of the training return, and their range."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from runs import Run

N_POINTS = 25
AXES = {"steps": "steps", "seconds": "wall time in seconds"}


class Panel(NamedTuple):
    """Each label's runs, over one of ``AXES``."""

    title: str
    runs: dict[str, list[Run]]
    axis: str = "steps"


def draw(panels: list[Panel], path: Path) -> None:
    n_rows = (len(panels) + 1) // 2
    figure = Figure((9, 3.1 * n_rows), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(n_rows, 2).flat, strict=True):
        for label, runs in panel.runs.items():
            end = min(getattr(run.curve, panel.axis)[-1] for run in runs)
            points = np.linspace(0, end, N_POINTS + 1)
            smoothed = [run.curve.smoothed(1 / N_POINTS) for run in runs]
            curves = np.array([np.interp(points, getattr(curve, panel.axis), curve.values) for curve in smoothed])
            axes.plot(points, np.median(curves, axis=0), label=label)
            axes.fill_between(points, curves.min(axis=0), curves.max(axis=0), alpha=0.2)
        axes.set(title=panel.title, xlabel=AXES[panel.axis], ylabel="training return")
        axes.ticklabel_format(axis="x", scilimits=(-4, 4))
        axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
