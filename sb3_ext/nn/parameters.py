"""Torch parameters, gradients and optimiser state, moved into flat arrays that kernels and torch both use."""

from collections.abc import Container, Sequence

import numpy as np
import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_ext.nn.kernels.mlp import Layer, Mlp
from sb3_ext.nn.kernels.optimizers import adam_step, clip_norm, polyak_step, rmsprop_step
from sb3_ext.nn.kernels.simd import LANES, aligned_zeros
from sb3_ext.nn.kernels.threads import Arguments, Divisible, Jobs, jobs_for, run_divided
from sb3_ext.nn.layers import Modules, layers_of

MOMENTS: dict[type, dict[str, float]] = {
    th.optim.Adam: {"exp_avg": 0.0, "exp_avg_sq": 0.0},
    th.optim.AdamW: {"exp_avg": 0.0, "exp_avg_sq": 0.0},
    th.optim.RMSprop: {"square_avg": 0.0},
    RMSpropTFLike: {"square_avg": 1.0},
}
"""The optimisers that kernels implement, each with the names and initial values of its per-parameter state."""

# The time to update one weight, in multiply-adds of a matrix product.
_STEP_WORK = 32
_POLYAK_WORK = 14


def optimised_by(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    """The parameters of all of the optimiser's groups, in order."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class FlatWeights:
    """Makes tensors views of one flat array. Torch then sees at once what kernels write, and kernels what torch writes."""

    def __init__(self, tensors: Sequence[th.Tensor]) -> None:
        self._tensors = list(tensors)
        # Each tensor starts on a cache line, as torch's own do. BLAS rounds differently otherwise, and a model would
        # not predict quite what its saved copy does.
        self._ends = np.cumsum([-(-tensor.numel() // LANES) * LANES for tensor in self._tensors])
        self._starts = dict(zip(self._tensors, [0, *self._ends[:-1].tolist()], strict=True))
        self.weights = aligned_zeros(self._ends[-1])
        for tensor in self._tensors:
            tensor.data = self._adopt(self.weights, tensor, tensor.data)
        self._address = self.weights.ctypes.data
        self._weight_addresses = [tensor.data_ptr() for tensor in self._tensors]

    def start_of(self, tensor: th.Tensor) -> int:
        """The offset of ``tensor`` in ``weights``."""
        return self._starts[tensor]

    def _view(self, flat: np.ndarray, tensor: th.Tensor) -> np.ndarray:
        return flat[self._starts[tensor] :][: tensor.numel()]

    def _adopt(self, flat: np.ndarray, tensor: th.Tensor, values: th.Tensor | None) -> th.Tensor:
        view = th.from_numpy(self._view(flat, tensor)).view(tensor.shape)
        return view if values is None else view.copy_(values)

    def is_bound(self) -> bool:
        """Whether the tensors are still views of the array. Rebinding one ends that, and so does a deep copy."""
        return (
            self.weights.ctypes.data == self._address and [*map(th.Tensor.data_ptr, self._tensors)] == self._weight_addresses
        )

    def reclaim_weights(self) -> None:
        """Make tensors views again after something, such as ``load_from_vector``, has rebound their ``data``."""
        for tensor, address in zip(self._tensors, self._weight_addresses, strict=True):
            if tensor.data_ptr() != address:
                tensor.data = self._adopt(self.weights, tensor, tensor.data)

    def mlp_arguments(self, modules: Modules, rounded: Container[th.nn.Module] = ()) -> tuple[np.ndarray, list[Layer]]:
        """The arguments of ``Mlp`` for ``modules``, which must pass ``why_not_mlp``."""
        return self.weights, layers_of(modules, self._starts, rounded)

    def mlp(self, modules: Modules, rounded: Container[th.nn.Module] = ()) -> Mlp:
        """A new ``Mlp`` over ``modules``, with its own scratch. The ``rounded`` layers multiply in bf16."""
        return Mlp(*self.mlp_arguments(modules, rounded))

    def mirror(self, sources: Sequence[th.Tensor], targets: Sequence[th.Tensor]) -> "FlatWeights":
        """Flatten a target network's tensors in the layout of their ``sources`` here, so that it can ``follow`` them."""
        target_of = dict(zip(sources, targets, strict=True))
        return FlatWeights([target_of[tensor] for tensor in self._tensors])

    def follow(self, source: "FlatWeights", tau: float) -> None:
        """Polyak update towards ``source``, of which these weights must be a ``mirror``."""
        run_divided(polyak_step, (self.weights, source.weights, tau), _POLYAK_WORK * len(self.weights))


class FlatParameters(FlatWeights):
    """Flat weights with their gradient and their optimiser's state, stepped as the optimiser would step them.

    Rebinding a tensor, as loading an optimiser's state does, breaks the views: check with ``is_bound_to``.
    An optimiser that is not in ``MOMENTS`` keeps its own state, and must take its own steps.
    """

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        super().__init__(optimised_by(optimizer))
        self._optimizer = optimizer
        self.gradient = aligned_zeros(len(self.weights))
        first_values = MOMENTS.get(type(optimizer), {})
        self._moments = {name: aligned_zeros(len(self.weights)) for name in first_values}
        self._steps = np.zeros(len(self._tensors), np.float32)
        self._is_tf_like = type(optimizer) is RMSpropTFLike
        for index, tensor in enumerate(self._tensors):
            tensor.grad = self._adopt(self.gradient, tensor, tensor.grad)
            if not self._moments:
                continue
            state = optimizer.state[tensor]
            for name, flat in self._moments.items():
                self._view(flat, tensor)[:] = first_values[name]
                state[name] = self._adopt(flat, tensor, state.get(name))
            if self._is_tf_like:  # It counts in Python integers, which cannot be views.
                state.setdefault("step", 0)
            else:
                self._steps[index] = float(state.get("step", 0))
                state["step"] = th.from_numpy(self._steps[index, ...])
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int]:
        # The first entry changes when this object is deep-copied, which separates the arrays from their views.
        addresses = [self.weights.ctypes.data]
        for tensor in optimised_by(self._optimizer):
            gradient = tensor.grad
            addresses += (tensor.data_ptr(), 0 if gradient is None else gradient.data_ptr())
            if self._moments:
                state = self._optimizer.state[tensor]
                addresses += [each.data_ptr() for each in state.values() if not isinstance(each, int)]
        return addresses

    def is_bound_to(self, optimizer: object) -> bool:
        """Whether every tensor of ``optimizer`` is still a view of these arrays."""
        return optimizer is self._optimizer and self._current_addresses() == self._addresses

    def views(self, tensor: th.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A parameter's weights and gradient, flat."""
        return self._view(self.weights, tensor), self._view(self.gradient, tensor)

    def clip_gradient(self, max_norm: float) -> float:
        """Scale the gradient to at most ``max_norm``, and return the norm that it had."""
        return clip_norm(self.gradient, float(max_norm))

    def apply_gradient(self, jobs: Jobs | None = None) -> None:
        """One optimiser step, with the current settings of its parameter group. With ``jobs``, the step is only queued."""
        group = self._optimizer.param_groups[0]
        lr = float(group["lr"])
        eps = float(group["eps"])
        decay = float(group["weight_decay"])
        moments = self._moments
        if "exp_avg" in moments:
            arrays = (self.weights, self.gradient, moments["exp_avg"], moments["exp_avg_sq"], self._steps)
            beta1, beta2 = group["betas"]
            # Older versions of torch have no such entry, and tell by the class alone.
            is_decoupled = bool(group.get("decoupled_weight_decay", type(self._optimizer) is th.optim.AdamW))
            self._step(adam_step, (*arrays, self._ends, lr, float(beta1), float(beta2), eps, decay, is_decoupled), jobs)
        else:
            settings = (lr, float(group["alpha"]), eps, decay, self._is_tf_like)
            self._step(rmsprop_step, (self.weights, self.gradient, moments["square_avg"], self._steps, *settings), jobs)
        if self._is_tf_like:
            for state in self._optimizer.state.values():
                state["step"] += 1

    def _step(self, step: Divisible, arguments: Arguments, callers_jobs: Jobs | None) -> None:
        jobs = callers_jobs or jobs_for(_STEP_WORK * len(self.weights))
        if jobs is None:
            step(*arguments, False, 0, 1)
            return
        self._steps += 1
        jobs.add(step, (*arguments, True))
        if callers_jobs is None:
            jobs.run()
