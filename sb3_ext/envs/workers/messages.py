"""Pickling what passes between the trainer and its env workers."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

_NUMBER_KINDS = "biuf"
_PROTOCOL = 5


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in _NUMBER_KINDS or not array.flags.c_contiguous or array.size == 0:
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.data))


def _reduce_float(number: np.floating) -> tuple[type, tuple[float]]:
    return type(number), (float(number),)


def _reduce_scalar(number: np.generic) -> tuple[type, tuple[object]]:
    return type(number), (number.item(),)


# NumPy's own pickles spell out their dtype, and take several times as long.
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    np.ndarray: _reduce_array,
    **dict.fromkeys((np.float64, np.float32), _reduce_float),
    **dict.fromkeys((np.bool_, np.int64, np.int32), _reduce_scalar),
}


def dumps(value: object) -> bytes:
    """Whatever ``cloudpickle`` takes, such as lambdas and the classes of a script."""
    return bytes(cloudpickle.dumps(value))


def dumps_step(value: object) -> bytes:
    """The same for actions and infos, which are nearly always plain data, and must be quick."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, _PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return dumps(value)
    return file.getvalue()
