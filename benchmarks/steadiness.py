"""How often a model at its defaults solves raw CartPole: four seeds on eight envs, checked every 50k steps up to 300k."""

import argparse
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward

from sb3_ext import A2C, ACKTR, evaluate, make_vec_env

SOLVED = 450
STEPS_BETWEEN_CHECKS = 50_000
N_CHECKS = 6
N_EPISODES = 20


def raw() -> gym.Env:
    return gym.make("CartPole-v1")


def with_inputs(extend: Callable[[np.ndarray], np.ndarray]) -> gym.Env:
    return TransformObservation(raw(), lambda obs: np.concatenate([obs, extend(obs)]), gym.spaces.Box(-np.inf, np.inf, (8,)))


ENVS: dict[str, Callable[[], gym.Env]] = {
    "raw": raw,
    "rewards_times_1000": lambda: TransformReward(raw(), lambda reward: 1000 * float(reward)),
    "duplicated_inputs": partial(with_inputs, np.copy),
    "constant_inputs": partial(with_inputs, np.ones_like),
}
MODELS = {"acktr": ACKTR, "published_acktr": partial(ACKTR, normalize_values=False), "a2c": A2C}


def n_solved(model_name: str, env_name: str, seed: int, n_envs: int) -> int:
    model = MODELS[model_name]("MlpPolicy", make_vec_env(ENVS[env_name], n_envs), seed=seed)
    unseen = make_vec_env(ENVS[env_name], N_EPISODES, seed=10_000 + seed)
    count = 0
    for _ in range(N_CHECKS):
        model.learn(STEPS_BETWEEN_CHECKS, reset_num_timesteps=False)
        count += int(np.mean(evaluate(model, unseen, N_EPISODES).episode_lengths) >= SOLVED)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4])
    parser.add_argument("--n-envs", type=int, default=8)
    args = parser.parse_args()
    print("| Model | CartPole | Checks passed | By each seed |\n| --- | --- | --- | --- |")
    for model in args.models:
        for env in args.envs:
            counts = [n_solved(model, env, seed, args.n_envs) for seed in args.seeds]
            print(f"| {model} | {env} | {sum(counts)} of {N_CHECKS * len(counts)} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
