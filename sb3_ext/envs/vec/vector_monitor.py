"""What SB3's ``Monitor`` does, for all envs of a vector env at once."""

import csv
import io
import time
from collections.abc import Callable
from itertools import repeat
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext.core.errors import InputError
from sb3_ext.core.log_keys import STEPS_COLUMN
from sb3_ext.envs.monitor import PatientMonitor, log_file_of, monitor_state, set_monitor_state, write_episode


class VectorMonitor:
    """Counts the episodes under way, and writes those that end to one file.

    :param info_keywords: Keys of an episode's last ``info`` that go into its row.
    """

    def __init__(
        self, n_envs: int, filename: str | None = None, info_keywords: tuple[str, ...] = (), override_existing: bool = True
    ) -> None:
        self.returns = np.zeros(n_envs)
        self.lengths = np.zeros(n_envs, np.int64)
        self._timesteps = 0
        self._info_keywords = tuple(info_keywords)
        columns = (*info_keywords, STEPS_COLUMN)
        self._file = PatientMonitor(gym.Env(), filename, override_existing, info_keywords=columns)  # For its file and clock.

    def restart(self) -> None:
        """Begin new episodes in all envs."""
        self._file.claim_file()
        self.returns[:] = 0.0
        self.lengths[:] = 0

    def add_step(self, rewards: np.ndarray, reset_steps: np.ndarray | None) -> None:
        """Count a step of every env, but not one that only reset it."""
        self.returns += rewards
        self.lengths += 1 if reset_steps is None else ~reset_steps
        self._timesteps += len(rewards)

    def end_episodes(
        self, envs: np.ndarray, returns: np.ndarray, lengths: np.ndarray, read_info: Callable[[str], np.ndarray]
    ) -> np.ndarray:
        """Log the episodes of ``envs``, and return an array of their ``info["episode"]``.

        :param read_info: Given a key of ``info``, returns its value in each of ``envs``.
        """
        seconds = round(time.time() - self._file.t_start, 6)
        columns = {"r": returns.round(6).tolist(), "l": lengths.tolist(), "t": [seconds] * len(envs)}
        for key in self._info_keywords:
            columns[key] = read_info(key).tolist()
            if type(None) in map(type, columns[key]):
                raise InputError(f"An episode ended without {key!r} in its info. Remove it from info_keywords.")
        file = log_file_of(self._file)
        if file is not None:
            text = io.StringIO()
            csv.writer(text).writerows(zip(*columns.values(), repeat(self._timesteps)))
            file.write(text.getvalue())
            file.flush()
        # Nested maps keep the loop over episodes in C, since thousands may end in one step.
        episodes = map(dict, map(zip, repeat(list(columns)), zip(*columns.values(), strict=True)))
        return np.fromiter(episodes, object, len(envs))

    def forget(self, envs: np.ndarray) -> None:
        """Begin new episodes in ``envs``."""
        self.returns[envs] = 0.0
        self.lengths[envs] = 0

    def write_episodes(self, episodes: list[dict[str, Any]]) -> None:
        """Add episodes that were played elsewhere to the file."""
        for episode in episodes:
            write_episode(self._file, {**episode, STEPS_COLUMN: self._timesteps})

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def state_dict(self) -> dict[str, Any]:
        """The episodes under way, the clock, and the size of the file."""
        counts = {"returns": self.returns.copy(), "lengths": self.lengths.copy(), "timesteps": self._timesteps}
        return {**counts, "file": monitor_state(self._file)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``. Later rows of the file are dropped."""
        self.returns = state["returns"].copy()
        self.lengths = state["lengths"].copy()
        self._timesteps = state["timesteps"]
        set_monitor_state(self._file, state["file"])
