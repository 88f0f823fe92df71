"""Operations that serve both one observation in NumPy, for playing, and a batch in torch, for export."""

from typing import TypeVar

import numpy as np
import torch as th

Array = TypeVar("Array", np.ndarray, th.Tensor)


def joined(*parts: Array) -> Array:
    """Along the last axis."""
    first = parts[0]
    return th.cat(parts, dim=-1) if isinstance(first, th.Tensor) else np.concatenate(parts, axis=-1)


def total(vectors: Array) -> Array:
    """The sum over the last axis, which stays with a size of 1."""
    return vectors.sum(-1)[..., None]


def length(vectors: Array) -> Array:
    """The same for the Euclidean norm."""
    return total(vectors * vectors) ** 0.5


def as_float32(values: Array) -> Array:
    """Tensors in float32, since ONNX Runtime lacks some functions of doubles."""
    return values.float() if isinstance(values, th.Tensor) else values


def on_two_scales(metres: Array) -> Array:
    """Distances as a network can read them: once for crossing the table, and once for the last centimetres."""
    if isinstance(metres, th.Tensor):
        return joined(5 * metres, 25 * metres).tanh()
    return np.tanh(joined(5 * metres, 25 * metres))


def sine_and_cosine(angles: Array) -> Array:
    """Side by side."""
    if isinstance(angles, th.Tensor):
        return joined(angles.sin(), angles.cos())
    return joined(np.sin(angles), np.cos(angles))
