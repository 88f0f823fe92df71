"""Statistics for the logs: how often each option was recently picked, how long it ran, and whether it succeeded."""

from collections import deque
from collections.abc import Iterable
from statistics import fmean

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_ext.algorithms.options.player import Decision
from sb3_ext.algorithms.options.policy import OptionPolicy
from sb3_ext.core.log_keys import record_named

_DECISIONS_PER_EPISODE = 10


class Usage:
    """A sliding window over the latest decisions, of about ``n_episodes`` episodes."""

    def __init__(self, n_episodes: int) -> None:
        self._recent: deque[tuple[int, int, bool]] = deque(maxlen=_DECISIONS_PER_EPISODE * n_episodes)

    def add(self, decisions: Iterable[Decision]) -> None:
        """Append a rollout's decisions."""
        self._recent.extend((each.option, each.length, each.has_succeeded) for each in decisions)

    def record(self, logger: Logger, policy: OptionPolicy) -> None:
        """Log ``options/<name>/use``, ``length`` and, for an option with ``is_done``, ``success``."""
        if not self._recent:
            return
        for index, name in enumerate(policy.names):
            runs = [each for each in self._recent if each[0] == index]
            record_named(logger, "options", name, "use", len(runs) / len(self._recent))
            if runs:
                _, lengths, successes = zip(*runs, strict=True)
                record_named(logger, "options", name, "length", fmean(lengths))
                if policy.options[index].is_done is not None:
                    record_named(logger, "options", name, "success", fmean(successes))

    def to_array(self) -> np.ndarray:
        """The window, with a row ``(option, length, has_succeeded)`` for each decision."""
        return np.array(self._recent, int)

    def load_array(self, rows: np.ndarray) -> None:
        """The inverse of ``to_array``."""
        self._recent = deque(map(tuple, rows.tolist()), self._recent.maxlen)
