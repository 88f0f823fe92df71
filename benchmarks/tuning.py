"""Tuning: how good and how quick the result is, trials per minute beside RL Zoo, and a long study's footprint."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import optuna
import psutil
from trainer import ONE_THREAD

# SB3's settings, with the rollout spread over 8 envs.
UNTUNED = "default: {n_timesteps: 100000, n_envs: 8, n_steps: 256, policy: MlpPolicy}\n"
PENDULUM = ("--algo", "ppo", "--env", "Pendulum-v1")


def sb3_ext(*arguments: object) -> str:
    command = [sys.executable, "-m", "sb3_ext", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | ONE_THREAD, stdout=subprocess.PIPE, text=True, check=True).stdout


def trials_in(database: Path) -> list[optuna.trial.FrozenTrial]:
    return optuna.load_study(study_name="study", storage=f"sqlite:///{database}").trials


def study_flags(root: Path, name: str) -> tuple[object, ...]:
    return "-conf", root / "untuned.yml", "-f", root / name, "--storage", f"sqlite:///{root / name}.db", "--study-name=study"


def quality(root: Path) -> None:
    print("| Study's seed | Seconds | Trials/min | Retrained on seeds 1, 2 and 3 |\n| --- | --- | --- | --- |")
    for seed in (1, 2, 3):
        started, name = time.monotonic(), f"quality{seed}"
        sb3_ext("tune", *PENDULUM, *study_flags(root, name), "--n-jobs", 2, "--seed", seed)
        seconds, best = time.monotonic() - started, root / name / "ppo/study_study/best.yml"
        retrained = root / f"retrained{seed}"
        sb3_ext("train", *PENDULUM, "-conf", best, "--seed", 1, 2, 3, "-f", retrained, "--eval-freq", -1)
        scores = json.loads(sb3_ext("eval", retrained, "--episodes", 100, "--json"))["variants"][0]["scores"]
        rate = trials_per_minute(root / f"{name}.db")
        print(f"| {seed} | {seconds:.0f} | {rate:.1f} | {'; '.join(f'{score:.0f}' for score in scores)} |", flush=True)


def trials_per_minute(database: Path) -> float:
    trials = trials_in(database)
    return 60 * len(trials) / (max(each.datetime_complete for each in trials) - trials[0].datetime_start).total_seconds()


def speed(root: Path) -> None:
    """Each tool samples from its own space, and prunes nothing."""
    rates: dict[str, list[float]] = {"tune": [], "zoo": []}
    for seed in (1, 2, 3):
        shared = *PENDULUM, "-n", 20_000, "--n-trials", 5, "--n-evaluations", 2, "--eval-episodes", 5, "--pruner=none"
        shared = *shared, "--seed", seed, "--no-optim-plots"
        sb3_ext("tune", *shared, *study_flags(root, f"tune{seed}"), "--n-finalists", 1, "--n-final-seeds", 1)
        sb3_ext("zoo", "train", "--stock", "-optimize", *shared, *study_flags(root, f"zoo{seed}"))
        for tool, each in rates.items():
            each.append(trials_per_minute(root / f"{tool}{seed}.db"))
    ratios = sorted(ours / theirs for ours, theirs in zip(*rates.values(), strict=True))
    print({tool: f"{statistics.median(each):.1f} trials/min" for tool, each in rates.items()}, [f"{r:.1f}x" for r in ratios])


def footprint(root: Path) -> None:
    arguments = "tune", *PENDULUM, *study_flags(root, "long"), "-n", 2048, "--n-trials", 200, "--seed", 1
    command = [sys.executable, "-u", "-m", "sb3_ext", *map(str, arguments)]
    print("| Trials | MB of the keeper | Of the worker | Open files of each |\n| --- | --- | --- | --- |")
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **ONE_THREAD}) as keeper:
        for line in keeper.stdout:
            if (count := line.partition("/")[0][1:]) in ("20", "50", "100", "150", "200"):
                (worker,) = (each for child in keeper.children() for each in child.children())
                sizes = " | ".join(f"{each.memory_info().rss / 1e6:.0f}" for each in (keeper, worker))
                print(f"| {count} | {sizes} | {keeper.num_fds()}; {worker.num_fds()} |", flush=True)


def main() -> None:
    tasks = {task.__name__: task for task in (quality, speed, footprint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    names = parser.parse_args().tasks
    with TemporaryDirectory() as scratch:
        Path(scratch, "untuned.yml").write_text(UNTUNED)
        for name in names:
            tasks[name](Path(scratch))


if __name__ == "__main__":
    main()
