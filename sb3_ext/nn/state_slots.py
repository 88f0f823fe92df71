"""What an exported policy carries from step to step, as one tensor whose zeros begin an episode."""

import math

import torch as th


class StateSlots:
    """Each part of a graph reads its share of the state, and writes the next one. They write in the order in which they read.

    :param state: ``(batch, size)``. With ``None`` every part reads zeros, so that a first pass can find the size.
    :param like: Any tensor with a row for each of the batch.
    """

    def __init__(self, state: th.Tensor | None, like: th.Tensor) -> None:
        self.n_rows = like.shape[0]
        self._state = state
        self._n_read = 0
        self._written: list[th.Tensor] = []

    def read(self, *shape: int) -> th.Tensor:
        """``(batch, *shape)``, in float32."""
        if self._state is None:
            return th.zeros(self.n_rows, *shape)
        start = self._n_read
        self._n_read += math.prod(shape)
        return self._state[:, start : self._n_read].reshape(self.n_rows, *shape)

    def write(self, *values: th.Tensor) -> None:
        self._written += [value.float().reshape(self.n_rows, -1) for value in values]

    def next_state(self) -> th.Tensor | None:
        """All that was written, if anything was."""
        return th.cat(self._written, dim=1) if self._written else None
