"""Writing a file so that it is either whole or untouched, whenever the process dies."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file beside ``path``, flush it to the disk, and rename it."""
    path = path.resolve()  # Write through a symbolic link, as open() would.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}. Nothing was overwritten", str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # The rename itself lives in the folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
