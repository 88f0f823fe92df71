"""Train an algorithm on an env, into a new run folder, or resume a run."""

import argparse
import shlex
import sys
from typing import TYPE_CHECKING

from sb3_ext.cli.train_arguments import add_arguments
from sb3_ext.cli.train_folder import run_of, run_under_torchrun
from sb3_ext.core.errors import InputError, RankError, WorkerError
from sb3_ext.distributed.ranks import Ranks, is_launched

if TYPE_CHECKING:
    from sb3_ext.zoo.run_folder import RunFolder

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    """Check everything, then train. Whenever the run stops early, say how to resume it."""
    if args.resume is None and args.env is None:
        raise InputError("Pass --env to start a run, or --resume RUN to continue one.")
    from sb3_ext.zoo.training import train

    folder, config, is_new, ranks = run_under_torchrun(args) if is_launched() else (*run_of(args), None)
    if ranks is not None and not ranks.is_leader:
        if config is None:
            return 0
        stop_signal = train(folder, config, is_new=is_new, verbose=0, progress=False, ranks=ranks).stop_signal
        return 0 if stop_signal is None else 128 + stop_signal
    if config is None:
        print(f"{folder.path} has finished already. Its model is {folder.model}")
        return 0
    try:
        _, stop_signal, folder = train(
            folder, config, is_new=is_new, verbose=args.verbose, progress=args.progress, ranks=ranks
        )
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
        return f"There is no {folder.path}, and so nothing to resume unless it was moved."
    path = str(folder.path.absolute() if str(folder.path).startswith("-") else folder.path)
    program = "torchrun ... -m sb3_ext" if ranks is not None or folder.settings.vec_env == "remote" else "sb3-ext"
    return f"Resume with: {program} {shlex.join(['train', '--resume', path])}"
