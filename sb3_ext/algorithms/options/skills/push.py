"""Line up behind a block, and push it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from sb3_ext.algorithms.options.skills.arrays import Array, joined, length, on_two_scales, total
from sb3_ext.algorithms.options.skills.base import Observation, Skills
from sb3_ext.core.option import Option

_RUN_UP = 0.035  # From the block's face to where a push starts. Its corner and the fingers need that room.
_CLEARANCE = 0.045  # How far above the block's top the fingers pass over it.
_LINED_UP = 0.015
_AT_GOAL = 0.025
_LONGEST_PUSH = 0.05
_STEERING = 2.5


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    """A linear ramp from 0 to 1. Unlike a hard threshold, it is smooth enough for a network to clone."""
    return min(max((value - zero_at) / (one_at - zero_at), 0.0), 1.0)


@dataclass(frozen=True, kw_only=True)
class PushSkills(Skills):
    """The options ``line_up`` and ``push``, which slide a block over the table to the position ``obs["desired_goal"]``.

    The env's first three actions must move a closed, downward-pointing gripper along x, y and z. A fourth action is left at 0.

    :param gripper: The index in ``obs["observation"]`` at which the gripper's x, y and z start.
    :param block: The index at which the x, y and z of the block's centre start.
    :param block_width: The block's width. Like all positions, it is in metres.
    :param step_size: The displacement of the gripper that an action of 1 commands.
    """

    _action_sizes: ClassVar[tuple[int, ...]] = (3, 4)

    def features(self, obs: Mapping[str, Array]) -> Array:
        to_block = self._to_block(obs)
        to_goal = self._to_goal(obs)[..., :2]
        to_start = self._to_start(obs)
        behind, to_line = self._from_line(obs)
        distances = (length(each) for each in (to_block[..., :2], to_goal, to_start[..., :2], to_line))
        return joined(on_two_scales(joined(to_start, to_line, behind, *distances)), self._heading(obs))

    def _options(self, n_actions: int) -> dict[str, Option]:
        return {
            "line_up": Option(partial(self._line_up, n_actions), self._end_test(0), max_steps=14, min_steps=2, clone=True),
            "push": Option(partial(self._push, n_actions), self._end_test(1), max_steps=4, min_steps=4, clone=True),
        }

    def aims_reached(self, obs: Mapping[str, Array]) -> Array:
        return joined(length(self._to_start(obs)) < _LINED_UP, length(self._to_goal(obs)[..., :2]) < _AT_GOAL)

    def _heading(self, obs: Mapping[str, Array]) -> Array:
        """The direction on the table from the block to its goal."""
        to_goal = self._to_goal(obs)[..., :2]
        return to_goal / (length(to_goal) + 1e-6)

    def _to_start(self, obs: Mapping[str, Array]) -> Array:
        """The vector from the gripper to the point behind the block where a push starts."""
        to_block = self._to_block(obs)
        return joined(to_block[..., :2] - (self.block_width / 2 + _RUN_UP) * self._heading(obs), to_block[..., 2:])

    def _from_line(self, obs: Mapping[str, Array]) -> tuple[Array, Array]:
        """How far the gripper is behind the block, and the vector from it to the line through the block and the goal."""
        to_block = self._to_block(obs)[..., :2]
        heading = self._heading(obs)
        behind = total(to_block * heading)
        return behind, to_block - behind * heading

    def _line_up(self, n_actions: int, obs: Observation) -> np.ndarray:
        """Pass over the block while it is in the way, and then descend behind it."""
        to_block = self._to_block(obs)
        to_start = self._to_start(obs)
        behind, _ = self._from_line(obs)
        radius = self.block_width / 2
        in_the_way = _ramp(behind.item(), zero_at=radius + 0.025, one_at=radius + 0.01)
        is_near = _ramp(length(to_block[:2]).item(), zero_at=radius + 0.11, one_at=radius + 0.05)
        is_low = _ramp(-to_block[2], zero_at=radius + 0.03, one_at=radius + 0.015)
        sideways = to_start[:2] * (1 - in_the_way * is_near * is_low)
        upwards = to_start[2] + in_the_way * (radius + _CLEARANCE)
        return self._action(np.append(sideways, upwards), n_actions, obs)

    def _push(self, n_actions: int, obs: Observation) -> np.ndarray:
        """Push towards the goal, while steering back onto the line through the block and the goal."""
        _, to_line = self._from_line(obs)
        to_go = length(self._to_goal(obs)[:2]).item()
        is_on_line = _ramp(length(to_line).item(), zero_at=0.025, one_at=0.008)
        # Near the goal the line swings with each move of the block, and the gripper would chase it round.
        steering = _STEERING * _ramp(to_go, zero_at=0.02, one_at=0.08)
        sideways = min(to_go, _LONGEST_PUSH) * is_on_line * self._heading(obs) + steering * to_line
        return self._action(np.append(sideways, self._to_block(obs)[2]), n_actions, obs)

    def _action(self, error: np.ndarray, n_actions: int, obs: Observation) -> np.ndarray:
        """The action for a position ``error``. It fades out at the goal, where any motion would knock the block away."""
        # The heading is also undefined at the goal.
        share = _ramp(length(self._to_goal(obs)[:2]).item(), zero_at=_AT_GOAL - 0.01, one_at=_AT_GOAL + 0.01)
        motion = self._motion(error)
        motion /= max(np.abs(motion).max(), 1.0)  # Clipping would change its direction.
        return np.pad(share * motion, (0, n_actions - 3))
