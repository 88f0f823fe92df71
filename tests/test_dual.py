"""Each agent of a Dual model learns for itself, from its own part of the env."""

import copy
import csv

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, PPO, AgentSpec, DualA2C, DualPPO, SplitPolicy, evaluate, make_vec_env
from tests.envs import CLOCK_AGENTS, TWO_AGENTS, Clock, NoiseEnv, TwoRobots, box
from tests.helpers import OnStep, Rows, assert_same, collect, value_of, weights


@pytest.mark.parametrize(("cls", "stock_cls"), [(DualPPO, sb3.PPO), (DualA2C, sb3.A2C)])
def test_each_agent_is_updated_as_a_stock_learner_of_its_own(cls, stock_cls, backend):
    """The second robot earns 100 times more, so a shared gradient clip or advantage scale would show."""
    options = {"n_steps": 64, "normalize_advantage": True, "seed": 0, "device": "cpu"}
    model = cls("MlpPolicy", TwoRobots(), backend=backend, **options)
    buffers = collect(model).agents
    twins = {}
    for name, policy in model.policy.agents.items():
        twin = twins[name] = stock_cls("MlpPolicy", NoiseEnv(policy.observation_space, policy.action_space), **options)
        twin._setup_learn(1)
        twin.policy.load_state_dict(policy.state_dict())
        twin.rollout_buffer = copy.deepcopy(buffers[name])
    np.random.seed(0)
    model.train()
    np.random.seed(0)
    for name, twin in twins.items():
        twin.train()
        np.testing.assert_allclose(weights(model.policy.agents[name]), weights(twin), atol=1e-5)
        assert model.logger.name_to_value[f"train/{name}/value_loss"] == pytest.approx(
            twin.logger.name_to_value["train/value_loss"], rel=1e-4
        )


@pytest.mark.parametrize("settings", [{}, {"norm_reward": False}, {"gamma": 0.5, "clip_reward": 1.0}, {"training": False}])
def test_rewards_from_info_are_scaled_as_vec_normalize_scales_the_envs(settings, backend):
    class Echo(NoiseEnv):
        def step(self, action):
            obs, reward, *ends, _ = super().step(action)
            return obs, reward, *ends, {"own": reward}

    def build(cls, **kwargs):
        env = VecNormalize(env_util.make_vec_env(Echo, 4), **settings)
        return cls("MlpPolicy", env, n_steps=16, seed=0, backend=backend, **kwargs).learn(192)

    dual = build(DualPPO, agents={"only": AgentSpec(":", ":", "own")})
    np.testing.assert_allclose(weights(dual), weights(build(PPO)), atol=1e-5)


def test_each_agents_rewards_have_their_own_scale():
    buffers = collect(DualPPO("MlpPolicy", make_vec_env(TwoRobots, 8, normalize=True), n_steps=64, gamma=0, seed=0)).agents
    assert buffers["robot2"].rewards[20:].mean() == pytest.approx(buffers["robot1"].rewards[20:].mean(), rel=0.2)


@pytest.mark.parametrize("terminates", [False, True])
def test_time_limits_bootstrap_each_agent_from_its_own_critic_normalised_once(terminates, backend):
    env = make_vec_env(lambda: Clock(5, terminates), normalize={"training": False, "norm_reward": False})
    env.obs_rms.mean[:], env.obs_rms.var[:] = 1, 4
    model = DualA2C("MlpPolicy", env, n_steps=10, gamma=0.9, agents=CLOCK_AGENTS, backend=backend)
    buffers = collect(model).agents
    for name, pay, last_obs in [("a", 2, [2, 0]), ("b", 3, [-3, 0.5])]:
        bonus = 0 if terminates else 0.9 * value_of(model.policy.agents[name], np.array(last_obs))
        np.testing.assert_allclose(buffers[name].rewards[:, 0], [pay, pay, pay, pay, pay + bonus] * 2, atol=1e-5)


def test_agents_who_share_the_reward_do_not_share_its_bootstrap(backend):
    model = DualA2C("MlpPolicy", Clock(5), gamma=0.9, agents=TWO_AGENTS, backend=backend)
    buffer = collect(model).agents["right"]
    assert buffer.rewards[4, 0] == pytest.approx(1 + 0.9 * value_of(model.policy.agents["right"], np.array([-5, 2])), abs=1e-5)


@pytest.mark.parametrize("length", [3, 8, 21])
def test_logged_returns_are_whole_episodes_whatever_the_rollout_length(length, backend):
    agents = {**CLOCK_AGENTS, "a": {**CLOCK_AGENTS["a"], "reward": None}}
    model = DualA2C(
        "MlpPolicy", make_vec_env(lambda: Clock(length), 2, normalize=True), n_steps=8, agents=agents, backend=backend
    )
    log = Rows(model)
    model.learn(128, log_interval=1)
    keys = ("rollout/ep_rew_mean", "rollout/a/ep_rew_mean", "rollout/b/ep_rew_mean")
    assert {tuple(row[key] for key in keys) for row in log.rows if keys[0] in row} == {(length, length, 3 * length)}


def test_the_first_update_waits_for_a_full_rollout_and_no_rollout_starts_from_a_stale_observation(backend):
    seen = []

    class Spy(DualA2C):
        def train(self):
            buffer, policy = self.rollout_buffer.agents["a"], self.policy.agents["a"]
            obs, actions = th.tensor(buffer.observations[:, 0]), th.tensor(buffer.actions[:, 0])
            np.testing.assert_allclose(policy.evaluate_actions(obs, actions)[1].detach(), buffer.log_probs[:, 0], atol=1e-5)
            seen.append(buffer.observations[:, 0, 0].tolist())
            super().train()

    model = Spy("MlpPolicy", Clock(100), n_steps=4, agents=CLOCK_AGENTS, backend=backend).learn(8)
    model.learn(4, OnStep(lambda callback: False), reset_num_timesteps=False).learn(4, reset_num_timesteps=False)
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [9, 10, 11, 12]]


def test_the_env_gets_actions_within_its_real_bounds_and_the_buffer_the_samples(backend):
    action_space = spaces.Box(np.array([0, -5], np.float32), np.array([0.1, -4], np.float32))
    model = DualPPO("MlpPolicy", NoiseEnv(action_space=action_space), n_steps=64, agents=TWO_AGENTS, backend=backend)
    assert model.policy.agents["right"].action_space == spaces.Box(-5, -4, (1,))
    buffers = collect(model).agents  # The env checks every action.
    assert buffers["left"].actions.min() < 0
    assert buffers["right"].actions.max() > -4
    assert action_space.contains(model.predict(model.observation_space.sample())[0])


DICT_OBS = spaces.Dict({"arm": box(3), "mode": spaces.Discrete(3), "grid": spaces.MultiDiscrete([2, 3])})
DICT_ACTION = spaces.Dict(
    {"x": box(2), "y": box(1, 2), "on": spaces.MultiBinary(2), "gear": spaces.Discrete(3), "lane": spaces.Discrete(2)}
)


@pytest.mark.parametrize("cls", [DualPPO, DualA2C])
@pytest.mark.parametrize(
    ("observation_space", "action_space", "agents", "own_actions"),
    [
        (box(4), box(3), [("0:4", [2, 0]), ([-1], slice(1, 2))], [box(2), box(1)]),
        (
            spaces.MultiDiscrete([2, 3, 4]),
            spaces.MultiDiscrete([2, 3, 4]),
            [("::2", [1]), ([1], [0, 2])],
            [spaces.Discrete(3), spaces.MultiDiscrete([2, 4])],
        ),
        (
            spaces.MultiBinary(4),
            spaces.MultiBinary(3),
            [(":2", ":1"), ("2:", "1:")],
            [spaces.MultiBinary(1), spaces.MultiBinary(2)],
        ),
        (
            DICT_OBS,
            DICT_ACTION,
            [("arm", ["x", "y"]), (["mode", "grid"], "on"), (":", ["gear", "lane"])],
            [box(4), spaces.MultiBinary(2), spaces.MultiDiscrete([3, 2])],
        ),
    ],
)
def test_agents_may_differ_in_observations_and_actions(cls, observation_space, action_space, agents, own_actions, backend):
    env = make_vec_env(lambda: NoiseEnv(copy.deepcopy(observation_space), action_space), 2)
    specs = {f"agent {index}": AgentSpec(*spec) for index, spec in enumerate(agents)}
    model = cls("MlpPolicy", env, n_steps=32, agents=specs, backend=backend)
    assert [policy.action_space for policy in model.policy.agents.values()] == own_actions
    before = [weights(policy) for policy in model.policy.agents.values()]
    model.learn(64, OnStep())
    assert not any(
        np.array_equal(old, weights(policy)) for old, policy in zip(before, model.policy.agents.values(), strict=True)
    )
    assert action_space.contains(model.predict(observation_space.sample())[0])
    assert len(evaluate_policy(model, env, 4, return_episode_rewards=True)[0]) == 4


def test_predict_puts_each_agents_action_in_its_place():
    agents = {"a": AgentSpec([3, 1], [2, 0]), "b": AgentSpec("0:2", [1])}
    model = DualPPO("MlpPolicy", NoiseEnv(action_space=box(3)), agents=agents, policy_kwargs={"ortho_init": False})
    obs = np.random.default_rng(0).normal(size=(5, 4))
    a = model.policy.agents["a"].predict(obs[:, [3, 1]], deterministic=True)[0]
    b = model.policy.agents["b"].predict(obs[:, :2], deterministic=True)[0]
    joint = model.predict(obs, deterministic=True)[0]
    assert_same(joint, np.stack([a[:, 1], b[:, 0], a[:, 0]], axis=1))
    # NumPy and torch lay picked columns out differently, and on some CPUs the layout changes how a product is rounded.
    tensor, (first, second) = th.tensor(obs), model.policy.agents.values()
    a, b = first(tensor[:, [3, 1]], deterministic=True)[0], second(tensor[:, :2], deterministic=True)[0]
    assert_same(model.policy(tensor, deterministic=True).detach(), th.stack([a[:, 1], b[:, 0], a[:, 0]], dim=1).detach())


def test_each_agent_gets_the_extractor_that_its_space_needs():
    space = spaces.Dict({"camera": spaces.Box(0, 255, (36, 36, 3), np.uint8), "arm": box(3)})
    agents = {"eye": AgentSpec("camera", [0]), "hand": AgentSpec("arm", [1]), "both": AgentSpec(["camera", "arm"], [2])}
    model = DualA2C("MlpPolicy", NoiseEnv(space, box(3)), agents=agents).learn(20)
    classes = [type(policy) for policy in model.policy.agents.values()]
    assert classes == [ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy]
    assert model.predict(space.sample())[0].shape == (3,)


def test_an_agent_may_have_its_own_network_and_learning_rate(backend):
    overrides = {"right": {"learning_rate": LinearSchedule(0.01, 0, 1), "policy_kwargs": {"net_arch": [5]}}}
    model = DualA2C(
        "MlpPolicy",
        NoiseEnv(),
        learning_rate=0,
        policy_kwargs={"activation_fn": th.nn.ReLU},
        agents=TWO_AGENTS,
        agent_kwargs=overrides,
        backend=backend,
    )
    left, right = model.policy.agents.values()
    assert (left.action_net.in_features, right.action_net.in_features, right.activation_fn) == (64, 5, th.nn.ReLU)
    before, log = (weights(left), weights(right)), Rows(model)
    model.learn(20, log_interval=1)
    assert_same(weights(left), before[0])
    assert not np.array_equal(weights(right), before[1])
    assert [row["train/right/learning_rate"] for row in log.rows[1:]] == pytest.approx([0.0075, 0.005, 0.0025])


@pytest.mark.parametrize(
    ("agent_kwargs", "message"),
    [
        ({"lefty": {}}, "unknown agent 'lefty'. Did you mean 'left'"),
        ({"left": {"learning_rat": 1}}, "Did you mean 'learning_rate'"),
        ({"left": {"policy_kwargs": {"use_sde": True}}}, "cannot set use_sde"),
    ],
)
def test_bad_overrides_are_refused(agent_kwargs, message):
    with pytest.raises(ValueError, match=message):
        DualPPO("MlpPolicy", NoiseEnv(), agents=TWO_AGENTS, agent_kwargs=agent_kwargs)


def test_target_kl_stops_only_the_agent_that_moved_too_far(backend, capsys):
    kwargs = {"agents": TWO_AGENTS, "agent_kwargs": {"left": {"learning_rate": 0.1}}, "backend": backend}
    model = DualPPO("MlpPolicy", NoiseEnv(), 1e-6, n_steps=64, target_kl=0.01, verbose=1, seed=0, **kwargs).learn(64)
    left, right = (int(policy.optimizer.state[policy.log_std]["step"]) for policy in model.policy.agents.values())
    assert left < right == 10
    assert "(agent 'left')" in capsys.readouterr().out


def test_a_callback_may_edit_an_agents_reward(backend):
    model = DualA2C("MlpPolicy", Clock(terminates=True), agents=CLOCK_AGENTS, backend=backend)
    buffers = collect(model, OnStep(lambda callback: callback.locals["agent_rewards"]["b"].fill(9))).agents
    assert (buffers["a"].rewards == 2).all()
    assert (buffers["b"].rewards == 9).all()


def test_agents_may_have_any_name(tmp_path):
    names = ["train", "a.b/c", 'say "hi",\nbye', "x" * 40 + "1", "x" * 40 + "2", "ロボット"]
    agents = {name: AgentSpec(":", [index]) for index, name in enumerate(names)}
    model = DualA2C("MlpPolicy", NoiseEnv(action_space=box(6)), agents=agents)
    model.set_logger(configure(str(tmp_path), ["stdout", "csv", "tensorboard"]))
    model.learn(15, log_interval=1).save(tmp_path / "model")
    assert list(DualA2C.load(tmp_path / "model").policy.agents) == names
    with (tmp_path / "progress.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert {len(row) for row in rows} == {len(header)}
    assert sum(key.endswith("/value_loss") for key in header) == 1 + len(names)


def test_a_split_policy_saves_and_loads_alone(tmp_path):
    model = DualA2C("MlpPolicy", NoiseEnv(), agents=TWO_AGENTS, agent_kwargs={"left": {"policy_kwargs": {"net_arch": [3]}}})
    model.learn(10).policy.save(tmp_path / "policy")
    obs = model.observation_space.sample()
    assert_same(
        SplitPolicy.load(tmp_path / "policy", "cpu").predict(obs, deterministic=True), model.predict(obs, deterministic=True)
    )


@pytest.mark.learning
@pytest.mark.parametrize(("cls", "steps"), [(DualPPO, 20_000), (DualA2C, 20_000)])
def test_both_robots_learn_from_the_constructors_defaults(cls, steps):
    rewards = evaluate(
        cls("MlpPolicy", TwoRobots(length=1), seed=0).learn(steps), TwoRobots(length=1), 100, seed=1
    ).agent_rewards
    # Doing nothing misses by 0.5 on average.
    assert rewards["robot1"] > -0.2
    assert rewards["robot2"] > -20


@pytest.mark.learning
@pytest.mark.parametrize(("cls", "score"), [(PPO, 300), (A2C, 100)])
def test_one_policy_learns_cartpole_from_the_constructors_defaults(cls, score):
    assert evaluate(cls("MlpPolicy", "CartPole-v1", seed=0).learn(25_000), "CartPole-v1", seed=1).mean_reward > score
