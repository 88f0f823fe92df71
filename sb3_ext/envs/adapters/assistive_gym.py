"""Assistive Gym's envs as Gymnasium envs."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.foreign.proxies import ForeignSimulator
from sb3_ext.envs.foreign.sb3_ext_host.bullet import BulletTask
from sb3_ext.spaces.presence import STATS_KEY

_AGENTS = ("robot", "human")


class AssistiveGymEnv(gym.Env):
    """An Assistive Gym env, which has the old ``gym`` API, as a Gymnasium env.

    Observations and actions are flat, with the robot's entries first. ``info`` holds the lengths from which a Dual algorithm
    finds its agents. The reward is the one that the agents share, and ``info["is_success"]`` is the env's ``task_success``.

    :param env: The Assistive Gym env, in its flat form or in the co-op form that exchanges dicts.
    :param max_episode_steps: The time limit. The tasks end only by time, so every end is reported as a truncation.
    :param render_mode: ``"rgb_array"``, or ``"human"`` to open PyBullet's window.
    """

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, env: Any, max_episode_steps: int = 200, *, render_mode: str | None = "rgb_array") -> None:
        for name in ("observation_space", "action_space"):
            space = getattr(env, name, None)
            if not hasattr(space, "low"):
                raise TypeError(f"AssistiveGymEnv needs an env whose {name} is a flat Box, not {space!r}.")
        self.assistive_env = env
        self.max_episode_steps = max_episode_steps
        self.render_mode = render_mode
        self._task = env if isinstance(env, ForeignSimulator) else BulletTask(env)  # A host wraps its env itself.
        if render_mode == "human":
            self._task.open_window()
        # Assistive Gym returns float64 observations, whatever its spaces say.
        self.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
        self.action_space = spaces.Box(env.action_space.low, env.action_space.high, dtype=np.float32)
        self._lengths: dict[str, int] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        env = self.assistive_env
        self._task.seed(int(self.np_random.integers(2**31)))  # For each episode, so that a resumed run can replay it.
        obs = env.reset()
        if isinstance(obs, Mapping):
            self._lengths = {f"obs_{agent}_len": len(obs[agent]) for agent in _AGENTS}
            self._lengths |= {f"action_{agent}_len": getattr(env, f"action_space_{agent}").shape[0] for agent in _AGENTS}
        self._n_steps = 0
        self._impulse = 0.0
        return self._flat(obs), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._lengths:
            actions = dict(zip(_AGENTS, np.split(np.array(action), [self._lengths["action_robot_len"]]), strict=True))
            obs, rewards, dones, infos = self.assistive_env.step(actions)
            reward = rewards["robot"]  # Both agents get the same reward.
            done = dones["__all__"]
            info = infos["robot"]
        else:
            obs, reward, done, info = self.assistive_env.step(np.array(action))
        self._n_steps += 1
        self._impulse += float(info.get("total_force_on_human", 0.0))
        success = bool(info.get("task_success"))
        stats = {"task_success": float(success), "mean_force_on_human": self._impulse / self._n_steps}
        info = {**info, **self._lengths, "is_success": success, STATS_KEY: stats}
        return self._flat(obs), float(reward), False, bool(done) or self._n_steps >= self.max_episode_steps, info

    def _flat(self, obs: Any) -> np.ndarray:
        return np.array(np.concatenate([obs[agent] for agent in _AGENTS]) if self._lengths else obs, np.float64)

    def render(self) -> Any:
        return self._task.render() if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._task.close()
