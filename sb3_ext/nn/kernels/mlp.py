"""Forward and backward passes of a multi-layer perceptron whose weights lie in one flat array.

Scratch that a network does not need is ``None``. Numba drops the branches that would use it, and never compiles them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ext.nn.kernels.activations import (
    FIRST_WITH_KEPT_SLOPES,
    LEAKY_RELU,
    Activation,
    activate,
    activate_keeping_slopes,
    multiply_by_kept_slopes,
    multiply_by_slopes,
)
from sb3_ext.nn.kernels.amx import claim_tiles, release_tiles
from sb3_ext.nn.kernels.bf16_layers import RoundedLayers, packed_size, rounded_linear, rounded_linear_transposed
from sb3_ext.nn.kernels.jit import helper, kernel
from sb3_ext.nn.kernels.layer_norm import ABSENT, Norm, gain_gradient, kept_size, normalise, normalise_backward
from sb3_ext.nn.kernels.layers import linear, linear_transposed, weight_gradient
from sb3_ext.nn.kernels.parts import share_of
from sb3_ext.nn.kernels.simd import LANES, aligned_zeros, splat, store
from sb3_ext.nn.kernels.threads import Jobs, run_divided

_INTEGER_FIELDS = ("n_in", "n_out", "weight", "bias", "source", "target", "has_later_sibling", "activation", "gain", "shift")
_SCRATCH_OFFSETS = ("kept", "packed")
_RECORD = np.dtype(
    [*((name, np.int64) for name in _INTEGER_FIELDS + _SCRATCH_OFFSETS), ("epsilon", np.float64), ("coefficient", np.float32)],
    align=True,
)
"""A layer as kernels read it. ``source`` and ``target`` are the first units that it reads and writes."""


class Layer(NamedTuple):
    """A linear layer, then an optional ``LayerNorm``, then an activation.

    :param weight: The offset of the ``(n_out, n_in)`` weight in the flat array.
    :param bias: The offset of the bias.
    :param is_sibling: Whether it has the same inputs as the previous layer. Their outputs are then concatenated.
    :param is_rounded: Whether it multiplies in bf16, which needs ``has_amx()``. The first layer and layers with siblings
        may not.
    """

    n_in: int
    n_out: int
    weight: int
    bias: int
    activation: Activation = Activation()
    norm: Norm | None = None
    is_sibling: bool = False
    is_rounded: bool = False


def _as_records(layers: Sequence[Layer]) -> np.ndarray:
    records = np.zeros(len(layers), _RECORD)
    source = 0
    end_of_source = layers[0].n_in
    target = layers[0].n_in
    kept = 0
    packed = 0
    for depth, layer in enumerate(layers):
        if depth > 0 and layer.is_sibling:
            records[depth - 1]["has_later_sibling"] = True
        elif depth > 0:
            source = end_of_source
            end_of_source = target
        if layer.n_in != end_of_source - source:
            raise ValueError(f"Each layer must take the outputs of the one before, which these do not: {layers}.")
        fields = {
            **layer._asdict(),
            **(layer.norm or Norm())._asdict(),
            "activation": layer.activation.kind,
            "coefficient": layer.activation.coefficient,
            "source": source,
            "target": target,
            "kept": ABSENT if layer.norm is None else kept,
            "packed": packed if layer.is_rounded else ABSENT,
        }
        for name in fields.keys() & set(_RECORD.names or ()):
            records[depth][name] = fields[name]
        target += layer.n_out
        kept += 0 if layer.norm is None else kept_size(layer.n_out)
        packed += packed_size(layer.n_in, layer.n_out) if layer.is_rounded else 0
    return records


@helper
def _add_weight_noise(layer: np.record, values: np.ndarray, noise: np.ndarray) -> None:
    """Add weight noise to one row's outputs. Unit noise on weights and biases gives each a std of ``sqrt(|x|^2 + 1)``."""
    square = 1.0
    for unit in range(layer.n_in):
        square += values[layer.source + unit] ** 2
    for unit in range(layer.n_out):
        values[layer.target + unit] += math.sqrt(square) * noise[unit]


@helper
def _count_outputs(layers: np.ndarray, n_units: int) -> int:
    last = layers[len(layers) - 1]
    return n_units - last.source - last.n_in


@kernel
def _forward(
    params: np.ndarray,
    layers: np.ndarray,
    inputs: np.ndarray,
    rows: np.ndarray,
    noise: np.ndarray | None,
    shifts: np.ndarray | None,
    values: np.ndarray,
    slopes: np.ndarray | None,
    norms: np.ndarray | None,
    packed: np.ndarray | None,
    strips: np.ndarray | None,
    is_kept: bool,
    outputs: np.ndarray,
    first_column: int,
    part: int,
    n_parts: int,
) -> None:
    n_units = values.shape[1]
    n_inputs = inputs.shape[1]
    n_outputs = _count_outputs(layers, n_units)
    first_block, end_block = share_of((len(outputs) + LANES - 1) // LANES, part, n_parts)
    if packed is not None:
        claim_tiles()
    for first in range(first_block * LANES, end_block * LANES, LANES):
        block = first // LANES if is_kept else first_block  # Reusing one block keeps it in the CPU's cache.
        n_lanes = min(LANES, len(outputs) - first)
        start = block * n_units * LANES
        if n_lanes < LANES:
            for unit in range(n_inputs):
                store(values, start + unit * LANES, splat(0.0))
        for lane in range(n_lanes):
            row = inputs[rows[first + lane]]
            column = values[block, :, lane]
            for unit in range(n_inputs):
                column[unit] = row[unit]
        for layer in layers:
            target = start + layer.target * LANES
            # A ReLU that directly follows the product is fused into it, as a floor of 0.
            is_fused = noise is None and layer.kept == ABSENT and layer.activation == LEAKY_RELU and layer.coefficient == 0
            is_fused = is_fused and (shifts is None or layer.source > 0)
            floor = 0.0 if is_fused else -math.inf
            if packed is not None and strips is not None and layer.packed != ABSENT:
                rounded_linear(params, packed, layer, values, start, floor, strips[first_block])
            else:
                linear(params, layer, values, start, floor)
            if is_fused:
                continue
            if shifts is not None and layer.source == 0:
                for lane in range(n_lanes):
                    for unit in range(layer.n_out):
                        values[block, layer.target + unit, lane] += shifts[first + lane, unit]
            if noise is not None:
                for lane in range(n_lanes):
                    _add_weight_noise(layer, values[block, :, lane], noise[first + lane, layer.target - n_inputs :])
            if norms is not None and layer.kept != ABSENT:
                normalise(params, layer, values, target, norms[block])
            if slopes is not None and layer.activation >= FIRST_WITH_KEPT_SLOPES:
                activate_keeping_slopes(layer, values, target, slopes)
            activate(layer, values, target)
        for unit in range(n_outputs):
            results = values[block, n_units - n_outputs + unit]
            output_column = outputs[first:, first_column + unit]
            for lane in range(n_lanes):
                output_column[lane] = results[lane]
    if packed is not None:
        release_tiles()


@kernel
def _propagate(
    params: np.ndarray,
    layers: np.ndarray,
    d_outputs: np.ndarray,
    first_column: int,
    values: np.ndarray,
    slopes: np.ndarray | None,
    norms: np.ndarray | None,
    transposed: np.ndarray | None,
    strips: np.ndarray | None,
    deltas: np.ndarray,
    d_inputs: np.ndarray,
    part: int,
    n_parts: int,
) -> None:
    """Fill ``deltas``. ``d_inputs`` gets the gradient at the last ``d_inputs.shape[1]`` inputs."""
    n_units = values.shape[1]
    n_rows = len(d_outputs)
    n_outputs = _count_outputs(layers, n_units)
    first_input = layers[0].n_in - d_inputs.shape[1]
    first_block, end_block = share_of((n_rows + LANES - 1) // LANES, part, n_parts)
    if transposed is not None:
        claim_tiles()
    for block in range(first_block, end_block):
        start = block * n_units * LANES
        for unit in range(n_outputs):
            lanes = deltas[block, n_units - n_outputs + unit]
            column = d_outputs[block * LANES :, first_column + unit]
            for lane in range(LANES):
                lanes[lane] = column[lane] if lane < len(column) else 0.0
        for depth in range(len(layers) - 1, -1, -1):
            layer = layers[depth]
            target = start + layer.target * LANES
            multiply_by_slopes(layer, values, target, deltas)
            if slopes is not None and layer.activation >= FIRST_WITH_KEPT_SLOPES:
                multiply_by_kept_slopes(layer, slopes, target, deltas)
            if norms is not None and layer.kept != ABSENT:
                normalise_backward(params, layer, deltas, target, norms[block])
            if transposed is not None and strips is not None and layer.packed != ABSENT:
                rounded_linear_transposed(transposed, layer, deltas, start, strips[first_block])
            else:
                linear_transposed(params, layer, deltas, start, 0 if layer.source > 0 else first_input)
        for unit in range(d_inputs.shape[1]):
            for lane in range(min(LANES, n_rows - block * LANES)):
                d_inputs[block * LANES + lane, unit] = deltas[block, first_input + unit, lane]
    if transposed is not None:
        release_tiles()


@kernel
def _copy_rows(scratch: np.ndarray, first_unit: int, rows: np.ndarray) -> None:
    for row in range(len(rows)):
        block, lane = divmod(row, LANES)
        for unit in range(rows.shape[1]):
            rows[row, unit] = scratch[block, first_unit + unit, lane]


class Mlp:
    """Linear layers, each with its own norm and activation, and the scratch of one pass through them.

    A large pass is divided among the threads. A method that is given ``jobs`` only queues its kernel calls there, and the
    array that it returns is filled by ``jobs.run()``.

    :param params: The flat float32 weights. They are read in place on every pass.
    :param layers: The layers, first to last.
    """

    def __init__(self, params: np.ndarray, layers: Sequence[Layer]) -> None:
        self._params = params
        self._layers = _as_records(layers)
        self._sources = [slice(int(each["source"]), int(each["source"] + each["n_in"])) for each in self._layers]
        self._targets = [slice(int(each["target"]), int(each["target"] + each["n_out"])) for each in self._layers]
        self._n_inputs = layers[0].n_in
        self.n_outputs = self._targets[-1].stop - self._sources[-1].stop
        self._n_rows = 0
        self.n_neurons = sum(layer.n_out for layer in layers)
        self.n_weights = sum(layer.n_in * layer.n_out for layer in layers)
        self._keeps_slopes = any(layer.activation.kind >= FIRST_WITH_KEPT_SLOPES for layer in layers)
        self._norms_size = sum(kept_size(layer.n_out) for layer in layers if layer.norm is not None)
        self._has_gains = any(max(each["gain"], each["shift"]) != ABSENT for each in self._layers)
        self._plain_layers = self._layers[self._layers["packed"] == ABSENT]
        self._reserve(LANES)

    def _reserve(self, n_rows: int) -> None:
        n_blocks = -(-n_rows // LANES)
        shape = (n_blocks, self._n_inputs + self.n_neurons, LANES)
        self._values = aligned_zeros(*shape)
        self._own_deltas = aligned_zeros(*shape)
        self._deltas = self._own_deltas
        self._slopes = aligned_zeros(*shape) if self._keeps_slopes else None
        self._norms = aligned_zeros(n_blocks, self._norms_size) if self._norms_size else None
        self._capacity = n_blocks * LANES
        rounded = self._layers[self._layers["packed"] != ABSENT]
        self._rounded = RoundedLayers(rounded, self._capacity) if len(rounded) else None
        self._every_row = np.arange(self._capacity)

    def forward(
        self,
        inputs: np.ndarray,
        rows: np.ndarray | None = None,
        noise: np.ndarray | None = None,
        is_kept: bool = True,
        jobs: Jobs | None = None,
        outputs: np.ndarray | None = None,
        first_column: int = 0,
        shifts: np.ndarray | None = None,
    ) -> np.ndarray:
        """Run ``inputs[rows]`` through the network, and keep each layer's activations for ``backward``.

        :param inputs: ``(n, n_inputs)``, float32.
        :param rows: Indices into ``inputs``, ``(batch,)``. The default is every row.
        :param noise: Gaussian noise with standard deviation ``sigma``, ``(batch, n_neurons)``. Each row's outputs are then
            distributed as if it had its own such noise on every weight and bias (Kingma et al., 2015). ``backward`` does not
            support it.
        :param is_kept: Whether to keep the activations. Without them the pass is faster, but ``backward`` cannot follow.
        :param outputs: A float32 array that several networks fill side by side, this one from ``first_column`` on.
        :param shifts: Added to the first layer's pre-activations, ``(batch, n_out)``.
        :return: ``outputs``, or else a new array, ``(batch, n_outputs)``.
        """
        if inputs.shape[1] != self._n_inputs:
            raise ValueError(f"The network takes {self._n_inputs} inputs, but was given {inputs.shape[1]}.")
        n_rows = len(inputs if rows is None else rows)
        self._n_rows = n_rows if is_kept else 0
        if noise is not None and noise.shape != (n_rows, self.n_neurons):
            raise ValueError(f"The noise must have the shape {(n_rows, self.n_neurons)}, not {noise.shape}.")
        if shifts is not None and shifts.shape != (n_rows, self._layers[0]["n_out"]):
            raise ValueError(f"The shifts must have a row for each of {n_rows} inputs, and the first layer's width.")
        if n_rows > self._capacity:
            self._reserve(n_rows)
        if outputs is None:
            outputs = np.empty((n_rows, self.n_outputs), np.float32)
            first_column = 0
        elif len(outputs) != n_rows or not 0 <= first_column <= outputs.shape[1] - self.n_outputs:
            raise ValueError(f"{outputs.shape} has no room for {(n_rows, self.n_outputs)} outputs at column {first_column}.")
        rounded = self._rounded
        if rounded is not None:
            rounded.pack(self._params, is_kept, jobs)
        arguments = (
            self._params,
            self._layers,
            inputs,
            self._every_row if rows is None else rows,
            noise,
            shifts,
            self._values,
            self._slopes,
            self._norms,
            None if rounded is None else rounded.packed,
            None if rounded is None else rounded.unit_strips,
            is_kept,
            outputs,
            first_column,
        )
        if jobs is None:
            run_divided(_forward, arguments, n_rows * self.n_weights)
        elif rounded is None:
            jobs.add(_forward, arguments)
        else:
            jobs.add_later(_forward, arguments)
        return outputs

    def share_deltas(self, other: "Mlp") -> None:
        """Back-propagate in the scratch of ``other`` if the shapes match, since that is likely to be in the CPU's cache."""
        if other._deltas.shape == self._deltas.shape:
            self._deltas = other._deltas

    def backward(
        self, d_outputs: np.ndarray, gradient: np.ndarray, jobs: Jobs | None = None, first_column: int | None = None
    ) -> None:
        """Back-propagate through the last ``forward``.

        :param d_outputs: The loss's gradient at the outputs, ``(batch, n_outputs)``.
        :param gradient: Laid out like the weights. This network's entries are overwritten.
        :param first_column: Where this network's outputs start, if ``d_outputs`` is for several side by side.
        """
        self.propagate(d_outputs, 0, jobs, first_column)
        if self._rounded is not None:
            self._rounded.weight_gradient(self._n_rows, self._values, self._deltas, gradient, jobs)
        arguments = (self._plain_layers, self._n_rows, self._values, self._deltas, gradient)
        if jobs is None:
            run_divided(weight_gradient, arguments, self._n_rows * self.n_weights)
        else:
            jobs.add_later(weight_gradient, arguments)
        if not self._has_gains or self._norms is None:
            return
        if jobs is None:
            gain_gradient(self._layers, self._n_rows, self._norms, gradient, 0, 1)
        else:
            jobs.add_later(gain_gradient, (self._layers, self._n_rows, self._norms, gradient))

    def propagate(
        self, d_outputs: np.ndarray, n_inputs: int = 0, jobs: Jobs | None = None, first_column: int | None = None
    ) -> np.ndarray:
        """The first half of ``backward``: the gradient at each layer's output, but none for the weights.

        :return: The gradient at the last ``n_inputs`` inputs, ``(batch, n_inputs)``.
        """
        n_rows, n_columns = d_outputs.shape
        n_spare = n_columns - self.n_outputs
        if n_rows != self._n_rows or not (n_spare == 0 if first_column is None else 0 <= first_column <= n_spare):
            raise ValueError(f"The last forward pass gave {(self._n_rows, self.n_outputs)} outputs, not {d_outputs.shape}.")
        if not 0 <= n_inputs <= self._n_inputs:
            raise ValueError(f"The network has {self._n_inputs} inputs, not {n_inputs}.")
        d_inputs = np.empty((self._n_rows, n_inputs), np.float32)
        if jobs is not None:
            self._deltas = self._own_deltas  # The Mlp that shares this scratch may run at the same time.
        rounded = self._rounded
        arguments = (
            self._params,
            self._layers,
            d_outputs,
            first_column or 0,
            self._values,
            self._slopes,
            self._norms,
            None if rounded is None else rounded.transposed,
            None if rounded is None else rounded.unit_strips,
            self._deltas,
            d_inputs,
        )
        if jobs is None:
            run_divided(_propagate, arguments, self._n_rows * self.n_weights)
        else:
            jobs.add(_propagate, arguments)
        return d_inputs

    def layer_inputs(self, depth: int) -> np.ndarray:
        """The inputs of layer ``depth`` in the last ``forward``, ``(batch, n_in)``."""
        return self._as_rows(self._values, self._sources[depth])

    def layer_output_gradients(self, depth: int) -> np.ndarray:
        """The gradient at layer ``depth``'s linear output in the last ``propagate``, ``(batch, n_out)``."""
        return self._as_rows(self._deltas, self._targets[depth])

    def _as_rows(self, scratch: np.ndarray, units: slice) -> np.ndarray:
        rows = np.empty((self._n_rows, units.stop - units.start), np.float32)
        _copy_rows(scratch, units.start, rows)
        return rows
