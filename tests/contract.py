"""Small runs of any algorithm in the table, for the contract test and the fixtures.

`python -m tests.contract` writes the fixtures that are missing for today's format, and never rewrites one.
"""

import inspect
import shutil
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ext import CheckpointCallback, load, make_vec_env, resume
from sb3_ext.common import replay_files
from sb3_ext.common.model_file import FORMAT_VERSION
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.registry import algorithm_class
from sb3_ext.envs.normalization import statistics_of
from sb3_ext.zoo.schema import key_types
from tests.envs import NoiseEnv, TwoRobots

NAMES = [name for name, entry in BUILT_IN.items() if entry.own is not None]
FIXTURES = Path(__file__).parent / "fixtures"
N_ENVS, TOTAL, HALF = 2, 192, 96
# Each algorithm gets those of these that it takes.
SMALL = {
    "n_steps": 16,
    "batch_size": 16,
    "n_epochs": 2,
    "learning_starts": 32,
    "buffer_size": 1000,
    **dict.fromkeys(("double_q", "dueling", "prioritized_replay", "param_noise"), True),
    "target_update_interval": 20,
    "critic_learning_rate": LinearSchedule(2e-3, 0, 1),
    "warmup_epochs": 3,
    "discriminator_arch": [8],
    "learning_rate": LinearSchedule(1e-3, 0, 1),
    "policy_kwargs": {"net_arch": [8]},
}


def takes_one_raw_env(name):
    return "n_workers" in key_types(algorithm_class(name))


def n_envs(name):
    return 1 if takes_one_raw_env(name) else N_ENVS


def raw_env(name):
    """Two robots with their own rewards, or an env with the discrete actions that the algorithm needs by default."""
    if takes_one_raw_env(name):
        return NoiseEnv(action_space=gym.spaces.Discrete(2), time_limit=8, end_chance=0)
    is_discrete = "exploration_fraction" in inspect.signature(algorithm_class(name)).parameters
    return gym.make("CartPole-v1") if is_discrete else TwoRobots(length=7)


def training_env(name):
    return make_vec_env(lambda: raw_env(name), n_envs(name), normalize=not takes_one_raw_env(name))


def statistics(env):
    return None if (normalizer := unwrap_vec_normalize(env)) is None else statistics_of(normalizer)


def actions_for(model, obs):
    """Deterministic ones, for raw observations."""
    normalizer = model.get_vec_normalize_env()
    return model.predict(obs if normalizer is None else normalizer.normalize_obs(obs), deterministic=True)[0]


def required(name):
    """The arguments that have no default."""
    if "demonstrations" not in key_types(algorithm_class(name)):
        return {}
    rng = np.random.default_rng(0)
    return {"demonstrations": [{"obs": rng.random((8, 4)), "acts": rng.random((7, 2)), "terminal": n % 2} for n in range(3)]}


def build(name, seed=0, **kwargs):
    cls = algorithm_class(name)
    small = {key: value for key, value in SMALL.items() if key in key_types(cls)}
    if "buffer_size" in small:
        small.pop("n_steps", None)  # Off-policy, it would ask for n-step returns.
    return cls("MlpPolicy", training_env(name), seed=seed, **small, **required(name), **kwargs)


def checkpoints(name, folder):
    return CheckpointCallback(HALF // n_envs(name), folder, save_replay_buffer=True)


def write_checkpoint(name, folder):
    with TemporaryDirectory() as scratch:
        model = build(name).learn(TOTAL, checkpoints(name, scratch))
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
    np.savez(folder / "expected.npz", obs=obs, actions=actions_for(model, obs))


def finish(name, file, out):
    """For a new process."""
    th.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    resume(file, training_env(name), checkpoints(name, out.parent / "more")).save(out)


if __name__ == "__main__":
    th.set_num_threads(1)
    for name in NAMES:
        if not (folder := FIXTURES / f"format-{FORMAT_VERSION}" / name).exists():
            write_fixture(name, folder)
    if not (folder := FIXTURES / f"blocks-{replay_files.FORMAT_VERSION}").exists():
        write_blocks_fixture(folder)
