"""Your own env, with a reward for each agent: a robot and a human meet halfway. Usage: robot_and_human.py [STEPS]"""

import sys
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext import AgentSpec, DualPPO, evaluate, make_vec_env


class Handover(gym.Env):
    """Two hands on a line. Both want them together, but the human would rather not move."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.hands = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.hands, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.hands = self.hands + 0.1 * action
        gap = float(abs(self.hands[0] - self.hands[1]))
        return self.hands, -gap, False, False, {"comfort": -gap - 0.5 * float(action[1] ** 2), "is_success": gap < 0.1}


def make_env() -> gym.Env:
    return gym.wrappers.TimeLimit(Handover(), 30)


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
agents = {"robot": AgentSpec(obs=":", action=[0]), "human": AgentSpec(obs=":", action=[1], reward="comfort")}
env = make_vec_env(make_env, n_envs=8, seed=0, normalize=True)
model = DualPPO("MlpPolicy", env, n_steps=256, agents=agents, seed=0).learn(steps, progress_bar=True)

result = evaluate(model, make_env, n_episodes=100, seed=100)
for name, mean_return in result.agent_rewards.items():
    print(f"{name}: mean return {mean_return:.2f}")
print(f"Success rate {result.success_rate:.0%}")
