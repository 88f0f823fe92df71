"""Small runs of any registered algorithm, for the contract test and the fixtures.

`python -m tests.contract` writes the fixtures that are missing for today's format, and never rewrites one.
"""

import shutil
import warnings
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ext import CheckpointCallback, load, make_vec_env, resume
from sb3_ext.core.registry import algorithm_class, entry_named, registered_entries
from sb3_ext.envs.vec.normalization import statistics_of
from sb3_ext.persistence import replay_files
from sb3_ext.persistence.model_file import FORMAT_VERSION
from sb3_ext.zoo.schema import key_types
from tests.envs import NoiseEnv, Signs, TwoRobots

# Each algorithm that one of these modules registers is held to the contract, as ours are.
OUTSIDE_MODULES = ("tests.outside_algorithm", "examples.softmax_ddpg")
for module in OUTSIDE_MODULES:
    import_module(module)
ENTRIES = [entry for entry in registered_entries() if entry.own is not None]
NAMES = [entry.name for entry in ENTRIES]
NAMES_WITH_FIXTURES = [entry.name for entry in ENTRIES if entry.outside_module is None]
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
    "policy_delay": 2,
    "critic_learning_rate": LinearSchedule(2e-3, 0, 1),
    "warmup_epochs": 3,
    "discriminator_arch": [8],
    "learning_rate": LinearSchedule(1e-3, 0, 1),
    "policy_kwargs": {"net_arch": [8]},
}


class Lesson(NamedTuple):
    """How long an algorithm takes to learn to copy its observations, and the settings that it needs beside ``QUICK``."""

    steps: int
    settings: dict


# An action earns its whole reward at once, so nothing needs discounting.
QUICK = {
    "gamma": 0.0,
    "learning_rate": LinearSchedule(1e-2, 0, 1),
    "n_steps": 32,
    "batch_size": 64,
    "learning_starts": 64,
    "buffer_size": 1000,
    "policy_kwargs": {"net_arch": [16]},
}
USUAL_LESSON = Lesson(1500, {})
_NARROW_NOISE = {"policy_kwargs": {"net_arch": [16], "log_std_init": -1}}
LESSONS = {
    **dict.fromkeys(("a2c", "dual_a2c"), Lesson(4000, _NARROW_NOISE)),
    **dict.fromkeys(("acktr", "dual_acktr"), Lesson(12_000, {**_NARROW_NOISE, "learning_rate": LinearSchedule(0.1, 0, 1)})),
    "gac": Lesson(2000, {"reward_scale": 10}),
    "gail": Lesson(8000, {"n_steps": 128, "discriminator_learning_rate": 1e-2, "gradient_penalty": 0.1}),
}


def takes(name, argument):
    return argument in key_types(algorithm_class(name))


def acts_in_a_box(name):
    return "Box" in entry_named(name).action_spaces and not takes_one_raw_env(name)


def takes_one_raw_env(name):
    return takes(name, "n_workers")


def n_envs(name):
    return 1 if takes_one_raw_env(name) else N_ENVS


def raw_env(name):
    """Two robots with their own rewards, or an env with the discrete actions that the algorithm needs by default."""
    if takes_one_raw_env(name):
        return NoiseEnv(action_space=gym.spaces.Discrete(2), time_limit=8, end_chance=0)
    return TwoRobots(length=7) if acts_in_a_box(name) else gym.make("CartPole-v1")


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
    if not takes(name, "demonstrations"):
        return {}
    rng = np.random.default_rng(0)
    return {"demonstrations": [{"obs": rng.random((8, 4)), "acts": rng.random((7, 2)), "terminal": n % 2} for n in range(3)]}


def those_it_takes(name, settings):
    taken = {key: value for key, value in settings.items() if takes(name, key)}
    if "buffer_size" in taken:
        taken.pop("n_steps", None)  # Off-policy, it would ask for n-step returns.
    return deepcopy(taken)


def build(name, seed=0, **kwargs):
    settings = those_it_takes(name, SMALL) | required(name) | kwargs
    return algorithm_class(name)("MlpPolicy", training_env(name), seed=seed, **settings)


def lesson_model(name, seed=0, **kwargs):
    """On a task whose best action copies part of the observation, or else its sign."""
    settings = those_it_takes(name, QUICK) | LESSONS.get(name, USUAL_LESSON).settings | kwargs
    if takes(name, "demonstrations"):
        episodes = np.random.default_rng(0).uniform(-1, 1, (30, 11, 4))
        settings["demonstrations"] = [{"obs": obs, "acts": obs[:-1, [0, 2]], "terminal": False} for obs in episodes]
    env = make_vec_env(TwoRobots if acts_in_a_box(name) else Signs, n_envs(name))
    return algorithm_class(name)("MlpPolicy", env, seed=seed, **settings)


def lesson_error(name, model):
    """0 for the best policy, and about 0.5 for the best one that ignores its observations."""
    observations = np.random.default_rng(1).uniform(-1, 1, (200, 4)).astype(np.float32)
    best = observations[:, [0, 2]] if acts_in_a_box(name) else observations[:, 0] > 0
    return np.abs(actions_for(model, observations) - best).mean()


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
    for name in NAMES_WITH_FIXTURES:
        if not (folder := FIXTURES / f"format-{FORMAT_VERSION}" / name).exists():
            write_fixture(name, folder)
    if not (folder := FIXTURES / f"blocks-{replay_files.FORMAT_VERSION}").exists():
        write_blocks_fixture(folder)
