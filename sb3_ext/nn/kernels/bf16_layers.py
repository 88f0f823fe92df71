"""The three matrix products of ``layers.py`` in bf16, for the layers whose ``packed`` offset is not ``ABSENT``.

Weights, activations and gradients are stored in float32. Each pass first packs its operands: it rounds them into strips of
tiles, as ``amx.multiply`` takes them. No rounded copy can therefore go stale. Term ``k`` of a step is paired with term
``k + LANES``, and partial tiles are padded with zeros.
"""

import numpy as np

from sb3_ext.nn.kernels.amx import DEPTH, TILE_SIZE, claim_tiles, multiply, pair, release_tiles
from sb3_ext.nn.kernels.jit import helper, kernel
from sb3_ext.nn.kernels.layers import bias_gradient
from sb3_ext.nn.kernels.native import stack_floats
from sb3_ext.nn.kernels.parts import share_of
from sb3_ext.nn.kernels.simd import (
    LANES,
    aligned_zeros,
    broadcast,
    load,
    load_first,
    store,
    store_first,
    transpose,
    where_less,
)
from sb3_ext.nn.kernels.threads import Jobs, run_divided

_SUMS_SIZE = DEPTH * LANES
_PACKING_WORK = 8  # The time to round one number, in float32 multiply-adds.


def _padded(n_terms: int) -> int:
    return -(-n_terms // DEPTH) * DEPTH


def packed_size(n_in: int, n_out: int) -> int:
    """How many float32 entries a packed weight matrix takes. Its transpose takes as many."""
    return _padded(n_in) * _padded(n_out) // 2


@helper
def _count_steps(n_terms: int) -> int:
    return (n_terms + DEPTH - 1) // DEPTH


@helper
def _pair_lanes(tile: np.ndarray, source: np.ndarray, at: int, stride: int, gap: int, n_vectors: int, n_terms: int) -> None:
    """Pack a tile from vectors, ``stride`` apart, whose lanes are terms. The next ``LANES`` terms lie ``gap`` further on."""
    for vector in range(LANES):
        start = at + vector * stride
        count = n_terms if vector < n_vectors else 0
        store(tile, vector * LANES, pair(load_first(source, start, count), load_first(source, start + gap, count - LANES)))


@helper
def _pair_vectors(tile: np.ndarray, source: np.ndarray, at: int, stride: int, n_lanes: int, n_terms: int) -> None:
    """Pack a tile from vectors, ``stride`` apart, that are one term each."""
    for term in range(LANES):
        first = load_first(source, at + term * stride, n_lanes if term < n_terms else 0)
        second = load_first(source, at + (term + LANES) * stride, n_lanes if term + LANES < n_terms else 0)
        store(tile, term * LANES, pair(first, second))


@helper
def _tile_start(n_steps: int, row: int, step: int) -> int:
    """The offset of the tile for ``row`` and ``step`` in a left operand, whose strips are contiguous."""
    return ((row // DEPTH * n_steps + step) * 2 + row // LANES % 2) * TILE_SIZE


@kernel
def _pack_weights(
    params: np.ndarray, layers: np.ndarray, packed: np.ndarray, transposed: np.ndarray, is_kept: bool, part: int, n_parts: int
) -> None:
    """Pack the weights for a forward pass. With ``is_kept``, also pack their transposes for the backward pass."""
    for layer in layers:
        n_in = layer.n_in
        n_out = layer.n_out
        in_steps = _count_steps(n_in)
        out_steps = _count_steps(n_out)
        first_strip, end_strip = share_of(out_steps, part, n_parts)
        for strip in range(first_strip, end_strip):
            first = strip * DEPTH
            for unit in range(first, first + DEPTH, LANES):
                for step in range(in_steps):
                    tile = packed[layer.packed + _tile_start(in_steps, unit, step) :]
                    at = layer.weight + unit * n_in + step * DEPTH
                    _pair_lanes(tile, params, at, n_in, LANES, n_out - unit, n_in - step * DEPTH)
            if not is_kept:
                continue
            for column in range(0, n_in, LANES):
                tile = transposed[layer.packed + _tile_start(out_steps, column, strip) :]
                _pair_vectors(tile, params, layer.weight + first * n_in + column, n_in, n_in - column, n_out - first)
                transpose(tile, 0, tile, 0, LANES)


@helper
def _pack_units(strip: np.ndarray, scratch: np.ndarray, at: int, n_units: int) -> None:
    for step in range(_count_steps(n_units)):
        _pair_vectors(strip[step * TILE_SIZE :], scratch, at + step * DEPTH * LANES, LANES, LANES, n_units - step * DEPTH)


@helper
def rounded_linear(
    params: np.ndarray, packed: np.ndarray, layer: np.record, values: np.ndarray, block: int, floor: float, strip: np.ndarray
) -> None:
    """``layers.linear`` in bf16. No other thread may use the scratch ``strip``."""
    sums = stack_floats(_SUMS_SIZE)
    n_out = layer.n_out
    bias = layer.bias
    target = block + layer.target * LANES
    n_steps = _count_steps(layer.n_in)
    _pack_units(strip, values, block + layer.source * LANES, layer.n_in)
    for first in range(0, n_out, DEPTH):
        multiply(packed, layer.packed + first * n_steps * LANES, strip, 0, n_steps, sums)
        for i in range(min(DEPTH, n_out - first)):
            result = load(sums, i * LANES) + broadcast(params, bias + first + i)
            store(values, target + (first + i) * LANES, where_less(result, floor, floor, result))


@helper
def rounded_linear_transposed(
    transposed: np.ndarray, layer: np.record, deltas: np.ndarray, block: int, strip: np.ndarray
) -> None:
    """``layers.linear_transposed`` in bf16, for all the inputs of a layer that has no sibling."""
    sums = stack_floats(_SUMS_SIZE)
    n_in = layer.n_in
    source = block + layer.source * LANES
    n_steps = _count_steps(layer.n_out)
    _pack_units(strip, deltas, block + layer.target * LANES, layer.n_out)
    for first in range(0, n_in, DEPTH):
        multiply(transposed, layer.packed + first * n_steps * LANES, strip, 0, n_steps, sums)
        for i in range(min(DEPTH, n_in - first)):
            store(deltas, source + (first + i) * LANES, load(sums, i * LANES))


@kernel
def _pack_inputs(layers: np.ndarray, n_rows: int, values: np.ndarray, columns: np.ndarray, part: int, n_parts: int) -> None:
    """Pack each layer's inputs for its weight gradient. ``columns[depth]`` gets one strip for every ``LANES`` inputs."""
    size = values.shape[1] * LANES
    for depth in range(len(layers)):
        layer = layers[depth]
        first_step, end_step = share_of(_count_steps(n_rows), part, n_parts)
        for step in range(first_step, end_step):
            for column in range(0, layer.n_in, LANES):
                tile = columns[depth, column // LANES, step * TILE_SIZE :]
                at = 2 * step * size + (layer.source + column) * LANES
                _pair_lanes(tile, values, at, LANES, size, layer.n_in - column, n_rows - step * DEPTH)
                transpose(tile, 0, tile, 0, LANES)


@kernel
def _weight_gradient(
    layers: np.ndarray,
    n_rows: int,
    columns: np.ndarray,
    deltas: np.ndarray,
    strips: np.ndarray,
    gradient: np.ndarray,
    part: int,
    n_parts: int,
) -> None:
    """``layers.weight_gradient`` in bf16, after ``_pack_inputs``. Parts divide the output units, and share no strip."""
    sums = stack_floats(_SUMS_SIZE)
    size = deltas.shape[1] * LANES
    n_steps = _count_steps(n_rows)
    claim_tiles()
    for depth in range(len(layers)):
        layer = layers[depth]
        n_in = layer.n_in
        n_out = layer.n_out
        first_strip, end_strip = share_of(_count_steps(n_out), part, n_parts)
        for first in range(first_strip * DEPTH, end_strip * DEPTH, DEPTH):
            strip = strips[depth, first_strip]
            n_units = min(DEPTH, n_out - first)
            for step in range(n_steps):
                for unit in range(0, DEPTH, LANES):
                    tile = strip[_tile_start(n_steps, unit, step) :]
                    at = 2 * step * size + (layer.target + first + unit) * LANES
                    _pair_lanes(tile, deltas, at, LANES, size, n_units - unit, n_rows - step * DEPTH)
            bias_gradient(layer, first, first + n_units, (n_rows + LANES - 1) // LANES, deltas, gradient)
            for column in range(0, n_in, LANES):
                multiply(strip, 0, columns[depth, column // LANES], 0, n_steps, sums)
                corner = layer.weight + first * n_in + column
                for i in range(n_units):
                    store_first(gradient, corner + i * n_in, load(sums, i * LANES), n_in - column)
    release_tiles()


class RoundedLayers:
    """The scratch of an MLP's bf16 ``layers`` for up to ``n_rows`` rows, and the kernel calls that only such layers need."""

    def __init__(self, layers: np.ndarray, n_rows: int) -> None:
        self._layers = layers
        self._n_inputs = int(layers["n_in"].sum())
        self._n_weights = int(layers["n_in"] @ layers["n_out"])
        size = sum(map(packed_size, layers["n_in"], layers["n_out"]))
        self.packed = aligned_zeros(size)
        self.transposed = aligned_zeros(size)
        widest = _padded(max(*layers["n_in"], *layers["n_out"]))
        n_row_steps = _padded(n_rows) // DEPTH
        self.unit_strips = aligned_zeros(-(-n_rows // LANES), widest // DEPTH * TILE_SIZE)
        self._columns = aligned_zeros(len(layers), widest // LANES, n_row_steps * TILE_SIZE)
        self._row_strips = aligned_zeros(len(layers), widest // DEPTH, 2 * n_row_steps * TILE_SIZE)

    def pack(self, params: np.ndarray, is_kept: bool, jobs: Jobs | None) -> None:
        """Fill ``packed``, and with ``is_kept`` also ``transposed``. With ``jobs``, the call joins their first stage."""
        arguments = (params, self._layers, self.packed, self.transposed, is_kept)
        if jobs is None:
            run_divided(_pack_weights, arguments, _PACKING_WORK * self._n_weights)
        else:
            jobs.add(_pack_weights, arguments)

    def weight_gradient(
        self, n_rows: int, values: np.ndarray, deltas: np.ndarray, gradient: np.ndarray, jobs: Jobs | None
    ) -> None:
        """Overwrite these layers' entries of ``gradient``. With ``jobs``, ``deltas`` is read only in the second stage."""
        packing = (self._layers, n_rows, values, self._columns)
        product = (self._layers, n_rows, self._columns, deltas, self._row_strips, gradient)
        if jobs is None:
            run_divided(_pack_inputs, packing, _PACKING_WORK * n_rows * self._n_inputs)
            run_divided(_weight_gradient, product, n_rows * self._n_weights)
        else:
            jobs.add(_pack_inputs, packing)
            jobs.add_later(_weight_gradient, product)
