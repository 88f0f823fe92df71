"""The messages that the trainer and the host exchange."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

_PICKLE_PROTOCOL = 4  # The newest that Python 3.7 reads.
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
# The arguments from which Gymnasium builds each of its spaces. Older libraries lack some of them.
_SPACE_ARGUMENTS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "dtype", "start"),
    "MultiBinary": ("n",),
    "Tuple": ("spaces",),
    "Dict": ("spaces",),
    "OneOf": ("spaces",),
    "Text": ("max_length", "min_length", "charset"),
    "Sequence": ("space", "stack"),
    "Graph": ("node_space", "edge_space"),
    "GraphInstance": ("nodes", "edges", "edge_links"),
    "Space": ("shape", "dtype"),
}
_ATTRIBUTES_OF_ARGUMENTS = {"charset": "characters", "space": "feature_space"}


class NotPlainError(TypeError):
    """A value cannot be sent. ``path`` holds the keys that lead down to it, such as ``[3]['x']``."""

    def __init__(self, value: object) -> None:
        super().__init__()
        self.class_name = type(value).__name__
        self.path = ""

    def describe(self, whole: str) -> str:
        """The error's message. ``whole`` names the value that was to be sent."""
        return f"{whole}{self.path} is of the class {self.class_name}, which cannot be sent to another Python"


def pack(value: Any) -> Any:
    """``value`` in built-in types, since NumPy's own pickles do not load in other versions. Every tuple starts with a tag."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.names:
            raise NotPlainError(value)
        if value.dtype.hasobject:  # Such as the infos that HER passes to compute_reward.
            return "objects", value.shape, _pack_sequence(value.flat)
        return "array", value.dtype.str, value.shape, value.tobytes(), isinstance(value, np.generic)
    if type(value) is list:
        return _pack_sequence(value)
    if type(value) is tuple:
        return "tuple", _pack_sequence(value)
    if type(value) is dict:
        return _pack_mapping(value)
    return _pack_uncommon(value)


def _pack_member(key: object, member: object) -> Any:
    try:
        return pack(member)
    except NotPlainError as error:
        error.path = f"[{key!r}]{error.path}"
        raise


def _pack_sequence(sequence: Iterable[Any]) -> list[Any]:
    return [item if type(item) in _ATOMS else _pack_member(index, item) for index, item in enumerate(sequence)]


def _pack_mapping(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return "dict", [(pack(key), _pack_member(key, item)) for key, item in mapping.items()]


def _pack_uncommon(value: Any) -> Any:
    for parent in type(value).__mro__:
        if parent.__name__ in _SPACE_ARGUMENTS and parent.__module__.startswith(("gym.", "gymnasium.")):
            return "space", parent.__name__, pack(_space_arguments(value, parent.__name__))
    if isinstance(value, Mapping):
        return _pack_mapping(value)
    if type(value).__name__ == "AgentSpec":  # Whatever takes an AgentSpec also takes a dict of its fields.
        return _pack_mapping(vars(value))
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return tag, _pack_sequence(value)
    if isinstance(value, (list, deque)):
        return _pack_sequence(value)
    if isinstance(value, slice):
        return "slice", pack([value.start, value.stop, value.step])
    if isinstance(value, np.dtype):
        return value.str
    for number in (int, float):  # Such as an IntEnum.
        if isinstance(value, number):
            return number(value)
    if hasattr(type(value), "__array__"):  # Such as gym's LazyFrames.
        return pack(np.asarray(value))
    raise NotPlainError(value)


def _space_arguments(space: Any, kind: str) -> dict[str, Any]:
    if kind == "Dict":
        return {"spaces": list(space.spaces.items())}  # Gymnasium would sort a dict.
    attributes = {name: _ATTRIBUTES_OF_ARGUMENTS.get(name, name) for name in _SPACE_ARGUMENTS[kind]}
    return {name: getattr(space, attribute) for name, attribute in attributes.items() if hasattr(space, attribute)}


def unpack(packed: Any) -> Any:
    """The inverse of ``pack``. Spaces come back as Gymnasium's."""
    if type(packed) is list:
        return [item if type(item) in _ATOMS else unpack(item) for item in packed]
    if type(packed) is not tuple:
        return packed
    tag = packed[0]
    if tag == "array":
        _, dtype, shape, content, is_scalar = packed
        array: Any = np.ndarray(shape, dtype, content)
        return array[()] if is_scalar else array.copy()
    if tag == "objects":
        objects = np.empty(packed[1], object)
        for index, item in zip(np.ndindex(*packed[1]), packed[2]):
            objects[index] = unpack(item)
        return objects
    if tag == "dict":
        return {unpack(key): unpack(item) for key, item in packed[1]}
    if tag == "space":
        return getattr(import_module("gymnasium.spaces"), packed[1])(**unpack(packed[2]))
    if tag == "slice":
        return slice(*unpack(packed[1]))
    return _COLLECTIONS[tag](unpack(packed[1]))


def message_of(*packed: object) -> bytes:
    """Pickle a request or an answer. Its parts must already be packed."""
    return pickle.dumps(packed, _PICKLE_PROTOCOL)
