"""Two tasks that pay only at a goal: one where DQN needs parameter noise, and one where it needs prioritized replay."""

import argparse
from typing import Any

import gymnasium as gym
import torch as th

from sb3_ext import DQN, evaluate, make_vec_env


class GoalOnly(gym.Wrapper):
    """Pays 1 when the episode terminates, and nothing else."""

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, float(terminated), terminated, truncated, info


class BlindCliffwalk(gym.Env):
    """From Schaul et al. (2016). One action leads on, and the other ends the episode. Only the last step pays."""

    def __init__(self, length: int = 14) -> None:
        self.observation_space, self.action_space = gym.spaces.Discrete(length), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state = 0
        return 0, {}

    def step(self, action: Any) -> Any:
        is_right, is_last = action == self._state % 2, self._state == self.observation_space.n - 1
        self._state += bool(is_right and not is_last)
        return self._state, float(is_right and is_last), bool(is_last or not is_right), False, {}


SHARED = {"learning_rate": 5e-4, "learning_starts": 1000, "target_update_interval": 500, "double_q": True}
# The env, its steps, the settings that both sides share, and the option. On the cliff all actions are random, as published,
# so both sides learn from like data.
TASKS = {
    "MountainCar that pays only at the flag": (
        lambda: GoalOnly(gym.make("MountainCar-v0")),
        60_000,
        {"layer_norm": True, "n_steps": 5, "gamma": 0.98, "exploration_fraction": 0.5},
        "param_noise",
    ),
    "Blind Cliffwalk of 14 states": (
        BlindCliffwalk,
        100_000,
        {"exploration_final_eps": 1.0, "gamma": 0.93, "train_freq": 16},
        "prioritized_replay",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    seeds = parser.parse_args().seeds
    th.set_num_threads(1)
    print("| Task | Steps | Option | Success of each seed |\n" + "| --- " * 4 + "|")
    for name, (env, steps, settings, option) in TASKS.items():
        for is_on in (True, False):
            scores = []
            for seed in seeds:
                vec_env = make_vec_env(env, normalize=option == "param_noise" and {"norm_reward": False})
                model = DQN("MlpPolicy", vec_env, seed=seed, **SHARED, **settings, **{option: is_on}).learn(steps)
                scores.append(f"{evaluate(model, env, 20, seed=1_000_000).mean_reward:.0%}")
            print(f"| {name} | {steps:,} | `{option}={is_on}` | {'; '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
