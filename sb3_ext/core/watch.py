"""Detects changes in some objects, at any depth, and applies the same changes to their counterparts in a new process.

Only changes are stored. A value that never changes may be huge, or a handle that means nothing to another process.
"""

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from sb3_ext.core.objects import (
    Kind,
    describe,
    fingerprint,
    generator_state,
    kind_of,
    members_of,
    plain_cost,
    set_generator_state,
)

# In the units of plain_cost. A quick scan compares values up to _SMALL, and up to the _QUICK limits once they have changed.
_SMALL = 8_000
_LARGEST_QUICK_COLLECTION = 64_000
_LARGEST_QUICK_ARRAY = 1_000_000
LARGEST_KEPT = 64_000_000
_MOST_OBJECTS = 2000
_MOST_MEMBERS = 100
_ABSENT = object()
_NUMBERS = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})

Path = tuple[Hashable, ...]
"""The key of a root, and then the attributes and keys that lead down from it."""


class Change(NamedTuple):
    """One difference from the watch's start. As a plain tuple, it is plain data.

    :param how: ``set`` binds a new value, ``fill`` writes into the existing one, and ``delete`` removes it. ``link`` binds the
        object that was at the path ``value``. ``lost`` marks a change that cannot be stored, and ``value`` is then the
        attribute's name and its checksum.
    :param is_slow: Whether only a thorough scan finds it.
    """

    path: Path
    how: Literal["set", "fill", "link", "delete", "lost"]
    value: Any
    is_slow: bool = False


@dataclass(slots=True, eq=False)
class _Node:
    """A value as it was at the start. It has ``members``, or a ``fingerprint``, or else only its identity counts."""

    value: Any
    path: Path
    name: str
    members: dict[Hashable, "_Node"] | None = None
    fingerprint: int | None = None
    is_skipped: bool = False
    is_quick: bool = True
    is_inert: bool = True
    """Whether it is unchanged as long as it is bound to the same object."""
    has_changed: bool = False
    """Once set, the value is always reported, since going back to the first value is a change too."""
    last_found: list[Change] = field(default_factory=list)


class Watch:
    """Records the state of ``roots``, and later reports what has changed.

    :param skipped: Objects to ignore.
    :param skipped_names: Attributes to ignore, each by its name in any object, or by its whole path.
    :param skipped_kinds: Kinds of value to ignore.
    """

    def __init__(
        self,
        roots: Mapping[Any, object],
        skipped: Iterable[object] = (),
        skipped_names: Collection[str | Path] = (),
        skipped_kinds: Collection[Kind] = (),
    ) -> None:
        self._skipped_names = frozenset(skipped_names)
        self._skipped_kinds = frozenset({Kind.IGNORED, *skipped_kinds})
        self._roots = [_Node(root, (key,), type(root).__name__) for key, root in roots.items()]
        self._paths = {id(root.value): root.path for root in self._roots}
        self._first_values = {root.path: root.value for root in self._roots}
        for number, thing in enumerate(skipped):
            self._paths.setdefault(id(thing), ("skipped", number))
            self._first_values["skipped", number] = thing
        # Breadth first, so that an object with several paths gets its shortest.
        pending = deque(self._roots)
        while pending:
            pending += self._open(pending.popleft())

    def _open(self, node: _Node) -> list[_Node]:
        """Give ``node`` its members, and return those that must be opened in turn."""
        node.is_inert = False
        members = members_of(node.value)
        node.members = {key: self._child(node, key, member) for key, member in members.items()}
        return [child for child in node.members.values() if not child.is_skipped and self._classify(child)]

    def _child(self, parent: _Node, key: Hashable, value: object) -> _Node:
        path = (*parent.path, key)
        if kind_of(parent.value) is Kind.CONTAINER:
            return _Node(value, path, f"{parent.name}[{key!r}]")
        is_skipped = key in self._skipped_names or path in self._skipped_names
        return _Node(value, path, f"{parent.name}.{key}", is_skipped=is_skipped)

    def _classify(self, node: _Node) -> bool:
        """Decide how a node's value is watched. Return True if that is member by member."""
        value = node.value
        kind = kind_of(value)
        is_constant = kind is Kind.SCALAR or (kind is Kind.ARRAY and not value.flags.writeable)
        if kind in self._skipped_kinds or is_constant or id(value) in self._paths:
            return False
        cost = plain_cost(value, _SMALL)
        is_small = cost is not None and cost <= _SMALL
        if kind is Kind.CONTAINER and plain_cost(list(value) if isinstance(value, dict) else None, _SMALL) is None:
            has_members = False  # Its keys could not be stored.
        elif kind is Kind.CONTAINER:
            has_members = len(value) <= _MOST_MEMBERS and (is_small or cost is None or _is_mixed(value))
        else:
            has_members = kind in (Kind.OBJECT, Kind.MUJOCO_MODEL)
        if not isinstance(value, tuple):  # Equal tuples may be one object in this process, and two in the next.
            self._paths[id(value)] = node.path
            self._first_values[node.path] = value
        if has_members and len(self._paths) < _MOST_OBJECTS:
            node.is_quick = kind is not Kind.MUJOCO_MODEL
            return True
        node.fingerprint = fingerprint(value)
        node.is_inert = False
        node.is_quick = is_small
        return False

    def changes(self, *, is_thorough: bool) -> list[Change]:
        """Copies of what has changed. Unless ``is_thorough``, large values are reported as of the last thorough scan."""
        found: list[Change] = []
        for root in self._roots:
            self._compare_members(root, is_thorough, found)
        return found

    def _compare(self, node: _Node, value: Any, is_thorough: bool, found: list[Change]) -> None:
        if not (node.is_quick or is_thorough):
            found += node.last_found
            return
        first = len(found)
        if value is not node.value or (node.has_changed and node.is_inert):
            self._note_binding(node, value, is_thorough, found)
        elif node.members is not None:
            if node.has_changed:
                found.append(Change(node.path, "link", node.path))  # It may have been replaced for a while.
            self._compare_members(node, is_thorough, found)
        elif node.fingerprint is not None and (node.has_changed or fingerprint(value) != node.fingerprint):
            found.append(Change(node.path, "link", node.path))
            self._note_content(node, is_thorough, found)
        if not node.is_quick:
            node.last_found = [change._replace(is_slow=True) for change in found[first:]]
            found[first:] = node.last_found

    def _compare_members(self, node: _Node, is_thorough: bool, found: list[Change]) -> None:
        children = node.members
        assert children is not None
        if isinstance(node.value, (dict, list)) and (node.has_changed or not _has_keys(node.value, children)):
            if self._note_content(node, is_thorough, found) or len(node.value) > _MOST_MEMBERS:
                return
            members = {key: member for key, member in members_of(node.value).items() if key in children}
        else:
            members = members_of(node.value)  # type: ignore[assignment]
            if not members.keys() <= children.keys():
                children.update({key: self._child(node, key, _ABSENT) for key in members if key not in children})
            if len(members) < len(children):
                gone = [child for key, child in children.items() if key not in members and not child.is_skipped]
                found += (Change(child.path, "delete", None) for child in gone)
        for key, member in members.items():
            child = children[key]
            if child.has_changed and type(member) in _NUMBERS:
                found.append(Change(child.path, "set", member))
            elif (member is not child.value or not child.is_inert or child.has_changed) and not child.is_skipped:
                self._compare(child, member, is_thorough, found)

    def _note_binding(self, node: _Node, value: Any, is_thorough: bool, found: list[Change]) -> None:
        """Record that the node's path is now bound to ``value``."""
        kind = kind_of(value)
        is_same_number = kind is Kind.SCALAR and type(value) is type(node.value) and value == node.value
        if kind in self._skipped_kinds or (is_same_number and not node.has_changed):
            return
        node.has_changed = True
        if id(value) in self._paths:
            node.is_quick = True
            found.append(Change(node.path, "link", self._paths[id(value)]))
        else:
            self._keep(node, "set", value, is_thorough, found)

    def _note_content(self, node: _Node, is_thorough: bool, found: list[Change]) -> bool:
        """Record that the node's object was changed in place. Return True if its content could be stored."""
        node.has_changed = True
        return self._keep(node, "fill", _content_of(node.value), is_thorough, found)

    def _keep(self, node: _Node, how: Literal["set", "fill"], value: Any, is_thorough: bool, found: list[Change]) -> bool:
        quick_limit = _LARGEST_QUICK_ARRAY if type(value) is np.ndarray else _LARGEST_QUICK_COLLECTION
        limit = LARGEST_KEPT if is_thorough else quick_limit
        cost = plain_cost(value, limit)
        if cost is not None:
            node.is_quick = cost <= quick_limit
        if cost is not None and cost <= limit:
            found.append(Change(node.path, how, value.copy() if type(value) is np.ndarray else deepcopy(value)))
            return True
        if is_thorough:
            whole = node.value if how == "fill" else value
            found.append(Change(node.path, "lost", (node.name, self._describe(whole, node.path))))
        return False

    def restore(self, changes: Iterable[tuple[Any, ...]]) -> None:
        """Apply another watch's ``changes``, and skip those that cannot be applied."""
        for change in map(Change._make, changes):
            holder = self._find(change.path[:-1])
            if change.how == "lost" or holder is _ABSENT:
                continue
            self._mark(change.path)
            key = change.path[-1]
            present = members_of(holder).get(key, _ABSENT)
            if change.how == "link":
                _bind(holder, key, present, self._first_values.get(change.value, present))
            elif change.how == "delete":
                _bind(holder, key, present, _ABSENT)
            elif is_equal(_content_of(present) if change.how == "fill" else present, change.value):
                continue  # Leave an equal value alone: it may be a view, or shared with another object.
            elif change.how == "set" or not _fill(present, deepcopy(change.value)):
                _bind(holder, key, present, deepcopy(change.value))

    def unrestored(self, changes: Iterable[tuple[Any, ...]]) -> list[str]:
        """The names of the ``lost`` values whose present checksum differs from the recorded one."""
        lost = [change for change in map(Change._make, changes) if change.how == "lost"]
        return [change.value[0] for change in lost if self._describe(self._find(change.path), change.path) != change.value[1]]

    def _describe(self, value: object, path: Path) -> int:
        """The checksum of ``value``, without the watched objects outside ``path``, which are compared on their own."""
        return describe(value, {key: other for key, other in self._paths.items() if other[: len(path)] != path})

    def _mark(self, path: Path) -> None:
        """Keep reporting a restored scalar as changed, even if it equals its value at the start of this watch."""
        nodes = {root.path[0]: root for root in self._roots}
        for key in path[:-1]:
            nodes = (nodes[key].members if key in nodes else None) or {}
        node = nodes.get(path[-1])
        if node is not None and kind_of(node.value) is Kind.SCALAR:
            node.has_changed = True

    def _find(self, path: Path) -> Any:
        value = self._first_values.get(path[:1], _ABSENT)
        for key in path[1:]:
            value = members_of(value).get(key, _ABSENT)
        return value


def _is_mixed(container: Any) -> bool:
    """Whether a large container is a dict with string keys, which tends to mix a few large values with small settings."""
    return isinstance(container, dict) and all(isinstance(key, str) for key in container)


def _has_keys(container: Any, children: Mapping[Hashable, _Node]) -> bool:
    return len(container) == len(children) and (isinstance(container, list) or list(container) == list(children))


def is_equal(first: object, second: object) -> bool:
    """Whether both are the same plain data."""
    return (
        type(first) is type(second)
        and plain_cost(first, LARGEST_KEPT) is not None
        and fingerprint(first) == fingerprint(second)
    )


def _content_of(value: Any) -> Any:
    """The content of ``value``, as ``_fill`` takes it. A subclass such as ``defaultdict`` becomes its base class."""
    kind = kind_of(value)
    if kind is Kind.GENERATOR:
        return generator_state(value)
    if kind is Kind.TENSOR:
        return value.detach().cpu()
    if kind is Kind.ARRAY:
        return np.asarray(value)
    for base in (dict, list, set):
        if isinstance(value, base) and type(value) is not base:
            return base(value)
    return value


def _fill(target: Any, content: Any) -> bool:
    """Write ``content`` into ``target`` in place, since others may refer to it. Return False if it does not fit."""
    kind = kind_of(target)
    if kind is Kind.GENERATOR:
        set_generator_state(target, content)
    elif kind is Kind.ARRAY and target.shape == np.shape(content) and target.flags.writeable:
        target[...] = content
    elif kind is Kind.TENSOR and target.shape == np.shape(content):
        target.detach().copy_(content)
    elif isinstance(target, dict):
        target.clear()
        for key, item in content.items():  # A Counter's update() would add.
            target[key] = item
    elif isinstance(target, set):
        target.clear()
        target.update(content)
    elif isinstance(target, (list, deque)):
        target.clear()
        target.extend(content)
    else:
        return False
    return True


def _bind(holder: Any, key: Any, present: object, value: object) -> None:
    if value is present or isinstance(holder, tuple):
        return
    if isinstance(holder, (dict, list)):
        entries = holder
    elif hasattr(holder, "__dict__"):
        entries = vars(holder)  # Bypasses properties and frozen dataclasses.
    else:
        if value is _ABSENT:
            delattr(holder, key)
        else:
            setattr(holder, key, value)
        return
    if value is _ABSENT:
        del entries[key]
    else:
        entries[key] = value
