"""Train an algorithm on an env, into a new run folder, or resume a run."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.base.errors import InputError, RankError, WorkerError
from sb3_ext.base.ranks import Ranks, is_launched
from sb3_ext.cli.arguments import add_run_arguments, add_study_arguments, positive_number, whole_number
from sb3_ext.cli.train_folder import run_of, run_of_job

if TYPE_CHECKING:
    from sb3_ext.zoo.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's flags. As there, -1 means the default."""
    add = parser.add_argument
    add_run_arguments(parser, steps_help="replaces the config's n_timesteps; with -i, the additional steps", has_ranks=True)
    add("--resume", type=Path, metavar="RUN", help="continue a run to its original total, in its own folder")
    add("-i", "--trained-agent", type=_absolute, metavar="ZIP", help="start a new run from a saved model")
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


def run(args: argparse.Namespace) -> int:
    """Check everything, then train. Whenever the run stops early, say how to resume it."""
    if args.resume is None and args.env is None:
        raise InputError("Pass --env to start a run, or --resume RUN to continue one.")
    from sb3_ext.zoo.training import train

    add_arguments(parser := argparse.ArgumentParser())
    defaults = parser.parse_args([])
    folder, config, is_new, ranks = run_of_job(args, defaults) if is_launched() else (*run_of(args, defaults), None)
    if ranks is not None and not ranks.is_leader:
        if config is None:
            return 0
        stop_signal = train(folder, config, is_new=is_new, verbose=0, progress=False, ranks=ranks)[1]
        return 0 if stop_signal is None else 128 + stop_signal
    if config is None:
        print(f"{folder.path} has finished already. Its model is {folder.model}")
        return 0
    try:
        _, stop_signal = train(folder, config, is_new=is_new, verbose=args.verbose, progress=args.progress, ranks=ranks)
    except KeyboardInterrupt:
        print(f"Interrupted. {_how_to_resume(folder, ranks)}", file=sys.stderr)
        raise
    except (WorkerError, RankError) as error:
        print(f"sb3-ext: error: {error}\n{_how_to_resume(folder, ranks)}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"sb3-ext: error: {error}. {_how_to_resume(folder, ranks)}", file=sys.stderr)
        return 1
    except Exception as error:
        if folder.path.exists():
            error.add_note(_how_to_resume(folder, ranks))
        raise
    if stop_signal is not None:
        print(f"Interrupted by {stop_signal.name}, and saved. {_how_to_resume(folder, ranks)}", file=sys.stderr)
        return 128 + stop_signal
    print(f"Saved {folder.model}")
    return 0


def _how_to_resume(folder: "RunFolder", ranks: Ranks | None) -> str:
    if not folder.path.exists():
        return "Training had not begun, so there is nothing to resume."
    path = str(folder.path.absolute() if str(folder.path).startswith("-") else folder.path)
    program = "torchrun ... -m sb3_ext" if ranks is not None or folder.settings.vec_env == "remote" else "sb3-ext"
    return f"Resume with: {program} {shlex.join(['train', '--resume', path])}"
