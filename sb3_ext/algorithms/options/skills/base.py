"""The base class of the skill sets, which finds the gripper, the block and the goal in an observation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from sb3_ext.algorithms.options.skills.arrays import Array, as_float32
from sb3_ext.core.checks import check_count
from sb3_ext.core.option import Option

Observation = Mapping[str, np.ndarray]
IS_AN_INDEX = "It is an index into obs['observation']."
_GAIN = 0.75  # The teachers' proportional gain. Correcting the whole error in one step would overshoot.


def state_and_goal_shapes(observation_space: spaces.Space) -> list[tuple[int, ...] | None]:
    """The shapes of the entries ``observation`` and ``desired_goal``, with ``None`` for one that is missing."""
    entries = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
    return [getattr(entries.get(key), "shape", None) for key in ("observation", "desired_goal")]


@dataclass(frozen=True, kw_only=True)
class Skills:
    """A set of options whose scripted teachers move a downward-pointing gripper over a table. The z axis points up."""

    gripper: int
    block: int
    block_width: float = 0.05
    step_size: float = 0.05
    _action_sizes: ClassVar[tuple[int, ...]]

    def __post_init__(self) -> None:
        for name in ("gripper", "block"):
            check_count(name, getattr(self, name), least=0, why=IS_AN_INDEX)
        for name in ("block_width", "step_size"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{name} must be a positive number of metres, not {value!r}.")

    def options(self, observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Option]:
        """The options for an env with these spaces. Each is cloned, and can start anywhere."""
        self._check_spaces(observation_space, action_space)
        return self._options(math.prod(action_space.shape or ()))

    def features(self, obs: Mapping[str, Array]) -> Array:
        """The networks' input vector for an observation. Positions are relative to the block."""
        raise NotImplementedError

    def _options(self, n_actions: int) -> dict[str, Option]:
        raise NotImplementedError

    def aims_reached(self, obs: Mapping[str, Array]) -> Array:
        """Whether each option's termination condition holds, ``(..., n_options)``."""
        raise NotImplementedError

    def _end_test(self, index: int) -> Callable[[Observation], bool]:
        return partial(self._has_reached, index)

    def _has_reached(self, index: int, obs: Observation) -> bool:
        return bool(self.aims_reached(obs)[index])

    def _max_index(self) -> int:
        return max(self.gripper, self.block) + 2

    def _check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        name = type(self).__name__
        state, goal = state_and_goal_shapes(observation_space)
        if state is None or len(state) != 1 or state[0] <= self._max_index() or goal != (3,):
            raise ValueError(
                f"{name} reads a Dict with a vector 'observation' up to index {self._max_index()}, and a position "
                f"'desired_goal', but the env has {observation_space}. Correct the indices, or wrap the env."
            )
        fitting = [spaces.Box(-1, 1, (size,), dtype) for size in self._action_sizes for dtype in (np.float32, np.float64)]
        if action_space not in fitting:
            sizes = " or ".join(map(str, self._action_sizes))
            raise ValueError(
                f"{name} gives {sizes} actions from -1 to 1, of which the first three move the gripper along x, y "
                f"and z, but the env takes {action_space}. Wrap the env, or pass options of your own."
            )

    def _block_position(self, obs: Mapping[str, Array]) -> Array:
        return obs["observation"][..., self.block : self.block + 3]

    def _to_block(self, obs: Mapping[str, Array]) -> Array:
        """The vector from the gripper to the block."""
        return as_float32(self._block_position(obs) - obs["observation"][..., self.gripper : self.gripper + 3])

    def _to_goal(self, obs: Mapping[str, Array]) -> Array:
        """The vector from the block to the goal."""
        return as_float32(obs["desired_goal"] - self._block_position(obs))

    def _motion(self, error: np.ndarray) -> np.ndarray:
        """The x, y and z actions of a proportional controller on the gripper's position ``error``."""
        return _GAIN / self.step_size * error
