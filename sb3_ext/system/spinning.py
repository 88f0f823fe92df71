"""Waiting without sleeping, since waking a process takes about as long as a small simulator's step."""

import os
import time
from collections.abc import Callable

_LONGEST_SPIN = 2e-3
_SIGN_OF_CONTENTION = 1e-3
"""A pause of so many seconds between two looks means that another process had this core."""
_SECONDS_OF_REST = 0.1


class Spinner:
    """Spins for two milliseconds at most, and not at all for a while after another process has wanted the core."""

    def __init__(self) -> None:
        self._rests_until = 0.0

    def spin_until(self, is_over: Callable[[], bool]) -> None:
        """The caller must still wait, since this may give up."""
        now = time.perf_counter()
        if now < self._rests_until:
            return
        deadline = now + _LONGEST_SPIN
        while now < deadline and not is_over():
            os.sched_yield()
            before = now
            now = time.perf_counter()
            if now - before > _SIGN_OF_CONTENTION:
                self._rests_until = now + _SECONDS_OF_REST
                return
