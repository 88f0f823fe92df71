"""The diagonal blocks of the Fisher matrix: one for each layer, and one for each parameter of known curvature."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch as th
from torch import nn

from sb3_ext.core.errors import nearest_hint
from sb3_ext.optim.factors import Eigen, decompose, input_rows, output_rows, sum_of_outer_products

State = dict[str, Any]
Call = tuple[th.Tensor, th.Tensor]
"""A layer's input in one call, and the gradient of the summed log-likelihoods at its output."""

_SIDES = ("input", "output")
_LOG_STD_CURVATURE = 2.0  # The variance of z^2 - 1, which is a Gaussian's score in its log standard deviation.


class NoRuleError(ValueError):
    """Some parameters belong to no block."""


@dataclass(frozen=True, eq=False)
class ConstantBlock:
    """A parameter whose block is ``curvature`` times the identity."""

    name: str
    weight: th.Tensor
    curvature: float

    def gradient(self, weight_decay: float) -> th.Tensor:
        """A copy of the gradient. Only the weights of layers decay."""
        assert self.weight.grad is not None
        return self.weight.grad.clone()

    def solve(self, state: State, gradient: th.Tensor, damping: float) -> th.Tensor:
        """``(F + damping I)^-1 gradient``."""
        return gradient / (self.curvature + damping)

    def move(self, direction: th.Tensor, rate: float) -> None:
        """Add ``rate * direction``, which is laid out as ``gradient`` gives it."""
        self.weight.add_(direction, alpha=rate)


@dataclass(frozen=True, eq=False)
class LayerBlock:
    """A layer as one ``(n_out, n_in)`` matrix, whose last column is the bias. Its block is ``A (x) G``."""

    name: str
    layer: nn.Module
    weight: th.Tensor
    bias: th.Tensor | None
    max_factor_size: float

    @property
    def sizes(self) -> tuple[int, int]:
        """The sizes of A and G."""
        return self.weight.shape[1:].numel() + (self.bias is not None), len(self.weight)

    def gradient(self, weight_decay: float) -> th.Tensor:
        """A copy of the gradient, as one matrix."""
        assert self.weight.grad is not None
        weights = self.weight.grad.add(self.weight, alpha=weight_decay) if weight_decay else self.weight.grad
        weights = weights.flatten(1)
        if self.bias is None:
            return weights.clone(memory_format=th.contiguous_format)
        bias = self.bias.grad if self.bias.requires_grad and self.bias.grad is not None else th.zeros_like(self.bias)
        return th.cat([weights, bias[:, None]], dim=1)

    def move(self, direction: th.Tensor, rate: float) -> None:
        """Add ``rate * direction``, which is laid out as ``gradient`` gives it."""
        if self.bias is not None:
            self.bias.add_(direction[:, -1], alpha=rate * self.bias.requires_grad)
            direction = direction[:, :-1]
        self.weight.add_(direction.view(self.weight.shape), alpha=rate)

    def observe(self, state: State, calls: Sequence[Call], n_samples: int, decay: float, n_averaged: int) -> bool:
        """Update the running factors with a batch. Return False, and skip the batch, if it holds a NaN or an infinity.

        ``A = sum(x x^T) / (N T^2)`` and ``G = sum(g g^T) T / N``, for ``N`` samples. ``T`` counts how often the weights
        apply to one sample: at each pixel of a convolution, along a linear layer's inner input dimensions, and in each call.

        :param n_averaged: The factors are a plain mean up to this many batches, and an exponential moving average afterwards.
        """
        dtype = self.weight.dtype
        n_in, n_out = self.sizes
        outputs = [output_rows(self.layer, gradients.to(dtype)) for _, gradients in calls]
        inputs = (rows for each, _ in calls for rows in input_rows(self.layer, each.to(dtype), self.bias is not None))
        n_positions = sum(map(len, outputs)) / n_samples
        factors = (
            sum_of_outer_products(inputs, n_in > self.max_factor_size).div_(n_samples * n_positions**2),
            sum_of_outer_products(outputs, n_out > self.max_factor_size).mul_(n_positions / n_samples),
        )
        if "n_batches" not in state:
            state.update({f"{side}_factor": th.zeros_like(each) for side, each in zip(_SIDES, factors, strict=True)})
            state["n_batches"] = 0
        if not math.isfinite(factors[0].sum().item() + factors[1].sum().item()):
            return False
        state["n_batches"] += 1
        share = 1 / state["n_batches"] if state["n_batches"] <= max(n_averaged, 1) else 1 - decay
        for side, factor in zip(_SIDES, factors, strict=True):
            state[f"{side}_factor"].lerp_(factor, share)
        return True

    def fit_factors(self, state: State) -> None:
        """Convert between full and diagonal factors, for a state that was saved under another ``max_factor_size``."""
        for side, size in zip(_SIDES, self.sizes, strict=True):
            factor = state.get(f"{side}_factor")
            if factor is not None and (factor.ndim == 1) != (size > self.max_factor_size):
                state[f"{side}_factor"] = factor.diag().clone()
                for stale in (f"{side}_basis", "input_eigenvalues"):
                    state.pop(stale, None)

    def refresh(self, state: State) -> list[Eigen]:
        """Decompose both factors."""
        results = []
        for side in _SIDES:
            eigen = decompose(flush_tiny(state[f"{side}_factor"]), state.get(f"{side}_basis"))
            results.append(eigen)
            state[f"{side}_eigenvalues"] = eigen.values
            if eigen.basis is not None:
                state[f"{side}_basis"] = flush_tiny(eigen.basis)
        return results

    def solve(self, state: State, gradient: th.Tensor, damping: float) -> th.Tensor:
        """``(A (x) G + damping I)^-1 gradient``, from the latest eigendecomposition."""
        left = state.get("output_basis")
        right = state.get("input_basis")
        matrix = gradient if left is None else left.T @ gradient
        matrix = matrix if right is None else matrix @ right
        matrix = matrix / th.outer(state["output_eigenvalues"], state["input_eigenvalues"]).add_(damping)
        matrix = matrix if left is None else left @ matrix
        return matrix if right is None else matrix @ right.T


Block = ConstantBlock | LayerBlock


def flush_tiny(tensor: th.Tensor) -> th.Tensor:
    """Zero, in place, the entries that are decaying towards denormals, which slow a CPU a hundredfold and upset LAPACK."""
    return tensor.masked_fill_(tensor.abs() < 1e-24, 0.0)


def find_blocks(
    model: nn.Module, params: Sequence[th.Tensor], curvatures: Mapping[str, float], max_factor_size: float
) -> list[Block]:
    """Assign each of ``params`` to a block. Raise ``NoRuleError``, with their names, if some fit no kind of block."""
    names: dict[th.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if any(parameter not in names for parameter in params):
        raise ValueError("KFAC's params must be parameters of its model. Pass the module that holds them all.")
    for name in curvatures.keys() - set(names.values()):
        raise ValueError(f"curvatures names {name!r}, which is not a parameter. {nearest_hint(name, names.values())}")
    remaining = {parameter: names[parameter] for parameter in params}
    blocks: list[Block] = []
    for parameter, name in list(remaining.items()):
        if parameter.dtype not in (th.float32, th.float64):
            raise ValueError(f"KFAC needs float32 or float64 weights, but {name} is {parameter.dtype}. Use autocast instead.")
        if name in curvatures or (name.endswith("log_std") and parameter.shape[:-1].numel() == 1):
            blocks.append(ConstantBlock(remaining.pop(parameter), parameter, curvatures.get(name, _LOG_STD_CURVATURE)))
    n_owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    for name, layer in model.named_modules():
        weight = layer._parameters.get("weight")
        bias = layer._parameters.get("bias")
        if _is_plain_layer(layer) and weight is not None and weight in remaining and n_owners[weight] == 1:
            bias = bias if bias in remaining and n_owners[bias] == 1 else None
            block = LayerBlock(name or type(layer).__name__, layer, weight, bias, max_factor_size)
            blocks.append(block)
            _warn_if_large(block)
            remaining = {
                parameter: own for parameter, own in remaining.items() if parameter is not weight and parameter is not bias
            }
    if remaining:
        raise NoRuleError(
            f"KFAC has no rule for {', '.join(_described(model, name) for name in remaining.values())}. It factors Linear and "
            "ungrouped Conv2d layers that own their weights. Freeze these parameters, or give each a constant curvature, "
            f"as in curvatures={{{next(iter(remaining.values()))!r}: 1.0}}."
        )
    return blocks


def _is_plain_layer(layer: Any) -> bool:
    forward = type(layer).forward
    return forward is nn.Linear.forward or (forward is nn.Conv2d.forward and layer.groups == 1)


def _described(model: nn.Module, name: str) -> str:
    return f"{name} (in a {type(model.get_submodule(name.rpartition('.')[0])).__name__})"


def _warn_if_large(block: LayerBlock) -> None:
    for side, size in zip(_SIDES, block.sizes, strict=True):
        if size > block.max_factor_size:
            gigabytes = 2 * size**2 * block.weight.element_size() / 1e9
            warnings.warn(
                f"The {side} factor of layer {block.name!r} is {size} by {size}, and would take {gigabytes:.2g} GB with its "
                "basis, so KFAC keeps only its diagonal. Narrow the layer, or raise max_factor_size.",
                stacklevel=1,
            )
