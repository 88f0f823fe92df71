"""Nested plain data as JSON and NumPy arrays. Reading it runs no code.

Plain data is ``None``, numbers, strings, lists, tuples, sets, deques, dicts, NumPy arrays and scalars, and tensors.
"""

import io
import json
import sys
import warnings
from collections import OrderedDict, deque
from importlib import import_module
from typing import Any

import numpy as np

DEEPEST = 200
"""The maximum nesting depth of plain data. It also rules out cycles."""
_TAG = "$"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def is_plain_tensor(value: Any) -> bool:
    """Whether ``value`` is a tensor that NumPy can hold. A subclass, such as ``Parameter``, would not come back as itself."""
    return "torch" in sys.modules and type(value) is sys.modules["torch"].Tensor and "bfloat" not in str(value.dtype)


def is_plain(value: Any, depth: int = DEEPEST) -> bool:
    """Whether ``value`` would come back from ``encode`` and ``decode`` as it is. An OrderedDict comes back as a dict."""
    if isinstance(value, (np.ndarray, np.generic)):
        return not value.dtype.hasobject
    if type(value) in (list, deque, dict, OrderedDict, *_COLLECTIONS.values()):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(is_plain(member, depth - 1) for member in members)
    return value is None or type(value) in (bool, int, float, str) or is_plain_tensor(value)


def plain_state_of(part: Any) -> Any:
    """``part.state_dict()``. If that is not plain data, warn and return ``None``, so that the rest is still saved."""
    state = part.state_dict()
    if is_plain(state):
        return state
    warnings.warn(
        f"The state_dict() of {type(part).__name__} is not plain data, so checkpoints leave it out. "
        "Return only numbers, strings, lists, dicts, arrays and tensors.",
        stacklevel=1,
    )
    return None


def encode(data: Any) -> tuple[bytes, bytes]:
    """Split ``data`` into JSON, and an ``.npz`` file of the arrays that the JSON refers to."""
    arrays: list[np.ndarray] = []

    def store(tag: str, array: np.ndarray) -> dict[str, Any]:
        arrays.append(array)
        return {_TAG: tag, "index": len(arrays) - 1}

    def convert(value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {_TAG: "number", "dtype": value.dtype.name, "value": value.item()}
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            return store("array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value))
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, dict):
            if _TAG not in value and all(isinstance(key, str) for key in value):
                return {key: convert(item) for key, item in value.items()}
            return {_TAG: "dict", "items": [[convert(key), convert(item)] for key, item in value.items()]}
        if isinstance(value, deque):
            return {_TAG: "deque", "items": convert(list(value)), "maxlen": value.maxlen}
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {_TAG: tag, "items": convert(list(value))}
        if is_plain_tensor(value):
            return store("tensor", value.detach().cpu().numpy())
        raise TypeError(f"A {type(value).__name__} is not plain data. Use numbers, strings, lists, dicts or NumPy arrays.")

    text = json.dumps(convert(data))
    file = io.BytesIO()
    np.savez(file, *arrays)
    return text.encode(), file.getvalue()


def decode(text: bytes, npz: bytes) -> Any:
    """The inverse of ``encode``. Tensors come back on the CPU."""
    with np.load(io.BytesIO(npz), allow_pickle=False) as arrays:

        def restore(node: dict[str, Any]) -> Any:
            match node.get(_TAG):
                case None:
                    return node
                case "number":
                    return np.dtype(node["dtype"]).type(node["value"])
                case "array":
                    return arrays[f"arr_{node['index']}"]
                case "scalar":
                    return arrays[f"arr_{node['index']}"][()]
                case "tensor":
                    return import_module("torch").from_numpy(arrays[f"arr_{node['index']}"])
                case "deque":
                    return deque(node["items"], node["maxlen"])
                case "dict":
                    return dict(node["items"])
                case tag:
                    return _COLLECTIONS[tag](node["items"])

        return json.loads(text, object_hook=restore)
