"""Small envs for the pinned runs. Released files name them and replay them, so they must never change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 10
TWO_AGENTS = {"left": {"obs": "0:2", "action": "0:1"}, "right": {"obs": "2:4", "action": "1:2"}}


def box(size):
    return spaces.Box(-1, 1, (size,), np.float32)


def image(side):
    return spaces.Box(0, 255, (1, side, side), np.uint8)


class Noise(gym.Env):
    """Random observations and rewards in any spaces, with every kind of ``info`` that is logged."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = box(4) if observation_space is None else observation_space
        self.action_space = box(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        self.t += 1
        info = {"is_success": True, "height": 2.0, "speed": 3.0, "rooms": [1, 2], "episode_stats": {"force": 4.0}}
        return self._observe(), self.np_random.random(), False, self.t >= EPISODE_STEPS, info


class Reach(gym.Env):
    """A point that should move to a goal, for hindsight replay."""

    observation_space = spaces.Dict({"observation": box(1), "achieved_goal": box(1), "desired_goal": box(1)})
    action_space = box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(1, np.float32)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._observe(), {}

    def _observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)

    def step(self, action):
        self.position = np.clip(self.position + action / 4, -1, 1)
        return self._observe(), float(self.compute_reward(self.position, self.goal, {})), False, False, {}


def push(obs):
    """The policy of an option."""
    return np.ones(2, np.float32)


def is_positive(obs):
    """The aim of an option."""
    return obs[0] > 0


gym.register("release/Noise-v0", Noise, disable_env_checker=True)
gym.register("release/Choice-v0", Noise, disable_env_checker=True, kwargs={"action_space": spaces.Discrete(2)})
gym.register("release/Reach-v0", Reach, disable_env_checker=True, max_episode_steps=EPISODE_STEPS)
