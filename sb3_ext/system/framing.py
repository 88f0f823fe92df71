"""Messages on a pipe, framed as ``multiprocessing.connection.Connection`` frames them.

After a simulator's step the caches are cold, and that class takes several times as long.
"""

import os

_HEADER_SIZE = 4
_LARGEST_READ = 2**16


def write_message(file: int, message: bytes) -> None:
    """Its length, and then its bytes."""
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
    """Whatever bytes have come, without regard to messages."""
    data = os.read(file, min(most, _LARGEST_READ))
    if not data:
        raise EOFError
    return data
