"""A picture of a cross-play table."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sb3_ext.zoo.figures import save_figure

_MOST_NUMBERED_ROWS = 12
_LONGEST_LABEL = 48
_RUN_FOLDER = re.compile(r"(?P<env>.+-.+)_(?P<number>\d+)")


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"...{label[-_LONGEST_LABEL:]}"


def _are_runs_of_one_env(paths: Sequence[str]) -> bool:
    matches = [_RUN_FOLDER.fullmatch(Path(path).name) for path in paths]
    envs = {None if match is None else match["env"] for match in matches}
    return len(envs) == 1 and None not in envs


def short_labels(paths: Sequence[str]) -> dict[str, str]:
    """A label for each path, without the components that all paths share at the same index, unless none would be left."""
    parts = {path: Path(path).parts for path in paths}
    if _are_runs_of_one_env(paths):
        parts = {path: (*own[:-1], _RUN_FOLDER.sub(r"run \g<number>", own[-1])) for path, own in parts.items()}
    shared = {index for index, names in enumerate(zip(*parts.values(), strict=False)) if len(set(names)) == 1}
    labels = {path: "/".join(name for index, name in enumerate(own) if index not in shared) for path, own in parts.items()}
    return {path: _shortened(label or path) for path, label in labels.items()}


def draw_heat_map(
    values: Sequence[Sequence[float]], labels: Sequence[str], column_labels: Sequence[str], agent: str, title: str, path: Path
) -> None:
    """Save a cross-play table as a heat map. With values of both signs, the colour scale is centred on 0.

    :param labels: The paths of the rows' models.
    :param column_labels: The paths of the columns' models. If they equal ``labels``, the columns are only numbered.
    :param agent: The agent or group that the rows play.
    :param title: The label of the colour bar.
    """
    table = np.array(values)
    side = min(3 + 0.45 * max(table.shape), 14)
    figure = Figure(figsize=(side + 3, side), layout="constrained")
    axes = figure.subplots()
    limit = np.abs(table).max()
    is_signed = table.min() < 0 < table.max()
    if is_signed:
        image = axes.imshow(table, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    else:
        image = axes.imshow(table, cmap="viridis", aspect="auto")
    figure.colorbar(image).set_label(title, parse_math=False)
    short = short_labels([*labels, *column_labels])
    if column_labels == labels:
        row_ticks = [f"{short[label]}: {number}" for number, label in enumerate(labels, 1)]
        axes.set_xticks(range(len(labels)), [str(number + 1) for number in range(len(labels))])
    else:
        row_ticks = [short[label] for label in labels]
        column_ticks = [short[label] for label in column_labels]
        axes.set_xticks(range(len(column_labels)), column_ticks, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(len(labels)), row_ticks, parse_math=False)
    axes.set_xlabel("Source of the other agents")
    axes.set_ylabel(f"Source of {agent}", parse_math=False)
    if max(table.shape) <= _MOST_NUMBERED_ROWS:
        for (row, column), value in np.ndenumerate(table):
            is_dark = np.mean(image.to_rgba(np.array(value))[:3]) < 0.5
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", color="white" if is_dark else "black", size=8)
    save_figure(figure, path)
