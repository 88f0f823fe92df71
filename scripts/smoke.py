"""Train, resume and play through the installed command line, on any operating system."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

RUNS = {
    "ppo": "-params n_envs:2 n_steps:64 normalize:true --vec-env subproc",
    "dqn": "-params learning_starts:64 train_freq:8 gradient_steps:1",
}


def command(arguments: str, folder: Path, status: int = 0) -> str:
    words = [sys.executable, "-m", "sb3_ext", *arguments.split()]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if result.returncode != status or "warning" in result.stderr:
        sys.exit(f"`sb3-ext {arguments}` ended with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def check_resumes(algo: str, folder: Path, boards: Path) -> None:
    run = f"logs/{algo}/CartPole-v1_1"
    sizes = "-n 1024 --save-freq 512 --eval-freq 400"
    command(f"train --algo {algo} --env CartPole-v1 --seed 0 {sizes} -tb {boards.as_posix()} {RUNS[algo]}", folder)
    expected = command(f"eval {run} --json", folder)
    for name in ("CartPole-v1.zip", "rl_model_1024_steps.zip"):
        (folder / run / name).unlink()
    command(f"train --resume {run}", folder)
    if command(f"eval {run} --json", folder) != expected:
        sys.exit(f"The resumed run of {algo} scores differently from the unbroken one.")


def main() -> None:
    # On GitHub's Windows machines, the working folder and the temporary one are on different drives.
    with TemporaryDirectory() as runs, TemporaryDirectory(dir=Path.cwd()) as boards:
        folder = Path(runs)
        for algo in RUNS:
            check_resumes(algo, folder, Path(boards))
        command("train --algo a2c --env CartPole-v1 -params use_sde:true", folder, status=2)
        if list((folder / "logs/a2c").iterdir()):
            sys.exit("A run that could not be built has left its folder behind.")
    print("Training, resuming and playing work.")


if __name__ == "__main__":
    main()
