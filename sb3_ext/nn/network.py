"""A module with its optimiser and its target, on either back end."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_parameters_by_name, obs_as_tensor, polyak_update
from torch import nn

from sb3_ext.core.errors import NonFiniteError
from sb3_ext.distributed.averaging import average, gradients_of
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.nn import ops, support
from sb3_ext.nn.features import flat_features
from sb3_ext.nn.kernel_form import KernelForm
from sb3_ext.nn.layers import Modules, linear_layers_of, parameters_of
from sb3_ext.nn.ops import NetworkInput, Value
from sb3_ext.nn.parameters import FlatParameters, FlatWeights, optimised_by
from sb3_ext.nn.precision import under_autocast
from sb3_ext.spaces.batches import count_rows

Module = TypeVar("Module", bound=nn.Module)
_LARGEST_LOSS = float(np.finfo(np.float32).max)  # Beyond it, the gradient's square would overflow in Adam.
# The fewest inputs and outputs with which a layer gains more from bf16 than the rounding costs.
_BF16_WIDTH_ON_KERNELS = 64
_BF16_WIDTH_ON_TORCH = 256


class Network(Generic[Module]):
    """A torch module with its optimiser and optional target network, which runs on either back end.

    This class wraps an ``nn.Sequential``, and its subclasses wrap SB3's actors and critics. The module owns the weights.
    Kernels work on views of the same memory.

    :param optimizer: Leave it out for a network that is never trained.
    :param target: The target network: a copy of the module, which ``update_target`` moves towards it.
    :param name: The network's name in error messages.
    """

    _module_types: ClassVar[frozenset[type]] = frozenset()
    """The module types whose ``forward`` this class's kernel form reproduces, besides the plain layers."""

    def __init__(
        self,
        module: Module,
        optimizer: th.optim.Optimizer | None = None,
        target: Module | None = None,
        name: str = "the network",
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self.name = name
        self.ranks: Ranks | None = None
        self._target = None if target is None else type(self)(target)
        self._kernels: KernelForm | None = None
        self._n_parts = 0
        self._is_bf16 = False

    def __call__(self, *inputs: NetworkInput) -> Value:
        """Run the module on ``inputs``, concatenated along the last axis. The result is ``(batch, n_outputs)``."""
        if self._kernels is None:
            return self._on_torch(*inputs)  # type: ignore[arg-type]
        return self._on_kernels(self._kernels, *inputs)  # type: ignore[arg-type]

    @property
    def target(self) -> Self:
        """The target network, as a ``Network`` of the same class."""
        if self._target is None:
            raise ValueError(f"No target was given for {self.name}. Pass one as its third argument.")
        return self._target  # type: ignore[return-value]

    @property
    def parts(self) -> tuple[object, ...]:
        """The module, the optimiser and the target's module. A missing one is ``None``."""
        return self.module, self.optimizer, self._target and self._target.module

    def minimize(self, loss: Value, max_grad_norm: float | None = None) -> float:
        """Take one optimiser step on ``loss``, and return its value. The weights of other networks do not change.

        If the loss or its gradient is not finite, this raises ``NonFiniteError`` and takes no step.

        :param loss: A scalar that was computed from this network's outputs.
        :param max_grad_norm: If given, the gradient's norm is clipped to this.
        """
        if self.optimizer is None:
            raise ValueError(f"No optimiser was given for {self.name}. Pass one as its second argument.")
        if math.prod(loss.shape) != 1:
            raise ValueError(f"The loss of {self.name} must be one number, not of shape {tuple(loss.shape)}. Take its mean().")
        if not self._back_propagate(loss, self.optimizer):
            raise ValueError(
                f"The loss does not depend on every part of {self.name}. Use all its outputs, outside th.no_grad()."
            )
        return self._step(self.optimizer, float(loss.item()), math.inf if max_grad_norm is None else max_grad_norm)

    def _step(self, optimizer: th.optim.Optimizer, loss: float, max_grad_norm: float) -> float:
        """All-reduce, clip and apply the gradient that is in place. Return ``loss``, averaged over the ranks."""
        if self.ranks is not None:
            (loss,) = average(self.ranks, gradients_of(optimizer), [loss], 1 / self.ranks.size)
        norm = self._clip_gradient(optimizer, max_grad_norm)
        if not (abs(loss) <= _LARGEST_LOSS and math.isfinite(norm)):
            raise NonFiniteError(
                f"The loss of {self.name} or its gradient is not finite (NaN or infinity): the loss is {loss:g}. Its "
                "weights did not take this step. Lower the learning rate, or normalise observations and rewards."
            )
        if self._kernels is None:
            optimizer.step()
        else:
            self._kernels.trained.apply_gradient()
            self._kernels.n_steps += 1
        return loss

    def _back_propagate(self, loss: Value, optimizer: th.optim.Optimizer) -> bool:
        """Leave the gradient in each ``grad``, and say whether the step can be taken."""
        if self._kernels is not None:
            return self._kernels.back_propagate(loss, self._n_parts)
        optimizer.zero_grad()
        trained = [tensor for tensor in optimised_by(optimizer) if tensor.requires_grad]
        if not trained:  # The user has frozen every parameter.
            return True
        if not (isinstance(loss, th.Tensor) and loss.requires_grad):
            return False
        # Naming the inputs spares autograd the gradients of other networks' weights.
        loss.backward(inputs=trained)
        return any(tensor.grad is not None for tensor in trained)

    def _clip_gradient(self, optimizer: th.optim.Optimizer, max_norm: float) -> float:
        if self._kernels is not None:
            return self._kernels.trained.clip_gradient(max_norm)
        return nn.utils.clip_grad_norm_(optimised_by(optimizer), max_norm).item()

    def update_target(self, tau: float) -> None:
        """Polyak update: ``target = (1 - tau) * target + tau * weights``. As in SB3, running statistics are copied."""
        target = self.target
        if self._kernels is not None and target._kernels is not None:
            target._kernels.weights.follow(self._kernels.weights, float(tau))
            target._kernels.n_steps += 1
            return
        polyak_update(self.module.parameters(), target.module.parameters(), tau)
        if next(self.module.buffers(), None) is not None:
            statistics = [get_parameters_by_name(each.module, ["running_"]) for each in (self, target)]
            polyak_update(statistics[0], statistics[1], 1.0)

    def observe(self, obs: np.ndarray | dict[str, np.ndarray], space: spaces.Space) -> NetworkInput:
        """A batch of an env's observations, in the form that this back end takes."""
        if self._kernels is None:
            return obs_as_tensor(obs, next(self.module.parameters()).device)
        return flat_features(obs, space, count_rows(obs))

    def constant(self, array: np.ndarray) -> Value:
        """``array`` as a float32 value of this back end."""
        numbers = np.ascontiguousarray(array, np.float32)
        return th.as_tensor(numbers, device=next(self.module.parameters()).device) if self._kernels is None else numbers

    def acts_for(self, policy: BasePolicy) -> bool:
        """Whether ``act`` gives what ``policy.predict`` gives, before actions are scaled to the env's bounds."""
        return False

    def act(self, features: np.ndarray) -> np.ndarray:
        """On kernels, an action for each row."""
        raise NotImplementedError

    # Hooks by which a subclass describes its kind of module.

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        return self.module(ops.concatenate(*inputs))

    def _on_kernels(self, kernels: KernelForm, *inputs: Value) -> Value:
        return kernels.run((0,), *inputs)

    def _stacks(self) -> list[Modules]:
        """The layers of each of its MLPs."""
        return [modules_of(self.module)]

    def _other_tensors(self) -> list[th.Tensor]:
        """The trained tensors that belong to no layer."""
        return []

    def _hidden_layers(self) -> list[nn.Linear]:
        """The linear layers that neither read an MLP's inputs nor give its outputs."""
        return [layer for stack in self._stacks() for layer in linear_layers_of(stack)[1:-1]]

    def _why_not_structure(self) -> str | None:
        """Any further reason why kernels cannot run a module whose submodules are all of known types."""
        return None

    # The choice of a back end.

    @property
    def is_tuned(self) -> bool:
        """Whether it runs on kernels."""
        return self._kernels is not None

    def why_not_tuned(self) -> str | None:
        """The first reason why it needs the torch back end, or ``None`` if it does not."""
        reason = self._why_not_layers()
        if reason is None and self.optimizer is not None:
            reason = support.why_not_optimizer(self.optimizer, self._tensors())
        if reason is None and self._target is not None:
            reason = self._target._why_not_layers() or support.why_not_target(self._target._tensors(), self._tensors())
        return reason

    def _why_not_layers(self) -> str | None:
        reason = support.why_not_modules(self.module, support.MLP_MODULES | self._module_types)
        reason = reason or _why_not_features(self.module) or self._why_not_structure()
        if reason:
            return reason
        for stack in self._stacks():
            reason = reason or support.why_not_mlp(stack)
        return reason

    def _tensors(self) -> list[th.Tensor]:
        return [*parameters_of(self._stacks()), *self._other_tensors()]

    def use_kernels(self) -> None:
        """Run on kernels from now on. ``why_not_tuned`` must have found no reason."""
        weights = FlatWeights(self._tensors()) if self.optimizer is None else FlatParameters(self.optimizer)
        self._kernels = self._kernel_form(weights)
        self._n_parts = len(self._stacks()) + len(self._other_tensors())
        if self._target is not None:
            target_weights = weights.mirror(self._tensors(), self._target._tensors())
            self._target._kernels = self._target._kernel_form(target_weights)

    def _kernel_form(self, weights: FlatWeights) -> KernelForm:
        return KernelForm(self._stacks(), weights, self._rounded_layers(_BF16_WIDTH_ON_KERNELS))

    def _use_bf16(self, is_bf16: bool) -> None:
        self._is_bf16 = is_bf16
        if self._target is not None:
            self._target._is_bf16 = is_bf16

    def _rounded_layers(self, least_width: int) -> list[nn.Module]:
        if not self._is_bf16:
            return []
        is_known = isinstance(self.module, tuple(self._module_types))
        hidden = self._hidden_layers() if is_known else linear_layers_of([self.module])[1:-1]
        return [layer for layer in hidden if min(layer.in_features, layer.out_features) >= least_width]

    def _autocast_modules(self) -> list[nn.Module]:
        """The parts of the module and of the target that torch runs in bf16."""
        modules = self._rounded_layers(_BF16_WIDTH_ON_TORCH)
        extractor = self.module._modules.get("features_extractor")
        if extractor is not None and next(extractor.parameters(), None) is not None:
            modules.append(extractor)
        return modules if self._target is None else modules + self._target._autocast_modules()

    def stands_for(self, other: "Network[Module]") -> bool:
        """Whether this network can be reused for ``other``: same module, optimiser and target, and no stale kernel form."""
        if type(other) is not type(self) or other.module is not self.module or other.optimizer is not self.optimizer:
            return False
        if self._kernels is not None and not self._kernels.runs(other._stacks(), other.optimizer):
            return False
        if self._target is None or other._target is None:
            return self._target is other._target
        return self._target.stands_for(other._target)

    def __getstate__(self) -> Mapping[str, object]:
        return {**vars(self), "_kernels": None}  # Copying would detach the tensors from the arrays that they view.


Kind = TypeVar("Kind", bound=Network[Any])


def on_backend(network: Kind, is_tuned: bool, running: Kind | None, is_bf16: bool = False) -> Kind:
    """Put ``network`` on the chosen back end and return it, or return ``running`` if that can be reused.

    :param running: The network that was in use so far, if any.
    :param is_bf16: Whether wide hidden layers multiply in bf16, which the device must support. On torch they only do so
        inside ``in_their_precision``.
    """
    if running is not None and (running.is_tuned, running._is_bf16) == (is_tuned, is_bf16) and running.stands_for(network):
        return running
    network._use_bf16(is_bf16)
    if is_tuned:
        network.use_kernels()
    return network


def in_their_precision(networks: Sequence[Network[Any]], device: th.device) -> AbstractContextManager[None]:
    """The context for an update. Torch's bf16 needs autocast hooks, which must not reach ``predict`` or a saved policy."""
    if networks[0].is_tuned or not networks[0]._is_bf16:
        return nullcontext()
    return under_autocast({module for network in networks for module in network._autocast_modules()}, th.bfloat16, device)


def why_not_together(networks: Sequence[Network[Any]]) -> str | None:
    """The first reason why any of ``networks`` needs the torch back end. They all use the same back end."""
    tensors: list[th.Tensor] = []
    for network in networks:
        reason = network.why_not_tuned()
        if reason is not None:
            return reason
        tensors += network._tensors()
        if network._target is not None:
            tensors += network._target._tensors()
    return None if len(set(map(id, tensors))) == len(tensors) else "its networks share parameters"


def modules_of(module: nn.Module) -> list[nn.Module]:
    """The children of an ``nn.Sequential``, or else ``[module]``."""
    return list(module) if type(module) is nn.Sequential else [module]


def _why_not_features(module: nn.Module) -> str | None:
    if "features_extractor" not in module._modules:
        return None
    if not support.only_flattens(module.features_extractor):
        return "its features extractor does more than flatten"
    return support.why_not_observations(cast(spaces.Space, module.observation_space))
