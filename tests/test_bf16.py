"""The off-policy algorithms' bf16, against products in float64 of factors that torch has rounded."""

import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext import DQN, SAC, TD3, load, make_vec_env
from sb3_ext.core.registry import algorithm_class
from sb3_ext.nn import precision
from sb3_ext.nn.kernels import threads
from sb3_ext.nn.kernels.amx import has_amx
from sb3_ext.nn.layers import linear_layers_of, parameters_of
from sb3_ext.nn.parameters import FlatParameters
from sb3_ext.training.off_policy.base import OffPolicyBase
from tests import contract
from tests.envs import NoiseEnv
from tests.helpers import assert_same, weights
from tests.test_kernels import normal
from tests.test_resume import assert_resumes_exactly

needs_amx = pytest.mark.skipif(not has_amx(), reason="needs a CPU with AMX, under Linux")
OFF_POLICY = [name for name in contract.NAMES if issubclass(algorithm_class(name), OffPolicyBase)]
LEAST_WIDTHS = {"tuned": 64, "torch": 256}


@pytest.fixture
def all_work_is_divided(monkeypatch):
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    yield
    threads.use_threads(1)


def exact(numbers):
    return th.as_tensor(numbers).detach().double().numpy()


def rounded(numbers):
    return exact(th.as_tensor(numbers).bfloat16())


def assert_close(actual, expected):
    """Far closer than a factor that was rounded otherwise, or not at all, would leave them."""
    np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def random_pass(seed):
    """A ReLU network whose two middle layers are rounded, after a forward and a backward pass."""
    rng = np.random.default_rng(seed)
    th.manual_seed(seed)
    widths = [7, *rng.choice([5, 16, 17, 32, 33, 49, 64, 130], size=3).tolist(), 3]
    linears = [nn.Linear(*shape) for shape in pairwise(widths)]
    modules = [module for linear in linears for module in (linear, nn.ReLU())][:-1]
    flat = FlatParameters(th.optim.Adam(parameters_of([modules])))
    mlp = flat.mlp(modules, rounded=linears[1:3])
    # What an earlier and larger batch left in the scratch must not count.
    mlp.backward(mlp.forward(np.full((320, 7), np.nan, np.float32)), flat.gradient)
    inputs = normal(rng, rng.choice([1, 15, 16, 17, 32, 48, 100, 257]), 7)
    alone = mlp.forward(inputs[-1:], is_kept=False)
    outputs = mlp.forward(inputs)
    np.testing.assert_array_equal(alone, outputs[-1:])
    mlp.backward(normal(rng, *outputs.shape), flat.gradient)
    return mlp, linears, outputs


@needs_amx
@pytest.mark.parametrize("seed", range(40))
def test_each_product_is_that_of_its_rounded_factors(seed):
    mlp, linears, outputs = random_pass(seed)
    for depth, (linear, factor) in enumerate(zip(linears, (exact, rounded, rounded, exact), strict=True)):
        inputs = mlp.layer_inputs(depth)
        deltas = mlp.layer_output_gradients(depth)
        results = factor(inputs) @ factor(linear.weight).T + exact(linear.bias)
        if linear is linears[-1]:
            assert_close(outputs, results)
        else:
            assert_close(mlp.layer_inputs(depth + 1), np.maximum(results, 0))
        assert_close(linear.weight.grad, factor(deltas).T @ factor(inputs))
        assert_close(linear.bias.grad, exact(deltas).sum(axis=0))
        if depth > 0:
            assert_close(mlp.layer_output_gradients(depth - 1), factor(deltas) @ factor(linear.weight) * (inputs > 0))


@needs_amx
@pytest.mark.parametrize("seed", range(10))
def test_a_pass_gives_the_same_bits_on_any_number_of_threads(seed, all_work_is_divided):
    def results(n_threads):
        threads.use_threads(n_threads)
        _, linears, outputs = random_pass(seed)
        return [outputs, *(parameter.grad for parameter in parameters_of([linears]))]

    expected = results(1)
    for n_threads in (2, 3, 11):
        assert_same(results(n_threads), expected)


def small(algorithm, env="Pendulum-v1", net_arch=(64, 70), policy="MlpPolicy", **options):
    settings = {"precision": "bf16", "learning_starts": 32, "batch_size": 40, "buffer_size": 500, "seed": 0, "device": "cpu"}
    return algorithm(policy, env, policy_kwargs={"net_arch": list(net_arch)}, **settings | options)


@needs_amx
def test_a_run_gives_the_same_bits_on_two_threads(all_work_is_divided):
    assert_same(*(weights(small(SAC, n_threads=count).learn(50)) for count in (1, 2)))


@needs_amx
def test_a_run_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, partial(make_vec_env, "Pendulum-v1", 2), partial(small, SAC), save_replay_buffer=True)


@needs_amx
@pytest.mark.parametrize("name", OFF_POLICY)
def test_every_algorithm_takes_nearly_the_steps_of_float32(name, backend):
    steps = []
    for each in ("float32", "bf16"):
        policy_kwargs = {"net_arch": [LEAST_WIDTHS[backend]] * 2}
        model = contract.build(name, precision=each, backend=backend, policy_kwargs=policy_kwargs, device="cpu")
        before = weights(model)
        steps.append(weights(model.learn(44)) - before)
    assert 0 < np.linalg.norm(steps[1] - steps[0]) < 0.3 * np.linalg.norm(steps[0])


@needs_amx
@pytest.mark.parametrize("net_arch", [(64,), (64, 63)])
def test_first_layers_heads_and_narrow_layers_stay_in_float32(net_arch):
    """The env is as wide as a hidden layer, so that only their place exempts first layers and heads."""
    runs = []
    for each in ("float32", "bf16"):
        env = NoiseEnv(spaces.Box(-1, 1, (64,)), spaces.Box(-1, 1, (64,)))
        runs.append([weights(small(algorithm, env, net_arch, precision=each).learn(36)) for algorithm in (SAC, TD3)])
    assert_same(*runs)


@needs_amx
def test_torch_rounds_a_cnn_and_the_wide_hidden_layers_but_only_in_updates():
    env = NoiseEnv(spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2))
    model = small(DQN, env, (256, 256), "CnnPolicy", batch_size=4).learn(32)
    layers = [model.q_net.features_extractor.cnn[0], *linear_layers_of([model.q_net.q_net])]
    is_rounded = []
    for layer in layers:
        layer.register_forward_hook(lambda *_: is_rounded.append(th.is_autocast_enabled("cpu")))
    model.train(1, 4)
    assert is_rounded == [True, False, True, False]
    model.predict(env.reset()[0], deterministic=True)
    assert is_rounded[4:] == [False] * 4


@needs_amx
def test_a_changed_precision_counts_from_the_next_call_of_learn():
    changed = small(SAC, precision="float32").learn(20)
    changed.precision = "bf16"
    changed.learn(20, reset_num_timesteps=False)
    stepped_alike = small(SAC).learn(20).learn(20, reset_num_timesteps=False)
    assert_same(weights(changed), weights(stepped_alike))


def test_a_cpu_without_amx_warns_once_and_trains_in_float32(backend, monkeypatch, request, tmp_path):
    monkeypatch.setattr(precision, "has_amx", lambda: False)
    precision.gains_from_bf16.cache_clear()
    request.addfinalizer(precision.gains_from_bf16.cache_clear)
    build = partial(small, SAC, net_arch=[LEAST_WIDTHS[backend]] * 2, backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = build().learn(34).learn(2, reset_num_timesteps=False)
    assert sum("training runs in float32" in str(each.message) for each in caught) == 1
    assert_same(weights(model), weights(build(precision="float32").learn(34).learn(2, reset_num_timesteps=False)))
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").precision == "bf16"


@pytest.mark.parametrize("name", ["fp16", "bfloat16", None])
def test_another_precision_is_refused(name):
    with pytest.raises(ValueError, match=f"precision must be 'float32' or 'bf16', not {name!r}"):
        small(SAC, precision=name)
