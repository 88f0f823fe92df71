"""The interface of Obstacle Tower 4.1, on the old gym. Every other port is taken."""

import gym
import numpy as np
from gym import spaces


class UnityWorkerInUseException(Exception):
    pass


class ObstacleTowerEnv(gym.Env):
    def __init__(self, environment_filename=None, worker_id=0, retro=True, realtime_mode=False):
        if worker_id % 2:
            raise UnityWorkerInUseException(worker_id)
        assert (environment_filename, retro) == ("tower", False)
        self.observation_space = spaces.Tuple([spaces.Box(0, 1, (168, 168, 3)), spaces.Discrete(5), spaces.Box(0, 1e4, (1,))])
        self.action_space = spaces.MultiDiscrete([3, 3, 2, 3])

    def reset(self):
        self.t = 0
        return np.full((168, 168, 3), 0.5, np.float32), np.int64(1), np.float32(3000), 0

    def step(self, action):
        t, obs = self.t + 1, self.reset()
        self.t = t
        return obs, 1.0, t == 7, {"brain_info": object(), "current_floor": t // 2}
