"""Processes that each do one job at a time, and may ask their parent questions on the way."""

import gc
import multiprocessing
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import connection
from typing import Any, Literal, NamedTuple

import psutil

from sb3_ext.core.errors import InputError
from sb3_ext.system.processes import become_worker, signals_held

_METHOD: Any = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
_SECONDS_TO_CLOSE = 2


class Message(NamedTuple):
    """A ``question`` waits for ``Pool.answer``. Any other kind ends its job."""

    key: Any
    kind: Literal["question", "result", "mistake", "crash", "death"]
    content: Any


def start_importing(modules: list[str]) -> None:
    """Have the process that workers are forked from import ``modules`` now, while this one does the same."""
    if _METHOD == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(modules)
        with signals_held():
            forkserver.ensure_running()


def _serve(pipe: connection.Connection, function: Callable[..., Any]) -> None:
    become_worker(pipe, 0)
    warnings.showwarning = lambda message, *_, **__: pipe.send(("warning", str(message)))
    gc.freeze()  # So that collecting after each job does not go through torch's modules.

    def ask(question: Any) -> Any:
        pipe.send(("question", question))
        return pipe.recv()

    with suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            try:
                pipe.send(("result", function(job, ask)))
            except InputError as error:
                pipe.send(("mistake", str(error)))
            except Exception:
                pipe.send(("crash", traceback.format_exc()))
            gc.collect()


class Pool:
    """Up to ``size`` workers that call ``function(job, ask)``. One that dies is replaced. Each warning is shown once."""

    def __init__(self, size: int, function: Callable[..., Any]) -> None:
        self._size, self._function = size, function
        self._processes: dict[Any, Any] = {}  # By their pipes.
        self._keys: dict[Any, Any] = {}  # Of the jobs under way, by their pipes.
        self._warnings: set[str] = set()

    @property
    def has_room(self) -> bool:
        """Whether another job can start."""
        return len(self._keys) < self._size

    @property
    def keys(self) -> list[Any]:
        """The keys of the jobs under way."""
        return list(self._keys.values())

    def submit(self, key: Any, job: Any) -> None:
        """Start a job, whose messages will carry ``key``."""
        pipe = next((pipe for pipe, process in self._processes.items() if pipe not in self._keys and process.is_alive()), None)
        if pipe is None:
            context: Any = multiprocessing.get_context(_METHOD)
            pipe, far_end = context.Pipe()
            process = context.Process(target=_serve, args=(far_end, self._function))
            with signals_held():
                process.start()
            self._processes[pipe] = process
            far_end.close()
        self._keys[pipe] = key
        self.answer(key, job)

    def answer(self, key: Any, content: Any) -> None:
        """Answer a job's question."""
        with suppress(OSError):  # Its death will be the next message.
            next(pipe for pipe, each in self._keys.items() if each is key).send(content)

    def messages(self, timeout: float) -> Iterator[Message]:
        """What the workers have said, or say within ``timeout`` seconds."""
        ready: list[Any] = connection.wait(list(self._keys), timeout)
        for pipe in ready:
            try:
                kind, content = pipe.recv()
            except (EOFError, OSError):
                kind, content = "death", f"its process ended with status {self._remove(pipe)}"
            if kind != "warning":
                yield Message(self._keys[pipe] if kind == "question" else self._keys.pop(pipe), kind, content)
            elif content not in self._warnings:
                self._warnings.add(content)
                warnings.warn(content, stacklevel=1)

    def _remove(self, pipe: Any) -> int:
        process = self._processes.pop(pipe)
        pipe.close()
        if pipe not in self._keys:
            process.join(_SECONDS_TO_CLOSE)
        if process.is_alive():
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
        process.join()
        return process.exitcode

    def close(self) -> None:
        """End every worker, and the processes of its envs."""
        for pipe in list(self._processes):
            self._remove(pipe)
