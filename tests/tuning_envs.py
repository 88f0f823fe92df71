"""Envs that a study's workers register, through --gym-packages."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Level(gym.Env):
    """Pays `level` at each step, so that a trial's score is known. With `fault`, it fails where `level` is negative."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, level=0.0, fault=None):
        self.level, self.fault = level, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.level
        if self.level < 0 and self.fault == "nan":
            reward = float("nan")
        elif self.level < 0 and self.fault == "raise" and not Path("repaired").exists():
            raise ValueError("The simulator is broken.")
        elif self.level < 0 and self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "wait" and not Path("repaired").exists():
            Path(f"waiting_{os.getpid()}").touch()
            deadline = time.monotonic() + 100
            while time.monotonic() < deadline and not Path("repaired").exists():
                time.sleep(0.1)
        return np.zeros(1, np.float32), reward, True, False, {}


gym.register("Level-v0", Level, disable_env_checker=True)


class Starts(Level):
    """Writes the seed of each seeded reset into a file that is named by `log`."""

    def __init__(self, log):
        super().__init__()
        self.log = Path(log)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            with self.log.open("a") as file:
                print(seed, file=file)
        return super().reset(seed=seed)


gym.register("Starts-v0", Starts, disable_env_checker=True)
gym.register("Broken-v0", Level, disable_env_checker=True, kwargs={"level": -1, "fault": "raise"})
gym.register("Dying-v0", Level, disable_env_checker=True, kwargs={"level": -1, "fault": "die"})


class Paced(Level):
    """A step takes `pause` seconds, and pays the more the quicker it is."""

    def __init__(self, pause):
        super().__init__(level=-pause)
        self.pause = pause

    def step(self, action):
        time.sleep(self.pause)
        return super().step(action)


gym.register("Paced-v0", Paced, disable_env_checker=True)
