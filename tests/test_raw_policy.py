"""`raw_policy` acts on raw observations as the model acts behind its wrappers."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ext import DQN, GAC, PPO, DualPPO, OptionA3C, SmallCNN, evaluate, make_vec_env, raw_policy, record
from sb3_ext.spaces.batches import rows_of
from tests.envs import TWO_AGENTS, NoiseEnv, Shifts, box
from tests.helpers import assert_same
from tests.test_cli import in_empty_folder, train  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGE = spaces.Box(0, 255, (9, 8, 3), np.uint8)
OFFSET = spaces.Box(5, 9, (4,))
QUICK = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0}
OFF_POLICY = {"learning_starts": 10, "batch_size": 8, "buffer_size": 100, "seed": 0}


def normalized(env):
    return make_vec_env(env, 2, normalize=True)


def offset_env():
    return NoiseEnv(OFFSET)


def dict_env():
    return NoiseEnv(spaces.Dict({"position": OFFSET, "cell": spaces.Discrete(3, start=2)}))


def image_env():
    return NoiseEnv(IMAGE)


def frozen_team(env):
    model = DualPPO("MlpGruPolicy", env, agents=TWO_AGENTS, time_feature=9, **QUICK).learn(32)
    model.freeze("left")
    return model


CNN = {"policy_kwargs": {"features_extractor_class": SmallCNN}}
CASES = {
    "normalised": (offset_env, lambda env: PPO("MlpPolicy", normalized(env), **QUICK)),
    "normalised, then stacked": (offset_env, lambda env: PPO("MlpPolicy", VecFrameStack(normalized(env), 3), **QUICK)),
    "stacked twice, then normalised": (
        offset_env,
        lambda env: PPO("MlpLstmPolicy", VecNormalize(VecFrameStack(VecFrameStack(make_vec_env(env), 2), 3)), **QUICK),
    ),
    "memory": (offset_env, lambda env: PPO("MlpGruPolicy", normalized(env), **QUICK)),
    "dict": (dict_env, lambda env: PPO("MultiInputPolicy", normalized(env), **QUICK)),
    "stacked images": (image_env, lambda env: PPO("CnnPolicy", VecFrameStack(make_vec_env(env), 2), **CNN, **QUICK)),
    "gac": (offset_env, lambda env: GAC("MlpPolicy", normalized(env), **OFF_POLICY)),
    "dqn": (lambda: NoiseEnv(OFFSET, spaces.Discrete(9)), lambda env: DQN("MlpPolicy", normalized(env), **OFF_POLICY)),
    "options": (lambda: NoiseEnv(OFFSET, spaces.Discrete(9)), lambda env: OptionA3C("MlpPolicy", env, seed=0)),
    "team": (offset_env, lambda env: frozen_team(VecFrameStack(normalized(env), 2))),
}


@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_actions_that_the_model_takes_in_its_env(case, tmp_path):
    env, build = CASES[case]
    model = build(env).learn(32)
    model.save(tmp_path / "model")
    episodes = record(model, env, 3, seed=0)
    for policy in (raw_policy(tmp_path / "model"), raw_policy(model)):
        for episode in episodes:
            state = None
            for step, expected in enumerate(episode.acts):
                action, state = policy.predict(rows_of(episode.obs, step), state, deterministic=True)
                assert policy.action_space.contains(action)
                np.testing.assert_allclose(action, expected, atol=1e-6)


@pytest.mark.parametrize("case", ["normalised, then stacked", "stacked twice, then normalised", "team"])
def test_sb3_scores_it_on_a_batch_of_raw_envs_as_we_score_the_model(case):
    env, build = CASES[case]
    model = build(env).learn(32)
    expected = []
    evaluate(model, make_vec_env(env, 3), 9, seed=0, on_step=lambda env: expected.append(vars(env.unwrapped).get("actions")))
    raw_env, policy, state, dones = make_vec_env(env, 3, seed=0), raw_policy(model), None, None
    obs = raw_env.reset()
    for actions in expected[1:]:
        own, state = policy.predict(obs, state, dones, deterministic=True)
        np.testing.assert_allclose(own, actions, atol=1e-6)
        obs, _, dones, _ = raw_env.step(own)


def test_one_agent_acts_on_its_own_observation():
    model = CASES["team"][1](offset_env).learn(32)
    for episode in record(model, offset_env, 2, seed=0):
        for index, name in enumerate(TWO_AGENTS):
            policy, state = raw_policy(model, name), None
            for obs, expected in zip(episode.obs, episode.acts, strict=False):
                action, state = policy.predict(obs[2 * index : 2 * index + 2], state, deterministic=True)
                np.testing.assert_allclose(action, expected[index : index + 1], atol=1e-6)


def test_agents_play_a_pettingzoo_env_as_it_is(tmp_path):
    model = DualPPO("MlpPolicy", normalized("mpe2/simple_speaker_listener_v4"), central_critic=True, **QUICK).learn(64)
    model.save(tmp_path / "team")
    env = simple_speaker_listener_v4.parallel_env()
    policies = {name: raw_policy(tmp_path / "team", agent=name) for name in env.possible_agents}
    observations, total = env.reset(seed=3)[0], 0.0
    while env.agents:
        actions = {name: policies[name].predict(observations[name], deterministic=True)[0] for name in env.agents}
        observations, rewards, *_ = env.step(actions)
        total += rewards["listener_0"]
    assert total == pytest.approx(evaluate(model, "mpe2/simple_speaker_listener_v4", 1, seed=3).agent_rewards["listener_0"])


def test_an_agent_keeps_the_spaces_that_pettingzoo_gave_it(tmp_path):
    seen = spaces.Dict({"cell": spaces.Discrete(3, start=4), "pair": spaces.Tuple([box(1), spaces.Discrete(2)])})
    taken = spaces.Discrete(3, start=-9)
    model = DualPPO("MlpPolicy", lambda: Shifts(None, {"early": seen}, {"early": taken}), **QUICK)
    model.save(tmp_path / "team")
    policy = raw_policy(tmp_path / "team", "early")
    action = policy.predict({"cell": 5, "pair": (np.ones(1, np.float32), 0)}, deterministic=True)[0]
    flat = {"cell": np.array([0, 1, 0]), "pair": np.array([1, 1, 0])}
    assert action == model.policy.agents["early"].predict(flat, deterministic=True)[0] - 9
    assert (policy.observation_space, policy.action_space) == (seen, taken)


def test_it_follows_a_model_that_goes_on_training_and_leaves_the_generators_alone(tmp_path):
    model = PPO("MlpPolicy", normalized(offset_env), **QUICK)
    policy, obs = raw_policy(model), OFFSET.sample()
    model.learn(32).save(tmp_path / "model")
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    assert_same(policy.predict(obs, deterministic=True)[0], raw_policy(tmp_path / "model").predict(obs, deterministic=True)[0])
    assert_same(before, np.random.get_state()[1:3])


def test_it_takes_a_runs_folder():
    run = train("--env Pendulum-v1 -n 64 --eval-freq -1 -params n_envs:1 n_steps:64 normalize:true frame_stack:2")
    assert raw_policy(run).predict(gym.make("Pendulum-v1").reset()[0])[0].shape == (1,)


def test_masks_are_obeyed_or_refused(tmp_path):
    env = NoiseEnv(OFFSET, spaces.Discrete(5))
    sb3_contrib.MaskablePPO("MlpPolicy", env).save(tmp_path / "masked")
    assert raw_policy(tmp_path / "masked").predict(OFFSET.sample(), action_masks=np.arange(5) == 3)[0] == 3
    with pytest.raises(ValueError, match="takes no action_masks"):
        raw_policy(sb3_contrib.TRPO("MlpPolicy", env)).predict(OFFSET.sample(), action_masks=np.arange(5) == 3)


def test_a_zip_of_sb3s_that_lacks_its_statistics_says_so(tmp_path):
    sb3.PPO("MlpPolicy", normalized(offset_env), **QUICK).learn(32).save(tmp_path / "stock")
    with pytest.warns(UserWarning, match="does not hold its statistics"):
        raw_policy(tmp_path / "stock")


def test_mistakes_are_named():
    model = CASES["normalised, then stacked"][1](offset_env)
    policy = raw_policy(model)
    with pytest.raises(ValueError, match=r"shape \(4,\).*not stacked"):
        policy.predict(np.zeros(12))
    with pytest.raises(ValueError, match="pass obs alone"):
        policy.predict(offset_env().reset())
    with pytest.raises(ValueError, match="state is not of 2 env"):
        policy.predict(np.zeros((2, 4)), policy.predict(np.zeros(4))[1])
    with pytest.raises(ValueError, match="has a single policy"):
        raw_policy(model, "left")
    with pytest.raises(ValueError, match="Did you mean 'left'"):
        raw_policy(DualPPO("MlpPolicy", offset_env, agents=TWO_AGENTS), "lefty")


def test_a_model_with_n_step_returns_does_not_spoil_the_next_load(tmp_path):
    for n_steps in (3, 1):
        sb3.SAC("MlpPolicy", "Pendulum-v1", n_steps=n_steps, buffer_size=9).save(tmp_path / "model")
        assert raw_policy(tmp_path / "model").predict(np.zeros(3))[0].shape == (1,)
