"""Coping with disks that fill up or cannot sync, and with folders that are renamed during a run."""

import errno
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_LONGEST_MACOS_PATH = 1024


def sync_file(descriptor: int) -> None:
    """Flush a file to the disk, where the file system can. Network and FUSE mounts may not."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_folder(folder: Path) -> None:
    """Flush a rename to the disk, if the system allows it. The file is whole and in place either way."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def warning_if_unwritten(what: str) -> Iterator[None]:
    """Turn a failure to write something that a run can do without into a warning."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"{what} could not be written ({error.strerror or error}). Training goes on.", stacklevel=1)


def current_path(descriptor: int, last_known: Path) -> Path | None:
    """Where an open file or folder is now, or ``None`` if it has been removed or cannot be traced."""
    if _is_at(descriptor, last_known):
        return last_known
    try:
        path = _traced_path(descriptor)
    except OSError:
        return None
    return path if _is_at(descriptor, path) else None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _traced_path(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        padded = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_MACOS_PATH))
        return Path(os.fsdecode(padded.rstrip(b"\0")))
    return Path(os.readlink(f"/proc/self/fd/{descriptor}"))


class TrackedFolder:
    """A folder whose path follows it when it is renamed, just as the files that are open in it do."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self._path,)  # A descriptor means nothing to a copy.

    def create(self) -> None:
        """Make the folder if it is missing, and follow it from now on."""
        self._path.mkdir(parents=True, exist_ok=True)
        self._descriptor = None
        # Windows cannot open a folder, but neither can it rename one while files are open in it.
        with suppress(OSError):
            self._descriptor = os.open(self._path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    @property
    def path(self) -> Path:
        """The folder's current path. This warns if the folder was renamed, or was removed and has to be made again."""
        if self._descriptor is None:
            return self._path
        found = current_path(self._descriptor, self._path)
        if found is None:
            warnings.warn(
                f"{self._path} was removed or moved to another disk while the run was writing to it. It is made again, "
                "without the earlier logs and checkpoints.",
                stacklevel=1,
            )
            self.create()
        elif found != self._path:
            warnings.warn(f"{self._path} was renamed, so the run goes on in {found}.", stacklevel=1)
            self._path = found
        return self._path
