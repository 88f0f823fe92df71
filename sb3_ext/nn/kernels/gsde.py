"""Generalised state-dependent exploration (Raffin et al., 2021), as SB3's actor-critic policies have it.

An action is normal around the network's output. With ``h`` the last hidden layer, its variance is ``h^2 @ std^2 + epsilon``.
No gradient flows through ``h``.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel
from sb3_ext.nn.kernels.mlp import Mlp

_HALF_LOG_2PI = 0.5 * math.log(2.0 * math.pi)
_LARGEST_SQUASHED = 1.0 - float(np.finfo(np.float32).eps)


class GsdeSettings(NamedTuple):
    """The settings of SB3's ``StateDependentNoiseDistribution``. ``squash_epsilon`` is its bijector's epsilon."""

    use_expln: bool
    epsilon: float
    is_squashed: bool
    squash_epsilon: float


@kernel
def _sample(means: np.ndarray, latent: np.ndarray, matrices: np.ndarray, is_squashed: bool, actions: np.ndarray) -> None:
    for i in range(len(means)):
        own = i if len(matrices) > 1 else 0
        for k in range(means.shape[1]):
            noise = np.float32(0.0)
            for j in range(latent.shape[1]):
                noise += latent[i, j] * matrices[own, j, k]
            action = means[i, k] + noise
            actions[i, k] = math.tanh(action) if is_squashed else action


@kernel
def _square_stds(log_std: np.ndarray, use_expln: bool, epsilon: float, squares: np.ndarray, slopes: np.ndarray) -> None:
    """``std^2`` and its derivative by ``log_std``, both transposed, so that sums over features run along rows."""
    for j in range(log_std.shape[0]):
        for k in range(log_std.shape[1]):
            if use_expln and log_std[j, k] > 0:
                std = math.log1p(log_std[j, k] + epsilon) + 1.0
                d_std = 1.0 / (1.0 + log_std[j, k] + epsilon)
            else:
                std = math.exp(log_std[j, k])
                d_std = std
            squares[k, j] = std * std
            slopes[k, j] = 2.0 * std * d_std


@helper
def _clamped(action: float) -> float:
    """Clamp ``action`` into the domain of ``atanh``. NaN stays NaN."""
    return math.copysign(_LARGEST_SQUASHED, action) if abs(action) > _LARGEST_SQUASHED else action


@kernel
def _score(
    means: np.ndarray,
    latent: np.ndarray,
    squares: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    epsilon: float,
    is_squashed: bool,
    squash_epsilon: float,
    residuals: np.ndarray,
    log_probs: np.ndarray,
) -> float:
    """Fill ``log_probs``, and return the mean entropy. ``residuals`` gets ``action - mean``, and then ``1 / variance``."""
    entropy = 0.0
    for i in range(len(rows)):
        log_prob = 0.0
        for k in range(means.shape[1]):
            column = k if len(squares) > 1 else 0
            variance = np.float32(epsilon)
            for j in range(latent.shape[1]):
                variance += latent[i, j] * latent[i, j] * squares[column, j]
            action = np.float64(actions[rows[i], k])
            if is_squashed:
                squashed = _clamped(action)
                log_prob -= math.log(1.0 - squashed * squashed + squash_epsilon)
                action = np.float64(math.atanh(squashed))
            error = action - means[i, k]
            log_scale = 0.5 * math.log(variance) + _HALF_LOG_2PI
            log_prob -= 0.5 * error * error / variance + log_scale
            entropy += log_scale + 0.5
            residuals[0, i, k] = error
            residuals[1, i, k] = 1.0 / variance
        log_probs[i] = log_prob
    if is_squashed:  # The entropy then has no closed form, and the samples estimate it.
        entropy = 0.0
        for i in range(len(rows)):
            entropy -= log_probs[i]
    return entropy / len(rows)


@kernel
def _backward(
    latent: np.ndarray,
    slopes: np.ndarray,
    residuals: np.ndarray,
    d_log_probs: np.ndarray,
    d_entropy: float,
    is_squashed: bool,
    d_squares: np.ndarray,
    d_means: np.ndarray,
    d_log_std: np.ndarray,
) -> None:
    d_row_entropy = d_entropy / len(latent)
    d_closed_form = 0.0 if is_squashed else d_row_entropy
    d_squares[:] = 0.0
    for i in range(len(latent)):
        d_log_prob = d_log_probs[i] - (d_row_entropy if is_squashed else 0.0)
        for k in range(d_means.shape[1]):
            column = k if len(d_squares) > 1 else 0
            error = residuals[0, i, k]
            precision = residuals[1, i, k]
            d_means[i, k] = d_log_prob * precision * error
            d_variance = np.float32(0.5 * precision * (d_log_prob * (precision * error * error - 1.0) + d_closed_form))
            for j in range(latent.shape[1]):
                d_squares[column, j] += d_variance * latent[i, j] * latent[i, j]
    for j in range(d_log_std.shape[0]):
        for k in range(d_log_std.shape[1]):
            d_log_std[j, k] = d_squares[k, j] * slopes[k, j]


class Gsde:
    """gSDE as a ``Distribution``. ``outputs`` must come from the last pass of ``actor``, and ``backward`` follows ``score``.

    :param log_std: Read in place, ``(n_features, n_actions)``, or ``(n_features, 1)`` if all actions share it.
    :param d_log_std: Where ``backward`` writes its gradient.
    """

    def __init__(self, actor: Mlp, log_std: np.ndarray, d_log_std: np.ndarray, settings: GsdeSettings) -> None:
        self._actor = actor
        self._log_std = log_std
        self._d_log_std = d_log_std
        self._settings = settings
        self._squares = np.empty(log_std.shape[::-1], np.float32)
        self._slopes = np.empty_like(self._squares)
        self._d_squares = np.empty_like(self._squares)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """``noise`` holds the exploration matrices, ``(batch, n_features, n_actions)``. A batch of 1 serves all rows."""
        latent = self._actor.layer_inputs(-1)
        if len(noise) not in (1, len(outputs)) or noise.shape[1:] != (latent.shape[1], outputs.shape[1]):
            raise ValueError(f"gSDE's exploration matrices, {noise.shape}, do not fit the actor. Call policy.reset_noise().")
        actions = np.empty(outputs.shape, np.float32)
        _sample(outputs, latent, noise, self._settings.is_squashed, actions)
        return actions

    def score(self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
        use_expln, epsilon, is_squashed, squash_epsilon = self._settings
        _square_stds(self._log_std, use_expln, epsilon, self._squares, self._slopes)
        self._latent = self._actor.layer_inputs(-1)
        self._residuals = np.empty((2, *outputs.shape), np.float32)
        log_probs = np.empty(len(rows), np.float32)
        entropy = _score(
            outputs,
            self._latent,
            self._squares,
            actions,
            rows,
            epsilon,
            is_squashed,
            squash_epsilon,
            self._residuals,
            log_probs,
        )
        return log_probs, entropy

    def backward(
        self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, d_log_probs: np.ndarray, d_entropy: float
    ) -> np.ndarray:
        d_outputs = np.empty(self._residuals.shape[1:], np.float32)
        kept = (self._latent, self._slopes, self._residuals)
        _backward(*kept, d_log_probs, d_entropy, self._settings.is_squashed, self._d_squares, d_outputs, self._d_log_std)
        return d_outputs
