"""The figure of learning curves: a panel for each env, and one legend for all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from sb3_ext.core.errors import InputError
from sb3_ext.zoo.analysis.curves import Curve, aligned
from sb3_ext.zoo.analysis.intervals import bootstrap_interval, interquartile_mean
from sb3_ext.zoo.analysis.learning import VariantCurves
from sb3_ext.zoo.figures import save_figure

_PANEL_WIDTH = 3.4  # In inches: one column of a two-column paper.
_PANEL_HEIGHT = 2.5
_DPI = 300
# Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is too pale for a line.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_Dashes = Literal["-", "--", "-."]
_DASHES: tuple[_Dashes, ...] = get_args(_Dashes)
_SHORT_RUN: dict[str, Any] = {"linestyle": ":", "linewidth": 1.0, "marker": "x", "markersize": 4}
_STYLE: dict[Any, Any] = {
    "text.usetex": False,  # Labels are the user's text, so neither TeX nor mathtext may parse them.
    "pdf.fonttype": 42,  # Many conferences refuse the default, Type 3.
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@dataclass(frozen=True)
class View:
    """How curves are shown.

    :param smoothing: The share of a run's steps that the moving average spans.
    """

    y_label: str
    over_time: bool
    smoothing: float
    is_logarithmic: bool


class _Pen(NamedTuple):
    colour: str
    dashes: _Dashes

    @classmethod
    def of_index(cls, index: int) -> "_Pen":
        return cls(_COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)])


def time_unit(seconds: float) -> tuple[str, int]:
    """The largest unit of time that fits twice into ``seconds``: its name, and its length in seconds."""
    for name, unit in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit:
            return name, unit
    return "seconds", 1


def draw_curves(variants: Sequence[VariantCurves], view: View, path: Path) -> None:
    """Save each variant's interquartile mean with its interval. A label has the same colour in every panel."""
    envs = list(dict.fromkeys(variant.env for variant in variants))
    labels = dict.fromkeys(variant.label for variant in variants)
    pens = {label: _Pen.of_index(index) for index, label in enumerate(labels)}
    n_columns = len(envs) if len(envs) <= 3 else math.ceil(math.sqrt(len(envs)))
    n_rows = math.ceil(len(envs) / n_columns)
    with mpl.rc_context(_STYLE):
        figure = Figure((_PANEL_WIDTH * n_columns, _PANEL_HEIGHT * n_rows), layout="constrained")
        for index, env in enumerate(envs):
            axes = figure.add_subplot(n_rows, n_columns, index + 1)
            axes.set_title(env, parse_math=False)
            if index % n_columns == 0:
                axes.set_ylabel(view.y_label, parse_math=False)
            _draw_panel(axes, [variant for variant in variants if variant.env == env], pens, view)
        _add_legend(figure, _legend_entries(variants, pens))
        save_figure(figure, path, _DPI)


def _draw_panel(axes: Axes, variants: list[VariantCurves], pens: dict[str, _Pen], view: View) -> None:
    end = max(curve.seconds[-1] for variant in variants for curve in (*variant.curves, *variant.short_curves))
    unit_name, unit = time_unit(end)

    def points_and_values(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
        steps, seconds, values = aligned(curves, view.smoothing)
        return seconds / unit if view.over_time else steps, values

    for variant in variants:
        pen = pens[variant.label]
        points, values = points_and_values(variant.curves)
        if view.is_logarithmic and not (values > 0).any():
            raise InputError(f"{variant.label} has no positive value on {variant.env}. Leave out --log-y.")
        marker = "o" if len(points) == 1 else None
        axes.plot(points, interquartile_mean(values), color=pen.colour, linestyle=pen.dashes, marker=marker)
        if len(values) > 1:
            axes.fill_between(points, *bootstrap_interval(values), color=pen.colour, alpha=0.18, linewidth=0)
        for curve in variant.short_curves:
            points, values = points_and_values([curve])
            axes.plot(points, values[0], color=pen.colour, markevery=[-1], **_SHORT_RUN)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    if view.over_time:
        axes.set_xlabel(f"Training time ({unit_name})")
    else:
        axes.set_xlabel("Environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if view.is_logarithmic:
        axes.set_yscale("log")


def _legend_entries(variants: Sequence[VariantCurves], pens: dict[str, _Pen]) -> list[tuple[Line2D, str]]:
    entries = []
    for label, pen in pens.items():
        counts = [len(variant.curves) for variant in variants if variant.label == label]
        n_runs = str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
        entries.append((Line2D([], [], color=pen.colour, linestyle=pen.dashes), f"{label} (n = {n_runs})"))
    if any(variant.short_curves for variant in variants):
        entries.append((Line2D([], [], color="0.4", **_SHORT_RUN), "short run, not counted"))
    return entries


def _add_legend(figure: Figure, entries: list[tuple[Line2D, str]]) -> None:
    """Add a legend below the panels, in as few rows as fit. The figure grows to make room."""
    lines = [line for line, _ in entries]
    for n_rows in range(1, len(entries) + 1):
        n_columns = math.ceil(len(entries) / n_rows)
        legend = figure.legend(lines, ["-"] * len(lines), loc="outside lower center", ncols=n_columns, columnspacing=1.5)
        # Set afterwards, since a legend leaves out labels that start with an underscore.
        for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=label, parse_math=False)
        size = legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
        if size.width <= figure.get_figwidth() or n_rows == len(entries):
            break
        legend.remove()
    figure.set_size_inches(max(figure.get_figwidth(), size.width + 0.1), figure.get_figheight() + size.height)
