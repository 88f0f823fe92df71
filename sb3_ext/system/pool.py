"""Processes that each do one job at a time, and may ask their parent questions on the way."""

import gc
import multiprocessing
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import connection
from typing import Any, Literal, NamedTuple

from sb3_ext.core.errors import InputError
from sb3_ext.system.processes import signals_held
from sb3_ext.system.supervisor import Supervisor, Worker, WorkerDiedError

_METHOD: Any = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
_SECONDS_TO_CLOSE = 2


class Message(NamedTuple):
    """A message from the job ``key``. A ``question`` waits for ``Pool.answer``, and any other kind ends the job.

    A ``mistake`` is an ``InputError``, a ``crash`` is any other exception, and a ``death`` is the end of the worker's process.
    """

    key: Any
    kind: Literal["question", "result", "mistake", "crash", "death"]
    content: Any


def start_importing(modules: list[str]) -> None:
    """Have the fork server import ``modules`` in the background, so that workers start with them loaded."""
    if _METHOD == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([*modules, "torch._dynamo"])  # Torch's optimisers import it.
        with signals_held():
            forkserver.ensure_running()


def _serve(pipe: connection.Connection, function: Callable[..., Any]) -> None:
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
    """Up to ``size`` workers that call ``function(job, ask)``. One that dies is replaced. Each warning is shown once.

    :param reuses_workers: If false, each job gets a new process, so that no state leaks from one job to the next.
    """

    def __init__(self, size: int, function: Callable[..., Any], reuses_workers: bool = True) -> None:
        self._size = size
        self._function = function
        self._reuses_workers = reuses_workers
        self._supervisor = Supervisor(multiprocessing.get_context(_METHOD), seconds_to_close=0)
        self._keys: dict[Worker, Any] = {}
        """The key of each busy worker's job."""
        self._warnings: set[str] = set()

    @property
    def has_room(self) -> bool:
        """Whether another job can start."""
        return len(self._keys) < self._size

    @property
    def keys(self) -> list[Any]:
        """The keys of the jobs under way."""
        return list(self._keys.values())

    def _idle_workers(self) -> list[Worker]:
        return [worker for worker in self._supervisor.workers if worker not in self._keys]

    def submit(self, key: Any, job: Any) -> None:
        """Start a job, whose messages will carry ``key``."""
        worker = next((each for each in self._idle_workers() if each.process.is_alive()), None)
        if worker is None:
            worker = self._supervisor.start(_serve, self._function)
        self._keys[worker] = key
        worker.send(job)

    def answer(self, key: Any, content: Any) -> None:
        """Answer a job's question."""
        next(worker for worker, each in self._keys.items() if each is key).send(content)

    def ask_to_stop(self) -> None:
        """Send SIGTERM to the busy workers. A job that is training saves and returns. Any other job ignores the signal."""
        for worker in self._keys:
            worker.process.terminate()

    def messages(self, timeout: float) -> Iterator[Message]:
        """The messages that have arrived, or that arrive within ``timeout`` seconds."""
        for worker in self._supervisor.ready(timeout, among=self._keys):
            try:
                kind, content = self._supervisor.receive(worker)
            except WorkerDiedError as death:
                yield Message(self._keys.pop(worker), "death", f"its process ended with status {death.exit_code}")
                continue
            if kind == "warning":
                self._warn_once(content)
            elif kind == "question":
                yield Message(self._keys[worker], kind, content)
            else:
                if not self._reuses_workers:
                    self._supervisor.end([worker], _SECONDS_TO_CLOSE)
                yield Message(self._keys.pop(worker), kind, content)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warnings.warn(text, stacklevel=1)

    def close(self) -> None:
        """End every worker, and the processes of its envs."""
        self._supervisor.end([worker for worker in self._supervisor.workers if worker in self._keys], 0)
        self._supervisor.end(self._idle_workers(), _SECONDS_TO_CLOSE)
