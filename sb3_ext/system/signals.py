"""Turning a stop signal into a flag that training checks when it can save."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


def _install_handler(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Handle the stop signals, and return their previous handlers. Outside the main thread this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number in STOP_SIGNALS}


def _restore_handlers(previous: dict[int, Any]) -> None:
    for number, handler in previous.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


class StopSignals:
    """Catches SIGTERM, SIGINT and SIGUSR1 while ``model`` learns. Python delivers them only to the main thread."""

    def __init__(self, model: object) -> None:
        self.received: signal.Signals | None = None
        self.has_interrupted = False
        """Whether an evaluation was abandoned, after which the run must stop and save nothing newer."""
        self._model = model
        self._previous = _install_handler(self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # SB3 tells no callback when learn() raises, so this handler may still be installed after learn() has ended.
        frames = [each for each, _ in traceback.walk_stack(frame)]
        is_learning = any(each.f_code.co_name == "learn" and each.f_locals.get("self") is self._model for each in frames)
        if not is_learning or (self.received is not None and number == signal.SIGINT):
            self.release()
            signal.raise_signal(number)
        elif self.received is None:
            self.received = signal.Signals(number)
            # Not print(), which fails if it interrupts another print().
            message = f"{self.received.name}: saving and stopping as soon as the run can be resumed. Ctrl-C stops at once.\n"
            with contextlib.suppress(OSError):
                os.write(2, message.encode())

    def release(self) -> None:
        """Put back the handlers that were there before."""
        _restore_handlers(self._previous)
        self._previous = {}


@contextlib.contextmanager
def collected_signals() -> Iterator[list[signal.Signals]]:
    """Yield a list that collects the stop signals, which then do not stop the process. A Ctrl-C after any of them does."""
    received: list[signal.Signals] = []

    def handle(number: int, _: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))

    previous = _install_handler(handle)
    try:
        yield received
    finally:
        _restore_handlers(previous)
