"""Another Python, and the process in which it hosts simulators."""

import os
import pickle
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.envs.foreign import host
from sb3_ext.envs.foreign.sb3_ext_host.messages import NotPlainError, message_of, pack, unpack
from sb3_ext.system.child_process import ChildProcess

# These would make the other Python import the trainer's packages.
_HIDDEN_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "__PYVENV_LAUNCHER__")
_PLAIN_DATA = "numbers, strings, arrays, lists and dicts"


@dataclass(frozen=True)
class Interpreter:
    """A Python that runs simulators.

    :param path: Its executable, or a name on the ``PATH``.
    :param packages: Modules that it imports first, so that they register their envs.
    """

    path: str | os.PathLike[str]
    packages: Sequence[str] = ()

    def executable(self) -> str:
        """The executable's absolute path. Symbolic links are kept, since a venv's Python finds its packages through them."""
        if not isinstance(self.path, (str, os.PathLike)):
            raise TypeError(f"python must be the path of an interpreter, such as '.venv/bin/python', not {self.path!r}.")
        found = shutil.which(os.path.expanduser(self.path))
        if found is None:
            raise InputError(
                f"There is no Python at {os.fspath(self.path)!r}. Pass the bin/python of the simulator's environment as "
                "--env-python, or as python=."
            )
        return os.path.abspath(found)


class SimulatorError(WorkerError):
    """A simulator raised an exception. Only the other Python has its class, whose name is in ``class_name``."""

    class_name = ""


class Host:
    """The process that runs ``host.py``. It ends with its last simulator."""

    def __init__(self, python: str) -> None:
        self.python = python
        self._owner = os.getpid()
        self._numbers = count()
        self._keys: set[int] = set()
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
        try:
            self._process = ChildProcess(f"The envs' process under {python}", [python, host.__file__], environment)
            complaint = " ".join(self._process.receive().decode().split())
        except (OSError, WorkerError) as error:
            raise InputError(
                f"{python} does not start as a Python of version 3.7 or later. Pass the bin/python of the simulator's "
                "environment as --env-python, or as python=."
            ) from error
        if complaint:
            self._process.close()
            raise InputError(f"{python} cannot import NumPy ({complaint}). Run `{python} -m pip install numpy`.")

    @property
    def is_usable(self) -> bool:
        """Whether the host is running and belongs to this process. A forked process must start its own."""
        return self._process.is_open and self._owner == os.getpid()

    def build(self, name: str, how: str, *args: object) -> int:
        """Build a simulator in the host, and return its key. There is no timeout, since some compile their code first."""
        key = next(self._numbers)
        self._keys.add(key)
        try:
            self.ask(name, key, how, *args, is_timed=False)
        except BaseException:
            self.release(key)
            raise
        return key

    def ask(self, name: str, key: int, request: str, *args: object, is_timed: bool = True) -> Any:
        """Send a request to the simulator ``key``, and return its answer. Error messages call the simulator ``name``."""
        try:
            packed_args = pack(list(args))
        except NotPlainError as error:
            raise InputError(
                f"{name} was given an object of the class {error.class_name}, which cannot be sent to another Python. Pass "
                f"only {_PLAIN_DATA}, or register the env with its arguments in a module, and name that as module:id."
            ) from None
        number = next(self._numbers)
        self._process.send(message_of(number, key, request, packed_args))
        answered = None
        while answered != number:  # An interrupt may have left an earlier answer unread.
            answered, outcome, content = pickle.loads(self._process.receive(is_timed))
        if outcome != "result":
            raise self._error(name, outcome, content)
        return unpack(content)

    def _error(self, name: str, outcome: str, content: Any) -> Exception:
        if outcome == "mistake":
            return InputError(f"{self.python} cannot build {name}: {' '.join(content.split())}")
        if outcome == "not plain":
            return InputError(
                f"In {name}, {content}. Return only {_PLAIN_DATA}, or register the env with a wrapper that drops it, and "
                "name that as module:id."
            )
        class_name, traceback = content
        error = SimulatorError(f"{name} failed under {self.python}:\n\n{traceback}")
        error.class_name = class_name
        return error

    def release(self, key: int) -> None:
        """Close a simulator, without waiting for it unless it is the last."""
        if key not in self._keys or not self.is_usable:
            return
        self._keys.remove(key)
        if not self._keys:
            self._process.close()
            return
        with suppress(WorkerError):  # The host has died, and the simulator with it.
            self._process.send(message_of(None, key, "close", None))
