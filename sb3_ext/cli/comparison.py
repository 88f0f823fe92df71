"""What ``plot`` and ``eval`` share: ``--labels``, ``--table``, and the table of probabilities of improvement."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import check_writable
from sb3_ext.core.errors import InputError

if TYPE_CHECKING:
    from sb3_ext.cli.tables import Table
    from sb3_ext.zoo.analysis.variants import Improvement


def add_comparison_arguments(group: "argparse._ActionsContainer") -> None:
    """Add ``--labels`` and ``--table``."""
    group.add_argument(
        "--labels",
        nargs="+",
        metavar="LABEL",
        help="one name for each RUN, shown for all runs below it (default: the --label given to train, or else the algorithm)",
    )
    group.add_argument("--table", type=Path, metavar="FILE", help="also write the tables to a .csv, .md or .tex file")


def check_output(flag: str, path: Path | None, suffixes: Sequence[str]) -> None:
    """Refuse an output file that cannot be written or has the wrong suffix, before any work is done."""
    check_writable(flag, path)
    if path is not None and path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {flag} as {path.name!r}. End the name with {', '.join(suffixes)}.")


def improvement_tables(found: Sequence["Improvement"], tasks: str) -> list["Table"]:
    """A list of one table, or of none if no variants could be compared. ``tasks`` heads the column of task counts."""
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
