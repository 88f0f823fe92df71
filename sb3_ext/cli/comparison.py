"""What ``plot`` and ``eval`` share: the flags for labels and tables, and the table of which variant beats which."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import check_writable
from sb3_ext.core.errors import InputError

if TYPE_CHECKING:
    from sb3_ext.cli.tables import Table
    from sb3_ext.zoo.analysis.variants import Improvement


def add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    """``--labels`` and ``--table``."""
    add = parser.add_argument
    add("--labels", nargs="+", metavar="LABEL", help="a name for the runs of each RUN (default: their own label or algorithm)")
    add("--table", type=Path, metavar="FILE", help="write the tables as .csv, .md or .tex")


def check_output(flag: str, path: Path | None, suffixes: Sequence[str]) -> None:
    """Refuse a file's place or format before any work is done."""
    check_writable(flag, path)
    if path is not None and path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {flag} as {path.name!r}. End the name with {', '.join(suffixes)}.")


def improvement_tables(found: Sequence["Improvement"], tasks: str) -> list["Table"]:
    """One table, or none if no variants could be compared. ``tasks`` is the word for what they were compared on."""
    from sb3_ext.cli.tables import Cell, Interval, Share, Table
    from sb3_ext.zoo.analysis.intervals import INTERVAL_NAME

    records: list[dict[str, Cell]] = [
        {
            "variant": each.variant,
            "outscores": each.other,
            tasks: each.n_tasks,
            "probability": Share(each.probability),
            INTERVAL_NAME: Interval(*map(Share, each.interval)),
        }
        for each in found
    ]
    return [Table.of_records("improvement", "Probability of improvement", records)] if records else []
