"""The flags of ``train``, and the runs that they name."""

import argparse
import itertools
import math
import os
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from sb3_ext.cli.arguments import (
    add_run_arguments,
    add_safe_argument,
    add_study_arguments,
    job_count,
    positive_number,
    whole_number,
)
from sb3_ext.core.errors import InputError

CHOOSING_FLAGS = ("seed", "env", "algo")
"""Each combination of their values is a run. The seed changes slowest, so that early results cover every variant."""
_MOST_RUNS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's flags. As there, -1 means the default. ``--algo``, ``--env`` and ``--seed`` take several values."""
    add = parser.add_argument
    add_run_arguments(parser, steps_help="replaces the config's n_timesteps; with -i, the additional steps", is_train=True)
    add("--resume", type=Path, metavar="DIR", help="continue a run to its original total, or every unfinished run below DIR")
    add("-i", "--trained-agent", type=_absolute, metavar="ZIP", help="start a new run from a saved model")
    add("--restart-schedules", action="store_true", help="with -i, start the schedules again instead of going on with them")
    add("--label", type=_label, metavar="NAME", help="the name of this variant in lists, tables and figures")
    add("--trial-id", type=whole_number, metavar="N", help="train the config of a study's trial")
    add_safe_argument(parser)
    add_study_arguments(parser)
    add("-uuid", "--uuid", action="store_true", help="end the folder's name with a UUID")
    add("-tb", "--tensorboard-log", metavar="DIR", help="log to TensorBoard")
    add("--log-interval", type=whole_number, default=-1, metavar="N", help="as in the algorithm's learn(); -2 logs nothing")
    steps: dict[str, Any] = {"type": whole_number, "metavar": "STEPS"}
    add(
        "--eval-freq",
        help="-1 turns evaluation off (default: every twentieth of the run, 25,000 steps apart or more)",
        **steps,
    )
    add("--eval-episodes", type=positive_number, default=5, metavar="N", help="default: %(default)s")
    add("--save-freq", help="-1 saves only on a signal and at the end (default: every minute)", **steps)
    add("--keep-checkpoints", type=whole_number, metavar="K", help="-1 keeps all (default: 3, or all with --save-freq)")
    add("--deterministic-torch", action="store_true", help="needed for exact resume on CUDA, at some cost in speed")
    add("--save-replay-buffer", action="store_true", help="write replay_buffer.pkl beside the final model, for -i")
    add("--track", action="store_true", help="log to Weights & Biases")
    add("--wandb-project-name", default="sb3", metavar="NAME", help="default: %(default)s")
    add("--wandb-entity", metavar="NAME")
    add("--wandb-group", metavar="NAME")
    add("-tags", "--wandb-tags", nargs="+", action="extend", default=[], metavar="TAG")


def values_of(args: argparse.Namespace, name: str) -> list[Any]:
    """Those of one of the ``CHOOSING_FLAGS``, or else its default."""
    values = getattr(args, name)
    return values if isinstance(values, list) else [values]


def each_run(args: argparse.Namespace) -> list[argparse.Namespace]:
    """For each run, the flags of the command that would train it alone."""
    job_count(args)
    choices = {name: values_of(args, name) for name in CHOOSING_FLAGS}
    for name, values in choices.items():
        value, count = Counter(values).most_common(1)[0]
        if count > 1:
            others = " ".join(map(str, dict.fromkeys(values)))
            raise InputError(f"--{name} {value} is repeated, and would give the same run twice. Pass --{name} {others}")
    n_runs = math.prod(map(len, choices.values()))
    if n_runs > _MOST_RUNS:
        raise InputError(f"These flags name {n_runs:,} runs, and the most is {_MOST_RUNS:,}. Divide them among commands.")
    runs = []
    for combination in itertools.product(*choices.values()):
        own = dict(zip(CHOOSING_FLAGS, combination, strict=True))
        command_line = args.command_line if n_runs == 1 else _own_command(args.command_line, own)
        runs.append(argparse.Namespace(**vars(args) | own | {"n_jobs": 1, "command_line": command_line}))
    return runs


def _own_command(command_line: str, own: dict[str, object]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*CHOOSING_FLAGS, "n-jobs"):
        parser.add_argument(f"--{name}", nargs="+")
    program, command, *words = shlex.split(command_line)
    _, others = parser.parse_known_args(words)
    chosen = [word for name, value in reversed(own.items()) if value not in (None, -1) for word in (f"--{name}", str(value))]
    return shlex.join([program, command, *chosen, *others])


def arguments_to_resume(path: Path, n_jobs: int, verbose: int) -> argparse.Namespace:
    """The flags of ``train --resume``, for a run that shares the cores with others."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return parser.parse_args([f"--resume={path}", f"--n-jobs={n_jobs}", f"--verbose={verbose}"])


def _absolute(path: str) -> str | None:
    return os.path.abspath(path) if path else None


def _label(text: str) -> str:
    label = " ".join(text.split())
    if not label or not label.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is no name. Pass printable text, such as 'wide network'")
    return label
