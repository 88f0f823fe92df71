"""The differentiable operations that updates are written in. Each runs on both back ends.

A ``Value`` is a tensor on the torch back end, and an array on the tuned one. Both have arithmetic, indexing, ``shape``,
``reshape``, ``item``, and ``sum()`` and ``mean()`` over all entries. Rows are transitions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import TypeAlias, cast

import numpy as np
import torch as th
import torch.nn.functional as F

from sb3_ext.nn.kernels import operations
from sb3_ext.nn.noise import NormalNoise
from sb3_ext.nn.tape import Node, derived, value_of

Value: TypeAlias = th.Tensor | np.ndarray | Node
NetworkInput: TypeAlias = Value | dict[str, th.Tensor]
"""As SB3's policies take them on the torch back end, and as flat features on the tuned one."""

__all__ = [
    "Value",
    "argmax",
    "clip",
    "concatenate",
    "constant",
    "detach",
    "exp",
    "huber_error",
    "log",
    "maximum",
    "minimum",
    "normal_like",
    "quantile_loss",
    "repeat_rows",
    "row_mean",
    "row_sum",
    "softplus",
    "sort",
    "squared_error",
    "take",
    "tanh",
    "to_numpy",
]

_NO_WEIGHTS = np.zeros((0, 1), np.float32)


def dense(value: Value) -> np.ndarray:
    """A value of the tuned back end as a contiguous float32 array, which is what kernels take."""
    return np.ascontiguousarray(value.value if type(value) is Node else value, np.float32)


def to_numpy(value: Value) -> np.ndarray:
    """``value`` as a NumPy array, detached and on the CPU."""
    return value.detach().cpu().numpy() if isinstance(value, th.Tensor) else value_of(value)


def constant(array: np.ndarray, like: Value) -> Value:
    """``array`` as a value on the back end and the device of ``like``. Floats become float32."""
    if array.dtype.kind == "f":
        array = array.astype(np.float32, copy=False)
    return th.as_tensor(array, device=like.device) if isinstance(like, th.Tensor) else array


def detach(value: Value) -> Value:
    """``value`` with its gradient stopped."""
    return value.detach() if isinstance(value, th.Tensor) else value_of(value)


def normal_like(value: Value) -> Value:
    """Standard normal numbers in the shape of ``value``. Both back ends draw them from torch's generator."""
    return th.randn_like(value) if isinstance(value, th.Tensor) else th.randn(value.shape).numpy()


def _elementwise(value: Value, function: Callable[[np.ndarray], np.ndarray], slope: Callable[..., np.ndarray]) -> Value:
    """Apply ``function`` on the tape. ``slope(inputs, outputs)`` is its derivative."""
    inputs = value_of(value)
    outputs = function(inputs)
    return derived(outputs, (value, lambda gradient: gradient * slope(inputs, outputs)))


def exp(value: Value) -> Value:
    """The elementwise exponential."""
    return value.exp() if isinstance(value, th.Tensor) else _elementwise(value, np.exp, lambda _, y: y)


def log(value: Value) -> Value:
    """The elementwise natural logarithm."""
    return value.log() if isinstance(value, th.Tensor) else _elementwise(value, np.log, lambda x, _: 1 / x)


def tanh(value: Value) -> Value:
    """The elementwise hyperbolic tangent."""
    return value.tanh() if isinstance(value, th.Tensor) else _elementwise(value, np.tanh, lambda _, y: 1 - y * y)


def arctanh(value: Value) -> Value:
    """The elementwise inverse of ``tanh``."""
    return value.atanh() if isinstance(value, th.Tensor) else _elementwise(value, np.arctanh, lambda x, _: 1 / (1 - x * x))


def softplus(value: Value) -> Value:
    """``log(1 + exp(value))``, which does not overflow."""
    if isinstance(value, th.Tensor):
        return F.softplus(value)
    return _elementwise(value, lambda x: np.logaddexp(0, x), lambda x, y: np.exp(x - y))


def clip(value: Value, low: float, high: float) -> Value:
    """Clamp each entry to ``[low, high]``. No gradient flows through an entry that was outside the bounds."""
    if isinstance(value, th.Tensor):
        return value.clamp(low, high)
    return _elementwise(value, lambda x: np.minimum(np.maximum(x, low), high), np.equal)


def concatenate(*values: Value) -> Value:
    """Concatenate ``values`` along the last axis."""
    if isinstance(values[0], th.Tensor):
        return th.cat(cast(tuple[th.Tensor], values), dim=-1)
    links = []
    start = 0
    for value in values:
        columns = slice(start, start + value.shape[-1])
        links.append((value, lambda gradient, columns=columns: gradient[..., columns]))
        start = columns.stop
    return derived(np.concatenate([value_of(value) for value in values], axis=-1), *links)


def mean_of(values: Sequence[Value]) -> Value:
    """The mean of several values of one shape."""
    return values[0] if len(values) == 1 else reduce(add, values) * (1 / len(values))


def repeat_rows(value: NetworkInput, count: int) -> NetworkInput:
    """Repeat each row ``count`` times in succession, as ``th.repeat_interleave`` does. Dict observations work too."""
    if count == 1:
        return value
    if isinstance(value, dict):
        return {key: entry.repeat_interleave(count, dim=0) for key, entry in value.items()}
    if isinstance(value, th.Tensor):
        return value.repeat_interleave(count, dim=0)
    repeated = value_of(value).repeat(count, axis=0)
    return derived(repeated, (value, lambda gradient: gradient.reshape(-1, count, *gradient.shape[1:]).sum(axis=1)))


def row_sum(values: Value) -> Value:
    """Each row's sum, ``(batch, 1)``."""
    if isinstance(values, th.Tensor):
        return values.sum(dim=1, keepdim=True)
    sums = np.add.reduce(_matrix(values), axis=1, keepdims=True)
    return derived(sums, (values, lambda gradient: gradient.repeat(values.shape[1], axis=1)))


def row_mean(values: Value) -> Value:
    """Each row's mean, ``(batch, 1)``."""
    return row_sum(values) * (1 / values.shape[1])


def argmax(values: Value) -> Value:
    """The index of each row's maximum, ``(batch, 1)``."""
    return values.argmax(dim=1, keepdim=True) if isinstance(values, th.Tensor) else value_of(values).argmax(axis=1)[:, None]


def minimum(values: Value) -> Value:
    """Each row's minimum, ``(batch, 1)``. ``minimum(critics(...))`` is thus the minimum over the critics."""
    return values.min(dim=1, keepdim=True).values if isinstance(values, th.Tensor) else _extreme(values, 1.0)


def maximum(values: Value) -> Value:
    """Each row's maximum, ``(batch, 1)``."""
    return values.max(dim=1, keepdim=True).values if isinstance(values, th.Tensor) else _extreme(values, -1.0)


def _extreme(values: Value, sign: float) -> Value:
    numbers = _matrix(values)
    extremes = np.empty((len(numbers), 1), np.float32)
    is_extreme = np.zeros(numbers.shape, np.float32)
    operations.row_extremes(numbers, sign, extremes, is_extreme)
    return derived(extremes, (values, partial(_chained, is_extreme)))


def take(values: Value, columns: Value) -> Value:
    """Gather ``values[i, columns[i]]`` from each row i. ``columns`` and the result are ``(batch, 1)``."""
    if isinstance(values, th.Tensor):
        return values.gather(1, cast(th.Tensor, columns).long())
    numbers = _matrix(values)
    taken = np.empty((len(numbers), 1), np.float32)
    is_taken = np.zeros(numbers.shape, np.float32)
    operations.take_columns(numbers, _column("columns", columns, len(numbers)), taken, is_taken)
    return derived(taken, (values, partial(_chained, is_taken)))


def sort(values: Value) -> Value:
    """Sort each row in ascending order."""
    if isinstance(values, th.Tensor):
        return values.sort(dim=1).values
    if isinstance(values, Node):
        return values[np.arange(len(values))[:, None], values.value.argsort(axis=1)]
    return np.sort(values, axis=1)


def squared_error(values: Value, targets: Value, weights: Value | None = None) -> Value:
    """``mean(weights * (values - targets) ** 2)``, over rows and columns.

    :param values: ``(batch, n)``.
    :param targets: ``(batch, 1)``. No gradient flows into them.
    :param weights: Importance-sampling weights, ``(batch, 1)``, as a prioritized buffer gives them.
    """
    if isinstance(values, th.Tensor):
        return _weighted_mean((values - _target_column(targets, len(values))).square(), weights)
    return _huber_on_kernels(values, targets, weights, math.inf, 2.0)


def huber_error(values: Value, targets: Value, weights: Value | None = None) -> Value:
    """``mean(weights * huber(values - targets))``, with a threshold of 1. The shapes are those of ``squared_error``."""
    if isinstance(values, th.Tensor):
        columns = _target_column(targets, len(values)).expand_as(values)
        return _weighted_mean(F.huber_loss(values, columns, reduction="none"), weights)
    return _huber_on_kernels(values, targets, weights, 1.0, 1.0)


def quantile_loss(quantiles: Value, targets: Value, weights: Value | None = None) -> Value:
    """The quantile Huber loss (Dabney et al., 2018), as a mean over rows, critics, quantiles and targets.

    :param quantiles: ``(batch, n_critics, n_quantiles)``, for the levels ``(i + 0.5) / n_quantiles``.
    :param targets: ``(batch, n_targets)``. No gradient flows into them.
    :param weights: Importance-sampling weights, ``(batch, 1)``.
    """
    n_rows, n_critics, n_quantiles = quantiles.shape
    if len(targets.shape) != 2 or len(targets) != n_rows:
        raise ValueError(f"The targets must have the shape ({n_rows}, n_targets), not {tuple(targets.shape)}.")
    levels = np.arange(0.5, n_quantiles, dtype=np.float32)[None].repeat(n_critics, axis=0).reshape(-1) / n_quantiles
    if isinstance(quantiles, th.Tensor):
        current, target = th.broadcast_tensors(quantiles.reshape(n_rows, -1, 1), cast(th.Tensor, targets).detach()[:, None])
        asymmetry = (constant(levels[:, None], quantiles) - (target < current).float()).abs()
        return _weighted_mean((asymmetry * F.huber_loss(current, target, reduction="none")).flatten(1), weights)
    numbers = dense(quantiles).reshape(n_rows, -1)
    slopes = np.empty_like(numbers)
    loss = operations.quantile_loss(numbers, levels, dense(targets), _weight_column(weights, n_rows), slopes)
    return scalar(loss, quantiles, slopes.reshape(quantiles.shape))


def soft_policy_loss(values: Value, log_probs: Value, ent_coef: float) -> Value:
    """``mean(ent_coef * log_probs - values)`` (Haarnoja et al., 2018). Both are ``(batch, 1)``."""
    if isinstance(values, th.Tensor):
        return (ent_coef * log_probs - values).mean()
    n_rows = len(values)
    value_slopes = np.empty((n_rows, 1), np.float32)
    log_prob_slopes = np.empty((n_rows, 1), np.float32)
    loss = operations.soft_policy_loss(
        _column("values", values, n_rows), _column("log_probs", log_probs, n_rows), ent_coef, value_slopes, log_prob_slopes
    )
    to_values = (values, partial(_scaled, value_slopes))
    to_log_probs = (log_probs, partial(_scaled, log_prob_slopes))
    return derived(np.array(loss), to_values, to_log_probs)


def scalar(number: float, operand: Value, slopes: np.ndarray) -> Value:
    """Put on the tape a scalar that a kernel has computed from ``operand``. ``slopes`` is its gradient at ``operand``."""
    return derived(np.array(number), (operand, partial(_scaled, slopes)))


def _scaled(slopes: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The pullback of a scalar result."""
    factor = float(gradient)
    return slopes if factor == 1 else slopes * factor


def _chained(slopes: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The pullback of a row-wise operation. NumPy's broadcasting would take twice as long."""
    products = np.empty(slopes.shape, np.float32)
    operations.chain_rule(slopes, dense(gradient), products)
    return products


def matrix_product(left: Value, right: Value) -> Value:
    """``left @ right`` on the tuned back end, for a ``right`` with few columns."""
    rows = _matrix(left)
    columns = np.ascontiguousarray(_matrix(right).T)
    if rows.shape[1] != columns.shape[1]:
        raise ValueError(f"Matrices of the shapes {left.shape} and {right.shape} have no product.")
    products = np.empty((len(rows), len(columns)), np.float32)
    operations.row_products(rows, columns, products)

    def mixed(shares: np.ndarray, others: np.ndarray) -> np.ndarray:
        mixtures = np.zeros((len(shares), others.shape[1]), np.float32)
        operations.add_mixed_rows(dense(shares), others, mixtures)
        return mixtures

    to_left = (left, lambda gradient: mixed(gradient, columns))
    to_right = (right, lambda gradient: mixed(gradient.T, rows).T)
    return derived(products, to_left, to_right)


def squashed_gaussian(heads: Value, source: NormalNoise | None = None) -> tuple[Value, Value]:
    """On the tuned back end, draw ``tanh(mean + std * noise)``, and give its log-density, ``(batch, 1)``.

    :param heads: The means, and then the log standard deviations, which are clipped as in SB3's SAC.
    :param source: Draws the noise. A caller that samples often passes the same one, to reuse its arrays.
    """
    numbers = _matrix(heads)
    noise = (source or NormalNoise()).draw(len(numbers), numbers.shape[1] // 2)
    actions = np.empty(noise.shape, np.float32)
    log_probs = np.empty((len(noise), 1), np.float32)
    slopes = np.empty((2, *numbers.shape), np.float32)
    operations.squashed_gaussian(numbers, noise, actions, log_probs, slopes)
    if not isinstance(heads, Node):
        return actions, log_probs
    return (
        derived(actions, (heads, partial(_chained, slopes[0]))),
        derived(log_probs, (heads, partial(_chained, slopes[1]))),
    )


def _huber_on_kernels(values: Value, targets: Value, weights: Value | None, threshold: float, scale: float) -> Value:
    numbers = _matrix(values)
    n_rows = len(numbers)
    slopes = np.empty(numbers.shape, np.float32)
    target_column = _column("targets", targets, n_rows)
    loss = operations.huber_loss(numbers, target_column, _weight_column(weights, n_rows), threshold, scale, slopes)
    return scalar(loss, values, slopes)


def _weighted_mean(losses: th.Tensor, weights: Value | None) -> th.Tensor:
    if weights is not None:
        _check_column("weights", weights, len(losses))
        losses = cast(th.Tensor, weights) * losses
    return losses.mean()


def _matrix(value: Value) -> np.ndarray:
    numbers = dense(value)
    if numbers.ndim != 2 or not numbers.shape[1]:
        raise ValueError(f"The values must have the shape (batch, n), not {numbers.shape}.")
    return numbers


def _check_column(name: str, value: Value, n_rows: int) -> None:
    # Kernels check no bounds, and torch would silently pair every row with every other.
    if value.shape != (n_rows, 1):
        raise ValueError(f"The {name} must have the shape ({n_rows}, 1), not {tuple(value.shape)}.")


def _column(name: str, value: Value, n_rows: int) -> np.ndarray:
    numbers = dense(value)
    _check_column(name, numbers, n_rows)
    return numbers


def _target_column(targets: Value, n_rows: int) -> th.Tensor:
    _check_column("targets", targets, n_rows)
    return cast(th.Tensor, targets).detach()


def _weight_column(weights: Value | None, n_rows: int) -> np.ndarray:
    return _NO_WEIGHTS if weights is None else _column("weights", weights, n_rows)
