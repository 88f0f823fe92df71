"""Standard streams that tolerate a full disk, since a job's output often goes to a file beside its run."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _ignoring_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRORS:
            raise


class _LossyStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _ignoring_full_disk():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _ignoring_full_disk():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def tolerating_full_disk() -> Iterator[None]:
    """Within the block, output that a full disk cannot take is dropped instead of raising an error."""
    with redirect_stdout(_LossyStream(sys.stdout)), redirect_stderr(_LossyStream(sys.stderr)):
        yield


@contextmanager
def output_into(path: Path) -> Iterator[None]:
    """Append stdout and stderr to ``path``, also those of native code and child processes. This is never undone."""
    with suppress(OSError), path.open("ab") as file:  # Training will report what is wrong with the folder.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    with tolerating_full_disk():
        try:
            yield
        finally:
            sys.stdout.flush()
