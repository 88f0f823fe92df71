"""The table of torch layers that kernels support, and the translation of a list of modules into kernel layers."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_ext.nn.kernels import activations
from sb3_ext.nn.kernels.activations import Activation
from sb3_ext.nn.kernels.layer_norm import ABSENT, Norm
from sb3_ext.nn.kernels.mlp import Layer

Modules = Sequence[nn.Module | tuple[nn.Module, ...]]
"""An MLP's modules in the order in which they run: each ``Linear``, then any ``LayerNorm``, then any activation.

The last entry may be a tuple of ``Linear`` heads. They read the same values, and their outputs are concatenated.
"""

_TANH = Activation(activations.TANH)
_RELU = Activation(activations.LEAKY_RELU)
_GELUS = {"none": Activation(activations.GELU), "tanh": Activation(activations.GELU_TANH)}


def _leaky_relu(module: nn.LeakyReLU) -> Activation | None:
    # The backward kernel infers the input's sign from the output's, which a negative slope would flip.
    return Activation(activations.LEAKY_RELU, float(module.negative_slope)) if module.negative_slope >= 0 else None


ACTIVATIONS: dict[type, Callable[..., Activation | None]] = {
    nn.Tanh: lambda _: _TANH,
    nn.ReLU: lambda _: _RELU,
    nn.LeakyReLU: _leaky_relu,
    nn.ELU: lambda module: Activation(activations.ELU, float(module.alpha)),
    nn.GELU: lambda module: _GELUS.get(module.approximate),
    nn.SiLU: lambda _: Activation(activations.SILU),
    nn.Mish: lambda _: Activation(activations.MISH),
}
"""For each type of activation, a function from the module to its kernel form, or to ``None`` for unsupported settings."""

LAYER_TYPES: frozenset[type] = frozenset({nn.Linear, nn.LayerNorm, *ACTIVATIONS})


class UnknownLayerError(ValueError):
    """Kernels cannot run a list of modules. The message is the reason."""


class Stage(NamedTuple):
    """A linear layer with what follows it. See ``Layer`` for ``is_sibling``."""

    linear: nn.Linear
    norm: nn.LayerNorm | None
    activation: Activation | None
    is_sibling: bool


def _checked_linear(module: object) -> nn.Linear:
    if type(module) is not nn.Linear:
        raise UnknownLayerError(f"its networks have a {type(module).__name__} where kernels need a Linear layer")
    if module._parameters.get("bias") is None:
        raise UnknownLayerError("one of its Linear layers has no bias")
    return module


def _activation_of(module: object) -> Activation:
    activation = ACTIVATIONS[type(module)](module)
    if activation is None:
        raise UnknownLayerError(f"{module} has no tuned form")
    return activation


def stages_of(modules: Modules) -> list[Stage]:
    """Group ``modules`` by linear layer, or raise ``UnknownLayerError``."""
    stages: list[Stage] = []
    for position, module in enumerate(modules):
        is_open = bool(stages) and stages[-1].activation is None
        if is_open and type(module) in ACTIVATIONS:
            stages[-1] = Stage(stages[-1].linear, stages[-1].norm, _activation_of(module), False)
        elif is_open and type(module) is nn.LayerNorm and stages[-1].norm is None:
            stages[-1] = Stage(stages[-1].linear, module, None, False)
        elif isinstance(module, tuple) and module and position == len(modules) - 1:
            stages += [Stage(_checked_linear(head), None, None, index > 0) for index, head in enumerate(module)]
        else:
            stages.append(Stage(_checked_linear(module), None, None, False))
    if not stages:
        raise UnknownLayerError("one of its networks has no layers")
    return stages


def _start_of(tensor: th.Tensor | None, starts: Mapping[th.Tensor, int]) -> int:
    return ABSENT if tensor is None else starts[tensor]


def layers_of(modules: Modules, starts: Mapping[th.Tensor, int], rounded: Container[nn.Module] = ()) -> list[Layer]:
    """``modules`` as kernel layers.

    :param starts: Each parameter's offset in the flat array.
    :param rounded: The linear layers that multiply in bf16.
    """
    layers = []
    for linear, module, activation, is_sibling in stages_of(modules):
        norm = None
        if module is not None:
            norm = Norm(module.eps, _start_of(module.weight, starts), _start_of(module.bias, starts))
        n_out, n_in = linear.weight.shape
        weight = starts[linear.weight]
        bias = starts[linear.bias]
        layers.append(Layer(n_in, n_out, weight, bias, activation or Activation(), norm, is_sibling, linear in rounded))
    return layers


def _layout_of_one(module: nn.Module | tuple[nn.Module, ...]) -> object:
    if isinstance(module, tuple):
        return layout_of(module)
    describe = ACTIVATIONS.get(type(module))
    if describe is not None:
        return describe(module)
    return type(module), vars(module).get("eps"), *map(id, module._parameters.values())


def layout_of(modules: Modules) -> list[object]:
    """A comparable summary of ``modules``. An ``Mlp`` that was built from them must be rebuilt if it changes."""
    return [_layout_of_one(module) for module in modules]


def linear_layers_of(modules: Modules) -> list[nn.Linear]:
    """Every ``nn.Linear`` among ``modules`` or nested inside them, in order. The modules may be of any kind."""
    layers: list[nn.Linear] = []
    for module in modules:
        if isinstance(module, tuple):
            layers += linear_layers_of(module)
        else:
            layers += [each for each in module.modules() if isinstance(each, nn.Linear)]
    return layers


def parameters_of(networks: Sequence[Modules]) -> list[nn.Parameter]:
    """The parameters that the modules of ``networks`` hold directly, in order. Those of submodules are left out."""
    parameters: list[nn.Parameter] = []
    for modules in networks:
        for module in modules:
            if isinstance(module, tuple):
                parameters += parameters_of([module])
            else:
                parameters += [each for each in module._parameters.values() if each is not None]
    return parameters
