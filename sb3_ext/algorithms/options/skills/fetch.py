"""The set ``"fetch"``: pick-and-place on Fetch's observations. On the rotated task, it also turns the wrist."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_ext.algorithms.options.skills.arrays import Array, as_float32, joined, sine_and_cosine
from sb3_ext.algorithms.options.skills.base import Observation, state_and_goal_shapes
from sb3_ext.algorithms.options.skills.pick_and_place import PickAndPlaceSkills

# Indices into obs["observation"]. Only the rotated task has the gripper's yaw.
_TO_BLOCK = slice(6, 9)
_BLOCK_YAW = 13
_GRIPPER_YAW = 25
_YAW_GAIN = 3.0


def _has_yaw(obs: Mapping[str, Array]) -> bool:
    return obs["observation"].shape[-1] > _GRIPPER_YAW


def _yaw_difference(obs: Mapping[str, Array]) -> Array:
    state = obs["observation"]
    return as_float32(state[..., _BLOCK_YAW] - state[..., _GRIPPER_YAW])[..., None]


def _with_turn(action: np.ndarray, obs: Observation, gain: float) -> np.ndarray:
    """Add the turn that lines the gripper up with the nearest faces of the block, within 45 degrees either way."""
    if not _has_yaw(obs):
        return action
    misalignment = (_yaw_difference(obs) + math.pi / 4) % (math.pi / 2) - math.pi / 4
    return np.append(action, gain * misalignment)


@dataclass(frozen=True, kw_only=True)
class FetchSkills(PickAndPlaceSkills):
    """For ``FetchPickAndPlace-v4`` and ``FetchPickAndPlaceRotated-v0``."""

    gripper: int = 0
    block: int = 3
    fingers: tuple[int, ...] = (9, 10)

    def features(self, obs: Mapping[str, Array]) -> Array:
        features = super().features(obs)
        # The block looks the same after a quarter turn, and so do the sine and the cosine of four times its angle.
        return joined(features, sine_and_cosine(4 * _yaw_difference(obs))) if _has_yaw(obs) else features

    def _check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        shapes = state_and_goal_shapes(observation_space)
        if (*shapes, action_space.shape) not in (((25,), (3,), (4,)), ((26,), (3,), (5,))):
            raise ValueError(
                f"The Fetch options do not fit {observation_space} and {action_space}. "
                "Use FetchPickAndPlace-v4 or FetchPickAndPlaceRotated-v0, or pass options of your own."
            )

    def _to_block(self, obs: Mapping[str, Array]) -> Array:
        return as_float32(obs["observation"][..., _TO_BLOCK])

    def _approach(self, obs: Observation) -> np.ndarray:
        return _with_turn(super()._approach(obs), obs, _YAW_GAIN)

    def _grasp(self, obs: Observation) -> np.ndarray:
        return _with_turn(super()._grasp(obs), obs, _YAW_GAIN)

    def _retract(self, obs: Observation) -> np.ndarray:
        return _with_turn(super()._retract(obs), obs, gain=0.0)
