"""PettingZoo envs, with agents who come and go."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DualA2C, DualPPO, evaluate, make_vec_env
from sb3_ext.envs import PettingZooEnv
from tests.envs import NoiseEnv, Shifts, box
from tests.helpers import Rows, assert_same, collect, value_of, weights


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("continuous", [False, True])
def test_the_adapter_passes_on_what_the_real_env_does(continuous):
    env, real = (simple_adversary_v3.parallel_env(continuous_actions=continuous) for _ in range(2))
    env = PettingZooEnv(env)
    check_env(env, skip_render_check=True)
    assert_same(env.reset(seed=0)[0], real.reset(seed=0)[0])
    for step in range(25):
        action = env.action_space.sample()
        obs, reward, terminated, truncated, info = env.step(action)
        real_obs, rewards, *_ = real.step(dict(zip(real.agents, action.reshape(3, 5) if continuous else action, strict=True)))
        assert_same(obs, real_obs)
        assert {agent: info[f"reward_{agent}"] for agent in rewards} == rewards
        assert reward == pytest.approx(np.mean(list(rewards.values())))
        assert (terminated, truncated) == (False, step == 24)


@pytest.mark.parametrize(
    ("env_id", "observations", "actions"),
    [
        ("mpe2/simple_speaker_listener_v4", [(3,), (11,)], [spaces.Discrete(3), spaces.Discrete(5)]),
        ("mamujoco/Hopper-3x1", [(8,), (9,), (8,)], [box(1)] * 3),
    ],
)
def test_agents_keep_their_own_spaces(env_id, observations, actions):
    model = DualA2C("MlpPolicy", make_vec_env(env_id, 2, normalize=True)).learn(100)
    assert [policy.observation_space.shape for policy in model.policy.agents.values()] == observations
    assert [policy.action_space for policy in model.policy.agents.values()] == actions
    assert model.active_backend == "tuned"


def test_agents_may_have_any_name_and_any_spaces(backend):
    observation_spaces = {
        "a.1": spaces.Dict({"pos": box(2), "mode": spaces.Discrete(3)}),
        7: spaces.Tuple([box(1), spaces.Discrete(2, start=5)]),
        "keys": spaces.Discrete(4),
    }
    action_spaces = {
        "a.1": box(2, 2),
        7: spaces.Discrete(3, start=-1),
        "keys": spaces.MultiBinary(2),
        "m": spaces.MultiDiscrete([2, 3]),
    }
    shifts = {agent: (index, 6, True, 1.0) for index, agent in enumerate(action_spaces)}
    env = make_vec_env(lambda: Shifts(shifts, observation_spaces, action_spaces), 2, normalize=True)
    model = DualA2C("MlpPolicy", env, backend=backend).learn(60)  # The env checks every action.
    assert model.policy.agents["a.1"].observation_space == observation_spaces["a.1"]
    assert evaluate(model, env, 2).agent_rewards == {"a.1": 6, "7": 5, "keys": 4, "m": 3}


def test_each_agent_has_its_own_episode_within_the_envs(backend):
    model = DualA2C("MlpPolicy", Shifts(), n_steps=12, gamma=0.5, backend=backend)
    buffers = collect(model).agents
    late, tired = (value_of(model.policy.agents[name], np.array([last])) for name, last in (("late", 16), ("tired", 14)))
    expected = {
        "early": [1.75, 1.5, 1, 0, 0, 0],  # Terminated: nothing follows.
        "late": [0, 0, 3.75 + late / 16, 3.5 + late / 8, 3 + late / 4, 2 + late / 2],  # Truncated with the env.
        "tired": [7.5 + tired / 16, 7 + tired / 8, 6 + tired / 4, 4 + tired / 2, 0, 0],  # Truncated alone.
    }
    for name, returns in expected.items():
        np.testing.assert_allclose(buffers[name].returns[:, 0], returns * 2, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("cls", "stock_cls", "options"), [(DualPPO, sb3.PPO, {"batch_size": 4}), (DualA2C, sb3.A2C, {})])
def test_an_update_reads_only_the_steps_that_the_agent_took(cls, stock_cls, options, backend):
    env = Shifts({"guest": (2, 4, True, 1.0), "host": (0, 6, True, 1.0)})
    model = cls("MlpPolicy", env, n_steps=24, normalize_advantage=True, backend=backend, **options)
    buffer, policy = collect(model).agents["guest"], model.policy.agents["guest"]
    stock_env = NoiseEnv(policy.observation_space, policy.action_space)
    stock = stock_cls("MlpPolicy", stock_env, n_steps=8, normalize_advantage=True, device="cpu", **options)
    collect(stock)
    stock.policy.load_state_dict(policy.state_dict())
    for column in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
        setattr(stock.rollout_buffer, column, getattr(buffer, column)[[2, 3, 8, 9, 14, 15, 20, 21]])
    for each in (model, stock):
        np.random.seed(0)
        each.train()
    np.testing.assert_allclose(weights(policy), weights(stock), atol=1e-5)
    variance = stock.logger.name_to_value["train/explained_variance"]
    # It is 1 minus a ratio, and SB3 rounds that ratio to float32.
    assert 1 - model.logger.name_to_value["train/guest/explained_variance"] == pytest.approx(1 - variance)


def test_an_absent_agent_adds_nothing_to_the_statistics():
    env = make_vec_env(Shifts, 2, normalize=True)
    model = DualA2C("MlpPolicy", env, n_steps=6)
    log = Rows(model)
    model.learn(24, log_interval=1)
    assert (round(env.obs_rms["late"].count), env.obs_rms["late"].mean[0]) == (16, pytest.approx(13.5, rel=1e-4))
    moments = model.state_dict()["own"]["collector"]["outcomes"]["scalers"]["early"]["moments"]
    assert (round(moments["count"]), moments["mean"]) == (12, pytest.approx(np.mean([1, 1.99, 2.9701]), rel=1e-4))
    assert [log.rows[-1][f"rollout/{name}/ep_rew_mean"] for name in ("early", "late", "tired")] == [3, 8, 16]


def test_a_stock_normaliser_cannot_skip_absent_agents_and_says_so():
    with pytest.warns(UserWarning, match=r"absent.*make_vec_env"):
        DualA2C("MlpPolicy", VecNormalize(make_vec_env(Shifts))).learn(10)


def test_an_agent_who_never_comes_is_left_alone(backend):
    shifts = {"ghost": (9, 9, False, 1.0), "host": (0, 6, True, 1.0)}
    model = DualA2C("MlpPolicy", make_vec_env(lambda: Shifts(shifts), normalize=True), backend=backend)
    before = copy.deepcopy(weights(model.policy.agents["ghost"]))
    assert_same(weights(model.learn(30).policy.agents["ghost"]), before)
    assert evaluate(model, Shifts(shifts), 2).agent_rewards == {"host": 6}


def test_renaming_agents_who_may_be_absent_is_refused():
    agents = {name.upper(): spec for name, spec in PettingZooEnv(Shifts()).agent_specs.items()}
    with pytest.raises(ValueError, match=r"\['late'\] are absent.*the env's own names"):
        DualA2C("MlpPolicy", Shifts(), agents=agents).learn(10)


def test_what_is_no_pettingzoo_env_is_refused():
    with pytest.raises(TypeError, match="parallel_env"):
        PettingZooEnv(simple_speaker_listener_v4)
