"""Writing a file so that it is either whole or untouched, whenever the process dies."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sb3_ext.system.disk import sync_file, sync_folder


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file beside ``path``. On success, sync it to the disk and rename it to ``path``."""
    path = path.resolve()  # Write through a symbolic link, as open() would.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            sync_file(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}. Nothing was overwritten", str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_atomically(path: Path, content: bytes) -> None:
    """Write ``content`` through ``atomic_file``."""
    with atomic_file(path) as file:
        file.write(content)


def remove_partial_files(folder: Path, prefix: str = "") -> None:
    """Remove the temporary files that killed writers left, for names that start with ``prefix``. No writer may be active."""
    for path in folder.glob(f".{glob.escape(prefix)}*.partial"):
        path.unlink(missing_ok=True)
