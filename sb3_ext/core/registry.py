"""Algorithms by name: those that are built in, and those that other modules and packages add."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, get_args, get_origin

from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.entry import COMMON_SCHEDULES, Entry, class_from, is_source_of
from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.core.ranges import Range
from sb3_ext.core.signatures import arguments_of

if TYPE_CHECKING:
    from gymnasium import Space
    from stable_baselines3.common.base_class import BaseAlgorithm

ENTRY_POINT_GROUP = "sb3_ext.algorithms"
"""An entry point's name is an algorithm's, and its value the module that registers it."""

_entries = dict(BUILT_IN)


def register_algorithm(
    name: str,
    cls: type["BaseAlgorithm"],
    *,
    ranges: Mapping[str, tuple[float | None, float | None]] | None = None,
    schedules: Iterable[str] = (),
    adjustable: Iterable[str] = (),
    action_spaces: Iterable[type["Space"]] | None = None,
    aliases: Iterable[type] = (),
    search_space: Mapping[str, object] | None = None,
    config: Mapping[str, object] | str | os.PathLike[str] | None = None,
) -> None:
    """Make an algorithm known to the command line, to ``load`` and to ``resume``.

    Call it in the module that defines the class. ``--gym-packages MODULE`` imports that module for one command. An entry point
    in the group ``sb3_ext.algorithms`` (``name = "module"``) imports it whenever the name is used. A subclass of a registered
    class inherits that class's entry.

    :param name: The name for ``--algo``, in lower case. Model files store it.
    :param cls: A subclass of SB3's ``BaseAlgorithm``.
    :param ranges: ``(lowest, highest)`` by argument, with ``None`` for no bound. Configs are checked against them. If ``cls``
        derives from an sb3_ext algorithm, its constructor also checks the attributes of these names.
    :param schedules: Further arguments that take a number or a schedule, as ``learning_rate`` does. The class must call the
        schedule itself.
    :param adjustable: Further arguments that the class stores in attributes of the same names, and reads as numbers at each
        use. They take a schedule too, from which the training loop sets the attribute. ``cls`` must derive from an sb3_ext
        algorithm.
    :param action_spaces: The types of action space that the algorithm supports, such as ``[spaces.Box]``.
    :param aliases: Policies and features extractors that model files store by name, so that they may move to other modules.
    :param search_space: What ``tune`` searches, written like a config's ``search_space``. It replaces the parent's.
    :param config: What ``train`` uses without ``-conf``: the settings for every env, or the path of a YAML config.
    """
    _check_is_free(name, cls)
    arguments = arguments_of(cls)
    schedules = tuple(schedules)
    adjustable = tuple(adjustable)
    for argument in (*(ranges or {}), *schedules, *adjustable):
        if argument not in arguments and not (argument == "noise_std" and "action_noise" in arguments):
            raise ValueError(f"{cls.__name__} has no argument {argument!r}. {nearest_hint(argument, arguments)}")
    parent = _nearest_entry(cls.__mro__[1:]) or Entry(name)
    own_ranges = {key: _range_from(key, bounds, arguments.get(key)) for key, bounds in (ranges or {}).items()}
    builds_on_ours = hasattr(cls, "_load_own_state")
    if adjustable and not builds_on_ours:
        raise ValueError(f"Only sb3_ext's loops set adjustable arguments, and {cls.__name__} has SB3's. Use schedules=.")
    entry = Entry(
        name,
        own=cls if builds_on_ours else None,
        stock=None if builds_on_ours else cls,
        ranges={**parent.ranges, **own_ranges},
        schedules=(*parent.schedules, *schedules),
        adjustable=tuple(each for each in (*parent.adjustable, *adjustable) if each not in schedules),
        action_spaces=parent.action_spaces,
        aliases={**parent.aliases, **{f"{name}.{each.__name__}": each for each in aliases}},
        search_space=_searchable(parent.search_space, arguments) if search_space is None else dict(search_space),
        config=Path(config).absolute() if isinstance(config, (str, os.PathLike)) else dict(config or {}),
    )
    if action_spaces is not None:
        entry = replace(entry, action_spaces=tuple(space.__name__ for space in action_spaces))
    _entries[name] = entry


def _check_is_free(name: str, cls: type) -> None:
    from stable_baselines3.common.base_class import BaseAlgorithm  # Late, so that `sb3-ext --help` need not wait for torch.

    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise ValueError(f"An algorithm's name takes lower-case letters, digits and _, as in 'my_sac', not {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
        raise TypeError(f"{name!r} needs a subclass of SB3's BaseAlgorithm, not {cls!r}. Pass the class itself.")
    holder = _entries.get(name)
    # A module that is reloaded, or a notebook's cell that is run again, replaces its own class.
    if holder is not None and (holder.outside_module, holder.class_name) != (cls.__module__, cls.__name__):
        module = holder.outside_module or "sb3_ext"
        raise ValueError(f"The name {name!r} is taken by {holder.class_name} in {module}. Choose another, as in 'my_{name}'.")
    other = _nearest_entry([cls])
    if other is not None and other.name != name:
        raise ValueError(f"{cls.__name__} is registered as {other.name!r} already. Register a subclass of it as {name!r}.")


def _range_from(key: str, bounds: tuple[float | None, float | None], annotation: object) -> Range:
    is_pair = isinstance(bounds, (tuple, list)) and len(bounds) == 2
    if not is_pair or not all(each is None or isinstance(each, Real) for each in bounds):
        raise ValueError(f"The range of {key} must be (lowest, highest), with None for no bound, not {bounds!r}.")
    low = -math.inf if bounds[0] is None else bounds[0]
    high = math.inf if bounds[1] is None else bounds[1]
    if not low <= high:
        raise ValueError(f"The range of {key}, {bounds!r}, is empty. Give the lowest value first.")
    return Range(low, high, is_whole=annotation in (int, int | None), is_optional=annotation not in (int, float))


def _searchable(space: Mapping[str, object], arguments: Mapping[str, object]) -> dict[str, object]:
    """The part of a parent's search space that the subclass still takes."""
    keys = {*arguments, "noise_type", "noise_std"} if "action_noise" in arguments else set(arguments)
    return {name: dimension for name, dimension in space.items() if name.partition(".")[0] in keys}


def registered_entries() -> list[Entry]:
    """The entries that are built in, or whose modules have been imported."""
    return list(_entries.values())


def algorithm_names() -> list[str]:
    """Every algorithm's name, including those that installed packages declare. No such package is imported."""
    installed = metadata.entry_points(group=ENTRY_POINT_GROUP).names
    return [*_entries, *sorted(installed - _entries.keys())]


def find_entry(name: str) -> Entry | None:
    """The entry called ``name``. If an installed package declares it, that package is imported."""
    if name not in _entries:
        for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
            _import_plugin(entry_point)
    return _entries.get(name)


def _import_plugin(entry_point: metadata.EntryPoint) -> None:
    declaration = f"An installed package declares {entry_point.name!r} in {entry_point.module}"
    try:
        entry_point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{declaration}, which cannot be imported ({error}). Install that package again.") from error
    if entry_point.name not in _entries:
        raise InputError(f"{declaration}, which does not register it. Call sb3_ext.register_algorithm in that module.")


def entry_named(name: str) -> Entry:
    """``find_entry`` for a name that must exist."""
    entry = find_entry(name)
    if entry is None:
        cure = "For one of your own, pass the module that registers it as --gym-packages."
        raise ValueError(f"Unknown algorithm {name!r}. {nearest_hint(name, algorithm_names())} {cure}")
    return entry


def _nearest_entry(classes: Iterable[type]) -> Entry | None:
    for cls in classes:
        for entry in _entries.values():
            if is_source_of(entry.own, cls) or is_source_of(entry.stock, cls):
                return entry
    return None


def entry_of(cls: type) -> Entry | None:
    """The entry of ``cls``, or else of its nearest registered parent."""
    return _nearest_entry(cls.__mro__)


def algorithm_class(name: str, *, stock: bool = False) -> type["BaseAlgorithm"]:
    """The class called ``name``: ours where we have one, unless ``stock`` asks for SB3's."""
    entry = entry_named(name)
    source = entry.stock if stock else entry.source
    if source is None:
        raise ValueError(f"SB3 has no {entry.class_name}, so {name!r} has no stock class. Leave out --stock.")
    return class_from(source)


def algorithm_name(cls: type) -> tuple[str | None, bool]:
    """The registered name of ``cls`` or of its nearest registered parent, if any, and whether ``cls`` is a stock class."""
    entry = entry_of(cls)
    if entry is None:
        return None, not hasattr(cls, "_load_own_state")
    return entry.name, not any(is_source_of(entry.own, parent) for parent in cls.__mro__)


def schedules_of(cls: type) -> tuple[str, ...]:
    """The arguments of ``cls`` that it reads as a schedule itself."""
    entry = entry_of(cls)
    return COMMON_SCHEDULES if entry is None else (*COMMON_SCHEDULES, *entry.schedules)


def adjustable_of(cls: type) -> tuple[str, ...]:
    """The arguments of ``cls`` that its loop can set from a schedule. A stock class has none."""
    entry = entry_of(cls)
    return () if entry is None or algorithm_name(cls)[1] else entry.adjustable


def why_constant(cls: type, name: str) -> str | None:
    """``None`` if the setting ``name`` takes a schedule. Otherwise an error message, before which the caller puts ``name``."""
    own = [key for key, kind in arguments_of(cls).items() if key in schedules_of(cls) or _is_number_or_function(kind)]
    choices = sorted({*own, *adjustable_of(cls)})
    if name in choices:
        return None
    entry = entry_of(cls)
    is_adjustable_in_ours = entry is not None and entry.own is not None and name in entry.adjustable
    cure = " With sb3_ext's class it can, so leave out --stock." if is_adjustable_in_ours else ""
    return f"cannot follow a schedule in {cls.__name__}. These can: {', '.join(choices)}.{cure}"


def _is_number_or_function(annotation: object) -> bool:
    return {float, Callable} <= {get_origin(member) or member for member in get_args(annotation)}


def check_against_entry(model: "BaseAlgorithm") -> None:
    """Refuse arguments outside the ranges of the model's entry, and an action space that the entry does not list."""
    cls = type(model)
    entry = entry_of(cls)
    if entry is None:
        return
    for name, allowed in entry.ranges.items():
        if not hasattr(model, name):
            continue
        value = getattr(model, name)
        if callable(value) and name in (*schedules_of(cls), *entry.adjustable):
            value = value(model._current_progress_remaining)
        if value not in allowed:
            raise ValueError(f"{name} {allowed.complaint(value)}")
    kinds = {kind.__name__ for kind in type(model.action_space).__mro__}
    # An unregistered subclass is exempt, since it may support more spaces than its parent.
    if is_source_of(entry.source, cls) and entry.action_spaces and kinds.isdisjoint(entry.action_spaces):
        raise ValueError(
            f"{cls.__name__} needs {' or '.join(entry.action_spaces)} actions, but the env has {model.action_space}. "
            "Choose another algorithm, or convert the actions in a wrapper."
        )
