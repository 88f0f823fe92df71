"""The gradient, at an MLP's weights, of a loss on its gradient at the inputs.

With ``v`` the loss's derivative by the input gradient, that is the weight gradient of the MLP's derivative along ``v``. One
pass carries ``v`` forward as a tangent. A weight then counts in two ways: it multiplies the tangent, and it moves the
values at which the activations' slopes are taken.
"""

from collections.abc import Sequence

import numpy as np

from sb3_ext.kernels.jit import kernel
from sb3_ext.kernels.layers import TANH, activation_slope, linear, linear_transposed, weight_gradient
from sb3_ext.kernels.mlp import Layer, Mlp, aligned_zeros
from sb3_ext.kernels.simd import LANES, load, splat, store


@kernel
def _carry_tangents(
    weights: np.ndarray,
    layers: np.ndarray,
    slope: float,
    directions: np.ndarray,
    values: np.ndarray,
    deltas: np.ndarray,
    tangents: np.ndarray,
    bends: np.ndarray,
) -> None:
    """``bends`` gets the derivative of the output's tangent by each unit's value, through that unit's own slope."""
    n_rows, n_units = len(directions), values.shape[1]
    for block in range((n_rows + LANES - 1) // LANES):
        for lane in range(LANES):
            row = block * LANES + lane
            for unit in range(directions.shape[1]):
                tangents[block, unit, lane] = directions[row, unit] if row < n_rows else 0.0
        source = block * n_units * LANES
        for depth in range(len(layers) - 1):
            target = source + layers[depth, 0] * LANES
            linear(weights, layers[depth], tangents, source, target)
            for unit in range(layers[depth, 1]):
                at = target + unit * LANES
                y, tangent = load(values, at), load(tangents, at)
                store(tangents, at, tangent * activation_slope(y, slope))
                store(bends, at, -2.0 * y * load(deltas, at) * tangent)
            source = target


@kernel
def _propagate_bends(
    weights: np.ndarray, layers: np.ndarray, n_rows: int, values: np.ndarray, bends: np.ndarray, deltas: np.ndarray
) -> None:
    """Back-propagate through tanh layers, taking up each one's ``bends`` on the way."""
    n_units = values.shape[1]
    for block in range((n_rows + LANES - 1) // LANES):
        source = ((block + 1) * n_units - 1) * LANES
        store(deltas, source, splat(0.0))
        for depth in range(len(layers) - 1, 0, -1):
            target = source - layers[depth, 0] * LANES
            linear_transposed(weights, layers[depth], deltas, source, target, 0)
            for unit in range(layers[depth, 0]):
                at = target + unit * LANES
                y = load(values, at)
                store(deltas, at, load(deltas, at) * (1.0 - y * y) + load(bends, at))
            source = target


class PenalisedMlp(Mlp):
    """An ``Mlp`` with one output, which can also penalise its slope."""

    def __init__(self, params: np.ndarray, layers: Sequence[Layer], slope: float) -> None:
        super().__init__(params, layers, slope)
        self._is_weight = np.zeros(len(params), np.float32)
        for layer in layers:
            self._is_weight[layer.weight : layer.weight + layer.n_in * layer.n_out] = 1.0
        self._gradient = aligned_zeros(len(params))

    def _reserve(self, n_rows: int) -> None:
        super()._reserve(n_rows)
        self._tangents, self._bends = aligned_zeros(*self._values.shape), aligned_zeros(*self._values.shape)

    def add_gradient_penalty(self, inputs: np.ndarray, coefficient: float, gradient: np.ndarray) -> float:
        """Return ``mean (|grad f(inputs)| - 1)^2``, and add ``coefficient`` times its gradient to ``gradient``."""
        self.propagate(np.ones_like(self.forward(inputs)))
        slopes, n_rows = self.input_gradients(0), len(inputs)
        norms = np.sqrt(np.square(slopes).sum(axis=1, keepdims=True))
        directions = slopes * (np.float32(2 * coefficient / n_rows) * (norms - 1) / np.where(norms > 0, norms, 1))
        # A tangent passes no bias.
        weights, layers, values, deltas = self._params * self._is_weight, self._layers, self._values, self._deltas
        _carry_tangents(weights, layers, self._slope, directions, values, deltas, self._tangents, self._bends)
        weight_gradient(layers, n_rows, self._tangents, deltas, self._transposed, self._gradient)
        gradient += self._gradient * self._is_weight
        if self._slope == TANH:  # The other activations have no curvature.
            _propagate_bends(weights, layers, n_rows, values, self._bends, deltas)
            weight_gradient(layers, n_rows, values, deltas, self._transposed, self._gradient)
            gradient += self._gradient
        return float(np.square(norms - 1).mean())
