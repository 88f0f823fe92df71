"""ScratchAssist: a robot must reach and rub a spot on a seated person's arm."""

import math
import operator
from typing import Any, Literal, get_args

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from sb3_ext.core.errors import nearest_hint
from sb3_ext.envs.tasks.scratch_scene import LIMBS, N_JOINTS, TIME_STEP, scene_xml
from sb3_ext.spaces.agents import AgentSpec
from sb3_ext.spaces.presence import STATS_KEY

Form = Literal["cooperative", "static", "two_robots"]

SPOT_RADIUS = 0.035
"""Metres. A contact within this distance counts as on the spot."""
GENTLE_FORCE = 10.0
"""Newtons. Pressing harder does not count as rubbing, and is penalised."""
RUBBING_NEEDED = 0.1
"""Metres that the tool must slide on the spot for a success."""
JOINT_STEP = 0.1
"""An action of 1 sets a servo's target this many radians from where its joint is."""

_SUBSTEPS = 5
_LONGEST_STROKE = 0.01  # Sliding faster earns no more.
_RUBBING_PAY = 100.0
_FORCE_COST = 0.02
_ACTION_COST = 0.01
_FULL_TORQUES = np.array([16.0, 16.0, 8.0, 10.0, 3.0])  # Holding the arm out straight takes about 10 Nm at the shoulder.
_WEAKEST = 0.4
_ARM_POSES = np.radians([[25, 15, -25, 40, -30], [50, 35, 5, 80, 30]])
_ROBOT_POSES = np.radians([[-10, -100, 100, 20, -10], [10, -90, 115, 40, 10]])
_PERSON, _ROBOT = 1, 2  # Groups of geoms.
_N_ROBOT_OBSERVATIONS = 2 * N_JOINTS + 22
_N_HUMAN_OBSERVATIONS = 2 * N_JOINTS + 14


class _Itch:
    """The spot that one robot must rub, and its progress. Positions on the limb are in the limb's own frame."""

    def __init__(self, model: Any, data: Any, robot: int, limb: str, random: np.random.Generator) -> None:
        length, radius, middle, half_width = LIMBS[limb]
        angle = middle + random.uniform(-half_width, half_width)
        x = math.cos(angle)
        y = math.sin(angle)
        self._normal_on_limb = x, y, 0.0
        self.spot_on_limb = radius * x, radius * y, -length * random.uniform(0.3, 0.9)
        self.tool_geom = model.geom(f"tool{robot}").id
        self.limb_geom = model.geom(limb).id
        self._data = data
        self._limb = model.body(limb).id
        self._last_touch: list[float] | None = None
        self.rubbed = 0.0
        self.start_step()

    def on_limb(self, point: np.ndarray) -> list[float]:
        """A point of the world in the limb's frame. In plain floats, since it runs in every substep of a contact."""
        origin = self._data.xpos[self._limb].tolist()
        axes = self._data.xmat[self._limb].tolist()
        x, y, z = map(operator.sub, point.tolist(), origin)
        return [x * axes[axis] + y * axes[3 + axis] + z * axes[6 + axis] for axis in range(3)]

    def locate(self) -> None:
        """Update the world positions of the tool and the spot from the simulation."""
        axes = self._data.xmat[self._limb].reshape(3, 3)
        self.tool = self._data.geom_xpos[self.tool_geom].copy()
        self.spot = self._data.xpos[self._limb] + axes @ self.spot_on_limb
        self.normal = axes @ self._normal_on_limb
        self.gap = self.spot - self.tool
        self.gap_on_limb = self.gap @ axes

    def start_step(self) -> None:
        """Clear the forces and the stroke, which accumulate over a step's substeps."""
        self.force = self._unwelcome_force = self._stroke = self._hardest_press = 0.0

    def feel(self, on_spot: float, elsewhere: float) -> None:
        """Accumulate one substep's contact forces, and how far the tool slid on the spot."""
        self.force += (on_spot + elsewhere) / _SUBSTEPS
        self._unwelcome_force += (elsewhere + max(on_spot - GENTLE_FORCE, 0.0)) / _SUBSTEPS
        self._hardest_press = max(self._hardest_press, on_spot)
        touch = self.on_limb(self._data.geom_xpos[self.tool_geom]) if on_spot > 0 else None
        if touch is not None and self._last_touch is not None:
            x, y, along = map(operator.sub, touch, self._last_touch)
            # Only tangential motion is a stroke. Pressing in is not.
            around = y * self._normal_on_limb[0] - x * self._normal_on_limb[1]
            self._stroke += math.hypot(along, around)
        self._last_touch = touch

    def earn(self) -> float:
        """Count the step's rubbing, and return its reward without the cost of the action."""
        stroke = min(self._stroke, _LONGEST_STROKE) if self._hardest_press <= GENTLE_FORCE else 0.0
        self.rubbed += stroke
        return _RUBBING_PAY * stroke - math.sqrt(self.gap @ self.gap) - _FORCE_COST * self._unwelcome_force


class ScratchAssistEnv(gym.Env):
    """A robot arm must reach and rub a spot on a seated person's arm. The env publishes its agents as ``agent_specs``.

    Each entry of an action moves one joint's servo target, 20 times a second.

    :param form: With ``"cooperative"``, the agents ``robot`` and ``human`` share a reward. With ``"static"``, only the robot
        acts, and the person tries to hold still. With ``"two_robots"``, the person tries to hold still, and ``robot1`` and
        ``robot2`` each have their own spot and reward.
    """

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": round(1 / TIME_STEP / _SUBSTEPS)}  # noqa: RUF012

    def __init__(
        self, form: Form = "cooperative", render_mode: str | None = None, width: int = 480, height: int = 360
    ) -> None:
        if form not in get_args(Form):
            raise ValueError(f"ScratchAssist has no form {form!r}. {nearest_hint(form, get_args(Form))}")
        self.form = form
        self.render_mode = render_mode
        self._size = (width, height)
        self._renderer = None
        self._n_robots = 2 if form == "two_robots" else 1
        self.model = mujoco.MjModel.from_xml_string(scene_xml(self._n_robots))
        self.data = mujoco.MjData(self.model)
        self._groups = self.model.geom_group.tolist()
        self._bodies = self.model.geom_bodyid.tolist()
        self._wrench = np.zeros(6)
        self._elbow = self.model.body("forearm").id
        self._wrist = self.model.site("wrist").id
        self._last_body_of_first_robot = self._bodies[self.model.geom("tool0").id]
        sizes = {"robot1": _N_ROBOT_OBSERVATIONS, "robot2": _N_ROBOT_OBSERVATIONS}
        if form != "two_robots":
            sizes = {"robot": _N_ROBOT_OBSERVATIONS} | ({"human": _N_HUMAN_OBSERVATIONS} if form == "cooperative" else {})
        ends = np.cumsum(list(sizes.values())).tolist()
        self.agent_specs = {
            name: AgentSpec(
                slice(end - size, end),
                slice(n * N_JOINTS, (n + 1) * N_JOINTS),
                f"reward_{name}" if form == "two_robots" else None,
            )
            for n, ((name, size), end) in enumerate(zip(sizes.items(), ends, strict=True))
        }
        self.observation_space = spaces.Box(-np.inf, np.inf, (ends[-1],), np.float64)
        self.action_space = spaces.Box(-1, 1, (N_JOINTS * len(sizes),), np.float32)
        robots = np.arange(N_JOINTS, self.model.nu)
        arm = np.arange(N_JOINTS)
        self._driven = np.concatenate([robots, arm]) if form == "cooperative" else robots

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        model = self.model
        data = self.data
        random = self.np_random
        self.strength = random.uniform(_WEAKEST, 1.0)
        model.jnt_actfrcrange[:N_JOINTS] = np.outer(self.strength * _FULL_TORQUES, [-1, 1])
        while True:
            mujoco.mj_resetData(model, data)
            data.qpos = np.concatenate([random.uniform(*poses) for poses in (_ARM_POSES, *[_ROBOT_POSES] * self._n_robots)])
            data.ctrl = data.qpos
            mujoco.mj_forward(model, data)
            if not data.ncon:
                break
        limbs = ["forearm", "upper_arm"] if self._n_robots == 2 else [list(LIMBS)[random.integers(len(LIMBS))]]
        self._itches = [_Itch(model, data, robot, limb, random) for robot, limb in enumerate(limbs)]
        self._n_steps = 0
        self._impulse = 0.0
        self._peak_force = 0.0
        for itch in self._itches:
            itch.locate()
        return self._observe(0.0), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != self.action_space.shape or math.isnan(np.sum(action)):
            raise ValueError(f"An action must be numbers in the shape {self.action_space.shape}, not {action!r}.")
        action = np.minimum(np.maximum(action, -1.0), 1.0)
        self._set_targets(action)
        force = self._simulate()
        self._n_steps += 1
        self._impulse += force
        efforts = np.square(action).reshape(self._n_robots, -1).sum(axis=1).tolist()
        rewards = [itch.earn() - _ACTION_COST * effort for itch, effort in zip(self._itches, efforts, strict=True)]
        info: dict[str, Any] = {
            "is_success": all(itch.rubbed >= RUBBING_NEEDED for itch in self._itches),
            "total_force_on_human": force,
            STATS_KEY: {"mean_force_on_human": self._impulse / self._n_steps, "peak_force_on_human": self._peak_force},
        }
        if self._n_robots == 2:
            info["reward_robot1"], info["reward_robot2"] = rewards
        return self._observe(force), sum(rewards) / len(rewards), False, False, info

    def _set_targets(self, action: np.ndarray) -> None:
        self.data.ctrl[self._driven] = self.data.qpos[self._driven] + JOINT_STEP * action

    def _simulate(self) -> float:
        """Run the substeps, and return the mean force on the person.

        Forces are measured at every substep. Otherwise policies learn to hit the person between measurements.
        """
        for itch in self._itches:
            itch.start_step()
        for _ in range(_SUBSTEPS):
            mujoco.mj_step(self.model, self.data)
            forces = self._contact_forces()
            for itch, own in zip(self._itches, forces, strict=True):
                itch.feel(*own)
            self._peak_force = max(self._peak_force, sum(map(sum, forces)))
        for itch in self._itches:
            itch.locate()
        return sum(itch.force for itch in self._itches)

    def _contact_forces(self) -> list[list[float]]:
        """Each robot's normal force on the person: on its spot, and elsewhere."""
        forces = [[0.0, 0.0] for _ in self._itches]
        if not self.data.ncon:
            return forces
        contacts = self.data.contact
        for index, geoms in enumerate(contacts.geom.tolist()):
            person, robot = sorted(geoms, key=self._groups.__getitem__)
            if (self._groups[person], self._groups[robot]) != (_PERSON, _ROBOT):
                continue
            whose = self._bodies[robot] > self._last_body_of_first_robot
            itch = self._itches[whose]
            is_on_limb = (robot, person) == (itch.tool_geom, itch.limb_geom)
            is_on_spot = is_on_limb and math.dist(itch.on_limb(contacts.pos[index]), itch.spot_on_limb) <= SPOT_RADIUS
            mujoco.mj_contactForce(self.model, self.data, index, self._wrench)
            forces[whose][not is_on_spot] += self._wrench.item(0)
        return forces

    def _observe(self, force: float) -> np.ndarray:
        angles = self.data.qpos
        speeds = self.data.qvel
        parts: list[Any] = []
        for robot, itch in enumerate(self._itches, start=1):
            joints = slice(robot * N_JOINTS, (robot + 1) * N_JOINTS)
            about_spot = itch.spot, itch.normal, itch.gap, itch.gap_on_limb
            parts += (
                angles[joints],
                speeds[joints],
                *about_spot,
                itch.tool,
                self.data.xpos[self._elbow],
                self.data.site_xpos[self._wrist],
            )
            parts.append((itch.force,))
        if self.form == "cooperative":
            parts += angles[:N_JOINTS], speeds[:N_JOINTS], *about_spot, (force, self.strength)
        return np.concatenate(parts)

    def render(self) -> Any:
        if self._renderer is None:
            from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

            self.model.vis.global_.offwidth, self.model.vis.global_.offheight = self._size
            self._renderer = MujocoRenderer(self.model, self.data, None, *self._size, camera_name="front")  # type: ignore[assignment]
        for robot, itch in enumerate(self._itches):
            self.data.site(f"spot{robot}").xpos = itch.spot - 0.012 * itch.normal  # A cap that stands out of the skin.
        return self._renderer.render(self.render_mode)  # type: ignore[attr-defined]

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None
