"""Our classes in a model file: stored by a name that never changes, where pickle would store the path of their module."""

import json
from importlib import import_module
from typing import Any

from stable_baselines3.common.save_util import json_to_data

_PREFIX = "sb3_ext:"
_HOMES = {
    **dict.fromkeys(("NarrowCNN", "SmallCNN", "ImageAndVectorExtractor"), "sb3_ext.common.extractors"),
    **{
        f"{inputs}{network}Policy": "sb3_ext.common.memory.policies"
        for inputs in ("Mlp", "Cnn", "MultiInput")
        for network in ("Gru", "Lstm")
    },
    "InformedCriticPolicy": "sb3_ext.algorithms.on_policy.natural.informed_critic",
    "OptionPolicy": "sb3_ext.algorithms.options.policy",
    **dict.fromkeys(("GACPolicy", "GACCnnPolicy", "GACMultiInputPolicy"), "sb3_ext.algorithms.gac.policies"),
}
_HOLDERS = ("policy_class", "policy_kwargs", "agent_kwargs")


def _named(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _named(item) for key, item in value.items()}
    is_ours = isinstance(value, type) and _HOMES.get(value.__name__) == value.__module__
    return _PREFIX + value.__name__ if is_ours else value


def _resolved(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _resolved(item) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(_PREFIX) and (name := value.removeprefix(_PREFIX)) in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    return value


def _holds_ours(value: Any) -> bool:
    return any(map(_holds_ours, value.values())) if isinstance(value, dict) else _named(value) is not value


def aliased_attributes(model: Any) -> dict[str, Any]:
    """Those of the model's attributes that hold a class of ours, with its alias in its place."""
    return {name: _named(value) for name in _HOLDERS if _holds_ours(value := getattr(model, name, None))}


def resolved_attributes(stock_data: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The attributes ``names`` of a file's ``data`` member, with classes in place of aliases."""
    return _resolved(json_to_data(json.dumps({name: stock_data[name] for name in names if name in stock_data})))
