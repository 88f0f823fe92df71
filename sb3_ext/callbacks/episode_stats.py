"""Statistics of whatever an env reports in ``info``."""

import math
import warnings
from collections import deque
from collections.abc import Sequence
from copy import copy
from itertools import repeat
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_ext.core.log_keys import record_named
from sb3_ext.core.overrides import trusted
from sb3_ext.distributed.ranks import ranks_of
from sb3_ext.envs.vec.infos import Info, is_given, values_at


def episode_value(info: dict[str, Any], key: str) -> Any:
    """``key`` from the Monitor's ``info["episode"]`` or else from ``info``, or ``None``."""
    return info.get("episode", {}).get(key, info.get(key))


def episode_values(infos: Sequence[Info], key: str, envs: np.ndarray) -> list[Any]:
    """``episode_value`` for each of the indices ``envs``."""
    values = values_at(infos, key, envs)
    episodes = values_at(infos, "episode", envs)
    monitored = is_given(episodes).nonzero()[0]
    values[monitored] = np.fromiter(map(dict.get, episodes[monitored], repeat(key), values[monitored]), object, len(monitored))
    return values.tolist()


class EpisodeSummary:
    """Statistics of one ``info`` key over episodes: recent values and the maximum of numbers, or the union of labels."""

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

    def extend(self, values: list[Any]) -> None:
        """Take the values of several episodes."""
        if {bool, int, float}.issuperset(map(type, values)):
            self.recent.extend(map(float, values))
            self.maximum = max([self.maximum, *map(float, values)])
            return
        for value in values:
            self.add(value)

    def pooled_with(self, every_rank: list["EpisodeSummary"]) -> "EpisodeSummary":
        """Merge all ranks' maxima and unions into this summary, and return a copy that also has all their recent values."""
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

    Numbers give a ``mean`` and a ``std`` over the latest episodes, and the ``max`` of the whole run. Sets, lists and strings
    give their ``union`` over the whole run, and its ``count``.

    :param keys: Keys to read at an episode's last step, from ``info["episode"]`` or else from ``info``. ``"r"`` is the return.
    :param step_keys: Keys of numbers to read at every step, and average over the episode.
    :param window: How many episodes the mean and the standard deviation cover.
    """

    _is_collective = True

    def __init__(self, keys: Sequence[str] = (), *, step_keys: Sequence[str] = (), window: int = 100) -> None:
        super().__init__()
        self._keys = [keys] if isinstance(keys, str) else list(keys)
        self._step_keys = [step_keys] if isinstance(step_keys, str) else list(step_keys)
        names = [*self._keys, *self._step_keys]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"Name at least one key of info, and each only once, not {names}.")
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}.")
        self._summaries = {key: EpisodeSummary(key, window) for key in names}
        self._totals = np.zeros((len(self._step_keys), 0))
        """The sums over the current episodes, ``(n_step_keys, n_envs)``. ``_counts`` has the numbers of their terms."""
        self._counts = np.zeros(self._totals.shape, np.int64)

    def _on_training_start(self) -> None:
        if self.num_timesteps == 0:
            self._totals[:] = 0.0
            self._counts[:] = 0

    def _on_step(self) -> bool:
        if "infos" not in self.locals:
            raise ValueError(
                f"{type(self.model).__name__} does not show its callbacks the infos. Remove EpisodeStatsCallback."
            )
        infos = self.locals["infos"]
        ended = self.locals["dones"].nonzero()[0]
        if self._step_keys:
            self._add_step_values(infos, ended, self.locals.get("worker", 0))  # A3C reports one worker's env at a time.
        if not len(ended):
            return True
        for key in self._keys:
            self._summaries[key].extend(episode_values(infos, key, ended))
        # Off-policy algorithms write their logs as an episode ends, before the rollout does.
        if hasattr(self.model, "replay_buffer"):
            self._record()
        return True

    def _make_room(self, n_envs: int) -> None:
        missing = n_envs - self._totals.shape[1]
        if missing > 0:
            self._totals = np.pad(self._totals, ((0, 0), (0, missing)))
            self._counts = np.pad(self._counts, ((0, 0), (0, missing)))

    def _add_step_values(self, infos: Sequence[Info], ended: np.ndarray, first_env: int) -> None:
        self._make_room(first_env + len(infos))
        for row, key in enumerate(self._step_keys):
            totals = self._totals[row, first_env:]
            counts = self._counts[row, first_env:]
            values = values_at(infos, key, np.arange(len(infos)))
            envs = is_given(values).nonzero()[0]
            totals[envs] += values[envs].astype(float)
            counts[envs] += 1
            if len(ended):
                means = (totals[ended] / counts[ended].clip(1)).astype(object)
                means[counts[ended] == 0] = None
                self._summaries[key].extend(means.tolist())
                totals[ended] = 0.0
                counts[ended] = 0

    def _on_rollout_end(self) -> None:
        ranks = ranks_of(self.model)
        if ranks is not None:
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
        running = {
            (int(env), self._step_keys[row]): (float(self._totals[row, env]), int(self._counts[row, env]))
            for row, env in np.argwhere(self._counts)
        }
        return {"summaries": summaries, "running": running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._totals[:] = 0.0
        self._counts[:] = 0
        self._make_room(max((env + 1 for env, _ in state["running"]), default=0))
        for (env, key), (total, count) in state["running"].items():
            if key in self._step_keys:
                self._totals[self._step_keys.index(key), env] = total
                self._counts[self._step_keys.index(key), env] = count
        for key in self._summaries.keys() & state["summaries"].keys():
            summary = self._summaries[key]
            recent, maximum, union = state["summaries"][key]
            summary.recent = deque(recent, summary.recent.maxlen)
            summary.maximum = maximum
            summary.union = set(union)
