"""``algorithms.gac.mmd.squared_mmd`` with its gradient."""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel

_NAMES = ("energy", "gaussian", "mean_action")
_ENERGY = 0
_GAUSSIAN = 1


@helper
def _value_and_slope(x: np.ndarray, i: int, y: np.ndarray, j: int, kind: int) -> tuple[float, float]:
    """The MMD kernel ``k(x[i], y[j])``, and a slope such that its gradient at ``x[i]`` is ``slope * (x[i] - y[j])``."""
    square = np.float32(0.0)
    for k in range(x.shape[1]):
        square += (x[i, k] - y[j, k]) ** 2
    if kind == _ENERGY:
        distance = math.sqrt(square)
        return -distance, -1.0 / distance if distance > 1e-15 else 0.0
    if kind == _GAUSSIAN:
        value = math.exp(-0.5 * square)
        return value, -value
    return -float(square), -2.0


@kernel
def _pair_sum(x: np.ndarray, y: np.ndarray, is_same: bool, kind: int, weight: float, d_x: np.ndarray) -> float:
    """``weight`` times the sum of ``k(x_i, y_j)`` over each state's pairs. With ``is_same``, only ``j < i`` counts.

    The gradient is added to ``d_x``, unless that is empty.
    """
    total = 0.0
    for state in range(len(x)):
        own = x[state]
        other = y[state]
        for i in range(len(own)):
            for j in range(i if is_same else len(other)):
                value, slope = _value_and_slope(own, i, other, j, kind)
                total += value
                for k in range(own.shape[1] if len(d_x) else 0):
                    push = np.float32(weight * slope) * (own[i, k] - other[j, k])
                    d_x[state, i, k] += push
                    if is_same:
                        d_x[state, j, k] -= push
    return weight * total


@helper
def _bump(x: float) -> float:
    return math.sqrt(math.pi / 8) * (math.erf((1 - x) / math.sqrt(2.0)) + math.erf((1 + x) / math.sqrt(2.0)))


@kernel
def _expected_sum(x: np.ndarray, kind: int, weight: float, d_x: np.ndarray) -> float:
    """``weight * sum_i E[k(x_i, u)]`` for ``u`` uniform on ``[-1, 1]^d``, in closed form. The gradient is added to ``d_x``."""
    total = 0.0
    for i in range(len(x)):
        if kind == _GAUSSIAN:
            product = 1.0
            for k in range(x.shape[1]):
                product *= _bump(x[i, k])
            total += product
            for k in range(x.shape[1]):
                slope = 0.5 * (math.exp(-0.5 * (1 + x[i, k]) ** 2) - math.exp(-0.5 * (1 - x[i, k]) ** 2))
                d_x[i, k] += weight * product * slope / _bump(x[i, k])
        else:
            for k in range(x.shape[1]):
                total -= x[i, k] ** 2 + 1 / 3
                d_x[i, k] -= 2 * weight * x[i, k]
    return weight * total


def squared_mmd(actions: np.ndarray, uniform: np.ndarray | None, name: str, n_nominal: int) -> tuple[float, np.ndarray]:
    """The estimate of the squared MMD, and its gradient at ``actions``, ``(batch, n_actions, d)``. The arrays are float32."""
    n_states, n, d = actions.shape
    kind = _NAMES.index(name)
    gradient = np.zeros_like(actions)
    if n < 2 or (kind == _ENERGY if uniform is None else uniform.shape != actions.shape):
        raise ValueError("Each state needs two or more actions, and for the energy kernel as many uniform points.")
    share_of_pairs = 1 - 1 / n_nominal
    pair_weight = share_of_pairs * 2 / (n_states * n * (n - 1))
    estimate = _pair_sum(actions, actions, True, kind, pair_weight, gradient) + 2 * (kind == _GAUSSIAN) / n_nominal
    if uniform is not None:
        estimate += _pair_sum(uniform, uniform, True, kind, pair_weight, gradient[:0])
        return estimate + _pair_sum(actions, uniform, False, kind, -2 / (n_states * n * n), gradient), gradient
    per_axis = math.sqrt(math.pi / 2) * math.erf(math.sqrt(2)) - (1 - math.exp(-2)) / 2
    estimate += share_of_pairs * (per_axis**d if kind == _GAUSSIAN else -2 * d / 3)
    return estimate + _expected_sum(actions.reshape(-1, d), kind, -2 / (n_states * n), gradient.reshape(-1, d)), gradient
