"""What OptionA3C's controller adds to its behaviours, and what a second worker adds to the first."""

import argparse
import time
from pathlib import Path
from statistics import median

import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext import OptionA3C, evaluate, load
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.tasks.fetch import KnockedBlock

FETCH, N_EPISODES, SEED = "FetchPickAndPlace-v4", 50, 10_000
WARM_UP, TIMED = 500, 4000


def with_fixed_sequence(model: OptionA3C) -> OptionA3C:
    """Approach, grasp, and retract from then on. The memory counts the decisions."""
    model.policy.decide = lambda _, __, memory, ___: (min(int(memory[0][0, 0]), 2), (memory[0] + 1, memory[1]))
    return model


def knocked_fetch() -> KnockedBlock:
    return KnockedBlock(env_constructor(FETCH)(max_episode_steps=100))


def successes(model: OptionA3C, deterministic: bool = True) -> str:
    return f"{evaluate(model, FETCH, N_EPISODES, seed=SEED, deterministic=deterministic).success_rate:.0%}"


def recoveries(model: OptionA3C) -> str:
    """Only a block that is lifted gets knocked, which leaves out the goals on the table."""
    infos = evaluate(model, knocked_fetch, N_EPISODES, seed=SEED).episode_infos
    outcomes = [info["is_success"] for info in infos if info["was_knocked"]]
    return f"{sum(outcomes):.0f} of {len(outcomes)}"


def compare_controllers(paths: list[Path]) -> None:
    untrained, fixed = OptionA3C("MlpPolicy", FETCH, behaviours=paths[0], seed=0), with_fixed_sequence(load(paths[0]))
    print("| Controller | Success | After a knock |\n| --- | --- | --- |")
    print(f"| Trained | {successes(load(paths[0]))} | {'; '.join(recoveries(load(path)) for path in paths)} |")
    print(f"| The fixed sequence | {successes(fixed)} | {recoveries(fixed)} |")
    print(f"| Untrained | {successes(untrained)} | |\n| Untrained, sampling | {successes(untrained, False)} | |", flush=True)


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
    parser.add_argument("models", nargs="+", type=Path, help=f"zips of `sb3-ext train --algo option_a3c --env {FETCH}`")
    parser.add_argument("--parts", nargs="+", choices=["controllers", "workers"], default=["controllers", "workers"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    th.set_num_threads(1)
    if "controllers" in args.parts:
        compare_controllers(args.models)
    if "workers" in args.parts:
        compare_workers(args.models[0], args.rounds)


if __name__ == "__main__":
    main()
