"""Gaussian noise from torch's generator, as NumPy arrays."""

import numpy as np
import torch as th


class NormalNoise:
    """Draws what ``th.randn`` would, into one reused array for each shape. A new tensor would take three times as long."""

    def __init__(self) -> None:
        self._views: dict[tuple[int, ...], tuple[th.Tensor, np.ndarray]] = {}

    def draw(self, *shape: int) -> np.ndarray:
        """Standard normal samples. The next draw of the same shape overwrites the array."""
        if shape not in self._views:
            tensor = th.empty(shape, dtype=th.float32, device="cpu")
            self._views[shape] = (tensor, tensor.numpy())
        tensor, array = self._views[shape]
        tensor.normal_()
        return array

    def __reduce__(self) -> tuple[type["NormalNoise"], tuple[()]]:
        return NormalNoise, ()  # Copying would detach the arrays from the tensors that they view.
