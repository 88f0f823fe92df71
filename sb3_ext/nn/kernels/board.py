"""A work-stealing scheduler that runs without the GIL. Its whole state is the board, one shared int64 array.

A task is one part of a stored kernel call. Thread 0 is the caller, and the other threads are helpers. Each thread is assigned
a range of the tasks, so that it finds the same weights in its cache each time, and then steals what the others have left.
The caller therefore waits only for tasks that have begun, never for a helper that is asleep or has no core.
"""

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel, kernel_without_gil
from sb3_ext.nn.kernels.native import (
    CALL_WORDS,
    acquire_lock,
    address_of,
    allocate_lock,
    atomic_add,
    atomic_exchange,
    atomic_read,
    call_stored,
    get_float_modes,
    nanoseconds,
    release_lock,
    set_float_modes,
    yield_core,
)

MOST_THREADS = 256
_AWAKE_NANOSECONDS = 2_000_000
"""How long a helper polls before it sleeps. Waking is slow, so this outlasts the gaps in an update, and an env step."""
_LEAST_PATIENCE_NANOSECONDS = 300_000
"""The least time that the caller spins before it yields its core. On a busy machine, yielding costs a whole time slice."""
_WAKING_WORK = 8_000_000
"""Sleeping helpers are woken once this many multiply-adds have arrived with no gap longer than ``_AWAKE_NANOSECONDS``."""

_ROW = 16  # Words that different threads write lie 128 bytes apart, since CPUs fetch cache lines in pairs.
_CALLS, _N_PARTS, _N_THREADS, _IS_WAKING, _IS_DISMISSED, _FLOAT_MODES = range(6)  # The modes take the rest of the row.
_N_UNFINISHED = _ROW
_LAST_END, _RECENT_WORK = range(2 * _ROW, 2 * _ROW + 2)
_TASKS, _IS_ASLEEP, _LOCK = range(3 * _ROW, 3 * _ROW + 3)  # Thread 0's words. Each thread has its own row.
BOARD_WORDS = (3 + MOST_THREADS) * _ROW

_END = 2**32  # A range of tasks is the word ``end * _END + next``, so one atomic add takes a task and tells if there was one.


def dismiss_helpers(board: np.ndarray) -> None:
    """Send the helper threads to sleep without further polling."""
    board[_IS_DISMISSED] = True


@helper
def _has_task(tasks: int) -> bool:
    return tasks % _END < tasks // _END


@helper
def _wake_followers(board: np.ndarray, thread: int) -> None:
    """Each thread wakes two others, so that the caller need not wake them all."""
    for follower in range(2 * thread + 1, min(2 * thread + 3, atomic_read(board, _N_THREADS))):
        row = follower * _ROW
        if atomic_read(board, row + _IS_ASLEEP) and atomic_exchange(board, row + _IS_ASLEEP, 0):
            release_lock(board[row + _LOCK])


@helper
def _take_tasks(board: np.ndarray, thread: int) -> None:
    if atomic_read(board, _IS_WAKING):
        _wake_followers(board, thread)
    n_threads = atomic_read(board, _N_THREADS)
    for offset in range(n_threads):
        word = (thread + offset) % n_threads * _ROW + _TASKS
        while _has_task(atomic_read(board, word)):
            tasks = atomic_add(board, word, 1)
            if not _has_task(tasks):
                break
            # The calls are read only now. They stay as they are while any task is unfinished.
            if thread > 0:
                set_float_modes(address_of(board, _FLOAT_MODES))
            call, part = divmod(tasks % _END, board[_N_PARTS])
            call_stored(board[_CALLS] + 8 * CALL_WORDS * call, part, board[_N_PARTS])
            atomic_add(board, _N_UNFINISHED, -1)


@kernel
def run_calls(board: np.ndarray, calls: np.ndarray, n_parts: int, n_threads: int, work: int) -> None:
    """Run every part of each of ``calls``. One caller at a time may use a board."""
    start = nanoseconds()
    is_after_gap = start - board[_LAST_END] > _AWAKE_NANOSECONDS
    board[_RECENT_WORK] = min(work if is_after_gap else board[_RECENT_WORK] + work, _WAKING_WORK)
    board[_IS_WAKING] = board[_RECENT_WORK] == _WAKING_WORK
    board[_IS_DISMISSED] = False
    board[_CALLS] = address_of(calls, 0)
    board[_N_PARTS] = n_parts
    board[_N_THREADS] = n_threads
    get_float_modes(address_of(board, _FLOAT_MODES))  # torch.set_flush_denormal affects only the calling thread.
    n_tasks = len(calls) * n_parts
    board[_N_UNFINISHED] = n_tasks
    for thread in range(n_threads):
        first = thread * n_tasks // n_threads
        end = (thread + 1) * n_tasks // n_threads
        atomic_exchange(board, thread * _ROW + _TASKS, end * _END + first)
    _take_tasks(board, 0)
    # A helper that takes far longer than we did has lost its core, and may need ours.
    now = nanoseconds()
    patience = now + 2 * (now - start) + _LEAST_PATIENCE_NANOSECONDS
    while atomic_read(board, _N_UNFINISHED) > 0:
        now = nanoseconds()
        if now > patience:
            yield_core()
    board[_LAST_END] = now


@kernel_without_gil
def serve(board: np.ndarray, thread: int) -> None:
    """A helper thread's main loop. It never returns, and never takes the GIL."""
    row = thread * _ROW
    lock = allocate_lock()
    acquire_lock(lock, 1)
    board[row + _LOCK] = lock
    while True:
        last_call = nanoseconds()
        while nanoseconds() - last_call < _AWAKE_NANOSECONDS:
            if _has_task(atomic_read(board, row + _TASKS)):
                _take_tasks(board, thread)
                last_call = nanoseconds()
            elif atomic_read(board, _IS_DISMISSED):
                break
            else:
                yield_core()  # Whatever else wants this core comes first.
        # A race here is harmless: other threads steal any tasks assigned meanwhile, and a later call wakes this thread.
        atomic_exchange(board, row + _IS_ASLEEP, 1)
        acquire_lock(lock, 1)
