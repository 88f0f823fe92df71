"""Every layer and optimiser of the kernels' tables, from torch modules, against autograd and torch's own steps."""

import copy
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from sb3_ext.nn.kernels.penalty import PenalisedMlp
from sb3_ext.nn.layers import layout_of, parameters_of
from sb3_ext.nn.parameters import FlatParameters, FlatWeights
from sb3_ext.nn.support import why_not_mlp, why_not_optimizer, why_not_penalty
from tests.helpers import assert_same
from tests.test_kernels import assert_close, leaf, normal

SMOOTH = [nn.ELU, partial(nn.ELU, 0.3), nn.GELU, partial(nn.GELU, "tanh"), nn.SiLU, nn.Mish]
ACTIVATIONS = [nn.Tanh, nn.ReLU, partial(nn.LeakyReLU, 0.2), *SMOOTH]
NORMS = [None, nn.LayerNorm, partial(nn.LayerNorm, bias=False, eps=0.1), partial(nn.LayerNorm, elementwise_affine=False)]
OPTIMIZERS = [
    partial(th.optim.AdamW, weight_decay=0.3),
    partial(th.optim.Adam, weight_decay=0.3),
    partial(th.optim.RMSprop, eps=1e-3),
    partial(RMSpropTFLike, eps=0.1, alpha=0.8),
    partial(RMSpropTFLike, weight_decay=0.3),
]
if "decoupled_weight_decay" in th.optim.Adam([th.zeros(1)]).defaults:
    OPTIMIZERS.append(partial(th.optim.Adam, weight_decay=0.3, decoupled_weight_decay=True))


def run(modules, x):
    for module in modules:
        x = th.cat([head(x) for head in module], dim=1) if isinstance(module, tuple) else module(x)
    return x


def in_float64(modules):
    twins = copy.deepcopy(modules)
    for parameter in parameters_of([twins]):
        parameter.grad = None
        parameter.data = parameter.data.double()
    return twins


def random_modules(rng, n_inputs):
    modules = []
    width = n_inputs
    for n_units in rng.choice([5, 7, 16, 17, 67], size=rng.integers(4)).tolist():
        norm = rng.choice(NORMS)
        modules += [nn.Linear(width, n_units), *([norm(n_units)] if norm else []), rng.choice(ACTIVATIONS)()]
        width = n_units
    heads = tuple(nn.Linear(width, n_units) for n_units in rng.integers(1, 9, size=rng.integers(not modules, 4)).tolist())
    if heads:
        modules.append(heads if len(heads) > 1 else heads[0])
    for parameter in parameters_of([modules]):
        parameter.data += 0.2 * th.randn_like(parameter)
    return modules


@pytest.mark.parametrize("seed", range(80))
def test_any_list_of_known_layers_matches_autograd(seed):
    rng = np.random.default_rng(seed)
    th.manual_seed(seed)
    inputs = normal(rng, rng.choice([1, 16, 37, 300]), rng.integers(1, 20))
    modules = random_modules(rng, inputs.shape[1])
    twins = in_float64(modules)
    x = leaf(inputs)
    expected = run(twins, x)
    d_outputs = normal(rng, *expected.shape)
    expected.backward(th.tensor(d_outputs))

    assert why_not_mlp(modules, inputs.shape[1], expected.shape[1]) is None
    flat = FlatParameters(th.optim.Adam(parameters_of([modules])))
    mlp = flat.mlp(modules)
    mlp.forward(np.full((400, inputs.shape[1]), np.nan, np.float32))
    alone = mlp.forward(inputs[-1:])
    outputs = mlp.forward(inputs)
    flat.mlp(modules).forward(inputs + 1)
    mlp.propagate(d_outputs + 1)
    mlp.backward(d_outputs, flat.gradient)

    assert_close(outputs, expected)
    np.testing.assert_array_equal(alone, outputs[-1:])
    first = rng.integers(inputs.shape[1])
    assert_close(mlp.propagate(d_outputs, inputs.shape[1] - first), x.grad[:, first:])
    np.testing.assert_array_equal(mlp.forward(inputs, is_kept=False), outputs)
    for parameter, twin in zip(parameters_of([modules]), parameters_of([twins]), strict=True):
        assert_close(parameter.grad, twin.grad)


@pytest.mark.parametrize("activation", SMOOTH)
def test_an_activation_and_its_slope_are_accurate_everywhere_and_keep_nan(activation):
    modules = [nn.Linear(1, 1), activation()]
    nn.init.ones_(modules[0].weight)
    nn.init.zeros_(modules[0].bias)
    mlp = FlatWeights(parameters_of([modules])).mlp(modules)
    extremes = np.geomspace(1e-20, 1e10, 500)
    inputs = np.concatenate([np.linspace(-50, 50, 20_001), extremes, -extremes, [np.nan]]).astype(np.float32)[:, None]
    x = leaf(inputs)
    expected = modules[1](x)
    expected.sum().backward()
    np.testing.assert_allclose(mlp.forward(inputs), expected.detach(), rtol=5e-7, atol=4e-7)
    np.testing.assert_allclose(mlp.propagate(np.ones_like(inputs), 1)[:-1], x.grad[:-1], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        ([], "no layers"),
        ([nn.ReLU(), nn.Linear(3, 2)], "ReLU where kernels need a Linear"),
        ([nn.Linear(3, 2), nn.ReLU(), nn.LayerNorm(2)], "LayerNorm where kernels need a Linear"),
        ([nn.Linear(3, 2), nn.Softsign()], "Softsign"),
        ([nn.Linear(3, 2), nn.LeakyReLU(-1)], "negative_slope=-1"),
        ([nn.Linear(3, 2, bias=False)], "no bias"),
        ([(nn.Linear(3, 1), nn.Linear(3, 1)), nn.Tanh()], "tuple"),
        ([(nn.Linear(3, 1), nn.Linear(1, 1))], "sizes"),
        ([nn.Linear(3, 2), nn.LayerNorm(3)], "sizes"),
    ],
)
def test_other_lists_are_refused_with_a_reason(modules, reason):
    assert reason in why_not_mlp(modules, 3, 2)


@pytest.mark.parametrize(("index", "name", "value"), [(1, "eps", 0.1), (2, "alpha", 0.5), (4, "approximate", "tanh")])
def test_a_changed_setting_changes_the_layout(index, name, value):
    modules = [nn.Linear(3, 2), nn.LayerNorm(2), nn.ELU(), nn.Linear(2, 2), nn.GELU(), (nn.Linear(2, 1),)]
    before = layout_of(modules)
    assert layout_of(modules) == before
    setattr(modules[index], name, value)
    assert layout_of(modules) != before


def test_the_penalty_matches_autograd_for_mixed_activations():
    th.manual_seed(0)
    modules = [nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 7), nn.LeakyReLU(0.2), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1)]
    inputs = normal(np.random.default_rng(0), 21, 3)
    twins = in_float64(modules)
    x = leaf(inputs)
    (slopes,) = th.autograd.grad(run(twins, x).sum(), x, create_graph=True)
    expected = (slopes.norm(dim=1) - 1).square().mean()
    (10 * expected).backward()

    assert why_not_penalty(modules) is None
    flat = FlatParameters(th.optim.Adam(parameters_of([modules])))
    assert_close(PenalisedMlp(*flat.mlp_arguments(modules)).add_gradient_penalty(inputs, 10.0, flat.gradient), expected)
    for parameter, twin in zip(parameters_of([modules])[:-1], parameters_of([twins]), strict=False):
        assert_close(parameter.grad, twin.grad)


@pytest.mark.parametrize("middle", [nn.ELU(), nn.LayerNorm(4)])
def test_the_penalty_refuses_layers_whose_curvature_it_lacks(middle):
    modules = [nn.Linear(3, 4), middle, nn.Linear(4, 1)]
    assert "gradient penalty" in why_not_penalty(modules)
    with pytest.raises(ValueError, match="gradient penalty"):
        PenalisedMlp(*FlatWeights(parameters_of([modules])).mlp_arguments(modules))


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_optimisers_step_as_torch_does_and_their_state_resumes_exactly(make_optimizer):
    def train(layer, optimizer, seeds, is_tuned):
        flat = FlatParameters(optimizer) if is_tuned else None
        for seed in seeds:
            th.manual_seed(seed)
            optimizer.zero_grad(set_to_none=False)
            layer(th.randn(4, 5)).square().sum().backward()
            flat.apply_gradient() if is_tuned else optimizer.step()
        assert not is_tuned or flat.is_bound_to(optimizer)
        return copy.deepcopy([layer.state_dict(), optimizer.state_dict()])

    def start(saved=None):
        th.manual_seed(0)
        layer = nn.Linear(5, 3)
        optimizer = make_optimizer(layer.parameters(), lr=0.01)
        assert why_not_optimizer(optimizer, list(layer.parameters())) is None
        if saved:
            layer.load_state_dict(saved[0])
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        return layer, optimizer

    expected = train(*start(), range(20), False)
    whole = train(*start(), range(20), True)
    half = train(*start(), range(10), True)
    assert_same(train(*start(half), range(10, 20), True), whole)
    for weights, state in (whole, train(*start(half), range(10, 20), False)):
        th.testing.assert_close(weights, expected[0])
        th.testing.assert_close(state["state"], expected[1]["state"], rtol=1e-5, atol=1e-5)
        assert type(state["state"][0]["step"]) is type(expected[1]["state"][0]["step"])
