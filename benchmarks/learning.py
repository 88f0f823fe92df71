"""Learning results, through the command line and the shipped configs. The seeds were not used for tuning."""

import argparse
import csv
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from trainer import ONE_THREAD

SCORED = {"cheetah": "HalfCheetah-v5", "mamujoco": "mamujoco/HalfCheetah-2x3"}
COMPARED = {"cartpole": ("CartPole-v1", 61_440), "pendulum": ("Pendulum-v1", 102_400)}
N_POINTS = 5


def sb3_ext(*arguments: object) -> str:
    command = [sys.executable, "-m", "sb3_ext", *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **ONE_THREAD}, stdout=subprocess.PIPE, text=True, check=True).stdout


def run(algo: str, env_id: str, seed: int, *options: object) -> tuple[float, list[tuple[int, float]]]:
    """The final model's mean return over 20 unseen episodes, and each training episode's last step and return."""
    with TemporaryDirectory() as logs:
        sb3_ext("train", "--algo", algo, "--env", env_id, "--seed", seed, "-f", logs, "--verbose", 0, *options)
        (folder,) = Path(logs, algo).iterdir()
        monitors, episodes = list(folder.glob("*.monitor.csv")), []
        for monitor in monitors:
            step = 0
            for row in csv.DictReader(monitor.read_text().splitlines()[1:]):
                step += int(row["l"]) * len(monitors)
                episodes.append((step, float(row["r"])))
        return json.loads(sb3_ext("eval", folder, "--episodes", 20, "--json"))["mean_reward"], episodes


def score(env_id: str, pool: ThreadPoolExecutor) -> None:
    scores = [result[0] for result in pool.map(lambda seed: run("dual_ppo", env_id, seed), (1, 2, 3))]
    print(f"dual_ppo on {env_id}: median {median(scores):.0f}, seeds {[round(each) for each in scores]}", flush=True)


def compare(env_id: str, steps: int, pool: ThreadPoolExecutor) -> None:
    """The median and the range over five seeds, of the training return in each fifth of the run and of the final score."""
    window = steps // N_POINTS
    print(f"\n| {env_id} | " + " | ".join(f"to {window * (point + 1):,}" for point in range(N_POINTS)) + " | Score |")
    print("| --- " * (N_POINTS + 2) + "|")
    for label, options in (("stock", ["--stock"]), ("ours", [])):
        curves = []
        for final, episodes in pool.map(lambda seed, o=options: run("ppo", env_id, seed, "-n", steps, *o), range(1, 6)):
            curves.append([fmean(r for step, r in episodes if (step - 1) // window == point) for point in range(N_POINTS)])
            curves[-1].append(final)
        cells = (f"{median(seeds):.0f} ({min(seeds):.0f} to {max(seeds):.0f})" for seeds in zip(*curves, strict=True))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=[*SCORED, *COMPARED], default=[*SCORED, *COMPARED])
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        for task in args.tasks:
            if task in SCORED:
                score(SCORED[task], pool)
            else:
                compare(*COMPARED[task], pool)


if __name__ == "__main__":
    main()
