"""Applying a VecEnv's normalisers, frame stacks and transposers to raw observations, without the VecEnv."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.envs.vec.preprocessing import Preprocessing, normalize_with, observation_moments
from sb3_ext.spaces.batches import count_rows, entries_of, from_entries, map_entries


def frames_needed(steps: Preprocessing) -> int:
    """How many consecutive raw observations one preprocessed observation depends on."""
    return 1 + sum(step["n_stack"] - 1 for name, step in steps.items() if name.startswith("frame_stack"))


def stack_axis(step: dict[str, Any], key: str | None) -> int:
    """The axis along which a frame stack joins the frames of ``key``, in an observation without a batch axis."""
    order = step["channels_order"]
    return 0 if (order[key] if isinstance(order, dict) else order) == "first" else -1


def raw_space_of(space: spaces.Space, steps: Preprocessing) -> spaces.Space:
    """The space that ``steps`` turn into ``space``. Normalised bounds are undone only for a transposed image."""
    members: dict[str | None, Any] = entries_of(space) if isinstance(space, spaces.Dict) else {None: space}
    inner = dict(steps)
    while inner:
        name, step = inner.popitem()
        if name.startswith("normalize") and _transposes(inner):
            members = {key: _as_bytes(member, key, step) for key, member in members.items()}
        members = {key: _before_step(member, key, name, step) for key, member in members.items()}
    return members[None] if None in members else spaces.Dict(list(members.items()))  # type: ignore[arg-type]


def _transposes(steps: Preprocessing) -> bool:
    return any(name.startswith("transpose") and not step["skip"] for name, step in steps.items())


def _as_bytes(space: spaces.Space, key: str | None, normalizer: dict[str, Any]) -> spaces.Space:
    """The image that ``space`` was before the normaliser, which gives every image the bounds of its ``clip_obs``."""
    is_normalized = normalizer["norm_obs"] and ("obs" if key is None else key) in observation_moments(normalizer["statistics"])
    shape = space.shape or ()
    if is_normalized and len(shape) == 3 and space == spaces.Box(-normalizer["clip_obs"], normalizer["clip_obs"], shape):
        return spaces.Box(0, 255, shape, np.uint8)
    return space


def _before_step(space: Any, key: str | None, name: str, step: dict[str, Any]) -> spaces.Space:
    if name.startswith("frame_stack"):
        low, high = (np.split(bound, step["n_stack"], stack_axis(step, key))[0] for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=space.dtype)
    if name.startswith("transpose") and not step["skip"] and is_image_space(space):
        return spaces.Box(0, 255, (*space.shape[1:], space.shape[0]), space.dtype)
    return space


@dataclass(frozen=True)
class RawFrames:
    """The latest raw observations of a batch of envs.

    :param history: Batches of observations, the newest first. Rows from before an episode's start are meaningless.
    :param times: How many steps each env's episode has taken, ``(n_envs,)``.
    """

    history: list[Any]
    times: np.ndarray

    @classmethod
    def advance(cls, batch: Any, state: Any, starts: np.ndarray, n_frames: int) -> tuple["RawFrames", Any]:
        """Add ``batch`` to the frames that are kept in ``state``.

        :param state: The state of ``predict``, which starts with the arrays of ``RawFrames.state``, or ``None`` at first.
        :param starts: Whether each env's episode starts with this batch, ``(n_envs,)``.
        :return: The new frames, and the rest of ``state``, or ``None`` if there is no rest.
        """
        n_envs = count_rows(batch)
        newest = map_entries(np.array, batch)  # The env may write its next observation into the same array.
        if state is None:
            return cls([newest] * n_frames, np.zeros(n_envs, int)), None
        keys = list(entries_of(batch))
        n_arrays = 1 + (n_frames - 1) * len(keys)
        if not isinstance(state, (tuple, list)) or len(state) < n_arrays or np.shape(state[0]) != (n_envs,):
            raise ValueError(
                f"This state is not of {n_envs} env(s) and this policy. Pass what the last predict() on these envs returned, "
                "or None to start afresh."
            )
        arrays = iter(state[1:n_arrays])
        earlier = [{key: next(arrays) for key in keys} for _ in range(n_frames - 1)]
        history = [newest, *map(from_entries, earlier)]
        return cls(history, np.where(starts, 0, state[0])), tuple(state[n_arrays:]) or None

    def state(self) -> tuple[np.ndarray, ...]:
        """The arrays to pass to ``advance`` with the next batch."""
        return self.times + 1, *(array for frame in self.history[:-1] for array in entries_of(frame).values())

    def mapped(self, function: Callable[[Any], Any]) -> "RawFrames":
        """The same frames with ``function`` applied to each batch."""
        return RawFrames([function(frame) for frame in self.history], self.times)

    def through(self, steps: Preprocessing, lag: int = 0) -> Any:
        """The observations after the preprocessing ``steps``, as they were ``lag`` env steps ago."""
        if not steps:
            return self.history[lag]
        *inner_steps, (name, step) = steps.items()
        inner = dict(inner_steps)
        if name.startswith("normalize"):
            return normalize_with(step, self.through(inner, lag))
        if name.startswith("transpose"):
            return self.through(inner, lag) if step["skip"] else map_entries(_channels_first, self.through(inner, lag))
        lags = range(lag + step["n_stack"] - 1, lag - 1, -1)
        frames = [entries_of(self._zero_before_start(self.through(inner, each), each)) for each in lags]
        stacked = {key: _stacked([frame[key] for frame in frames], stack_axis(step, key)) for key in frames[0]}
        return from_entries(stacked)

    def _zero_before_start(self, batch: Any, lag: int) -> Any:
        is_real = self.times >= lag
        return map_entries(lambda array: array * is_real.reshape(-1, *[1] * (array.ndim - 1)), batch)


def _channels_first(batch: np.ndarray) -> np.ndarray:
    is_images = batch.ndim == 4 and batch.dtype == np.uint8
    return batch.transpose(0, 3, 1, 2) if is_images else batch


def _stacked(frames: list[np.ndarray], axis: int) -> np.ndarray:
    return np.concatenate(frames, axis=1 if axis == 0 else -1)
