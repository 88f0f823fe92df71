"""What checkpoints cost, on two-agent HalfCheetah with 8 envs: recording the episodes, and saving once a minute."""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from worker import ROLLOUT, build

from sb3_ext import CheckpointCallback, PhaseTimerCallback

SAVE_SECONDS = 60


def recording_share(folder: str) -> float:
    """The share by which a callback that is not due slows training, from rollouts that take turns."""
    plain, recorded = (build("sb3_ext.DualPPO+ours", "HalfCheetah-v5", 8) for _ in range(2))
    ratios = []
    for turn in range(60):
        seconds, pairs = {}, [(plain, []), (recorded, [CheckpointCallback(None, folder)])]
        for model, callbacks in pairs[:: 1 if turn % 2 else -1]:
            np.random.seed(turn)  # Both models take the same steps, and so the simulator costs them the same.
            model.learn(ROLLOUT, [*callbacks, timer := PhaseTimerCallback()], reset_num_timesteps=False)
            seconds[model] = timer.seconds["sample"] + timer.seconds["train"]
        ratios.append(seconds[recorded] / seconds[plain])
    return median(ratios) - 1


def save_costs(folder: str) -> list[tuple[float, int]]:
    """The seconds and the bytes of a checkpoint after each rollout of a run."""
    model, costs = build("sb3_ext.DualPPO+ours", "HalfCheetah-v5", 8), []

    class Measured(CheckpointCallback):
        def _save(self, *args: bool) -> None:
            start = time.perf_counter()
            super()._save(*args)
            costs.append((time.perf_counter() - start, next(Path(folder).glob("*.zip")).stat().st_size))

    model.learn(150 * ROLLOUT, Measured(1, folder, keep_last=1))
    return costs


def main() -> None:
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        recording, costs = recording_share(first), save_costs(second)
    for label, part in (("first", costs[:15]), ("last", costs[-15:])):
        seconds, size = (median(column) for column in zip(*part, strict=True))
        print(
            f"A checkpoint in the {label} tenth of {len(costs) * ROLLOUT:,} steps: {seconds * 1e3:.0f} ms, {size / 1e3:.0f} kB"
        )
    saving = median(seconds for seconds, _ in costs) / SAVE_SECONDS
    print(f"Share of wall time: recording {recording:.1%}, saving once a minute {saving:.2%}")


if __name__ == "__main__":
    main()
