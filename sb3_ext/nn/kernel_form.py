"""The tuned form of a ``Network``: its MLPs run on kernels, and their results are recorded on the tape.

A "stack" is the list of modules of one MLP.
"""

from collections.abc import Container, Hashable, Sequence
from functools import partial

import numpy as np
import torch as th

from sb3_ext.nn.kernels.mlp import Mlp
from sb3_ext.nn.kernels.penalty import PenalisedMlp
from sb3_ext.nn.kernels.simd import aligned_zeros
from sb3_ext.nn.kernels.threads import jobs_for
from sb3_ext.nn.layers import Modules, layout_of
from sb3_ext.nn.ops import Value, dense
from sb3_ext.nn.parameters import FlatParameters, FlatWeights
from sb3_ext.nn.tape import Node, Pullback, back_propagate


class _Pass:
    """Holds the ``Mlp`` of each stack that ran, and so its activations, until no node can back-propagate through them."""

    __slots__ = ("_idle", "mlps", "n_steps", "work")

    def __init__(self, idle: list[list[Mlp]], indices: Sequence[int], n_steps: int, work: int) -> None:
        self._idle = idle
        self.n_steps = n_steps
        self.work = work
        self.mlps: dict[int, Mlp] = {}
        first = idle[indices[0]][-1]
        for index in indices:
            mlp = idle[index].pop()
            self.mlps[index] = mlp
            if mlp is not first:  # On one thread the backward passes run in turn, so they can share their scratch.
                mlp.share_deltas(first)

    def __del__(self) -> None:
        for index, mlp in self.mlps.items():
            self._idle[index].append(mlp)


class KernelForm:
    """Runs ``stacks`` on views of ``weights``, and can train them if ``weights`` is a ``FlatParameters``.

    :param rounded: The linear layers that multiply in bf16.
    """

    def __init__(self, stacks: Sequence[Modules], weights: FlatWeights, rounded: Container[th.nn.Module]) -> None:
        self.weights = weights
        self._stacks = stacks
        self._rounded = rounded
        self._layouts = [layout_of(stack) for stack in stacks]
        self._idle: list[list[Mlp]] = [[] for _ in stacks]
        self._penalised: PenalisedMlp | None = None
        self._parameters = weights if isinstance(weights, FlatParameters) else None
        self._sources = frozenset[Hashable]([id(self)])
        self._leaf = Node(weights.weights, (), self._sources)
        self._reached: set[int] = set()
        self.n_stacks = len(stacks)
        self.n_steps = 0

    def runs(self, stacks: Sequence[Modules], optimizer: th.optim.Optimizer | None) -> bool:
        """Whether this form is still valid: it was built from these layers, and their tensors still view its arrays."""
        if self._parameters is None:
            is_bound = optimizer is None and self.weights.is_bound()
        else:
            is_bound = self._parameters.is_bound_to(optimizer)
        return is_bound and self._layouts == [layout_of(stack) for stack in stacks]

    def mlp(self, index: int) -> Mlp:
        """An idle ``Mlp`` for stack ``index``, whose activations no backward pass needs."""
        idle = self._idle[index]
        if not idle:
            idle.append(self.weights.mlp(self._stacks[index], self._rounded))
        return idle[-1]

    def run(self, indices: Sequence[int], *inputs: Value) -> Value:
        """Run the stacks at ``indices`` on the concatenated ``inputs``, and concatenate their equally wide outputs."""
        is_tracked = th.is_grad_enabled() and (self._parameters is not None or Node in map(type, inputs))
        rows = dense(inputs[0]) if len(inputs) == 1 else np.concatenate([*map(dense, inputs)], axis=1)
        if rows.ndim != 2:
            raise ValueError(f"A network's inputs must have the shape (batch, n), not {rows.shape}.")
        first = self.mlp(indices[0])
        work = len(rows) * first.n_weights * len(indices)
        jobs = jobs_for(work)
        joined = np.empty((len(rows), first.n_outputs * len(indices)), np.float32)
        for position, index in enumerate(indices):
            mlp = self.mlp(index) if position else first
            mlp.forward(rows, None, None, is_tracked, jobs, joined, position * first.n_outputs)
        if jobs is not None:
            jobs.run()
        if not is_tracked:
            return joined
        kept = _Pass(self._idle, indices, self.n_steps, work)
        links: list[tuple[Node, Pullback]] = []
        sources = self._sources
        if self._parameters is not None:
            links.append((self._leaf, partial(self._to_weights, kept)))
        start = 0
        for each in inputs:
            if type(each) is Node:
                links.append((each, partial(self._to_input, kept, rows.shape[1] - start, each.shape[1])))
                sources |= each.sources
            start += each.shape[1]
        return Node(joined, links, sources)

    def _check_is_current(self, kept: _Pass) -> None:
        if kept.n_steps != self.n_steps:
            raise RuntimeError("A loss uses a result of weights that have changed since. Call the network again.")

    def _to_weights(self, kept: _Pass, gradient: np.ndarray) -> None:
        self._check_is_current(kept)
        d_outputs = dense(gradient)
        total = self.trained.gradient
        jobs = jobs_for(kept.work)
        addends = []
        for position, (index, mlp) in enumerate(kept.mlps.items()):
            if index in self._reached:  # Mlp.backward overwrites the gradient, so a second contribution needs its own array.
                addends.append(aligned_zeros(len(total)))
                mlp.backward(d_outputs, addends[-1], jobs, position * mlp.n_outputs)
            else:
                mlp.backward(d_outputs, total, jobs, position * mlp.n_outputs)
                self._reached.add(index)
        if jobs is not None:
            jobs.run()
        for addend in addends:
            total += addend

    def _to_input(self, kept: _Pass, n_last: int, width: int, gradient: np.ndarray) -> np.ndarray:
        """The gradient at the input that takes the first ``width`` of the last ``n_last`` columns."""
        self._check_is_current(kept)
        d_outputs = dense(gradient)
        jobs = jobs_for(kept.work)
        addends = []
        for position, mlp in enumerate(kept.mlps.values()):
            addends.append(mlp.propagate(d_outputs, n_last, jobs, position * mlp.n_outputs))
        if jobs is not None:
            jobs.run()
        total = addends.pop(0)
        for addend in addends:
            total += addend
        return total if width == n_last else total[:, :width]

    def parameter(self, tensor: th.Tensor) -> Value:
        """A parameter that belongs to no stack, such as gSDE's ``log_std``, as a value on the tape."""
        value = tensor.detach().numpy()
        if self._parameters is None or not th.is_grad_enabled():
            return value
        return Node(value, [(self._leaf, partial(self._to_parameter, tensor))], self._sources)

    def _to_parameter(self, tensor: th.Tensor, gradient: np.ndarray) -> None:
        total = self.trained.views(tensor)[1]
        if id(tensor) not in self._reached:
            total.fill(0)
            self._reached.add(id(tensor))
        total += gradient.reshape(-1)

    def gradient_penalty(self, inputs: np.ndarray) -> Node:
        """``mean (|grad f(inputs)| - 1)^2`` of the only stack."""
        if self._penalised is None:
            self._penalised = PenalisedMlp(*self.weights.mlp_arguments(self._stacks[0]))
        slopes = aligned_zeros(len(self.weights.weights))
        penalty = self._penalised.add_gradient_penalty(inputs, 1.0, slopes)

        def to_weights(gradient: np.ndarray) -> None:
            total = self.trained.gradient
            if 0 not in self._reached:
                total.fill(0)
                self._reached.add(0)
            total += float(gradient) * slopes

        return Node(np.array(penalty), [(self._leaf, to_weights)], self._sources)

    @property
    def trained(self) -> FlatParameters:
        """The weights with their gradient and their optimiser's state."""
        assert self._parameters is not None
        return self._parameters

    def back_propagate(self, loss: Value, n_parts: int) -> bool:
        """Leave the gradient of ``loss`` in each ``grad``. Return whether it reached ``n_parts`` stacks and lone tensors."""
        self._reached.clear()
        if type(loss) is Node:
            back_propagate(loss, id(self))
        return len(self._reached) == n_parts
