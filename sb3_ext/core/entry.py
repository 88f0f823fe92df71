"""What the registry knows of one algorithm."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sb3_ext.core.ranges import Range
from sb3_ext.released_paths import todays_path

ClassSource = str | type
"""A class, or its import path as ``module:Name``, which is imported when it is needed."""

COMMON_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
"""SB3's arguments that take a schedule."""


@dataclass(frozen=True)
class Entry:
    """One algorithm in the registry. Constructors, configs, ``tune``, model files and the contract test all read it.

    :param name: The name for ``--algo``. Model files store it, so it may never change.
    :param own: The class that builds on sb3_ext's base classes, if there is one.
    :param stock: The class that builds on SB3's alone, if there is one.
    :param ranges: The values that the constructor of ``own`` accepts, by argument.
    :param schedules: The arguments that the class itself calls as a schedule, besides ``COMMON_SCHEDULES``.
    :param adjustable: The numbers that ``own`` reads anew at each use, so that the loop can set them from a schedule.
    :param action_spaces: The names of the Gymnasium spaces that it can act in. Empty if its constructor alone decides.
    :param aliases: Classes that model files store under these keys, where pickle would store the path of their module.
    :param search_space: What ``tune`` searches, as a config would write it.
    :param config: A YAML file or one section of it. ``None`` stands for the file that ships with sb3_ext.
    """

    name: str
    own: ClassSource | None = None
    stock: ClassSource | None = None
    ranges: Mapping[str, Range] = field(default_factory=dict)
    schedules: tuple[str, ...] = ()
    adjustable: tuple[str, ...] = ()
    action_spaces: tuple[str, ...] = ()
    aliases: Mapping[str, ClassSource] = field(default_factory=dict)
    search_space: Mapping[str, object] = field(default_factory=dict)
    config: Path | Mapping[str, object] | None = None

    @property
    def source(self) -> ClassSource:
        """The class that the name means without ``--stock``."""
        source = self.own or self.stock
        assert source is not None
        return source

    @property
    def class_name(self) -> str:
        """The name of the ``source`` class."""
        return self.source.partition(":")[2] if isinstance(self.source, str) else self.source.__name__

    @property
    def outside_module(self) -> str | None:
        """The module of a class that was added with ``register_algorithm``."""
        return None if isinstance(self.source, str) else self.source.__module__


def class_from(source: ClassSource) -> type:
    """The class that ``source`` stands for, imported if need be."""
    return pkgutil.resolve_name(source) if isinstance(source, str) else source


def is_source_of(source: ClassSource | None, cls: type) -> bool:
    """Whether ``source`` stands for ``cls``, found without importing anything."""
    if not isinstance(source, str):
        return source is cls
    module, _, name = source.partition(":")
    return cls.__name__ == name and f"{todays_path(cls.__module__)}.".startswith(f"{module}.")
