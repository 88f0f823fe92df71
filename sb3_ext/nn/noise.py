"""Torch's normal numbers as arrays."""

import numpy as np
import torch as th


class NormalNoise:
    """Draws what ``th.randn`` would, into an array that it keeps for each shape. A new tensor takes three times as long."""

    def __init__(self) -> None:
        self._views: dict[tuple[int, ...], tuple[th.Tensor, np.ndarray]] = {}

    def draw(self, *shape: int) -> np.ndarray:
        """The next draw of this shape overwrites them."""
        if shape not in self._views:
            tensor = th.empty(shape, dtype=th.float32, device="cpu")
            self._views[shape] = (tensor, tensor.numpy())
        tensor, array = self._views[shape]
        tensor.normal_()
        return array

    def __reduce__(self) -> tuple[type["NormalNoise"], tuple[()]]:
        return NormalNoise, ()  # A copy's arrays would be no views of its tensors.
