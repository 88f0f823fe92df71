"""Copying a Gymnasium vector env's results into NumPy arrays. The originals may be tensors that the env will overwrite."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from numpy.typing import DTypeLike

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.infos import Info, Observations

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_spaces(env: VectorEnv) -> None:
    """Raise if the env's spaces do not fit in the arrays of a VecEnv."""
    space = env.single_observation_space
    members = space.values() if isinstance(space, spaces.Dict) else [space]
    if not all(isinstance(member, _ARRAY_SPACES) for member in members):
        raise ValueError(
            f"An observation must be an array or a flat Dict of arrays, not {space}. Wrap the env in FlattenObservation or "
            "FilterObservation, from gymnasium.wrappers.vector."
        )
    if not isinstance(env.single_action_space, _ARRAY_SPACES):
        raise ValueError(
            f"An action must be one array, not {env.single_action_space}. Wrap the env in "
            "gymnasium.wrappers.vector.TransformAction."
        )


def is_tensor(value: object) -> bool:
    """Whether ``value`` is a torch tensor. This does not import torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_array(value: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """A NumPy copy of an array or of a tensor on any device."""
    if is_tensor(value):
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
    return np.asarray(value).astype(dtype, order="C") if dtype is not None else np.array(value)


def fits_shape(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether ``array`` has ``shape``, apart from axes of length one."""
    return array.squeeze().shape == tuple(size for size in shape if size != 1)


def as_batch(value: Any, dtype: DTypeLike | None, shape: tuple[int, ...], what: str) -> np.ndarray:
    """``as_array``, reshaped to ``shape``. Only axes of length one may differ, or else an error names ``what``."""
    array = as_array(value, dtype)
    if array.shape == shape:
        return array
    if not fits_shape(array, shape):
        raise InputError(
            f"The vector env returned {what} of shape {array.shape}, but its num_envs and spaces need {shape}. It must "
            "return a row for every env, also from a reset of some."
        )
    return array.reshape(shape)


def as_observations(value: Any, space: spaces.Space, n_rows: int, what: str = "observations") -> Observations:
    """``as_batch`` for ``n_rows`` observations of ``space``, which may be a Dict."""
    if not isinstance(space, spaces.Dict):
        return as_batch(value, space.dtype, (n_rows, *(space.shape or ())), what)
    if not hasattr(value, "keys") or not space.keys() <= set(value.keys()):
        raise InputError(f"The vector env returned {what} without the entries of {space}. Correct one of them.")
    return {
        key: as_batch(value[key], member.dtype, (n_rows, *(member.shape or ())), f"{what} under {key!r}")
        for key, member in space.items()
    }


def stacked_observations(rows: np.ndarray, space: spaces.Space, what: str) -> Observations:
    """``as_observations`` for an object array that holds one env's observation in each entry."""
    if isinstance(space, spaces.Dict):
        batch: object = {key: [as_array(row[key]) for row in rows] for key in space}
    else:
        batch = list(map(as_array, rows)) if is_tensor(rows[0]) else rows.tolist()
    return as_observations(batch, space, len(rows), what)


def as_info(env: VectorEnv, info: Any) -> Info:
    """A copy of ``info`` in Gymnasium's vector form. ``info`` has that form, or is a list with a dict for each env."""
    if isinstance(info, Mapping):
        return {key: _copied(value) for key, value in info.items()}
    joined: Info = {}
    for index, own in enumerate(info):
        joined = env._add_info(joined, _copied(own or {}), index)
    return joined


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(member) for key, member in value.items()}
    if is_tensor(value) or (hasattr(value, "__array__") and not isinstance(value, np.generic)):
        return as_array(value)
    return list(value) if isinstance(value, list) else value
