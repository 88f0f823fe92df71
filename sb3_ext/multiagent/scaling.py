"""A snapshot of a normaliser's statistics, for an agent whose inputs must not drift as training goes on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.vec.preprocessing import Preprocessing, observation_moments
from sb3_ext.spaces.parts import Part


@dataclass(frozen=True)
class Scaling:
    """``clip((raw - mean) / std)``, for batches. The default is the identity.

    :param moments: The mean and the standard deviation, as a batch of two observations. ``None``, for the whole or for an
        entry of a Dict, leaves it raw.
    :param n_frames: How many frames were stacked after normalising. An older frame of zeros is padding, and stays zero.
    """

    moments: Any = None
    clip: float = math.inf
    n_frames: int = 1

    @classmethod
    def of(cls, steps: Preprocessing, space: spaces.Space) -> "Scaling":
        """The normalisation that a model's preprocessing ``steps`` apply. ``space`` is the model's observation space."""
        if "normalize+" in steps:
            raise ValueError("An agent cannot keep the statistics of two VecNormalize wrappers. Use one.")
        if "normalize" not in steps or not steps["normalize"]["norm_obs"]:
            return cls()
        step = steps["normalize"]
        later = list(steps)[list(steps).index("normalize") :]
        n_frames = math.prod(steps[name]["n_stack"] for name in later if name.startswith("frame_stack"))
        moments = {
            key: np.tile([each["mean"], np.sqrt(each["var"] + step["epsilon"])], n_frames)
            for key, each in observation_moments(step["statistics"]).items()
        }
        by_key = {key: moments.get(key) for key in space.spaces} if isinstance(space, spaces.Dict) else moments["obs"]
        return cls(by_key, float(step["clip_obs"]), n_frames)

    def of_part(self, part: Part) -> "Scaling":
        """The scaling of one part of the observation."""
        return self if self.moments is None else replace(self, moments=part.take(self.moments))

    def apply(self, raw: Any) -> Any:
        """Normalise a batch of raw observations."""
        return self._map(self._normalised, raw, self.moments)

    def invert(self, obs: Any) -> Any:
        """Recover the raw observations, up to rounding. Clipped values stay at the limit."""
        return self._map(lambda batch, mean, std: batch * std + mean, obs, self.moments)

    def _normalised(self, batch: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((batch - mean) / std, -self.clip), self.clip).astype(np.float32)

    def _map(self, function: Callable[..., np.ndarray], batch: Any, moments: Any) -> Any:
        if isinstance(moments, dict):
            return {key: self._map(function, value, moments.get(key)) for key, value in batch.items()}
        if moments is None:
            return batch
        result = function(batch, moments[0], moments[1])
        if self.n_frames > 1:
            frames = len(batch), -1, self.n_frames, batch.shape[-1] // self.n_frames
            is_real = batch.reshape(frames).any(axis=(1, 3), keepdims=True)
            is_real[:, :, -1] = True
            result = (result.reshape(frames) * is_real).reshape(batch.shape)
        return result


def newest_raw(obs: Any, normalizer: VecNormalize | None) -> Any:
    """The exact raw form of an env's newest ``obs``, or ``None`` if frames were stacked after ``normalizer``."""
    if normalizer is None or not normalizer.norm_obs:
        return obs
    kept: Any = normalizer.old_obs
    if not isinstance(obs, dict):
        return kept if kept.shape == obs.shape else None
    keys = normalizer.norm_obs_keys or ()
    return {**obs, **{key: kept[key] for key in keys}} if all(kept[key].shape == obs[key].shape for key in keys) else None
