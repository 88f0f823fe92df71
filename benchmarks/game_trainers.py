"""The models that ``game_speed.py`` times, on envs that cost almost nothing."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from pettingzoo import ParallelEnv
from sb3_contrib import MaskablePPO
from stable_baselines3.common import env_util

import sb3_ext

OBSERVATIONS = spaces.Box(-1, 1, (16,))
ACTIONS = spaces.Discrete(8)
EPISODE_STEPS = 64
ROLLOUT = 2048
TABLE = np.random.default_rng(0).uniform(-1, 1, (1024, 16)).astype(np.float32)


class Masked(gym.Env):
    observation_space = OBSERVATIONS
    action_space = ACTIONS

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        self.n_steps = 0
        return TABLE[0], {}

    def action_masks(self) -> np.ndarray:
        return TABLE[self.n_steps, :8] >= min(TABLE[self.n_steps, 0], 0)

    def step(self, action: int) -> tuple:
        self.n_steps += 1
        return TABLE[self.n_steps], float(action), self.n_steps == EPISODE_STEPS, False, {}


class Crowd(ParallelEnv):
    render_mode = None

    def __init__(self, n_agents: int) -> None:
        self.metadata = {"name": "crowd"}
        self.possible_agents = [f"agent_{index}" for index in range(n_agents)]

    def observation_space(self, agent: str) -> spaces.Space:
        return OBSERVATIONS

    def action_space(self, agent: str) -> spaces.Space:
        return ACTIONS

    def _observations(self) -> dict:
        return dict(zip(self.possible_agents, TABLE[self.n_steps :], strict=False))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple:
        self.agents = list(self.possible_agents)
        self.n_steps = 0
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> tuple:
        agents = self.agents
        self.n_steps += 1
        is_over = self.n_steps == EPISODE_STEPS
        self.agents = [] if is_over else agents
        rewards = {agent: float(action) for agent, action in actions.items()}
        flags = dict.fromkeys(agents, is_over), dict.fromkeys(agents, False)
        return self._observations(), rewards, *flags, {agent: {} for agent in agents}


def maskable(n_envs: int) -> MaskablePPO:
    return MaskablePPO("MlpPolicy", env_util.make_vec_env(Masked, n_envs), n_steps=ROLLOUT // n_envs, device="cpu")


def masked(n_envs: int) -> sb3_ext.PPO:
    return sb3_ext.PPO("MlpPolicy", sb3_ext.make_vec_env(Masked, n_envs), n_steps=ROLLOUT // n_envs, action_masks=True)


def supersuit(n_envs: int, n_agents: int, **settings: Any) -> sb3.PPO:
    import supersuit as ss

    env = ss.concat_vec_envs_v1(ss.pettingzoo_env_to_vec_env_v1(Crowd(n_agents)), n_envs, base_class="stable_baselines3")
    return sb3.PPO("MlpPolicy", env, device="cpu", **settings)


def shared(n_envs: int, n_agents: int, **settings: Any) -> sb3_ext.DualPPO:
    env = sb3_ext.make_vec_env(partial(Crowd, n_agents), n_envs)
    return sb3_ext.DualPPO("MlpPolicy", env, shared_weights=True, **settings)


def with_partners(n_envs: int, n_partners: int) -> sb3_ext.DualPPO:
    def team(**options: Any) -> sb3_ext.DualPPO:
        env = sb3_ext.make_vec_env(partial(Crowd, 2), n_envs)
        return sb3_ext.DualPPO("MlpPolicy", env, n_steps=ROLLOUT // n_envs, **options)

    partners = [team(seed=seed) for seed in range(n_partners)]
    return team(partners={"agent_1": partners if n_partners > 1 else partners[0]})
