"""The interface of Assistive Gym 1.0's co-op envs, on the old gym."""

import gym
import numpy as np


class ScratchItchJacoHumanEnv(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Box(-1, 1, (5,)), gym.spaces.Box(-1, 1, (3,))
        self.action_space_robot, self.action_space_human = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (1,))

    def seed(self, seed=None):
        self.np_random, _ = gym.utils.seeding.np_random(seed)

    def reset(self):
        return {"robot": self.np_random.normal(size=3), "human": np.random.normal(size=2)}

    def step(self, action):
        assert (action["robot"].shape, action["human"].shape) == ((2,), (1,))
        info = {"total_force_on_human": np.float64(2), "task_success": 1}
        dones = dict.fromkeys(("robot", "human", "__all__"), False)
        return self.reset(), {"robot": 1.0, "human": 1.0}, dones, {"robot": info, "human": info}
