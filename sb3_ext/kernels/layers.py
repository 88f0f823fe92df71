"""The matrix products of an MLP, each on blocks of rows.

The batch is cut into blocks of ``LANES`` rows, and the scratch arrays have the shape ``(blocks, units, LANES)``:
one vector holds one unit's value for a whole block, and ``units`` runs over the inputs and then every layer.
A row's result therefore never depends on the size of its batch, or on its place in it.

Loops take several units at a time. Past the end of a layer they repeat its last unit, which rewrites the same
value, so that layers of any width share one code path.
"""

import numpy as np

from sb3_ext.kernels.jit import helper, kernel
from sb3_ext.kernels.simd import LANES, Vector, broadcast, load, splat, store, total, transpose

BLOCKS_IN_CACHE = 16  # This many blocks of LANES inputs take 16 KiB, and stay in the first-level cache.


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
def linear(params: np.ndarray, layer: np.record, values: np.ndarray, block: int) -> None:
    """One layer on the block that starts at the offset ``block`` of ``values``."""
    n_in = layer.n_in
    last = layer.n_out - 1
    weight = layer.weight
    bias = layer.bias
    target = block + layer.target * LANES
    for i in range(0, last + 1, 4):
        j = min(i + 1, last)
        k = min(i + 2, last)
        m = min(i + 3, last)
        starts = (weight + i * n_in, weight + j * n_in, weight + k * n_in, weight + m * n_in)
        a, b, c, d = _mix_four(params, starts, 1, values, block + layer.source * LANES, n_in)
        store(values, target + i * LANES, a + broadcast(params, bias + i))
        store(values, target + j * LANES, b + broadcast(params, bias + j))
        store(values, target + k * LANES, c + broadcast(params, bias + k))
        store(values, target + m * LANES, d + broadcast(params, bias + m))


@helper
def linear_transposed(params: np.ndarray, layer: np.record, deltas: np.ndarray, block: int, first: int) -> None:
    """The same backwards, for the inputs from ``first`` on. Layers that read the same units must come last to first."""
    last = layer.n_in - 1
    weight = layer.weight
    source = block + layer.source * LANES
    for i in range(first, last + 1, 4):
        j = min(i + 1, last)
        k = min(i + 2, last)
        m = min(i + 3, last)
        starts = (weight + i, weight + j, weight + k, weight + m)
        a, b, c, d = _mix_four(params, starts, last + 1, deltas, block + layer.target * LANES, layer.n_out)
        if layer.has_later_sibling:
            a += load(deltas, source + i * LANES)
            b += load(deltas, source + j * LANES)
            c += load(deltas, source + k * LANES)
            d += load(deltas, source + m * LANES)
        store(deltas, source + i * LANES, a)
        store(deltas, source + j * LANES, b)
        store(deltas, source + k * LANES, c)
        store(deltas, source + m * LANES, d)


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
    layer: np.record, column: int, rows: np.ndarray, n_blocks: int, deltas: np.ndarray, at: int, gradient: np.ndarray
) -> None:
    """For up to ``LANES`` columns of the weight. Their inputs are in ``rows``, a vector each, after a spare one."""
    n_in = layer.n_in
    n_out = layer.n_out
    size = deltas.shape[1] * LANES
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
                _add_lanes(gradient, layer.weight + (i + offset) * n_in + column, vector, n_lanes, rows)


@kernel
def weight_gradient(
    layers: np.ndarray, n_rows: int, values: np.ndarray, deltas: np.ndarray, rows: np.ndarray, gradient: np.ndarray
) -> None:
    """Each layer's ``deltas`` times the ``values`` that it read, summed over the batch. ``rows`` is scratch."""
    size = values.shape[1] * LANES
    n_blocks = (n_rows + LANES - 1) // LANES
    for layer in layers:
        outputs = layer.target * LANES
        for unit in range(layer.n_out):
            lanes = splat(0.0)
            for block in range(n_blocks):
                lanes += load(deltas, block * size + outputs + unit * LANES)
            gradient[layer.bias + unit] = total(lanes)
        gradient[layer.weight : layer.weight + layer.n_out * layer.n_in] = 0.0
        for first in range(0, n_blocks, BLOCKS_IN_CACHE):
            count = min(BLOCKS_IN_CACHE, n_blocks - first)
            for column in range(0, layer.n_in, LANES):
                for block in range(count):
                    at = (first + block) * size + (layer.source + column) * LANES
                    transpose(rows, (1 + block * LANES) * LANES, values, at, layer.n_in - column)
                _add_column_gradients(layer, column, rows, count, deltas, first * size + outputs, gradient)
