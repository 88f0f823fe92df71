"""Saving a figure."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from sb3_ext.system.atomic import write_atomically

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def save_figure(figure: Figure, path: Path, dpi: int = 120) -> None:
    """Write ``figure`` atomically, in the format that the suffix of ``path`` names."""
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, content.getvalue())
