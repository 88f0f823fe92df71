"""The recurrence of one GRU layer, as torch defines it, over sequences in which episodes start.

Arrays are ``(n_sequences, length, ...)``, and gates lie in the order reset, update, new. What does not depend on the
previous step is left to the caller's matrix products. ``from_state`` and ``d_state`` are scratch space for one step.
"""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel


@helper
def _add_product(target: np.ndarray, vector: np.ndarray, matrix: np.ndarray) -> None:
    for i in range(len(vector)):
        factor = vector[i]
        row = matrix[i]
        for j in range(len(target)):
            target[j] += factor * row[j]


@helper
def _sigmoid(x: float) -> float:
    return np.float32(1) / (np.float32(1) + math.exp(-x))  # type: ignore[return-value]


@kernel
def gru_forward(
    from_inputs: np.ndarray,
    weights_t: np.ndarray,
    bias: np.ndarray,
    initial: np.ndarray,
    starts: np.ndarray,
    from_state: np.ndarray,
    previous: np.ndarray,
    gates: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Run the recurrence, and fill ``previous``, ``gates`` and ``outputs``.

    :param from_inputs: ``W_ih x + b_ih``.
    :param previous: Gets each step's incoming hidden state, which is zero where an episode starts.
    :param gates: Gets the three gates, and then ``W_hn h + b_hn``.
    :param outputs: Gets each step's new hidden state.
    """
    size = initial.shape[1]
    for sequence in range(starts.shape[0]):
        for step in range(starts.shape[1]):
            state = previous[sequence, step]
            given = from_inputs[sequence, step]
            own = gates[sequence, step]
            before = initial[sequence] if step == 0 else outputs[sequence, step - 1]
            for j in range(size):
                state[j] = 0 if starts[sequence, step] else before[j]
            for j in range(3 * size):
                from_state[j] = bias[j]
            _add_product(from_state, state, weights_t)
            for j in range(size):
                reset = _sigmoid(given[j] + from_state[j])
                update = _sigmoid(given[size + j] + from_state[size + j])
                new = 2 * _sigmoid(np.float32(2) * (given[2 * size + j] + reset * from_state[2 * size + j])) - 1  # tanh
                own[j] = reset
                own[size + j] = update
                own[2 * size + j] = new
                own[3 * size + j] = from_state[2 * size + j]
                outputs[sequence, step, j] = new + update * (state[j] - new)


@kernel
def gru_backward(
    d_outputs: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    previous: np.ndarray,
    gates: np.ndarray,
    d_state: np.ndarray,
    d_from_inputs: np.ndarray,
    d_from_state: np.ndarray,
) -> None:
    """Fill ``d_from_inputs`` and ``d_from_state`` with the gradients at ``W_ih x + b_ih`` and at ``W_hh h + b_hh``."""
    size = previous.shape[2]
    for sequence in range(starts.shape[0]):
        for step in range(starts.shape[1] - 1, -1, -1):
            own = gates[sequence, step]
            d_given = d_from_inputs[sequence, step]
            d_kept = d_from_state[sequence, step]
            is_last = step == starts.shape[1] - 1 or starts[sequence, step + 1]
            for j in range(size):
                reset = own[j]
                update = own[size + j]
                new = own[2 * size + j]
                total = d_outputs[sequence, step, j] + (0 if is_last else d_state[j])
                d_new = total * (1 - update) * (1 - new * new)
                d_given[j] = d_kept[j] = d_new * own[3 * size + j] * reset * (1 - reset)
                d_given[size + j] = d_kept[size + j] = total * (previous[sequence, step, j] - new) * update * (1 - update)
                d_given[2 * size + j] = d_new
                d_kept[2 * size + j] = d_new * reset
                d_state[j] = total * update
            _add_product(d_state, d_kept, weights)
