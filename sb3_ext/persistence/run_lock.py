"""The lock that a process holds while it trains in a folder. The operating system releases it if that process dies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import filelock

from sb3_ext.core.errors import InputError

_SECONDS_TO_WAIT = 0.25
"""``is_locked`` holds the lock for a moment, which must not keep a run from starting."""


class FolderInUseError(InputError):
    """Another process is training in the folder."""


def _lock_path(folder: Path, prefix: str) -> Path:
    return folder / f".{prefix}.lock"


@contextmanager
def run_lock(folder: Path, prefix: str = "rl_model", seconds_to_wait: float = _SECONDS_TO_WAIT) -> Iterator[None]:
    """Hold the lock on the checkpoints with ``prefix``. Raises ``FolderInUseError`` if another process has it."""
    lock: AbstractContextManager[object]
    try:
        lock = filelock.FileLock(_lock_path(folder.resolve(), prefix), is_singleton=True).acquire(seconds_to_wait)
    except filelock.Timeout:
        raise FolderInUseError(f"Another process is training in {folder}. Wait for it, or stop it first.") from None
    except (OSError, NotImplementedError):  # A folder that is read-only, or a file system without locks.
        lock = nullcontext()
    with lock:
        yield


def is_locked(folder: Path, prefix: str = "rl_model") -> bool:
    """Whether a process holds ``run_lock`` now."""
    path = _lock_path(folder, prefix)
    if not path.exists():
        return False
    try:
        with filelock.FileLock(path).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NotImplementedError):
        return False
