"""Small envs with masks and turns, which note what was done to them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from sb3_ext.spaces.masks import choice_counts


def random_mask(rng, action_space):
    """About half of each part's choices, and at least one."""
    parts = [rng.random(count) < 0.5 for count in choice_counts(action_space)]
    for part in parts:
        part[rng.integers(len(part))] = True
    return np.concatenate(parts).astype(np.int8)


def check_legal(mask, action_space, action):
    starts = np.cumsum([0, *choice_counts(action_space)[:-1]])
    choices = np.ravel(action - getattr(action_space, "start", 0)).astype(int)
    assert mask[starts + choices].all(), f"{action} is illegal under {mask}"


class Masked(gym.Env):
    """It fails on an illegal action. High choices pay best. Episodes terminate or are cut short, at random."""

    def __init__(self, source="method", action_space=None):
        self.source = source
        self.action_space = action_space or spaces.Discrete(5)
        self.observation_space = spaces.Box(-5, 5, (3,))
        if source == "observation":
            flags = spaces.Box(0, 1, (sum(choice_counts(self.action_space)),), np.int8)
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=flags)
        if source == "method":
            self.action_masks = self.newest_mask

    def newest_mask(self):
        return self.mask

    def observe(self):
        self.mask = random_mask(self.np_random, self.action_space)
        obs = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        if self.source == "observation":
            return {"observation": obs, "action_mask": self.mask}, {}
        return obs, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        check_legal(self.mask, self.action_space, action)
        luck = self.np_random.random()
        obs, info = self.observe()
        return obs, float(np.sum(action)) / 4, luck < 0.1, luck > 0.9, info


class MaskedTeam(ParallelEnv):
    """`Masked` for agents that move at once."""

    render_mode = None

    def __init__(self, source="observation", action_spaces=None):
        self.metadata = {"name": "masked_team"}
        action_spaces = action_spaces or {"a": spaces.Discrete(4), "b": spaces.Discrete(4)}
        self.possible_agents = list(action_spaces)
        self.parts = {agent: Masked(source, space) for agent, space in action_spaces.items()}

    def observation_space(self, agent):
        return self.parts[agent].observation_space

    def action_space(self, agent):
        return self.parts[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.n_steps = 0
        seeds = {agent: None if seed is None else seed + 1000 * index for index, agent in enumerate(self.agents)}
        results = {agent: part.reset(seed=seeds[agent]) for agent, part in self.parts.items()}
        return tuple({agent: result[field] for agent, result in results.items()} for field in range(2))

    def step(self, actions):
        results = {agent: part.step(actions[agent]) for agent, part in self.parts.items()}
        obs, rewards, _, _, infos = ({agent: result[field] for agent, result in results.items()} for field in range(5))
        self.n_steps += 1
        is_over = self.n_steps == 7
        self.agents = [] if is_over else self.agents
        return obs, rewards, dict.fromkeys(obs, False), dict.fromkeys(obs, is_over), infos


class Melee(AECEnv):
    """Turns in any order, rewards for anyone after each move, and agents that leave early by termination or truncation.

    An observation holds the number of moves made so far in all episodes, so it identifies a move.
    """

    render_mode = None

    def __init__(self, n_agents=3, leaving=0.04, mask_in="info"):
        super().__init__()
        self.possible_agents = [f"p{index}" for index in range(n_agents)]
        self.metadata = {"name": "melee", "is_parallelizable": False}
        self.leaving = leaving
        self.mask_in = mask_in
        self.n_moves = 0
        self.rng = np.random.default_rng()
        self._actions = spaces.Discrete(4)
        self._observations = spaces.Box(-np.inf, np.inf, (2,))
        if mask_in == "observation":
            self._observations = spaces.Dict(observation=self._observations, action_mask=spaces.Box(0, 1, (4,), np.int8))

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions

    def observe(self, agent):
        obs = np.array([self.n_moves / 64, self.possible_agents.index(agent)], np.float32)
        return {"observation": obs, "action_mask": self.mask} if self.mask_in == "observation" else obs

    def state(self):
        return np.float32([self.n_moves / 64, len(self.agents)])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
            self.n_moves = 0
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self._skip_agent_selection = None
        self._pass_turn(self.agents)

    def _pass_turn(self, candidates):
        self.mask = random_mask(self.rng, self._actions)
        self.infos = {agent: {"action_mask": self.mask} if self.mask_in == "info" else {} for agent in self.agents}
        if candidates:
            self.agent_selection = candidates[self.rng.integers(len(candidates))]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        check_legal(self.mask, self._actions, action)
        self.n_moves += 1
        self._cumulative_rewards[mover] = 0.0
        is_over = self.rng.random() < 0.08
        for agent in self.agents:
            self.rewards[agent] = float(self.rng.normal() + (agent == mover) * action)
            if is_over or self.rng.random() < self.leaving:
                kind = self.rng.integers(3)
                self.terminations[agent] = bool(kind != 0)
                self.truncations[agent] = bool(kind != 1)
        self._accumulate_rewards()
        self._pass_turn([agent for agent in self.agents if not (self.terminations[agent] or self.truncations[agent])])
        self._deads_step_first()


class Crowd(ParallelEnv):
    """Any number of agents, whose spaces do not depend on it. Each is paid for naming the sign of its first number."""

    render_mode = None

    def __init__(self, n_agents=3, n_steps=5, others=()):
        self.metadata = {"name": "crowd"}
        self.possible_agents = [*(f"agent_{index}" for index in range(n_agents)), *others]
        self.n_steps = n_steps
        self.rng = np.random.default_rng()
        self._observations = spaces.Box(-10, 10, (2,))
        self._actions = spaces.Discrete(2)

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions

    def _observe(self):
        self.shown = self.rng.normal(size=(len(self.possible_agents), 2)).astype(np.float32)
        return dict(zip(self.possible_agents, self.shown, strict=True))

    def state(self):
        return np.full((12, 12, 3), 255 * (self.shown[0, 0] > 0), np.uint8)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.step_count = 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents = self.possible_agents
        rewards = {agent: float(actions[agent] == (row[0] > 0)) for agent, row in zip(agents, self.shown, strict=True)}
        self.step_count += 1
        is_over = self.step_count == self.n_steps
        self.agents = [] if is_over else self.agents
        return self._observe(), rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, is_over), {}


class Duel(Crowd):
    """Two agents name a number three times, and each time the higher one takes a point from the other. It notes them all."""

    def __init__(self):
        super().__init__(2, 3)
        self._actions = spaces.Discrete(4)
        self.episodes = []

    def reset(self, seed=None, options=None):
        self.episodes.append([])
        return super().reset(seed, options)

    def step(self, actions):
        first, second = (int(actions[agent]) for agent in self.possible_agents)
        self.episodes[-1].append((first, second))
        obs, _, terminations, truncations, infos = super().step(actions)
        point = float(np.sign(first - second))
        return obs, {"agent_0": point, "agent_1": -point}, terminations, truncations, infos


def always_one(obs):
    return 1


def always_three(obs):
    return 3
