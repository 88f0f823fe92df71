"""Demonstrations as a model would have seen them: through the wrappers of its env, with their current statistics."""

import warnings
from itertools import takewhile
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecCheckNan, VecEnv, VecFrameStack, VecMonitor, VecNormalize, VecVideoRecorder

from sb3_ext.envs.discovery import time_limit_of
from sb3_ext.envs.vec.preprocessing import preprocessors_of, wrappers_of
from sb3_ext.imitation.demonstrations.data import Demonstrations
from sb3_ext.imitation.demonstrations.episodes import EpisodeError, field_name, first_row_outside, shape_fits
from sb3_ext.spaces.batches import entries_of, map_entries, rows_of

_ROWS_PER_UPDATE = 4096


class Expert:
    """Reads demonstrations through an env's wrappers, on demand, so frames are stacked only for the requested steps.

    Steps are indexed consecutively through all episodes. Episode ``i`` has those from ``bounds[i]`` up to ``bounds[i + 1]``.
    """

    def __init__(self, demonstrations: Demonstrations, env: VecEnv) -> None:
        self.bounds = demonstrations._bounds
        # The imitation library marks every finished episode as terminal, even one that a time limit cut off.
        self.terminal = demonstrations._terminal & (np.diff(self.bounds) != time_limit_of(env))
        self._obs, self._acts = demonstrations._joined[:2]
        self._wrappers, self._space = self._wrappers_to_apply(env)
        self._action_space = env.action_space
        _warn_of_skipped(env, self._wrappers)
        self._check("obs", self._obs, self._space, self.bounds + np.arange(len(self.bounds)))
        self._check("acts", self._acts, self._action_space, self.bounds)

    def _wrappers_to_apply(self, env: VecEnv) -> tuple[list[Any], spaces.Space]:
        """The wrappers that the observations have yet to pass through, and the space that they were recorded in.

        Other libraries record frames that are already stacked and transposed.
        """
        wrappers = preprocessors_of(env)
        stages = [*(wrapper.venv.observation_space for wrapper in wrappers), env.observation_space]
        for depth, space in enumerate(stages):
            if self._mismatch("obs", self._obs, space) is None:
                return wrappers[depth:], space
            if depth == len(wrappers) or isinstance(wrappers[depth], VecNormalize):
                break
        return wrappers, stages[0]

    @staticmethod
    def _mismatch(field: str, values: Any, space: spaces.Space) -> tuple[str, str] | None:
        """The name of the first array whose keys or shape do not fit ``space``, and what is wrong. ``None`` if all fit."""
        arrays = entries_of(values)
        members = entries_of(space)
        if arrays.keys() != members.keys():
            return field, "is one array" if None in arrays else f"has the keys {list(arrays)}"
        mismatched = (key for key, array in arrays.items() if not shape_fits(array.shape[1:], members[key]))
        return next(((field_name(field, key), f"has rows of shape {arrays[key].shape[1:]}") for key in mismatched), None)

    def _check(self, field: str, values: Any, space: spaces.Space, starts: np.ndarray) -> None:
        cure = "Record them on this env, with the same wrappers."
        mismatch = self._mismatch(field, values, space)
        if mismatch is not None:
            name, problem = mismatch
            raise EpisodeError(0, name, f"{problem}, but the env has {space}. {cure}")
        for key, member in entries_of(space).items():
            row = first_row_outside(entries_of(values)[key], member)
            if row is not None:
                number = int(np.searchsorted(starts, row, "right")) - 1
                raise EpisodeError(
                    number, field_name(field, key), f"lies outside {member} at step {row - starts[number]}. {cure}"
                )

    def episodes_at(self, steps: np.ndarray) -> np.ndarray:
        """The index of each step's episode."""
        return np.searchsorted(self.bounds, steps, "right") - 1

    def times_at(self, steps: np.ndarray) -> np.ndarray:
        """Each step's index within its episode."""
        return steps - self.bounds[self.episodes_at(steps)]

    def actions(self, steps: np.ndarray) -> Any:
        """The actions at ``steps``, as the env takes them. Those of a Box are clipped to its bounds."""
        return _cast_to_space(rows_of(self._acts, steps), self._action_space, clip=True)

    def observations(self, steps: np.ndarray, normalized: bool = True) -> Any:
        """The observations at ``steps``, after the env's wrappers. ``normalized=False`` skips ``VecNormalize``."""
        return self._apply_wrappers(
            [each for each in self._wrappers if normalized or not isinstance(each, VecNormalize)], steps
        )

    def _apply_wrappers(self, wrappers: list[Any], steps: np.ndarray) -> Any:
        if not wrappers:
            return _cast_to_space(rows_of(self._obs, steps + self.episodes_at(steps)), self._space)
        *inner, wrapper = wrappers
        if isinstance(wrapper, VecNormalize):
            return wrapper.normalize_obs(self._apply_wrappers(inner, steps))
        if not isinstance(wrapper, VecFrameStack):
            return wrapper.transpose_observations(self._apply_wrappers(inner, steps))
        times = self.times_at(steps)
        lags = range(wrapper.stacked_obs.n_stack - 1, -1, -1)
        frames = [_zeroed(self._apply_wrappers(inner, steps - np.minimum(lag, times)), times < lag) for lag in lags]
        return _stacked(frames, wrapper.stacked_obs)

    def update_normalizers(self) -> None:
        """Add every observation to the statistics of the env's normalisers, unless they are frozen."""
        for depth, wrapper in enumerate(self._wrappers):
            if isinstance(wrapper, VecNormalize) and wrapper.norm_obs and wrapper.training:
                for start in range(0, self.bounds[-1], _ROWS_PER_UPDATE):
                    steps = np.arange(start, min(start + _ROWS_PER_UPDATE, self.bounds[-1]))
                    obs = entries_of(self._apply_wrappers(self._wrappers[:depth], steps))
                    for key, moments in entries_of(wrapper.obs_rms).items():
                        moments.update(obs[key].astype(np.float64))

    def subsample(self, n_episodes: int | None, stride: int, rng: np.random.Generator) -> tuple[np.ndarray, int]:
        """Draw ``n_episodes`` at random, and keep every ``stride``-th step of each.

        :return: The indices of the kept steps, and the episodes' number of terminations, scaled by the fraction of steps kept.
        """
        if n_episodes is not None and n_episodes > len(self.terminal):
            raise ValueError(f"n_demonstrations is {n_episodes}, but there are {len(self.terminal)} episodes. Lower it.")
        numbers = np.sort(rng.permutation(len(self.terminal))[:n_episodes])
        starts = self.bounds[numbers]
        lengths = np.diff(self.bounds)[numbers]
        # An episode shorter than the stride still gives one step.
        firsts = starts + rng.integers(np.minimum(stride, lengths))
        counts = np.maximum(lengths // stride, 1)
        steps = np.concatenate([first + stride * np.arange(count) for first, count in zip(firsts, counts, strict=True)])
        return steps, int(np.ceil(self.terminal[numbers].sum() * len(steps) / lengths.sum()))


def _warn_of_skipped(env: VecEnv, applied: list[Any]) -> None:
    outside = takewhile(lambda wrapper: wrapper is not applied[0], wrappers_of(env)) if applied else ()
    for wrapper in outside:
        if wrapper not in applied and not isinstance(wrapper, (VecMonitor, VecCheckNan, VecVideoRecorder)):
            warnings.warn(
                f"Demonstrations cannot pass through {type(wrapper).__name__}. If it changes observations or actions, put it "
                f"inside {type(applied[0]).__name__}, and record them anew.",
                stacklevel=1,
            )


def _cast_to_space(batch: Any, space: Any, clip: bool = False) -> Any:
    if isinstance(batch, dict):
        return {key: _cast_to_space(batch[key], member, clip) for key, member in space.items()}
    if clip and isinstance(space, spaces.Box):
        batch = batch.clip(space.low, space.high)
    return batch.astype(space.dtype, copy=False).reshape(len(batch), *space.shape)


def _zeroed(batch: Any, is_zero: np.ndarray) -> Any:
    return map_entries(lambda array: array * ~is_zero.reshape(-1, *[1] * (array.ndim - 1)), batch)


def _stacked(frames: list[Any], stack: Any) -> Any:
    if isinstance(frames[0], dict):
        return {key: _stacked([each[key] for each in frames], own) for key, own in stack.sub_stacked_observations.items()}
    return np.concatenate(frames, axis=stack.stack_dimension)
