"""Unpickling untrusted data. A name that is not allowed is never imported: it is noted, and replaced by an inert object."""

import io
import pickle
import pkgutil
from typing import Any, ClassVar

import numpy as np

from sb3_ext.core.registry import algorithm_class, registered_entries
from sb3_ext.core.trust import UntrustedFileError
from sb3_ext.persistence import safe_arrays
from sb3_ext.persistence.allowed_names import CALLED, FILLED, GENERATOR_PARTS, NAMED, OF_OLD_LIBRARIES
from sb3_ext.persistence.old_files import OldObject
from sb3_ext.released_paths import todays_path

_CLASS_BY_VALUE_PRELUDE = (
    *("cloudpickle.cloudpickle:_make_skeleton_class", "builtins:type", "abc:ABCMeta"),
    *("stable_baselines3.common.policies:BasePolicy", "stable_baselines3.common.torch_layers:BaseFeaturesExtractor"),
)
"""The names that a class pickled by value refers to before its own name is known."""


def _registered_policies() -> dict[str, type]:
    """The policy classes of the algorithms that the user has imported. A file may name these, but not call them."""
    algorithms = [algorithm_class(entry.name) for entry in registered_entries() if entry.outside_module is not None]
    policies = [policy for algorithm in algorithms for policy in algorithm.policy_aliases.values()]
    return {f"{policy.__module__}:{policy.__qualname__}": policy for policy in policies}


class _Inert:
    """Replaces an object that is not allowed. Changes to it have no effect, and the unpickler's calls of it return itself."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        raise UntrustedFileError("It", [self.name])

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def append(self, item: object) -> None:
        pass


class _Generator(_Inert):
    """A space's random generator, or a part of one. The space makes a new one when it needs it."""

    def __reduce__(self) -> Any:
        return type(None), ()


class _Unpickler(pickle._Unpickler):
    """Derived from the pure-Python unpickler, so that every opcode that calls something can be overridden."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self.needs: list[str] = []
        self._names: dict[int, str] = {}
        self._found: list[object] = []  # Keeps the objects alive, so that no id in _names is reused.
        self._fillable: set[type] = set()
        self._n_open_classes = 0

    def _note(self, need: str) -> _Inert:
        # An exported agent holds our classes by value. The installed classes replace them, so their bodies need no trust.
        if not self._n_open_classes:
            self.needs.append(need)
        return _Inert(need)

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{todays_path(module)}:{name}"
        found: Any
        if full_name in safe_arrays.BUILDERS:
            found = safe_arrays.BUILDERS[full_name]
        elif full_name in CALLED or full_name in FILLED or full_name in NAMED:
            found = pkgutil.resolve_name(full_name)
        elif full_name in GENERATOR_PARTS:
            found = _Generator(full_name)
        elif full_name in OF_OLD_LIBRARIES:
            found = type(name, (OldObject,), {})
        elif full_name in _CLASS_BY_VALUE_PRELUDE:
            found = _Inert(f"{module}.{name}")
        else:
            found = _registered_policies().get(full_name) or self._note(f"{module}.{name}")
        if full_name in FILLED or (isinstance(found, type) and issubclass(found, OldObject)):
            self._fillable.add(found)
        self._names[id(found)] = full_name
        self._found.append(found)
        return found

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        name = self._names.get(id(function), "")
        if name in safe_arrays.BUILDERS or name in CALLED:
            if name == "builtins:bytearray" and not all(isinstance(each, bytes) for each in arguments):
                raise ValueError("a bytearray has no content")
            return function(*arguments)
        if name.endswith(":_make_skeleton_class"):
            self._n_open_classes += 1
            return self._class_for(*arguments[1:4])
        if name.endswith(":_class_setstate") and self._n_open_classes:
            self._n_open_classes -= 1
            return arguments[0]
        if isinstance(function, _Inert) and name not in _CLASS_BY_VALUE_PRELUDE:
            return function
        if isinstance(function, type) and issubclass(function, OldObject):
            return function()
        return self._note(f"a call of {name or type(function).__name__}")

    def _class_for(self, name: str, _bases: object, attributes: dict[str, str]) -> Any:
        module = str(attributes.get("__module__"))
        if module.startswith("sb3_ext."):
            ours = [each for each in NAMED if each.startswith("sb3_ext.") and each.endswith(f":{name}")]
            return self.find_class(*ours[0].split(":")) if ours else _Inert(f"the class {module}.{name}")
        self.needs.append(f"the class {module}.{name}")
        return _Inert(self.needs[-1])

    def _new(self, cls: Any, arguments: tuple[Any, ...]) -> Any:
        if isinstance(cls, _Inert):
            return cls
        if not (isinstance(cls, type) and cls in self._fillable):
            return self._note(f"an instance of {self._names.get(id(cls), type(cls).__name__)}")
        return cls.__new__(cls, *arguments) if issubclass(cls, tuple) else object.__new__(cls)

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._new(self.stack[-1], arguments)

    def load_newobj_ex(self) -> None:
        self.stack.pop()
        self.load_newobj()

    def _instantiate(self, cls: Any, arguments: list[Any]) -> None:
        """The opcodes INST and OBJ of the first protocols."""
        self.stack.append(self._call(cls, tuple(arguments)))

    def get_extension(self, code: int) -> None:
        self.stack.append(self._note(f"the extension {code}"))

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            safe_arrays.set_dtype_state(target, state)
        elif type(target) is np.ndarray:
            safe_arrays.set_array_state(target, state)
        elif type(target) in self._fillable and type(state) is dict:
            hiding = [key for key in state if str(key).startswith("__") or callable(getattr(type(target), str(key), None))]
            if not hiding:
                super().load_build()  # type: ignore[misc]
                return
            self.needs += [f"another {type(target).__name__}.{key}" for key in hiding]
        elif not isinstance(target, _Inert):
            self._note(f"changes to {self._names.get(id(target), type(target).__name__)}")
        self.stack.pop()

    dispatch[pickle.REDUCE[0]] = load_reduce
    dispatch[pickle.NEWOBJ[0]] = load_newobj
    dispatch[pickle.NEWOBJ_EX[0]] = load_newobj_ex
    dispatch[pickle.BUILD[0]] = load_build


def unpickle_safely(content: bytes, name: str) -> Any:
    """Unpickle ``content`` without running code from it. The result may contain inert objects, which ``repickle`` refuses.

    :param name: The file's name, for error messages.
    """
    unpickler = _Unpickler(content)
    try:
        value = unpickler.load()
    except Exception:
        if unpickler.needs:  # An inert replacement may have caused the error.
            raise UntrustedFileError(name, unpickler.needs) from None
        raise
    if unpickler.needs or unpickler._n_open_classes:
        raise UntrustedFileError(name, unpickler.needs or ["a class that it never finishes"])
    return value


def repickle(value: object, name: str) -> bytes:
    """Pickle ``value`` again for SB3's loaders, so that they never see the file's own bytes."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except UntrustedFileError as error:
        raise UntrustedFileError(name, error.needs) from None
