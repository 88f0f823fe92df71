"""Whether kernels would compute just what torch computes. Each check returns a reason why not, or ``None``.

Only exact, known types pass, so that an overridden method or a hook is never skipped.
"""

from collections.abc import Collection, Sequence
from functools import cache

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ext.core.overrides import acting_type
from sb3_ext.nn.kernels.jit import is_compiling
from sb3_ext.nn.kernels.penalty import can_penalise
from sb3_ext.nn.layers import LAYER_TYPES, Modules, Stage, UnknownLayerError, layers_of, parameters_of, stages_of
from sb3_ext.nn.parameters import MOMENTS, optimised_by

MLP_MODULES: frozenset[type] = LAYER_TYPES | {FlattenExtractor, CombinedExtractor, nn.Flatten, nn.ModuleDict, nn.Sequential}
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_OPTIMIZER_FLAGS = ("amsgrad", "maximize", "momentum", "centered", "differentiable")
_GLOBAL_HOOKS = (
    *(getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS),
    *(th.optim.Optimizer.profile_hook_step.__globals__[f"_global_optimizer_{when}_hooks"] for when in ("pre", "post")),
)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


@cache
def _method_names(cls: type) -> frozenset[str]:
    return frozenset(name for name in dir(cls) if callable(getattr(cls, name, None))) | {"_compiled_call_impl"}


def _why_altered(thing: object, hooks: Sequence[str]) -> str | None:
    attributes = vars(thing)
    name = type(thing).__name__
    if any(map(attributes.get, hooks)):
        return f"a hook is registered on its {name}"
    kind: type = type(thing)
    replaced = _method_names(kind).intersection(attributes)
    if replaced:
        return f"{min(replaced)} was replaced on its {name}"
    return None


def why_altered_module(module: nn.Module) -> str | None:
    """Check that ``module`` itself has no hook, and no method that was replaced on the instance."""
    return _why_altered(module, _MODULE_HOOKS)


def why_not_modules(module: nn.Module | None, known_types: Collection[type]) -> str | None:
    """Check that ``module`` and all below it are unaltered instances of ``known_types``."""
    if module is None or type(module) not in known_types:
        return f"{type(module).__name__} has no tuned form"
    if reason := _why_altered(module, _MODULE_HOOKS):
        return reason
    for child in module._modules.values():
        if reason := why_not_modules(child, known_types):
            return reason
    return None


def _sizes_fit(stages: Sequence[Stage], n_inputs: int, n_outputs: int | None) -> bool:
    n_read = n_inputs
    n_written = n_inputs
    for linear, norm, _, is_sibling in stages:
        if not is_sibling:
            n_read = n_written
            n_written = 0
        units = linear.bias.shape
        if len(units) != 1 or linear.weight.shape != (*units, n_read):
            return False
        if norm is not None and {norm.normalized_shape, *(each.shape for each in parameters_of([[norm]]))} != {units}:
            return False
        n_written += units[0]
    return n_outputs in (None, n_written)


def why_not_mlp(modules: Modules, n_inputs: int | None = None, n_outputs: int | None = None) -> str | None:
    """Check that ``modules`` are known layers in an order that kernels support, and that all sizes fit together."""
    if not is_compiling():
        return "Numba's compiler is turned off"
    try:
        stages = stages_of(modules)
    except UnknownLayerError as error:
        return str(error)
    if n_inputs is None:
        n_inputs = stages[0].linear.weight.shape[1]
    return None if _sizes_fit(stages, n_inputs, n_outputs) else "the sizes of its layers do not fit together"


def why_not_penalty(modules: Modules) -> str | None:
    """Check that ``PenalisedMlp`` can run ``modules``, which ``why_not_mlp`` admits."""
    if can_penalise(layers_of(modules, dict.fromkeys(parameters_of([modules]), 0))):
        return None
    return "its gradient penalty is tuned only for tanh, ReLU and LeakyReLU, without LayerNorm"


def only_flattens(extractor: object) -> bool:
    """Whether a features extractor computes what ``features.flat_features`` does."""
    if type(extractor) is CombinedExtractor:
        return all(type(member) is nn.Flatten for member in extractor.extractors.values())
    return type(extractor) is FlattenExtractor and type(extractor.flatten) is nn.Flatten


def why_not_observations(space: spaces.Space) -> str | None:
    """Check that ``space`` holds no images, which stay bytes only in torch."""
    members = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return "its observations hold images" if any(map(is_image_space, members)) else None


def why_not_optimizer(optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor]) -> str | None:
    """Check that ``optimizer`` is one of ``MOMENTS``, unaltered, over just ``parameters``, in float32 on the CPU."""
    if type(optimizer) not in MOMENTS:
        return f"its optimiser is {type(optimizer).__name__}, not Adam, AdamW, RMSprop or RMSpropTFLike"
    if len(optimizer.param_groups) > 1:
        return "its optimiser does not hold exactly its networks' parameters, in one group"
    for flag in _OPTIMIZER_FLAGS:
        if optimizer.param_groups[0].get(flag):
            return f"its optimiser uses {flag}"
    return why_not_parameters(optimizer, parameters) or _why_altered(optimizer, _OPTIMIZER_HOOKS)


def why_not_parameters(optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor]) -> str | None:
    """Check that kernels can compute the gradient for ``optimizer``, whoever then applies it."""
    if sorted(map(id, optimised_by(optimizer))) != sorted(map(id, parameters)):
        return "its optimiser does not hold exactly its networks' parameters"
    if len(set(map(id, parameters))) < len(parameters):
        return "its networks share parameters"
    if has_global_hooks():
        return "a global torch hook is registered"
    for parameter in parameters:
        if not parameter.is_cpu or parameter.dtype is not th.float32:
            return f"its weights are {parameter.dtype} on {parameter.device}, not float32 on the CPU"
        if not parameter.requires_grad:
            return "some of its parameters are frozen"
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return "a hook is registered on one of its parameters"
    return None


def why_not_target(targets: Sequence[th.Tensor], sources: Sequence[th.Tensor]) -> str | None:
    """Check that ``targets`` are separate tensors, each like its source."""
    are_alike = [(t.shape, t.dtype, t.device) for t in targets] == [(s.shape, s.dtype, s.device) for s in sources]
    are_separate = len(set(map(id, [*targets, *sources]))) == 2 * len(sources)
    return None if are_alike and are_separate else "its target networks are not separate copies of the trained ones"


def why_not_unaltered(thing: object, known_types: Collection[type]) -> str | None:
    """Check that ``thing``, which is not a module, is an unaltered instance of ``known_types``."""
    return _why_altered(thing, ()) if acting_type(thing) in known_types else f"{type(thing).__name__} has no tuned form"
