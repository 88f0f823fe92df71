"""What a SAC step spends on its minibatch, and what an empty subclass costs. All is on one thread."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median, quantiles
from typing import Any
from unittest import mock

import torch as th
from speed import SMALL_SAC
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DQN, PPO, SAC, make_vec_env
from sb3_ext.training.off_policy import base, hindsight, reading, replay

HER = {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}
# A label, an env, whether it is normalised, the model's arguments, and the steps that are timed.
SAC_RUNS = (
    ("64-64, batch 100", "Pendulum-v1", False, SMALL_SAC, 2000),
    ("64-64, batch 100, normalised", "Pendulum-v1", True, SMALL_SAC, 2000),
    ("defaults, normalised", "HalfCheetah-v5", True, {}, 200),
    ("64-64, batch 100, normalised, HER", "FetchPickAndPlace-v4", True, SMALL_SAC | HER, 500),
    ("defaults, normalised, HER", "FetchPickAndPlace-v4", True, HER, 200),
)
PARTS = {
    "Sampling": [(base, "sample_plain"), (base, "sample_arrays"), (hindsight, "_draw_finished"), (hindsight, "read_rows")],
    "Normalising": [(reading, "normalized_batch"), (hindsight, "normalized_batch"), (VecNormalize, "normalize_reward")],
    "Relabelling": [(replay, "read_with_hindsight")],
}
PARENTS = ((SAC, "Pendulum-v1", SMALL_SAC, 200), (DQN, "CartPole-v1", {}, 1500), (PPO, "CartPole-v1", {}, 2048))


class Stopwatch:
    """The seconds of each part, without those of the parts that it calls."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._running = ["The rest"]

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            self._running.append(part)
            start = time.perf_counter()
            result = function(*args)
            seconds = time.perf_counter() - start
            self.seconds[self._running.pop()] += seconds
            self.seconds[self._running[-1]] -= seconds
            return result

        return run


def seconds_to_learn(model: Any, steps: int) -> float:
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - start


def print_shares() -> None:
    print(f"| Env | SAC | Microseconds a step | {' | '.join(PARTS)} |\n" + "| --- " * 6 + "|")
    for label, env_id, normalize, options, steps in SAC_RUNS:
        arguments = {"policy": "MlpPolicy", **options}
        model = SAC(env=make_vec_env(env_id, normalize=normalize), seed=0, **arguments).learn(120)
        stopwatch = Stopwatch()
        with ExitStack() as stack:
            for part, places in PARTS.items():
                for owner, name in places:
                    stack.enter_context(mock.patch.object(owner, name, stopwatch.timed(part, getattr(owner, name))))
            seconds = seconds_to_learn(model, steps)
        shares = " | ".join(f"{stopwatch.seconds[part] / seconds:.1%}" for part in PARTS)
        print(f"| {env_id} | {label} | {seconds / steps * 1e6:,.0f} | {shares} |", flush=True)


def print_subclasses(rounds: int) -> None:
    print("| Parent | An empty subclass's speed over its parent's (quartiles) | Back end |\n" + "| --- " * 3 + "|")
    for parent, env_id, options, steps in PARENTS:
        classes = (parent, type("Empty", (parent,), {}))
        models = [cls("MlpPolicy", make_vec_env(env_id), seed=0, **options).learn(steps) for cls in classes]
        ratios = []
        for turn in range(rounds):
            seconds = {model: seconds_to_learn(model, steps) for model in (models if turn % 2 else models[::-1])}
            ratios.append(seconds[models[0]] / seconds[models[1]])
        low, _, high = quantiles(ratios)
        print(
            f"| {parent.__name__} | {median(ratios):.2f} ({low:.2f} to {high:.2f}) | {models[1].active_backend} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=("shares", "subclasses"), default=("shares", "subclasses"))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    th.set_num_threads(1)
    if "shares" in args.tables:
        print_shares()
        print()
    if "subclasses" in args.tables:
        print_subclasses(args.rounds)


if __name__ == "__main__":
    main()
