"""The matrix products of an MLP, each on blocks of rows.

The batch is cut into blocks of ``LANES`` rows, and the scratch arrays have the shape ``(blocks, units, LANES)``:
one vector holds one unit's value for a whole block, and ``units`` runs over the inputs and then every layer.
A row's result therefore never depends on the size of its batch, or on its index in the batch.

Loops take ``TILE`` units at a time. Past the end of a layer they repeat its last unit and drop the result, so that layers
of any width share one code path.
"""

import numpy as np

from sb3_ext.nn.kernels.jit import cpu_has, helper, kernel
from sb3_ext.nn.kernels.native import stack_floats
from sb3_ext.nn.kernels.parts import share_of
from sb3_ext.nn.kernels.simd import LANES, Vector, broadcast, load, splat, store, total, transpose, where_less

# Six sums, one input and one weight take 15 of AVX2's 16 registers, and 29 of NEON's 32. AVX-512 needs eight sums to keep
# its two multipliers busy. The helpers below are written for eight, and the compiler drops those that are never read.
TILE = 8 if cpu_has("avx512f") else 6
BLOCKS_IN_CACHE = 16  # This many blocks of LANES inputs take 16 KiB, and stay in the first-level cache.
_TRANSPOSED_SIZE = (1 + BLOCKS_IN_CACHE * LANES) * LANES
_NARROW = 4  # Up to this many rows or columns of a weight would leave most of a tile idle.

_Tile = tuple[Vector, ...]


@helper
def _zeros() -> _Tile:
    zero = splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@helper
def _tile_starts(first: int, step: int, n_left: int) -> tuple[int, ...]:
    """One offset for each sum, ``step`` apart. After the first ``n_left``, the last offset repeats."""
    last = first + (n_left - 1) * step
    return (
        first,
        min(first + step, last),
        min(first + 2 * step, last),
        min(first + 3 * step, last),
        min(first + 4 * step, last),
        min(first + 5 * step, last),
        min(first + 6 * step, last),
        min(first + 7 * step, last),
    )


@helper
def _accumulate(sums: _Tile, scalars: np.ndarray, starts: tuple[int, ...], offset: int, x: Vector) -> _Tile:
    """Add ``scalars.flat[start + offset] * x`` to each sum."""
    return (
        sums[0] + broadcast(scalars, starts[0] + offset) * x,
        sums[1] + broadcast(scalars, starts[1] + offset) * x,
        sums[2] + broadcast(scalars, starts[2] + offset) * x,
        sums[3] + broadcast(scalars, starts[3] + offset) * x,
        sums[4] + broadcast(scalars, starts[4] + offset) * x,
        sums[5] + broadcast(scalars, starts[5] + offset) * x,
        sums[6] + broadcast(scalars, starts[6] + offset) * x,
        sums[7] + broadcast(scalars, starts[7] + offset) * x,
    )


@helper
def linear(params: np.ndarray, layer: np.record, values: np.ndarray, block: int, floor: float) -> None:
    """``max(W x + b, floor)`` for the block that starts at the offset ``block`` of ``values``."""
    n_in = layer.n_in
    n_out = layer.n_out
    bias = layer.bias
    source = block + layer.source * LANES
    target = block + layer.target * LANES
    for first in range(0, n_out, TILE):
        starts = _tile_starts(layer.weight + first * n_in, n_in, n_out - first)
        sums = _zeros()
        for k in range(n_in):
            sums = _accumulate(sums, params, starts, k, load(values, source + k * LANES))
        for i in range(TILE):
            if first + i < n_out:
                result = sums[:TILE][i] + broadcast(params, bias + first + i)
                store(values, target + (first + i) * LANES, where_less(result, floor, floor, result))


@helper
def linear_transposed(params: np.ndarray, layer: np.record, deltas: np.ndarray, block: int, first_input: int) -> None:
    """Back-propagate ``deltas`` through the layer, to its inputs from ``first_input`` on.

    Sibling layers, which read the same units, must be called last to first: the last writes the gradient and the others add.
    """
    n_in = layer.n_in
    n_out = layer.n_out
    is_added = layer.has_later_sibling
    source = block + layer.source * LANES
    target = block + layer.target * LANES
    for first in range(first_input, n_in, TILE):
        starts = _tile_starts(layer.weight + first, 1, n_in - first)
        sums = _zeros()
        for k in range(n_out):
            sums = _accumulate(sums, params, starts, k * n_in, load(deltas, target + k * LANES))
        for i in range(TILE):
            if first + i < n_in:
                at = source + (first + i) * LANES
                store(deltas, at, sums[:TILE][i] + load(deltas, at) if is_added else sums[:TILE][i])


@helper
def _write_lanes(array: np.ndarray, at: int, vector: Vector, n_lanes: int, is_added: bool, spare: np.ndarray) -> None:
    if n_lanes == LANES:
        store(array, at, load(array, at) + vector if is_added else vector)
    else:
        store(spare, 0, vector)
        for lane in range(n_lanes):
            array[at + lane] = array[at + lane] + spare[lane] if is_added else spare[lane]


@helper
def _tiled_gradient(
    layer: np.record, column: int, first_block: int, n_blocks: int, rows: np.ndarray, deltas: np.ndarray, gradient: np.ndarray
) -> None:
    """The gradient of up to ``LANES`` weight columns. ``rows`` holds a spare vector, and then one vector of inputs a row."""
    n_in = layer.n_in
    n_out = layer.n_out
    size = deltas.shape[1] * LANES
    n_lanes = min(LANES, n_in - column)
    corner = layer.weight + column
    for first in range(0, n_out, TILE):
        starts = _tile_starts(first_block * size + (layer.target + first) * LANES, LANES, n_out - first)
        sums = _zeros()
        for block in range(n_blocks):
            for lane in range(LANES):
                sums = _accumulate(sums, deltas, starts, block * size + lane, load(rows, (1 + block * LANES + lane) * LANES))
        for i in range(TILE):
            if first + i < n_out:
                _write_lanes(gradient, corner + (first + i) * n_in, sums[:TILE][i], n_lanes, first_block > 0, rows)


@helper
def bias_gradient(
    layer: np.record, first_unit: int, end_unit: int, n_blocks: int, deltas: np.ndarray, gradient: np.ndarray
) -> None:
    """The bias gradient of the units from ``first_unit`` to ``end_unit``: their ``deltas``, summed over the batch."""
    size = deltas.shape[1] * LANES
    for unit in range(first_unit, end_unit):
        lanes = splat(0.0)
        for block in range(n_blocks):
            lanes += load(deltas, block * size + (layer.target + unit) * LANES)
        gradient[layer.bias + unit] = total(lanes)


@helper
def _narrow_gradient(
    layer: np.record,
    first_column: int,
    n_blocks: int,
    values: np.ndarray,
    deltas: np.ndarray,
    gradient: np.ndarray,
    part: int,
    n_parts: int,
) -> None:
    """The gradient of the bias, and of the weight's columns from ``first_column`` on, one entry at a time."""
    size = deltas.shape[1] * LANES
    first_unit, end_unit = share_of(layer.n_out, part, n_parts)
    bias_gradient(layer, first_unit, end_unit, n_blocks, deltas, gradient)
    end_column = layer.n_in
    if layer.n_out <= _NARROW:  # There are too few units to share, so the parts share the columns.
        first_column, end_column = share_of(layer.n_in, part, n_parts)
        first_unit = 0
        end_unit = layer.n_out
    for unit in range(first_unit, end_unit):
        target = (layer.target + unit) * LANES
        for column in range(first_column, end_column):
            source = (layer.source + column) * LANES
            lanes = splat(0.0)
            for block in range(n_blocks):
                lanes += load(deltas, block * size + target) * load(values, block * size + source)
            gradient[layer.weight + unit * layer.n_in + column] = total(lanes)


@kernel
def weight_gradient(
    layers: np.ndarray, n_rows: int, values: np.ndarray, deltas: np.ndarray, gradient: np.ndarray, part: int, n_parts: int
) -> None:
    """Each layer's weight and bias gradient, summed over the batch. Parts divide the weights, so no sum is split."""
    rows = stack_floats(_TRANSPOSED_SIZE)
    size = values.shape[1] * LANES
    n_blocks = (n_rows + LANES - 1) // LANES
    for layer in layers:
        n_tiled = layer.n_in
        if layer.n_out <= _NARROW or n_rows == 0:
            n_tiled = 0
        elif n_tiled % LANES <= _NARROW:
            n_tiled -= n_tiled % LANES
        first_vector, end_vector = share_of((n_tiled + LANES - 1) // LANES, part, n_parts)
        for first_block in range(0, n_blocks, BLOCKS_IN_CACHE):
            count = min(BLOCKS_IN_CACHE, n_blocks - first_block)
            for column in range(first_vector * LANES, end_vector * LANES, LANES):
                for block in range(count):
                    at = (first_block + block) * size + (layer.source + column) * LANES
                    transpose(rows, (1 + block * LANES) * LANES, values, at, layer.n_in - column)
                _tiled_gradient(layer, column, first_block, count, rows, deltas, gradient)
        _narrow_gradient(layer, n_tiled, n_blocks, values, deltas, gradient, part, n_parts)
