"""What every algorithm of ours must do. One that joins the registry is tested here with no new code."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ext import load, make_vec_env, resume
from sb3_ext.core.registry import algorithm_class
from sb3_ext.persistence.model_file import FORMAT_VERSION
from tests.contract import (
    FIXTURES,
    HALF,
    LESSONS,
    NAMES,
    NAMES_WITH_FIXTURES,
    TOTAL,
    USUAL_LESSON,
    actions_for,
    build,
    checkpoints,
    finish,
    lesson_error,
    lesson_model,
    n_envs,
    raw_env,
    required,
    statistics,
    takes,
    those_it_takes,
    training_env,
)
from tests.helpers import Rows, assert_same, weights

every_algorithm = pytest.mark.parametrize("name", NAMES)


@every_algorithm
def test_it_builds_from_its_defaults_and_predicts(name):
    model = algorithm_class(name)("MlpPolicy", raw_env(name), **required(name))
    assert isinstance(model, BaseAlgorithm)
    obs = model.observation_space.sample()
    assert model.action_space.contains(model.predict(obs)[0])
    assert model.predict(np.stack([obs] * 3))[0].shape == (3, *model.action_space.shape)
    assert_same(model.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])


@every_algorithm
def test_it_takes_a_function_for_its_env(name):
    model = algorithm_class(name)("MlpPolicy", lambda: raw_env(name), **required(name))
    assert model.action_space == raw_env(name).action_space


@every_algorithm
def test_it_learns_and_logs_under_sb3s_keys(name):
    model = build(name)
    before, log = weights(model), Rows(model)
    assert model.learn(TOTAL, log_interval=1) is model
    assert model.num_timesteps == TOTAL
    assert not np.array_equal(weights(model), before)
    keys = "rollout/ep_rew_mean rollout/ep_len_mean time/fps time/time_elapsed time/total_timesteps train/learning_rate"
    # Off-policy, SB3 logs once for each env that ends an episode, and only the first of those rows follows an update.
    last = next(row for row in log.rows if row["time/total_timesteps"] == log.rows[-1]["time/total_timesteps"])
    assert {*keys.split(), "train/n_updates"} <= last.keys()


@every_algorithm
def test_a_seed_decides_the_run(name):
    first, again, other = (weights(build(name, seed).learn(TOTAL)) for seed in (1, 1, 2))
    assert_same(first, again)
    assert not np.array_equal(first, other)


class CollectsOnKernels(callbacks.BaseCallback):
    """Leaves only the updates to the model's own back end."""

    def _on_rollout_start(self):
        self.backend = self.model.backend
        self.model.backend = "tuned"

    def _on_rollout_end(self):
        self.model.backend = self.backend

    def _on_step(self):
        return True


def trained_on(backend, name):
    # Parameter noise, and the actions of a stochastic on-policy actor, come from each back end's own generator.
    model = build(name, backend=backend, **those_it_takes(name, {"param_noise": False}))
    model.learn(HALF, CollectsOnKernels() if isinstance(model, OnPolicyAlgorithm) else None)
    assert model.active_backend == backend
    return weights(model)


@pytest.mark.parametrize("name", [name for name in NAMES if takes(name, "backend")])
def test_the_two_back_ends_train_alike(name):
    on_torch = trained_on("torch", name)
    distance_moved = np.linalg.norm(on_torch - weights(build(name, **those_it_takes(name, {"param_noise": False}))))
    assert np.linalg.norm(trained_on("tuned", name) - on_torch) < 1e-2 * distance_moved


@every_algorithm
def test_it_learns_a_simple_task(name):
    model = lesson_model(name)
    assert lesson_error(name, model) > 0.3
    model.learn(LESSONS.get(name, USUAL_LESSON).steps)
    assert lesson_error(name, model) < 0.25


@every_algorithm
def test_it_saves_loads_and_trains_on_in_another_env(name, tmp_path):
    model = build(name).learn(HALF)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert_same(loaded.state_dict(), model.state_dict())
    loaded.set_env(make_vec_env(lambda: raw_env(name), n_envs(name)))
    assert_same(statistics(loaded.env), statistics(model.env))
    assert loaded.learn(HALF, reset_num_timesteps=False).num_timesteps == TOTAL


@every_algorithm
def test_stock_callbacks_run_and_save_complete_files(name, tmp_path):
    stock = [
        callbacks.CheckpointCallback(20, str(tmp_path), save_vecnormalize=True),
        callbacks.EvalCallback(training_env(name), eval_freq=30, n_eval_episodes=2, best_model_save_path=str(tmp_path)),
        callbacks.StopTrainingOnMaxEpisodes(10),
        callbacks.LogEveryNTimesteps(50),
    ]
    model = build(name).learn(100_000, stock, log_interval=None)
    assert model.num_timesteps < 100_000
    assert (tmp_path / "best_model.zip").exists()
    then = training_env(name).unwrapped
    if model.get_vec_normalize_env() is not None:
        then = type(model.env).load(tmp_path / "rl_model_vecnormalize_40_steps.pkl", then)
    assert_same(statistics(load(tmp_path / "rl_model_40_steps", raw_env(name)).env), statistics(then))


@every_algorithm
def test_a_run_equals_its_first_part_continued_in_a_new_process(name, tmp_path):
    unbroken = build(name).learn(TOTAL)
    build(name).learn(TOTAL, checkpoints(name, tmp_path))
    arguments = name, tmp_path / f"rl_model_{HALF}_steps.zip", tmp_path / "resumed.zip"
    with ProcessPoolExecutor(1, get_context("forkserver")) as new_process:
        new_process.submit(finish, *arguments).result()
    resumed = load(tmp_path / "resumed.zip", training_env(name))
    assert_same(resumed.get_parameters(), unbroken.get_parameters())
    assert_same(resumed.state_dict()["own"], unbroken.state_dict()["own"])
    assert_same(statistics(resumed.env), statistics(unbroken.env))


@pytest.mark.parametrize("name", NAMES_WITH_FIXTURES)
def test_it_has_a_fixture_in_todays_format(name):
    assert (FIXTURES / f"format-{FORMAT_VERSION}" / name).is_dir(), "Run `python -m tests.contract`."


@pytest.mark.filterwarnings("ignore:Since .* was written")
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_every_file_ever_released_loads_and_resumes(folder, tmp_path, recwarn):
    name, expected = folder.name, np.load(folder / "expected.npz")
    model = load(folder / f"rl_model_{HALF}_steps.zip", raw_env(name))
    np.testing.assert_allclose(actions_for(model, expected["obs"]), expected["actions"], rtol=1e-4, atol=1e-7)
    assert (
        resume(shutil.copytree(folder, tmp_path / "run"), training_env(name), checkpoints(name, tmp_path)).num_timesteps
        == TOTAL
    )
    assert not [each for each in recwarn if "new episodes" in str(each.message)]
