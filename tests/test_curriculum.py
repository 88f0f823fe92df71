"""A curriculum reaches its attribute wherever the envs run, and resumes exactly."""

import shutil
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.callbacks import EveryNTimesteps
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ext import DQN, PPO, CheckpointCallback, CurriculumCallback, DualPPO, OptionA3C, Schedule, make_vec_env, resume
from sb3_ext.core.errors import InputError
from sb3_ext.envs import GymnasiumVecEnv
from tests.envs import NoiseEnv
from tests.helpers import OnStep, Rows, assert_same, weights
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


class Ladder(NoiseEnv):
    """It pays ``pay``, and succeeds at the levels below 3. An episode keeps its level where no checkpoint can look."""

    def __init__(self):
        super().__init__(action_space=gym.spaces.Discrete(2), time_limit=5, end_chance=0)
        self.pay = 0.0
        level = [-1]
        self.set_level = lambda value: level.__setitem__(0, value)
        self.read_level = lambda: level[0]

    def reset(self, **kwargs):
        self.episode_level = self.read_level()
        return super().reset(**kwargs)

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        return obs, self.pay + self.episode_level, *ends, {"level": self.episode_level, "is_success": self.episode_level < 3}

    @property
    def height(self):
        return 2 * self.pay


class Forwarding(gym.Wrapper):
    """Like the wrappers of the old gym, it passes on reads but no writes."""

    def __getattr__(self, name):
        return getattr(self.env, name)


def steps_of(model, n_steps, curriculum):
    """The first env's reward and level at each step."""
    steps = []
    note = OnStep(lambda each: steps.append((each.locals["rewards"][0], each.locals["infos"][0]["level"])))
    model.learn(n_steps, [CurriculumCallback(curriculum), note])
    return np.array(steps).T


@pytest.mark.parametrize("cls", [PPO, sb3.PPO])
def test_by_steps_it_reaches_the_owner_from_the_first_episode_on(cls):
    model = cls("MlpPolicy", make_vec_env(Ladder, wrapper_class=Forwarding), **SMALL)
    log = Rows(model)
    rewards, levels = steps_of(model, 32, {"pay": Schedule(linear=[100, 500]), "set_level": {"levels": [7, 9]}})
    assert_same(rewards - levels, np.repeat([100, 200, 300, 400], 8))
    assert_same(levels, [7] * 20 + [9] * 12)
    assert [row["curriculum/pay/value"] for row in log.rows] == [100, 200, 300, 400]
    assert [row["curriculum/set_level/level"] for row in log.rows] == [0, 0, 1, 1]


def test_by_success_only_episodes_that_began_at_a_level_count_for_it():
    model = DQN("MlpPolicy", Ladder(), train_freq=1, learning_starts=1000, buffer_size=100, device="cpu")
    _, levels = steps_of(model, 60, {"set_level": {"levels": [1, 2, 3, 4], "success_rate": 0.6, "window": 2}})
    # The third episode has begun when the second has ended.
    assert_same(levels[::5], [1, 1, 1, 2, 2, 2, 3, 3, 3, 3, 3, 3])


LADDER = {"pay": Schedule(cosine=[1, 2]), "set_level": {"levels": [0, 1, 2, 3], "success_rate": 1, "window": 2}}
GRAVITY = {"gravity": {"linear": [30, 1]}}


def sync_ladders():
    return SyncVectorEnv([Ladder] * 2, autoreset_mode=AutoresetMode.SAME_STEP)


@pytest.mark.parametrize(
    ("cls", "build_env", "curriculum"),
    [
        (PPO, partial(make_vec_env, Ladder, 2, normalize=True), LADDER),
        (sb3.PPO, partial(make_vec_env, Ladder, 2), LADDER),
        (PPO, partial(make_vec_env, "CartPole-v1", 2, n_workers=2), GRAVITY),
        (PPO, partial(make_vec_env, "CartPole-v1", 2, vec_env_cls=SubprocVecEnv), GRAVITY),
        (PPO, partial(make_vec_env, "CartPole-v1", 2, vec_env_cls=GymnasiumVecEnv), GRAVITY),
        (PPO, partial(make_vec_env, sync_ladders, 2), LADDER),
        (PPO, partial(make_vec_env, "simulators:Drift-v0", 2, python=sys.executable), {"gain": {"linear": [3, 1]}}),
        (PPO, partial(make_vec_env, "HalfCheetah-v5", 2), {"model.opt.viscosity": {"linear": [3, 0]}}),
        (DualPPO, partial(make_vec_env, "mpe2/simple_spread_v4", 2), {"world.damping": {"linear": [0.9, 0.1]}}),
    ],
    ids=["normalised", "stock", "workers", "subproc", "vector", "sync", "another python", "mujoco", "team"],
)
def test_it_arrives_and_resumes_exactly_in_mid_episode(cls, build_env, curriculum, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).parent / "stand_ins/simulators.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    policy = "MultiInputPolicy" if cls is DualPPO else "MlpPolicy"

    def callbacks(folder):
        return [CurriculumCallback(curriculum), CheckpointCallback(8, folder)]

    with closing(build_env()) as env:
        unbroken = cls(policy, env, **SMALL).learn(96, callbacks("first"))
        name, course = next(iter(curriculum.items()))
        if "." not in name:
            last = (course if callable(course) else Schedule(**course))(1 - 0.833)
            assert env.get_attr(name) == pytest.approx([last, last])
        resume("first/rl_model_32_steps.zip", second := build_env(), callbacks("second"))
        second.close()
    with closing(build_env()) as env:
        assert_same(weights(resume("second/rl_model_64_steps.zip", env, callbacks("third"))), weights(unbroken))


def test_it_reaches_into_a_pettingzoo_env_and_a_mujoco_model():
    team = DualPPO("MultiInputPolicy", make_vec_env("mpe2/simple_spread_v4"), **SMALL)
    team.learn(8, CurriculumCallback({"world.damping": {"levels": [0.75]}}))
    assert team.env.envs[0].unwrapped.parallel_env.unwrapped.world.damping == 0.75
    runner = PPO("MlpPolicy", "HalfCheetah-v5", **SMALL)
    runner.learn(8, CurriculumCallback({"model.opt.gravity": {"levels": [[0, 0, -1]]}}))
    assert_same(runner.env.envs[0].unwrapped.model.opt.gravity, [0, 0, -1])


def test_envs_that_could_not_be_restored_are_told_again(tmp_path):
    def crash(callback):
        if callback.n_calls == 12:
            callback.training_env.envs[0].unwrapped.time_limit = None

    def callbacks():
        return [CheckpointCallback(None, tmp_path, save_replay_buffer=True), CurriculumCallback({"pay": {"levels": [4]}})]

    with pytest.raises(TypeError):
        DQN("MlpPolicy", Ladder(), buffer_size=100, device="cpu").learn(20, [*callbacks(), OnStep(crash)])
    with pytest.warns(UserWarning):
        assert resume(tmp_path, Ladder(), callbacks()).env.get_attr("pay") == [4]


def on_rank(rank):
    def callbacks(folder):
        return [CheckpointCallback(8, folder), CurriculumCallback(LADDER)]

    def env():
        return make_vec_env(Ladder, normalize=True)

    unbroken = PPO("MlpPolicy", env(), distributed=True, gamma=Schedule(linear=[0.5, 0.9]), **SMALL)
    levels = []
    unbroken.learn(96, [*callbacks("first"), OnStep(lambda each: levels.append(each.locals["infos"][0]["level"]))])
    resumed = resume("first/rl_model_48_steps.zip", env(), [*callbacks("second"), OnStep()], distributed=True)
    return levels[::5], weights(unbroken), weights(resumed)


def test_ranks_pool_their_successes_and_resume_exactly(tmp_path):
    first, second = on_ranks(2, tmp_path, on_rank).checked()
    assert_same(first, second)
    assert first[0] == [0, 0, 1, 1, 2, 2, 2, 3, 3, 3]
    assert_same(first[1], first[2])


@pytest.mark.parametrize(
    ("build_env", "name", "message"),
    [
        (Ladder, "pai", "has no attribute or method 'pai'. Did you mean 'pay'"),
        (Ladder, "height", "a property without a setter"),
        (Ladder, "action_space.m", "action_space has no 'm'"),
        (partial(make_vec_env, "CartPole-v1", 2, vec_env_cls=GymnasiumVecEnv), "gravty", "Did you mean 'gravity'"),
    ],
)
def test_an_unknown_attribute_is_refused_before_the_first_step(build_env, name, message):
    model = PPO("MlpPolicy", build_env(), **SMALL)
    with pytest.raises(InputError, match=message):
        model.learn(8, CurriculumCallback({name: {"levels": [1]}}))
    assert model.num_timesteps == 0


def test_where_it_could_have_no_effect_it_says_so():
    curriculum = {"gravity": {"levels": [1, 2], "success_rate": 0.5, "window": 2}}
    with pytest.warns(UserWarning, match=r"None of 2 episodes has ended with info\['is_success'\]"):
        PPO("MlpPolicy", "CartPole-v1", **SMALL).learn(128, CurriculumCallback(curriculum))
    with pytest.raises(InputError, match="Under an event"):
        PPO("MlpPolicy", "CartPole-v1", **SMALL).learn(8, EveryNTimesteps(1, CurriculumCallback(curriculum)))
    with pytest.raises(InputError, match="cannot reach the envs of OptionA3C's workers"):
        OptionA3C("MlpPolicy", "CartPole-v1", n_workers=2).learn(8, CurriculumCallback(curriculum))
