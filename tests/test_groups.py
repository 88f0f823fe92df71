"""Agents that share weights, and what is each agent's own."""

import copy
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ext import DualA2C, DualACKTR, DualPPO, evaluate, load, make_vec_env, raw_policy
from sb3_ext.envs import ObserveState, PettingZooEnv
from sb3_ext.multiagent.central import CENTRAL_ROW
from sb3_ext.training.on_policy.backend import Loss
from tests.games import Crowd, always_one
from tests.helpers import OnStep, collect, weights
from tests.test_resume import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "seed": 0}
TWO_GROUPS = {"crowd": "agent_*", "guards": ["guard_[12]"]}


def crowds(n_agents=3, others=(), **options):
    return make_vec_env(partial(Crowd, n_agents, others=others), n_envs=2, seed=0, **options)


def with_guards(**options):
    env = crowds(others=["guard_1", "guard_2", "chief"])
    return DualPPO("MlpPolicy", env, shared_weights=TWO_GROUPS, **SMALL | options)


def test_patterns_and_true_make_groups_that_survive_saving(tmp_path):
    with_guards().save(tmp_path / "model")
    assert load(tmp_path / "model", shared_weights=TWO_GROUPS).policy.groups == {
        "crowd": ["agent_0", "agent_1", "agent_2"],
        "guards": ["guard_1", "guard_2"],
        "chief": ["chief"],
    }
    assert DualPPO("MlpPolicy", crowds(2), shared_weights=True).policy.groups == {"all": ["agent_0", "agent_1"]}
    with pytest.raises(ValueError, match=r"'crowd' names the unknown agent 'agnet_\*'"):
        DualPPO("MlpPolicy", crowds(), shared_weights={"crowd": "agnet_*"})


def test_a_minibatch_may_hold_the_steps_of_several_agents():
    model = DualPPO("MlpPolicy", crowds(), shared_weights=True, central_critic=True, **SMALL | {"batch_size": 48})
    stored_rows = collect(model).agents["agent_0"].observations[CENTRAL_ROW].swapaxes(0, 1).ravel()
    (learner,) = model._collector.learners
    learner.start_update(0)
    minibatches = learner.backend.row_batches(48)
    assert sorted(np.concatenate(minibatches)) == list(range(96))
    assert [len(set(stored_rows[rows])) for rows in minibatches] == [16, 16]


def test_a_groups_name_goes_wherever_an_agents_does(tmp_path):
    model = with_guards(agent_kwargs={"guards": {"policy_kwargs": {"net_arch": [7]}}}, frozen=["guards"])
    assert model.policy.agents["guard_2"].net_arch == [7]
    assert model.frozen_agents == ["guard_1", "guard_2"]
    model.unfreeze("guards")
    model.replace_agent("crowd", always_one)
    assert model.frozen_agents == ["agent_0", "agent_1", "agent_2"]

    model.export_agent("guards", tmp_path / "guard.zip")
    obs = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    expected, _ = model.policy.agents["guard_1"].predict(obs, deterministic=True)
    for policy in (sb3.PPO.load(tmp_path / "guard.zip"), raw_policy(model, agent="guards")):
        np.testing.assert_array_equal(policy.predict(obs, deterministic=True)[0], expected)
    with pytest.raises(ValueError, match=r"no agent 'guard'.*'guards'"):
        model.freeze("guard")


def test_each_agent_of_a_group_sees_its_id_also_as_a_partner():
    model = DualPPO("MlpPolicy", crowds(), shared_weights=True, agent_ids=True, time_feature=5, **SMALL)
    stored = collect(model).agents["agent_0"].observations
    np.testing.assert_array_equal(stored[0, :, 2:], np.c_[np.eye(3).repeat(2, axis=0), np.ones(6)])

    model.policy.agents["agent_0"].action_net.weight.data *= 100
    other = DualPPO("MlpPolicy", crowds(), partners={"agent_2": model}, **SMALL)
    obs = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    own, borrowed = (raw_policy(each, agent="agent_2").predict(obs, deterministic=True)[0] for each in (model, other))
    np.testing.assert_array_equal(own, borrowed)
    with pytest.raises(ValueError, match="Pass shared_weights too"):
        DualPPO("MlpPolicy", crowds(), agent_ids=True)


@pytest.mark.parametrize("algorithm", [DualPPO, DualA2C, DualACKTR])
@pytest.mark.parametrize(("key", "value"), [("gamma", 0.5), ("ent_coef", 0.3)])
def test_an_agents_own_setting_does_for_it_what_the_models_would(algorithm, key, value, backend):
    def first_update(**options):
        small = SMALL if algorithm is DualPPO else {"n_steps": 16, "seed": 0}
        return algorithm("MlpPolicy", crowds(2), backend=backend, **small, **options).learn(32).policy.agents

    mixed = first_update(agent_kwargs={"agent_1": {key: value}})
    unchanged = first_update()
    np.testing.assert_array_equal(weights(mixed["agent_0"]), weights(unchanged["agent_0"]))
    np.testing.assert_array_equal(weights(mixed["agent_1"]), weights(first_update(**{key: value})["agent_1"]))
    assert not np.array_equal(weights(mixed["agent_1"]), weights(unchanged["agent_1"]))


@pytest.mark.parametrize(
    ("agent_kwargs", "message"),
    [
        ({"chief": {"gamma": 1.5}}, "gamma of agent 'chief' must be a number from 0 to 1"),
        ({"chief": {"ent_coef": lambda _: 0.1}}, "ent_coef of agent 'chief' must be a finite number"),
        ({"guard_2": {"gamma": 0.5}}, "'guard_1' and 'guard_2' need the same agent_kwargs"),
    ],
)
def test_bad_settings_of_an_agent_are_refused(agent_kwargs, message):
    with pytest.raises(ValueError, match=message):
        with_guards(agent_kwargs=agent_kwargs)


@pytest.mark.parametrize("n_agents", [1, 5])
def test_a_shared_policy_plays_and_learns_with_another_number_of_agents(n_agents, tmp_path):
    env = VecFrameStack(crowds(normalize=True), 2)
    model = DualPPO("MlpPolicy", env, 0.01, shared_weights=True, central_critic=True, gamma=0.0, n_rollouts=2, **SMALL).learn(
        480
    )
    returns = evaluate(model, partial(Crowd, n_agents), 20, seed=0).agent_rewards
    assert list(returns) == [f"agent_{index}" for index in range(n_agents)]
    assert min(returns.values()) > 4

    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", env=crowds(n_agents))
    assert evaluate(loaded, partial(Crowd, n_agents), 20, seed=0).agent_rewards == returns
    loaded.learn(64).save(tmp_path / "continued")
    assert len(load(tmp_path / "continued").policy.agents) == n_agents


def test_agents_under_names_of_your_own_are_not_taken_for_others(tmp_path):
    agents = {name.upper(): spec for name, spec in PettingZooEnv(Crowd()).agent_specs.items()}
    DualPPO("MlpPolicy", crowds(), agents=agents, shared_weights=True, **SMALL).save(tmp_path / "model")
    assert load(tmp_path / "model", env=make_vec_env(Crowd, 3)).learn(48).n_envs == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "0 policies for agent 'agent_3'"), ({"shared_weights": True, "agent_ids": True}, "agent_ids")],
)
def test_a_policy_that_cannot_serve_other_agents_says_so(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(DualPPO("MlpPolicy", crowds(), **options), partial(Crowd, 4))


@pytest.mark.parametrize(
    "policy_kwargs", [{}, {"activation_fn": th.nn.ReLU}, {"layer_norm": True}, {"net_arch": {"pi": [8], "vf": []}}], ids=str
)
def test_a_groups_central_critic_has_autograds_values_and_gradient(policy_kwargs, backend):
    options = {"shared_weights": True, "central_critic": True, "policy_kwargs": policy_kwargs, "backend": backend}
    model = DualA2C("MlpPolicy", crowds(), n_steps=12, seed=0, **options)
    seen = []
    buffer = collect(model, OnStep(lambda callback: seen.append(copy.deepcopy(callback.locals["obs_tensor"])))).agents[
        "agent_0"
    ]
    own = th.stack([th.cat(list(step.values())) for step in seen])
    joint = th.stack([th.cat(list(step.values()), dim=1).repeat(3, 1) for step in seen])
    twin = copy.deepcopy(model.policy.agents["agent_0"])
    values = twin.value_net(twin.mlp_extractor.value_net(th.cat([own, joint], dim=2)))[..., 0]
    np.testing.assert_allclose(buffer.values, values.detach(), atol=1e-5)
    twin.zero_grad()
    ((values - th.as_tensor(buffer.returns)) ** 2).mean().backward()

    (learner,) = model._collector.learners
    learner.start_update(0)
    learner.backend.gradient(next(iter(learner.backend.minibatches(None))), Loss(0.0, 1.0, False))
    for name, expected in twin.named_parameters():
        if "value_net" in name:
            np.testing.assert_allclose(learner.policy.get_parameter(name).grad, expected.grad, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("shared_weights", [True, False])
def test_the_joint_observation_is_stored_once(shared_weights):
    def stored_bytes(central_critic):
        model = DualPPO("MlpPolicy", crowds(20), shared_weights=shared_weights, central_critic=central_critic, **SMALL)
        buffers = {id(buffer): buffer for buffer in collect(model).agents.values()}.values()
        if not central_critic:
            return sum(buffer.observations.nbytes for buffer in buffers)
        return model._central.entries.nbytes + sum(rows.nbytes for each in buffers for rows in each.observations.values())

    assert stored_bytes(True) < 3 * stored_bytes(False)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
def test_an_image_state_gets_a_cnn(policy, tmp_path):
    env = make_vec_env(lambda: ObserveState(Crowd()), n_envs=2, normalize=True)
    model = DualPPO(policy, env, central_critic="state", shared_weights=True, **SMALL)
    convolution = model.policy.agents["agent_0"].mlp_extractor.central_cnn.cnn[0]
    before = convolution.weight.detach().clone()
    model.learn(64).save(tmp_path / "model")
    assert not th.equal(convolution.weight, before)
    assert model._central.entries.dtype == np.uint8
    np.testing.assert_array_equal(weights(load(tmp_path / "model")), weights(model))
    DualPPO("MlpPolicy", crowds(), partners={"agent_0": model}, **SMALL).learn(32)


def test_groups_with_all_their_options_resume_exactly(tmp_path, backend):
    options = {"central_critic": True, "agent_ids": True, "agent_kwargs": {"crowd": {"gamma": 0.5, "ent_coef": 0.1}}}
    assert_resumes_exactly(
        tmp_path,
        partial(crowds, others=["guard_1", "guard_2"], normalize=True),
        lambda env: DualPPO("MlpPolicy", env, shared_weights=TWO_GROUPS, backend=backend, **SMALL, **options),
    )
