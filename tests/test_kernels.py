"""Each kernel against autograd or a naive loop, in float64."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch as th
from torch import distributions as D

import sb3_ext
from sb3_ext.nn import losses as reference
from sb3_ext.nn.kernels import activations, losses
from sb3_ext.nn.kernels.activations import Activation
from sb3_ext.nn.kernels.distributions import Bernoulli, Categorical, Gaussian
from sb3_ext.nn.kernels.mlp import Layer, Mlp
from sb3_ext.nn.kernels.optimizers import adam_step, clip_norm, rmsprop_step

TANH = Activation(activations.TANH)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def leaf(array):
    return th.tensor(array, dtype=th.float64, requires_grad=True)


def assert_close(actual, expected, tolerance=2e-5):
    expected = expected.detach().numpy() if isinstance(expected, th.Tensor) else np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1.0, np.abs(expected).max()))


def random_mlp(rng, sizes, activation):
    layers, end = [], 3  # Other parameters may come before the network's, and after.
    for n_in, n_out in pairwise(sizes):
        layers.append(Layer(n_in, n_out, end, end + n_in * n_out, activation))
        end += (n_in + 1) * n_out
    layers[-1] = layers[-1]._replace(activation=Activation())
    params = normal(rng, end + 3) * np.float32(0.2)
    return Mlp(params, layers), params, layers


@pytest.mark.parametrize("seed", range(40))
def test_mlp_matches_autograd_for_any_shape(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 5, 16, 17, 64, 67, 130], size=rng.integers(2, 6)).tolist()
    activation = [TANH, Activation(activations.LEAKY_RELU), Activation(activations.LEAKY_RELU, 0.1)][seed % 3]
    mlp, params, layers = random_mlp(rng, sizes, activation)
    inputs = normal(rng, 550, sizes[0])
    mlp.forward(np.full_like(inputs, np.nan))  # An earlier, larger batch must leave no trace.
    rows = rng.integers(550, size=rng.choice([1, 5, 16, 17, 64, 140, 257, 530]))
    d_outputs, gradient = normal(rng, len(rows), sizes[-1]), np.full_like(params, 7.0)

    outputs = mlp.forward(inputs, rows)
    mlp.backward(d_outputs, gradient)

    flat, x, layer_inputs, layer_outputs = leaf(params), leaf(inputs[rows]), [], []
    for layer in layers:
        if layer_outputs:
            x = th.tanh(x) if activation == TANH else th.nn.functional.leaky_relu(x, activation.coefficient)
        layer_inputs.append(x)
        x = x @ flat[layer.weight : layer.bias].view(layer.n_out, layer.n_in).T + flat[layer.bias :][: layer.n_out]
        x.retain_grad()
        layer_outputs.append(x)
    x.backward(th.tensor(d_outputs))
    assert_close(outputs, x)
    assert_close(gradient[3:-3], flat.grad[3:-3])
    assert gradient[:3].tolist() == gradient[-3:].tolist() == [7.0] * 3
    for depth in range(len(layers)):
        assert_close(mlp.layer_inputs(depth), layer_inputs[depth])
        assert_close(mlp.layer_output_gradients(depth), layer_outputs[depth].grad)


def test_a_rows_result_does_not_depend_on_its_batch():
    rng = np.random.default_rng(0)
    mlp, *_ = random_mlp(rng, [17, 64, 64, 6], TANH)
    inputs = normal(rng, 50, 17)
    one_by_one = [mlp.forward(inputs, np.array([row]))[0] for row in range(50)]
    np.testing.assert_array_equal(mlp.forward(inputs, np.arange(50)), one_by_one)


def test_tanh_is_accurate_to_float32_everywhere_and_keeps_nan():
    identity = Mlp(np.array([1, 0, 1, 0], np.float32), [Layer(1, 1, 0, 1, TANH), Layer(1, 1, 2, 3)])
    x = np.concatenate([np.linspace(-12, 12, 100_001), np.geomspace(1e-30, 1e30, 999), [np.inf, -np.inf, np.nan]])
    x = x.astype(np.float32)
    np.testing.assert_allclose(identity.forward(x[:, None], np.arange(len(x)))[:, 0], np.tanh(x.astype(float)), rtol=5e-7)


def test_mlp_refuses_arrays_of_the_wrong_shape():
    mlp, params, _ = random_mlp(np.random.default_rng(0), [3, 4, 2], TANH)
    with pytest.raises(ValueError, match="takes 3 inputs"):
        mlp.forward(np.zeros((1, 5), np.float32), np.arange(1))
    mlp.forward(np.zeros((1, 3), np.float32), np.arange(1))
    with pytest.raises(ValueError, match=r"gave \(1, 2\) outputs"):
        mlp.backward(np.zeros((40, 2), np.float32), params.copy())


def gaussian_case(rng):
    log_std, d_log_std = normal(rng, 5) / 2, np.zeros(5, np.float32)
    torch_log_std = leaf(log_std)

    def oracle(outputs, actions):
        normals = D.Normal(outputs, torch_log_std.exp())
        return normals.log_prob(actions).sum(1), normals.entropy().sum(1)

    return Gaussian(log_std, d_log_std), normal(rng, 30, 5), oracle, [(d_log_std, torch_log_std)]


def categorical_case(rng):
    def oracle(outputs, actions):
        groups = [D.Categorical(logits=logits) for logits in outputs.split([2, 3], dim=1)]
        return sum(g.log_prob(actions[:, i]) for i, g in enumerate(groups)), sum(g.entropy() for g in groups)

    return Categorical([2, 3]), rng.integers([2, 3], size=(30, 2)).astype(np.float32), oracle, []


def bernoulli_case(rng):
    def oracle(outputs, actions):
        coins = D.Bernoulli(logits=outputs)
        return coins.log_prob(actions).sum(1), coins.entropy().sum(1)

    return Bernoulli(5), rng.integers(2, size=(30, 5)).astype(np.float32), oracle, []


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("case", [gaussian_case, categorical_case, bernoulli_case])
def test_distribution_matches_torch(case, scale):
    rng = np.random.default_rng(0)
    distribution, actions, oracle, other_gradients = case(rng)
    outputs, rows, d_log_probs = normal(rng, 9, 5) * np.float32(scale), rng.permutation(30)[:9], normal(rng, 9)

    log_probs, entropy = distribution.score(outputs, actions, rows)
    d_outputs = distribution.backward(outputs, actions, rows, d_log_probs, -0.3)

    torch_outputs = leaf(outputs)
    expected_log_probs, entropies = oracle(torch_outputs, th.tensor(actions[rows]).double())
    ((expected_log_probs * th.tensor(d_log_probs)).sum() - 0.3 * entropies.mean()).backward()
    assert_close(log_probs, expected_log_probs)
    assert_close(entropy, entropies.mean())
    for gradient, tensor in [(d_outputs, torch_outputs), *other_gradients]:
        assert_close(gradient, tensor.grad)


def test_samples_have_the_stated_distribution():
    uniform = (np.arange(10_000)[:, None] + 0.5) / 10_000
    logits = np.tile(np.log(np.array([0.2, 0.5, 0.3], np.float32)) + 4, (10_000, 1))
    assert np.bincount(Categorical([3]).sample(logits, uniform)[:, 0]).tolist() == [2000, 5000, 3000]
    assert Bernoulli(1).sample(np.full((10_000, 1), np.log(3), np.float32), uniform).mean() == 0.75
    gaussian = Gaussian(np.log(np.array([2, 3], np.float32)), np.zeros(2, np.float32))
    assert_close(gaussian.sample(np.array([[1, -1]], np.float32), np.array([[0.5, -2.0]])), [[2, -7]])


def test_an_action_outside_the_space_is_refused():
    with pytest.raises(ValueError, match="outside the discrete action space"):
        Categorical([2]).score(np.zeros((1, 2), np.float32), np.array([[2]], np.float32), np.arange(1))


@pytest.mark.parametrize("n_rows", [1, 40])
@pytest.mark.parametrize("standardise", [False, True])
def test_policy_losses_match_autograd(standardise, n_rows):
    rng = np.random.default_rng(0)
    old_log_probs, advantages, rows = normal(rng, 60), normal(rng, 60), rng.permutation(60)[:n_rows]
    log_probs, gradient = old_log_probs[rows] + normal(rng, n_rows) / 3, np.empty(n_rows, np.float32)
    weights = th.tensor(advantages[rows]).double()
    weights = reference.standardised(weights) if standardise else weights

    expected = reference.clipped_surrogate_loss(x := leaf(log_probs), th.tensor(old_log_probs[rows]), weights, 0.2)
    actual = losses.clipped_surrogate_loss(log_probs, old_log_probs, advantages, rows, standardise, 0.2, gradient)
    assert_close(actual, [term.item() for term in expected], 1e-6)
    assert_close(gradient, th.autograd.grad(expected[0], x)[0], 1e-7)

    expected = reference.policy_gradient_loss(x := leaf(log_probs), weights)
    assert_close(losses.policy_gradient_loss(log_probs, advantages, rows, standardise, gradient), expected, 1e-6)
    assert_close(gradient, th.autograd.grad(expected, x)[0], 1e-7)


@pytest.mark.parametrize("clip_range", [None, 0.7])
@pytest.mark.parametrize("huber", [False, True])
def test_value_loss_matches_autograd(clip_range, huber):
    rng = np.random.default_rng(0)
    values, old_values, returns, rows = normal(rng, 40, 1), normal(rng, 60), normal(rng, 60), rng.permutation(60)[:40]
    gradient = np.empty_like(values)
    loss = losses.value_loss(values, old_values, returns, rows, clip_range or np.inf, huber, 0.3, gradient)
    x = leaf(values)
    expected = reference.value_loss(x[:, 0], leaf(old_values[rows]), leaf(returns[rows]), clip_range, huber)
    assert_close(loss, expected, 1e-6)
    assert_close(gradient, th.autograd.grad(0.3 * expected, x)[0], 1e-7)


@pytest.mark.parametrize("gae_lambda", [0.0, 0.9, 1.0])
def test_advantages_are_discounted_sums_of_td_errors(gae_lambda):
    rng = np.random.default_rng(0)
    rewards, values, starts = normal(rng, 12, 3), normal(rng, 13, 3), rng.random((13, 3)) < 0.3
    errors = rewards + 0.95 * values[1:] * ~starts[1:] - values[:-1]
    expected = [
        [
            sum((0.95 * gae_lambda) ** (k - t) * errors[k, env] for k in range(t, 12) if not starts[t + 1 : k + 1, env].any())
            for env in range(3)
        ]
        for t in range(12)
    ]
    actual = np.empty_like(rewards)
    losses.generalised_advantages(
        rewards, values[:-1], starts[:-1].astype(np.float32), values[-1], starts[-1], 0.95, gae_lambda, actual
    )
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_clipped_optimiser_steps_match_torch(kind, weight_decay):
    rng = np.random.default_rng(0)
    params, (mean, square), steps = normal(rng, 37), np.zeros((2, 37), np.float32), np.zeros(2, np.float32)
    tensor, settings = leaf(params), {"lr": 0.01, "eps": 1e-5, "weight_decay": weight_decay}
    optimizer = (
        th.optim.Adam([tensor], betas=(0.8, 0.99), **settings) if kind == "adam" else th.optim.RMSprop([tensor], **settings)
    )
    for step in range(30):
        gradient = normal(rng, 37) * np.float32(0.01 if step % 2 else 10)
        tensor.grad = th.tensor(gradient).double()
        assert_close(clip_norm(gradient, 0.5), th.nn.utils.clip_grad_norm_([tensor], 0.5), 1e-6)
        optimizer.step()
        if kind == "adam":
            adam_step(params, gradient, mean, square, steps, np.array([30, 37]), 0.01, 0.8, 0.99, 1e-5, weight_decay, False)
        else:
            rmsprop_step(params, gradient, square, steps, 0.01, 0.99, 1e-5, weight_decay, False)
    assert_close(params, tensor, 1e-6)
    assert steps.tolist() == [30, 30]


@pytest.mark.parametrize("cache_is_writable", [True, False])
def test_kernels_run_from_a_read_only_install(tmp_path, cache_is_writable):
    # Permissions do not stop root, but a file where a folder should be does.
    package = shutil.copytree(
        Path(sb3_ext.__file__).parent, tmp_path / "sb3_ext", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "nn" / "kernels" / "__pycache__").touch()
    if not cache_is_writable:
        (tmp_path / "home").touch()
    env = {key: value for key, value in os.environ.items() if key not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    script = (
        "import numpy as np; from sb3_ext.nn.kernels.optimizers import clip_norm;"
        "print(clip_norm(np.array([3, 4], 'f'), 1.0), len(clip_norm.stats.cache_hits))"
    )
    run = {"cwd": tmp_path, "env": {**env, "HOME": str(tmp_path / "home")}, "text": True}
    outputs = [subprocess.check_output([sys.executable, "-c", script], **run).split() for _ in range(2)]
    assert outputs == [["5.0", "0"], ["5.0", "1" if cache_is_writable else "0"]]
