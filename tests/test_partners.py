"""Freezing, replacing and exporting agents, and cross-play."""

import json
import multiprocessing
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ext import CheckpointCallback, DualACKTR, DualPPO, NarrowCNN, cross_play, evaluate, load, make_vec_env, resume
from sb3_ext.cli import main
from tests.envs import TWO_AGENTS, NoiseEnv, TwoRobots, box
from tests.helpers import OnStep, assert_same, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "learning_rate": 0.01, "policy_kwargs": {"net_arch": [8]}}


class Drifting(TwoRobots):
    """Its observations are far from standard, and move on, so that statistics of another moment would show."""

    def __init__(self, offset=50.0):
        super().__init__(7)
        self.observation_space, self.offset = box(4, bound=np.inf), offset

    def _observe(self):
        self.offset += 0.1
        return (3 * super()._observe() + self.offset).astype(np.float32)


def robots(**kwargs):
    return make_vec_env(lambda: Drifting(**kwargs), 2, normalize=True)


def team(seed=0, env=None, steps=32, **kwargs):
    return DualPPO("MlpPolicy", env or robots(), seed=seed, **{**SMALL, **kwargs}).learn(steps)


def actions(model, raw):
    """Of the team, through its normaliser as it is now."""
    return model.predict(model.get_vec_normalize_env().normalize_obs(raw), deterministic=True)[0]


RAW = np.random.default_rng(0).uniform(48, 58, (20, 4)).astype(np.float32)


def test_a_frozen_agents_weights_and_statistics_never_change(backend):
    model = team(backend=backend)
    before, scaler = actions(model, RAW), model._collector.router.outcomes.scalers["robot2"]
    kept = weights(model.policy.agents["robot2"]), scaler.state_dict()["moments"], model.env.normalize_obs(RAW)
    mean, var = model.env.obs_rms.mean[2:], model.env.obs_rms.var[2:]
    model.freeze("robot2")
    raw = []
    model.learn(160, OnStep(lambda _: raw.append(model.env.get_original_obs())), reset_num_timesteps=False)
    assert_same([weights(model.policy.agents["robot2"]), scaler.state_dict()["moments"]], kept[:2])
    assert np.abs(model.env.normalize_obs(RAW) - kept[2]).max() > 0.5
    buffer = model.rollout_buffer.agents["robot2"]
    seen = buffer.observations.reshape(2, -1, 2)[:, -1] if buffer.generator_ready else buffer.observations[-1]
    np.testing.assert_allclose(seen, np.clip((raw[-2][:, 2:] - mean) / np.sqrt(var + 1e-8), -10, 10), atol=1e-5)
    np.testing.assert_allclose(actions(model, RAW)[:, 1], before[:, 1], atol=1e-5)
    assert np.abs(actions(model, RAW)[:, 0] - before[:, 0]).max() > 0.01
    model.unfreeze("robot2")
    assert (model.frozen_agents, actions(model, RAW)[0, 1]) == ([], pytest.approx(before[0, 1], abs=1e-5))
    assert (weights(model.learn(32).policy.agents["robot2"]) != kept[0]).any()


def test_an_agent_that_a_callback_freezes_takes_no_further_update():
    model, kept = team(), []
    freezing = OnStep()
    freezing._on_rollout_end = lambda: (model.freeze("robot1"), kept.append(weights(model.policy.agents["robot1"])))
    assert_same(weights(model.learn(64, freezing).policy.agents["robot1"]), kept[0])


@pytest.mark.parametrize(
    ("kwargs", "can_learn"), [({"central_critic": True}, True), ({"policy_kwargs": {"net_arch": [4]}}, False)]
)
def test_an_agent_from_another_run_acts_as_it_did_there_and_travels_in_the_file(kwargs, can_learn):
    source, model = team(1, robots(offset=45), **kwargs), team()
    source.save("source")
    model.replace_agent("robot1", "source", source_agent="robot2")
    model.learn(64).save("model")
    Path("source.zip").unlink()
    expected = actions(source, RAW[:, [2, 3, 0, 1]])[:, 1]
    for each in (model, load("model", robots())):
        np.testing.assert_allclose(actions(each, RAW)[:, 0], expected, atol=1e-5)
        assert each.frozen_agents == ["robot1"]
    if can_learn:
        model.unfreeze("robot1")
        assert np.abs(actions(model.learn(32), RAW)[:, 0] - expected).max() > 1e-3
    else:
        with pytest.raises(ValueError, match="'robot1' was replaced by a function or by another kind of network"):
            model.unfreeze("robot1")


@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.SAC, RecurrentPPO])
def test_a_stock_model_acts_through_its_own_statistics_and_the_run_resumes_exactly(algorithm):
    own_env = make_vec_env(lambda: NoiseEnv(spaces.Box(40, 60, (2,)), box(1)), normalize=True)
    arguments = {"buffer_size": 50} if algorithm is sb3.SAC else {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    arguments |= {"use_sde": True, "policy_kwargs": {"net_arch": [8]}}
    stock = algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", own_env, seed=0, **arguments).learn(16)
    model = team(partners={"robot2": stock}, steps=0)
    model.learn(96, CheckpointCallback(16, "saves"))
    state = stock_state = None
    for raw in RAW[:3]:
        action, state = model.predict(model.env.normalize_obs(raw), state, deterministic=True)
        expected, stock_state = stock.predict(own_env.normalize_obs(raw[2:]), stock_state, deterministic=True)
        assert action[1] == pytest.approx(expected[0], abs=1e-6)
    assert_same(weights(resume("saves/rl_model_32_steps.zip", robots(), CheckpointCallback(16, "saves"))), weights(model))


def test_a_function_gets_raw_observations_in_training_and_in_evaluate():
    seen, taken, model = [], [], team()
    model.replace_agent("robot2", lambda obs: (seen.append(obs), np.array([7.0]))[1])
    model.learn(32, OnStep(lambda c: taken.append((model.env.get_original_obs(), c.locals["clipped_actions"][:, 1]))))
    assert_same(seen[3:5], list(taken[0][0][:, 2:]))
    assert_same(taken[0][1], [1, 1])
    evaluate(model, lambda: Drifting(offset=1e4), 1)
    assert seen[-1].min() > 9000  # Far past what the normaliser clips.
    model.save("model")
    assert actions(load("model", robots()), RAW)[0, 1] == 1


def stacked():
    return VecFrameStack(robots(), 3)


IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict(camera=IMAGE, arm=spaces.Box(5, 9, (3,)), mode=spaces.Discrete(3))
MIXED_AGENTS = {"all": {"obs": ":", "action": [0]}, "eye": {"obs": "camera", "action": [1]}}


class OwnPolicy(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, activation_fn=th.nn.ELU, **kwargs)


def exported_teams():
    mixed = make_vec_env(lambda: NoiseEnv(MIXED, spaces.MultiDiscrete([3, 4])), 2, normalize=True)
    narrow = {
        "eye": {"policy_kwargs": {"features_extractor_class": NarrowCNN, "features_extractor_kwargs": {"features_dim": 8}}}
    }
    frozen = team(frozen=["robot1"], central_critic=True, use_sde=True)
    yield from ((frozen, name) for name in ("robot1", "robot2"))
    yield team(env=stacked(), shared_weights={"both": ["robot1", "robot2"]}), "robot2"
    yield team(env=make_vec_env(TwoRobots)), "robot1"
    yield DualACKTR("MlpPolicy", robots(), informed_critic=True, seed=0).learn(40), "robot1"
    yield from ((team(env=mixed, agents=MIXED_AGENTS, agent_kwargs=narrow), name) for name in MIXED_AGENTS)


def play_without_the_package(cases):
    for name in [name for name in sys.modules if name.startswith("sb3_ext")]:
        sys.modules[name] = None
    return [sb3.PPO.load(path).predict(raw, deterministic=True)[0] for path, raw in cases]


def test_an_exported_agents_actions_on_raw_observations_equal_its_actions_in_the_team():
    cases, expected = [], []
    for number, (model, name) in enumerate(exported_teams()):
        before, env = th.get_rng_state(), model.env
        model.export_agent(name, f"agent{number}")
        assert th.equal(before, th.get_rng_state())
        normalizer = model.get_vec_normalize_env()
        if normalizer is not None:
            normalizer.training = False
        obs = env.reset()
        raw = obs if normalizer is None else normalizer.get_original_obs()
        if isinstance(env, VecFrameStack):
            obs = env.step(np.zeros((2, 2), np.float32))[0]
            raw = np.concatenate([raw * 0, raw, normalizer.get_original_obs()], axis=1)
        cases.append((Path(f"agent{number}.zip").absolute(), model.policy.views[name].part.take(raw)))
        expected.append(model.policy.split.actions[name].take(model.predict(obs, deterministic=True)[0]))
    process = multiprocessing.get_context("forkserver").Pool(1)
    with process:
        for actual, own in zip(process.apply(play_without_the_package, (cases,)), expected, strict=True):
            np.testing.assert_allclose(actual, own, atol=1e-5)


def test_a_policy_class_of_the_users_is_exported_and_can_come_back():
    model = DualPPO(OwnPolicy, robots(), seed=0, **SMALL).learn(32)
    expected = actions(model, RAW)[:, 0]
    model.export_agent("robot1", "robot.zip")
    other = team(1, partners={"robot1": "robot.zip"})
    np.testing.assert_allclose(actions(other, RAW)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("central_critic", [False, True])
def test_a_like_agent_brings_its_critic_if_that_fits_and_learns_with_a_new_optimiser(central_critic):
    source, model = team(1, central_critic=True), team(central_critic=central_critic)
    kept = (source if central_critic else model).policy.agents["robot1"].value_net.weight.detach().clone()
    model.replace_agent("robot1", source)
    assert_same(model.policy.agents["robot1"].value_net.weight.detach(), kept)
    source.export_agent("robot1", "robot.zip")
    model.replace_agent("robot1", "robot.zip")
    np.testing.assert_allclose(actions(model, RAW)[:, 0], actions(source, RAW)[:, 0], atol=1e-5)
    model.unfreeze("robot1")
    assert {state["step"].item() for state in model.learn(32).policy.agents["robot1"].optimizer.state.values()} == {4}
    model.save("model")
    with pytest.warns(UserWarning, match=r"\['robot1'\] need more of that file than its weights"):
        model.set_parameters("model.zip")
    with pytest.raises(ValueError, match="was built with shared_weights=None"):
        DualPPO.load("model", shared_weights={"both": ["robot1", "robot2"]})


def test_an_agent_keeps_its_time_feature_in_another_team():
    source = team(1, time_feature=7)
    model = team(partners={"robot1": source})
    scores = [evaluate(each, Drifting, 2, seed=0).agent_rewards["robot1"] for each in (source, model)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_each_cell_of_cross_play_pairs_the_rows_agent_with_the_columns_team():
    teams = [team(seed, robots(offset=offset)) for seed, offset in ((0, 50), (1, 20))]
    teams[1].freeze("robot2")
    teams[0].save("first")
    before = [each.state_dict()["parameters"] for each in teams]
    own = [evaluate(each, Drifting, 3, seed=0).agent_rewards for each in teams]
    table = cross_play("robot1", ["first.zip", teams[1]], ["first.zip", teams[1]], Drifting, 3)
    for row, column in np.ndindex(2, 2):  # In this env, a robot's reward depends on that robot alone.
        expected = {"robot1": own[row]["robot1"], "robot2": own[column]["robot2"]}
        assert table[row][column].agent_rewards == pytest.approx(expected, abs=1e-4)
    assert_same([each.state_dict()["parameters"] for each in teams], before)


def test_the_command_line_takes_partners_and_prints_cross_play(capsys):
    arguments = "--algo dual_ppo --env test/TwoRobots-v0 -n 64 --eval-freq -1 -params n_envs:2 n_steps:32 central_critic:[0,2]"
    first = train(arguments)
    second = train(f"{arguments} partners:{{'robot2':'{first}/test-TwoRobots-v0.zip'}} --seed 1")
    third = train(f"{arguments} frozen:['robot1'] -i {second}/test-TwoRobots-v0.zip")
    own = [scores(run, capsys) for run in (first, second, third)]
    assert own[0]["agent_rewards"]["robot2"] == pytest.approx(own[1]["agent_rewards"]["robot2"])
    assert own[1]["agent_rewards"]["robot1"] == pytest.approx(own[2]["agent_rewards"]["robot1"], rel=1e-4)
    assert own[1]["agent_rewards"]["robot2"] != pytest.approx(own[2]["agent_rewards"]["robot2"])
    assert main(["crossplay", str(first), str(second), "--episodes", "3", "--json"]) == 0
    table = np.array(json.loads(capsys.readouterr().out)["mean_reward"])
    np.testing.assert_allclose(table.diagonal(), [each["mean_reward"] for each in own[:2]], rtol=1e-5)
    assert main(["crossplay", str(first), "--agent", "robot2"]) == 0
    assert "robot2 of" in capsys.readouterr().out
    assert main(["crossplay", str(first), "--agent", "human"]) == 2


def test_mistakes_name_the_agents_and_their_spaces_and_change_nothing():
    model = team(agent_kwargs={"robot1": {"time_feature": 7}})
    other = team(env=make_vec_env(NoiseEnv), agents=TWO_AGENTS | {"left": {"obs": "0:3", "action": [0]}})
    for call, message in [
        (
            lambda: model.replace_agent("robot2", other, "left"),
            r"'left' sees Box\(.*\(3,\).* but agent 'robot2' sees Box\(.*\(2,\)",
        ),
        (lambda: model.replace_agent("robot2", other), r"no agent 'robot2'. Pass one of \['left', 'right'\]"),
        (lambda: model.replace_agent("robot2", sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1)), r"controls Discrete\(2\)"),
        (lambda: model.replace_agent("robot2", lambda obs: [0, 0]), r"'robot2' returned \[0, 0\].*Box"),
        (lambda: model.replace_agent("robot2", lambda obs: (np.zeros(1), None)), "Pass the model itself"),
        (lambda: model.replace_agent("robot2", partial(print, threading.Lock())), "must be picklable"),
        (lambda: cross_play("robot1", "model.zip", [model], Drifting), "must each be a list"),
        (lambda: model.replace_agent("robot2", 3), "a model, a zip's path or a function"),
        (lambda: model.replace_agent("human", other), "no agent 'human'"),
        (lambda: model.freeze("robot1", "robot2"), r"every agent, \['robot1', 'robot2'\]"),
        (lambda: model.export_agent("robot1", "robot"), "'robot1' has a time feature"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert (model.frozen_agents, model.policy.reads_raw, list(Path().iterdir())) == ([], False, [])


@pytest.mark.parametrize("in_pool", [False, True])
@pytest.mark.parametrize("kind", ["random", "function", "model"])
def test_a_partner_keeps_to_the_bounds_of_a_new_env(kind, in_pool):
    wide, narrow = (partial(NoiseEnv, action_space=spaces.Box(-bound, bound, (2,))) for bound in (5, 1))
    wild = {"net_arch": [4], "log_std_init": 2}
    sources = {
        "random": "random",
        "function": lambda _: np.array([4.0]),
        "model": DualPPO("MlpPolicy", wide, agents=TWO_AGENTS, policy_kwargs=wild),
    }
    source = [sources[kind]] if in_pool else sources[kind]
    model = DualPPO("MlpPolicy", wide, agents=TWO_AGENTS, partners={"right": source}, **SMALL)
    observations = np.zeros((200, *model.observation_space.shape), np.float32)
    assert np.abs(model.predict(observations)[0][:, 1]).max() > 3
    with pytest.warns(UserWarning, match="bounds"):
        model.set_env(narrow())
    model.save("narrowed")
    for each in (model, load("narrowed")):
        assert 0.9 < np.abs(each.predict(observations)[0][:, 1]).max() <= 1
