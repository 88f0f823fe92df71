"""The Fetch kit on the real simulator, with a model that its shipped config trained."""

import math

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import OptionA3C, evaluate, load, make_vec_env
from sb3_ext.algorithms.options.skills.fetch import FetchSkills
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.tasks.fetch import KnockedBlock
from tests.contract import FIXTURES
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

FETCH, ROTATED = "FetchPickAndPlace-v4", "FetchPickAndPlaceRotated-v0"
TRAINED = FIXTURES / "fetch.zip"
pytestmark = pytest.mark.filterwarnings("ignore:Since .* was written")


def test_the_released_model_solves_the_task_without_its_teachers_and_an_untrained_controller_does_not(monkeypatch):
    for teacher in ("_approach", "_grasp", "_retract"):
        monkeypatch.setattr(FetchSkills, teacher, lambda *_: pytest.fail("A teacher was asked."))
    env = make_vec_env(FETCH, 2, seed=0)
    assert evaluate_policy(load(TRAINED), env, 6)[0] > -25  # It pays -1 for each of 50 steps until the block is at its goal.
    assert evaluate(OptionA3C("MlpPolicy", FETCH, behaviours=TRAINED, seed=0), env, 6, seed=0).success_rate < 0.2


def test_the_controller_approaches_again_after_a_knock():
    model, env = load(TRAINED), KnockedBlock(env_constructor(FETCH)(max_episode_steps=80))
    (obs, _), state, after_knock = env.reset(seed=3), None, []
    assert obs["desired_goal"][2] > 0.5
    for _ in range(80):
        action, state = model.predict(obs, state, deterministic=True)
        obs, *_, info = env.step(action)
        after_knock += [model.policy.names[state[2][0]]] * info["was_knocked"]
    assert "approach" in after_knock and info["is_success"]


@pytest.mark.parametrize("yaw_control", [True, False])
def test_the_teacher_turns_the_gripper_towards_the_block_and_keeps_it_pointing_down(yaw_control):
    env, yaws = env_constructor(ROTATED)(yaw_control=yaw_control), []
    approach = FetchSkills().options(env.observation_space, env.action_space)["approach"].policy
    for seed in range(6):
        obs, _ = env.reset(seed=seed)
        yaws.append(obs["observation"][13])
        for _ in range(9):
            obs = env.step(approach(obs).clip(-1, 1).astype(np.float32))[0]
        data = env.unwrapped.data
        gripper, block = (data.body(name).xmat.reshape(3, 3) for name in ("robot0:gripper_link", "object0"))
        assert gripper[2, 0] == pytest.approx(-1, abs=0.01)
        assert gripper[:, 1] == pytest.approx(block[:, 1] if yaw_control else [0, 1, 0], abs=0.05)
        assert obs["observation"][25] == pytest.approx(yaws[-1] * yaw_control, abs=0.05)
    assert -math.pi / 4 <= min(yaws) < -0.2 and 0.2 < max(yaws) <= math.pi / 4


def test_the_command_runs_every_stage_and_counts_all_their_episodes(capsys):
    run = train(f"--algo option_a3c --env {ROTATED} -n 200 --eval-freq -1 -params cloning_steps:100")
    assert (scores(run, capsys)["train_episodes"], load(run / ROTATED)._n_updates) == (4, 2)


def test_the_end_to_end_baseline_trains(capsys):
    small = "learning_starts:60 batch_size:8 buffer_size:200 policy_kwargs:dict(net_arch=[8])"
    assert scores(train(f"--algo tqc --env {FETCH} -n 64 --eval-freq -1 -params {small}"), capsys)["timesteps"] == 64


def test_a_mujoco_that_cannot_build_fetch_is_named_with_the_cure(monkeypatch):
    build = env_constructor(FETCH)
    monkeypatch.setattr(mujoco, "__version__", "3.12.0")
    monkeypatch.setattr(mujoco, "mjtJoint", type("Unequal", (), dict.fromkeys(mujoco.mjtJoint.__members__)))
    with pytest.raises(gym.error.DependencyNotInstalled, match=r"MuJoCo 3\.12\.0.*'mujoco<3\.12'"):
        build()
