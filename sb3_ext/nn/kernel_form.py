"""A network's MLPs, weights and optimiser on kernels, with their results on the tape."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import torch as th

from sb3_ext.nn.kernels.mlp import Mlp
from sb3_ext.nn.kernels.penalty import PenalisedMlp
from sb3_ext.nn.kernels.simd import aligned_zeros
from sb3_ext.nn.kernels.threads import jobs_for
from sb3_ext.nn.layers import Modules, layout_of, parameters_of
from sb3_ext.nn.ops import Value, dense
from sb3_ext.nn.parameters import FlatParameters, FlatWeights
from sb3_ext.nn.tape import Node, Pullback, back_propagate


class _Pass:
    """An ``Mlp`` that keeps one forward pass for as long as a node can go back through it."""

    __slots__ = ("_idle", "mlp")

    def __init__(self, idle: list[Mlp]) -> None:
        self._idle = idle
        self.mlp = idle.pop()

    def __del__(self) -> None:
        self._idle.append(self.mlp)


class KernelForm:
    """Runs ``stacks`` on views of ``weights``. If those are ``FlatParameters``, it can train them."""

    def __init__(self, stacks: Sequence[Modules], weights: FlatWeights) -> None:
        self.weights = weights
        self._stacks = stacks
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
        """Whether the layers are those that this was built from, and their tensors still views of its arrays."""
        if self._parameters is None:
            is_bound = optimizer is None and self.weights.is_bound()
        else:
            is_bound = self._parameters.is_bound_to(optimizer)
        return is_bound and self._layouts == [layout_of(stack) for stack in stacks]

    def mlp(self, index: int) -> Mlp:
        """One that runs stack ``index``, and whose last pass nothing needs."""
        idle = self._idle[index]
        if not idle:
            idle.append(self.weights.mlp(self._stacks[index]))
        return idle[-1]

    def run(self, indices: Sequence[int], *inputs: Value) -> Value:
        """Give each of these stacks the ``inputs`` side by side, and put their outputs side by side."""
        is_tracked = th.is_grad_enabled() and (self._parameters is not None or Node in map(type, inputs))
        rows = dense(inputs[0]) if len(inputs) == 1 else np.concatenate([dense(each) for each in inputs], axis=1)
        if rows.ndim != 2:
            raise ValueError(f"A network's inputs must have the shape (batch, n), not {rows.shape}.")
        first = self.mlp(indices[0])
        work = len(rows) * first.n_weights * len(indices)
        jobs = jobs_for(work)
        outputs = [first.forward(rows, None, None, is_tracked, jobs)]
        for index in indices[1:]:
            outputs.append(self.mlp(index).forward(rows, None, None, is_tracked, jobs))
        if jobs is not None:
            jobs.run()
        joined = outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=1)
        if not is_tracked:
            return joined
        passes = [_Pass(self._idle[index]) for index in indices]
        for later in passes[1:]:  # On one thread they go back one after another.
            later.mlp.share_deltas(passes[0].mlp)
        links: list[tuple[Node, Pullback]] = []
        sources = self._sources
        if self._parameters is not None:
            links.append((self._leaf, partial(self._to_weights, self.n_steps, work, indices, passes)))
        start = 0
        for each in inputs:
            if type(each) is Node:
                links.append((each, partial(self._to_input, self.n_steps, work, passes, rows.shape[1] - start, each.shape[1])))
                sources |= each.sources
            start += each.shape[1]
        return Node(joined, links, sources)

    def _shares(self, n_steps: int, gradient: np.ndarray, n_stacks: int) -> list[np.ndarray]:
        """The gradient at each stack's outputs."""
        if n_steps != self.n_steps:
            raise RuntimeError("A loss uses a result of weights that have changed since. Call the network again.")
        if n_stacks == 1:
            return [dense(gradient)]
        width = gradient.shape[1] // n_stacks
        return [dense(gradient[:, start : start + width]) for start in range(0, gradient.shape[1], width)]

    def _to_weights(self, n_steps: int, work: int, indices: Sequence[int], passes: list[_Pass], gradient: np.ndarray) -> None:
        total = self.trained.gradient
        jobs = jobs_for(work)
        addends = []
        for index, each, share in zip(indices, passes, self._shares(n_steps, gradient, len(passes)), strict=True):
            if index in self._reached:  # An Mlp overwrites its entries.
                addends.append(aligned_zeros(len(total)))
                each.mlp.backward(share, addends[-1], jobs)
            else:
                each.mlp.backward(share, total, jobs)
                self._reached.add(index)
        if jobs is not None:
            jobs.run()
        for addend in addends:
            total += addend

    def _to_input(
        self, n_steps: int, work: int, passes: list[_Pass], n_last: int, width: int, gradient: np.ndarray
    ) -> np.ndarray:
        """For the input that takes the first ``width`` of the last ``n_last`` columns."""
        shares = self._shares(n_steps, gradient, len(passes))
        jobs = jobs_for(work)
        total = passes[0].mlp.propagate(shares[0], n_last, jobs)
        addends = []
        for index in range(1, len(passes)):
            addends.append(passes[index].mlp.propagate(shares[index], n_last, jobs))
        if jobs is not None:
            jobs.run()
        for addend in addends:
            total += addend
        return total[:, :width]

    def parameter(self, tensor: th.Tensor) -> Value:
        """A tensor that belongs to no stack."""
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
        """Leave the gradient of ``loss`` in each ``grad``, and say whether it reached so many stacks and other tensors."""
        self._reached.clear()
        if type(loss) is Node:
            back_propagate(loss, id(self))
        return len(self._reached) == n_parts


def tensors_of(stacks: Sequence[Modules], others: Sequence[th.Tensor]) -> list[th.Tensor]:
    """Those of some stacks, and then ``others``."""
    return [*parameters_of(stacks), *others]
