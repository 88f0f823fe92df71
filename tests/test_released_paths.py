import pickle
import subprocess
import sys
from importlib import import_module

import gymnasium as gym
import pytest

import sb3_ext
from sb3_ext.released_paths import _TODAYS_MODULES


@pytest.mark.parametrize(("released", "today"), _TODAYS_MODULES.items())
def test_a_released_path_gives_todays_module(released, today):
    if today.endswith("fetch"):
        pytest.importorskip("gymnasium_robotics")
    assert import_module(released) is import_module(today)


def test_a_pickle_and_an_entry_point_of_the_release_still_load():
    assert pickle.loads(b"csb3_ext.base.options\nOption\n.") is sb3_ext.Option
    assert gym.make(gym.envs.registration.EnvSpec("Old-v0", "sb3_ext.envs.partial:CartPoleWithoutVelocities")).reset()


def test_such_a_path_can_be_the_first_import_and_others_stay_missing():
    code = "from sb3_ext.base.agents import AgentSpec; print(AgentSpec.__name__); import sb3_ext.base.nothing"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.stdout == "AgentSpec\n"
    assert "No module named 'sb3_ext.base.nothing'" in result.stderr
