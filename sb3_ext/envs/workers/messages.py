"""The messages between the trainer and its env workers.

Most messages are pickles. A step's actions and results use ``marshal`` where they can, since pickling NumPy's numbers and
arrays would take as long as a small simulator's step. The first byte tells the two kinds apart.
"""

import io
import marshal
import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from operator import call
from typing import Any
from weakref import WeakSet

import cloudpickle
import numpy as np

from sb3_ext.envs.vec.infos import Info
from sb3_ext.envs.vec.stepping import Steps

Converter = Callable[[Any], Any]
PlainArray = tuple[tuple[int, ...], str, bytes]
PlainInfo = tuple[tuple[str, ...], bytes, list[Any]]
"""An info's keys, the index of each value's type in ``_FORMS``, and the values in forms that ``marshal`` takes."""

ECHO = b"echo "
"""A worker sends back a message that starts with this, after all of its earlier answers."""
_NUMBER_KINDS = "biuf"
_RECIPE_WITH_SETTER = 6


_complete_classes: WeakSet[type] = WeakSet()


def _fill_once(fill: Callable[[type, object], object], cls: type, state: object) -> None:
    if cls not in _complete_classes:
        fill(cls, state)
        _complete_classes.add(cls)


class _Pickler(cloudpickle.Pickler):
    """Keeps unpickling from changing a class that the receiving process already has.

    A script's classes are pickled by value, and cloudpickle would overwrite their attributes and methods at each arrival.
    """

    def reducer_override(self, value: object) -> object:
        recipe = super().reducer_override(value)
        if not isinstance(value, type) or recipe is NotImplemented or len(recipe) < _RECIPE_WITH_SETTER:
            return recipe
        _complete_classes.add(value)
        return *recipe[:-1], partial(_fill_once, recipe[-1])


def dumps(value: object) -> bytes:
    """A pickle of whatever ``cloudpickle`` takes, such as lambdas and the classes of a script."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def is_pickle(message: bytes) -> bool:
    """Whether ``message`` is a pickle, rather than the marshalled actions or results of a step."""
    return message.startswith(pickle.PROTO)


def _plain_array(array: np.ndarray) -> PlainArray | bytes:
    if array.dtype.kind not in _NUMBER_KINDS:
        return dumps(array)
    return array.shape, array.dtype.str, array.tobytes()


def _array(plain: PlainArray | bytes) -> np.ndarray:
    if isinstance(plain, bytes):
        return pickle.loads(plain)
    shape, dtype, data = plain
    return np.ndarray(shape, dtype, bytearray(data))


def _plain_info(info: Info) -> PlainInfo | bytes:
    if type(info) is not dict:
        return dumps(info)
    plan = _plan(tuple(info), tuple(map(type, info.values())))
    if plan is None:
        return dumps(info)
    keys, form_indices, encoders = plan
    return keys, form_indices, list(map(call, encoders, info.values()))


def _info(plain: PlainInfo | bytes) -> Info:
    if isinstance(plain, bytes):
        return pickle.loads(plain)
    keys, form_indices, values = plain
    return dict(zip(keys, map(call, _decoders(form_indices), values), strict=True))


# Each row is a type, its encoder into a form that marshal takes, and its decoder. The first row is the fallback.
_FORMS: list[tuple[type, Converter, Converter]] = [
    (object, dumps, pickle.loads),
    (dict, _plain_info, _info),
    (np.ndarray, _plain_array, _array),
    *((kind, float, kind) for kind in (float, np.float64, np.float32)),
    *((kind, int, kind) for kind in (int, np.int64, np.int32, np.uint8)),
    *((kind, bool, kind) for kind in (bool, np.bool_)),
    (str, str, str),
]
_FORM_INDICES = {kind: index for index, (kind, _, _) in enumerate(_FORMS)}


@lru_cache
def _plan(keys: tuple[str, ...], kinds: tuple[type, ...]) -> tuple[tuple[str, ...], bytes, list[Converter]] | None:
    if any(type(key) is not str for key in keys):
        return None
    form_indices = bytes(_FORM_INDICES.get(kind, 0) for kind in kinds)
    return keys, form_indices, [_FORMS[index][1] for index in form_indices]


@lru_cache
def _decoders(form_indices: bytes) -> list[Converter]:
    return [_FORMS[index][2] for index in form_indices]


def dump_actions(actions: np.ndarray) -> bytes:
    """Encode the request for a step."""
    return marshal.dumps(_plain_array(actions) if type(actions) is np.ndarray else dumps(actions))


def load_actions(message: bytes) -> np.ndarray:
    """The inverse of ``dump_actions``."""
    return _array(marshal.loads(message))


def dump_steps(steps: Steps) -> bytes:
    """Encode the answer to a step. An info that refers to itself raises a ``RecursionError``."""
    infos = list(map(_plain_info, steps.infos))
    return marshal.dumps((steps.rewards, steps.dones, infos, list(map(_plain_info, steps.reset_infos))))


def load_steps(message: bytes) -> Steps:
    """The inverse of ``dump_steps``."""
    rewards, dones, infos, reset_infos = marshal.loads(message)
    return Steps(rewards, dones, list(map(_info, infos)), list(map(_info, reset_infos)))
