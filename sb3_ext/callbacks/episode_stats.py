"""Statistics of whatever an env reports in ``info``."""

import math
import warnings
from collections import deque
from collections.abc import Sequence
from copy import copy
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_ext.core.log_keys import record_named
from sb3_ext.core.overrides import trusted
from sb3_ext.distributed.ranks import ranks_of


def episode_value(info: dict[str, Any], key: str) -> Any:
    """``key`` from the Monitor's ``info["episode"]`` or else from ``info``, or ``None``."""
    return info.get("episode", {}).get(key, info.get(key))


class EpisodeSummary:
    """The values that episodes gave for one key: numbers, or else collections and labels, which are united."""

    def __init__(self, key: str, window: int) -> None:
        self.key = key
        self.recent: deque[float] = deque(maxlen=window)
        self.maximum = -math.inf
        self.union: set[Any] = set()
        self._has_warned = False

    def add(self, value: Any) -> None:
        """Take one episode's value."""
        value = value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
        if isinstance(value, (int, float)):
            self.recent.append(float(value))
            self.maximum = max(self.maximum, float(value))
        elif isinstance(value, (set, frozenset, list, tuple, str)):
            self.union.update([value] if isinstance(value, str) else map(_hashable, value))
        elif value is not None:
            raise TypeError(f"info[{self.key!r}] must be a number, a string, or a set or list of them, not {value!r}.")
        elif not self._has_warned:
            self._has_warned = True
            warnings.warn(f"An episode ended without {self.key!r} in its info. Check the key's spelling.", stacklevel=1)

    def pooled_with(self, every_rank: list["EpisodeSummary"]) -> "EpisodeSummary":
        """Take in their maximum and their union for good, and return a copy that has their recent values too."""
        self.maximum = max(each.maximum for each in every_rank)
        self.union = self.union.union(*(each.union for each in every_rank))
        pooled = copy(self)
        pooled.recent = deque(value for each in every_rank for value in each.recent)
        return pooled

    def record(self, logger: Logger, section: str) -> None:
        """Log what is known so far."""
        if self.recent:
            for name, value in {"mean": fmean(self.recent), "std": float(np.std(self.recent)), "max": self.maximum}.items():
                record_named(logger, section, self.key, name, value)
        if self.union:
            record_named(logger, section, self.key, "count", len(self.union))
            members = sorted(self.union, key=lambda member: (type(member).__name__, member))
            record_named(logger, section, self.key, "union", repr(members), exclude=("tensorboard",))


def _hashable(member: Any) -> Any:
    member = member.tolist() if isinstance(member, (np.ndarray, np.generic)) else member
    return tuple(map(_hashable, member)) if isinstance(member, (list, tuple)) else member


@trusted
class EpisodeStatsCallback(BaseCallback):
    """Logs statistics of ``info`` keys under ``rollout/<key>/``.

    Numbers give a ``mean`` and a ``std`` over the latest episodes, and the ``max`` of the whole run. Sets, lists and
    strings give their ``union`` over the whole run, and its ``count``.

    :param keys: Read at an episode's last step, from ``info["episode"]`` or else from ``info``. ``"r"`` is the return.
    :param step_keys: Numbers that are read at every step, and averaged over the episode.
    :param window: How many episodes the mean and the spread cover.
    """

    _is_collective = True

    def __init__(self, keys: Sequence[str] = (), *, step_keys: Sequence[str] = (), window: int = 100) -> None:
        super().__init__()
        self._keys, self._step_keys = ([given] if isinstance(given, str) else list(given) for given in (keys, step_keys))
        names = [*self._keys, *self._step_keys]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"Name at least one key of info, and each only once, not {names}.")
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}.")
        self._summaries = {key: EpisodeSummary(key, window) for key in names}
        self._running: dict[tuple[int, str], tuple[float, int]] = {}

    def _on_training_start(self) -> None:
        if self.num_timesteps == 0:
            self._running = {}

    def _on_step(self) -> bool:
        if "infos" not in self.locals:
            raise ValueError(
                f"{type(self.model).__name__} does not show its callbacks the infos. Remove EpisodeStatsCallback."
            )
        infos, ended = self.locals["infos"], self.locals["dones"].nonzero()[0].tolist()
        first = self.locals.get("worker", 0)  # A3C's workers take turns as the only env.
        for key in self._step_keys:
            for env, info in enumerate(infos, first):
                if key in info:
                    total, count = self._running.get((env, key), (0.0, 0))
                    self._running[env, key] = total + float(info[key]), count + 1
        for env in ended:
            for key in self._keys:
                self._summaries[key].add(episode_value(infos[env], key))
            for key in self._step_keys:
                total, count = self._running.pop((first + env, key), (0.0, 0))
                self._summaries[key].add(total / count if count else None)
        # Off-policy algorithms write their logs as an episode ends, before the rollout does.
        if ended and hasattr(self.model, "replay_buffer"):
            self._record()
        return True

    def _on_rollout_end(self) -> None:
        if (ranks := ranks_of(self.model)) is not None:
            for own, *every_rank in zip(self._summaries.values(), *ranks.gather(list(self._summaries.values())), strict=True):
                own.pooled_with(every_rank).record(self.logger, "rollout")
        elif not hasattr(self.model, "replay_buffer"):
            self._record()

    def _record(self) -> None:
        for summary in self._summaries.values():
            summary.record(self.logger, "rollout")

    def state_dict(self) -> dict[str, Any]:
        """The statistics, and the sums of the episodes under way."""
        summaries = {key: (list(each.recent), each.maximum, set(each.union)) for key, each in self._summaries.items()}
        return {"summaries": summaries, "running": dict(self._running)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._running = dict(state["running"])
        for key in self._summaries.keys() & state["summaries"].keys():
            summary, (recent, maximum, union) = self._summaries[key], state["summaries"][key]
            summary.recent, summary.maximum, summary.union = deque(recent, summary.recent.maxlen), maximum, set(union)
