"""ScratchAssist: a robot must reach and rub a spot on a seated person's arm."""

import math
from typing import Any, Literal, get_args

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from sb3_ext.base.agents import AgentSpec
from sb3_ext.base.errors import nearest_hint
from sb3_ext.base.presence import STATS_KEY
from sb3_ext.envs.assistive.scene import LIMBS, N_JOINTS, TIME_STEP, scene_xml

Form = Literal["cooperative", "static", "two_robots"]

SPOT_RADIUS = 0.035
"""Metres. Contact within it is on the spot."""
GENTLE_FORCE = 10.0
"""Newtons. Pressing harder is no rubbing, and is penalised."""
RUBBING_NEEDED = 0.1
"""Metres that the tool must slide on the spot."""

_SUBSTEPS = 5
_JOINT_STEP = 0.1  # An action of 1 sets a servo's target this many radians from where its joint is.
_LONGEST_STROKE = 0.01  # Sliding faster earns no more.
_RUBBING_PAY, _FORCE_COST, _ACTION_COST = 100.0, 0.02, 0.01
_FULL_TORQUES = np.array([16.0, 16.0, 8.0, 10.0, 3.0])  # Holding the arm out straight takes about 10 Nm at the shoulder.
_WEAKEST = 0.4
_ARM_POSES = np.radians([[25, 15, -25, 40, -30], [50, 35, 5, 80, 30]])
_ROBOT_POSES = np.radians([[-10, -100, 100, 20, -10], [10, -90, 115, 40, 10]])
_PERSON, _ROBOT = 1, 2  # Groups of geoms.
_N_ROBOT_OBSERVATIONS, _N_HUMAN_OBSERVATIONS = 2 * N_JOINTS + 22, 2 * N_JOINTS + 14


class _Itch:
    """One robot's spot, and how its rubbing goes. Positions on the limb are in the limb's own frame."""

    def __init__(self, model: Any, data: Any, robot: int, limb: str, random: np.random.Generator) -> None:
        length, radius, middle, half_width = LIMBS[limb]
        angle = middle + random.uniform(-half_width, half_width)
        self._normal_on_limb = np.array([math.cos(angle), math.sin(angle), 0.0])
        self._spot_on_limb = radius * self._normal_on_limb - [0, 0, length * random.uniform(0.3, 0.9)]
        self.tool_geom, self.limb_geom = model.geom(f"tool{robot}").id, model.geom(limb).id
        self.tool, self._origin, self._axes = (
            data.geom_xpos[self.tool_geom],
            data.body(limb).xpos,
            data.body(limb).xmat.reshape(3, 3),
        )
        self._last_touch: np.ndarray | None = None
        self.rubbed = self.force_on_spot = self.force_elsewhere = 0.0

    def locate(self) -> None:
        """Follow the limb."""
        self.spot, self.normal = self._origin + self._axes @ self._spot_on_limb, self._axes @ self._normal_on_limb
        self.gap = self.spot - self.tool
        self.gap_on_limb = self.gap @ self._axes

    def earn(self) -> float:
        """The reward for the step that has just been felt, without the cost of the action."""
        is_rubbing = 0 < self.force_on_spot <= GENTLE_FORCE
        stroke = 0.0
        if is_rubbing and self._last_touch is not None:
            moved = self.gap_on_limb - self._last_touch
            stroke = min(math.sqrt(max(moved @ moved - (moved @ self._normal_on_limb) ** 2, 0.0)), _LONGEST_STROKE)
        self._last_touch = self.gap_on_limb if is_rubbing else None
        self.rubbed += stroke
        unwelcome_force = self.force_elsewhere + max(self.force_on_spot - GENTLE_FORCE, 0.0)
        return _RUBBING_PAY * stroke - math.sqrt(self.gap @ self.gap) - _FORCE_COST * unwelcome_force


class ScratchAssistEnv(gym.Env):
    """Each action moves a joint's servo target, 20 times a second. The env publishes its agents.

    :param form: ``"cooperative"``: the agents ``robot`` and ``human`` share a reward. ``"static"``: the person only
        tries to hold still. ``"two_robots"``: so does this one, and ``robot1`` and ``robot2`` each have a spot and a reward.
    """

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": round(1 / TIME_STEP / _SUBSTEPS)}  # noqa: RUF012

    def __init__(
        self, form: Form = "cooperative", render_mode: str | None = None, width: int = 480, height: int = 360
    ) -> None:
        if form not in get_args(Form):
            raise ValueError(f"ScratchAssist has no form {form!r}. {nearest_hint(form, get_args(Form))}")
        self.form, self.render_mode, self._size, self._renderer = form, render_mode, (width, height), None
        self._n_robots = 2 if form == "two_robots" else 1
        self.model = mujoco.MjModel.from_xml_string(scene_xml(self._n_robots))
        self.data = mujoco.MjData(self.model)
        self._groups, self._bodies, self._wrench = self.model.geom_group.tolist(), self.model.geom_bodyid.tolist(), np.zeros(6)
        self._landmarks = self.data.body("forearm").xpos, self.data.site("wrist").xpos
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
        robots, arm = np.arange(N_JOINTS, self.model.nu), np.arange(N_JOINTS)
        self._driven = np.concatenate([robots, arm]) if form == "cooperative" else robots

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        model, data, random = self.model, self.data, self.np_random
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
        self._n_steps, self._impulse, self._peak_force = 0, 0.0, 0.0
        return self._observe(self._feel()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != self.action_space.shape:
            raise ValueError(f"An action must have the shape {self.action_space.shape}, not {np.shape(action)}.")
        action = np.minimum(np.maximum(action, -1.0), 1.0)
        self.data.ctrl[self._driven] = self.data.qpos[self._driven] + _JOINT_STEP * action
        mujoco.mj_step(self.model, self.data, _SUBSTEPS)
        force = self._feel()
        self._n_steps, self._impulse, self._peak_force = self._n_steps + 1, self._impulse + force, max(self._peak_force, force)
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

    def _feel(self) -> float:
        """Sort the robots' contacts with the person into those on a spot and the rest, and return their normal force."""
        for itch in self._itches:
            itch.locate()
            itch.force_on_spot = itch.force_elsewhere = 0.0
        contacts: Any = self.data.contact if self.data.ncon else None
        for index, geoms in enumerate(() if contacts is None else contacts.geom.tolist()):
            person, robot = sorted(geoms, key=self._groups.__getitem__)
            if (self._groups[person], self._groups[robot]) != (_PERSON, _ROBOT):
                continue
            itch = self._itches[self._bodies[robot] > self._last_body_of_first_robot]
            mujoco.mj_contactForce(self.model, self.data, index, self._wrench)
            if (robot, person) == (itch.tool_geom, itch.limb_geom) and math.dist(
                contacts.pos[index], itch.spot
            ) <= SPOT_RADIUS:
                itch.force_on_spot += self._wrench.item(0)
            else:
                itch.force_elsewhere += self._wrench.item(0)
        return sum(itch.force_on_spot + itch.force_elsewhere for itch in self._itches)

    def _observe(self, force: float) -> np.ndarray:
        angles, speeds, parts = self.data.qpos, self.data.qvel, list[Any]()
        for robot, itch in enumerate(self._itches, start=1):
            joints = slice(robot * N_JOINTS, (robot + 1) * N_JOINTS)
            about_spot = itch.spot, itch.normal, itch.gap, itch.gap_on_limb
            parts += angles[joints], speeds[joints], *about_spot, itch.tool, *self._landmarks
            parts.append((itch.force_on_spot + itch.force_elsewhere,))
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
