"""The gradient penalty of an MLP: a loss on its input gradient, differentiated with respect to its weights.

Let ``v`` be the loss's derivative with respect to the input gradient. The result is then the weight gradient of the MLP's
directional derivative along ``v``. One pass carries ``v`` forward as a tangent. A weight contributes in two ways: it
multiplies the tangent, and it moves the points at which the activations' derivatives are taken.
"""

import math
from collections.abc import Sequence

import numpy as np

from sb3_ext.nn.kernels.activations import IDENTITY, LEAKY_RELU, TANH, multiply_by_slopes
from sb3_ext.nn.kernels.jit import kernel
from sb3_ext.nn.kernels.layers import linear, linear_transposed, weight_gradient
from sb3_ext.nn.kernels.mlp import Layer, Mlp
from sb3_ext.nn.kernels.simd import LANES, aligned_zeros, load, splat, store
from sb3_ext.nn.kernels.threads import run_divided


@kernel
def _carry_tangents(
    weights: np.ndarray,
    layers: np.ndarray,
    directions: np.ndarray,
    values: np.ndarray,
    deltas: np.ndarray,
    tangents: np.ndarray,
    bends: np.ndarray,
) -> None:
    """Push ``directions`` forward as ``tangents``.

    ``bends`` gets the second-order terms: the derivative of the output's tangent with respect to each tanh unit's
    pre-activation, through that unit's own slope.
    """
    n_rows = len(directions)
    for block in range((n_rows + LANES - 1) // LANES):
        for lane in range(LANES):
            row = block * LANES + lane
            for unit in range(directions.shape[1]):
                tangents[block, unit, lane] = directions[row, unit] if row < n_rows else 0.0
        start = block * values.shape[1] * LANES
        for layer in layers[:-1]:
            target = start + layer.target * LANES
            linear(weights, layer, tangents, start, -math.inf)
            if layer.activation == TANH:
                for at in range(target, target + layer.n_out * LANES, LANES):
                    store(bends, at, -2.0 * load(values, at) * load(deltas, at) * load(tangents, at))
            multiply_by_slopes(layer, values, target, tangents)


@kernel
def _propagate_bends(
    weights: np.ndarray, layers: np.ndarray, n_rows: int, values: np.ndarray, bends: np.ndarray, deltas: np.ndarray
) -> None:
    """Back-propagate from an output gradient of 0, adding each tanh layer's ``bends`` on the way."""
    n_units = values.shape[1]
    for block in range((n_rows + LANES - 1) // LANES):
        start = block * n_units * LANES
        store(deltas, start + (n_units - 1) * LANES, splat(0.0))
        for depth in range(len(layers) - 1, 0, -1):
            linear_transposed(weights, layers[depth], deltas, start, 0)
            below = layers[depth - 1]
            target = start + below.target * LANES
            multiply_by_slopes(below, values, target, deltas)
            if below.activation == TANH:
                for at in range(target, target + below.n_out * LANES, LANES):
                    store(deltas, at, load(deltas, at) + load(bends, at))


def can_penalise(layers: Sequence[Layer]) -> bool:
    """Whether ``PenalisedMlp`` knows the second derivatives of these layers."""
    are_plain = all(layer.norm is None and not layer.is_sibling for layer in layers)
    are_known = all(layer.activation.kind in (IDENTITY, TANH, LEAKY_RELU) for layer in layers)
    return are_plain and are_known and layers[-1].activation.kind == IDENTITY and layers[-1].n_out == 1


class PenalisedMlp(Mlp):
    """An ``Mlp`` with one output, which can also compute a gradient penalty."""

    def __init__(self, params: np.ndarray, layers: Sequence[Layer]) -> None:
        if not can_penalise(layers):
            raise ValueError(f"The gradient penalty needs tanh or LeakyReLU, no norms and one linear output, not {layers}.")
        super().__init__(params, layers)
        self._is_curved = any(layer.activation.kind == TANH for layer in layers)
        self._is_weight = np.zeros(len(params), np.float32)
        for layer in layers:
            self._is_weight[layer.weight : layer.weight + layer.n_in * layer.n_out] = 1.0
        self._gradient = aligned_zeros(len(params))

    def _reserve(self, n_rows: int) -> None:
        super()._reserve(n_rows)
        self._tangents = aligned_zeros(*self._values.shape)
        self._bends = aligned_zeros(*self._values.shape)

    def add_gradient_penalty(self, inputs: np.ndarray, coefficient: float, gradient: np.ndarray) -> float:
        """Return ``mean (|grad f(inputs)| - 1)^2``, and add ``coefficient`` times its gradient to ``gradient``."""
        slopes = self.propagate(np.ones_like(self.forward(inputs)), inputs.shape[1])
        n_rows = len(inputs)
        norms = np.sqrt(np.square(slopes).sum(axis=1, keepdims=True))
        directions = slopes * (np.float32(2 * coefficient / n_rows) * (norms - 1) / np.where(norms > 0, norms, 1))
        # Biases do not affect a tangent, so they are zeroed.
        weights = self._params * self._is_weight
        layers = self._layers
        values = self._values
        deltas = self._deltas
        _carry_tangents(weights, layers, directions, values, deltas, self._tangents, self._bends)
        run_divided(weight_gradient, (layers, n_rows, self._tangents, deltas, self._gradient), n_rows * self.n_weights)
        gradient += self._gradient * self._is_weight
        if self._is_curved:
            _propagate_bends(weights, layers, n_rows, values, self._bends, deltas)
            run_divided(weight_gradient, (layers, n_rows, values, deltas, self._gradient), n_rows * self.n_weights)
            gradient += self._gradient
        return float(np.square(norms - 1).mean())
