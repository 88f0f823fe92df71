"""Four runs with two jobs over the same with one, as whole commands that take turns. Then the time to list 1,000 runs."""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

N_LISTED = 1000


def seconds_of(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "sb3_ext", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def copy_for_listing(run: Path, root: Path) -> None:
    """A tenth of the copies are unfinished."""
    for number in range(N_LISTED):
        copy = shutil.copytree(run, root / "ppo" / f"CartPole-v1_{number}")
        if number % 10 == 0:
            (copy / "CartPole-v1.zip").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400_000, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        train = ["train", "--algo", "ppo", "--env", "CartPole-v1", "-f", scratch]
        seconds_of(*train, "-n", 4096)  # It compiles.
        seconds: dict[int, list[float]] = {1: [], 2: []}
        for turn in range(args.rounds):
            for n_jobs in (1, 2) if turn % 2 else (2, 1):
                seconds[n_jobs].append(seconds_of(*train, "-n", args.steps, "--seed", 1, 2, 3, 4, "--n-jobs", n_jobs))
        ratios = [one / two for one, two in zip(seconds[1], seconds[2], strict=True)]
        print(f"One job takes {median(seconds[1]):.0f} s. Two are {spread(ratios)} times as fast.", flush=True)
        copy_for_listing(Path(scratch, "ppo", "CartPole-v1_2"), Path(scratch, "many"))
        listing = [seconds_of("runs", Path(scratch, "many")) for _ in range(5)]
        print(f"Listing {N_LISTED:,} runs takes {spread(listing)} s.")


if __name__ == "__main__":
    main()
