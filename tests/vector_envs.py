"""Vector envs whose every step says where it stands in a script, and the same envs one by one."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED]
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


def length_of(env, episode):
    return 1 + env % 3 + (env + 2 * episode) % 4


def is_cut(env, episode):
    """Whether a time limit ends the episode."""
    return (env + episode) % 2 == 0


def reward_of(env, time):
    return 1.0 + time + env % 5


def _spaces(as_dict, discrete):
    box = spaces.Box(-1e6, 1e6, (3,), np.float32)
    actions = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (2,), np.float32)
    return spaces.Dict(dict.fromkeys(GOAL_KEYS, box)) if as_dict else box, actions


class Script(gym.Env):
    """It observes its number, its episode and the time in that episode."""

    def __init__(self, index, as_dict=False, discrete=False):
        self.index, self.as_dict = index, as_dict
        self.observation_space, self.action_space = _spaces(as_dict, discrete)

    def _observe(self):
        obs = np.array([self.index, self.episode, self.time], np.float32)
        return {key: obs.copy() for key in GOAL_KEYS} if self.as_dict else obs

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else getattr(self, "episode", -1) + 1
        self.time = 0
        return self._observe(), {"began": self.episode}

    def step(self, action):
        self.time += 1
        done, cut = self.time == length_of(self.index, self.episode), is_cut(self.index, self.episode)
        info = {"time": self.time, "own": -float(self.time)} | ({"is_success": not cut} if done else {})
        return self._observe(), reward_of(self.index, self.time), done and not cut, done and cut, info

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)


class Scripts(VectorEnv):
    """All of them in arrays, which it overwrites in each step. Unless its autoreset is off, it ignores `reset_mask`."""

    def __init__(self, num_envs=5, mode=AutoresetMode.NEXT_STEP, torch=False, as_dict=False, discrete=False):
        self.num_envs, self.mode, self.torch, self.as_dict = num_envs, AutoresetMode(mode), torch, as_dict
        self.metadata = {"autoreset_mode": self.mode}
        self.single_observation_space, self.single_action_space = _spaces(as_dict, discrete)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = np.zeros((num_envs, 3), np.float32)
        self.state[:, 0], self.state[:, 1] = np.arange(num_envs), -1
        self.rewards = np.zeros(num_envs, np.float32)
        self.done = np.zeros(num_envs, bool)

    def _out(self, array):
        return th.from_numpy(array) if self.torch else array

    def _observe(self, state):
        return {key: self._out(state) for key in GOAL_KEYS} if self.as_dict else self._out(state)

    def _begin(self, mask):
        self.state[mask, 1] += 1
        self.state[mask, 2] = 0
        return {"began": self._out(self.state[:, 1]), "_began": self._out(mask.copy())}

    def reset(self, *, seed=None, options=None):
        mask = np.ones(self.num_envs, bool)
        if self.mode is AutoresetMode.DISABLED and options:
            mask = options["reset_mask"]
        if seed is not None:
            self.state[:, 1] = -1
        self.done[:] = False
        return self._observe(self.state), self._begin(mask)

    def step(self, actions):
        assert isinstance(actions, th.Tensor if self.torch else np.ndarray)
        assert self.action_space.contains(actions.numpy() if self.torch else actions)
        resets = self.done & (self.mode is AutoresetMode.NEXT_STEP)
        self.state[:, 2] += 1
        info = self._begin(resets)
        env, episode, time = self.state.T
        self.done[:] = time == length_of(env, episode)
        self.rewards[:] = np.where(resets, 1000, reward_of(env, time))  # Nobody may read a reset step's.
        cut = is_cut(env, episode)
        own = {"time": time.copy(), "own": -time, "is_success": ~cut, "_is_success": self.done}
        info |= {key: self._out(value) for key, value in own.items()}
        if self.mode is AutoresetMode.SAME_STEP and self.done.any():
            final = {"final_obs": self._observe(self.state.copy()), "final_info": {k: self._out(v) for k, v in own.items()}}
            info = final | self._begin(self.done) | {"time": info["time"] * 0 + self._out(time), "own": self._out(-time)}
        return (
            self._observe(self.state),
            self._out(self.rewards),
            self._out(self.done & ~cut),
            self._out(self.done & cut),
            info,
        )

    compute_reward = Script.compute_reward
