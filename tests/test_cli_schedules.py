"""Schedules and curricula on the command line."""

from pathlib import Path

import pytest

from sb3_ext import Schedule, load, make_model
from sb3_ext.cli import main
from tests.helpers import assert_same, log_rows, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401

CONFIG = """
default:
  n_timesteps: 128
  n_steps: 16
  n_envs: 2
  batch_size: 32
  n_epochs: 1
  normalize: true
  learning_rate: {cosine: [1e-3, 1e-5]}
  gamma: {piecewise: {0: 0.5, 0.5: 0.9}}
  curriculum:
    max_torque: {levels: [1, 2]}
    g: {linear: [2, 10]}
"""
PENDULUM = "--env Pendulum-v1 -conf ppo.yml --eval-freq -1"


@pytest.fixture(autouse=True)
def config(in_empty_folder):  # noqa: F811
    Path("ppo.yml").write_text(CONFIG)


def column(run, key):
    return [float(row[key]) for row in log_rows(run / "progress.csv") if row.get(key)]


def test_a_run_follows_its_config_and_resumes_exactly(capsys):
    assert main(["check", "ppo.yml"]) == 0
    run = train(f"{PENDULUM} --save-freq 64")
    assert column(run, "train/gamma") == pytest.approx([0.7, 0.9, 0.9, 0.9])
    assert column(run, "curriculum/g/value") == pytest.approx([2, 4, 6, 8])
    expected = weights(load(run / "Pendulum-v1")), log_rows(run / "progress.csv")
    for name in ("Pendulum-v1.zip", "rl_model_128_steps.zip"):
        (run / name).unlink()
    assert main(["train", "--resume", str(run)]) == 0
    assert_same((weights(load(run / "Pendulum-v1")), log_rows(run / "progress.csv")), expected)
    assert main(["eval", str(run), "--episodes", "1"]) == 0
    assert "warning" not in capsys.readouterr().err


def test_a_model_from_a_config_takes_schedules_and_says_that_it_lacks_the_curriculum():
    with pytest.warns(UserWarning, match="curriculum is not part of the model"):
        model = make_model("ppo", "Pendulum-v1", config="ppo.yml", gamma=Schedule(linear=[0.25, 0.75]))
    assert model.env.gamma == 0.25
    assert model.learn(32).env.gamma == 0.75


def test_a_fine_tune_warns_of_a_spent_rate_or_starts_the_schedules_again(capsys):
    model = train(f"{PENDULUM} -n 512") / "Pendulum-v1.zip"
    train(f"{PENDULUM} -n 64 -i {model}")
    assert "89% through the schedule of learning_rate" in capsys.readouterr().err
    run = train(f"{PENDULUM} -i {model} --restart-schedules")
    assert "warning" not in capsys.readouterr().err
    assert column(run, "train/gamma") == pytest.approx([0.7, 0.9, 0.9, 0.9])
    assert column(run, "train/learning_rate")[1] == pytest.approx((1e-3 + 1e-5) / 2)


def test_a_restart_anneals_the_noise_again_without_another_warm_up():
    arguments = "--algo td3 --env Pendulum-v1 -n 20 --eval-freq -1 --save-replay-buffer --env-kwargs max_episode_steps:2"
    arguments += " -params n_envs:1 train_freq:1 gradient_steps:1 buffer_size:99 batch_size:4 learning_starts:10"
    arguments += " noise_type:normal noise_std:lin_0.5 policy_kwargs:dict(net_arch=[4])"
    run = train(f"{arguments} -i {train(arguments)}/Pendulum-v1.zip --restart-schedules")
    assert column(run, "train/noise_std") == pytest.approx([0.3, 0.1])
    assert load(run / "Pendulum-v1")._n_updates == 10 + 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-params", "curriculum:{max_torgue: {levels: [1]}}"], "Did you mean 'max_torque'?"),
        (["-params", "normalize:{gamma: 0.9}"], "The normaliser follows the schedule of gamma"),
        (["--stock"], "gamma cannot follow a schedule in PPO"),
        (["--restart-schedules"], "--restart-schedules is for a run that starts from a model"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(arguments, message, capsys):
    assert main(["train", *PENDULUM.split(), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().glob("logs/*/*"))
