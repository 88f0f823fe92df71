"""Standard streams that outlast a full disk, since a job's output often goes to a file beside its run."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _dropping_what_has_no_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise


class _PatientStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _dropping_what_has_no_room():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _dropping_what_has_no_room():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def patient_console() -> Iterator[None]:
    """Inside, what is printed to a full disk is dropped."""
    with redirect_stdout(_PatientStream(sys.stdout)), redirect_stderr(_PatientStream(sys.stderr)):
        yield


@contextmanager
def output_into(path: Path) -> Iterator[None]:
    """From here on, this process adds to a file what it would print. So do its native code and its children."""
    with suppress(OSError), path.open("ab") as file:  # Training will say what is wrong with the folder.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    with patient_console():
        try:
            yield
        finally:
            sys.stdout.flush()
