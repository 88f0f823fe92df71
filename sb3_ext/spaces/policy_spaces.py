"""Adapters between an env's spaces and the spaces that SB3's policies support.

A policy counts its choices from 0, reads arrays of one axis or more, and chooses continuous actions as floats. An env's
space may have a ``start``, the shape ``()``, or integers in a Box.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.spaces.batches import entries_of


def _start_of(space: spaces.Space) -> Any:
    is_shifted = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(space.start)
    return space.start if is_shifted else None  # type: ignore[attr-defined]


def has_start(space: spaces.Space) -> bool:
    """Whether ``space``, or an entry of it, has a ``start`` other than 0."""
    return any(_start_of(member) is not None for member in entries_of(space).values())


def is_integer_box(space: spaces.Space) -> bool:
    """Whether ``space`` is a Box of integers or booleans."""
    return isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iub"


def _zero_based(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n)
    assert isinstance(space, spaces.MultiDiscrete)
    return spaces.MultiDiscrete(space.nvec)


def _shifted(offset: Any, values: Any) -> np.ndarray:
    return np.asarray(np.add(values, offset, dtype=np.int64, casting="unsafe"))


def _with_an_axis(values: Any) -> np.ndarray:
    return np.asarray(values)[..., None]


class ObservationAdapter:
    """Converts an env's observations for a policy. ``space`` is the policy's space, and is ``env_space`` if that will do."""

    def __init__(self, env_space: spaces.Space) -> None:
        self._conversions: dict[str | None, Callable[[Any], np.ndarray]] = {}
        members: dict[str | None, Any] = entries_of(env_space) if isinstance(env_space, spaces.Dict) else {None: env_space}
        for key, member in members.items():
            if _start_of(member) is not None:
                self._conversions[key] = partial(_shifted, -member.start.astype(np.int64))
                members[key] = _zero_based(member)
            elif isinstance(member, spaces.Box) and member.shape == ():
                self._conversions[key] = _with_an_axis
                members[key] = spaces.Box(member.low[None], member.high[None], dtype=member.dtype)
        self.is_needed = bool(self._conversions)
        self.space = env_space
        if self.is_needed:
            self.space = members[None] if None in members else spaces.Dict(list(members.items()))  # type: ignore[arg-type]

    def to_policy(self, obs: Any) -> Any:
        """One observation or a batch, as the policy reads it."""
        if not self.is_needed:
            return obs
        if None in self._conversions:
            return self._conversions[None](obs)
        return {key: self._conversions[key](value) if key in self._conversions else value for key, value in obs.items()}


class ActionAdapter:
    """Converts actions between a policy and an env. ``space`` is the policy's space, and is ``env_space`` if that will do."""

    def __init__(self, env_space: spaces.Space) -> None:
        self._dtype = env_space.dtype
        self._start = _start_of(env_space)
        self.is_needed = self._start is not None or is_integer_box(env_space)
        self.space = env_space
        if self._start is not None:
            self.space = _zero_based(env_space)
        elif self.is_needed:
            assert isinstance(env_space, spaces.Box)
            self.space = spaces.Box(env_space.low.astype(np.float32), env_space.high.astype(np.float32))

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """One action or a batch, as the env takes it. The actions must lie within ``space``."""
        if not self.is_needed:
            return actions
        whole = np.rint(actions) if self._start is None else _shifted(self._start, actions)
        return np.asarray(whole, self._dtype)

    def to_policy(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of ``to_env``."""
        if not self.is_needed:
            return actions
        return np.asarray(actions, np.float32) if self._start is None else _shifted(-self._start.astype(np.int64), actions)
