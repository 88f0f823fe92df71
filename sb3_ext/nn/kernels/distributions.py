"""Action distributions on a network's outputs: samples, log-probabilities, entropies and their gradients.

Throughout, ``outputs`` is ``(batch, n_outputs)``, and row i of it belongs to ``actions[rows[i]]``.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel

_HALF_LOG_2PI = 0.5 * math.log(2.0 * math.pi)


class Distribution(Protocol):
    """What an actor needs from the distribution on its outputs."""

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Turn float64 ``noise``, ``(batch, n_actions)``, into actions of that shape."""

    def score(self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """The log-probabilities, ``(batch,)``, and the mean entropy."""

    def backward(
        self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, d_log_probs: np.ndarray, d_entropy: float
    ) -> np.ndarray:
        """The gradient at ``outputs``, given the gradients at the log-probabilities and the mean entropy."""


@kernel
def _gaussian_sample(means: np.ndarray, log_std: np.ndarray, noise: np.ndarray, actions: np.ndarray) -> None:
    for k in range(len(log_std)):
        std = math.exp(log_std[k])
        for i in range(len(means)):
            actions[i, k] = means[i, k] + std * noise[i, k]


@kernel
def _gaussian_score(
    means: np.ndarray, log_std: np.ndarray, actions: np.ndarray, rows: np.ndarray, log_probs: np.ndarray
) -> float:
    log_probs[:] = 0.0
    entropy = 0.0
    for k in range(len(log_std)):
        precision = math.exp(-2.0 * log_std[k])
        log_scale = log_std[k] + _HALF_LOG_2PI
        entropy += log_scale + 0.5
        for i in range(len(rows)):
            error = actions[rows[i], k] - means[i, k]
            log_probs[i] -= 0.5 * precision * error * error + log_scale
    return entropy


@kernel
def _gaussian_backward(
    means: np.ndarray,
    log_std: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_probs: np.ndarray,
    d_entropy: float,
    d_means: np.ndarray,
    d_log_std: np.ndarray,
) -> None:
    for k in range(len(log_std)):
        precision = math.exp(-2.0 * log_std[k])
        d_total = d_entropy
        for i in range(len(rows)):
            error = actions[rows[i], k] - means[i, k]
            d_means[i, k] = d_log_probs[i] * precision * error
            d_total += d_log_probs[i] * (precision * error * error - 1.0)
        d_log_std[k] = d_total


class Gaussian:
    """Independent normals around the outputs, sampled from standard normal noise.

    :param log_std: Read in place, ``(n_actions,)``.
    :param d_log_std: Where ``backward`` writes its gradient.
    """

    def __init__(self, log_std: np.ndarray, d_log_std: np.ndarray) -> None:
        self._log_std = log_std
        self._d_log_std = d_log_std

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        actions = np.empty(outputs.shape, np.float32)
        _gaussian_sample(outputs, self._log_std, noise, actions)
        return actions

    def score(self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
        log_probs = np.empty(len(rows), np.float32)
        return log_probs, _gaussian_score(outputs, self._log_std, actions, rows, log_probs)

    def backward(
        self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, d_log_probs: np.ndarray, d_entropy: float
    ) -> np.ndarray:
        d_outputs = np.empty(outputs.shape, np.float32)
        _gaussian_backward(outputs, self._log_std, actions, rows, d_log_probs, d_entropy, d_outputs, self._d_log_std)
        return d_outputs


@helper
def _softmax(logits: np.ndarray, i: int, start: int, stop: int, probs: np.ndarray) -> tuple[float, float]:
    """Fill ``probs[i, start:stop]``, and return the log of the normaliser and the entropy."""
    largest = logits[i, start]
    for k in range(start + 1, stop):
        largest = max(largest, logits[i, k])
    mass = mean_logit = np.float32(0.0)
    for k in range(start, stop):
        probs[i, k] = math.exp(logits[i, k] - largest)
        mass += probs[i, k]
    for k in range(start, stop):
        probs[i, k] /= mass
        mean_logit += probs[i, k] * (logits[i, k] - largest)
    log_mass = math.log(mass)
    return largest + log_mass, log_mass - float(mean_logit)


@kernel
def _categorical_sample(
    logits: np.ndarray, bounds: np.ndarray, noise: np.ndarray, probs: np.ndarray, actions: np.ndarray
) -> None:
    for i in range(len(logits)):
        for group in range(len(bounds) - 1):
            start = bounds[group]
            stop = bounds[group + 1]
            _softmax(logits, i, start, stop, probs)
            k = start
            left = noise[i, group] - probs[i, start]
            while left >= 0.0 and k < stop - 1:
                k += 1
                left -= probs[i, k]
            while probs[i, k] == 0 and k > start:  # Rounding has led past the last legal action.
                k -= 1
            actions[i, group] = k - start


@helper
def _chosen(action: float, start: int, stop: int) -> int:
    # Callbacks may write anything into the buffer, and kernels do not check the bounds of an index.
    if not 0 <= action < stop - start:
        raise ValueError("A stored action lies outside the discrete action space.")
    return start + int(action)


@kernel
def _categorical_score(
    logits: np.ndarray, bounds: np.ndarray, actions: np.ndarray, rows: np.ndarray, probs: np.ndarray, log_probs: np.ndarray
) -> float:
    entropies = 0.0
    for i in range(len(rows)):
        log_probs[i] = 0.0
        for group in range(len(bounds) - 1):
            start = bounds[group]
            stop = bounds[group + 1]
            log_normaliser, entropy = _softmax(logits, i, start, stop, probs)
            log_probs[i] += logits[i, _chosen(actions[rows[i], group], start, stop)] - log_normaliser
            entropies += entropy
    return entropies / len(rows)


@kernel
def _categorical_backward(
    logits: np.ndarray,
    bounds: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    d_log_probs: np.ndarray,
    d_entropy: float,
    d_logits: np.ndarray,
) -> None:
    d_row_entropy = d_entropy / len(rows)
    for i in range(len(rows)):
        for group in range(len(bounds) - 1):
            start = bounds[group]
            stop = bounds[group + 1]
            log_normaliser, entropy = _softmax(logits, i, start, stop, d_logits)
            for k in range(start, stop):
                d_logits[i, k] *= -d_log_probs[i] - d_row_entropy * (logits[i, k] - log_normaliser + entropy)
            d_logits[i, _chosen(actions[rows[i], group], start, stop)] += d_log_probs[i]


class Categorical:
    """One softmax for each group of outputs, sampled from uniform noise.

    :param sizes: The number of choices in each group.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._bounds = np.cumsum([0, *sizes], dtype=np.int64)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        actions = np.empty(noise.shape, np.int64)
        _categorical_sample(outputs, self._bounds, noise, np.empty(outputs.shape, np.float32), actions)
        return actions

    def score(self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
        log_probs = np.empty(len(rows), np.float32)
        probs = np.empty(outputs.shape, np.float32)
        return log_probs, _categorical_score(outputs, self._bounds, actions, rows, probs, log_probs)

    def backward(
        self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, d_log_probs: np.ndarray, d_entropy: float
    ) -> np.ndarray:
        d_outputs = np.empty(outputs.shape, np.float32)
        _categorical_backward(outputs, self._bounds, actions, rows, d_log_probs, d_entropy, d_outputs)
        return d_outputs


class Bernoulli:
    """One binary action for each output, sampled from uniform noise. Each is a softmax over the logits ``(0, output)``."""

    def __init__(self, n_actions: int) -> None:
        self._pairs = Categorical([2] * n_actions)

    @staticmethod
    def _paired(outputs: np.ndarray) -> np.ndarray:
        logits = np.zeros((len(outputs), 2 * outputs.shape[1]), np.float32)
        logits[:, 1::2] = outputs
        return logits

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self._pairs.sample(self._paired(outputs), noise).astype(np.float32)

    def score(self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
        return self._pairs.score(self._paired(outputs), actions, rows)

    def backward(
        self, outputs: np.ndarray, actions: np.ndarray, rows: np.ndarray, d_log_probs: np.ndarray, d_entropy: float
    ) -> np.ndarray:
        return self._pairs.backward(self._paired(outputs), actions, rows, d_log_probs, d_entropy)[:, 1::2].copy()
