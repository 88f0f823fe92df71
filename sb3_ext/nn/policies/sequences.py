"""A recurrent network over sequences in which episodes start, with no Python loop over time.

A state is ``(n_parts, n_layers, n_sequences, size)``, with one part for a GRU and two for an LSTM.
"""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ext.nn.kernels.gru import gru_backward, gru_forward
from sb3_ext.nn.kernels.jit import is_compiling

_MOST_PADDING = 4
_LARGEST_KERNEL_GRU = 128  # Larger weights leave the cache, and torch's batched products win.


def advance(network: nn.RNNBase, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The outputs for ``inputs`` of ``(length, n_sequences, n_features)``, with no resets, and the state after them."""
    if len(state) == 1:
        outputs, hidden = network(inputs, state[0])
        return outputs, hidden[None]
    outputs, parts = network(inputs, tuple(state))
    return outputs, th.stack(parts)


def unroll(network: nn.RNNBase, inputs: th.Tensor, state: th.Tensor, starts: np.ndarray) -> th.Tensor:
    """The outputs of ``network`` along sequences, with its state zeroed wherever an episode starts.

    :param inputs: A row for each step, one sequence after the other. The result has the same rows.
    :param state: The state before each sequence. It gets no gradient.
    :param starts: Where episodes start, ``(n_sequences, length)``.
    """
    if not _has_kernel(network, inputs):
        return _unroll_padded(network, inputs, state.detach(), starts)
    for initial, (input_weights, weights, input_bias, bias) in zip(state[0], network.all_weights, strict=True):
        inputs = _GruLayer.apply(nn.functional.linear(inputs, input_weights, input_bias), weights, bias, initial, starts)
    return inputs


def _unroll_padded(network: nn.RNNBase, inputs: th.Tensor, state: th.Tensor, starts: np.ndarray) -> th.Tensor:
    """Cut the sequences where episodes start, and run the pieces side by side."""
    is_first = starts.copy()
    is_first[:, 0] = True
    firsts = np.flatnonzero(is_first)
    piece_of = np.cumsum(is_first) - 1
    lengths = np.diff(firsts, append=starts.size)
    step_of = np.arange(starts.size) - firsts[piece_of]
    is_fresh = th.as_tensor(starts.reshape(-1)[firsts], device=state.device)[:, None]
    initial = state[:, :, firsts // starts.shape[1]].masked_fill(is_fresh, 0.0)
    # If padding every piece to the longest would waste too much, pieces run in buckets of similar length.
    is_wasteful = lengths.max() * len(lengths) > _MOST_PADDING * starts.size
    buckets = (np.log(lengths) / np.log(_MOST_PADDING)).astype(int) * is_wasteful
    outputs = inputs.new_empty(starts.size, network.hidden_size)
    for bucket in np.unique(buckets):
        is_chosen = buckets == bucket
        rows = np.flatnonzero(is_chosen[piece_of])
        steps = step_of[rows]
        columns = (np.cumsum(is_chosen) - 1)[piece_of[rows]]
        padded = inputs.new_zeros(lengths[is_chosen].max(), is_chosen.sum(), inputs.shape[1])
        padded[steps, columns] = inputs[rows]
        padded_outputs, _ = advance(network, padded, initial[:, :, np.flatnonzero(is_chosen)].contiguous())
        outputs[rows] = padded_outputs[steps, columns]
    return outputs


def _has_kernel(network: nn.RNNBase, inputs: th.Tensor) -> bool:
    """Whether our GRU kernel can run ``network``. On a CPU, torch fuses an LSTM, but takes a dozen operations a GRU step."""
    is_plain = type(network) is nn.GRU and network.bias and not (network.dropout or network.bidirectional)
    is_hooked = network._forward_hooks or network._forward_pre_hooks or network._backward_hooks or "forward" in vars(network)
    is_small = network.hidden_size <= _LARGEST_KERNEL_GRU and inputs.is_cpu and inputs.dtype is th.float32
    return is_plain and is_small and not is_hooked and is_compiling()


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class _GruLayer(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, from_inputs: th.Tensor, weights: th.Tensor, bias: th.Tensor, initial: th.Tensor, starts: Any) -> Any:
        size = len(bias) // 3
        starts = np.ascontiguousarray(starts)
        if initial.shape != (len(starts), size) or len(from_inputs) != starts.size:
            raise ValueError(f"Sequences of {starts.shape} do not fit {len(from_inputs)} rows and a state of {initial.shape}.")
        previous, gates, outputs = (np.empty((*starts.shape, n * size), np.float32) for n in (1, 4, 1))
        given = _array(from_inputs).reshape(*starts.shape, -1)
        gru_forward(
            given,
            _array(weights.T),
            _array(bias),
            _array(initial),
            starts,
            np.empty(3 * size, np.float32),
            previous,
            gates,
            outputs,
        )
        ctx.save_for_backward(weights)
        ctx.steps = starts, previous, gates
        return th.from_numpy(outputs.reshape(-1, size))

    @staticmethod
    def backward(ctx: Any, d_outputs: th.Tensor) -> Any:
        (weights,) = ctx.saved_tensors
        starts, previous, gates = ctx.steps
        gradients = [np.empty((*starts.shape, len(weights)), np.float32) for _ in range(2)]
        scratch = np.empty(previous.shape[2], np.float32)
        gru_backward(_array(d_outputs).reshape(previous.shape), _array(weights), starts, previous, gates, scratch, *gradients)
        d_from_inputs, d_from_state, states = (th.from_numpy(each).flatten(0, 1) for each in (*gradients, previous))
        return d_from_inputs, d_from_state.T @ states, d_from_state.sum(0), None, None
