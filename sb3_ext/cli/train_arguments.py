"""The flags of ``train``."""

import argparse
import os
from pathlib import Path
from typing import Any

from sb3_ext.cli.arguments import add_run_arguments, add_study_arguments, positive_number, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's flags. As there, -1 means the default."""
    add = parser.add_argument
    add_run_arguments(parser, steps_help="replaces the config's n_timesteps; with -i, the additional steps", has_ranks=True)
    add("--resume", type=Path, metavar="RUN", help="continue a run to its original total, in its own folder")
    add("-i", "--trained-agent", type=_absolute, metavar="ZIP", help="start a new run from a saved model")
    add("--restart-schedules", action="store_true", help="with -i, start the schedules again instead of going on with them")
    add("--label", type=_label, metavar="NAME", help="the name of this variant in lists, tables and figures")
    add("--trial-id", type=whole_number, metavar="N", help="train the config of a study's trial")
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


def _absolute(path: str) -> str | None:
    return os.path.abspath(path) if path else None


def _label(text: str) -> str:
    label = " ".join(text.split())
    if not label or not label.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is no name. Pass printable text, such as 'wide network'")
    return label
