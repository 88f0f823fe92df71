"""The minutes that shipped configs need for their scores on one core, beside T.

T is the time that SB3's SAC needs for a million steps of HalfCheetah. It takes a short turn twice a minute during each run, so
both feel the same changes in the machine's speed. Times are CPU times, and a run's include its start-up and its checkpoints.
Finished runs stay in --logs, and the same command goes on with the others.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from trainer import ONE_THREAD, Trainer

SB3_EXT = (sys.executable, "-m", "sb3_ext")
CHEETAH = "HalfCheetah-v5"
ZOO_CHEETAH_SCORE = 9535
SECONDS_BETWEEN_TURNS = 30
STOCK_WARM_UP = 120
STOCK_TURN = 30


class Task(NamedTuple):
    """An algorithm with its shipped config for an env."""

    algo: str
    env_id: str
    n_episodes: int = 20


TASKS = {
    "cheetah": Task("sac", CHEETAH),
    "cheetah_tqc": Task("tqc", CHEETAH),
    "hopper": Task("sac", "Hopper-v5"),
    "walker": Task("sac", "Walker2d-v5"),
    "ant": Task("sac", "Ant-v5"),
    "fetch": Task("tqc", "FetchPickAndPlace-v4", 100),
    # These three had no part in choosing the recipe.
    "pusher": Task("sac", "Pusher-v5"),
    "double_pendulum": Task("sac", "InvertedDoublePendulum-v5"),
    "dm_walker": Task("sac", "dm_control/walker-walk-v0"),
    # The recipe with other algorithms.
    "cheetah_td3": Task("td3", CHEETAH),
    "hopper_td3": Task("td3", "Hopper-v5"),
    "walker_td3": Task("td3", "Walker2d-v5"),
    "ant_td3": Task("td3", "Ant-v5"),
    "hopper_tqc": Task("tqc", "Hopper-v5"),
    "cheetah_gac": Task("gac", CHEETAH),
    "hopper_gac": Task("gac", "Hopper-v5"),
    "walker_gac": Task("gac", "Walker2d-v5"),
    "ant_gac": Task("gac", "Ant-v5"),
}


class Measurement(NamedTuple):
    """Of one run. ``memory_mb`` has its resident memory at each of SB3's turns."""

    score: float
    success_rate: float | None
    steps: int
    seconds: float
    stock_seconds: float
    memory_mb: list[float]


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def has_ended(process: psutil.Popen, seconds: float) -> bool:
    try:
        status = process.wait(seconds)
    except psutil.TimeoutExpired:
        return False
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    return True


def measure(task: Task, seed: int, folder: Path, stock: Trainer) -> Measurement:
    flags = ["--algo", task.algo, "--env", task.env_id, "--seed", str(seed), "-f", str(folder)]
    flags += ["--env-workers", "1", "--num-threads", "1", "--eval-freq", "-1", "--verbose", "0"]
    turns = [stock.train(STOCK_TURN)]
    memory_mb = []
    before = cpu_seconds_of_children()
    with psutil.Popen([*SB3_EXT, "train", *flags], env=os.environ | ONE_THREAD) as training:
        while not has_ended(training, SECONDS_BETWEEN_TURNS):
            memory_mb.append(training.memory_info().rss / 2**20)
            training.suspend()
            try:
                turns.append(stock.train(STOCK_TURN))
            finally:
                training.resume()
    seconds = cpu_seconds_of_children() - before
    stock_seconds = 1e6 * sum(turn["cpu_seconds"] for turn in turns) / sum(turn["steps"] for turn in turns)
    (run,) = json.loads(subprocess.check_output([*SB3_EXT, "runs", str(folder), "--json"]))
    scores = json.loads(
        subprocess.check_output([*SB3_EXT, "eval", run["folder"], "--episodes", str(task.n_episodes), "--json"])
    )
    return Measurement(scores["mean_reward"], scores.get("success_rate"), run["timesteps"], seconds, stock_seconds, memory_mb)


def measurement_of(name: str, seed: int, logs: Path) -> Measurement:
    folder = logs / name / f"seed_{seed}"
    record = folder / "measurement.json"
    if not record.exists():
        if folder.exists():  # An interrupted run has no time of its own.
            shutil.rmtree(folder)
        with Trainer("stable_baselines3.SAC", CHEETAH, 1) as stock:
            stock.train(STOCK_WARM_UP)
            record.write_text(json.dumps(measure(TASKS[name], seed, folder, stock)._asdict()))
    return Measurement(**json.loads(record.read_text()))


def shown_score(run: Measurement) -> str:
    return f"{run.score:,.0f}" if run.success_rate is None else f"{run.success_rate:.0%}"


def table_row(task: Task, runs: list[Measurement]) -> str:
    middle = sorted(runs, key=lambda run: run.success_rate or run.score)[(len(runs) - 1) // 2]
    cells = (
        task.env_id,
        f"`{task.algo}`",
        f"{runs[0].steps / 1000:,.0f}k",
        shown_score(middle),
        "; ".join(map(shown_score, runs)),
        f"{median(run.seconds for run in runs) / 60:.1f}",
        f"T / {median(run.stock_seconds / run.seconds for run in runs):.0f}",
        f"{median(run.stock_seconds for run in runs) / 60:.0f}",
        " to ".join(f"{megabytes:.0f}" for megabytes in runs[0].memory_mb[:1] + runs[0].memory_mb[-1:]),
    )
    return f"| {' | '.join(cells)} |"


def train_peers(logs: Path, seconds: float, sbx_python: str) -> None:
    for package, python in {"stable_baselines3": sys.executable, "sbx": sbx_python}.items():
        if not (logs / package).exists():
            command = [python, Path(__file__).with_name("peer.py"), package, CHEETAH, logs / package]
            subprocess.run([*command, "--seconds", str(seconds)], check=True, env=os.environ | ONE_THREAD)


def draw(picture: Path, logs: Path, seeds: list[int], sbx_python: str) -> None:
    """Our runs on HalfCheetah beside one of each peer, which gets twice our time."""
    from matplotlib.figure import Figure

    from sb3_ext.zoo.analysis.curves import training_curve
    from sb3_ext.zoo.figures import save_figure

    ours = {
        next((logs / "cheetah").glob(f"seed_{seed}/sac/*")): measurement_of("cheetah", seed, logs).seconds for seed in seeds
    }
    peers_seconds = 2 * median(ours.values())
    train_peers(logs, peers_seconds, sbx_python)
    libraries = {
        "sb3_ext": ours,
        "SBX": {logs / "sbx": peers_seconds},
        "SB3": {logs / "stable_baselines3": peers_seconds},
    }
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for number, (library, runs) in enumerate(libraries.items()):
        for folder, cpu_seconds in runs.items():
            curve = training_curve(folder).smoothed(0.03)
            (line,) = axes.plot(curve.steps / curve.steps[-1] * cpu_seconds / 60, curve.values, color=f"C{number}")
        line.set_label(f"SAC of {library}, {curve.steps[-1] / cpu_seconds:,.0f} steps/s")
    axes.axhline(ZOO_CHEETAH_SCORE, color="gray", linestyle="--", label="RL Zoo's SAC after a million steps")
    axes.set(xlabel="Minutes on one core", ylabel="Return in training", title=CHEETAH, xlim=(0, None))
    axes.legend(loc="center right")
    save_figure(figure, picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--logs", type=Path, default=Path("logs/time_to_score"))
    parser.add_argument("--picture", type=Path, help="draw return against minutes on HalfCheetah, with the peers")
    parser.add_argument("--sbx-python", default=".venv-sbx/bin/python", help="an interpreter that has SBX")
    args = parser.parse_args()
    print("| Env | Config | Steps | Median score | Each seed | Minutes | Share of T | T, in minutes | MB, first to last |")
    print("| --- " * 9 + "|")
    for name in args.tasks:
        print(table_row(TASKS[name], [measurement_of(name, seed, args.logs) for seed in args.seeds]), flush=True)
    if args.picture is not None:
        draw(args.picture, args.logs, args.seeds, args.sbx_python)


if __name__ == "__main__":
    main()
