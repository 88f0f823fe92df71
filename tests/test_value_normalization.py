"""`normalize_values`, against PopArt as its paper writes it."""

import copy
from functools import reduce
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext import A2C, ACKTR, PPO, CheckpointCallback, DualACKTR, DualPPO, NonFiniteError, load, make_vec_env, resume
from sb3_ext.distributed.averaging import sums_of
from sb3_ext.training.on_policy.value_normalization import ReturnMoments
from sb3_ext.zoo.tuning.plan import Plan
from tests.envs import TWO_AGENTS, NoiseEnv, Shifts, TwoRobots
from tests.helpers import assert_same, collect, weights

SMALL = {"n_steps": 16, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


def paying(factor, env=NoiseEnv):
    return make_vec_env(lambda: gym.wrappers.TransformReward(env(), lambda reward: factor * (reward + 1)), 2)


class OwnValues(ActorCriticPolicy):
    def predict_values(self, obs):
        return super().predict_values(obs)


@pytest.mark.parametrize("seed", range(5))
def test_joined_moments_are_those_of_all_the_returns(seed):
    rng = np.random.default_rng(seed)
    batches = [rng.normal(rng.normal(1e4), rng.uniform(0.1, 10), size) for size in rng.integers(0, 9, 6)]
    moments = reduce(ReturnMoments.joined, (ReturnMoments(*sums_of(each)) for each in batches), ReturnMoments())
    everything = np.concatenate(batches)
    assert (moments.mean, moments.scale) == pytest.approx((everything.mean(), everything.std()), rel=1e-9)


def test_updates_equal_popart_with_a_standardised_last_layer(backend):
    model = A2C("MlpPolicy", paying(300), normalize_values=True, learning_rate=0.01, backend=backend, **SMALL)
    naive = copy.deepcopy(model.policy).double()
    head = naive.value_net
    optimizer = th.optim.RMSprop(naive.parameters(), 0.01, alpha=0.99, eps=1e-5)
    mean, scale = 0.0, 1.0
    history = []
    for _ in range(4):
        buffer = collect(model)
        columns = buffer.observations, buffer.actions, buffer.returns, buffer.advantages
        obs, actions, returns, advantages = (th.tensor(each).flatten(0, 1).double() for each in columns)
        history.append(returns)
        new_mean, new_scale = th.cat(history).mean(), th.cat(history).std(correction=0)
        head.weight.data *= scale / new_scale
        head.bias.data = (scale * head.bias.data + mean - new_mean) / new_scale
        mean, scale = new_mean, new_scale

        actor_features, critic_features = naive.mlp_extractor(obs)
        log_probs = naive._get_action_dist_from_latent(actor_features).log_prob(actions)
        errors = head(critic_features).flatten() - (returns - mean) / scale
        optimizer.zero_grad()
        (-(advantages / scale * log_probs).mean() + 0.5 * errors.square().mean()).backward()
        th.nn.utils.clip_grad_norm_(naive.parameters(), 0.5)
        optimizer.step()

        model.train()
        expected = head(naive.mlp_extractor.forward_critic(obs)) * scale + mean
        th.testing.assert_close(model.policy.predict_values(obs.float()).double(), expected, rtol=1e-3, atol=0.05)
        th.testing.assert_close(model.policy.action_net.weight.double(), naive.action_net.weight, rtol=1e-3, atol=1e-5)
        assert model.logger.name_to_value["train/value_scale"] == pytest.approx(scale.item())


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (PPO, {"batch_size": 16, "n_epochs": 2, "clip_range_vf": 0.1, "normalize_advantage": False}),
        (PPO, {"batch_size": 16, "n_epochs": 2, "policy": "MlpGruPolicy"}),
        (ACKTR, {"kfac_kwargs": {"cold_steps": 1}}),
        (ACKTR, {"desired_kl": 0.002, "n_critic_steps": 2, "informed_critic": True}),
        (DualPPO, {"batch_size": 16, "n_epochs": 2, "agents": TWO_AGENTS, "central_critic": True, "sequential_updates": True}),
    ],
)
def test_the_unit_of_reward_does_not_matter(cls, options):
    options = {"policy": "MlpPolicy", "normalize_values": True, **SMALL, **options}
    in_own_units = []
    for factor in (1, 1000):
        model = cls(env=paying(factor), **options)
        heads = [policy.value_net for policy in model._acting_policies()]
        for head in heads:
            head.weight.data *= factor
        start = weights(model)
        model.learn(96)
        assert not np.array_equal(weights(model), start)
        for parameter in (each for head in heads for each in head.parameters()):
            parameter.data /= factor
        in_own_units.append(weights(model))
    np.testing.assert_allclose(*in_own_units, rtol=1e-2, atol=1e-3)


def test_new_statistics_alone_change_neither_the_weights_nor_the_buffer(backend):
    model = A2C("MlpPolicy", paying(1000), normalize_values=True, learning_rate=0.0, backend=backend, **SMALL)
    start = weights(model)
    buffer = collect(model)
    before = [np.sort(each, axis=None) for each in (buffer.returns, buffer.advantages)]
    model.train()
    assert_same(weights(model), start)
    np.testing.assert_allclose([np.sort(each, axis=None) for each in (buffer.returns, buffer.advantages)], before, rtol=1e-5)


def test_a_return_that_is_not_finite_spoils_neither_the_critic_nor_the_statistics(backend):
    model = A2C("MlpPolicy", paying(1000), normalize_values=True, backend=backend, **SMALL).learn(32)
    (learner,) = model._collector.learners
    start, moments = weights(model), learner.return_moments
    collect(model).returns[3] = np.nan
    with pytest.raises(NonFiniteError):
        model.train()
    assert_same(weights(model), start)
    assert learner.return_moments == moments


def test_each_agent_has_the_statistics_of_the_steps_in_which_it_acted():
    model = DualPPO("MlpPolicy", make_vec_env(Shifts), normalize_values=True, batch_size=8, n_epochs=1, **SMALL)
    collect(model)
    learners = model._collector.learners
    assert any(each.acted is not None for each in learners)
    returns = [each.buffer.returns[... if each.acted is None else each.acted].copy() for each in learners]
    model.train()
    for learner, own in zip(learners, returns, strict=True):
        moments = learner.return_moments
        assert (moments.count, moments.mean, moments.scale) == pytest.approx((own.size, own.mean(), own.std()), rel=1e-5)


def test_a_run_resumes_exactly_and_sb3_reads_raw_values_from_its_file(tmp_path):
    def build():
        return PPO("MlpPolicy", paying(1000), normalize_values=True, batch_size=16, n_epochs=2, **SMALL)

    whole = build().learn(128, CheckpointCallback(32, tmp_path))
    resumed = resume(tmp_path / "rl_model_64_steps.zip", paying(1000), callback=CheckpointCallback(32, tmp_path / "later"))
    assert_same(weights(resumed), weights(whole))
    whole.save(tmp_path / "whole.zip")
    assert_same(weights(sb3.PPO.load(tmp_path / "whole.zip")), weights(whole))


def test_it_is_the_default_of_new_acktr_models_alone(tmp_path):
    new = ACKTR("MlpPolicy", "CartPole-v1")
    assert (new.normalize_values, new.ent_coef) == (True, 0.0)
    assert DualACKTR("MlpPolicy", make_vec_env(TwoRobots)).normalize_values
    new.save(tmp_path / "new.zip")
    assert load(tmp_path / "new.zip").normalize_values
    published = ACKTR("MlpPolicy", "CartPole-v1", normalize_values=False)
    assert (published.normalize_values, published.ent_coef) == (False, 0.01)
    assert not A2C("MlpPolicy", "CartPole-v1").normalize_values
    assert not PPO("MlpPolicy", "CartPole-v1").normalize_values


def test_a_released_acktr_goes_on_without_it_unless_asked():
    paths = sorted(FORMAT_1.glob("*acktr*/*.zip")) + sorted(FORMAT_1.glob("*acktr*.zip"))
    assert paths
    for path in paths:
        assert load(path).normalize_values is False
        assert load(path, normalize_values=True).normalize_values is True


def test_a_subclass_that_builds_its_model_late_gets_the_default():
    model = ACKTR("MlpPolicy", "CartPole-v1", _init_setup_model=False)
    model._setup_model()
    assert (model.normalize_values, model.ent_coef) == (True, 0.0)


def test_a_released_study_goes_on_without_it():
    plan = Plan({}, "acktr", "CartPole-v1", {"n_steps": 8}, {}, 100, 1, 1, 0)
    assert Plan.from_text(plan.to_text(), "new") == plan
    released = plan.to_text().replace("seconds: null\n", "")
    assert Plan.from_text(released, "released").start == {"n_steps": 8, "normalize_values": False}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_last_layer_whose_weight_is_computed_is_refused():
    model = PPO("MlpPolicy", "CartPole-v1", normalize_values=True)
    th.nn.utils.weight_norm(model.policy.value_net)
    with pytest.raises(ValueError, match="not one plain linear layer"):
        model.learn(1)


def test_a_policy_with_values_of_its_own_is_refused_by_name_and_is_left_alone_by_default():
    model = ACKTR(OwnValues, "CartPole-v1")
    assert (model.normalize_values, model.ent_coef) == (False, 0.01)
    with pytest.raises(ValueError, match=r"OwnValues has a predict_values of its own\. Pass normalize_values=False"):
        PPO(OwnValues, "CartPole-v1", normalize_values=True)
    with pytest.raises((TypeError, ValueError), match="normalize_values"):
        PPO("MlpPolicy", "CartPole-v1", normalize_values="yes")
