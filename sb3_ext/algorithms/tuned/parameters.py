"""Torch parameters, gradients and optimiser state, moved into flat arrays that kernels and torch both use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ext.kernels.layers import NORM_EPSILON, TANH
from sb3_ext.kernels.mlp import Layer, Mlp, aligned_zeros
from sb3_ext.kernels.optimizers import adam_step, clip_norm, polyak_step, rmsprop_step
from sb3_ext.kernels.simd import LANES

MOMENTS: dict[type, tuple[str, ...]] = {th.optim.Adam: ("exp_avg", "exp_avg_sq"), th.optim.RMSprop: ("square_avg",)}
"""The optimisers that kernels can stand in for, and the tensors that each keeps for a parameter."""


def slope_of(activation: nn.Module) -> float | None:
    """The kernels' number for an activation, or ``None`` if they do not have it."""
    kind = type(activation)
    if kind is nn.LeakyReLU:
        slope = float(activation.negative_slope)  # type: ignore[arg-type]
        return slope if slope >= 0 else None
    return TANH if kind is nn.Tanh else 0.0 if kind is nn.ReLU else None


def without_norms(modules: Sequence[Any]) -> list[Any]:
    """The other modules, if every activation follows a ``LayerNorm`` that kernels have. Otherwise all of them."""
    are_plain = all(
        type(norm) is nn.LayerNorm
        and not norm.elementwise_affine
        and (norm.eps, norm.normalized_shape) == (NORM_EPSILON, (getattr(linear, "out_features", None),))
        for linear, norm in zip(modules[::3], modules[1::3], strict=False)
    )
    return [each for index, each in enumerate(modules) if index % 3 != 1 or not are_plain or len(modules) % 3 != 1]


def layout_of(modules: Sequence[nn.Module]) -> list[object]:
    """What an ``Mlp`` of alternating linear layers and activations was built from. It must be rebuilt if this changes."""
    return [[*map(id, module._parameters.values())] or slope_of(module) for module in modules]


def parameters_of(networks: Sequence[Sequence[nn.Module]]) -> list[Any]:
    """Those that the modules of some networks hold themselves, in order."""
    return [each for modules in networks for module in modules for each in module._parameters.values() if each is not None]


def _optimised_by(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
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
        self._address, self._weight_addresses = self.weights.ctypes.data, [tensor.data_ptr() for tensor in self._tensors]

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
        """Take in any weights that were rebound, as ``load_from_vector`` does."""
        for tensor, address in zip(self._tensors, self._weight_addresses, strict=True):
            if tensor.data_ptr() != address:
                tensor.data = self._adopt(self.weights, tensor, tensor.data)

    def mlp_arguments(self, modules: Sequence[Any]) -> tuple[np.ndarray, list[Layer], float]:
        """The kernels' form of linear layers with one kind of activation between them."""
        starts = self._starts
        layers = [Layer(m.weight.shape[1], m.weight.shape[0], starts[m.weight], starts[m.bias]) for m in modules[::2]]
        return self.weights, layers, (slope_of(modules[1]) or 0.0) if len(modules) > 1 else 0.0

    def mlp(self, modules: Sequence[Any]) -> Mlp:
        """Those layers, ready to run. Each activation may have a ``LayerNorm`` before it."""
        plain = without_norms(modules)
        return Mlp(*self.mlp_arguments(plain), is_normed=len(plain) < len(modules))

    def mirror(self, sources: Sequence[th.Tensor], targets: Sequence[th.Tensor]) -> "FlatWeights":
        """Lay out a target network's tensors as their ``sources`` lie here, so that they can ``follow``."""
        target_of = dict(zip(sources, targets, strict=True))
        return FlatWeights([target_of[tensor] for tensor in self._tensors])

    def follow(self, source: "FlatWeights", tau: float) -> None:
        """Polyak averaging: move by the share ``tau`` of the way to the weights that this is a ``mirror`` of."""
        polyak_step(self.weights, source.weights, tau)


class FlatParameters(FlatWeights):
    """Flat weights with their gradient and their optimiser's state, stepped as the optimiser would step them.

    Whatever rebinds a tensor, such as loading an optimiser's state, ends this: ask ``is_bound_to``.
    An optimiser that is not in ``MOMENTS`` keeps its state to itself, and takes its own steps.
    """

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        super().__init__(_optimised_by(optimizer))
        self._optimizer = optimizer
        self.gradient = aligned_zeros(len(self.weights))
        self._moments = {name: aligned_zeros(len(self.weights)) for name in MOMENTS.get(type(optimizer), ())}
        self._steps = np.zeros(len(self._tensors), np.float32)
        for index, tensor in enumerate(self._tensors):
            tensor.grad = self._adopt(self.gradient, tensor, tensor.grad)
            if self._moments:
                state = optimizer.state[tensor]
                for name, flat in self._moments.items():
                    state[name] = self._adopt(flat, tensor, state.get(name))
                self._steps[index] = float(state.get("step", 0))
                state["step"] = th.from_numpy(self._steps[index, ...])
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int]:
        # The first entry changes when this object is deep-copied, which separates the arrays from their views.
        addresses = [self.weights.ctypes.data]
        for tensor in _optimised_by(self._optimizer):
            gradient = tensor.grad
            addresses += (tensor.data_ptr(), 0 if gradient is None else gradient.data_ptr())
            if self._moments:
                addresses += map(th.Tensor.data_ptr, self._optimizer.state[tensor].values())
        return addresses

    def is_bound_to(self, optimizer: Any) -> bool:
        """Whether every tensor of ``optimizer`` is still a view of these arrays."""
        return optimizer is self._optimizer and self._current_addresses() == self._addresses

    def views(self, tensor: th.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A parameter's weights and gradient, flat."""
        return self._view(self.weights, tensor), self._view(self.gradient, tensor)

    def clip_gradient(self, max_norm: float) -> float:
        """Scale the gradient to at most ``max_norm``, and return the norm that it had."""
        return clip_norm(self.gradient, float(max_norm))

    def apply_gradient(self) -> None:
        """One step, with the settings that the optimiser's parameter group holds now."""
        group = self._optimizer.param_groups[0]
        lr, eps, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
        if "betas" in group:
            (mean, square), (beta1, beta2) = self._moments.values(), group["betas"]
            arrays = self.weights, self.gradient, mean, square, self._steps, self._ends
            adam_step(*arrays, lr, float(beta1), float(beta2), eps, decay)
        else:
            square = self._moments["square_avg"]
            rmsprop_step(self.weights, self.gradient, square, self._steps, lr, float(group["alpha"]), eps, decay)
