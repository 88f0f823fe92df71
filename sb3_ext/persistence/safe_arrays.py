"""Safe replacements for the functions that unpickle NumPy arrays and torch tensors.

The originals can be made to read bytes as pointers, or to unpickle further data.
"""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

_KINDS = "biufcSUO"


def _dtype(code: str, *_flags: object) -> np.dtype:
    dtype = np.dtype(str(code), copy=True)
    if dtype.kind not in _KINDS:
        raise ValueError(f"an array has the dtype {code!r}")
    return dtype


def set_dtype_state(dtype: np.dtype, state: tuple[Any, ...]) -> None:
    """Apply only the byte order of a pickled dtype's state. The other fields could hide that the dtype holds objects."""
    own = dtype.__reduce__()[2]
    if state[2:5] != (None, None, None) or state[1] not in ("<", ">", "|", "="):
        raise ValueError("an array has fields")
    dtype.__setstate__((own[0], state[1], *own[2:]))  # type: ignore[attr-defined]


def _from_bytes(
    content: bytes, dtype: np.dtype, shape: tuple[int, ...] = (), order: str = "C", axes: Any = None
) -> np.ndarray:
    if not isinstance(content, (bytes, bytearray)) or not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise ValueError("an array is not made of plain bytes")
    flat = np.frombuffer(content, dtype).copy()
    if order == "K":  # Its axes lie in memory in another order.
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order="F" if order == "F" else "C")


def _scalar(dtype: np.dtype, content: bytes) -> Any:
    return _from_bytes(content, dtype)[()]


def _empty_array(*_arguments: object) -> np.ndarray:
    return np.empty(0)


def set_array_state(array: np.ndarray, state: tuple[Any, ...]) -> None:
    """Fill an ``_empty_array``."""
    _, shape, dtype, is_fortran, content = state
    if array.size or not isinstance(dtype, np.dtype):
        raise ValueError("an array is filled twice")
    expected = math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize)
    if type(content) is not (list if dtype.hasobject else bytes) or len(content) != expected:
        raise ValueError("an array's content does not fit its shape")
    array.__setstate__((1, tuple(shape), dtype, bool(is_fortran), content))  # type: ignore[arg-type]


def _storage(content: bytes) -> object:
    return th.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_rest: object) -> th.Tensor:
    whole = th.empty(0, dtype=storage.dtype).set_(storage)
    return whole.as_strided(shape, strides, offset).clone()  # as_strided checks the bounds.


def _as_bytes(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


BUILDERS: dict[str, Callable[..., object]] = {
    "numpy:dtype": _dtype,
    "numpy:ndarray": _empty_array,
    **{f"numpy.{core}.multiarray:_reconstruct": _empty_array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray:scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.numeric:_frombuffer": _from_bytes for core in ("core", "_core")},
    "torch.storage:_load_from_bytes": _storage,
    "torch._utils:_rebuild_tensor_v2": _tensor,
    "_codecs:encode": _as_bytes,
}
