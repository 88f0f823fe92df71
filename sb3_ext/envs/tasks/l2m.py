"""The NeurIPS 2019 Learn to Move task, in which 22 muscles walk a skeleton along a field of target velocities."""

import math
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_ext.core.checks import check_count
from sb3_ext.envs.adapters.osim_compat import build_simulator

_N_FIELD_VALUES = 2 * 11 * 11
_N_MUSCLES = 22
_ON_TARGET = 0.3
# Each value's mean and standard deviation, estimated from ten episodes of random excitations, with the legs and the muscles
# pooled. In all ten the body falls backwards on locked knees, so signed values are instead centred on 0, with a deviation of
# at least 0.2.
_PELVIS = [(0.94, 0.12), *((0.0, spread) for spread in (0.8, 0.2, 1.1, 0.3, 0.9, 1.9, 0.6, 1.0))]
_LEG = [
    *[(0.0, 0.2), (0.0, 0.2), (0.36, 0.23)],  # Ground forces: forward, sideways and up.
    *((0.0, spread) for spread in (0.2, 0.6, 0.2, 0.6)),  # Angles: hip abduction, hip, knee and ankle.
    *((0.0, spread) for spread in (1.1, 1.4, 0.8, 1.7)),  # Their rates.
    *[(0.34, 0.2), (0.84, 0.27), (0.0, 0.9)] * 11,  # Each muscle's force, length and velocity.
]
_MEANS, _DEVIATIONS = np.array([*_PELVIS, *_LEG, *_LEG]).T


class L2M2019Env(gym.Env):
    """osim-rl's task as a Gymnasium env, with the id ``L2M2019-v0``. For a shaped reward, see ``L2MShapedReward``.

    An observation is the 97 values of the body, standardised, and the target velocity at the pelvis: forward and leftward.

    :param difficulty: osim-rl's level, from 0 to 3. Episodes are truncated after 1,000 simulator steps, or 2,500 at level 3.
    :param frame_skip: Simulator steps of 0.01 s for each action. Their rewards are summed.
    :param integrator_accuracy: The tolerance of OpenSim's integrator. A larger one runs faster, but 0.01 fails now and then.
    """

    def __init__(self, difficulty: int = 3, frame_skip: int = 4, integrator_accuracy: float = 5e-5) -> None:
        check_count("frame_skip", frame_skip)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(_MEANS) + 2,), np.float32)
        self.action_space = gym.spaces.Box(0, 1, (_N_MUSCLES,), np.float32)
        self.frame_skip = frame_skip
        self.simulator = build_simulator(difficulty, integrator_accuracy, lambda: self.np_random)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # As in a new simulator. The last episode's excitations would otherwise reach into this one's first step.
        self.simulator.osim_model.actuate(np.ones(_N_MUSCLES))
        self.simulator.reset(project=False)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        simulator = self.simulator
        native = 0.0
        shaped = 0.0
        for _ in range(self.frame_skip):
            _, reward, is_over, _ = simulator.step(action, project=False)
            native += float(reward)
            shaped += self._shaped_reward()
            if is_over:
                break
        has_fallen = simulator.is_done()
        is_late = simulator.osim_model.istep >= simulator.time_limit
        return self._observe(), native, bool(has_fallen), bool(is_late), {"shaped_reward": shaped}

    def _target_velocity(self, state: dict[str, Any]) -> np.ndarray:
        """The target velocity at the pelvis, in the ground plane, whose axes are OpenSim's x and -z."""
        x, _, z = state["body_pos"]["pelvis"]
        return self.simulator.vtgt.get_vtgt([x, -z]).ravel()

    def _shaped_reward(self) -> float:
        state = self.simulator.get_state_desc()
        along_x, _, along_z = state["body_vel"]["pelvis"]
        error = math.dist((along_x, -along_z), self._target_velocity(state))
        effort = sum(muscle["activation"] ** 2 for muscle in state["muscles"].values())
        return 10 - 3 * error - effort + 10 * (error < _ON_TARGET)

    def _observe(self) -> np.ndarray:
        state = self.simulator.get_state_desc()
        body = (np.array(self.simulator.get_observation()[_N_FIELD_VALUES:]) - _MEANS) / _DEVIATIONS
        # The yaw is not observed, so after a turn only a target in the pelvis's own frame tells where to go.
        x, y = self._target_velocity(state)
        yaw = state["joint_pos"]["ground_pelvis"][2]
        target = math.cos(yaw) * x + math.sin(yaw) * y, math.cos(yaw) * y - math.sin(yaw) * x
        return np.concatenate([body, target], dtype=np.float32)


class L2MShapedReward(gym.Wrapper):
    """Replace the reward of ``L2M2019-v0`` with a shaped one.

    Each simulator step pays ``10 - 3 e - sum(activation^2) + 10 [e < 0.3]``, where ``e`` is the distance between the pelvis's
    velocity and the target velocity. As ``make_vec_env``'s ``wrapper_class`` this wrapper lies outside the Monitor, so logs
    and scores keep the native reward.
    """

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = self.env.step(action)
        if "shaped_reward" not in info:
            raise ValueError("L2MShapedReward needs the info of L2M2019-v0. Remove the wrapper from this env.")
        return obs, info["shaped_reward"], terminated, truncated, info
