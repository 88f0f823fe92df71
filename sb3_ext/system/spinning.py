"""Busy-waiting, since waking a sleeping process takes about as long as a small simulator's step."""

import math
import os
import time
from collections.abc import Callable

_LONGEST_SPIN = 2e-3
_SIGN_OF_CONTENTION = 1e-3
"""A gap of this many seconds between two polls means that another process had this core."""
_SHORTEST_REST = 2e-3
_LONGEST_REST = 0.5
_SECONDS_TO_FORGET = 0.02


class Spinner:
    """Busy-waits for at most two milliseconds, and backs off for a while after another process has used the core."""

    def __init__(self) -> None:
        self._rests_until = -math.inf
        self._last_rest = 0.0

    def spin_until(self, is_over: Callable[[], bool]) -> None:
        """Poll ``is_over`` until it is true or the spinner gives up. The caller must therefore still do a blocking wait."""
        now = time.perf_counter()
        if now < self._rests_until:
            return
        deadline = now + _LONGEST_SPIN
        while now < deadline and not is_over():
            os.sched_yield()
            before = now
            now = time.perf_counter()
            if now - before > _SIGN_OF_CONTENTION:
                self._rest(now)
                return

    def _rest(self, now: float) -> None:
        """Back off exponentially while the contention lasts. A single gap may be only a virtual machine's pause."""
        has_recurred = now - self._rests_until < _SECONDS_TO_FORGET
        self._last_rest = min(2 * self._last_rest, _LONGEST_REST) if has_recurred else _SHORTEST_REST
        self._rests_until = now + self._last_rest
