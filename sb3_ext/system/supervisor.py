"""Starting, polling and ending ``multiprocessing`` workers. Each has a pipe, and none outlives its parent."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.context import DefaultContext, SpawnContext
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil

from sb3_ext.system.processes import become_worker, signals_held

_SECONDS_TO_DIE = 1.0
"""A pipe closes a moment before the exit code is known."""


class Worker(NamedTuple):
    """A process, and the parent's end of its pipe."""

    process: BaseProcess
    pipe: connection.Connection

    def send(self, content: object) -> None:
        """Send ``content``. A dead worker raises nothing here: ``Supervisor.receive`` reports it."""
        with suppress(OSError):
            self.pipe.send(content)


class WorkerDiedError(Exception):
    """A worker's process has ended while an answer was due."""

    def __init__(self, exit_code: int | None) -> None:
        self.exit_code = exit_code


def _work(pipe: connection.Connection, seconds_to_close: float, target: Callable[..., None], *args: object) -> None:
    become_worker(pipe, seconds_to_close)
    target(pipe, *args)


class Supervisor:
    """Owns worker processes. They ignore the stop signals, and exit at most ``seconds_to_close`` after their parent.

    :param context: The ``multiprocessing`` context, which sets the start method.
    """

    def __init__(self, context: DefaultContext | SpawnContext, seconds_to_close: float) -> None:
        self._context = context
        self._seconds_to_close = seconds_to_close
        self.workers: list[Worker] = []
        """Ordered by their latest message, the oldest first."""

    def start(self, target: Callable[..., None], *args: object, name: str | None = None, daemon: bool = False) -> Worker:
        """Call ``target(pipe, *args)`` in a new process.

        Send large data through the pipe rather than in ``args``: this would block for ever if the process died while starting.
        """
        pipe, far_end = self._context.Pipe()
        arguments = (far_end, self._seconds_to_close, target, *args)
        worker = Worker(self._context.Process(target=_work, args=arguments, name=name, daemon=daemon), pipe)
        with signals_held(), far_end:
            worker.process.start()
            self.workers.append(worker)
        return worker

    def ready(self, timeout: float, among: Iterable[Worker] | None = None) -> list[Worker]:
        """The workers that have a message or have died, now or within ``timeout`` seconds."""
        workers = list(self.workers if among is None else among)
        readable = connection.wait([worker.pipe for worker in workers], timeout)
        # A process that an env has forked may hold a dead worker's pipe open.
        return [worker for worker in workers if worker.pipe in readable or not worker.process.is_alive()]

    def receive(self, worker: Worker) -> Any:
        """The next message of a worker that is ``ready``. Raises ``WorkerDiedError`` if the worker has died."""
        self.workers.remove(worker)
        self.workers.append(worker)
        with suppress(EOFError, OSError):
            if worker.pipe.poll():
                return worker.pipe.recv()
        self.end([worker], _SECONDS_TO_DIE)
        raise WorkerDiedError(worker.process.exitcode)

    def end(self, workers: Iterable[Worker], seconds: float) -> None:
        """Close the workers' pipes. After ``seconds``, kill the workers that still run, and their child processes."""
        workers = list(workers)
        deadline = time.monotonic() + seconds
        try:
            for worker in workers:
                worker.pipe.close()
            for worker in workers:
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in workers:
                _kill(worker.process)
                self.workers.remove(worker)


def _kill(process: BaseProcess) -> None:
    if process.is_alive():
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
    process.join()
