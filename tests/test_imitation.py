"""Working with the imitation library, which `make install` adds without its pins."""

import gymnasium as gym
import numpy as np
import pytest
from imitation.algorithms import bc
from imitation.algorithms.adversarial import gail
from imitation.data import rollout, serialize, types
from imitation.data.wrappers import RolloutInfoWrapper
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util import logger
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import GAIL, PPO, Demonstrations, make_vec_env, record
from tests.helpers import OnStep, assert_same, weights

pytestmark = pytest.mark.filterwarnings("ignore:::imitation.*")
both_kinds_of_action = pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])


def fields(episodes):
    return [(each.obs, each.acts, each.terminal, each.rews) for each in episodes]


@both_kinds_of_action
def test_we_train_from_what_it_saved(env_id, tmp_path):
    env = DummyVecEnv([lambda: RolloutInfoWrapper(gym.make(env_id))])
    trajectories = rollout.rollout(None, env, rollout.make_sample_until(min_episodes=3), rng=np.random.default_rng(0))
    serialize.save(tmp_path / "theirs", trajectories)
    for source in (trajectories, tmp_path / "theirs", serialize.load(tmp_path / "theirs")):
        model = GAIL("MlpPolicy", env_id, source, n_steps=64, warmup_epochs=1)
        before = weights(model)
        assert_same(fields(model.demonstrations), fields(trajectories))
        assert not np.array_equal(weights(model.learn(64)), before)
        # It calls them all terminal, but only CartPole's are.
        assert model._expert_pairs().n_absorbing == len(trajectories) * (env_id == "CartPole-v1")


def test_its_dict_observations_are_read():
    obs = {"a": np.zeros((3, 2)), "b": np.ones((3, 1))}
    assert_same(Demonstrations([types.Trajectory(types.DictObs(obs), np.zeros(2), None, True)])[0].obs, obs)


@pytest.fixture
def our_file(env_id, tmp_path):
    demonstrations = record(PPO("MlpPolicy", env_id, seed=0), env_id, 3, seed=0, deterministic=False)
    demonstrations.save(tmp_path / "ours.npz")
    with pytest.deprecated_call():
        trajectories = serialize.load(tmp_path / "ours.npz")
    assert_same(fields(trajectories), fields(demonstrations))
    return {"demonstrations": trajectories, "custom_logger": logger.configure(tmp_path, [])}


@both_kinds_of_action
def test_it_clones_from_our_file(env_id, our_file):
    env = make_vec_env(env_id)
    both_spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    trainer = bc.BC(**both_spaces, rng=np.random.default_rng(0), batch_size=16, **our_file)
    before = weights(trainer)
    trainer.train(n_batches=3, progress_bar=False)
    assert not np.array_equal(weights(trainer), before)


@both_kinds_of_action
def test_its_gail_takes_our_ppo_as_the_generator(env_id, our_file):
    env, rewards = make_vec_env(env_id, 2), []
    model = PPO("MlpPolicy", env, n_steps=32, seed=0)
    network = BasicRewardNet(env.observation_space, env.action_space)
    trainer = gail.GAIL(
        demo_batch_size=16, venv=env, gen_algo=model, reward_net=network, allow_variable_horizon=True, **our_file
    )
    trainer.gen_callback = [trainer.gen_callback, OnStep(lambda callback: rewards.extend(callback.locals["rewards"]))]
    before = weights(model)
    trainer.train(128)
    assert (model.num_timesteps, model.active_backend) == (128, "tuned")
    assert not np.array_equal(weights(model), before)
    assert min(rewards) > 0
    assert len(set(rewards)) > 100  # They are its discriminator's.
