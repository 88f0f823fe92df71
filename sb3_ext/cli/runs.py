"""List the runs below a folder, with their state, progress and score."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_ext.zoo.run_summary import RunSummary

_UNITS_OF_AGE = {"d": 86_400, "h": 3600, "min": 60, "s": 1}
_NUMBER_COLUMNS = ("seed", "steps", "done", "score", "age")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The folders, and the form of the output."""
    parser.add_argument("folders", type=Path, nargs="*", default=[Path("logs")], metavar="DIR", help="default: logs")
    parser.add_argument("--json", action="store_true", help="print one JSON list, and nothing else")


def run(args: argparse.Namespace) -> None:
    """It imports no torch, and so answers at once."""
    from sb3_ext.zoo.run_search import find_runs
    from sb3_ext.zoo.run_summary import summarize

    summaries = [summarize(folder) for folder in find_runs(args.folders)]
    try:
        if args.json:
            print(json.dumps([vars(summary) for summary in summaries], default=str))
        else:
            print_runs(summaries)
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has read enough. Python would try to write the rest as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_runs(summaries: Sequence["RunSummary"]) -> None:
    """A line for each run, the cause of each failure, and the count of each state.

    A line is never folded, so that ``grep`` and ``sort`` can take it. Rich would also need seconds for a thousand rows.
    """
    rows = [_cells(summary) for summary in summaries]
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in names}
    formats = {name: f"{'>' if name in _NUMBER_COLUMNS else '<'}{width}" for name, width in widths.items()}
    header = {name: name for name in names}
    for row in [header, *rows]:
        print("  ".join(format(row[name], formats[name]) for name in names).rstrip())
    print()
    for summary in summaries:
        if summary.failure:
            print(_printable(f"{summary.folder} failed: {summary.failure}"))
    counts = Counter(summary.state for summary in summaries)
    print(", ".join(f"{count} {state}" for state, count in counts.most_common()))


def _cells(summary: "RunSummary") -> dict[str, str]:
    from sb3_ext.cli.tables import brief

    total = summary.total_timesteps
    share = 1 if summary.state == "finished" else total and min(summary.timesteps / total, 0.99)
    cells = {
        "folder": summary.folder,
        "algo": summary.algo,
        "env": summary.env,
        "label": summary.label or "",
        "seed": str(summary.seed),
        "state": summary.state,
        "steps": f"{summary.timesteps:,}",
        "done": "" if share is None else f"{share:.0%}",
        "score": brief(summary.score),
        "from": summary.score_from or "",
        "age": _age(summary.age_seconds),
    }
    return {name: _printable(str(text)) for name, text in cells.items()}


def _age(seconds: float) -> str:
    unit = next((unit for unit, length in _UNITS_OF_AGE.items() if seconds >= 2 * length), "s")
    return f"{seconds / _UNITS_OF_AGE[unit]:.0f} {unit}"


def _printable(text: str) -> str:
    """A name may hold a line break, or a code that a terminal would obey."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
