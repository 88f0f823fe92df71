"""Parallel kernel calls, on helper threads that the whole process shares.

A divisible kernel ends in the arguments ``part, n_parts``, returns nothing and raises nothing. Each of its results is
computed by one part alone, in the same way for any ``n_parts``. Helpers run the same machine code as a plain call, so no bit
depends on the number of threads.
"""

import os
import signal
import threading
from collections.abc import Callable
from typing import cast

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from sb3_ext.nn.kernels.board import BOARD_WORDS, MOST_THREADS, dismiss_helpers, run_calls, serve
from sb3_ext.nn.kernels.jit import kernel
from sb3_ext.nn.kernels.native import CALL_WORDS, ENTRY, UNPACKER, store_arguments
from sb3_ext.nn.kernels.simd import aligned_zeros
from sb3_ext.system.signals import STOP_SIGNALS

Divisible = Callable[..., None]
Arguments = tuple[np.ndarray | float | None, ...]

WORK_PER_THREAD = 750_000
"""The fewest multiply-adds that are worth handing to a thread."""
_WORK_PER_PART = 1_000_000
_MOST_PARTS_PER_THREAD = 16  # Several parts let a thread that is ahead steal from one that is behind.


class _Limit(threading.local):
    n_threads = 1


class _Helpers:
    """The process's helper threads. They start when first needed, and never exit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Reset to having no threads, as a forked process must."""
        self.board = aligned_zeros(2 * BOARD_WORDS).view(np.int64)
        self.count = 0
        self.lock = threading.RLock()

    def start(self, count: int) -> None:
        """Start threads until there are at least ``count``."""
        # Compile first: a helper must not be inside the compiler when the process forks or exits.
        cast(Dispatcher, serve).compile((numba.typeof(self.board), numba.int64))
        # Helpers inherit the signal mask. Without it they would receive the signals that another thread has blocked.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            while self.count < count:
                self.count += 1
                threading.Thread(target=serve, args=(self.board, self.count), name="sb3_ext kernels", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_limit = _Limit()
_helpers = _Helpers()
_entries: dict[tuple[Divisible, int], int] = {}
_HAS_THREADS = os.name == "posix"  # The board calls POSIX functions.
if _HAS_THREADS:
    os.register_at_fork(after_in_child=_helpers.forget)


def use_threads(n_threads: int) -> None:
    """Let the kernels that this Python thread calls from now on use up to ``n_threads`` threads, itself included."""
    if n_threads < _limit.n_threads:
        dismiss_helpers(_helpers.board)
    _limit.n_threads = min(n_threads, MOST_THREADS) if _HAS_THREADS else 1


@kernel
def _store(calls: np.ndarray, index: int, arguments: Arguments) -> int:
    """Store ``arguments`` in ``calls[index]``. Return the address of the unpacker, which identifies their types."""
    store_arguments(calls, index * CALL_WORDS, arguments)
    return calls[index, UNPACKER]


def _entry_of(function: Divisible, arguments: Arguments) -> int:
    """The address of the machine code that ``function(*arguments, part, n_parts)`` runs."""
    dispatcher = cast(Dispatcher, function)
    signature = (*map(numba.typeof, arguments), numba.int64, numba.int64)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


class Jobs:
    """A queue of divisible kernel calls, in two stages. Their results are ready once ``run`` has returned.

    :param work: Roughly how many multiply-adds each stage takes.
    """

    __slots__ = ("_first", "_later", "_n_threads", "_work")

    def __init__(self, n_threads: int, work: int) -> None:
        self._n_threads = n_threads
        self._work = work
        self._first: list[tuple[Divisible, Arguments]] = []
        self._later: list[tuple[Divisible, Arguments]] = []

    def add(self, function: Divisible, arguments: Arguments) -> None:
        """Queue a call in the first stage. It must neither read nor write what another call of that stage writes."""
        self._first.append((function, arguments))

    def add_later(self, function: Divisible, arguments: Arguments) -> None:
        """Like ``add``, for the second stage, which starts when the first is done."""
        self._later.append((function, arguments))

    def run(self) -> None:
        """Run both stages, and empty the queue."""
        with _helpers.lock:
            if _helpers.count < self._n_threads - 1:
                _helpers.start(self._n_threads - 1)
            self._run_stage(self._first)
            if self._later:
                self._run_stage(self._later)

    def _run_stage(self, stage: list[tuple[Divisible, Arguments]]) -> None:
        calls = np.empty((len(stage), CALL_WORDS), np.int64)
        for index, (function, arguments) in enumerate(stage):
            key = (function, _store(calls, index, arguments))
            entry = _entries.get(key)
            if entry is None:
                entry = _entry_of(function, arguments)
                _entries[key] = entry
            calls[index, ENTRY] = entry
        n_threads = self._n_threads
        parts_per_thread = min(self._work // (n_threads * _WORK_PER_PART) or 1, _MOST_PARTS_PER_THREAD)
        n_parts = -(-parts_per_thread * n_threads // len(stage))
        run_calls(_helpers.board, calls, n_parts, n_threads, self._work)
        stage.clear()  # Only now, since it keeps the arrays alive.


def jobs_for(work: int) -> Jobs | None:
    """An empty queue for about ``work`` multiply-adds, or ``None`` if they should stay on the calling thread."""
    if work < 2 * WORK_PER_THREAD or _limit.n_threads == 1:
        return None
    return Jobs(min(_limit.n_threads, work // WORK_PER_THREAD), work)


def run_divided(function: Divisible, arguments: Arguments, work: int) -> None:
    """Call a divisible kernel, on as many threads as its ``work`` multiply-adds justify."""
    jobs = None if work < 2 * WORK_PER_THREAD else jobs_for(work)  # Saves the smallest kernels a Python call.
    if jobs is None:
        function(*arguments, 0, 1)
        return
    jobs.add(function, arguments)
    jobs.run()
