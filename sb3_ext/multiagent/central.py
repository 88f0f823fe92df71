"""What central critics read. It is stored once for each step of an env, however many agents read it."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.multiagent.router import Observations
from sb3_ext.nn.features import flat_features
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.parts import Part
from sb3_ext.spaces.policy_spaces import ObservationAdapter

CENTRAL_ROW = "_central_row"
"""The extra key under which a learner's observation says where in the ``CentralTable`` its step lies."""
ROW_SPACE = spaces.Box(0, np.iinfo(np.int32).max, (1,), np.int32)


class CentralTable:
    """The central observations of one rollout: a ``part`` of the joint observation, as one image or as numbers.

    :param keeps_axes: Whether any Box of several axes counts as an image, for a features extractor to read.
    """

    def __init__(self, part: Part, keeps_axes: bool = False) -> None:
        self._part = part
        self._adapter = ObservationAdapter(part.space)
        has_axes = isinstance(part.space, spaces.Box) and len(part.space.shape) > 1
        self.is_image = has_axes if keeps_axes else is_image_space(part.space)
        self.space = part.space if self.is_image else spaces.Box(-np.inf, np.inf, (spaces.flatdim(part.space),))
        self.entries = np.empty((0, *(self.space.shape or ())), self.space.dtype)
        self._n_rows = 0

    def clear(self, n_expected: int) -> None:
        """Begin a rollout, with room for so many rows."""
        self._n_rows = 0
        self._reserve(n_expected)

    def _reserve(self, n_rows: int) -> None:
        if n_rows > len(self.entries):
            larger = np.empty((n_rows, *self.entries.shape[1:]), self.entries.dtype)
            larger[: self._n_rows] = self.entries[: self._n_rows]
            self.entries = larger

    def add(self, obs: Observations, is_kept: bool = True) -> np.ndarray:
        """Store a batch of joint observations, and return their rows, ``(batch, 1)``.

        :param is_kept: If not, the next batch takes the same rows.
        """
        return self.add_entries(self.entries_of(obs), is_kept)

    def entries_of(self, obs: Observations) -> np.ndarray:
        """What the critics read of a batch of joint observations."""
        own = self._part.take(obs)
        return own if self.is_image else flat_features(self._adapter.to_policy(own), self._adapter.space, count_rows(obs))

    def add_entries(self, entries: np.ndarray, is_kept: bool = True) -> np.ndarray:
        """The same for entries that were taken from an earlier rollout."""
        start = self._n_rows
        stop = start + len(entries)
        self._reserve(stop)
        self.entries[start:stop] = entries
        if is_kept:
            self._n_rows = stop
        return np.arange(start, stop, dtype=np.int32)[:, None]
