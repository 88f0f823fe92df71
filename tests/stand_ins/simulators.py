"""Small envs for another Python to host, on whichever of gym and Gymnasium it has. All here must run on Python 3.7."""

import ctypes
import os
import random
import sys
import time

import numpy as np

try:
    import gymnasium as gym
except ImportError:
    import gym

IS_OLD = gym.__name__ == "gym"


class Drift(gym.Env):
    """Its noise comes from its own generator and both global ones, and it counts its episodes."""

    metadata = {"render_modes": ["rgb_array"], "render.modes": ["rgb_array"], "video.frames_per_second": 5}  # noqa: RUF012

    def __init__(self, fault=None, render_mode=None):
        self.observation_space, self.action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(2)
        self.fault, self.render_mode, self.gain, self.episodes, self.handle = fault, render_mode, 1.0, 0, object()
        self.visits = np.zeros(2)
        self.visits_of_action_1 = self.visits[1:]
        self.seed()
        assert fault != "build", "no licence"
        ctypes.CDLL(None).puts(b"A simulator's banner")

    def seed(self, seed=None):
        self.generator = np.random.RandomState(seed)

    def _observe(self):
        history = self.episodes + self.visits_of_action_1[0]
        return np.float32([self.generator.normal(), np.random.normal(), random.random(), history / 10])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
            self.episodes = self.visits[:] = 0
        self.episodes += 1
        return self._observe() if IS_OLD else (self._observe(), {"options": options})

    def step(self, action):
        if self.fault == "raise":
            raise KeyError("no such joint")
        if self.fault == "exit":
            os._exit(7)
        if self.fault == "hang":
            time.sleep(60)
        self.visits[action] += 1
        info = {"contact": {"body": self.handle}} if self.fault == "info" else {}
        ends = (False,) if IS_OLD else (False, False)
        return (self._observe(), self.gain * (1 + action), *ends, info)

    def render(self, mode="rgb_array"):
        return np.full((16, 16, 3), 200, np.uint8) if mode == "rgb_array" else None

    def echo(self, value):
        return value

    def surroundings(self):
        return {"pid": os.getpid(), "path": sys.path, "executable": sys.executable}

    def spaces(self):
        return all_spaces(gym.spaces)


class Unseeded(Drift):
    def seed(self):
        self.generator = np.random.RandomState()

    def reset(self):
        return super().reset()


def all_spaces(spaces):
    """Those of the old gym, and with Gymnasium the newer ones too."""
    box = spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))
    nested = spaces.Dict([("z", spaces.Box(0, 255, (2, 2, 3), np.uint8)), ("a", spaces.Tuple([box, spaces.Discrete(3)]))])
    found = [nested, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)]
    if hasattr(spaces, "OneOf"):
        found += [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[1, 2]), spaces.MultiBinary([2, 3])]
        found += [spaces.Text(5, min_length=2, charset="abc"), spaces.Sequence(box, stack=True), spaces.Graph(box, None)]
        found += [spaces.OneOf([box, spaces.Discrete(2)])]
    return found


gym.register("Drift-v0", entry_point=Drift, max_episode_steps=7)
gym.register("Unseeded-v0", entry_point=Unseeded)
