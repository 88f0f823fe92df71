"""Introspection of the objects that envs, callbacks and models hold: their members, size, and a checksum of their state."""

import pickle
import random
import zlib
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping
from enum import Enum, auto
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from sb3_ext.core.plain_data import DEEPEST, is_plain_tensor

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

# The unit of cost is the time to copy and store one byte of an array.
_COST_OF_ITEM = 64
_COST_OF_ARRAY = 512
_PLAIN_COLLECTIONS = (list, tuple, deque, set, frozenset, dict, OrderedDict)
_MOST_DESCRIBED = 100_000


class Kind(Enum):
    """How a value is inspected, compared and restored."""

    SCALAR = auto()
    ARRAY = auto()
    TENSOR = auto()
    GENERATOR = auto()
    CONTAINER = auto()
    """A dict, list or tuple, whose members have keys."""
    COLLECTION = auto()
    """A set or a deque."""
    OBJECT = auto()
    MUJOCO_MODEL = auto()
    SEALED = auto()
    """A value whose changes are detected but cannot be restored, such as a function or a torch module."""
    IGNORED = auto()
    """A value that belongs to the process rather than the run, such as a file, or that is restored by other means."""


# Keyed by top-level package and class name, so that no class has to be imported.
_KINDS_OF_CLASSES = {
    "torch.Tensor": Kind.TENSOR,
    **dict.fromkeys(("mujoco.MjModel", "mujoco.MjOption"), Kind.MUJOCO_MODEL),
    **dict.fromkeys(("torch.Module", "torch.Optimizer", "stable_baselines3.BaseAlgorithm", "gymnasium.Space"), Kind.SEALED),
    **dict.fromkeys(
        (
            *("_io._IOBase", "logging.Logger", "logging.Handler", "threading.Thread", "subprocess.Popen"),
            *("multiprocessing.BaseProcess", "multiprocessing._ConnectionBase", "tqdm.tqdm", "torch.SummaryWriter"),
            *("stable_baselines3.Logger", "stable_baselines3.KVWriter", "stable_baselines3.BaseCallback"),
            *("stable_baselines3.VecEnv", "gymnasium.EnvSpec", "gymnasium.MujocoRenderer", "sb3_ext.TrackedFolder"),
            *("matplotlib.Artist", "optuna.BaseTrial", "wandb.Run", "sb3_ext.ForeignSimulator"),
        ),
        Kind.IGNORED,
    ),
}


def kind_of(value: object) -> Kind:
    """The ``Kind`` of ``value``, which depends only on its class."""
    cls: type = type(value)
    return _kind_of_class(cls)


@cache
def _kind_of_class(cls: type) -> Kind:
    for parent in cls.__mro__:
        package = str(parent.__module__).partition(".")[0]
        if package == "pygame":
            return Kind.IGNORED
        if f"{package}.{parent.__name__}" in _KINDS_OF_CLASSES:
            return _KINDS_OF_CLASSES[f"{package}.{parent.__name__}"]
    kinds: dict[Kind, tuple[type, ...]] = {
        Kind.SEALED: (Enum, type, ModuleType, FunctionType, MethodType, partial),
        Kind.SCALAR: (type(None), int, float, complex, str, bytes, np.generic),
        Kind.ARRAY: (np.ndarray,),
        Kind.GENERATOR: GENERATORS,
        Kind.CONTAINER: (dict, list, tuple),
        Kind.COLLECTION: (set, frozenset, deque),
    }
    return next((kind for kind, classes in kinds.items() if issubclass(cls, classes)), Kind.OBJECT)


def members_of(value: Any) -> Mapping[Hashable, Any]:
    """The entries of a container, or the attributes of an object."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if kind_of(value) is Kind.MUJOCO_MODEL:
        return _mujoco_fields(value)
    attributes = getattr(value, "__dict__", None)
    if isinstance(attributes, dict):
        return attributes
    slots = (name for parent in type(value).__mro__ for name in vars(parent).get("__slots__", ()))
    return {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _mujoco_fields(struct: object) -> dict[Hashable, Any]:
    """The fields that domain randomisation may change. They live in native memory, behind properties."""
    is_model = type(struct).__name__ == "MjModel"
    fields = {name: getattr(struct, name) for name in dir(type(struct)) if not name.startswith("_")}
    wanted = (np.ndarray,) if is_model else (np.ndarray, int, float)
    return {name: field for name, field in fields.items() if isinstance(field, wanted) or name == "opt"}


def generator_state(generator: Any) -> Any:
    """The state of one of the ``GENERATORS``, as plain data."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    """The inverse of ``generator_state``."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def plain_cost(value: Any, limit: float, depth: int = DEEPEST // 2) -> float | None:
    """What copying ``value`` costs, or ``None`` if it is not plain data. Counting stops once it is past ``limit``."""
    if value is None or type(value) in (bool, int, float, str):
        return _COST_OF_ITEM
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return None if value.dtype.hasobject else value.nbytes + (_COST_OF_ARRAY if value.ndim else _COST_OF_ITEM)
    if kind_of(value) is Kind.TENSOR:
        return value.nbytes if is_plain_tensor(value) and value.is_cpu and not value.requires_grad else None
    if type(value) not in _PLAIN_COLLECTIONS or depth == 0:
        return None
    total: float = _COST_OF_ITEM
    if len(value) * _COST_OF_ITEM > limit:
        return len(value) * _COST_OF_ITEM
    for item in [*value, *value.values()] if isinstance(value, dict) else value:
        cost = plain_cost(item, limit - total, depth - 1)
        if cost is None:
            return None
        total += cost
        if total > limit:
            break
    return total


def fingerprint(value: Any) -> int:
    """A checksum that is quick for large plain data. It may differ between equal values, so use it within one process."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":  # Runs before each reset, and str(dtype) is slow.
        return hash((value.dtype, value.shape, zlib.crc32(np.ascontiguousarray(value).data)))
    if kind_of(value) in (Kind.CONTAINER, Kind.COLLECTION) and _starts_plain(value):
        try:
            return zlib.crc32(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except Exception:  # A later member is not plain data, and pickling it may raise anything.
            pass
    return describe(value, {})


def _starts_plain(collection: Any) -> bool:
    first = next(iter(collection.values() if isinstance(collection, dict) else collection), None)
    return plain_cost(first, 100 * _COST_OF_ITEM) is not None


def describe(value: Any, known: Mapping[int, object]) -> int:
    """A checksum of the visible state of ``value``. Equal values give the same checksum in any process.

    :param known: Objects that are tracked elsewhere, by ``id``. Each is hashed as the name that it maps to.
    """
    checksum = 0
    seen: set[int] = set()
    pending = [value]
    for _ in range(_MOST_DESCRIBED):
        if not pending:
            break
        item = pending.pop()
        kind = kind_of(item)
        if kind is Kind.ARRAY and not item.dtype.hasobject:
            checksum = zlib.crc32(f"{item.dtype} {item.shape}".encode(), checksum)
            checksum = zlib.crc32(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data, checksum)
            continue
        if kind is Kind.SCALAR:
            text = repr(item)
        elif id(item) in known and item is not value:
            text = repr(known[id(item)])
        elif id(item) in seen:
            text = "again"
        else:
            if kind is Kind.OBJECT or isinstance(item, FunctionType):
                seen.add(id(item))
            text, parts = _label_and_parts(item, kind)
            pending += parts
        checksum = zlib.crc32(text.encode(errors="replace"), checksum)
    return checksum


def _label_and_parts(value: Any, kind: Kind) -> tuple[str, list[Any]]:
    label = type(value).__name__
    match kind:
        case Kind.ARRAY:
            return label, value.ravel().tolist()
        case Kind.TENSOR:
            return label, [value.detach().cpu().double().numpy()]
        case Kind.GENERATOR:
            return label, [generator_state(value)]
        case Kind.COLLECTION if isinstance(value, deque):
            return label, list(value)
        case Kind.COLLECTION:  # A set's order differs between processes.
            return label, sorted(repr(item) if kind_of(item) is Kind.SCALAR else "" for item in value)
        case Kind.SEALED:
            return _sealed_label_and_parts(value)
        case Kind.IGNORED:
            return "", []
    members = members_of(value)
    return label, [*members, *members.values()]


def _sealed_label_and_parts(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        constants = [each for each in value.__code__.co_consts if kind_of(each) is Kind.SCALAR]
        return value.__name__, [value.__code__.co_code, constants, value.__defaults__, cells]
    if isinstance(value, partial):
        return "partial", [value.func, value.args, value.keywords]
    if isinstance(value, (type, ModuleType, MethodType)):
        return str(getattr(value, "__name__", "")), []
    if hasattr(value, "get_parameters"):  # An SB3 model.
        return type(value).__name__, [getattr(value, "policy", None)]
    if hasattr(value, "state_dict"):
        return type(value).__name__, [value.state_dict()]
    return repr(value), []
