"""Whether a run is running, interrupted, failed or finished, as its folder tells."""

import json
import zipfile
from contextlib import suppress
from typing import Literal

from sb3_ext.persistence.run_lock import is_locked
from sb3_ext.system.atomic import write_atomically
from sb3_ext.system.process_identity import is_alive, this_process
from sb3_ext.zoo.run_folder import RunFolder

State = Literal["running", "interrupted", "failed", "finished"]


def state_of(folder: RunFolder) -> State:
    """The run's state. A run that waits in the queue of a live ``train`` command counts as running."""
    if zipfile.is_zipfile(folder.model):
        return "finished"
    if is_locked(folder.path) or is_queued(folder):
        return "running"
    if folder.failure.exists():
        return "failed"
    # The run may have finished and released its lock since the first check.
    return "finished" if zipfile.is_zipfile(folder.model) else "interrupted"


def is_queued(folder: RunFolder) -> bool:
    """Whether a live process on this machine has the run in its queue."""
    try:
        return bool(is_alive(json.loads(folder.queue_ticket.read_bytes())))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def enqueue(folder: RunFolder) -> None:
    """Record that this process will train the run. A lock would need an open file for each of possibly many runs."""
    with suppress(OSError):  # Training will report what is wrong with the folder.
        write_atomically(folder.queue_ticket, json.dumps(this_process()).encode())


def dequeue(folder: RunFolder) -> None:
    """Undo ``enqueue``."""
    with suppress(OSError):
        folder.queue_ticket.unlink()


def record_failure(folder: RunFolder, cause: str) -> None:
    """Save why the run failed. The first line of ``cause`` is its summary."""
    if folder.config.exists():
        with suppress(OSError):  # The cause may be a full disk.
            write_atomically(folder.failure, f"{cause.rstrip()}\n".encode(errors="backslashreplace"))


def forget_failure(folder: RunFolder) -> None:
    """Delete the recorded failure, before the run is tried again."""
    with suppress(OSError):
        folder.failure.unlink()


def failure_of(folder: RunFolder) -> str | None:
    """Why the run failed, in one line."""
    with suppress(OSError):
        return folder.failure.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    return None
