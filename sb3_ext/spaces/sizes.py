"""The memory that a space's elements take, and the memory that the machine has."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def bytes_of(space: spaces.Space) -> int:
    """The size in bytes of one element of ``space``."""
    if isinstance(space, spaces.Dict):
        return sum(map(bytes_of, space.values()))
    return math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize


def total_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    limit = psutil.virtual_memory().total
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No such control group, or no limit.
            limit = min(limit, int(Path(path).read_text()))
    return limit


def available_memory() -> int:
    """The bytes that this process can still expect to get."""
    return min(psutil.virtual_memory().available, total_memory())
