"""The KL divergence that measures how far DQN's parameter noise moves its policy."""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel


@helper
def _log_sum_exp(logits: np.ndarray) -> float:
    largest = -math.inf
    total = 0.0
    for logit in logits:
        largest = max(largest, logit)
    for logit in logits:
        total += math.exp(logit - largest)
    return largest + math.log(total)


@kernel
def softmax_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """The mean over rows of ``KL(softmax(first) || softmax(second))``, computed in log space."""
    divergence = 0.0
    for row in range(len(first)):
        own = _log_sum_exp(first[row])
        other = _log_sum_exp(second[row])
        for action in range(first.shape[1]):
            log_p = first[row, action] - own
            divergence += math.exp(log_p) * (log_p - second[row, action] + other)
    return divergence / len(first)
