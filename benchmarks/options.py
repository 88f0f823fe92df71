"""What OptionA3C's controller adds to its behaviours, and what a second worker adds to the first."""

import argparse
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median

import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext import OptionA3C, evaluate, load
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.fetch import KnockedBlock

FETCH, N_EPISODES, SEED = "FetchPickAndPlace-v4", 100, 10_000
WARM_UP, TIMED = 500, 4000


def with_fixed_sequence(model: OptionA3C) -> OptionA3C:
    """Approach, grasp, and retract from then on. The memory counts the decisions."""
    model.policy.decide = lambda _, __, memory, ___: (min(int(memory[0][0, 0]), 2), (memory[0] + 1, memory[1]))
    return model


def knocked_fetch() -> KnockedBlock:
    return KnockedBlock(env_constructor(FETCH)(max_episode_steps=100))


def compare_controllers(path: Path) -> None:
    untrained = OptionA3C("MlpPolicy", FETCH, behaviours=path, seed=0)
    controllers = {
        "Trained": (load(path), True),
        "The fixed sequence": (with_fixed_sequence(load(path)), True),
        "Untrained": (untrained, True),
        "Untrained, sampling": (untrained, False),
    }
    print("| Controller | Success | After a knock |\n| --- | --- | --- |")
    for name, (model, deterministic) in controllers.items():
        play, after_knock = partial(evaluate, model, n_episodes=N_EPISODES, seed=SEED, deterministic=deterministic), ""
        if model is not untrained:
            knocked = [info["is_success"] for info in play(knocked_fetch).episode_infos if info["was_knocked"]]
            after_knock = f"{fmean(knocked):.0%} of {len(knocked)}"
        print(f"| {name} | {play(FETCH).success_rate:.0%} | {after_knock} |", flush=True)


class Stopwatch(BaseCallback):
    """Leaves out the seconds in which workers start."""

    def _on_step(self) -> bool:
        if self.n_calls == WARM_UP:
            self.started = time.perf_counter()
        if self.n_calls == WARM_UP + TIMED:
            self.seconds = time.perf_counter() - self.started
            self.memory = max((child.memory_full_info() for child in psutil.Process().children()), default=None)
        return True


def compare_workers(path: Path, rounds: int) -> None:
    rates: dict[int, list[float]] = {1: [], 2: []}
    for n_workers in (1, 2) * rounds:
        OptionA3C("MlpPolicy", FETCH, behaviours=path, n_workers=n_workers).learn(WARM_UP + TIMED, watch := Stopwatch())
        rates[n_workers].append(TIMED / 50 / watch.seconds)
    ratios = sorted(two / one for one, two in zip(*rates.values(), strict=True))
    print(f"\nEpisodes a second: {median(rates[1]):.1f} with one worker, {median(rates[2]):.1f} with two")
    print(f"Ratio: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"A worker's memory: {watch.memory.rss / 2**20:.0f} MB, of which {watch.memory.uss / 2**20:.0f} MB are not shared")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help=f"the zip of `sb3-ext train --algo option_a3c --env {FETCH}`")
    parser.add_argument("--parts", nargs="+", choices=["controllers", "workers"], default=["controllers", "workers"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    th.set_num_threads(1)
    if "controllers" in args.parts:
        compare_controllers(args.model)
    if "workers" in args.parts:
        compare_workers(args.model, args.rounds)


if __name__ == "__main__":
    main()
