"""Every section without a CNN of RL Zoo's off-policy files trains on the kernels.

Most of their simulators are not installed, so an env with the same kinds of space stands in for each.
"""

from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext import make_vec_env
from sb3_ext.core.registry import algorithm_class
from sb3_ext.zoo.building import build_model, with_preprocessing
from sb3_ext.zoo.config import read_config
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.yaml_file import read_mapping
from tests.envs import NoiseEnv, box
from tests.helpers import OnStep, weights

spec = find_spec("rl_zoo3")
if spec is None:
    pytest.skip("needs the zoo extra", allow_module_level=True)
HYPERPARAMS = Path(spec.origin).with_name("hyperparams")
SECTIONS = [
    (algo, name)
    for algo in ("dqn", "ddpg", "sac", "td3", "tqc")
    for name, section in read_mapping(HYPERPARAMS / f"{algo}.yml").items()
    if section["policy"] != "CnnPolicy"
]
# None of these bears on the choice of back end.
SHORT = {"buffer_size": 1000, "learning_starts": 15, "batch_size": 8, "gradient_steps": 2}


class Goals(NoiseEnv):
    def __init__(self):
        super().__init__(spaces.Dict({"observation": box(4), "achieved_goal": box(2), "desired_goal": box(2)}))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)


def stand_in(algo, policy):
    if policy == "MultiInputPolicy":
        return Goals()
    return NoiseEnv(action_space=gym.spaces.Discrete(3) if algo == "dqn" else None)


@pytest.mark.parametrize(("algo", "name"), SECTIONS)
def test_a_section_trains_on_the_kernels(algo, name):
    config = read_config(HYPERPARAMS / f"{algo}.yml", algorithm_class(algo), name, SHORT)
    n_envs = config.values.get("n_envs", 1)
    env = with_preprocessing(make_vec_env(lambda: stand_in(algo, config.values["policy"]), n_envs), config)
    model = build_model(RunSettings(algo, name, seed=0, device="cpu"), config, env, verbose=0)
    before = weights(model)
    model.learn(config.values["n_timesteps"], OnStep(lambda _: model._n_updates == 0))
    assert model.active_backend == "tuned"
    assert not np.array_equal(weights(model), before)
