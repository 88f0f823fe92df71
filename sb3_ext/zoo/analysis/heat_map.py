"""A picture of a cross-play table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sb3_ext.zoo.figures import save_figure

_MOST_NUMBERED_ROWS = 12
_LONGEST_LABEL = 48


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"...{label[-_LONGEST_LABEL:]}"


def draw_heat_map(
    values: Sequence[Sequence[float]], labels: Sequence[str], column_labels: Sequence[str], agent: str, title: str, path: Path
) -> None:
    """Values of both signs get a scale that is centred on 0. Columns with the rows' ``labels`` only get their numbers."""
    table = np.array(values)
    side = min(3 + 0.45 * max(table.shape), 14)
    figure = Figure(figsize=(side + 4, side), layout="constrained")
    axes = figure.subplots()
    limit = np.abs(table).max()
    is_signed = table.min() < 0 < table.max()
    image = axes.imshow(table, cmap="RdBu", vmin=-limit, vmax=limit) if is_signed else axes.imshow(table, cmap="viridis")
    figure.colorbar(image).set_label(title, parse_math=False)
    if column_labels == labels:
        row_ticks = [f"{_shortened(label)}: {number}" for number, label in enumerate(labels, 1)]
        axes.set_xticks(range(len(labels)), [str(number + 1) for number in range(len(labels))])
    else:
        row_ticks = list(map(_shortened, labels))
        axes.set_xticks(range(len(column_labels)), map(_shortened, column_labels), rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(len(labels)), row_ticks, parse_math=False)
    axes.set_xlabel("The other agents of")
    axes.set_ylabel(f"{agent} of", parse_math=False)
    if max(table.shape) <= _MOST_NUMBERED_ROWS:
        for (row, column), value in np.ndenumerate(table):
            is_dark = np.mean(image.to_rgba(np.array(value))[:3]) < 0.5
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", color="white" if is_dark else "black", size=8)
    save_figure(figure, path)
