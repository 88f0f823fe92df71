"""Forward and backward passes of a multi-layer perceptron whose weights lie in one flat array.

The batch is cut into blocks of ``LANES`` rows, and the scratch arrays have the shape ``(blocks, units, LANES)``:
one vector holds one unit's value for a whole block, and ``units`` runs over the inputs and then every layer.
A row's result therefore never depends on the size of its batch, or on its place in it.

Loops take several units at a time. Past the end of a layer they repeat its last unit, which rewrites the same
value, so that layers of any width share one code path.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sb3_ext.kernels.jit import helper, kernel
from sb3_ext.kernels.simd import LANES, Vector, broadcast, load, splat, store, total, transpose, where_less

TANH = -1.0
"""The ``slope`` that stands for tanh. Any other is a LeakyReLU's negative slope, and 0 is ReLU."""

_BLOCKS_IN_CACHE = 16  # This many blocks of LANES inputs take 16 KiB, and stay in the first-level cache.


class Layer(NamedTuple):
    """A linear layer, and where its ``(n_out, n_in)`` weight and its bias start in the flat array."""

    n_in: int
    n_out: int
    weight: int
    bias: int


def aligned_zeros(*shape: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, dtype=np.float32)
    start = -memory.ctypes.data % (4 * LANES) // 4
    return memory[start : start + size].reshape(shape)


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


@kernel
def _forward(
    params: np.ndarray,
    layers: np.ndarray,
    slope: float,
    inputs: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    outputs: np.ndarray,
) -> None:
    n_units, n_outputs = values.shape[1], outputs.shape[1]
    for block in range((len(rows) + LANES - 1) // LANES):
        first = block * LANES
        n_lanes = min(LANES, len(rows) - first)
        source = block * n_units * LANES
        if n_lanes < LANES:
            for unit in range(inputs.shape[1]):
                store(values, source + unit * LANES, splat(0.0))
        for lane in range(n_lanes):
            row = rows[first + lane]
            for unit in range(inputs.shape[1]):
                values[block, unit, lane] = inputs[row, unit]
        for depth in range(len(layers)):
            target = source + layers[depth, 0] * LANES
            linear(params, layers[depth], values, source, target)
            if depth < len(layers) - 1:
                for unit in range(layers[depth, 1]):
                    x = load(values, target + unit * LANES)
                    store(values, target + unit * LANES, _tanh(x) if slope == TANH else where_less(x, 0.0, slope * x, x))
            source = target
        for lane in range(n_lanes):
            for unit in range(n_outputs):
                outputs[first + lane, unit] = values[block, n_units - n_outputs + unit, lane]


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


@kernel
def _propagate(
    params: np.ndarray, layers: np.ndarray, slope: float, d_outputs: np.ndarray, values: np.ndarray, deltas: np.ndarray
) -> None:
    n_units = values.shape[1]
    n_rows, n_outputs = d_outputs.shape
    for block in range((n_rows + LANES - 1) // LANES):
        for lane in range(LANES):
            row = block * LANES + lane
            for unit in range(n_outputs):
                deltas[block, n_units - n_outputs + unit, lane] = d_outputs[row, unit] if row < n_rows else 0.0
        source = ((block + 1) * n_units - n_outputs) * LANES
        for depth in range(len(layers) - 1, 0, -1):
            target = source - layers[depth, 0] * LANES
            linear_transposed(params, layers[depth], deltas, source, target, 0)
            for unit in range(layers[depth, 0]):
                at = target + unit * LANES
                y = load(values, at)
                store(deltas, at, load(deltas, at) * (1.0 - y * y if slope == TANH else where_less(0.0, y, 1.0, slope)))
            source = target


@kernel
def _propagate_to_inputs(params: np.ndarray, layers: np.ndarray, n_rows: int, first: int, deltas: np.ndarray) -> None:
    for block in range((n_rows + LANES - 1) // LANES):
        target = block * deltas.shape[1] * LANES
        linear_transposed(params, layers[0], deltas, target + layers[0, 0] * LANES, target, first)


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
        for first in range(0, n_blocks, _BLOCKS_IN_CACHE):
            count = min(_BLOCKS_IN_CACHE, n_blocks - first)
            for column in range(0, n_in, LANES):
                for block in range(count):
                    at = (first + block) * size + inputs + column * LANES
                    transpose(rows, (1 + block * LANES) * LANES, values, at, n_in - column)
                _add_column_gradients(layers[depth], column, rows, count, deltas, first * size + outputs, gradient)
        inputs = outputs


class Mlp:
    """Linear layers with one activation between them, and none after the last.

    :param params: The flat float32 weights. They are read in place on every pass.
    :param layers: The layers, first to last.
    :param slope: The activation: ``TANH``, 0 for ReLU, or a LeakyReLU's negative slope.
    """

    def __init__(self, params: np.ndarray, layers: Sequence[Layer], slope: float) -> None:
        if any(first.n_out != second.n_in for first, second in pairwise(layers)):
            raise ValueError(f"Each layer must take the outputs of the one before, which these do not: {layers}.")
        self._params = params
        self._layers = np.array(layers, dtype=np.int64)
        self._slope = float(slope)
        self._n_inputs, self._n_outputs = layers[0].n_in, layers[-1].n_out
        self._unit_starts = np.cumsum([0, self._n_inputs, *(layer.n_out for layer in layers)])
        self._n_rows = 0
        self._transposed = aligned_zeros((1 + _BLOCKS_IN_CACHE * LANES) * LANES)
        self._reserve(LANES)

    def _reserve(self, n_rows: int) -> None:
        shape = (-(-n_rows // LANES), self._unit_starts[-1], LANES)
        self._values, self._deltas = aligned_zeros(*shape), aligned_zeros(*shape)
        self._capacity = shape[0] * LANES

    def forward(self, inputs: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Run ``inputs[rows]`` through the network, and remember each layer's values for ``backward``.

        :param inputs: ``(n, n_inputs)``, float32.
        :param rows: Indices into ``inputs``, ``(batch,)``, if not all of them run.
        :return: ``(batch, n_outputs)``.
        """
        if inputs.shape[1] != self._n_inputs:
            raise ValueError(f"The network takes {self._n_inputs} inputs, but was given {inputs.shape[1]}.")
        rows = np.arange(len(inputs)) if rows is None else rows
        self._n_rows = n_rows = len(rows)
        if n_rows > self._capacity:
            self._reserve(n_rows)
        outputs = np.empty((n_rows, self._n_outputs), np.float32)
        _forward(self._params, self._layers, self._slope, inputs, rows, self._values, outputs)
        return outputs

    def backward(self, d_outputs: np.ndarray, gradient: np.ndarray) -> None:
        """Back-propagate through the last ``forward``.

        :param d_outputs: The loss's gradient at the outputs, ``(batch, n_outputs)``.
        :param gradient: Laid out like the weights. This network's entries are overwritten.
        """
        self.propagate(d_outputs)
        weight_gradient(self._layers, self._n_rows, self._values, self._deltas, self._transposed, gradient)

    def propagate(self, d_outputs: np.ndarray) -> None:
        """The first half of ``backward``: the gradient at each layer's output, but none for the weights."""
        if d_outputs.shape != (self._n_rows, self._n_outputs):
            raise ValueError(f"The last forward pass gave {(self._n_rows, self._n_outputs)} outputs, not {d_outputs.shape}.")
        _propagate(self._params, self._layers, self._slope, d_outputs, self._values, self._deltas)

    def input_gradients(self, first: int) -> np.ndarray:
        """The gradient at the inputs from ``first`` on, in the last ``propagate``, ``(batch, n_inputs - first)``."""
        if not 0 <= first < self._n_inputs:
            raise ValueError(f"The network has {self._n_inputs} inputs, so it has none at {first}.")
        _propagate_to_inputs(self._params, self._layers, self._n_rows, first, self._deltas)
        return self._as_rows(self._deltas, first, self._n_inputs)

    def layer_inputs(self, depth: int) -> np.ndarray:
        """What layer ``depth`` read in the last ``forward``, ``(batch, n_in)``."""
        return self._as_rows(self._values, *self._unit_starts[depth : depth + 2])

    def layer_output_gradients(self, depth: int) -> np.ndarray:
        """The gradient at layer ``depth``'s output, before its activation, in the last ``propagate``, ``(batch, n_out)``."""
        return self._as_rows(self._deltas, *self._unit_starts[depth + 1 : depth + 3])

    def _as_rows(self, scratch: np.ndarray, start: int, stop: int) -> np.ndarray:
        units = scratch[: -(-self._n_rows // LANES), start:stop]
        return units.transpose(0, 2, 1).copy().reshape(-1, stop - start)[: self._n_rows]
