"""Small envs whose right answers can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

TWO_AGENTS = {"left": {"obs": "0:2", "action": "0:1"}, "right": {"obs": "2:4", "action": "1:2"}}


def box(*shape, bound=1.0):
    return spaces.Box(-bound, bound, shape, np.float32)


class NoiseEnv(gym.Env):
    """Random observations and rewards in any spaces. It checks every action, and ends by chance or by time."""

    def __init__(self, observation_space=None, action_space=None, time_limit=7, end_chance=0.1, info=None):
        self.observation_space = box(4) if observation_space is None else observation_space
        self.action_space = box(2) if action_space is None else action_space
        self.time_limit, self.end_chance, self.info = time_limit, end_chance, info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.t += 1
        terminated = self.np_random.random() < self.end_chance
        return self._observe(), self.np_random.normal(), terminated, self.t >= self.time_limit, dict(self.info)


class TwoRobots(gym.Env):
    """The ``dual_robots`` protocol. Each robot should copy its first observation, and the second earns 100 times more."""

    def __init__(self, length=10, info=None):
        self.observation_space, self.action_space = box(4), box(2)
        self.length = length
        self.info = {"dual_robots": True, "obs_robot_len": 4, "action_robot_len": 2} if info is None else info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def _observe(self):
        self.obs = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.obs

    def step(self, action):
        self.t += 1
        first, second = -np.abs(action - self.obs[[0, 2]]).astype(float)
        info = {**self.info, "reward_robot1": first, "reward_robot2": 100 * second}
        return self._observe(), first + second, False, self.t >= self.length, info


class Signs(NoiseEnv):
    """The action should say whether the first observation is positive."""

    def __init__(self):
        super().__init__(action_space=gym.spaces.Discrete(2), time_limit=10, end_chance=0)

    def _observe(self):
        self.obs = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.obs

    def step(self, action):
        reward = 1.0 if action == (self.obs[0] > 0) else -1.0
        obs, _, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info


class Clock(gym.Env):
    """Episodes of a set length. It observes the time, and pays 1 shared, 2 to "a" and 3 to "b" for each step."""

    def __init__(self, length=5, terminates=False, fault=None):
        self.observation_space, self.action_space = box(4, bound=np.inf), box(2)
        self.length, self.terminates, self.fault, self.total_steps = length, terminates, fault, 0

    def _observe(self):
        return np.array([self.t, 1, -self.t, 2], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        self.total_steps += 1
        done = self.t >= self.length
        result = {"obs": self._observe(), "reward": 1.0, "info": {"a": 2.0, "b": 3.0, "is_success": self.length > 3}}
        if self.fault is not None:
            self.fault(self.total_steps, result)
        return result["obs"], result["reward"], done and self.terminates, done and not self.terminates, result["info"]


class Fragile(Clock):
    """Its simulator fails on one step after it was built, by raising or through ``crash``."""

    def __init__(self, fatal_step, crash=None):
        super().__init__()
        self.fatal_step, self.crash = fatal_step, crash

    def step(self, action):
        if self.total_steps + 1 == self.fatal_step:
            if self.crash is not None:
                self.crash()
            raise FloatingPointError("the integrator failed")
        return super().step(action)


def clock_options():
    return {
        "three": {"policy": lambda _: np.ones(2), "max_steps": 3},
        "even": {"policy": lambda _: np.full(2, 0.5), "is_done": lambda obs: obs[0] % 2 == 0},
        "late": {"policy": lambda _: np.full(2, -7), "is_done": lambda obs: obs[0] > 8, "max_steps": 4, "min_steps": 3},
    }


CLOCK_AGENTS = {"a": {"obs": "0:2", "action": [0], "reward": "a"}, "b": {"obs": "2:4", "action": [1], "reward": "b"}}


class Shifts(ParallelEnv):
    """Agents who work set shifts of a six-step episode, and who observe 10 plus the time.

    ``shifts`` gives each its first step, the step after its last, whether it is then truncated, and its pay per step.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012
    render_mode = None

    def __init__(self, shifts=None, observation_spaces=None, action_spaces=None):
        self.shifts = shifts or {"early": (0, 3, False, 1.0), "late": (2, 6, True, 2.0), "tired": (0, 4, True, 4.0)}
        self.possible_agents = list(self.shifts)
        self.own_observation_spaces = observation_spaces or {}
        self.own_action_spaces = action_spaces or {}

    def observation_space(self, agent):
        return self.own_observation_spaces.get(agent, box(1, bound=100))

    def action_space(self, agent):
        return self.own_action_spaces.get(agent, spaces.Discrete(2))

    def _on_shift(self):
        return [agent for agent, (start, stop, *_) in self.shifts.items() if start <= self.t < stop]

    def _observe(self, agents):
        own = self.own_observation_spaces
        return {agent: own[agent].sample() if agent in own else np.array([10 + self.t], np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = self._on_shift()
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents, f"got actions for {list(actions)}, but {self.agents} are present"
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items()), actions
        self.t += 1
        self.agents = self._on_shift()
        involved = list(dict.fromkeys([*actions, *self.agents]))
        left = {agent: agent not in self.agents for agent in involved}
        return (
            self._observe(involved),
            {agent: self.shifts[agent][3] if agent in actions else 0.0 for agent in involved},
            {agent: left[agent] and not self.shifts[agent][2] for agent in involved},
            {agent: left[agent] and self.shifts[agent][2] for agent in involved},
            {agent: {} for agent in involved},
        )
