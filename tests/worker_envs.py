"""Envs for the pool of workers. Nothing here imports torch."""

import ctypes
import os
import subprocess
import sys
import threading
import warnings

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """It reports on its process, and does one ``deed`` in each step, unless it is in the process ``spared``."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, deed=None, spared=None, level=0):
        self.deed = None if os.getpid() == spared else deed
        self.level = level
        if self.deed == "global build":
            self.level = np.random.random()
        if self.deed == "build":
            raise KeyError("no licence")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=2).astype(np.float32), {"options": options}

    def step(self, action):
        info = {"pid": os.getpid(), "action": action}
        if self.deed == "raise":
            raise ZeroDivisionError("the solver broke")
        if self.deed == "exit":
            os._exit(7)
        if self.deed == "hang":
            self.hang()
        if self.deed == "lock":
            info["handle"] = threading.Lock()
        if self.deed == "unpicklable":
            info["handle"] = CopiedButNeverPickled()
        if self.deed == "loop":
            info["itself"] = info
        if self.deed == "global":
            info["draw"] = np.random.random()
        if self.deed == "warn":
            warnings.warn("the floor is wet", RuntimeWarning, stacklevel=1)
        return self.np_random.normal(size=2).astype(np.float32), 1.0, False, False, info

    def hang(self):
        print("hanging", flush=True)
        ctypes.PyDLL(None).sleep(600)  # It keeps the GIL, as stuck native code may.

    def start_helper(self):
        self.helper = subprocess.Popen(["sleep", "600"])
        return self.helper.pid

    def scaled(self, factor, *, offset=0):
        return self.level * factor + offset


class CopiedButNeverPickled:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise RuntimeError("it belongs to the simulator")


class Reporting(gym.Wrapper):
    def modules(self):
        return set(sys.modules)

    def pid(self):
        return os.getpid()
