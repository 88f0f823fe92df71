"""Breaks the loops that deterministic play falls into, and that sampling would leave.

Training samples options, and one that wastes a few steps costs little. So a controller can succeed in every episode although
its likeliest options form a cycle, and the option that leaves the cycle has only a fifth of the probability. Always taking the
likeliest option would then loop for ever.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


def pause_after_turn(option: int, n_runs: int) -> float:
    """The value that ``missed_picks`` restarts from after an overdue option was forced.

    It is jittered, since evenly spaced picks could always hit the same useless point of a loop. The seed keeps play
    repeatable.
    """
    return np.random.default_rng([option, n_runs]).uniform(-0.5, 0.5)


class LoopGuard(NamedTuple):
    """One episode's counts of picks. The arrays are ``(n_options,)``, and are changed in place."""

    n_runs: np.ndarray
    missed_picks: np.ndarray
    """The expected number of times that sampling would have picked each option instead of a repeat of the likeliest one,
    since the option was last forced or last succeeded."""

    def overdue_option(self, probabilities: np.ndarray, has_succeeded: np.ndarray) -> int | None:
        """Count one decision, and return the option that must run instead of the likeliest, if any.

        :param probabilities: The controller's probabilities, which are 0 for options that cannot start.
        :param has_succeeded: Which options' termination conditions already hold.
        """
        likeliest = probabilities.argmax()
        if self.n_runs[likeliest] == 0:
            return None
        is_candidate = probabilities > 0
        is_candidate[likeliest] = False
        if has_succeeded[likeliest]:
            # Another finished option has nothing to add, and may undo a goal that is being held.
            is_candidate &= ~has_succeeded
        self.missed_picks[is_candidate] += probabilities[is_candidate]
        missed = np.where(is_candidate, self.missed_picks, 0)
        return int(missed.argmax()) if missed.max() >= 1 else None

    def record_good_run(self, option: int) -> None:
        """Clear the missed picks of an option that has succeeded, so that options which alternate anyway are never forced.

        A failed run does not count, since the option may be needed at another point of the loop.
        """
        self.missed_picks[option] = min(self.missed_picks[option], 0)

    def record_pick(self, option: int, was_overdue: bool) -> None:
        """Note that ``option`` was picked."""
        self.n_runs[option] += 1
        if was_overdue:
            self.missed_picks[option] = pause_after_turn(option, self.n_runs[option])


@dataclass(frozen=True, eq=False)
class GuardedMemory:
    """An env's entry in the last array of ``predict``'s state. The guard is kept there so that the state stays five arrays."""

    option_memory: object
    guard: LoopGuard

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GuardedMemory):
            return NotImplemented
        return self.option_memory == other.option_memory and all(map(np.array_equal, self.guard, other.guard))


def unpack_guard(entry: object, n_options: int) -> tuple[object, LoopGuard]:
    """Split a state's entry into the active option's recurrent state and a copy of the guard, or else a new guard."""
    if isinstance(entry, GuardedMemory):
        return entry.option_memory, LoopGuard(entry.guard.n_runs.copy(), entry.guard.missed_picks.copy())
    return entry, LoopGuard(np.zeros(n_options, int), np.zeros(n_options))
