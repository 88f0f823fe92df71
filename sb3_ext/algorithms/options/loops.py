"""Keeping deterministic play out of the loops that sampling leaves.

Training samples options. One that wastes a few steps costs little, so a controller can succeed every time while its likeliest
options go round in a circle, and the way out has only a fifth of the probability. Always taking the likeliest would never end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


def pause_after_turn(option: int, n_runs: int) -> float:
    """Where an overdue option's ``missed_picks`` start again.

    Turns at even intervals could fall on the same useless point of a loop for ever. The seed keeps play repeatable.
    """
    return np.random.default_rng([option, n_runs]).uniform(-0.5, 0.5)


class LoopGuard(NamedTuple):
    """One episode's record of its options. The arrays are ``(n_options,)``, and are changed in place."""

    n_runs: np.ndarray
    missed_picks: np.ndarray
    """How often sampling would, on average, have picked each option instead of a repeat, since its last turn or good run."""

    def overdue_option(self, probabilities: np.ndarray, is_at_aim: np.ndarray) -> int | None:
        """Count one decision, and return the option that must run instead of the likeliest, if any.

        :param probabilities: The controller's, and 0 where an option cannot start.
        :param is_at_aim: Which options' end tests hold already.
        """
        likeliest = probabilities.argmax()
        if self.n_runs[likeliest] == 0:
            return None
        is_candidate = probabilities > 0
        is_candidate[likeliest] = False
        if is_at_aim[likeliest]:
            # Another finished option has nothing to add, and may undo a goal that is being held.
            is_candidate &= ~is_at_aim
        self.missed_picks[is_candidate] += probabilities[is_candidate]
        missed = np.where(is_candidate, self.missed_picks, 0)
        return int(missed.argmax()) if missed.max() >= 1 else None

    def record_good_run(self, option: int) -> None:
        """Note that ``option`` has done its work, so that options which take turns by themselves are left alone.

        A run that missed its aim does not count, since the option may be needed at another point of the loop.
        """
        self.missed_picks[option] = min(self.missed_picks[option], 0)

    def record_pick(self, option: int, was_overdue: bool) -> None:
        """Note that ``option`` was picked."""
        self.n_runs[option] += 1
        if was_overdue:
            self.missed_picks[option] = pause_after_turn(option, self.n_runs[option])


@dataclass(frozen=True, eq=False)
class GuardedMemory:
    """An env's entry in the last array of ``predict``'s state, whose five arrays users may count on."""

    option_memory: object
    guard: LoopGuard

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GuardedMemory):
            return NotImplemented
        return self.option_memory == other.option_memory and all(map(np.array_equal, self.guard, other.guard))


def unpack_guard(entry: object, n_options: int) -> tuple[object, LoopGuard]:
    """The active option's own memory, and a copy of the guard beside it or else a new guard."""
    if isinstance(entry, GuardedMemory):
        return entry.option_memory, LoopGuard(entry.guard.n_runs.copy(), entry.guard.missed_picks.copy())
    return entry, LoopGuard(np.zeros(n_options, int), np.zeros(n_options))
