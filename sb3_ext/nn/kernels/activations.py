"""Activation functions and their derivatives, on the units of one block of rows.

The derivatives of tanh and LeakyReLU follow from their outputs. The other activations compute theirs in the forward pass,
and keep them for the backward pass.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_ext.nn.kernels.jit import helper
from sb3_ext.nn.kernels.simd import LANES, Vector, load, power_of_two, store, truncate, where_less

IDENTITY, TANH, LEAKY_RELU, ELU, GELU, GELU_TANH, SILU, MISH = range(8)
FIRST_WITH_KEPT_SLOPES = ELU

_LOG2_E = math.log2(math.e)
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_LOWEST_EXPONENT = -40.0  # Smaller powers count as 0, so that their products never become slow denormal numbers.


class Activation(NamedTuple):
    """An activation's kind, such as ``TANH``. ``coefficient`` is LeakyReLU's negative slope (0 for ReLU) or ELU's alpha."""

    kind: int = IDENTITY
    coefficient: float = 0.0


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
def _decay(x: Vector) -> tuple[Vector, Vector]:
    """``exp(-|x|)`` and ``expm1(-|x|)``."""
    x = where_less(x, 0.0, x, 0.0 - x)
    # NaN fails this comparison, so it never becomes an integer. It reaches the results through the remainder.
    exponent = truncate(where_less(_LOWEST_EXPONENT, x, x, _LOWEST_EXPONENT) * _LOG2_E - 0.5)
    # log(2) is split in two, so that the first product is exact.
    r = where_less(x, _LOWEST_EXPONENT, 0.0, x - exponent * 0.693359375 + exponent * 2.12194440e-4)
    series = (((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r * r + r
    scale = where_less(x, _LOWEST_EXPONENT, 0.0, power_of_two(exponent))
    return scale * series + scale, scale * series + (scale - 1.0)


@helper
def _elu(x: Vector, alpha: float) -> tuple[Vector, Vector]:
    power, power_less_one = _decay(x)
    return where_less(0.0, x, x, alpha * power_less_one), where_less(0.0, x, 1.0, alpha * power)


@helper
def _gelu(x: Vector) -> tuple[Vector, Vector]:
    # The normal tail by formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
    density = _NORMAL_PEAK * _decay(0.5 * x * x)[0]
    t = 1.0 / (1.0 + 0.2316419 * where_less(x, 0.0, 0.0 - x, x))
    tail = density * t * ((((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530)
    gate = where_less(x, 0.0, tail, 1.0 - tail)
    return x * gate, gate + x * density


@helper
def _sigmoid_gated(x: Vector, linear: np.float32, cubic: np.float32) -> tuple[Vector, Vector]:
    """``x * sigmoid(linear * x + cubic * x^3)`` and its derivative. This covers SiLU and the tanh form of GELU."""
    curve = cubic * x * x
    power = _decay((linear + curve) * x)[0]
    upper = 1.0 / (1.0 + power)
    lower = power * upper
    gate = where_less(x, 0.0, lower, upper)
    return x * gate, gate + x * lower * upper * (linear + 3.0 * curve)


@helper
def _mish(x: Vector) -> tuple[Vector, Vector]:
    # tanh(softplus(x)) is a ratio of polynomials in exp(x), here scaled so that no term overflows.
    power = _decay(x)[0]
    part = where_less(x, 0.0, power * (power + 2.0), 1.0 + 2.0 * power)
    rest = where_less(x, 0.0, 2.0, 2.0 * power * power)
    share = 1.0 / (part + rest)
    gate = part * share
    sigmoid = where_less(x, 0.0, power, 1.0) / (1.0 + power)
    return x * gate, gate + x * rest * share * (1.0 + gate) * sigmoid


@helper
def activate(layer: np.record, values: np.ndarray, first: int) -> None:
    """Apply tanh or LeakyReLU in place, from the offset ``first``. Other kinds are left alone."""
    end = first + layer.n_out * LANES
    negative_slope = layer.coefficient
    if layer.activation == TANH:
        for at in range(first, end, LANES):
            store(values, at, _tanh(load(values, at)))
    elif layer.activation == LEAKY_RELU:
        for at in range(first, end, LANES):
            x = load(values, at)
            store(values, at, where_less(x, 0.0, negative_slope * x, x))


@helper
def activate_keeping_slopes(layer: np.record, values: np.ndarray, first: int, slopes: np.ndarray) -> None:
    """Apply ELU, GELU, SiLU or Mish in place, and write the derivatives to the same offsets of ``slopes``."""
    kind = layer.activation
    alpha = layer.coefficient
    linear = np.float32(1.0 if kind == SILU else _GELU_SCALE)
    cubic = np.float32(0.0 if kind == SILU else 0.044715 * _GELU_SCALE)
    for at in range(first, first + layer.n_out * LANES, LANES):
        x = load(values, at)
        if kind == ELU:
            y, slope = _elu(x, alpha)
        elif kind == GELU:
            y, slope = _gelu(x)
        elif kind == MISH:
            y, slope = _mish(x)
        else:
            y, slope = _sigmoid_gated(x, linear, cubic)
        store(values, at, y)
        store(slopes, at, slope)


@helper
def multiply_by_slopes(layer: np.record, values: np.ndarray, first: int, deltas: np.ndarray) -> None:
    """Multiply ``deltas`` by the derivative of tanh or LeakyReLU, whose outputs are in ``values``."""
    end = first + layer.n_out * LANES
    negative_slope = layer.coefficient
    if layer.activation == TANH:
        for at in range(first, end, LANES):
            y = load(values, at)
            store(deltas, at, load(deltas, at) * (1.0 - y * y))
    elif layer.activation == LEAKY_RELU:
        for at in range(first, end, LANES):
            store(deltas, at, load(deltas, at) * where_less(0.0, load(values, at), 1.0, negative_slope))


@helper
def multiply_by_kept_slopes(layer: np.record, slopes: np.ndarray, first: int, deltas: np.ndarray) -> None:
    """Multiply ``deltas`` by the derivatives that ``activate_keeping_slopes`` stored."""
    for at in range(first, first + layer.n_out * LANES, LANES):
        store(deltas, at, load(deltas, at) * load(slopes, at))
