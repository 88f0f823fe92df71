"""Small runs of any algorithm in the table, for the contract test and the fixtures.

`python -m tests.contract resume NAME FILE OUT` finishes a run in a new process.
`python -m tests.contract fixtures` writes the fixtures that are missing for today's format, and never rewrites one.
"""

import inspect
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext import CheckpointCallback, load, make_vec_env, resume
from sb3_ext.base.algorithms import ALGORITHMS, OURS, algorithm_class
from sb3_ext.common import replay_files
from sb3_ext.common.model_file import FORMAT_VERSION
from sb3_ext.zoo.schema import key_types
from tests.envs import TwoRobots

NAMES = [name for name, entry in ALGORITHMS.items() if OURS in entry.packages]
FIXTURES = Path(__file__).parent / "fixtures"
N_ENVS, TOTAL, HALF = 2, 192, 96
# Each algorithm gets those of these that it takes.
SMALL = {
    "n_steps": 16,
    "batch_size": 16,
    "n_epochs": 2,
    "learning_starts": 32,
    "buffer_size": 1000,
    "learning_rate": LinearSchedule(1e-3, 0, 1),
    "policy_kwargs": {"net_arch": [8]},
}


def raw_env(name):
    """Two robots with their own rewards, or CartPole for an algorithm that needs discrete actions."""
    is_discrete = "exploration_fraction" in inspect.signature(algorithm_class(name)).parameters
    return gym.make("CartPole-v1") if is_discrete else TwoRobots(length=7)


def training_env(name):
    return make_vec_env(lambda: raw_env(name), N_ENVS, normalize=True)


def build(name, seed=0, **kwargs):
    cls = algorithm_class(name)
    small = {key: value for key, value in SMALL.items() if key in key_types(cls)}
    if "buffer_size" in small:
        small.pop("n_steps", None)  # Off-policy, it would ask for n-step returns.
    return cls("MlpPolicy", training_env(name), seed=seed, **small, **kwargs)


def checkpoints(folder):
    return CheckpointCallback(HALF // N_ENVS, folder, save_replay_buffer=True)


def write_checkpoint(name, folder):
    with TemporaryDirectory() as scratch:
        model = build(name).learn(TOTAL, checkpoints(scratch))
        folder.mkdir(parents=True)
        for path in Path(scratch).glob(f"*_{HALF}_steps.*"):
            shutil.copy(path, folder)
        for blocks in Path(scratch).glob("*_blocks"):
            replay_files.remove_unused_blocks(shutil.copytree(blocks, folder / blocks.name), folder.glob("*.pkl"))
    return model


def write_blocks_fixture(folder):
    with patch.object(replay_files, "BLOCK_BYTES", 2048):
        np.savez(folder / "expected.npz", stored=write_checkpoint("gac", folder).replay_buffer.observations[: HALF // N_ENVS])


def write_fixture(name, folder):
    write_checkpoint(name, folder)
    model = load(folder / f"rl_model_{HALF}_steps.zip", training_env(name))
    obs = np.stack([model.observation_space.sample() for _ in range(5)])
    np.savez(folder / "expected.npz", obs=obs, actions=model.predict(model.env.normalize_obs(obs), deterministic=True)[0])


if __name__ == "__main__":
    th.set_num_threads(1)
    if sys.argv[1] == "resume":
        name, file, out = sys.argv[2:]
        resume(file, training_env(name), checkpoints(Path(out).parent / "more")).save(out)
    else:
        for name in NAMES:
            if not (folder := FIXTURES / f"format-{FORMAT_VERSION}" / name).exists():
                write_fixture(name, folder)
        if not (folder := FIXTURES / f"blocks-{replay_files.FORMAT_VERSION}").exists():
            write_blocks_fixture(folder)
