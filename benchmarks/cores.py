"""Whole training on several cores, over the same on one. The trainers take turns.

Beside each row stand as many independent runs, one on each core. They exchange nothing, and so show what the cores allow.
"""

import argparse
import sys
import time
from contextlib import ExitStack, closing
from statistics import median, quantiles
from typing import NamedTuple

import numpy as np
import psutil
from trainer import STOCK, Trainer
from worker import ROLLOUT

from sb3_ext import make_vec_env
from sb3_ext.system.cores import usable_cores


class Work(NamedTuple):
    """A trainer at its defaults or with its shipped config, and its steps in each turn."""

    trainer: str
    env_id: str
    n_envs: int
    steps: int


WORK = {
    "cheetah": Work("sb3_ext.PPO+ours", "HalfCheetah-v5", 8, 2 * ROLLOUT),
    "humanoid": Work("sb3_ext.PPO+ours", "Humanoid-v5", 8, ROLLOUT),
    "ant": Work("sb3_ext.DualPPO+ours", "mamujoco/Ant-2x4", 8, ROLLOUT),
    "cheetah_64": Work("sb3_ext.PPO+ours", "HalfCheetah-v5", 64, 2 * ROLLOUT),
    "humanoid_64": Work("sb3_ext.PPO+ours", "Humanoid-v5", 64, ROLLOUT),
    "ant_64": Work("sb3_ext.DualPPO+ours", "mamujoco/Ant-2x4", 64, ROLLOUT),
    "sac": Work("sb3_ext.SAC+ours", "HalfCheetah-v5", 1, 120),
    "recipe_cheetah": Work("shipped.sac", "HalfCheetah-v5", 8, 640),
    "recipe_cheetah_tqc": Work("shipped.tqc", "HalfCheetah-v5", 8, 320),
    "recipe_hopper": Work("shipped.sac", "Hopper-v5", 8, 640),
    "recipe_walker": Work("shipped.sac", "Walker2d-v5", 8, 640),
    "recipe_ant": Work("shipped.sac", "Ant-v5", 8, 480),
    "recipe_fetch": Work("shipped.tqc", "FetchPickAndPlace-v4", 8, 480),
}
Team = list[Trainer]
"""Trainers that run at the same time."""


def speed_of(team: Team, steps: int) -> tuple[float, float]:
    """Their steps a second in all, and the first one's share of time in ``env.step``."""
    for trainer in team:
        trainer.start(steps)
    results = [trainer.result() for trainer in team]
    return sum(each["steps"] / each["seconds"] for each in results), results[0]["env_seconds"] / results[0]["seconds"]


def ratio(speeds: list[float], baseline: list[float]) -> str:
    low, middle, high = quantiles([own / other for own, other in zip(speeds, baseline, strict=True)])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def stock_options(n_cores: int) -> dict[str, dict]:
    """The ways in which stock PPO can use the cores."""
    cores = {"cores": list(range(n_cores))}
    return {
        "one thread": cores,
        "torch's threads": {**cores, "torch_threads": n_cores},
        "SubprocVecEnv": {**cores, "env_options": {"vec_env_cls": "SubprocVecEnv"}},
    }


def compare(work: Work, core_counts: list[int], rounds: int, with_stock: bool) -> None:
    """Print a row. Stock PPO and the independent runs get the largest number of cores."""
    most = max(core_counts)
    with ExitStack() as stack:

        def start(name: str, options: dict) -> Trainer:
            if name.startswith("shipped."):  # Updates are to start in the first turn.
                options = {**options, "learning_starts": work.steps - 16}
            return stack.enter_context(Trainer(name, work.env_id, work.n_envs, options=options))

        def spread_over(n_cores: int) -> Trainer:
            env_options = {"n_workers": min(n_cores, work.n_envs)}
            return start(work.trainer, {"cores": list(range(n_cores)), "n_threads": n_cores, "env_options": env_options})

        alone = [start(work.trainer, {"cores": [core]}) for core in range(most)]
        ours = {"one": alone[:1], **{f"{n} cores": [spread_over(n)] for n in core_counts}, "apart": alone}
        stock = {name: [start(STOCK, options)] for name, options in stock_options(most).items() if with_stock}
        history: dict[str, list[tuple[float, float]]] = {name: [] for name in ours | stock}
        for turn in range(rounds + 1):
            ours["one"] = [alone[turn % most]]  # A shared machine's cores differ in speed.
            for name, team in (ours | stock).items():
                history[name].append(speed_of(team, ROLLOUT if name in stock else work.steps))
    # The first turn compiles and warms up.
    speeds = {name: [speed for speed, _ in turns[1:]] for name, turns in history.items()}
    env_share = median(share for _, share in history["one"][1:])
    speed_ups = " | ".join(ratio(speeds[name], speeds["one"]) for name in ours if name != "one")
    print(f"| {work.trainer} | {work.env_id} | {work.n_envs} | {median(speeds['one']):,.0f} | {env_share:.0%} | {speed_ups} |")
    for name in stock:
        speed_ups = " | ".join(ratio(speeds[f"{n} cores"], speeds[name]) for n in core_counts)
        print(f"| | Over stock PPO with {name} | | {median(speeds[name]):,.0f} | | {speed_ups} | |")
    sys.stdout.flush()


def hand_over_seconds() -> float:
    """What a second CartPole in a worker adds to the step of one. That is a whole round trip."""
    with closing(make_vec_env("CartPole-v1", 1)) as alone, closing(make_vec_env("CartPole-v1", 2, n_workers=2)) as pooled:
        seconds: dict[int, list[float]] = {1: [], 2: []}
        for _ in range(20):
            for env in (alone, pooled):
                env.reset()
                actions = np.zeros(env.num_envs, int)
                start = time.perf_counter()
                for _ in range(200):
                    env.step(actions)
                seconds[env.num_envs].append((time.perf_counter() - start) / 200)
    return median(seconds[2]) - median(seconds[1])


def worker_megabytes(env_id: str) -> float:
    """The resident memory of a worker with one env."""
    with closing(make_vec_env(env_id, 2, n_workers=2)) as env:
        env.reset()
        env.step(np.array([env.action_space.sample()] * 2))
        (worker,) = psutil.Process().children()
        return worker.memory_info().rss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--cores", nargs="+", type=int, default=[usable_cores()], help="a column for each number")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-stock", action="store_true", help="leave out stock PPO, which takes most of the time")
    args = parser.parse_args()
    on_several = [f"On {n_cores} cores (quartiles)" for n_cores in args.cores]
    columns = ["Trainer", "Env", "Envs", "Steps/s on one core", "In env.step", *on_several, "Independent runs"]
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for name in args.work:
        compare(WORK[name], args.cores, args.rounds, name == "cheetah" and not args.no_stock)
    print(f"\nA hand-over takes {hand_over_seconds() * 1e6:.0f} µs.")
    print(f"A worker with a CartPole has {worker_megabytes('CartPole-v1'):.0f} MB.")


if __name__ == "__main__":
    main()
