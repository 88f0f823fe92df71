"""The flags of ``train``, and their expansion into one set of flags for each run."""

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
    section,
    whole_number,
)
from sb3_ext.core.errors import InputError

GRID_FLAGS = ("seed", "env", "algo")
"""Each combination of their values is a run. The seed changes slowest, so that early results cover every variant."""
_MOST_RUNS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``train``, which are RL Zoo's where it has them."""
    parser.usage = "%(prog)s --env ENV [--algo ALGO] [options]\n       %(prog)s --resume DIR [options]"
    add_run_arguments(
        parser,
        steps_help="the number of env steps to train for, such as 1e6; with -i, the number of additional steps (default: the "
        "config's n_timesteps)",
        is_train=True,
    )
    _add_evaluation_arguments(parser)
    _add_logging_arguments(parser)
    _add_checkpoint_arguments(parser)
    trial = section(parser, "training a trial from tune")
    trial.add_argument("--trial-id", type=whole_number, metavar="N", help="train with the config of trial N of a study")
    add_study_arguments(trial)


def _add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    add = section(parser, "evaluation").add_argument
    add(
        "--eval-freq",
        type=whole_number,
        metavar="STEPS",
        help="evaluate every STEPS steps, counted over all envs, and keep the best model; -1 turns evaluation off (default: "
        "a twentieth of the run, but at least 25,000 steps; a shorter run is evaluated once)",
    )
    add(
        "--eval-episodes",
        type=positive_number,
        default=5,
        metavar="N",
        help="the number of episodes in each evaluation (default: %(default)s)",
    )


def _add_logging_arguments(parser: argparse.ArgumentParser) -> None:
    add = section(parser, "logging").add_argument
    add("--label", type=_label, metavar="NAME", help="a name for this experiment in listings, tables and figures")
    add("-uuid", "--uuid", action="store_true", help="append a UUID to the name of the run folder")
    add(
        "--log-interval",
        type=whole_number,
        default=-1,
        metavar="N",
        help="the log_interval of the algorithm's learn(); -2 turns those logs off (default: the algorithm's own)",
    )
    add("-tb", "--tensorboard-log", metavar="DIR", help="also write TensorBoard logs under DIR")
    add("--track", action="store_true", help="also log to Weights & Biases (W&B)")
    add("--wandb-project-name", default="sb3", metavar="NAME", help="the W&B project (default: %(default)s)")
    add("--wandb-entity", metavar="NAME", help="the W&B user or team")
    add("--wandb-group", metavar="NAME", help="the W&B group (default: the --label)")
    add("-tags", "--wandb-tags", nargs="+", action="extend", default=[], metavar="TAG", help="tags for the W&B run")


def _add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    group = section(parser, "checkpoints and resuming")
    add = group.add_argument
    add(
        "--resume",
        type=Path,
        metavar="DIR",
        help="continue the run in DIR from its newest checkpoint to its original number of steps. If DIR lies above runs, "
        "continue every unfinished one; --algo, --env, --seed and --label then select among them",
    )
    add(
        "-i",
        "--trained-agent",
        type=_absolute,
        metavar="ZIP",
        help="start a new run from this saved model, whose step count and schedules continue",
    )
    add("--restart-schedules", action="store_true", help="with -i, restart the step count and the schedules from 0")
    add(
        "--save-freq",
        type=whole_number,
        metavar="STEPS",
        help="save a checkpoint every STEPS steps, counted over all envs; -1 saves only on a signal and at the end (default: "
        "every minute)",
    )
    add(
        "--keep-checkpoints",
        type=whole_number,
        metavar="K",
        help="keep only the newest K checkpoints; -1 keeps all (default: 3, or all with --save-freq)",
    )
    add("--save-replay-buffer", action="store_true", help="save replay_buffer.pkl beside the final model, for a later -i")
    add(
        "--deterministic-torch",
        action="store_true",
        help="use torch's deterministic algorithms, which cost some speed. A run on CUDA needs them to resume exactly",
    )
    add_safe_argument(group)


def values_of(args: argparse.Namespace, name: str) -> list[Any]:
    """The values of one of the ``GRID_FLAGS``, as a list even if the flag has its default."""
    values = getattr(args, name)
    return values if isinstance(values, list) else [values]


def each_run(args: argparse.Namespace) -> list[argparse.Namespace]:
    """For each run, the flags of the command that would train it alone."""
    job_count(args)  # Refuses a bad --n-jobs, which each run's own flags no longer show.
    choices = {name: values_of(args, name) for name in GRID_FLAGS}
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
        own = dict(zip(GRID_FLAGS, combination, strict=True))
        command_line = args.command_line if n_runs == 1 else _own_command(args.command_line, own)
        runs.append(argparse.Namespace(**vars(args) | own | {"n_jobs": 1, "command_line": command_line}))
    return runs


def _own_command(command_line: str, own: dict[str, object]) -> str:
    """``command_line`` without ``--n-jobs``, and with the ``GRID_FLAGS`` set to one run's values."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*GRID_FLAGS, "n-jobs"):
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
