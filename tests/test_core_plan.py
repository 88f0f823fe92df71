"""How the command line shares cores among env workers, kernel threads, jobs and ranks."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from sb3_ext import load
from sb3_ext.cli import main
from sb3_ext.zoo import core_plan
from sb3_ext.zoo.building import config_for
from sb3_ext.zoo.core_plan import could_notice_workers, fastest_worker_count, plan_cores, seconds_per_env_step
from sb3_ext.zoo.run_folder import RunSettings
from tests.helpers import assert_same, log_rows, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401
from tests.test_cli_resume import PENDULUM, cut_back

LAUNCHED = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(core_plan, "usable_cores", lambda: 16)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture
def own_env():
    gym.register("OwnProbe-v0", "tests.worker_envs:Probe")
    yield "OwnProbe-v0"
    del gym.registry["OwnProbe-v0"]


def run_of(env="Pendulum-v1", values=None, algo="ppo", **flags):
    settings = RunSettings(algo, env, 0, **flags)
    return settings, config_for(settings, None, {"n_envs": 8, "n_timesteps": 10**6, **(values or {})})


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ({}, {}, "8 env workers and 16 kernel threads, chosen for 16 cores"),
        ({"n_jobs": 4}, {}, "4 env workers and 4 kernel threads, chosen for 4 cores"),
        ({"n_jobs": 40}, {}, "1 env worker and 1 kernel thread, chosen for 1 core"),
        ({}, {**LAUNCHED, "LOCAL_WORLD_SIZE": "8"}, "2 env workers and 2 kernel threads, chosen for 2 cores"),
        ({}, {"OMP_NUM_THREADS": "1"}, "1 env worker and 1 kernel thread, chosen for 1 core"),
        ({"num_threads": "auto"}, {"OMP_NUM_THREADS": "1"}, "8 env workers and 16 kernel threads, chosen for 16 cores"),
        ({"num_threads": 2}, {}, "2 env workers and 2 kernel threads, chosen for 2 cores"),
        ({"num_threads": 1, "env_workers": "auto"}, {}, "8 env workers and 1 kernel thread, chosen for 16 cores"),
        ({"num_threads": 3, "env_workers": 99}, {}, "8 env workers and 3 kernel threads"),
        ({"vec_env": "subproc", "stock": True}, {}, "1 env worker, chosen for 16 cores"),
    ],
)
def test_the_cores_are_shared_and_limits_are_obeyed(flags, environment, expected, monkeypatch):
    monkeypatch.setattr(core_plan, "seconds_per_env_step", lambda *_: 0.01)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert str(plan_cores(*run_of(**flags))) == expected


def test_workers_start_unasked_only_for_long_runs_without_code_of_the_users(own_env, monkeypatch):
    monkeypatch.setattr(core_plan, "seconds_per_env_step", lambda *_: 0.01)
    for env, values in ((own_env, {}), ("Pendulum-v1", {"n_timesteps": 100})):
        assert plan_cores(*run_of(env, values)).env_workers == 1
        assert plan_cores(*run_of(env, values, env_workers="auto")).env_workers == 8


@pytest.mark.parametrize(
    ("env", "values", "flags", "expected"),
    [
        ("HalfCheetah-v5", {"env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper"}, {}, False),
        ("PongNoFrameskip-v4", {"callback": "sb3_ext.PhaseTimerCallback"}, {}, False),
        ("mamujoco/Ant-2x4", {}, {}, False),
        ("pettingzoo/tictactoe_v3", {}, {}, False),
        ("sb3_ext/ScratchAssist-v0", {}, {}, False),
        ("sb3_ext/ObstacleTower-v0", {}, {}, True),
        ("Pendulum-v1", {"env_wrapper": "tests.worker_envs.Reporting"}, {}, True),
        ("Pendulum-v1", {"callback": "tests.helpers.OnStep"}, {}, True),
        ("Pendulum-v1", {"vec_env_wrapper": "gymnasium_mine.Wrapper"}, {}, True),
        ("Pendulum-v1", {"env_kwargs": {"render_mode": "human"}}, {}, True),
        ("Pendulum-v1", {}, {"eval_env_kwargs": ["render_mode:human"]}, True),
        ("Pendulum-v1", {}, {"gym_packages": ["tests.envs"]}, True),
    ],
)
def test_any_code_of_the_users_could_notice_workers(env, values, flags, expected):
    assert could_notice_workers(*run_of(env, values, **flags)) == expected


def test_an_env_with_masks_gets_no_random_actions():
    assert seconds_per_env_step(*run_of("open_spiel/tic_tac_toe", algo="dual_ppo")) is None


def test_cheap_envs_get_no_workers_and_no_worker_is_started_for_nothing():
    assert fastest_worker_count(8e-6, 8, 64) == fastest_worker_count(25e-6, 8, 64) == 1
    assert fastest_worker_count(1e-2, 64, 64) == 64
    assert fastest_worker_count(1e-2, 8, 7) == 4  # Seven would also leave one with two envs.
    assert 4 < fastest_worker_count(1e-4, 64, 64) < 16


@pytest.mark.parametrize("deed", ["global", "global build"])
def test_an_env_that_draws_from_the_global_generator_is_not_spread(deed, own_env):
    assert seconds_per_env_step(*run_of(own_env)) > 0
    run = run_of(own_env, {"env_kwargs": {"deed": deed}}, env_workers="auto")
    assert seconds_per_env_step(*run) is None and plan_cores(*run).env_workers == 1


def test_a_run_on_workers_resumes_without_them_and_scores_the_same_on_either(capsys):
    arguments = f"{PENDULUM} -n 512 --seed 0 --save-freq 256 --eval-freq 200 --eval-episodes 2"
    children = psutil.Process().children()
    assert main(["train", *arguments.split(), "--env-workers", "2", "--num-threads", "auto", "--verbose", "0"]) == 0
    assert "Using 2 env workers and 16 kernel threads, chosen for 16 cores\n" in capsys.readouterr().out
    assert psutil.Process().children() == children
    run = Path("logs/ppo/Pendulum-v1_1")
    moved = shutil.copytree(run, Path("moved"))
    cut_back(moved, 256)
    assert main(["train", "--resume", "moved", "--env-workers", "1", "--num-threads", "1"]) == 0
    output = capsys.readouterr()
    assert "Using 1 env worker and 1 kernel thread\n" in output.out and "warning" not in output.err
    assert_same(weights(load(moved / "Pendulum-v1")), weights(load(run / "Pendulum-v1")))
    assert_same(dict(np.load(moved / "evaluations.npz")), dict(np.load(run / "evaluations.npz")))
    assert log_rows(moved / "1.monitor.csv") == log_rows(run / "1.monitor.csv") != []
    assert scores(run, capsys, "--env-workers", "2") == scores(run, capsys)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-workers 0", "at least 1"),
        ("--env-workers 2 --vec-env subproc", "Leave out one"),
        ("--num-threads all", "'all'"),
    ],
)
def test_bad_flags_are_refused_in_one_line_before_there_is_a_folder(flags, message, capsys):
    try:
        status = main(["train", "--env", "Pendulum-v1", *flags.split()])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2 and message in line and not Path("logs").exists()
