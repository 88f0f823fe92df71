"""The memory that the trainer and its env workers share. It has no name, so nothing of it outlasts them."""

import math
import mmap
import os
import tempfile
from collections.abc import Hashable, Mapping

import numpy as np

Layout = Mapping[Hashable, tuple[tuple[int, ...], np.dtype]]
"""The batch's shape and dtype for each key of the observations."""

_CACHE_LINE = 64


def open_nameless_file() -> int:
    """Create an empty file without a name, and return its descriptor. On Linux it lives in memory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("sb3_ext")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedBatches:
    """Views of a file that holds a flag, and then every env's newest observation. The file may be closed afterwards."""

    def __init__(self, file: int, layout: Layout) -> None:
        starts = {}
        size = _CACHE_LINE
        for key, (shape, dtype) in layout.items():
            starts[key] = size
            size += math.ceil(math.prod(shape) * dtype.itemsize / _CACHE_LINE) * _CACHE_LINE
        if os.fstat(file).st_size < size:
            os.ftruncate(file, size)
        self._memory = mmap.mmap(file, size)
        self.observations = {
            key: np.ndarray(shape, dtype, self._memory, starts[key]) for key, (shape, dtype) in layout.items()
        }

    def rows(self, envs: slice) -> dict[Hashable, np.ndarray]:
        """Views of the observations of some envs."""
        return {key: batch[envs] for key, batch in self.observations.items()}

    @property
    def is_step_near(self) -> bool:
        """Whether the trainer expects to ask for a step at once, so that waiting awake pays. It is only a hint."""
        return self._memory[0] == 1

    @is_step_near.setter
    def is_step_near(self, is_near: bool) -> None:
        """A hint that the trainer will ask for the next step at once, so that workers should spin rather than sleep."""
        self._memory[0] = is_near
