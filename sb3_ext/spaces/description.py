"""Spaces as JSON, for readers that have no Gymnasium."""

import numpy as np
from gymnasium import spaces


def _bounds(values: np.ndarray) -> object:
    """``values`` as a list, or as one number if all are equal. JSON has no infinity, so an infinite bound is ``None``."""
    numbers = np.where(np.isfinite(values), values.astype(object), None)  # type: ignore[call-overload]
    return numbers.flat[0] if values.size and (values == values.flat[0]).all() else numbers.tolist()


def describe_space(space: spaces.Space) -> dict[str, object]:
    """``space`` as JSON data: its ``type``, shape, dtype, and bounds or numbers of choices."""
    description: dict[str, object] = {"type": type(space).__name__}
    if isinstance(space, spaces.Dict):
        return description | {"spaces": {key: describe_space(member) for key, member in space.items()}}
    description |= {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        description |= {"low": _bounds(space.low), "high": _bounds(space.high)}
    elif isinstance(space, spaces.Discrete):
        description |= {"n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        description |= {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return description
