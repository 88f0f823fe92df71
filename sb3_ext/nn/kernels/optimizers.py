"""Gradient clipping, Adam, RMSprop and Polyak averaging on flat float32 arrays, with torch's formulas.

An optimiser step can be divided among threads. Every part reads the step counters, so the caller then increments them
beforehand, and passes ``is_counted=True``.
"""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel
from sb3_ext.nn.kernels.parts import entries_of


@helper
def _flushed(value: np.float32) -> np.float32:
    # The moments of a dead unit decay into denormal numbers, on which many CPUs are a hundred times slower.
    return np.float32(0.0) if abs(value) < np.float32(1e-30) else value


@kernel
def clip_norm(gradient: np.ndarray, max_norm: float) -> float:
    """Scale ``gradient`` in place to a norm of at most ``max_norm``, and return the norm that it had."""
    squares = np.float32(0.0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
    norm = math.sqrt(squares)
    scale = np.float32(max_norm / (norm + 1e-6))
    if scale < 1.0:
        for i in range(len(gradient)):
            gradient[i] *= scale
    return norm


@helper
def _adam_run(
    params: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, step: float, settings: tuple[float, ...]
) -> None:
    lr, beta1, beta2, eps, coupled_decay, decoupled_decay = settings
    step_size = np.float32(lr / (1.0 - beta1**step))
    unbias = np.float32(1.0 / math.sqrt(1.0 - beta2**step))
    rate1 = np.float32(1.0 - beta1)
    rate2 = np.float32(1.0 - beta2)
    floor = np.float32(eps)
    decay = np.float32(coupled_decay)
    keep = np.float32(1.0 - lr * decoupled_decay)
    for i in range(len(params)):
        g = gradient[i] + decay * params[i]
        m = _flushed(mean[i] + rate1 * (g - mean[i]))
        v = _flushed(square[i] + rate2 * (g * g - square[i]))
        mean[i] = m
        square[i] = v
        params[i] = keep * params[i] - step_size * m / (np.sqrt(v) * unbias + floor)


@kernel
def adam_step(
    params: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    steps: np.ndarray,
    ends: np.ndarray,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    is_decoupled: bool,
    is_counted: bool = False,
    part: int = 0,
    n_parts: int = 1,
) -> None:
    """One step of ``torch.optim.Adam`` in place, or with ``is_decoupled`` of ``AdamW``.

    :param steps: Torch's counter for each tensor. They differ if some tensors were trained alone.
    :param ends: Where each tensor ends in the flat arrays.
    """
    settings = (lr, beta1, beta2, eps, 0.0 if is_decoupled else weight_decay, weight_decay if is_decoupled else 0.0)
    start = 0
    for tensor in range(len(steps)):
        is_last_of_run = tensor == len(steps) - 1 or steps[tensor + 1] != steps[tensor]
        if not is_counted:
            steps[tensor] += 1
        if is_last_of_run:
            step = np.float64(steps[tensor])
            first, end = entries_of(start, ends[tensor], part, n_parts)
            _adam_run(params[first:end], gradient[first:end], mean[first:end], square[first:end], step, settings)
            start = ends[tensor]


@kernel
def rmsprop_step(
    params: np.ndarray,
    gradient: np.ndarray,
    square: np.ndarray,
    steps: np.ndarray,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    is_eps_under_root: bool,
    is_counted: bool = False,
    part: int = 0,
    n_parts: int = 1,
) -> None:
    """One step of ``torch.optim.RMSprop`` without momentum or centring, in place.

    :param is_eps_under_root: Whether to step as SB3's ``RMSpropTFLike`` does instead.
    """
    if not is_counted:
        for i in range(len(steps)):
            steps[i] += 1
    first, end = entries_of(0, len(params), part, n_parts)
    params = params[first:end]
    gradient = gradient[first:end]
    square = square[first:end]
    step_size = np.float32(lr)
    rate = np.float32(1.0 - alpha)
    decay = np.float32(weight_decay)
    inner_floor = np.float32(eps if is_eps_under_root else 0.0)
    outer_floor = np.float32(0.0 if is_eps_under_root else eps)
    for i in range(len(params)):
        g = gradient[i] + decay * params[i]
        v = _flushed(square[i] + rate * (g * g - square[i]))
        square[i] = v
        params[i] -= step_size * g / (np.sqrt(v + inner_floor) + outer_floor)


@kernel
def polyak_step(target: np.ndarray, source: np.ndarray, tau: float, part: int = 0, n_parts: int = 1) -> None:
    """``target = (1 - tau) * target + tau * source``, in place."""
    keep = np.float32(1.0 - tau)
    take = np.float32(tau)
    first, end = entries_of(0, len(target), part, n_parts)
    target = target[first:end]
    source = source[first:end]
    for i in range(len(target)):
        target[i] = keep * target[i] + take * source[i]
