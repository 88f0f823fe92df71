"""A picture of a cross-play table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sb3_ext.zoo.figures import save_figure

_MOST_NUMBERED_ROWS = 12
_LONGEST_LABEL = 48


def draw_heat_map(values: Sequence[Sequence[float]], labels: Sequence[str], agent: str, path: Path) -> None:
    """Rows and columns have the same ``labels``. Returns of both signs get a scale that is centred on 0."""
    table = np.array(values)
    side = min(3 + 0.45 * len(labels), 14)
    figure = Figure(figsize=(side + 4, side), layout="constrained")
    axes = figure.subplots()
    limit = np.abs(table).max()
    is_signed = table.min() < 0 < table.max()
    image = axes.imshow(table, cmap="RdBu", vmin=-limit, vmax=limit) if is_signed else axes.imshow(table, cmap="viridis")
    figure.colorbar(image, label="Mean return")
    numbers = range(len(labels))
    shortened = [label if len(label) <= _LONGEST_LABEL else f"...{label[-_LONGEST_LABEL:]}" for label in labels]
    axes.set_xticks(numbers, [str(number + 1) for number in numbers])
    axes.set_yticks(numbers, [f"{label}: {number + 1}" for number, label in enumerate(shortened)], parse_math=False)
    axes.set_xlabel("The other agents of")
    axes.set_ylabel(f"{agent} of", parse_math=False)
    if len(labels) <= _MOST_NUMBERED_ROWS:
        for (row, column), value in np.ndenumerate(table):
            is_dark = np.mean(image.to_rgba(np.array(value))[:3]) < 0.5
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", color="white" if is_dark else "black", size=8)
    save_figure(figure, path)
