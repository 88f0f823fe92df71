"""Simulators that no package index has. Each test runs if a variable names an interpreter that can import its simulator."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

from sb3_ext import load, make_vec_env
from sb3_ext.cli import main
from sb3_ext.core.errors import InputError
from tests.helpers import assert_same, weights
from tests.test_cli import train


def python_in(variable, simulator):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no interpreter with {simulator}")
    return os.environ[variable]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("error:.*(exact|new episodes)")
@pytest.mark.parametrize(("version", "suffix", "other"), [("1.0", "v1", "v0"), ("0.1", "v0", "v1")])
def test_assistive_gym_trains_resumes_exactly_and_is_scored_and_filmed(version, suffix, other, capfd):
    python = python_in(f"SB3_EXT_ASSISTIVE_GYM_{suffix.upper()}_PYTHON", f"Assistive Gym {version}")
    task = "assistive_gym/ScratchItchJacoHuman"
    flags = f"--algo dual_sac --env {task}-{suffix} --env-python {python} --env-kwargs max_episode_steps:8 --env-workers 1"
    run = train(f"{flags} -n 100 --eval-freq -1 --save-freq 60 -params n_envs:2 learning_starts:20 batch_size:16")
    final = run / f"assistive_gym-ScratchItchJacoHuman-{suffix}.zip"
    model = load(final)
    assert [policy.action_space.shape for policy in model.policy.agents.values()] == [(7,), (10,)]

    final.unlink()
    (run / "rl_model_100_steps.zip").unlink()
    assert main(["train", "--resume", str(run), "--verbose", "0"]) == 0
    assert_same(weights(load(final)), weights(model))

    capfd.readouterr()
    assert main(["eval", str(run), "--json", "--episodes", "1"]) == 0
    assert json.loads(capfd.readouterr().out)["episode_stats"].keys() == {"task_success", "mean_force_on_human"}
    assert main(["enjoy", str(run), "--video", "film.gif"]) == 0
    frames = imageio.mimread("film.gif")
    assert frames[0].shape[:2] == (360, 480) and np.any(frames[0] != frames[-1])
    with pytest.raises(InputError, match=f"has ScratchItchJacoHuman-{suffix}"):
        make_vec_env(f"{task}-{other}", python=python)


def test_obstacle_towers_own_package_gets_its_ports_and_its_towers():
    python = python_in("SB3_EXT_OBSTACLE_TOWER_PYTHON", "obstacle_tower_env")
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("ML-Agents listens on every interface, so it needs a network namespace: unshare and ip")
    binary = Path("tower.x86_64")
    stand_in = Path(__file__).parent / "stand_ins/unity_tower.py"
    binary.write_text(f'#!/bin/sh\nexec {shlex.join([python, str(stand_in)])} "$@"\n')
    binary.chmod(0o755)

    def sb3_ext(*words):
        offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        return subprocess.check_output([*offline, sys.executable, "-m", "sb3_ext", *words], text=True)

    flags = f"--env sb3_ext/ObstacleTower-v0 --env-kwargs environment_filename:{binary.absolute()} --env-workers 2 -n 24"
    small = "n_envs:4 n_steps:6 batch_size:24 n_epochs:1 policy_kwargs:dict(memory_size=8)"
    sb3_ext("train", *flags.split(), "--env-python", python, "--eval-freq", "-1", "-params", *small.split())
    (run,) = Path("logs/ppo").iterdir()
    trained_in = {episode["r"] / 3 for episode in load(run / "sb3_ext-ObstacleTower-v0.zip").ep_info_buffer}
    assert len(trained_in) == 8 and max(trained_in) > 1005
    results = json.loads(sb3_ext("eval", str(run), "--episodes", "5", "--json"))
    assert results["mean_reward"] == 3 * 1003
    assert results["episode_stats"] == {"floor": 2}  # The mean of the worker ids 0 to 4.
