"""Variants of Fetch's pick-and-place. Importing this needs the extra ``robotics``."""

import math
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.utils.ezpickle import EzPickle
from gymnasium_robotics.envs.fetch.pick_and_place import MujocoFetchPickAndPlaceEnv

_DOWNWARDS = np.array([1.0, 0.0, 1.0, 0.0]) / math.sqrt(2)
_TURN_PER_STEP = 0.25
_LARGEST_TURN = math.pi / 2


def _about_vertical(yaw: float) -> np.ndarray:
    return np.array([math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)])


class RotatedPickAndPlace(MujocoFetchPickAndPlaceEnv):
    """``FetchPickAndPlaceRotated-v0``: the block starts with a yaw that is uniform within 45 degrees either way.

    ``observation`` gains the gripper's yaw, and a fifth action turns it by up to 0.25 rad, anticlockwise from above.

    :param yaw_control: If false, the fifth action is ignored.
    """

    def __init__(self, yaw_control: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        EzPickle.__init__(self, yaw_control, **kwargs)
        self.yaw_control = yaw_control
        self.action_space = gym.spaces.Box(-1, 1, (5,), np.float32)

    def _gripper_yaw(self) -> float:
        # The fingers open along the gripper's y axis, which stays level.
        x, y, _ = self.data.body("robot0:gripper_link").xmat.reshape(3, 3)[:, 1]
        return math.atan2(-x, y)

    def _get_obs(self) -> dict[str, np.ndarray]:
        obs = super()._get_obs()
        return {**obs, "observation": np.append(obs["observation"], self._gripper_yaw())}

    def _set_action(self, action: np.ndarray) -> None:
        super()._set_action(action[:4])
        if self.yaw_control:
            yaw = min(max(self._gripper_yaw() + _TURN_PER_STEP * float(action[4]), -_LARGEST_TURN), _LARGEST_TURN)
            mujoco.mju_mulQuat(self.data.mocap_quat[0], _about_vertical(yaw), _DOWNWARDS)

    def _reset_sim(self) -> bool:
        super()._reset_sim()
        self.data.joint("object0:joint").qpos[3:] = _about_vertical(self.np_random.uniform(-math.pi / 4, math.pi / 4))
        mujoco.mj_forward(self.model, self.data)
        return True


class KnockedBlock(gym.Wrapper):
    """Knock the block 10 cm sideways, out of the gripper, the first time in an episode that it is lifted by 3 cm.

    ``info["was_knocked"]`` says whether that has happened.
    """

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._was_knocked = False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        fetch: Any = self.env.unwrapped
        position = fetch.data.joint("object0:joint").qpos[:3]
        if not self._was_knocked and position[2] > fetch.height_offset + 0.03:
            inwards = fetch.initial_gripper_xpos[:2] - position[:2]  # So that it lands on the table.
            position[:2] += 0.1 * inwards / np.linalg.norm(inwards)
            self._was_knocked = True
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, "was_knocked": self._was_knocked}
