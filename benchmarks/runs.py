"""Training and scoring one run through the command line, and reading its episodes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from trainer import ONE_THREAD

from sb3_ext.zoo.analysis.curves import Curve, training_curve


class Run(NamedTuple):
    """The final model's results over unseen episodes, its steps, and the training episodes."""

    score: float
    success_rate: float | None
    episode_stats: dict[str, float]
    steps: int
    curve: Curve
    folder: Path


def sb3_ext(*arguments: object) -> str:
    command = [sys.executable, "-m", "sb3_ext", *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **ONE_THREAD}, stdout=subprocess.PIPE, text=True, check=True).stdout


def run(root: Path, algo: str, env_id: str, seed: int, *options: object, n_episodes: int = 20) -> Run:
    """Train with the shipped config. A run that ``root`` already holds is finished or reused."""
    logs = root / "_".join(map(str, (env_id, algo, seed, *options))).replace("/", "-").replace(":", "=")
    if not logs.exists():
        sb3_ext(
            "train", "--algo", algo, "--env", env_id, "--seed", seed, "-f", logs, "--verbose=0", "--eval-freq=-1", *options
        )
    (folder,) = (logs / algo).iterdir()
    if not (score_file := logs / f"score_{n_episodes}.json").exists():
        if not (folder / f"{env_id.replace('/', '-')}.zip").exists():
            sb3_ext("train", "--resume", folder)
        score_file.write_text(sb3_ext("eval", folder, "--episodes", n_episodes, "--json"))
    result = json.loads(score_file.read_text())
    return Run(
        result["mean_reward"],
        result["success_rate"],
        result.get("episode_stats", {}),
        result["timesteps"],
        training_curve(folder),
        folder,
    )
