"""The seconds and the peak memory of loading a million demonstrated steps of HalfCheetah's size, in each format."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import minari.dataset._storages.hdf5_storage  # noqa: F401 (imports are not part of the measure)
import numpy as np
import pandas  # noqa: F401 (pyarrow imports it on first use)
import pyarrow.compute  # noqa: F401
import torch as th
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from sb3_ext import Demonstrations

N_EPISODES = LENGTH = 1000


def write_every_format(folder: Path) -> int:
    """Return the raw bytes."""
    import datasets
    from imitation.data import serialize, types

    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    obs, acts = rng.random((N_EPISODES, LENGTH + 1, 17), np.float32), rng.random((N_EPISODES, LENGTH, 6), np.float32)
    rews, ends = rng.random((N_EPISODES, LENGTH)), np.arange(LENGTH) == LENGTH - 1
    episodes = [types.TrajectoryWithRew(o, a, None, False, r) for o, a, r in zip(obs, acts, rews, strict=True)]
    Demonstrations(episodes).save(folder / "ours.npz")
    serialize.save(folder / "imitation", episodes)
    padded = {"states": obs[:, :-1], "actions": acts, "rewards": rews, "lengths": np.full(N_EPISODES, LENGTH)}
    th.save({name: th.tensor(array) for name, array in padded.items()}, folder / "padded.pt")
    storage = MinariStorage.new(folder / "minari", spaces.Box(0, 1, (17,)), spaces.Box(0, 1, (6,)))
    storage.update_episodes(EpisodeBuffer(None, None, None, e.obs, e.acts, e.rews, ends & False, ends) for e in episodes)
    return obs.nbytes + acts.nbytes + rews.nbytes


def resident_bytes(field: str) -> int:
    """From Linux, whose ``VmHWM`` is the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def load(path: Path) -> tuple[float, int]:
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    assert Demonstrations(path).n_steps == N_EPISODES * LENGTH
    return time.perf_counter() - start, resident_bytes("VmHWM") - before


def main() -> None:
    with TemporaryDirectory() as scratch:
        raw_bytes = write_every_format(Path(scratch))
        print(f"| Format | Seconds | Peak memory, over the raw {raw_bytes / 1e6:.0f} MB |\n" + "| --- " * 3 + "|")
        for path in sorted(Path(scratch).iterdir()):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
                seconds, peak = new_process.submit(load, path).result()
            print(f"| {path.name} | {seconds:.1f} | {peak / raw_bytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
