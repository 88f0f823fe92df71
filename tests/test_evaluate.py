"""Scores are raw, fair to long episodes, and free of side effects."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_ext import A2C, DualA2C, EvalCallback, evaluate, load, make_vec_env
from sb3_ext.core.rng import rng_state
from tests.envs import CLOCK_AGENTS, TWO_AGENTS, Clock, NoiseEnv, TwoRobots, box
from tests.helpers import assert_same


@pytest.fixture(scope="module")
def pendulum_model():
    env = make_vec_env("Pendulum-v1", 2, normalize=True)
    return A2C("MlpPolicy", env, seed=0, policy_kwargs={"ortho_init": False}).learn(1000)


def test_each_env_has_a_quota_and_its_own_accounts():
    model = DualA2C("MlpPolicy", Clock(), agents=CLOCK_AGENTS)
    result = evaluate(model, DummyVecEnv([lambda: Clock(2), lambda: Clock(7), lambda: Clock(30)]), 6)
    assert result.episode_lengths == result.episode_rewards == [2, 2, 7, 7, 30, 30]
    assert result.episode_agent_rewards == [{"a": 2 * length, "b": 3 * length} for length in result.episode_lengths]
    assert (result.mean_reward, result.agent_rewards, result.success_rate) == (13, {"a": 26, "b": 39}, pytest.approx(2 / 3))
    assert result.std_reward == np.std([2, 7, 30])


def test_two_robots_are_scored_on_raw_rewards():
    model = DualA2C("MlpPolicy", make_vec_env(TwoRobots, normalize=True)).learn(50)
    result = evaluate(model, TwoRobots, 7, seed=0)
    assert len(result.episode_rewards) == 7
    assert result.agent_rewards["robot1"] + result.agent_rewards["robot2"] / 100 == pytest.approx(result.mean_reward)
    assert result.success_rate is None


@pytest.mark.parametrize(
    "env",
    [
        lambda: "Pendulum-v1",
        lambda: gym.make("Pendulum-v1"),
        lambda: lambda: gym.make("Pendulum-v1"),
        lambda: make_vec_env("Pendulum-v1"),
        lambda: make_vec_env("Pendulum-v1", normalize={"clip_obs": 0.1}),
    ],
)
def test_the_models_statistics_apply_once_to_any_form_of_env(env, pendulum_model):
    raw, total = gym.make("Pendulum-v1"), 0.0
    obs = raw.reset(seed=5)[0]
    for _ in range(200):
        obs, reward, *_ = raw.step(pendulum_model.predict(pendulum_model.env.normalize_obs(obs), deterministic=True)[0])
        total += reward
    assert evaluate(pendulum_model, env(), 1, seed=5).mean_reward == pytest.approx(total, rel=1e-4)


def test_evaluating_changes_neither_statistics_nor_generators(pendulum_model):
    env = make_vec_env("Pendulum-v1", normalize=True)
    before = [rng_state(), env.state_dict(), pendulum_model.env.state_dict()]
    scores = [evaluate(pendulum_model, env, 1, seed=seed, deterministic=False).mean_reward for seed in (1, 1, 2)]
    assert scores[0] == scores[1] != scores[2]
    assert_same([rng_state(), env.state_dict(), pendulum_model.env.state_dict()], before)
    assert env.training
    assert env.norm_reward


def test_a_frame_stack_comes_with_the_model(tmp_path):
    model = DualA2C("MlpPolicy", VecFrameStack(make_vec_env(TwoRobots, normalize=True), 3)).learn(50)
    model.save(tmp_path / "model")
    expected = evaluate(model, model.env, 1, seed=0).mean_reward
    assert evaluate(load(tmp_path / "model"), TwoRobots, 1, seed=0).mean_reward == expected


def test_a_stock_model_scores_as_in_evaluate_policy():
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, seed=0)
    expected, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 3, seed=4), 7, return_episode_rewards=True)
    result = evaluate(model, make_vec_env("CartPole-v1", 3), 7, seed=4)
    assert (result.episode_rewards, result.agent_rewards) == (expected, {})


def test_bad_arguments_are_refused(pendulum_model):
    with pytest.raises(ValueError, match="n_episodes must be at least 1"):
        evaluate(pendulum_model, "Pendulum-v1", 0)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        evaluate(pendulum_model, "MountainCarContinuous-v0")
    with pytest.raises(ValueError, match="Action spaces do not match"):
        evaluate(pendulum_model, NoiseEnv(box(3), box(2)))


def test_wrappers_around_the_monitor_neither_stall_nor_scale_the_score():
    model = DualA2C("MlpPolicy", Clock(), agents=TWO_AGENTS)
    cut_short = make_vec_env(Clock, wrapper_class=lambda env: gym.wrappers.TimeLimit(env, 3))
    assert evaluate(model, cut_short, 2).episode_rewards == [3, 3]
    scaled = make_vec_env(Clock, wrapper_class=lambda env: gym.wrappers.TransformReward(env, lambda reward: 100 * reward))
    assert evaluate(model, scaled, 2).agent_rewards == {"left": 5, "right": 5}


def test_an_atari_score_is_a_whole_game_not_one_life():
    env = make_vec_env("ALE/Breakout-v5", wrapper_class=AtariWrapper, wrapper_kwargs={"screen_size": 36})
    result = evaluate(A2C("CnnPolicy", env), env, 1, seed=0, deterministic=False)
    assert result.episode_infos[0]["lives"] == 0


def test_training_goes_on_soundly_after_its_own_env_was_evaluated():
    model = DualA2C("MlpPolicy", Clock(10), n_steps=8, agents=CLOCK_AGENTS).learn(16)
    evaluate(model, model.env, 1)
    model.learn(16, reset_num_timesteps=False)
    assert model.state_dict()["own"]["collector"]["outcomes"]["recent_returns"]["a"] == [20, 20]


def test_two_frame_stacks_both_come_with_the_model(tmp_path):
    A2C("MlpPolicy", VecFrameStack(VecFrameStack(make_vec_env(Clock), 2), 3)).save(tmp_path / "model")
    assert evaluate(load(tmp_path / "model"), Clock, 1).mean_reward == 5


class SilentFailures(Clock):
    """It has the key is_success only in the episodes that ``outcomes`` marks as successes."""

    def __init__(self, outcomes):
        super().__init__(2)
        self.outcomes = iter(outcomes)

    def step(self, action):
        *step, terminated, truncated, _ = super().step(action)
        succeeds = (terminated or truncated) and next(self.outcomes)
        return *step, terminated, truncated, {"is_success": True} if succeeds else {}


def test_an_episode_without_is_success_is_a_failure_in_the_score_and_in_the_file(tmp_path):
    model = A2C("MlpPolicy", Clock(), n_steps=3)
    assert evaluate(model, SilentFailures([0, 1, 0, 0]), 4).success_rate == 0.25
    model.learn(3, EvalCallback(SilentFailures([0, 0, 0, 1, 0, 0]), n_eval_episodes=2, eval_freq=1, log_path=tmp_path))
    assert np.load(tmp_path / "evaluations.npz")["successes"].mean(axis=1).tolist() == [0, 0.5, 0]
