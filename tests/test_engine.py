"""The operations and networks that updates are written in, against autograd, and an algorithm from outside."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.utils import quantile_huber_loss
from sb3_contrib.tqc import policies as tqc
from torch import nn

from examples.softmax_ddpg import SoftmaxDDPG
from sb3_ext import NonFiniteError, load
from sb3_ext.cli import main
from sb3_ext.engine import Critics, CustomOffPolicyAlgorithm, GaussianActor, Network, ops
from sb3_ext.nn.network import on_backend
from sb3_ext.nn.noise import NormalNoise
from sb3_ext.nn.tape import Node, back_propagate
from tests.envs import NoiseEnv, box
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder  # noqa: F401


def column(like, seed=0, low=0.5):
    return ops.constant(np.random.default_rng(seed).uniform(low, 2, (len(like), 1)).astype(np.float32), like)


def columns_of(x):
    return ops.constant(np.arange(len(x))[:, None] % x.shape[1], x)


def squashed(heads):
    th.manual_seed(0)
    if not isinstance(heads, th.Tensor):
        return ops.concatenate(*ops.squashed_gaussian(heads))
    mean, log_std = heads.chunk(2, dim=1)
    gaussian = th.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
    sample = gaussian.rsample()
    log_probs = gaussian.log_prob(sample) - th.log(1 - sample.tanh() ** 2 + 1e-6)
    return th.cat([sample.tanh(), log_probs.sum(dim=1, keepdim=True)], dim=1)


OPERATIONS = {
    "arithmetic": lambda x, y: (2 - x) * y / (1 + y * y) - (-x) ** 3 + 1 / (2 + x * x) + column(x) * x,
    "broadcasting": lambda x, y: x[:, :1] * y + x[0] - y[:1] / (1 + ops.row_sum(x * x)) + x.mean() * y.sum(),
    "indexing": lambda x, y: x[np.array([0, 0, len(x) - 1])] + y.reshape(-1)[None, : x.shape[1]],
    "elementwise": lambda x, y: ops.exp(x) + ops.log(1 + y * y) + ops.tanh(x) * ops.softplus(30 * y),
    "arctanh": lambda x, y: ops.arctanh(ops.clip(x, -0.9, 0.8)),
    "detach": lambda x, y: x * ops.detach(x + y),
    "concatenate": lambda x, y: ops.concatenate(x, column(x), y, x),
    "repeat_rows": lambda x, y: ops.repeat_rows(x, 3),
    "extremes": lambda x, y: ops.minimum(x) * ops.maximum(y) + ops.row_mean(x),
    "take": lambda x, y: ops.take(x, columns_of(x)) * ops.take(y, ops.argmax(x)),
    "sort": lambda x, y: ops.sort(x) + ops.sort(ops.detach(y)),
    "squared_error": lambda x, y: ops.squared_error(x, y[:, :1]) - 3 * ops.squared_error(y, column(x), column(x, 1)),
    "huber_error": lambda x, y: ops.huber_error(x, y[:, :1]) - 3 * ops.huber_error(y, column(x), column(x, 1)),
    "quantile_loss": lambda x, y: ops.quantile_loss(ops.concatenate(x, y).reshape(len(x), 2, -1), x[:, 1:] * 2, column(x)),
    "soft_policy_loss": lambda x, y: 3 * ops.soft_policy_loss(x[:, :1], 1 * y[:, 1:2], 0.3),
    "matrix_product": lambda x, y: (th.mm if isinstance(x, th.Tensor) else ops.matrix_product)(x, y.reshape(-1, len(x))),
    "squashed_gaussian": lambda x, y: squashed(ops.concatenate(0.3 * x, 0.2 * y - 1)),
}


def leaf(array, gradients):
    def store(gradient):
        gradients[:] = gradient

    root = Node(array, (), frozenset(["weights"]))
    return Node(array, [(root, store)], root.sources)


def assert_matches_autograd(operation, arrays):
    tensors = [th.tensor(each, requires_grad=True) for each in arrays]
    expected = operation(*tensors)
    mixture = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    (expected * th.tensor(mixture)).sum().backward()
    gradients = np.zeros_like(arrays)
    result = operation(*map(leaf, arrays, gradients))
    back_propagate((result * mixture).sum(), "weights")
    np.testing.assert_allclose(result.value, expected.detach(), rtol=2e-4, atol=2e-5)
    np.testing.assert_allclose(operation(*arrays), expected.detach(), rtol=2e-4, atol=2e-5)
    for own, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(own, 0 if tensor.grad is None else tensor.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("seed", range(4))
def test_each_operation_and_its_gradient_are_autograds(name, seed):
    rng = np.random.default_rng(seed)
    assert_matches_autograd(
        OPERATIONS[name], rng.normal(size=(2, rng.integers(1, 40), rng.integers(2, 20))).astype(np.float32)
    )


def test_kept_noise_is_what_torch_draws_and_so_is_a_copys():
    shapes = [(1, 1), (100, 3), (1, 1), (5, 3), (100, 3)]
    th.manual_seed(0)
    expected = [th.randn(shape) for shape in 2 * shapes]
    th.manual_seed(0)
    noise = NormalNoise()
    drawn = [noise.draw(*shape).copy() for shape in shapes]
    noise = copy.deepcopy(noise)
    drawn += [noise.draw(*shape).copy() for shape in shapes]
    for own, stock in zip(drawn, expected, strict=True):
        np.testing.assert_array_equal(own, stock)


def test_a_deviation_beyond_its_bounds_gets_no_gradient():
    heads = np.float32([[[0.0, 0.0, 2.5, -25.0]], [[0.0] * 4]])
    assert_matches_autograd(lambda x, _: squashed(x)[:, :2], heads)


def test_the_losses_on_torch_follow_their_definitions():
    quantiles, targets = th.randn(7, 2, 5, generator=th.manual_seed(0)), 2 * th.randn(7, 8)
    assert ops.quantile_loss(quantiles, targets) == pytest.approx(
        quantile_huber_loss(quantiles, targets[:, None], None, False)
    )
    errors = (targets - targets[:, :1]).abs().numpy()
    assert ops.huber_error(targets, targets[:, :1]) == pytest.approx(np.where(errors < 1, errors**2 / 2, errors - 0.5).mean())


@pytest.mark.parametrize("convert", [np.asarray, th.tensor])
def test_targets_that_would_pair_every_row_with_every_other_are_refused(convert):
    values = convert(np.zeros((5, 1), np.float32))
    for loss in (ops.squared_error, ops.huber_error):
        with pytest.raises(ValueError, match=r"targets must have the shape \(5, 1\)"):
            loss(values, values[:, 0])
        with pytest.raises(ValueError, match="weights must have"):
            loss(values, values, values[:3])


def test_a_nan_is_never_hidden():
    values = np.float32([[0, np.nan, -1], [np.nan, 0, -1]])
    for result in (ops.minimum(values), ops.maximum(values), ops.clip(values, 0, 1)[[0, 1], [1, 0]]):
        assert np.isnan(result).all()
    for loss in (ops.squared_error, ops.huber_error):
        assert np.isnan(loss(values, values[:, 2:]))
    assert np.isnan(ops.quantile_loss(values[:, None], values[:, 2:]))


def network(backend, n_inputs=3, n_outputs=3, seed=0):
    th.manual_seed(seed)
    module = nn.Sequential(nn.Linear(n_inputs, 7), nn.LayerNorm(7), nn.SiLU(), nn.Linear(7, n_outputs))
    made = Network(module, th.optim.Adam(module.parameters(), 0.01), copy.deepcopy(module), "the test's network")
    assert made.why_not_tuned() is None
    return on_backend(made, backend == "tuned", None)


def inputs_for(backend):
    array = np.random.default_rng(0).normal(size=(21, 3)).astype(np.float32)
    return array if backend == "tuned" else th.tensor(array)


def test_networks_that_feed_themselves_each_other_and_their_targets_train_alike():
    results = []
    for backend in ("tuned", "torch"):
        first, second, x = network(backend), network(backend, 6, 1, seed=1), inputs_for(backend)
        for _ in range(4):
            hidden = first(first(x))
            loss = (second(hidden, first.target(hidden)) ** 2).mean() + first(x[:5]).mean()
            figures = [first.minimize(loss, max_grad_norm=0.1), second.minimize(second(x, x).mean())]
            first.update_target(0.3)
        tensors = [each for net in (first, second, first.target) for each in net.module.parameters()]
        results.append([*figures, *nn.utils.parameters_to_vector(tensors).tolist()])
    np.testing.assert_allclose(*results, atol=2e-5)


def test_a_result_of_weights_that_have_changed_is_refused(backend):
    net = network(backend)
    stale = net(inputs_for(backend)).mean()
    net.minimize(net(inputs_for(backend)).mean())
    with pytest.raises(RuntimeError, match=r"changed since|inplace operation"):
        net.minimize(stale)


def test_a_loss_that_misses_the_network_is_refused(backend):
    net = network(backend)
    with th.no_grad():
        loss = net(inputs_for(backend)).mean()
    with pytest.raises(ValueError, match="does not depend on"):
        net.minimize(loss)
    with pytest.raises(ValueError, match="does not depend on"):
        net.minimize(network(backend)(inputs_for(backend)).mean())
    with pytest.raises(ValueError, match="Take its mean"):
        net.minimize(net(inputs_for(backend)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gradient_that_is_not_finite_stops_before_the_weights_though_the_loss_is_finite(backend):
    net = network(backend)
    before = copy.deepcopy(net.module.state_dict())
    outputs = net(inputs_for(backend))
    with pytest.raises(NonFiniteError, match="the test's network"):
        net.minimize(((outputs - ops.detach(outputs)) ** 0.5).mean())
    assert_same(net.module.state_dict(), before)


class WithValueNetwork(CustomOffPolicyAlgorithm):
    """It regresses a plain network on TQC's critics, in the ways that a newcomer would write it."""

    def __init__(self, *args, shares_optimizer=False, **kwargs):
        self.shares_optimizer = shares_optimizer
        super().__init__(*args, **kwargs)

    def make_networks(self):
        policy = self.policy
        if not hasattr(policy, "value"):
            policy.value = nn.Sequential(nn.Linear(spaces.flatdim(self.observation_space), 5), nn.ELU(), nn.Linear(5, 1))
            policy.value.optimizer = th.optim.Adam(policy.value.parameters())
        optimizer = policy.actor.optimizer if self.shares_optimizer else policy.value.optimizer
        return GaussianActor(policy.actor, policy.actor.optimizer), Critics(policy.critic), Network(policy.value, optimizer)

    def update(self, batch):
        actor, critics, value = self.networks
        actions = ops.constant(np.random.uniform(-1, 1, batch.actions.shape), like=batch.actions)
        errors = value(self.features(batch.observations)) - ops.row_mean(critics.first(batch.observations, actions))
        loss = (errors**2).sum() / np.prod(errors.shape)
        value.minimize(loss)
        actor.minimize(-critics(batch.observations, actor(batch.observations)).mean())
        return {"loss": loss}


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2, 3), np.float64), spaces.Dict(b=spaces.Discrete(3), a=box(2))])
def test_a_plain_network_reads_any_observations_on_both_back_ends(space):
    policy = tqc.MultiInputPolicy if isinstance(space, spaces.Dict) else tqc.MlpPolicy
    settings = {"learning_starts": 10, "batch_size": 4, "seed": 0, "policy_kwargs": {"net_arch": [4]}}
    tuned, torch = (
        WithValueNetwork(policy, NoiseEnv(copy.deepcopy(space)), backend=name, **settings).learn(15)
        for name in ("tuned", "torch")
    )
    np.testing.assert_allclose(weights(tuned), weights(torch), atol=1e-5)
    assert tuned.logger.name_to_value["train/loss"] == pytest.approx(torch.logger.name_to_value["train/loss"], rel=1e-3)
    with pytest.raises(ValueError, match="share an optimiser"):
        WithValueNetwork(policy, NoiseEnv(space), shares_optimizer=True)


def test_a_network_that_a_file_would_lack_is_refused():
    class Forgetful(SoftmaxDDPG):
        def make_networks(self):
            return (*super().make_networks(), network("torch"))

    with pytest.raises(ValueError, match="would lack a part of the test's network"):
        Forgetful("MlpPolicy", NoiseEnv())


def test_a_network_that_each_call_would_replace_is_refused():
    class Restless(SoftmaxDDPG):
        def make_networks(self):
            self.policy.value = th.nn.Sequential(th.nn.Linear(2, 1))
            return (*super().make_networks(), Network(self.policy.value, None, name="the value"))

    with pytest.raises(ValueError, match="builds a part of the value anew in each call"):
        Restless("MlpPolicy", NoiseEnv())


@pytest.mark.usefixtures("in_empty_folder")
def test_the_examples_algorithm_trains_and_tunes_from_the_command_line(capsys):
    common = ["--algo", "softmax_ddpg", "--env", "Pendulum-v1", "--gym-packages", "examples.softmax_ddpg", "-n", "150"]
    assert not main(["train", *common, "-f", "logs", "--hyperparams", "beta:0.5", "batch_size:8"])
    model = load("logs/softmax_ddpg/Pendulum-v1_1/Pendulum-v1.zip")
    assert (type(model), model.beta, model.active_backend, model._n_updates) == (SoftmaxDDPG, 0.5, "tuned", 50)
    assert not main(["tune", *common, "-f", "logs", "--n-trials", "2", "--hyperparams", "batch_size:8"])
    assert "beta" in capsys.readouterr().out


def test_a_network_reads_and_writes_only_its_own_columns_of_a_wider_array():
    mlp = network("tuned")._kernels.mlp(0)
    inputs, d_outputs = np.random.default_rng(0).normal(size=(2, 21, 3)).astype(np.float32)
    margin = np.full((21, 2), np.nan, np.float32)
    wide = np.hstack([margin, d_outputs, margin])
    expected = np.hstack([margin, mlp.forward(inputs), margin])
    np.testing.assert_array_equal(mlp.propagate(wide, 3, first_column=2), mlp.propagate(d_outputs, 3))
    np.testing.assert_array_equal(mlp.forward(inputs, outputs=wide, first_column=2), expected)
    for first_column in (-1, 5):
        with pytest.raises(ValueError, match="has no room"):
            mlp.forward(inputs, outputs=wide, first_column=first_column)
        with pytest.raises(ValueError, match="The last forward pass gave"):
            mlp.propagate(wide, first_column=first_column)
