"""Approach, grasp and retract for Fetch's pick-and-place: their teachers, their end tests, and the networks' features.

Saved models refer to this kit by name, so the features and the end tests must never change.
"""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.core.option import Option

# Places in the `observation` entry. Only the rotated task has the last.
_BLOCK, _TO_BLOCK, _FINGERS, _BLOCK_YAW, _GRIPPER_YAW = slice(3, 6), slice(6, 9), slice(9, 11), 13, 25
_OPEN, _CLOSE = 1.0, -1.0
_GAIN, _YAW_GAIN = 15.0, 3.0
_CLEARANCE = 0.07  # How far above the block's centre the fingers pass over it.
_GRIP_WIDTH = 0.06  # The block is 0.05 wide, and the open fingers 0.1.
_AT_BLOCK = 0.015
_HOLDING_DISTANCE = 0.025
_AT_GOAL = 0.01


def _has_yaw(obs: Any) -> bool:
    return len(obs["observation"]) > _GRIPPER_YAW


def _to_goal(obs: Any) -> np.ndarray:
    return obs["desired_goal"] - obs["observation"][_BLOCK]


def _misalignment(obs: Any) -> float:
    """The turn that lines the gripper up with the nearest faces of the block, within 45 degrees either way."""
    difference = obs["observation"][_BLOCK_YAW] - obs["observation"][_GRIPPER_YAW]
    return (difference + math.pi / 4) % (math.pi / 2) - math.pi / 4


def _action(obs: Any, error: np.ndarray, fingers: float, turns: bool) -> np.ndarray:
    yaw = [turns * _YAW_GAIN * _misalignment(obs)] if _has_yaw(obs) else []
    return np.array([*(_GAIN * error), fingers, *yaw])


def _approach(obs: Any) -> np.ndarray:
    """Down a funnel: the farther off to the side, the higher."""
    to_block = obs["observation"][_TO_BLOCK]
    height = min(max(3 * (math.hypot(*to_block[:2]) - 0.01), 0.0), _CLEARANCE)
    return _action(obs, np.add(to_block, (0, 0, height)), _OPEN, turns=True)


def _grasp(obs: Any) -> np.ndarray:
    return _action(obs, obs["observation"][_TO_BLOCK], _CLOSE, turns=True)


def _retract(obs: Any) -> np.ndarray:
    return _action(obs, _to_goal(obs), _CLOSE, turns=False)


def _is_at_block(obs: Any) -> bool:
    return math.hypot(*obs["observation"][_TO_BLOCK]) < _AT_BLOCK


def _is_holding(obs: Any) -> bool:
    return math.hypot(*obs["observation"][_TO_BLOCK]) < _HOLDING_DISTANCE and obs["observation"][_FINGERS].sum() < _GRIP_WIDTH


def _is_at_goal(obs: Any) -> bool:
    return math.hypot(*_to_goal(obs)) < _AT_GOAL


def features(obs: Any) -> np.ndarray:
    """Positions relative to the block, on a coarse and a fine scale, the opening of the fingers, and any misalignment."""
    to_block, to_goal, width = obs["observation"][_TO_BLOCK], _to_goal(obs), obs["observation"][_FINGERS].sum()
    offsets = np.array([*to_block, math.hypot(*to_block[:2]), math.hypot(*to_block), *to_goal])
    yaw = [math.sin(4 * _misalignment(obs)), math.cos(4 * _misalignment(obs))] if _has_yaw(obs) else []
    return np.concatenate([np.tanh(5 * offsets), np.tanh(25 * offsets), [40 * (width - _GRIP_WIDTH)], yaw])


def _batch_offsets(obs: dict[str, th.Tensor]) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """To the block, from there to the goal, and between the fingers."""
    state = obs["observation"]
    to_goal = obs["desired_goal"] - state[:, _BLOCK]
    return state[:, _TO_BLOCK].float(), to_goal.float(), state[:, _FINGERS].float().sum(dim=1, keepdim=True)


def _lengths(vectors: th.Tensor) -> th.Tensor:
    return vectors.square().sum(dim=1, keepdim=True).sqrt()


def batch_features(obs: dict[str, th.Tensor]) -> th.Tensor:
    """``features`` of a batch, for export."""
    to_block, to_goal, width = _batch_offsets(obs)
    offsets = th.cat([to_block, _lengths(to_block[:, :2]), _lengths(to_block), to_goal], dim=1)
    parts = [th.tanh(5 * offsets), th.tanh(25 * offsets), 40 * (width - _GRIP_WIDTH)]
    state = obs["observation"]
    if state.shape[1] > _GRIPPER_YAW:
        # A quarter turn of the block is a whole one of this angle, so it needs no wrapping.
        angle = 4 * (state[:, _BLOCK_YAW] - state[:, _GRIPPER_YAW]).float()[:, None]
        parts += [angle.sin(), angle.cos()]
    return th.cat(parts, dim=1)


def batch_end_tests(obs: dict[str, th.Tensor]) -> th.Tensor:
    """Each option's ``is_done`` for a batch, ``(batch, 3)``, for export."""
    to_block, to_goal, width = _batch_offsets(obs)
    is_holding = (_lengths(to_block) < _HOLDING_DISTANCE) & (width < _GRIP_WIDTH)
    return th.cat([_lengths(to_block) < _AT_BLOCK, is_holding, _lengths(to_goal) < _AT_GOAL], dim=1)


def options(observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Option]:
    """Each can start anywhere. Their least length keeps an episode to a few decisions, also once the block is at its goal."""
    entries = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
    shapes = [getattr(entries.get(key), "shape", None) for key in ("observation", "desired_goal")]
    if (*shapes, action_space.shape) not in (((25,), (3,), (4,)), ((26,), (3,), (5,))):
        raise ValueError(
            f"The Fetch options do not fit {observation_space} and {action_space}. "
            "Use FetchPickAndPlace-v4 or FetchPickAndPlaceRotated-v0, or pass options of your own."
        )
    return {
        "approach": Option(_approach, _is_at_block, max_steps=15, min_steps=4, clone=True),
        "grasp": Option(_grasp, _is_holding, max_steps=5, min_steps=4, clone=True),
        "retract": Option(_retract, _is_at_goal, max_steps=10, min_steps=5, clone=True),
    }
