"""The fast recipe of SAC, TD3 and TQC, and the runs that it does not fit."""

import gymnasium as gym
import pytest

from sb3_ext import load, make_model
from sb3_ext.core.registry import algorithm_class
from sb3_ext.zoo.config import read_config, shipped_config
from tests.envs import NoiseEnv
from tests.test_cli import in_empty_folder, train  # noqa: F401

ALGOS = pytest.mark.parametrize("algo", ["sac", "td3", "tqc"])
ENV = "MountainCarContinuous-v0"


@ALGOS
def test_the_recipe_trains_on_the_kernels(algo):
    model = make_model(algo, ENV, seed=0, learning_starts=16, buffer_size=800).learn(40)
    assert (model.active_backend, model.n_envs, model._n_updates) == ("tuned", 8, 3 * model.gradient_steps)


@ALGOS
@pytest.mark.parametrize("env_id", [ENV, "HalfCheetah-v5"])
@pytest.mark.parametrize(
    ("stock", "overrides"), [(True, {}), (False, {"policy": "CnnPolicy"}), (False, {"train_freq": [1, "episode"]})]
)
def test_a_run_that_it_does_not_fit_has_sb3s_settings(algo, env_id, stock, overrides):
    config = read_config(shipped_config(algo), algorithm_class(algo, stock=stock), env_id, overrides)
    assert config.values.keys() - overrides.keys() <= {"n_timesteps", "noise_type", "noise_std"}


@pytest.mark.parametrize(("stock", "can_normalize"), [(True, True), (False, False)])
def test_fetch_keeps_its_hindsight_without_the_recipe(stock, can_normalize):
    config = read_config(
        shipped_config("tqc"), algorithm_class("tqc", stock=stock), "FetchPush-v4", can_normalize=can_normalize
    )
    assert config.written["replay_buffer_class"] == "HerReplayBuffer"
    assert "normalize" not in config.written


def test_a_run_that_ends_within_its_warm_up_says_that_it_learns_nothing(capsys):
    flags = f"--algo sac --env {ENV} -n 16 --eval-freq -1 -params buffer_size:80"
    train(flags)
    assert "ends after 16 steps, but updates begin after 5,000" in capsys.readouterr().err
    train(f"{flags} learning_starts:8")
    assert "learn nothing" not in capsys.readouterr().err


def test_a_model_goes_on_with_the_section_that_fits_it(capsys):
    flags = f"--algo sac --env {ENV} -n 8 --eval-freq -1 -params buffer_size:80"
    for first, section, batch_size in (("--stock", "stock", 256), ("", "default", 128)):
        earlier = train(f"{flags} {first}") / ENV
        capsys.readouterr()
        assert load(train(f"{flags} -i {earlier}.zip") / ENV).batch_size == batch_size
        assert f"takes the section {section!r}" in capsys.readouterr().out


def test_a_discrete_observation_is_not_normalised():
    model = make_model("sac", lambda: NoiseEnv(gym.spaces.Discrete(3)), learning_starts=8, buffer_size=80).learn(24)
    assert (model.get_vec_normalize_env(), model._n_updates) == (None, 2 * model.gradient_steps)
