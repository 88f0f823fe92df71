"""Two tasks with sparse rewards: one where DQN needs parameter noise, and one where it needs prioritized replay."""

import argparse
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_ext import DQN, EvalCallback, evaluate, make_vec_env


class Chain(gym.Env):
    """From Osband et al. (2016). The near end of a line pays a trifle, and the far end 1. There are nine steps to spare."""

    def __init__(self, length: int = 60) -> None:
        self._length = length
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (length,)), gym.spaces.Discrete(2)

    def _observe(self) -> np.ndarray:
        return (np.arange(self._length) <= self._place).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._place, self._steps = 1, 0
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        self._place, self._steps = min(max(self._place + 2 * int(action) - 1, 0), self._length - 1), self._steps + 1
        is_at_goal = self._place == self._length - 1
        reward = 1.0 if is_at_goal else 0.001 * (self._place == 0)
        return self._observe(), reward, False, self._steps == self._length + 9, {"is_success": is_at_goal}


class Lock(gym.Env):
    """A code of bits. The whole pays 1, and a wrong first bit 0.3. It shows how many were entered, and if all were right."""

    def __init__(self, length: int = 11) -> None:
        self._length = length
        self.observation_space, self.action_space = gym.spaces.Discrete(2 * length + 2), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._steps, self._is_right = 0, True
        return 1, {}

    def step(self, action: Any) -> Any:
        self._is_right, self._steps = self._is_right and bool(action == self._steps % 2), self._steps + 1
        is_over = self._steps == self._length
        reward = float(is_over) if self._is_right else 0.3 * (self._steps == 1)
        return 2 * self._steps + self._is_right, reward, is_over, False, {"is_success": self._is_right}


SHARED = {"learning_starts": 1000, "double_q": True}
CHAIN = {"learning_rate": 5e-4, "target_update_interval": 500, "layer_norm": True, "exploration_final_eps": 0.3}
# All actions are random, as on the Blind Cliffwalk of Schaul et al. (2016), so both sides learn from like data.
LOCK = {"learning_rate": 5e-4, "gamma": 0.97, "train_freq": 16, "target_update_interval": 2000, "exploration_final_eps": 1.0}
# The env, its steps, the settings that all sides share, and each side's own.
TASKS: dict[str, tuple[type[gym.Env], int, dict[str, Any], dict[str, Any]]] = {
    "A chain of 60 states": (Chain, 30_000, CHAIN, {"Parameter noise": {"param_noise": True}, "Epsilon-greedy": {}}),
    "A lock of 11 bits": (Lock, 200_000, LOCK, {"Prioritized replay": {"prioritized_replay": True}, "Uniform replay": {}}),
}


def train(env: type[gym.Env], steps: int, seed: int, settings: dict[str, Any]) -> tuple[bool, float]:
    """Whether the final model succeeds, and the share of 20 evaluations along the way that did."""
    with tempfile.TemporaryDirectory() as folder:
        callback = EvalCallback(env, n_eval_episodes=1, eval_freq=steps // 20, log_path=folder, verbose=0)
        model = DQN("MlpPolicy", make_vec_env(env), seed=seed, **SHARED, **settings).learn(steps, callback)
    return evaluate(model, env, 20, seed=1_000_000).success_rate == 1, float(np.mean(callback.evaluations_successes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 11))
    seeds = parser.parse_args().seeds
    th.set_num_threads(1)
    print("| Task | Steps | DQN | Seeds that succeed at the end | Evaluations that succeed |\n" + "| --- " * 5 + "|")
    for name, (env, steps, settings, sides) in TASKS.items():
        for side, own in sides.items():
            final, shares = zip(*(train(env, steps, seed, settings | own) for seed in seeds), strict=True)
            cells = f"{sum(final)} of {len(final)} | {np.mean(shares):.0%}"
            print(f"| {name} | {steps:,} | {side} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
