"""Messages on a pipe, framed as ``multiprocessing.connection.Connection`` frames them.

After a simulator's step the caches are cold, and that class takes four times as long.
"""

import os

_HEADER_SIZE = 4
_FIRST_READ = 4096


def write_message(file: int, message: bytes) -> None:
    """Its length, and then its bytes."""
    framed = len(message).to_bytes(_HEADER_SIZE, signed=True) + message
    n_written = os.write(file, framed)
    while n_written < len(framed):
        n_written += os.write(file, memoryview(framed)[n_written:])


def read_message(file: int) -> bytes:
    """The only message in the pipe, which holds when each side waits for the other's. ``EOFError`` if the pipe has closed."""
    start = _read_some(file, _FIRST_READ)
    while len(start) < _HEADER_SIZE:
        start += _read_some(file, _FIRST_READ)
    parts = [start[_HEADER_SIZE:]]
    n_missing = int.from_bytes(start[:_HEADER_SIZE]) - len(parts[0])
    while n_missing > 0:
        parts.append(_read_some(file, min(n_missing, 2**16)))
        n_missing -= len(parts[-1])
    return b"".join(parts)


def _read_some(file: int, most: int) -> bytes:
    data = os.read(file, most)
    if not data:
        raise EOFError
    return data
