"""A log file that survives a full disk."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from sb3_ext.system.disk import current_path, warning_if_unwritten


class LogFile:
    """Stands in for the text file of a Monitor or a logger. Rows that the disk refuses wait in memory until it has room.

    The file only ever holds whole rows. After ``seek(0)`` the log is read and written anew, as SB3 does to add a column.

    :param file: The writer's open file, which this one takes over.
    """

    def __init__(self, file: IO[str] | io.TextIOBase) -> None:
        self._path = Path(file.name).absolute()  # type: ignore[union-attr]
        self.encoding = getattr(file, "encoding", "utf-8")
        self._file = open(os.dup(file.fileno()), "ab", buffering=0)  # noqa: SIM115
        with suppress(OSError):
            file.close()
        self._waiting = bytearray()
        self._is_rewriting = False
        self._has_failed = False

    @property
    def name(self) -> str:
        """The file's path, also after its folder has been renamed."""
        if not self.closed:
            self._path = current_path(self.fileno(), self._path) or self._path
        return str(self._path)

    @property
    def closed(self) -> bool:
        """Whether the file is closed."""
        return self._file.closed

    def fileno(self) -> int:
        """The file's descriptor."""
        return self._file.fileno()

    def write(self, text: str) -> int:
        """Buffer ``text`` until the next ``flush``."""
        if self.closed:
            raise ValueError(f"{self._path} is closed.")
        self._waiting += text.encode(self.encoding)
        return len(text)

    def seek(self, offset: int) -> None:
        """Go back to the start, so that what is written next replaces the log."""
        if offset != 0:
            raise io.UnsupportedOperation("A log is only appended to, or written anew.")
        if not self._is_rewriting:
            self._waiting[:0] = self._bytes_on_disk()
            self._is_rewriting = True

    def readlines(self) -> list[str]:
        """After ``seek(0)``, remove and return every line, so that the caller can write them again."""
        lines = io.StringIO(self._waiting.decode(self.encoding, "replace"), newline=None).readlines()
        self._waiting.clear()
        return lines

    def _bytes_on_disk(self) -> bytes:
        self._file.seek(0)
        return os.read(self.fileno(), os.fstat(self.fileno()).st_size)

    def flush(self) -> None:
        """Write the buffered text. Of several failures in a row, only the first gives a warning."""
        if self._has_failed:
            with suppress(OSError):
                self._write_waiting()
        else:
            with warning_if_unwritten(str(self._path)):
                self._write_waiting()
        self._has_failed = bool(self._waiting)

    def _write_waiting(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        try:
            if self._is_rewriting:
                # The file is extended first, so that a full disk leaves the old rows as they were.
                self._write_all(self._waiting[size:])
                self._file.seek(0)
            self._write_all(self._waiting)
        except OSError:
            with suppress(OSError):
                self._file.truncate(size)
            raise
        self._waiting.clear()
        self._is_rewriting = False

    def _write_all(self, content: bytearray) -> None:
        written = 0
        while written < len(content):
            written += self._file.write(content[written:])

    def truncate(self, size: int) -> None:
        """Drop all that came after the first ``size`` bytes."""
        self._waiting.clear()
        self._file.truncate(size)

    def sync(self) -> None:
        """Flush, and sync the file to the disk if the disk allows it."""
        self.flush()
        with suppress(OSError):
            os.fsync(self.fileno())

    def close(self) -> None:
        """Try once more to write the buffered text, and close the file."""
        if not self.closed:
            self.flush()
            self._file.close()
