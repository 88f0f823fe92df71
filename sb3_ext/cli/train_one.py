"""Training one run in this process, and reporting how it ended."""

import argparse
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.train_folder import open_or_create_run, run_under_torchrun
from sb3_ext.core.errors import InputError, NonFiniteError, RankError, WorkerError
from sb3_ext.distributed.ranks import Ranks, is_launched

if TYPE_CHECKING:
    from sb3_ext.zoo.run_folder import RunFolder


def train_one(args: argparse.Namespace) -> int:
    """Train one run, and return the exit status. Whenever the run stops early, print how to resume it."""
    from sb3_ext.zoo.training import train

    if is_launched():
        folder, config, is_new, ranks = run_under_torchrun(args)
    else:
        folder, config, is_new = open_or_create_run(args)
        ranks = None
    if ranks is not None and not ranks.is_leader:
        if config is None:
            return 0
        stop_signal = train(folder, config, is_new=is_new, verbose=0, progress=False, ranks=ranks).stop_signal
        return 0 if stop_signal is None else 128 + stop_signal
    if config is None:
        print(f"{folder.path} has finished already. Its model is {folder.model}")
        return 0
    try:
        with _recording_failure(folder):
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


@contextmanager
def _recording_failure(folder: "RunFolder") -> Iterator[None]:
    from sb3_ext.persistence.run_lock import FolderInUseError
    from sb3_ext.zoo.run_state import forget_failure, record_failure

    forget_failure(folder)
    try:
        yield
    except FolderInUseError:
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        # A WorkerError ends with the env's own message. Our errors are clear without the name of their class.
        summary = lines[-1] if isinstance(error, WorkerError) else lines[0]
        is_ours = isinstance(error, (InputError, NonFiniteError, RankError, WorkerError))
        prefix = "" if is_ours else f"{type(error).__name__}: "
        record_failure(folder, f"{prefix}{summary}\n\n{traceback.format_exc()}")
        raise


def path_as_argument(path: Path) -> str:
    """``path`` for a command line. It is made absolute if it starts with a hyphen, or it would be read as a flag."""
    return str(path.absolute() if str(path).startswith("-") else path)


def _how_to_resume(folder: "RunFolder", ranks: Ranks | None) -> str:
    if not folder.path.exists():
        return f"There is no {folder.path}, and so nothing to resume unless it was moved."
    program = "torchrun ... -m sb3_ext" if ranks is not None or folder.settings.vec_env == "remote" else "sb3-ext"
    return f"Resume with: {program} {shlex.join(['train', '--resume', path_as_argument(folder.path)])}"
