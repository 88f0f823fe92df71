"""The pick-and-place skills: approach, grasp and retract."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sb3_ext.algorithms.options.skills.arrays import Array, as_float32, joined, length, on_two_scales, total
from sb3_ext.algorithms.options.skills.base import IS_AN_INDEX, Observation, Skills
from sb3_ext.core.checks import check_count
from sb3_ext.core.option import Option

_OPEN = 1.0
_CLOSE = -1.0
_CLEARANCE = 0.07  # How far above the block's centre the fingers pass over it.
_SLACK = 0.01  # The fingers count as closed when their gap is below the block's width plus this.
_AT_BLOCK = 0.015
_HOLDING_DISTANCE = 0.025
_AT_GOAL = 0.01


@dataclass(frozen=True, kw_only=True)
class PickAndPlaceSkills(Skills):
    """The options ``approach``, ``grasp`` and ``retract``, which carry a block to the position ``obs["desired_goal"]``.

    The env's first three actions must move a downward-pointing gripper along x, y and z, and the fourth must open its fingers.

    :param gripper: The index in ``obs["observation"]`` at which the gripper's x, y and z start.
    :param block: The index at which the x, y and z of the block's centre start.
    :param fingers: The indices of the entries whose sum is the distance between the fingers.
    :param block_width: The block's width. Like all positions, it is in metres.
    :param step_size: The displacement of the gripper that an action of 1 commands.
    """

    fingers: Sequence[int]
    _action_sizes: ClassVar[tuple[int, ...]] = (4,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.fingers, (list, tuple)) or not self.fingers:
            raise ValueError(f"fingers must list one or more indices into obs['observation'], not {self.fingers!r}.")
        for index in self.fingers:
            check_count("Each of fingers", index, least=0, why=IS_AN_INDEX)

    def features(self, obs: Mapping[str, Array]) -> Array:
        to_block = self._to_block(obs)
        offsets = joined(to_block, length(to_block[..., :2]), length(to_block), self._to_goal(obs))
        return joined(on_two_scales(offsets), 40 * self._spare_opening(obs))

    def _options(self, n_actions: int) -> dict[str, Option]:
        # min_steps keeps an episode to a few decisions, even once the block is at its goal.
        return {
            "approach": Option(self._approach, self._end_test(0), max_steps=15, min_steps=4, clone=True),
            "grasp": Option(self._grasp, self._end_test(1), max_steps=5, min_steps=4, clone=True),
            "retract": Option(self._retract, self._end_test(2), max_steps=10, min_steps=5, clone=True),
        }

    def aims_reached(self, obs: Mapping[str, Array]) -> Array:
        distance = length(self._to_block(obs))
        is_holding = (distance < _HOLDING_DISTANCE) & (self._spare_opening(obs) < 0)
        return joined(distance < _AT_BLOCK, is_holding, length(self._to_goal(obs)) < _AT_GOAL)

    def _max_index(self) -> int:
        return max(super()._max_index(), *self.fingers)

    def _spare_opening(self, obs: Mapping[str, Array]) -> Array:
        """The fingers' gap, minus the gap at which they count as closed."""
        fingers = joined(*(obs["observation"][..., index : index + 1] for index in self.fingers))
        return total(as_float32(fingers)) - (self.block_width + _SLACK)

    def _approach(self, obs: Observation) -> np.ndarray:
        """Descend along a funnel: the larger the horizontal distance to the block, the higher the gripper aims."""
        to_block = self._to_block(obs)
        height = min(max(3 * (math.hypot(*to_block[:2]) - 0.01), 0.0), _CLEARANCE)
        return np.append(self._motion(np.add(to_block, (0, 0, height))), _OPEN)

    def _grasp(self, obs: Observation) -> np.ndarray:
        return np.append(self._motion(self._to_block(obs)), _CLOSE)

    def _retract(self, obs: Observation) -> np.ndarray:
        return np.append(self._motion(self._to_goal(obs)), _CLOSE)
