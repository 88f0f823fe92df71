"""Kill a DualPPO run with SIGKILL again and again, resume it each time, and compare it with an unbroken run.

The task is a normalised Hopper with a decaying learning rate. Every second kill waits for a file to be half written;
the rest come at random moments, from start-up on. The killed run takes turns with one, two and three env workers.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from trainer import ONE_THREAD

from sb3_ext import load

ROLLOUT, ROLLOUTS_PER_KILL = 512, 8
CLOCKS = ("t", "time/fps", "time/time_elapsed")
AGENTS = "dict(hip=dict(obs=':', action='0:1'), leg=dict(obs=':', action='1:3'))"


def start(logs: Path, steps: int, n_workers: int = 1) -> subprocess.Popen:
    """Resume the run in ``logs``, or start it if it died before it had a folder."""
    arguments = ["--resume", run_in(logs)]
    if not run_in(logs).exists():
        arguments = ["--algo", "dual_ppo", "--env", "Hopper-v5", "-n", steps, "--seed", 0, "-f", logs, "--save-freq", ROLLOUT]
        arguments += ["--keep-checkpoints", 2, "--eval-freq", 5000, "--eval-episodes", 2]
        arguments += ["-params", "n_envs:4", "n_steps:128", "normalize:true", "learning_rate:lin_3e-4", f"agents:{AGENTS}"]
    command = [
        sys.executable,
        "-m",
        "sb3_ext",
        "train",
        "--verbose",
        "0",
        "--env-workers",
        str(n_workers),
        *map(str, arguments),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | ONE_THREAD)


def run_in(logs: Path) -> Path:
    return logs / "dual_ppo" / "Hopper-v5_1"


def saved_steps(logs: Path) -> int:
    return max((int(path.name.split("_")[2]) for path in run_in(logs).glob("rl_model_*_steps.zip")), default=0)


def is_saving(logs: Path) -> bool:
    return any(run_in(logs).glob(".rl_model_*.partial"))


def kill_once(logs: Path, steps: int, index: int, rng: random.Random) -> bool:
    """Start the run and kill it. Return whether that cut a save short."""
    target, process = saved_steps(logs) + rng.randint(1, 3) * ROLLOUT, start(logs, steps, 1 + index % 3)
    if index % 10 == 4:
        time.sleep(rng.uniform(0, 8))
    else:
        while process.poll() is None and saved_steps(logs) < target:
            time.sleep(0.01)
        if index % 2:
            while process.poll() is None and saved_steps(logs) < target + 3 * ROLLOUT and not is_saving(logs):
                pass
        else:
            time.sleep(rng.uniform(0, 0.3))
    has_ended = process.poll() is not None
    process.kill()
    output = process.communicate()[0]
    if has_ended or "warning" in output:
        sys.exit(f"Life {index} did not run cleanly until it was killed:\n{output}")
    return is_saving(logs)


def finish(logs: Path, steps: int) -> dict[str, object]:
    """Run to the end, and return all that should not depend on the kills."""
    process, run = start(logs, steps), run_in(logs)
    output = process.communicate()[0]
    if process.returncode or "warning" in output:
        sys.exit(f"The run did not finish cleanly:\n{output}")
    results: dict[str, object] = {name: column.tolist() for name, column in np.load(run / "evaluations.npz").items()}
    for name in ("Hopper-v5", "best_model"):
        model = load(run / name, "Hopper-v5")
        results[name] = model.policy.parameters_to_vector().tobytes(), model.env.obs_rms.var.tobytes()
    for path in run.glob("*.csv"):
        rows = csv.DictReader(line for line in path.read_text().splitlines() if not line.startswith("#"))
        results[path.name] = [{key: value for key, value in row.items() if key not in CLOCKS} for row in rows]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the moments of the kills")
    args = parser.parse_args()
    steps, rng = ROLLOUT * ROLLOUTS_PER_KILL * args.kills, random.Random(args.seed)
    with TemporaryDirectory() as unbroken, TemporaryDirectory() as broken:
        expected = finish(Path(unbroken), steps)
        n_cut_saves = sum(kill_once(Path(broken), steps, index, rng) for index in range(args.kills))
        reached, results = saved_steps(Path(broken)), finish(Path(broken), steps)
    print(f"{args.kills} kills in the first {reached:,} of {steps:,} steps, {n_cut_saves} of them during a save.")
    if different := [name for name in expected if results.get(name) != expected[name]]:
        sys.exit(f"Different from the unbroken run: {', '.join(different)}")
    print("Every resume succeeded. Weights, statistics, evaluations and logs equal the unbroken run's.")


if __name__ == "__main__":
    main()
