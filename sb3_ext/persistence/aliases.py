"""Storing classes in a model file under stable aliases, where pickle would store module paths that may change."""

import json
from collections.abc import Iterable, Mapping

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data

from sb3_ext.core.built_in import BUILT_IN, SHARED_ALIASES
from sb3_ext.core.entry import ClassSource, Entry, class_from, is_source_of
from sb3_ext.core.registry import entry_of, registered_entries

_PREFIX = "sb3_ext:"
_ATTRIBUTES_WITH_CLASSES = ("policy_class", "policy_kwargs", "agent_kwargs")


def _aliases_of(entries: Iterable[Entry]) -> dict[str, ClassSource]:
    aliases: dict[str, ClassSource] = dict(SHARED_ALIASES)
    for entry in entries:
        aliases.update(entry.aliases)
    return aliases


def _named(value: object, aliases: Mapping[str, ClassSource]) -> object:
    if isinstance(value, dict):
        named = {key: _named(item, aliases) for key, item in value.items()}
        return value if all(named[key] is item for key, item in value.items()) else named
    if isinstance(value, type):
        for alias, source in aliases.items():
            if is_source_of(source, value):
                return _PREFIX + alias
    return value


def _resolved(value: object, aliases: Mapping[str, ClassSource]) -> object:
    if isinstance(value, dict):
        return {key: _resolved(item, aliases) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(_PREFIX) and value.removeprefix(_PREFIX) in aliases:
        return class_from(aliases[value.removeprefix(_PREFIX)])
    return value


def aliased_attributes(model: BaseAlgorithm) -> dict[str, object]:
    """The model's attributes that contain a class with an alias, with each such class replaced by its alias."""
    entry = entry_of(type(model))
    # The aliases of other third-party algorithms are not used: those may not be registered where the file is loaded.
    aliases = _aliases_of(BUILT_IN.values() if entry is None else [*BUILT_IN.values(), entry])
    attributes = {name: _named(getattr(model, name, None), aliases) for name in _ATTRIBUTES_WITH_CLASSES}
    return {name: value for name, value in attributes.items() if value is not getattr(model, name, None)}


def resolved_attributes(stock_data: Mapping[str, object], names: list[str]) -> dict[str, object]:
    """The attributes ``names`` of a file's ``data`` member, with classes in place of aliases."""
    attributes = json_to_data(json.dumps({name: stock_data[name] for name in names if name in stock_data}))
    aliases = _aliases_of(registered_entries())
    return {name: _resolved(value, aliases) for name, value in attributes.items()}
