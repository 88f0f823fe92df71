"""Critics on kernels: one on its agent's features alone, and two that also read a central observation."""

from typing import NamedTuple

import numpy as np
from torch import nn

from sb3_ext.multiagent.central import CentralTable
from sb3_ext.nn.kernels.mlp import Layer, Mlp
from sb3_ext.nn.kernels.operations import sum_rows_by_group
from sb3_ext.nn.kernels.threads import Jobs
from sb3_ext.nn.layers import layers_of, linear_layers_of, parameters_of
from sb3_ext.nn.parameters import FlatParameters, FlatWeights


class CriticInputs(NamedTuple):
    """An agent's own features, ``(n, n_features)``, and for a central critic each one's row in its table, ``(n,)``."""

    features: np.ndarray
    central_rows: np.ndarray


class Critic:
    """A critic that reads only its agent's features."""

    def __init__(self, mlp: Mlp) -> None:
        self._mlp = mlp

    def forward(self, inputs: CriticInputs, rows: np.ndarray, jobs: Jobs | None = None) -> np.ndarray:
        """The values of some ``rows`` of the inputs, ``(batch, 1)``, once any ``jobs`` have run."""
        return self._mlp.forward(inputs.features, rows, jobs=jobs)

    def backward(self, d_values: np.ndarray, gradient: np.ndarray, jobs: Jobs | None = None) -> None:
        """Backpropagate ``d_values`` into ``gradient``, as ``Mlp.backward`` does."""
        self._mlp.backward(d_values, gradient, jobs)


class CentralCritic(Critic):
    """A critic that also reads the central observation, joined on per minibatch so that no rollout copies the table."""

    def __init__(self, mlp: Mlp, table: CentralTable) -> None:
        super().__init__(mlp)
        self._table = table

    def forward(self, inputs: CriticInputs, rows: np.ndarray, jobs: Jobs | None = None) -> np.ndarray:
        joined = np.concatenate([inputs.features[rows], self._table.entries[inputs.central_rows[rows]]], axis=1)
        return self._mlp.forward(joined, jobs=jobs)


class GroupCritic(Critic):
    """The central critic of agents that share weights. They also share the work on each step's central observation.

    The first layer is ``W_own x + W_central s + b``, and its second term is computed once for each step. Kernels need the two
    blocks of columns apart, so they run on copies of the weights.
    """

    def __init__(self, modules: list[nn.Module], parameters: FlatParameters, table: CentralTable) -> None:
        self._table = table
        whole = linear_layers_of(modules)[0].weight
        n_hidden, n_inputs = whole.shape
        n_central = table.entries.shape[1]
        n_own = n_inputs - n_central
        others = [tensor for tensor in parameters_of([modules]) if tensor is not whole]
        sources = [whole[:, :n_own], whole[:, n_own:], *others]
        copies = [source.detach().clone().contiguous() for source in sources]
        no_bias = whole.new_zeros(n_hidden)
        flat = FlatWeights([*copies, no_bias])
        self._gradient = np.zeros_like(flat.weights)

        starts = dict(zip([whole, *others], map(flat.start_of, [copies[0], *copies[2:]]), strict=True))
        first, *later = layers_of(modules, starts)
        super().__init__(Mlp(flat.weights, [first._replace(n_in=n_own), *later]))
        self._central_term = Mlp(flat.weights, [Layer(n_central, n_hidden, flat.start_of(copies[1]), flat.start_of(no_bias))])

        blocks = [np.hsplit(view.reshape(whole.shape), [n_own]) for view in parameters.views(whole)]
        originals = [*zip(*blocks, strict=True), *map(parameters.views, others)]
        self._weights = []
        self._gradients = []
        for (weights, gradient), copy in zip(originals, copies, strict=True):
            span = slice(flat.start_of(copy), flat.start_of(copy) + weights.size)
            self._weights.append((weights, flat.weights[span].reshape(weights.shape)))
            self._gradients.append((gradient, self._gradient[span].reshape(weights.shape)))

    def forward(self, inputs: CriticInputs, rows: np.ndarray, jobs: Jobs | None = None) -> np.ndarray:
        for original, copy in self._weights:
            copy[...] = original
        steps, self._step_of_row = np.unique(inputs.central_rows[rows], return_inverse=True)
        self._n_steps = len(steps)
        terms = self._central_term.forward(self._table.entries, steps.astype(np.int64))
        return self._mlp.forward(inputs.features, rows, jobs=jobs, shifts=terms[self._step_of_row])

    def backward(self, d_values: np.ndarray, gradient: np.ndarray, jobs: Jobs | None = None) -> None:
        self._mlp.backward(d_values, self._gradient)
        d_terms = sum_rows_by_group(self._mlp.layer_output_gradients(0), self._step_of_row, self._n_steps)
        self._central_term.backward(d_terms, self._gradient)
        for original, copy in self._gradients:
            original[...] = copy
