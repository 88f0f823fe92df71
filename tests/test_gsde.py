"""gSDE on the on-policy tuned back end, against stock SB3."""

import copy
from itertools import product

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_ext import A2C, PPO, DualA2C, make_vec_env
from sb3_ext.nn.kernels.gsde import Gsde, GsdeSettings
from sb3_ext.nn.kernels.mlp import Layer, Mlp
from tests.envs import TWO_AGENTS, NoiseEnv, box
from tests.helpers import collect, weights
from tests.test_kernels import assert_close, leaf, normal
from tests.test_sb3_compatibility import stock_twin

FLAGS = list(product([False, True], repeat=3))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("full_std", "use_expln", "squash_output"), FLAGS)
def test_the_distribution_matches_autograd(full_std, use_expln, squash_output, seed):
    rng = np.random.default_rng(seed)
    n_features, n_actions, n_rows = rng.integers(1, [40, 6, 40]).tolist()
    actor = Mlp(normal(rng, (n_features + 1) * n_actions), [Layer(n_features, n_actions, n_actions, 0)])
    latent = normal(rng, n_rows, n_features)
    log_std = normal(rng, n_features, n_actions if full_std else 1)
    d_log_std = np.full_like(log_std, np.nan)
    actions = np.tanh(normal(rng, 50, n_actions))
    rows = rng.permutation(50)[:n_rows]
    d_log_probs = normal(rng, n_rows)

    gsde = Gsde(actor, log_std, d_log_std, GsdeSettings(use_expln, 1e-6, squash_output, 1e-6))
    means = actor.forward(latent)
    log_probs, entropy = gsde.score(means, actions, rows)
    d_means = gsde.backward(means, actions, rows, d_log_probs, -0.3)

    oracle = StateDependentNoiseDistribution(n_actions, full_std, use_expln, squash_output)
    oracle.latent_sde_dim = n_features
    torch_means = leaf(means)
    torch_log_std = leaf(log_std)
    expected = oracle.proba_distribution(torch_means, torch_log_std, leaf(latent)).log_prob(leaf(actions[rows]))
    expected_entropy = (-expected if squash_output else oracle.entropy()).mean()
    ((expected * th.tensor(d_log_probs)).sum() - 0.3 * expected_entropy).backward()
    assert_close(log_probs, expected)
    assert_close(entropy, expected_entropy)
    assert_close(d_means, torch_means.grad)
    assert_close(d_log_std, torch_log_std.grad)


def test_a_saturated_action_has_a_finite_density_and_nan_has_none():
    actor = Mlp(np.zeros(2, np.float32), [Layer(1, 1, 0, 1)])
    gsde = Gsde(actor, *np.zeros((2, 1, 1), np.float32), GsdeSettings(False, 1e-6, True, 1e-6))
    actions = np.array([[1], [-1], [np.nan]], np.float32)
    log_probs, _ = gsde.score(actor.forward(np.ones((3, 1), np.float32)), actions, np.arange(3))
    oracle = StateDependentNoiseDistribution(1, squash_output=True)
    oracle.proba_distribution(th.zeros(2, 1), th.zeros(1, 1), th.ones(2, 1))
    np.testing.assert_allclose(log_probs, [*oracle.log_prob(th.tensor(actions[:2])), np.nan], rtol=1e-3)
    with pytest.raises(ValueError, match="do not fit the actor"):
        gsde.sample(np.zeros((3, 1), np.float32), np.zeros((2, 1, 1), np.float32))


@pytest.mark.parametrize(("full_std", "use_expln", "squash_output"), FLAGS)
@pytest.mark.parametrize(("cls", "options"), [(PPO, {"batch_size": 16, "n_epochs": 2, "sde_sample_freq": 4}), (A2C, {})])
def test_rollouts_and_updates_match_stock(cls, options, full_std, use_expln, squash_output):
    policy_kwargs = {"full_std": full_std, "use_expln": use_expln, "squash_output": squash_output, "net_arch": [5, 4]}
    policy_kwargs |= {"log_std_init": 0.01 if use_expln and not squash_output else -1.0, "activation_fn": th.nn.SiLU}
    ours, stock = stock_twin(cls, box(4), box(2), "tuned", use_sde=True, ent_coef=0.1, policy_kwargs=policy_kwargs, **options)
    for round_ in range(2):
        for model in (ours, stock):
            th.manual_seed(round_)
            collect(model)
        for column in ("actions", "log_probs", "advantages"):
            assert_close(getattr(ours.rollout_buffer, column), getattr(stock.rollout_buffer, column), 1e-4)
        ours.rollout_buffer = copy.deepcopy(stock.rollout_buffer)
        before = stock.policy.log_std.detach().clone()
        for model in (ours, stock):
            np.random.seed(round_)
            model.train()
        assert (stock.policy.log_std - before).abs().max() > 1e-4
        np.testing.assert_allclose(weights(ours), weights(stock), rtol=0, atol=1e-5)
        assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-5)


def test_one_env_explores_with_the_shared_matrix_as_in_stock():
    actions = [
        collect(PPO("MlpPolicy", NoiseEnv(), n_steps=16, batch_size=16, use_sde=True, seed=0, backend=backend)).actions
        for backend in ("tuned", "torch")
    ]
    assert_close(*actions)


def test_a_team_redraws_the_same_noise_on_both_back_ends():
    options = {"agents": TWO_AGENTS, "n_steps": 8, "use_sde": True, "sde_sample_freq": 3, "seed": 0}
    actions = []
    for backend in ("tuned", "torch"):
        model = DualA2C("MlpPolicy", make_vec_env(NoiseEnv, 3), backend=backend, **options)
        collect(model)
        actions.append([learner.buffer.actions for learner in model._collector.learners])
    assert_close(*actions)


def test_learned_features_need_torch():
    model = A2C("MlpPolicy", NoiseEnv(), use_sde=True)
    assert model.active_backend == "tuned"
    model.policy.action_dist.learn_features = True
    assert model.active_backend == "torch"
