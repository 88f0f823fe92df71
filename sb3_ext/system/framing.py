"""Messages on a pipe, framed as ``multiprocessing.connection.Connection`` frames them.

``Connection`` itself takes several times as long, since the CPU's caches are cold after a simulator's step.
"""

import os

_HEADER_SIZE = 4
_LARGEST_READ = 2**16


def write_message(file: int, message: bytes) -> None:
    """Write the message's length, and then its bytes."""
    framed = len(message).to_bytes(_HEADER_SIZE, signed=True) + message
    n_written = os.write(file, framed)
    while n_written < len(framed):
        n_written += os.write(file, memoryview(framed)[n_written:])


def read_message(file: int) -> bytes:
    """The next message. If the pipe has closed, this raises an ``EOFError``."""
    return _read_exactly(file, int.from_bytes(_read_exactly(file, _HEADER_SIZE)))


def _read_exactly(file: int, size: int) -> bytes:
    parts = []
    while size > 0:
        parts.append(read_some(file, size))
        size -= len(parts[-1])
    return b"".join(parts)


def read_some(file: int, most: int = _LARGEST_READ) -> bytes:
    """Read up to ``most`` bytes, ignoring message boundaries. If the pipe has closed, this raises an ``EOFError``."""
    data = os.read(file, min(most, _LARGEST_READ))
    if not data:
        raise EOFError
    return data
