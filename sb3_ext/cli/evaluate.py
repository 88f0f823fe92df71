"""Evaluate trained models, and compare runs.

Plays episodes with a run's final model, and prints their mean return, without
reward normalisation. Several runs are grouped into variants, which are runs
that differ only by seed. Each variant gets its median, and its interquartile
mean (IQM) with a 95% interval.

examples:
  sb3-ext eval logs/ppo/CartPole-v1_1 --episodes 100
  sb3-ext eval logs --table scores.md
  sb3-ext eval model.zip --env CartPole-v1 --safe
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.cli.arguments import add_json_argument, add_side_arguments, section
from sb3_ext.cli.comparison import add_comparison_arguments, check_output
from sb3_ext.cli.playback_arguments import add_playback_arguments, path_named_by_flags, playback_of
from sb3_ext.core.errors import InputError, as_input_errors

if TYPE_CHECKING:
    from sb3_ext.zoo.analysis.runs import Run
    from sb3_ext.zoo.analysis.scores import VariantScores

_ADVICE = "Pass run folders, a folder above them such as logs/ppo, or models' zips."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``eval``."""
    parser.usage = "%(prog)s RUN [RUN ...] [options]"
    add_playback_arguments(parser, "the number of episodes for each run (default: %(default)s)", takes_several=True)
    parser.set_defaults(episodes=20)
    add_side_arguments(section(parser, "episodes"))
    section(parser, "environment").add_argument(
        "--sweep",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="evaluate once for each VALUE of the env's argument KEY, as in --sweep g 8 10 12. Repeat the flag for a grid",
    )
    output = section(parser, "output")
    add_comparison_arguments(output)
    add_json_argument(output)


def run(args: argparse.Namespace) -> None:
    """Play the episodes, and print the results."""
    paths = args.runs or [path_named_by_flags(args)]

    from sb3_ext.cli.evaluate_output import as_json, as_tables, print_results
    from sb3_ext.cli.table_files import TABLE_SUFFIXES, write_tables
    from sb3_ext.zoo.playback import score
    from sb3_ext.zoo.run_search import is_above_runs

    check_output("--table", args.table, TABLE_SUFFIXES)
    sweep = _parse_sweep(args.sweep)
    # The form of the output depends on the arguments, and not on how many runs a folder happens to hold.
    is_single = len(paths) == 1 and not sweep and not is_above_runs(paths[0])
    with redirect_stdout(sys.stderr):  # Envs and models print too.
        if is_single and args.table is None:
            entries = []
            results = score(playback_of(args, paths[0], is_named_by_flags=not args.runs), args.episodes)
        else:
            entries = _score_variants(args, paths, sweep)
            results = entries[0].runs[0].results
    tables = as_tables(entries, args.episodes) if entries else []
    with as_input_errors():
        saved = [] if args.table is None else write_tables(tables, args.table)
    if args.json:
        print(json.dumps(results if is_single else as_json(entries)))
        return
    if is_single:
        print_results(results, args.episodes)
    else:
        for table in tables:
            table.print()
    for path in saved:
        print(f"Saved {path}")


def _parse_sweep(flags: list[list[str]]) -> dict[str, list[Any]]:
    from sb3_ext.zoo.config import parse_assignments

    sweep: dict[str, list[Any]] = {}
    for key, *texts in flags:
        if not texts or ":" in key:
            raise InputError(f"--sweep takes an env's argument and then its values, as in --sweep g 8 10 12, not {key!r}.")
        values = sweep.setdefault(key, [])
        for text in texts:
            value = parse_assignments([f"{key}:{text}"])[key]
            if value in values:
                raise InputError(f"--sweep {key} repeats the value {text}. Remove one of them.")
            values.append(value)
    return sweep


def _runs_in(path: Path, label: str | None) -> list["Run"]:
    from sb3_ext.zoo.analysis.runs import UNKNOWN_ENV, Run, trained_runs
    from sb3_ext.zoo.played_model import is_zip

    return [Run(path, UNKNOWN_ENV, label or str(path))] if is_zip(path) else trained_runs(path, label)


def _score_variants(args: argparse.Namespace, paths: list[Path], sweep: dict[str, list[Any]]) -> list["VariantScores"]:
    from rich.console import Console
    from rich.progress import track

    from sb3_ext.zoo.analysis.runs import collect_runs
    from sb3_ext.zoo.analysis.scores import group_scores, score_runs, settings_of

    runs = collect_runs(paths, args.labels, _runs_in, _ADVICE)
    settings = settings_of(sweep)
    console = Console(stderr=True)
    with_bar = track(runs, "Playing", console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    scored = score_runs(with_bar, partial(playback_of, args, is_named_by_flags=not args.runs), settings, args.episodes)
    return group_scores(scored, settings, at_same_step=args.load_checkpoint is not None)
