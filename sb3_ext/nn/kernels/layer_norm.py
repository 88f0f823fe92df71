"""``LayerNorm`` on the units of one block of rows.

``norms`` keeps what the backward pass needs. From the offset ``layer.kept``, a block's row holds one vector of inverse
standard deviations, then the normalised units, and then the gradient at the norm's outputs.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel
from sb3_ext.nn.kernels.parts import share_of
from sb3_ext.nn.kernels.simd import LANES, broadcast, load, splat, store, total

ABSENT = -1
"""The offset of something that a layer does not have."""


class Norm(NamedTuple):
    """A ``LayerNorm``'s epsilon, and the offsets of its weight (``gain``) and its bias (``shift``) in the flat array."""

    epsilon: float = 1e-5
    gain: int = ABSENT
    shift: int = ABSENT


def kept_size(n_units: int) -> int:
    """How many floats of a block's row of ``norms`` one layer takes."""
    return (1 + 2 * n_units) * LANES


@helper
def normalise(params: np.ndarray, layer: np.record, values: np.ndarray, first: int, kept: np.ndarray) -> None:
    """Apply the layer's ``LayerNorm`` to ``values`` in place, from the offset ``first``."""
    n_units = layer.n_out
    at = layer.kept
    share = np.float32(1.0 / n_units)
    mean = splat(0.0)
    for unit in range(n_units):
        mean += share * load(values, first + unit * LANES)
    variance = splat(0.0)
    for unit in range(n_units):
        centred = load(values, first + unit * LANES) - mean
        variance += share * centred * centred
    store(kept, at, variance)
    for lane in range(LANES):
        kept[at + lane] = 1.0 / math.sqrt(kept[at + lane] + layer.epsilon)
    for unit in range(n_units):
        result = (load(values, first + unit * LANES) - mean) * load(kept, at)
        store(kept, at + (1 + unit) * LANES, result)
        if layer.gain != ABSENT:
            result = result * broadcast(params, layer.gain + unit)
        if layer.shift != ABSENT:
            result += broadcast(params, layer.shift + unit)
        store(values, first + unit * LANES, result)


@helper
def normalise_backward(params: np.ndarray, layer: np.record, deltas: np.ndarray, first: int, kept: np.ndarray) -> None:
    """Turn the gradient at the results of ``normalise`` into that at its inputs."""
    n_units = layer.n_out
    normalised = layer.kept + LANES
    share = np.float32(1.0 / n_units)
    mean = splat(0.0)
    along = splat(0.0)
    for unit in range(n_units):
        delta = load(deltas, first + unit * LANES)
        store(kept, normalised + (n_units + unit) * LANES, delta)
        if layer.gain != ABSENT:
            delta = delta * broadcast(params, layer.gain + unit)
            store(deltas, first + unit * LANES, delta)
        part = share * delta
        mean += part
        along += part * load(kept, normalised + unit * LANES)
    inverse_deviation = load(kept, layer.kept)
    for unit in range(n_units):
        delta = load(deltas, first + unit * LANES) - mean - along * load(kept, normalised + unit * LANES)
        store(deltas, first + unit * LANES, delta * inverse_deviation)


@kernel
def gain_gradient(layers: np.ndarray, n_rows: int, norms: np.ndarray, gradient: np.ndarray, part: int, n_parts: int) -> None:
    """The gradient of every ``LayerNorm``'s gains and bias, after ``normalise_backward``."""
    for layer in layers:
        if layer.gain == ABSENT and layer.shift == ABSENT:
            continue
        first_unit, end_unit = share_of(layer.n_out, part, n_parts)
        for unit in range(first_unit, end_unit):
            d_gain = splat(0.0)
            d_shift = splat(0.0)
            for block in range((n_rows + LANES - 1) // LANES):
                at = block * norms.shape[1] + layer.kept + (1 + unit) * LANES
                delta = load(norms, at + layer.n_out * LANES)
                d_gain += delta * load(norms, at)
                d_shift += delta
            if layer.gain != ABSENT:
                gradient[layer.gain + unit] = total(d_gain)
            if layer.shift != ABSENT:
                gradient[layer.shift + unit] = total(d_shift)
