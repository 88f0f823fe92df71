"""A shipped config from Python."""

from pathlib import Path

import gymnasium as gym
import pytest
import torch as th
import yaml

from sb3_ext import load, make_model
from sb3_ext.zoo.config import shipped_config
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401


def test_it_learns_what_the_command_line_learns():
    model = make_model("GAC", "MountainCarContinuous-v0", seed=3, n_envs=2, learning_starts=40, random_steps=20, gamma=0.9)
    model.learn(60)
    flags = "--algo gac --env MountainCarContinuous-v0 --seed 3 -n 60 --eval-freq -1"
    run = train(f"{flags} -params n_envs:2 learning_starts:40 random_steps:20 gamma:0.9")
    assert (model.env.num_envs, model.env.gamma, model.env.norm_reward, model.verbose) == (2, 0.9, False, 0)
    assert_same(weights(model), weights(load(run / "MountainCarContinuous-v0")))


def test_a_function_takes_the_default_section_and_the_constructor_takes_python_objects():
    default = yaml.safe_load(shipped_config("td3").read_text())["default"]
    policy_kwargs = {"net_arch": [8], "activation_fn": th.nn.ELU}
    model = make_model("td3", lambda: gym.make("Pendulum-v1", g=3), policy_kwargs=policy_kwargs, learning_rate=lambda _: 0.5)
    assert model.env.get_attr("g") == [3] * default.get("n_envs", 1)
    assert (model.lr_schedule(1), model.policy.activation_fn) == (0.5, th.nn.ELU)
    assert model.action_noise is not None


def test_settings_may_be_spelled_as_in_a_config():
    model = make_model("ppo", "CartPole-v1", learning_rate="lin_0.5", ent_coef={"linear": [0.25, 0]}, device="cpu")
    assert (model.lr_schedule(0.5), model.ent_coef) == (0.25, 0.25)


def test_a_file_of_ones_own_is_read_and_its_callbacks_are_named():
    Path("own.yml").write_text("default:\n  n_steps: 7\n  callback: sb3_ext.PhaseTimerCallback\n")
    with pytest.warns(UserWarning, match="callbacks are not part of the model"):
        assert make_model("a2c", "CartPole-v1", config="own.yml").n_steps == 7


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (("sca", "Pendulum-v1"), {}, "Did you mean 'sac'"),
        (("sac", gym.make("Pendulum-v1")), {}, "lambda: MyEnv"),
        (("sac", "Pendulum-v1"), {"n_envs": 0}, "n_envs"),
        (("sac", "Pendulum-v1"), {"bach_size": 3}, "bach_size"),
        (("sac", "Pendulum-v1"), {"n_timesteps": 3}, r"learn\(\)"),
    ],
)
def test_a_mistake_is_named(arguments, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_model(*arguments, **settings)
