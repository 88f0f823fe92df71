"""K-FAC (Martens and Grosse, 2015), with the trust region of ACKTR (Wu et al., 2017)."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch as th
from torch import nn

from sb3_ext.core.errors import NonFiniteError
from sb3_ext.optim.blocks import Block, Call, LayerBlock, find_blocks, flush_tiny

# Larger gradients are scaled down to this. The trust region already cancels their scale, and their squares could overflow.
_MAX_GRADIENT = 1e9
_POSITIVE = ("positive", lambda value: value > 0)
_RATE = ("at least 0", lambda value: 0 <= value < math.inf)
_FRACTION = ("at least 0 and below 1", lambda value: 0 <= value < 1)
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("damping", "kl_clip", "max_grad_norm", "max_factor_size"), _POSITIVE),
    **dict.fromkeys(("lr", "cold_lr", "weight_decay"), _RATE),
    **dict.fromkeys(("momentum", "factor_decay"), _FRACTION),
    "refresh_interval": ("a whole number from 1", lambda value: value >= 1 and value % 1 == 0),
    "cold_steps": ("a whole number from 0", lambda value: value >= 0 and value % 1 == 0),
}
_ONE_GROUP = "KFAC has one trust region, and so one parameter group. Make a second KFAC with params=."
COUNTERS = ("failed_decompositions", "stale_bases", "skipped_statistics")


def _checked(name: str, value: Any, rule: tuple[str, Callable[[Any], bool]]) -> float:
    requirement, is_valid = rule
    if not isinstance(value, Real) or not is_valid(value):
        raise ValueError(f"KFAC's {name} must be {requirement}, not {value!r}.")
    return value if type(value) is int else float(value)  # A saved state may hold no NumPy scalars.


class KFAC(th.optim.Optimizer):
    """K-FAC: natural gradient descent that approximates each layer's Fisher block by a Kronecker product, ``A (x) G``.

    Update the factors with ``statistics_pass``, then call ``backward`` and ``step`` as with any optimiser. The model's layers
    are not replaced or wrapped. The single parameter group holds the settings, which are read at each step, and the counters
    ``n_steps``, ``failed_decompositions``, ``stale_bases`` and ``skipped_statistics``. The attribute ``decomposition_seconds``
    is the time spent on eigendecompositions.

    :param model: Its ``Linear`` and ``Conv2d`` layers are factored, and a vector named ``log_std`` has curvature 2.
    :param params: The parameters to train. By default, all of the model's that require a gradient.
    :param damping: Added to the products of the factors' eigenvalues.
    :param kl_clip: A step is shortened until its quadratic estimate of the KL divergence is at most half of this.
    :param factor_decay: The decay of the factors' exponential moving averages.
    :param refresh_interval: The number of steps from one eigendecomposition to the next.
    :param weight_decay: L2 penalty on the layers' weights, but not their biases. It is also added to the damping.
    :param cold_steps: The length of the cold start, whose steps are SGD with momentum while the factors gather a plain mean.
    :param cold_lr: The cold start's learning rate. By default ``lr``.
    :param max_grad_norm: Clips the gradient's norm, during the cold start only.
    :param max_factor_size: A larger factor keeps only its diagonal, with a warning.
    :param curvatures: A constant curvature ``c`` for other parameters, by name. They move along ``gradient / (c + damping)``.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.25,
        *,
        params: Iterable[th.Tensor] | None = None,
        momentum: float = 0.9,
        damping: float = 0.01,
        kl_clip: float = 0.001,
        factor_decay: float = 0.99,
        refresh_interval: int = 10,
        weight_decay: float = 0.0,
        cold_steps: int = 0,
        cold_lr: float | None = None,
        max_grad_norm: float = 0.5,
        max_factor_size: int = 4096,
        curvatures: Mapping[str, float] | None = None,
    ) -> None:
        given = locals()
        settings = {
            name: None if name == "cold_lr" and cold_lr is None else _checked(name, given[name], rule)
            for name, rule in _RULES.items()
        }
        if not isinstance(model, nn.Module):
            raise TypeError(f"KFAC needs the layers, so it takes the model itself, not a {type(model).__name__}.")
        chosen = list(model.parameters() if params is None else params)
        if not all(isinstance(each, th.Tensor) for each in chosen):
            raise ValueError(_ONE_GROUP)
        trained = [each for each in chosen if each.requires_grad]
        left_out = set(chosen).difference(trained)
        self._frozen = {name: each for name, each in model.named_parameters() if each in left_out}
        constants = {name: _checked(f"curvature of {name}", value, _RATE) for name, value in (curvatures or {}).items()}
        self._blocks = find_blocks(model, trained, constants, settings.pop("max_factor_size") or 0)
        self.decomposition_seconds = 0.0
        super().__init__(trained, {**settings, **dict.fromkeys(("n_steps", *COUNTERS), 0)})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self)[name] for name in ("_blocks", "_frozen", "decomposition_seconds")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all("kl_clip" in group for group in state_dict.get("param_groups", [{}])):
            # Not a ValueError, which SB3's load would take for the file of an old DQN.
            raise TypeError("The saved state is not that of one KFAC. To take over the weights alone, load only the model's.")
        super().load_state_dict(state_dict)
        for block in self._blocks:
            if isinstance(block, LayerBlock):
                block.fit_factors(self.state.get(block.weight, {}))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(_ONE_GROUP)
        super().add_param_group(param_group)

    @contextmanager
    def statistics_pass(self) -> Iterator[Callable[[th.Tensor], None]]:
        """A context that records the layers' inputs and outputs, and yields a function that updates the factors from them.

        Run the model inside the block. Then call the function with each sample's log-likelihood, ``(batch,)``, of a target
        drawn from the model's own distribution. The function changes no ``grad``, and keeps the graph for the training loss.
        """
        seen: list[tuple[nn.Module, th.Tensor, th.Tensor]] = []
        with ExitStack() as hooks:
            for block in self._blocks:
                if isinstance(block, LayerBlock):
                    handle = block.layer.register_forward_hook(partial(_capture_hook, seen), prepend=True, with_kwargs=True)
                    hooks.enter_context(handle)
            yield partial(self._record, seen)
        if seen:
            raise RuntimeError("The statistics pass ran the model, but its function was not called with the log-likelihoods.")

    def _record(self, seen: list[tuple[nn.Module, th.Tensor, th.Tensor]], log_likelihoods: th.Tensor) -> None:
        if log_likelihoods.ndim != 1 or not len(log_likelihoods):
            raise ValueError(f"Pass one log-likelihood for each sample, (batch,), not shape {tuple(log_likelihoods.shape)}.")
        if not seen:
            if any(isinstance(block, LayerBlock) for block in self._blocks):
                raise RuntimeError("No layer ran with gradients enabled. Run the model inside `with statistics_pass()`.")
            return
        layers, inputs, outputs = zip(*seen, strict=True)
        seen.clear()
        gradients = th.autograd.grad(log_likelihoods.sum(), outputs, retain_graph=True, allow_unused=True)
        calls: dict[nn.Module, list[Call]] = {}
        for layer, own_inputs, gradient in zip(layers, inputs, gradients, strict=True):
            if gradient is not None:
                calls.setdefault(layer, []).append((own_inputs, gradient))
        with th.autocast(log_likelihoods.device.type, enabled=False):
            self._update_factors(calls, len(log_likelihoods))

    @th.no_grad()
    def _update_factors(self, calls: Mapping[nn.Module, Sequence[Call]], n_samples: int) -> None:
        """Update the running factors from each layer's inputs and output gradients. The tuned back end calls this directly."""
        group = self.param_groups[0]
        for block in self._blocks:
            if isinstance(block, LayerBlock) and block.layer in calls:
                state = self.state[block.weight]
                own_calls = calls[block.layer]
                if not block.observe(state, own_calls, n_samples, group["factor_decay"], group["cold_steps"]):
                    group["skipped_statistics"] += 1

    def _factors(self) -> list[th.Tensor]:
        """The running factors so far, in an order that depends on the model alone."""
        states = (self.state.get(block.weight, {}) for block in self._blocks)
        return [state[key] for state in states for key in sorted(state) if key.endswith("_factor")]

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Take one step. A gradient that is not finite raises ``NonFiniteError``, and changes nothing."""
        with th.enable_grad():
            loss = None if closure is None else closure()
        group = self.param_groups[0]
        if not math.isfinite(group["lr"]):
            raise NonFiniteError(f"KFAC's learning rate is {group['lr']}. No step was taken.")
        thawed = [name for name, parameter in self._frozen.items() if parameter.requires_grad]
        if thawed:
            raise RuntimeError(f"{', '.join(thawed)} was frozen when KFAC was built. Build it first, and freeze afterwards.")
        with th.no_grad():
            gradients = self._gradients(group["weight_decay"])
            if gradients:
                take_step = self._cold_step if group["n_steps"] < group["cold_steps"] else self._natural_step
                take_step(gradients, group)
                group["n_steps"] += 1
        return loss

    def _gradients(self, weight_decay: float) -> dict[Block, th.Tensor]:
        gradients = {}
        for block in self._blocks:
            if block.weight.grad is None or not block.weight.requires_grad:
                continue
            if not isinstance(block, LayerBlock) or "n_batches" in self.state[block.weight]:
                gradients[block] = block.gradient(weight_decay)
            elif block.weight.grad.any():
                raise RuntimeError(
                    f"KFAC has no statistics for layer {block.name!r}. Call the layer inside `with statistics_pass()` before "
                    "step(), so that the log-likelihoods depend on it, or name its parameters in curvatures=."
                )
        peaks = th.stack([gradient.abs().max() for gradient in gradients.values()]).tolist() if gradients else []
        bad = [block.name for block, peak in zip(gradients, peaks, strict=True) if not math.isfinite(peak)]
        if bad:
            raise NonFiniteError(f"The gradient of {', '.join(bad)} is not finite (NaN or infinity). No step was taken.")
        peak = max(peaks, default=0.0)
        if peak > _MAX_GRADIENT:
            for gradient in gradients.values():
                gradient.mul_(_MAX_GRADIENT / peak)
        return gradients

    def _cold_step(self, gradients: dict[Block, th.Tensor], group: dict[str, Any]) -> None:
        norm = math.sqrt(_inner_product(gradients, gradients))
        lr = group["lr"] if group["cold_lr"] is None else group["cold_lr"]
        self._move(gradients, min(1.0, group["max_grad_norm"] / (norm + 1e-6)), group["momentum"], lr)
        if group["n_steps"] + 1 == group["cold_steps"]:  # Natural gradients have another scale, so momentum restarts.
            for state in self.state.values():
                state.pop("momentum", None)

    def _natural_step(self, gradients: dict[Block, th.Tensor], group: dict[str, Any]) -> None:
        self._refresh(gradients, group)
        damping = group["damping"] + group["weight_decay"]
        lr = float(group["lr"])
        directions = {block: block.solve(self.state[block.weight], each, damping) for block, each in gradients.items()}
        squared_length = lr**2 * _inner_product(directions, gradients)
        scale = math.sqrt(group["kl_clip"] / squared_length) if squared_length > group["kl_clip"] else 1.0
        self._move(directions, scale, group["momentum"], lr * (1 - group["momentum"]))

    def _refresh(self, blocks: Iterable[Block], group: dict[str, Any]) -> None:
        is_due = (group["n_steps"] - group["cold_steps"]) % group["refresh_interval"] == 0
        for block in blocks:
            state = self.state[block.weight]
            if is_due and "momentum" in state:
                flush_tiny(state["momentum"])
            if isinstance(block, LayerBlock) and (is_due or "input_eigenvalues" not in state):
                started = time.perf_counter()
                for eigen in block.refresh(state):
                    group["failed_decompositions"] += eigen.n_failures
                    group["stale_bases"] += eigen.is_stale
                self.decomposition_seconds += time.perf_counter() - started

    def _move(self, directions: dict[Block, th.Tensor], scale: float, momentum: float, lr: float) -> None:
        for block, direction in directions.items():
            state = self.state[block.weight]
            if "momentum" not in state:
                state["momentum"] = th.zeros_like(direction)
            state["momentum"].mul_(momentum).add_(direction, alpha=scale)
            block.move(state["momentum"], -lr)


def _inner_product(first: dict[Block, th.Tensor], second: dict[Block, th.Tensor]) -> float:
    # Stack first, since each transfer to the host synchronises the GPU.
    return math.fsum(th.stack([th.dot(first[block].flatten(), second[block].flatten()) for block in first]).tolist())


def _capture_hook(seen: list[Any], layer: nn.Module, args: Any, kwargs: Any, output: th.Tensor) -> th.Tensor | None:
    if not output.requires_grad:
        return None
    seen.append((layer, (args[0] if args else kwargs["input"]).detach(), output))
    return output.clone()  # An in-place activation would otherwise take over the output's place in the graph.
