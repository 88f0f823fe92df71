"""What SB3's flattening extractors compute, in NumPy."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

_ALREADY_NUMBERS = (spaces.Box, spaces.MultiBinary)


def flat_features(obs: Any, space: spaces.Space, n_rows: int) -> np.ndarray:
    """``n_rows`` observations as float32 ``(n_rows, n_features)``. Discrete ones are one-hot, and a Dict is concatenated."""
    if isinstance(space, _ALREADY_NUMBERS):
        features = np.ascontiguousarray(obs, np.float32)
        return features if features.ndim == 2 and len(features) == n_rows else features.reshape(n_rows, math.prod(space.shape))
    if isinstance(space, spaces.Dict):
        return np.concatenate([flat_features(obs[key], member, n_rows) for key, member in space.spaces.items()], axis=1)
    sizes = np.reshape(space.n if isinstance(space, spaces.Discrete) else space.nvec, -1)  # type: ignore[attr-defined]
    choices = obs.reshape(n_rows, len(sizes)).astype(np.int64)
    if ((choices < 0) | (choices >= sizes)).any():
        raise ValueError(f"An observation lies outside {space}, counted from 0. Correct the env's observation space.")
    features = np.zeros((n_rows, sizes.sum()), np.float32)
    np.put_along_axis(features, choices + (np.cumsum(sizes) - sizes), 1.0, axis=1)
    return features
