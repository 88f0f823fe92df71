"""Operations that serve both one observation in NumPy, for playing, and a batch in torch, for export."""

from typing import TypeVar

import numpy as np
import torch as th

Array = TypeVar("Array", np.ndarray, th.Tensor)


def joined(*parts: Array) -> Array:
    """Concatenate along the last axis."""
    first = parts[0]
    return th.cat(parts, dim=-1) if isinstance(first, th.Tensor) else np.concatenate(parts, axis=-1)


def total(vectors: Array) -> Array:
    """The sum over the last axis, which is kept with size 1."""
    return vectors.sum(-1)[..., None]


def length(vectors: Array) -> Array:
    """The Euclidean norm over the last axis, which is kept with size 1."""
    return total(vectors * vectors) ** 0.5


def as_float32(values: Array) -> Array:
    """Cast a tensor to float32, since ONNX Runtime lacks some float64 operations. A NumPy array is returned unchanged."""
    return values.float() if isinstance(values, th.Tensor) else values


def on_two_scales(metres: Array) -> Array:
    """Squash distances by tanh on two scales: a coarse one for crossing the table, and a fine one for the last centimetres."""
    if isinstance(metres, th.Tensor):
        return joined(5 * metres, 25 * metres).tanh()
    return np.tanh(joined(5 * metres, 25 * metres))


def sine_and_cosine(angles: Array) -> Array:
    """The sines and the cosines, concatenated along the last axis."""
    if isinstance(angles, th.Tensor):
        return joined(angles.sin(), angles.cos())
    return joined(np.sin(angles), np.cos(angles))
