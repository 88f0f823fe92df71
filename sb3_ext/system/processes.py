"""Worker processes that leave stop signals to their parent, and never outlive it."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import connection, parent_process, resource_tracker

from sb3_ext.system.signals import STOP_SIGNALS


@contextmanager
def signals_held() -> Iterator[None]:
    """Block the stop signals for the duration of the context.

    A process that is started there inherits the mask, which protects it until it has imported its modules and set its
    handlers.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def leave_signals_to_parent() -> None:
    """Ignore the stop signals in this worker, and print the Python stack after a crash in native code."""
    # A terminal or a scheduler sends these to a whole job. The parent handles them, and needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # An env's own subprocesses would inherit SIG_IGN and the mask.
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    faulthandler.enable(2)


def become_worker(pipe: connection.Connection, seconds_to_close: float) -> None:
    """Call this first in a worker of ``multiprocessing``. It will exit at most ``seconds_to_close`` after its parent."""
    leave_signals_to_parent()
    if os.name == "posix":
        os.set_inheritable(pipe.fileno(), False)
    threading.Thread(target=_exit_with_parent, args=(seconds_to_close,), daemon=True).start()


def _exit_with_parent(seconds_to_close: float) -> None:
    parent = parent_process()
    assert parent is not None
    parent.join()
    time.sleep(seconds_to_close)
    os._exit(1)
