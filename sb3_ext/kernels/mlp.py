"""Forward and backward passes of a multi-layer perceptron whose weights lie in one flat array."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sb3_ext.kernels.jit import helper, kernel
from sb3_ext.kernels.layers import (
    BLOCKS_IN_CACHE,
    activate,
    activation_slope,
    linear,
    linear_transposed,
    normalise,
    normalise_backward,
    weight_gradient,
)
from sb3_ext.kernels.simd import LANES, load, splat, store

_NO_NOISE = np.zeros((0, 0), np.float32)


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
def _add_weight_noise(values: np.ndarray, first: int, n_in: int, noise: np.ndarray) -> None:
    """To one row's outputs of a layer. Unit noise on its weights and biases would move each by ``sqrt(|x|^2 + 1)``."""
    square = 1.0
    for unit in range(n_in):
        square += values[first + unit] ** 2
    for unit in range(len(noise)):
        values[first + n_in + unit] += math.sqrt(square) * noise[unit]


@kernel
def _forward(
    params: np.ndarray,
    layers: np.ndarray,
    slope: float,
    inputs: np.ndarray,
    rows: np.ndarray,
    noise: np.ndarray,
    values: np.ndarray,
    norms: np.ndarray,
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
        first_unit, kept = 0, 0
        for depth in range(len(layers)):
            n_in, n_out = layers[depth, 0], layers[depth, 1]
            target = source + n_in * LANES
            linear(params, layers[depth], values, source, target)
            for lane in range(n_lanes if len(noise) else 0):
                column = first_unit + n_in - inputs.shape[1]
                _add_weight_noise(values[block, :, lane], first_unit, n_in, noise[first + lane, column : column + n_out])
            if depth < len(layers) - 1:
                if norms.shape[1]:
                    normalise(values, target, n_out, norms[block], kept)
                    kept += (1 + n_out) * LANES
                activate(values, target, n_out, slope)
            source, first_unit = target, first_unit + n_in
        for lane in range(n_lanes):
            for unit in range(n_outputs):
                outputs[first + lane, unit] = values[block, n_units - n_outputs + unit, lane]


@kernel
def _propagate(
    params: np.ndarray,
    layers: np.ndarray,
    slope: float,
    d_outputs: np.ndarray,
    values: np.ndarray,
    norms: np.ndarray,
    deltas: np.ndarray,
) -> None:
    n_units = values.shape[1]
    n_rows, n_outputs = d_outputs.shape
    for block in range((n_rows + LANES - 1) // LANES):
        for lane in range(LANES):
            row = block * LANES + lane
            for unit in range(n_outputs):
                deltas[block, n_units - n_outputs + unit, lane] = d_outputs[row, unit] if row < n_rows else 0.0
        source, kept = ((block + 1) * n_units - n_outputs) * LANES, norms.shape[1]
        for depth in range(len(layers) - 1, 0, -1):
            target = source - layers[depth, 0] * LANES
            linear_transposed(params, layers[depth], deltas, source, target, 0)
            for unit in range(layers[depth, 0]):
                at = target + unit * LANES
                store(deltas, at, load(deltas, at) * activation_slope(load(values, at), slope))
            if norms.shape[1]:
                kept -= (1 + layers[depth, 0]) * LANES
                normalise_backward(deltas, target, layers[depth, 0], norms[block], kept)
            source = target


@kernel
def _propagate_to_inputs(params: np.ndarray, layers: np.ndarray, n_rows: int, first: int, deltas: np.ndarray) -> None:
    for block in range((n_rows + LANES - 1) // LANES):
        target = block * deltas.shape[1] * LANES
        linear_transposed(params, layers[0], deltas, target + layers[0, 0] * LANES, target, first)


class Mlp:
    """Linear layers with one activation between them, and none after the last.

    :param params: The flat float32 weights. They are read in place on every pass.
    :param layers: The layers, first to last.
    :param slope: The activation: ``TANH``, 0 for ReLU, or a LeakyReLU's negative slope.
    :param is_normed: Whether a ``LayerNorm`` without gains comes before each activation.
    """

    def __init__(self, params: np.ndarray, layers: Sequence[Layer], slope: float, is_normed: bool = False) -> None:
        if any(first.n_out != second.n_in for first, second in pairwise(layers)):
            raise ValueError(f"Each layer must take the outputs of the one before, which these do not: {layers}.")
        self._params = params
        self._layers = np.array(layers, dtype=np.int64)
        self._slope = float(slope)
        self._n_inputs, self._n_outputs = layers[0].n_in, layers[-1].n_out
        self._unit_starts = np.cumsum([0, self._n_inputs, *(layer.n_out for layer in layers)])
        self._n_rows, self.n_neurons = 0, sum(layer.n_out for layer in layers)
        self._n_norms = sum(1 + layer.n_out for layer in layers[:-1]) * is_normed
        self._transposed = aligned_zeros((1 + BLOCKS_IN_CACHE * LANES) * LANES)
        self._reserve(LANES)

    def _reserve(self, n_rows: int) -> None:
        shape = (-(-n_rows // LANES), self._unit_starts[-1], LANES)
        self._values, self._deltas = aligned_zeros(*shape), aligned_zeros(*shape)
        self._norms = aligned_zeros(shape[0], self._n_norms * LANES)
        self._capacity = shape[0] * LANES
        self._every_row = np.arange(self._capacity)

    def forward(self, inputs: np.ndarray, rows: np.ndarray | None = None, noise: np.ndarray = _NO_NOISE) -> np.ndarray:
        """Run ``inputs[rows]`` through the network, and remember each layer's values for ``backward``.

        :param inputs: ``(n, n_inputs)``, float32.
        :param rows: Indices into ``inputs``, ``(batch,)``, if not all of them run.
        :param noise: Normal numbers of deviation ``sigma``, ``(batch, n_neurons)``. Each row's outputs are then distributed
            as if it had its own such noise on every weight and bias (Kingma et al., 2015). It has no ``backward``.
        :return: ``(batch, n_outputs)``.
        """
        if inputs.shape[1] != self._n_inputs:
            raise ValueError(f"The network takes {self._n_inputs} inputs, but was given {inputs.shape[1]}.")
        self._n_rows = n_rows = len(inputs if rows is None else rows)
        if noise is not _NO_NOISE and noise.shape != (n_rows, self.n_neurons):
            raise ValueError(f"The noise must have the shape {(n_rows, self.n_neurons)}, not {noise.shape}.")
        if n_rows > self._capacity:
            self._reserve(n_rows)
        rows = self._every_row[:n_rows] if rows is None else rows
        outputs = np.empty((n_rows, self._n_outputs), np.float32)
        _forward(self._params, self._layers, self._slope, inputs, rows, noise, self._values, self._norms, outputs)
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
        _propagate(self._params, self._layers, self._slope, d_outputs, self._values, self._norms, self._deltas)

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
