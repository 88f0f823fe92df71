"""Our trainers in ``speed.py`` beside the same trainers at an earlier commit. They take turns, on one thread."""

import argparse
import io
import subprocess
import tarfile
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from speed import GROUPS, Entrant
from trainer import Trainer

ROOT = Path(__file__).parents[1]
RELEASE = "0a627a0"
NEW_GROUPS = ("small_sac", "sac", "td3", "tqc")
"""The release lacks their classes."""


def unpack(commit: str, folder: str) -> None:
    archive = subprocess.run(["git", "archive", commit, "sb3_ext"], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def compare(entrant: Entrant, env_id: str, n_envs: int, earlier: str, rounds: int) -> None:
    def start(code: str) -> Trainer:
        return Trainer(entrant.name, env_id, n_envs, options=entrant.options, PYTHONPATH=code)

    with start(earlier) as old, start(str(ROOT)) as new:
        speeds: dict[Trainer, list[float]] = {old: [], new: []}
        for turn in range(rounds + 1):
            for trainer in (old, new) if turn % 2 else (new, old):
                result = trainer.train(entrant.steps)
                speeds[trainer].append(result["steps"] / result["seconds"])
    # The first turn compiles and warms up.
    low, middle, high = quantiles([now / then for now, then in zip(speeds[new][1:], speeds[old][1:], strict=True)])
    label = f"{entrant.name} {entrant.note}".strip()
    print(
        f"| {env_id} | {n_envs} | {label} | {median(speeds[new][1:]):,.0f} | {middle:.3f} ({low:.3f} to {high:.3f}) |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=[each for each in GROUPS if each not in NEW_GROUPS])
    parser.add_argument("--n-envs", nargs="+", type=int, help="default: each group's own")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print("| Env | Envs | Trainer | Steps/s | Over the earlier commit's (quartiles) |\n" + "| --- " * 5 + "|")
    with TemporaryDirectory() as earlier:
        unpack(args.commit, earlier)
        for group in args.groups:
            env_id, own_n_envs, entrants = GROUPS[group]
            for n_envs in args.n_envs or own_n_envs:
                for entrant in (each for each in entrants if each.name.startswith("sb3_ext.")):
                    compare(entrant, env_id, n_envs, earlier, args.rounds)


if __name__ == "__main__":
    main()
