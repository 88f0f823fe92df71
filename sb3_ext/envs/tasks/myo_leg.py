"""MyoSuite's walking task, seen so that one learned step serves both legs."""

import math
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_ext.envs.tasks.muscle_groups import actuated_model

_JOINTS = ("hip_flexion", "hip_adduction", "hip_rotation", "knee_angle", "ankle_angle", "subtalar_angle", "mtp_angle")
_SIDES = ("r", "l")
# The walker heads along the world's -y, and its own y points sideways. These signs reflect a vector from left to right.
_WORLD_MIRROR = np.array([-1.0, 1.0, 1.0])
_BODY_MIRROR = np.array([1.0, -1.0, 1.0])


class MirroredGait(gym.Wrapper):
    """Swap left and right in every second half of ``myoLegWalk-v0``'s gait cycle, in both observations and actions.

    The policy then learns one step, and both legs use it. The reward and the ends of episodes stay the env's own.

    An observation has the phase of the step, the pelvis's pose and velocity, and for each leg its joints' angles, rates and
    muscle torques and its foot's position. An action is cubed to give the excitations, so that a policy starts with
    relaxed muscles.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._task: Any = env.unwrapped
        model = actuated_model(env, "MirroredGait")
        if not hasattr(self._task, "hip_period") or env.action_space != gym.spaces.Box(0, 1, (model.nu,)):
            raise ValueError("MirroredGait needs MyoSuite's myoLegWalk-v0, with actions in [0, 1]. Remove the wrapper.")
        joints = np.array([[model.joint(f"{name}_{side}").id for name in _JOINTS] for side in _SIDES])
        self._angle_indices = model.jnt_qposadr[joints]
        self._rate_indices = model.jnt_dofadr[joints]
        self._feet = np.array([model.body(f"talus_{side}").id for side in _SIDES])
        self._pelvis = model.body("pelvis").id
        self._root = model.joint("root").bodyid[0]
        muscles = [model.actuator(index).name for index in range(model.nu)]
        self._twins = np.array([muscles.index(name[:-1] + ("l" if name.endswith("r") else "r")) for name in muscles])
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._observe().shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        return self._observe(), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        excitations = np.asarray(action) ** 3
        if self._is_mirrored():
            excitations = excitations[self._twins]
        _, reward, terminated, truncated, info = self.env.step(excitations)
        return self._observe(), reward, terminated, truncated, info

    def _half_cycles(self) -> float:
        return 2 * self._task.steps / self._task.hip_period

    def _is_mirrored(self) -> bool:
        return self._half_cycles() % 2 >= 1

    def _observe(self) -> np.ndarray:
        data = self._task.data
        rotation = data.xmat[self._root].reshape(3, 3)
        velocity = data.qvel[:3]
        spin = data.qvel[3:6]  # In the body's frame.
        feet = data.xpos[self._feet] - data.xpos[self._pelvis]
        torques = data.qfrc_actuator[self._rate_indices]
        legs = np.hstack([data.qpos[self._angle_indices], data.qvel[self._rate_indices], torques])
        if self._is_mirrored():
            rotation = _WORLD_MIRROR[:, None] * rotation * _BODY_MIRROR
            velocity = velocity * _WORLD_MIRROR
            spin = -spin * _BODY_MIRROR  # A mirror also reverses the sense of a rotation.
            feet = feet[::-1] * _WORLD_MIRROR
            legs = legs[::-1]
        phase = math.pi * (self._half_cycles() % 1)
        height = data.xpos[self._pelvis, 2]
        parts = ([math.cos(phase), math.sin(phase), height], rotation.ravel(), velocity, spin, feet.ravel(), legs.ravel())
        return np.concatenate(parts, dtype=np.float32)
