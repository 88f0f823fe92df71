"""List runs, with their state, progress and score.

A run is running, interrupted, failed or finished. Its score is the mean return
of its latest evaluation, or else of its last training episodes. Its age is the
time since it last wrote anything.

example:
  sb3-ext runs logs/ppo
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import add_json_argument

if TYPE_CHECKING:
    from sb3_ext.zoo.run_summary import RunSummary

_UNITS_OF_AGE = {"d": 86_400, "h": 3600, "min": 60, "s": 1}
_NUMBER_COLUMNS = ("seed", "steps", "done", "score", "age")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``runs``."""
    parser.add_argument(
        "folders",
        type=Path,
        nargs="*",
        default=[Path("logs")],
        metavar="DIR",
        help="the folders to search for runs, at any depth (default: logs)",
    )
    add_json_argument(parser, "list")


def run(args: argparse.Namespace) -> None:
    """Print the runs. Torch is not imported, so the command answers at once."""
    from sb3_ext.zoo.run_search import find_runs
    from sb3_ext.zoo.run_summary import summarize

    summaries = [summarize(folder) for folder in find_runs(args.folders)]
    try:
        if args.json:
            print(json.dumps([vars(summary) for summary in summaries], default=str))
        else:
            print_runs(summaries)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has closed the pipe. Python would flush the rest again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_runs(summaries: Sequence["RunSummary"]) -> None:
    """Print a line for each run, the cause of each failure, and the count of each state.

    Rich is not used: it would fold lines, which breaks ``grep`` and ``sort``, and it needs seconds for a thousand rows.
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
    """Escape line breaks and terminal control codes, which a name may hold."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
