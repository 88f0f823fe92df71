"""The state of an exported policy, such as its memory and frame stacks, as one tensor. An episode starts from zeros."""

import math

import torch as th


class StateSlots:
    """Lets each part of a graph read its slice of the state, and write the next one. Parts must write in the order they read.

    :param state: ``(batch, size)``. With ``None`` every part reads zeros, so that a first pass can find the size.
    :param like: Any tensor whose first axis is the batch.
    """

    def __init__(self, state: th.Tensor | None, like: th.Tensor) -> None:
        self.n_rows = like.shape[0]
        self._state = state
        self._n_read = 0
        self._written: list[th.Tensor] = []

    def read(self, *shape: int) -> th.Tensor:
        """The next unread slice of the state, as float32 ``(batch, *shape)``."""
        if self._state is None:
            return th.zeros(self.n_rows, *shape)
        start = self._n_read
        self._n_read += math.prod(shape)
        return self._state[:, start : self._n_read].reshape(self.n_rows, *shape)

    def write(self, *values: th.Tensor) -> None:
        self._written += [value.float().reshape(self.n_rows, -1) for value in values]

    def next_state(self) -> th.Tensor | None:
        """Everything that was written, ``(batch, size)``, or ``None`` for a stateless policy."""
        return th.cat(self._written, dim=1) if self._written else None
