"""The layers of an MLP, each on blocks of rows.

The batch is cut into blocks of ``LANES`` rows, and the scratch arrays have the shape ``(blocks, units, LANES)``:
one vector holds one unit's value for a whole block, and ``units`` runs over the inputs and then every layer.
A row's result therefore never depends on the size of its batch, or on its place in it.

Loops take several units at a time. Past the end of a layer they repeat its last unit, which rewrites the same
value, so that layers of any width share one code path.
"""

import math

import numpy as np

from sb3_ext.kernels.jit import helper, kernel
from sb3_ext.kernels.simd import LANES, Vector, broadcast, load, splat, store, total, transpose, where_less

TANH = -1.0
"""The ``slope`` that stands for tanh. Any other is a LeakyReLU's negative slope, and 0 is ReLU."""

NORM_EPSILON = 1e-5
BLOCKS_IN_CACHE = 16  # This many blocks of LANES inputs take 16 KiB, and stay in the first-level cache.


@helper
def _tanh(x: Vector) -> Vector:
    # A minimax fit of tanh(x) / x on [0, 9], good to 2e-8 before rounding. Beyond 9, tanh is 1 in float32.
    x = where_less(x, -9.0, -9.0, x)
    x = where_less(9.0, x, 9.0, x)
    s = x * x
    numerator = (((1.34198283e-08 * s + 2.0661267e-05) * s + 0.00349899634) * s + 0.133839805) * s + 1.0
    denominator = (((7.80473195e-07 * s + 0.000329103881) * s + 0.0258902074) * s + 0.46717302) * s + 1.0
    return x * numerator / denominator


@helper
def _mix_four(
    params: np.ndarray, starts: tuple[int, ...], stride: int, source: np.ndarray, at: int, n_terms: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """For each of four ``starts``, the sum over k of ``params[start + k * stride]`` times the k-th vector from ``at``."""
    a = b = c = d = splat(0.0)
    for k in range(n_terms):
        x = load(source, at + k * LANES)
        a += broadcast(params, starts[0] + k * stride) * x
        b += broadcast(params, starts[1] + k * stride) * x
        c += broadcast(params, starts[2] + k * stride) * x
        d += broadcast(params, starts[3] + k * stride) * x
    return a, b, c, d


@helper
def linear(params: np.ndarray, layer: np.ndarray, values: np.ndarray, source: int, target: int) -> None:
    """One layer on one block, from the offset ``source`` of ``values`` to ``target``."""
    n_in, n_out, weight, bias = layer[0], layer[1], layer[2], layer[3]
    for i in range(0, n_out, 4):
        j, k, m = min(i + 1, n_out - 1), min(i + 2, n_out - 1), min(i + 3, n_out - 1)
        starts = (weight + i * n_in, weight + j * n_in, weight + k * n_in, weight + m * n_in)
        a, b, c, d = _mix_four(params, starts, 1, values, source, n_in)
        store(values, target + i * LANES, a + broadcast(params, bias + i))
        store(values, target + j * LANES, b + broadcast(params, bias + j))
        store(values, target + k * LANES, c + broadcast(params, bias + k))
        store(values, target + m * LANES, d + broadcast(params, bias + m))


@helper
def linear_transposed(params: np.ndarray, layer: np.ndarray, deltas: np.ndarray, source: int, target: int, first: int) -> None:
    """The same backwards, for the inputs from ``first`` on."""
    n_in, n_out, weight = layer[0], layer[1], layer[2]
    for i in range(first, n_in, 4):
        j, k, m = min(i + 1, n_in - 1), min(i + 2, n_in - 1), min(i + 3, n_in - 1)
        a, b, c, d = _mix_four(params, (weight + i, weight + j, weight + k, weight + m), n_in, deltas, source, n_out)
        store(deltas, target + i * LANES, a)
        store(deltas, target + j * LANES, b)
        store(deltas, target + k * LANES, c)
        store(deltas, target + m * LANES, d)


@helper
def activate(values: np.ndarray, first: int, n_units: int, slope: float) -> None:
    """In place, from the offset ``first``."""
    for unit in range(n_units):
        x = load(values, first + unit * LANES)
        store(values, first + unit * LANES, _tanh(x) if slope == TANH else where_less(x, 0.0, slope * x, x))


@helper
def activation_slope(y: Vector, slope: float) -> Vector:
    """The activation's derivative, from its output."""
    return 1.0 - y * y if slope == TANH else where_less(0.0, y, 1.0, slope)


@helper
def normalise(values: np.ndarray, first: int, n_units: int, kept: np.ndarray, at: int) -> None:
    """``LayerNorm`` without gains, in place. From ``at``, ``kept`` gets one over the deviation and then the results."""
    share, mean, variance = np.float32(1.0 / n_units), splat(0.0), splat(0.0)
    for unit in range(n_units):
        mean += share * load(values, first + unit * LANES)
    for unit in range(n_units):
        centred = load(values, first + unit * LANES) - mean
        variance += share * centred * centred
    store(kept, at, variance)
    for lane in range(LANES):
        kept[at + lane] = 1.0 / math.sqrt(kept[at + lane] + NORM_EPSILON)
    for unit in range(n_units):
        normalised = (load(values, first + unit * LANES) - mean) * load(kept, at)
        store(values, first + unit * LANES, normalised)
        store(kept, at + (1 + unit) * LANES, normalised)


@helper
def normalise_backward(deltas: np.ndarray, first: int, n_units: int, kept: np.ndarray, at: int) -> None:
    """Turn the gradient at the results of ``normalise`` into that at its inputs."""
    share, mean, along = np.float32(1.0 / n_units), splat(0.0), splat(0.0)
    for unit in range(n_units):
        delta = share * load(deltas, first + unit * LANES)
        mean += delta
        along += delta * load(kept, at + (1 + unit) * LANES)
    for unit in range(n_units):
        delta = load(deltas, first + unit * LANES) - mean - along * load(kept, at + (1 + unit) * LANES)
        store(deltas, first + unit * LANES, delta * load(kept, at))


@helper
def _add_lanes(array: np.ndarray, at: int, vector: Vector, n_lanes: int, spare: np.ndarray) -> None:
    if n_lanes == LANES:
        store(array, at, load(array, at) + vector)
    else:
        store(spare, 0, vector)
        for lane in range(n_lanes):
            array[at + lane] += spare[lane]


@helper
def _add_column_gradients(
    layer: np.ndarray, column: int, rows: np.ndarray, n_blocks: int, deltas: np.ndarray, at: int, gradient: np.ndarray
) -> None:
    """For up to ``LANES`` columns of the weight. Their inputs are in ``rows``, a vector each, after a spare one."""
    n_in, n_out, size = layer[0], layer[1], deltas.shape[1] * LANES
    n_lanes = min(LANES, n_in - column)
    for i in range(0, n_out, 4):
        j, k, m = min(i + 1, n_out - 1), min(i + 2, n_out - 1), min(i + 3, n_out - 1)
        a = b = c = d = splat(0.0)
        for block in range(n_blocks):
            start = at + block * size
            starts = (start + i * LANES, start + j * LANES, start + k * LANES, start + m * LANES)
            sums = _mix_four(deltas, starts, 1, rows, (1 + block * LANES) * LANES, LANES)
            a, b, c, d = a + sums[0], b + sums[1], c + sums[2], d + sums[3]
        for offset, vector in enumerate((a, b, c, d)):
            if i + offset < n_out:
                _add_lanes(gradient, layer[2] + (i + offset) * n_in + column, vector, n_lanes, rows)


@kernel
def weight_gradient(
    layers: np.ndarray, n_rows: int, values: np.ndarray, deltas: np.ndarray, rows: np.ndarray, gradient: np.ndarray
) -> None:
    """Each layer's ``deltas`` times the ``values`` that it read, summed over the batch. ``rows`` is scratch."""
    size, n_blocks, inputs = values.shape[1] * LANES, (n_rows + LANES - 1) // LANES, 0
    for depth in range(len(layers)):
        n_in, n_out, weight, bias = layers[depth, 0], layers[depth, 1], layers[depth, 2], layers[depth, 3]
        outputs = inputs + n_in * LANES
        for unit in range(n_out):
            lanes = splat(0.0)
            for block in range(n_blocks):
                lanes += load(deltas, block * size + outputs + unit * LANES)
            gradient[bias + unit] = total(lanes)
        gradient[weight : weight + n_out * n_in] = 0.0
        for first in range(0, n_blocks, BLOCKS_IN_CACHE):
            count = min(BLOCKS_IN_CACHE, n_blocks - first)
            for column in range(0, n_in, LANES):
                for block in range(count):
                    at = (first + block) * size + inputs + column * LANES
                    transpose(rows, (1 + block * LANES) * LANES, values, at, n_in - column)
                _add_column_gradients(layers[depth], column, rows, count, deltas, first * size + outputs, gradient)
        inputs = outputs
