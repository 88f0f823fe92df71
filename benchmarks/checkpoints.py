"""What checkpoints cost, on two-agent HalfCheetah with 8 envs: recording the episodes, and saving once a minute."""

import time
import timeit
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import numpy as np
from worker import ROLLOUT, build

from sb3_ext import CheckpointCallback, PhaseTimerCallback, make_vec_env
from sb3_ext.envs.restoring import start_recording

SAVE_SECONDS = 60
EPISODE = 1000
SHORT_ROLLOUT = 40
"""Steps of each env. Turns are short, since a shared machine's speed changes within a second."""


def recording_share(folder: str) -> list[float]:
    """The quartiles of the share by which a callback that is not due slows training. The two models' rollouts take turns."""
    plain, recorded = (build("sb3_ext.DualPPO+ours", "HalfCheetah-v5", 8, n_steps=SHORT_ROLLOUT) for _ in range(2))
    ratios = []
    for _ in range(16):
        seconds = {plain: 0.0, recorded: 0.0}
        for turn in range(EPISODE // SHORT_ROLLOUT):
            pairs = [(plain, []), (recorded, [CheckpointCallback(None, folder)])]
            for model, callbacks in pairs[:: 1 if turn % 2 else -1]:
                np.random.seed(turn)  # Both models take the same steps, and so the simulator costs them the same.
                timer = PhaseTimerCallback()
                model.learn(8 * SHORT_ROLLOUT, [*callbacks, timer], reset_num_timesteps=False)
                seconds[model] += timer.seconds["sample"] + timer.seconds["train"]
        ratios.append(seconds[recorded] / seconds[plain] - 1)
    return quantiles(ratios[1:])  # The first episode compiles, and its end shows what the env changes.


def seconds_per_reset(n_bytes: int) -> float:
    """Of a recorded CartPole that holds a constant array of that size."""
    env = make_vec_env("CartPole-v1")
    env.envs[0].unwrapped.terrain = np.ones(n_bytes, np.uint8)
    env.reset()
    start_recording(env, is_reset=True)
    env.reset()
    return median(timeit.repeat(env.reset, number=1, repeat=500))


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
        low, recording, high = recording_share(first)
        costs = save_costs(second)
    for label, part in (("first", costs[:15]), ("last", costs[-15:])):
        seconds, size = (median(column) for column in zip(*part, strict=True))
        print(
            f"A checkpoint in the {label} tenth of {len(costs) * ROLLOUT:,} steps: {seconds * 1e3:.0f} ms, {size / 1e3:.0f} kB"
        )
    saving = median(seconds for seconds, _ in costs) / SAVE_SECONDS
    print(f"Share of wall time: recording {recording:.1%} ({low:.1%} to {high:.1%}), saving once a minute {saving:.2%}")
    for n_bytes in (0, 400 * 10**6):
        print(f"A recorded reset with {n_bytes / 1e6:.0f} MB of constants: {seconds_per_reset(n_bytes) * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
