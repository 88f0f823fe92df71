"""Run folders that a signal interrupted in mid-episode."""

import csv
import shutil
import signal
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList

from sb3_ext import load
from sb3_ext.cli import main
from tests.release import envs, write_yaml
from tests.release.commands import run

STOP = 46
TOTAL = 80
_SMALL = {"n_timesteps": TOTAL, "buffer_size": 100, "learning_starts": 20, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
_FLAT = {**_SMALL, "env_wrapper": "gymnasium.wrappers.FlattenObservation"}
_NOISE = {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.2}
_HINDSIGHT = {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": {"n_sampled_goal": 2}}
# Resuming replays the open episode and checks it bit for bit. This env has no sines, so every CPU repeats it.
_ENV = "release/Reach-v0"
# A folder's name starts with its algorithm's.
_CONFIGS = {
    "sac": {**_FLAT, "normalize": True, "learning_rate": "lin_1e-2"},
    "td3": {**_FLAT, **_NOISE, "n_envs": 2},
    "tqc": {**_FLAT, "n_steps": 3},
    "tqc-her": {**_SMALL, **_HINDSIGHT},
}


def no_hindsight() -> dict[str, Any]:
    """With these ``custom_objects``, a model opens without the env that hindsight replay needs."""
    return {"replay_buffer_class": None, "replay_buffer_kwargs": {}}


def final_model(folder: Path) -> BaseAlgorithm:
    (path,) = folder.glob("*-v[0-9].zip")
    return load(path, device="cpu", custom_objects=no_hindsight())


def statistics_of(model: BaseAlgorithm) -> list[float]:
    """The moments and the counts of its normaliser, if it has one."""
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        return []
    numbers = []
    for moments in (normalizer.obs_rms, normalizer.ret_rms):
        numbers += np.hstack([moments.mean, moments.var, moments.count]).tolist()
    return numbers


def counters_of(folder: Path) -> dict[str, Any]:
    """What a finished run has counted. None of it depends on how a CPU rounds."""
    model = final_model(folder)
    with (folder / "progress.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["time/episodes"]]
    with np.load(folder / "evaluations.npz") as evaluations:
        evaluated_at = evaluations["timesteps"].tolist()
    return {
        "timesteps": model.num_timesteps,
        "updates": model._n_updates,
        "steps of the critic's optimiser": int(model.critic.optimizer.state_dict()["state"][0]["step"]),
        "last learning rate": round(model.critic.optimizer.param_groups[0]["lr"], 9),
        "logged steps": [int(row["time/total_timesteps"]) for row in rows],
        "logged episodes": [int(row["time/episodes"]) for row in rows],
        "evaluated at": evaluated_at,
        "lines of the monitors": [len(path.read_text().splitlines()) for path in sorted(folder.glob("*.monitor.csv"))],
    }


def write_unfinished_runs(folder: Path) -> None:
    """Each run, with the counters at which it ends if nothing interrupts it."""
    folder.mkdir()
    expected = {}
    for name, config in _CONFIGS.items():
        algo = name.partition("-")[0]
        words = ["train", "--algo", algo, "--env", _ENV, "--gym-packages", envs.__name__, "-conf", "config.yml"]
        words += ["--seed", "0", "--device", "cpu", "--save-replay-buffer"]
        words += ["--eval-freq", "20", "--eval-episodes", "1", "--log-interval", "1"]
        with TemporaryDirectory() as scratch, chdir(scratch):
            write_yaml(Path("config.yml"), config)
            statistics = _interrupt(words)
            run(*words)
            interrupted, unbroken = sorted(Path("logs", algo).iterdir())
            shutil.copytree(interrupted, folder / name)
            expected[name] = {"statistics at the stop": statistics, "counters at the end": counters_of(unbroken)}
    write_yaml(folder / "expected.yml", expected)


def _interrupt(words: list[str]) -> list[float]:
    """Train until ``STOP``, and return the normaliser's statistics of that moment."""
    on_step = CallbackList.on_step
    statistics = []

    def signal_at_the_stop(callback: CallbackList) -> bool:
        if callback.model.num_timesteps == STOP:
            statistics.extend(statistics_of(callback.model))
            signal.raise_signal(signal.SIGTERM)
        return on_step(callback)

    with patch.object(CallbackList, "on_step", signal_at_the_stop):
        status = main([*words, "--verbose", "0"])
    assert status == 128 + signal.SIGTERM
    return statistics
