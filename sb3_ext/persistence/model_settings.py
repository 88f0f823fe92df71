"""Saving and restoring what a run may change in a model, but ``load`` rebuilds from the model's arguments.

This covers the settings of its buffers, modules and distributions, which parameters are frozen, and its schedules.
"""

from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution

from sb3_ext.core.objects import Kind, describe, kind_of, plain_cost

Settings = dict[str, dict[str, Any]]
"""A snapshot of a model's settings, in three dicts that are keyed by names such as ``rollout_buffer.gamma``.

``values`` has the settings that are plain data, and ``checksums`` a fingerprint of each of the others. ``optimizers`` has each
optimiser's class name, and the names of the parameters in each of its groups.
"""

_MAX_VALUE_COST = 1_000_000
_PROCESS_ATTRIBUTES = ("verbose", "start_time", "tensorboard_log", "distributed", "device", "training", "n_threads")
_LAST_BATCH_ATTRIBUTES = ("distribution", "gaussian_actions", "weights_dist", "exploration_mat", "exploration_matrices")
_BUFFER_ATTRIBUTES = ("pos", "full", "generator_ready", "pad", "pad_and_flatten")  # The last two are RecurrentPPO's.
_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks", "_post_accumulate_grad_hooks"),
)


def _parts(model: BaseAlgorithm) -> Iterator[tuple[str, Any]]:
    """The model's modules, distributions, optimisers, parameters and buffers, each with its dotted name."""
    seen: set[th.nn.Module] = set()
    networks = {"policy": model.policy, **vars(model)}
    for name, network in networks.items():
        if not isinstance(network, th.nn.Module):
            continue
        for path, module in network.named_modules(seen, name):
            yield path, module
            for key, member in vars(module).items():
                if isinstance(member, (Distribution, th.optim.Optimizer)):
                    yield f"{path}.{key}", member
            for key, parameter in module.named_parameters(path, recurse=False):
                yield key, parameter
    for name in ("rollout_buffer", "replay_buffer"):
        buffer = getattr(model, name, None)
        if isinstance(buffer, BaseBuffer):
            yield name, buffer
        for agent, own in getattr(buffer, "agents", {}).items():
            yield f"{name}.agents[{agent!r}]", own


def _attributes(part: Any) -> dict[str, Any]:
    if isinstance(part, th.nn.Parameter):
        return {"requires_grad": part.requires_grad}
    if isinstance(part, th.optim.Optimizer):
        return {}  # Its state_dict has its settings.
    skipped = (*_PROCESS_ATTRIBUTES, *_LAST_BATCH_ATTRIBUTES, *_BUFFER_ATTRIBUTES)
    attributes = {key: value for key, value in vars(part).items() if not key.startswith("_") and key not in skipped}
    if isinstance(part, th.nn.Module):
        unsaved = {key: part._buffers[key] for key in part._non_persistent_buffers_set}
        own = (Distribution, th.optim.Optimizer)
        return {key: value for key, value in attributes.items() if not isinstance(value, own)} | unsaved
    return {key: value for key, value in attributes.items() if kind_of(value) is Kind.SCALAR or callable(value)}


def _is_ours(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return any(type(member).__module__.startswith("sb3_ext.") for member in members)


def settings_of_model(model: BaseAlgorithm) -> Settings:
    """A snapshot of the model's current settings."""
    values = {f"model.{key}": value for key, value in _attributes(model).items() if _is_storable(value)}
    checksums: dict[str, Any] = {}
    parts = dict(_parts(model))
    layouts = _optimizer_layouts(parts)
    optimised = {name for _, groups in layouts.values() for names in groups for name in names}
    for path, part in parts.items():
        attributes = _attributes(part)
        if isinstance(part, th.nn.Parameter) and part.grad is not None and path not in optimised:
            attributes["grad"] = part.grad.cpu()  # No optimiser zeroes it, and it counts when gradients are clipped.
        n_hooks = sum(len(getattr(part, name, None) or ()) for name in _HOOKS)
        if n_hooks:
            checksums[f"the hooks of {path}"] = n_hooks
        if not isinstance(part, th.nn.Parameter):
            checksums[path] = type(part).__name__
        for key, value in attributes.items():
            if _is_storable(value):
                values[f"{path}.{key}"] = deepcopy(value)
            elif not (_is_ours(value) or key.endswith("_space")):
                checksums[f"{path}.{key}"] = describe(value, {id(model): "model", id(model.policy): "policy"})
    return {"values": values, "checksums": checksums, "optimizers": layouts}


def _optimizer_layouts(parts: dict[str, Any]) -> dict[str, Any]:
    names = {id(part): path for path, part in parts.items()}
    return {
        path: [type(part).__name__, [[names.get(id(each)) for each in group["params"]] for group in part.param_groups]]
        for path, part in parts.items()
        if isinstance(part, th.optim.Optimizer)
    }


def rebuild_optimizers(saved: Settings, model: BaseAlgorithm) -> None:
    """Rebuild each torch optimiser that the run had swapped in for the model's own, so that its saved state fits."""
    parts = dict(_parts(model))
    layouts = _optimizer_layouts(parts)
    for path, (class_name, groups) in saved["optimizers"].items():
        holder, _, key = path.rpartition(".")
        is_known = hasattr(th.optim, class_name) and holder in parts and all(name in parts for each in groups for name in each)
        if is_known and layouts.get(path) != [class_name, groups]:
            parameter_groups = [{"params": [parts[name] for name in names]} for names in groups]
            setattr(parts[holder], key, getattr(th.optim, class_name)(parameter_groups))


def _is_storable(value: object) -> bool:
    cost = plain_cost(value, _MAX_VALUE_COST)
    return cost is not None and cost <= _MAX_VALUE_COST


def differing_values(saved: Settings, now: Settings) -> dict[str, Any]:
    """The entries of ``saved["values"]`` that are different or missing in ``now``."""
    return {
        name: value
        for name, value in saved["values"].items()
        if name not in now["values"] or describe(value, {}) != describe(now["values"][name], {})
    }


def set_values(model: BaseAlgorithm, values: dict[str, Any], skipped_keys: Collection[str] = ()) -> None:
    """Put back entries of ``Settings["values"]``."""
    parts = {"model": model, **dict(_parts(model))}
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        if path not in parts or key in skipped_keys:
            continue
        setattr(parts[path], key, value.to(model.device, copy=True) if isinstance(value, th.Tensor) else deepcopy(value))


def unrestored_settings(saved: Settings, now: Settings) -> list[str]:
    """The names of the settings that differ and are not plain data. A part that differs is named without its members."""
    names: list[str] = []
    for name in {**saved["checksums"], **now["checksums"]}:
        is_inside = any(name.startswith(f"{outer}.") for outer in names)
        if saved["checksums"].get(name) != now["checksums"].get(name) and name not in saved["values"] and not is_inside:
            names.append(name)
    return names
