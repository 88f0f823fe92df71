"""DQN's loss and heads. ``functional.q_learning`` defines them."""

import math

import numpy as np

from sb3_ext.kernels.jit import helper, kernel


@kernel
def add_centred(values: np.ndarray, advantages: np.ndarray) -> None:
    """Turn ``advantages``, ``(batch, n_actions)``, into ``values + advantages - their mean``."""
    for row in range(len(advantages)):
        shift = values[row, 0]
        for action in range(advantages.shape[1]):
            shift -= advantages[row, action] / advantages.shape[1]
        for action in range(advantages.shape[1]):
            advantages[row, action] += shift


@kernel
def td_loss(
    q_values: np.ndarray,
    actions: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    d_q_values: np.ndarray,
    errors: np.ndarray,
) -> float:
    """The weighted Huber loss. It writes the gradient at ``q_values``, ``(batch, n_actions)``, and the absolute errors."""
    loss, n_rows = 0.0, len(q_values)
    for row in range(n_rows):
        taken = math.nan
        for action in range(q_values.shape[1]):
            taken = q_values[row, action] if action == actions[row, 0] else taken
        error = taken - targets[row]
        errors[row] = size = abs(error)
        loss += weights[row] * (size - 0.5 if size > 1.0 else 0.5 * error * error) / n_rows
        for action in range(q_values.shape[1]):
            d_q_values[row, action] = weights[row] * min(max(error, -1.0), 1.0) / n_rows if action == actions[row, 0] else 0.0
    return loss


@kernel
def td_targets(
    rewards: np.ndarray, discounts: np.ndarray, next_values: np.ndarray, choosing: np.ndarray, targets: np.ndarray
) -> None:
    """``reward + discount * next_values``, at the action that is largest in ``choosing``."""
    for row in range(len(rewards)):
        best = 0
        for action in range(1, choosing.shape[1]):
            best = action if choosing[row, action] > choosing[row, best] else best
        targets[row] = rewards[row] + discounts[row] * next_values[row, best]


@helper
def _log_sum_exp(logits: np.ndarray) -> float:
    largest, total = -math.inf, 0.0
    for logit in logits:
        largest = max(largest, logit)
    for logit in logits:
        total += math.exp(logit - largest)
    return largest + math.log(total)


@kernel
def softmax_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """The mean over rows of ``KL(softmax(first) || softmax(second))``, through logarithms."""
    divergence = 0.0
    for row in range(len(first)):
        own, other = _log_sum_exp(first[row]), _log_sum_exp(second[row])
        for action in range(first.shape[1]):
            log_p = first[row, action] - own
            divergence += math.exp(log_p) * (log_p - second[row, action] + other)
    return divergence / len(first)
