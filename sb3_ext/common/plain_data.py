"""Nested plain data as JSON and NumPy arrays. Reading it runs no code."""

import io
import json
from collections import deque
from typing import Any

import numpy as np

_TAG = "$"


def is_plain(value: Any, depth: int = 20) -> bool:
    """Whether ``value`` would come back from ``encode`` and ``decode`` as it is."""
    if isinstance(value, (np.ndarray, np.generic)):
        return not value.dtype.hasobject
    if type(value) in (list, tuple, set, deque, dict):
        members = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and all(is_plain(member, depth - 1) for member in members)
    return value is None or type(value) in (bool, int, float, str)


def encode(data: Any) -> tuple[bytes, bytes]:
    """Split ``data`` into JSON, and an ``.npz`` file of the arrays that the JSON refers to.

    It may hold ``None``, numbers, strings, lists, tuples, sets, deques, dicts, and NumPy arrays and scalars.
    """
    arrays: list[np.ndarray] = []

    def convert(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            arrays.append(np.asarray(value))
            return {_TAG: "array" if isinstance(value, np.ndarray) else "scalar", "index": len(arrays) - 1}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, (tuple, set)):
            return {_TAG: "tuple" if isinstance(value, tuple) else "set", "items": [convert(item) for item in value]}
        if isinstance(value, deque):
            return {_TAG: "deque", "items": [convert(item) for item in value], "maxlen": value.maxlen}
        if isinstance(value, dict):
            if _TAG not in value and all(isinstance(key, str) for key in value):
                return {key: convert(item) for key, item in value.items()}
            return {_TAG: "dict", "items": [[convert(key), convert(item)] for key, item in value.items()]}
        raise TypeError(f"A {type(value).__name__} is not plain data. Use numbers, strings, lists, dicts or NumPy arrays.")

    text = json.dumps(convert(data))
    file = io.BytesIO()
    np.savez(file, *arrays)
    return text.encode(), file.getvalue()


def decode(text: bytes, npz: bytes) -> Any:
    """The inverse of ``encode``."""
    with np.load(io.BytesIO(npz), allow_pickle=False) as arrays:

        def restore(node: dict[str, Any]) -> Any:
            match node.get(_TAG):
                case "array":
                    return arrays[f"arr_{node['index']}"]
                case "scalar":
                    return arrays[f"arr_{node['index']}"][()]
                case "tuple":
                    return tuple(node["items"])
                case "set":
                    return set(node["items"])
                case "deque":
                    return deque(node["items"], node["maxlen"])
                case "dict":
                    return dict(node["items"])
            return node

        return json.loads(text, object_hook=restore)
