"""K-FAC against dense matrices, per-sample gradients and loops over patches, in float64."""

import copy
import io
import itertools
import pickle
import subprocess
import sys

import pytest
import torch as th
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence

from sb3_ext import NonFiniteError
from sb3_ext.optim import KFAC
from tests.helpers import assert_same

PLAIN = {"momentum": 0.0, "kl_clip": float("inf"), "refresh_interval": 1}


@pytest.fixture(autouse=True)
def seeded():
    th.manual_seed(0)


def randn(*shape):
    return th.randn(shape, dtype=th.float64)


def mlp(*sizes, activation=nn.Tanh):
    modules = [module for pair in itertools.pairwise(sizes) for module in (nn.Linear(*pair), activation())]
    return nn.Sequential(*modules[:-1]).double()


def matrix(layer, of=lambda parameter: parameter.detach()):
    columns = [of(layer.weight).flatten(1)] + ([] if layer.bias is None else [of(layer.bias)[:, None]])
    return th.cat(columns, dim=1)


def gradient(layer):
    return matrix(layer, lambda parameter: parameter.grad)


def factors(optimizer, layer):
    return optimizer.state[layer.weight]["input_factor"], optimizer.state[layer.weight]["output_factor"]


def observe(optimizer, model, inputs, scores):
    """A statistics pass in which the gradient at the output is ``scores``."""
    with optimizer.statistics_pass() as record:
        record((model(inputs) * scores).flatten(1).sum(1))


def train_step(optimizer, model, inputs=None, scale=1.0):
    inputs = th.randn(16, model[0].in_features, dtype=model[0].weight.dtype) if inputs is None else inputs
    optimizer.zero_grad()
    with optimizer.statistics_pass() as record:
        outputs = model(inputs)
        record((outputs * th.randn_like(outputs)).sum(1))
    (scale * (outputs - 1).square().mean()).backward()
    optimizer.step()


def with_ones(rows):
    return th.cat([rows, th.ones(len(rows), 1, dtype=rows.dtype)], dim=1)


def dense_direction(optimizer, layer, damping):
    a, g = (th.diag(each) if each.ndim == 1 else each for each in factors(optimizer, layer))
    fisher, own = th.kron(a, g), gradient(layer)
    return th.linalg.solve(fisher + damping * th.eye(len(fisher), dtype=a.dtype), own.T.flatten()).view(own.T.shape).T


def close(actual, expected, rtol=1e-9):
    th.testing.assert_close(actual, expected, rtol=rtol, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The .* factor")
@pytest.mark.parametrize("max_factor_size", [4096, 5, 1])
def test_the_step_is_a_dense_solve_with_the_kronecker_product(max_factor_size):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2, bias=False)
    )
    model, inputs = model.double(), randn(60, 2, 3, 3)
    optimizer = KFAC(model, 0.3, damping=0.02, max_factor_size=max_factor_size, **PLAIN)
    observe(optimizer, model, inputs, 10 * randn(60, 2))
    model(inputs).square().mean().backward()
    layers = [model[0], model[3], model[5]]
    expected = [matrix(layer) - 0.3 * dense_direction(optimizer, layer, 0.02) for layer in layers]
    optimizer.step()
    close([matrix(layer) for layer in layers], expected)


@pytest.mark.parametrize("case", ["one input", "the same scores"])
def test_it_equals_the_exact_fisher_block_where_inputs_and_scores_are_independent(case):
    if case == "one input":
        model, inputs, labels = mlp(3, 5, 4), randn(1, 3).repeat(30, 1), th.randint(4, (30,))
        log_likelihoods = lambda: Categorical(logits=model(inputs)).log_prob(labels)  # noqa: E731
    else:  # A linear network, in which every input meets every residual.
        model = mlp(3, 5, 4, activation=nn.Identity)
        inputs, residuals = randn(6, 3).repeat_interleave(5, 0), randn(5, 4).repeat(6, 1)
        log_likelihoods = lambda: Normal(means := model(inputs), 1.0).log_prob(means.detach() + residuals).sum(1)  # noqa: E731
    optimizer = KFAC(model)
    with optimizer.statistics_pass() as record:
        record(log_likelihoods())
    for layer in model[::2]:
        scores = []
        for sample in range(30):
            model.zero_grad()
            log_likelihoods()[sample].backward()
            scores.append(gradient(layer).T.flatten())
        close(th.kron(*factors(optimizer, layer)), th.stack(scores).T @ th.stack(scores) / 30)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"kernel_size": (2, 3), "stride": (2, 1), "padding": (1, 2), "bias": False},
        {"kernel_size": 2, "dilation": (3, 2), "stride": 2},
        {"kernel_size": (4, 3), "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "circular"},
        {"kernel_size": 5, "in_channels": 16},  # Wide enough to be multiplied in bands.
    ],
)
def test_convolution_factors_equal_a_loop_over_patches(options, monkeypatch):
    monkeypatch.setattr("sb3_ext.optim.factors._VALUES_PER_CHUNK", 1000)
    conv = nn.Conv2d(**{"in_channels": 2, "out_channels": 3, **options}).double()
    images = randn(5, conv.in_channels, 6, 7)
    outputs = conv(images)
    scores, optimizer = th.randn_like(outputs), KFAC(conv)
    observe(optimizer, conv, images, scores)
    n, _, height, width = outputs.shape
    a = g = 0
    for sample, row, column in itertools.product(range(n), range(height), range(width)):
        conv.zero_grad()
        outputs[sample, 0, row, column].backward(retain_graph=True)
        patch, score = gradient(conv)[0], scores[sample, :, row, column]  # One pixel's gradient is its patch.
        a, g = a + th.outer(patch, patch), g + th.outer(score, score)
    close(factors(optimizer, conv), (a / (n * (height * width) ** 2), g * height * width / n))


def test_duplicating_the_batch_changes_nothing():
    first = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    second, inputs, scores = copy.deepcopy(first), randn(20, 1, 3, 3), randn(20, 3)
    results = []
    for model, copies in ((first, 1), (second, 3)):
        optimizer = KFAC(model)
        observe(optimizer, model, th.cat([inputs] * copies), th.cat([scores] * copies))
        model(th.cat([inputs] * copies)).square().mean().backward()
        optimizer.step()
        results.append([(*factors(optimizer, layer), matrix(layer)) for layer in (model[0], model[3])])
    close(*results)


class GaussianPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = nn.Linear(4, 3).double(), nn.Parameter(0.3 * randn(3))

    def forward(self, obs):
        return Normal(self.mean(obs), self.log_std.exp())


@pytest.mark.parametrize("trained", ["mean", "log_std", ""])
def test_a_clipped_step_moves_a_gaussian_policy_by_half_of_kl_clip(trained):
    policy, obs = GaussianPolicy(), randn(40_000, 4) @ randn(4, 4)
    params = [parameter for name, parameter in policy.named_parameters() if name.startswith(trained)]
    optimizer = KFAC(policy, 1.0, params=params, momentum=0.0, damping=1e-9, kl_clip=1e-5)
    before = copy.deepcopy(policy)(obs)
    actions = before.sample()
    with optimizer.statistics_pass() as record:
        record(log_probs := policy(obs).log_prob(actions).sum(1))
    (log_probs * (actions - obs[:, :3]).square().sum(1)).mean().backward()
    optimizer.step()
    assert kl_divergence(before, policy(obs)).sum(1).mean().item() == pytest.approx(1e-5 / 2, rel=0.02)


def test_steps_follow_the_formulas_with_a_cold_start_momentum_decay_and_one_trust_region():
    model = mlp(3, 4, 2)
    settings = {"cold_steps": 2, "cold_lr": 0.05, "max_grad_norm": 0.1, "weight_decay": 0.003, "kl_clip": 0.02}
    optimizer = KFAC(model, momentum=0.8, damping=0.1, refresh_interval=1, **settings)
    layers, momenta, scales = model[::2], [0, 0], []
    for step, lr in enumerate([0.3, 0.3, 2.0, 1.0, 1e-3, 0.0, 0.5]):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        observe(optimizer, model, randn(50, 3), randn(50, 2))
        model(randn(9, 3)).sub(3).square().mean().backward()
        reference = copy.deepcopy(optimizer)
        twins = [block.layer for block in reference._blocks]
        for twin, layer in zip(twins, layers, strict=True):
            twin.weight.grad, twin.bias.grad = layer.weight.grad + 0.003 * layer.weight.detach(), layer.bias.grad
        gradients = [gradient(twin) for twin in twins]
        if step < 2:
            directions, rate = gradients, 0.05
            scale = 0.1 / (sum(each.square().sum() for each in gradients).sqrt() + 1e-6)
        else:
            directions, rate = [dense_direction(reference, twin, 0.103) for twin in twins], lr * (1 - 0.8)
            scale = min(1, (0.02 / (lr**2 * sum((v * g).sum() for v, g in zip(directions, gradients, strict=True)))).sqrt())
            scales.append(float(scale))
        momenta = [0.8 * old * (step != 2) + scale * new for old, new in zip(momenta, directions, strict=True)]
        expected = [matrix(layer) - rate * momentum for layer, momentum in zip(layers, momenta, strict=True)]
        optimizer.step()
        close([matrix(layer) for layer in layers], expected)
    assert min(scales) < 1 == max(scales)


@pytest.mark.parametrize(("cold_steps", "shares"), [(0, [0.81, 0.09, 0.1]), (2, [0.45, 0.45, 0.1])])
def test_factors_start_as_a_plain_mean_and_then_decay(cold_steps, shares):
    layer, batches = nn.Linear(2, 1).double(), [randn(7, 2) for _ in shares]
    optimizer = KFAC(layer, factor_decay=0.9, cold_steps=cold_steps)
    for batch in batches:
        observe(optimizer, layer, batch, randn(7, 1))
    expected = sum(share * with_ones(batch).T @ with_ones(batch) / 7 for share, batch in zip(shares, batches, strict=True))
    close(factors(optimizer, layer)[0], expected)


def test_bases_are_refreshed_at_their_interval():
    model = mlp(3, 2)
    optimizer, bases = KFAC(model, refresh_interval=3), []
    for _ in range(7):
        train_step(optimizer, model)
        bases.append(optimizer.state[model[0].weight]["input_basis"])
    assert [not th.equal(old, new) for old, new in itertools.pairwise(bases)] == [False, False, True] * 2
    assert optimizer.decomposition_seconds > 0


def test_a_zero_gradient_takes_no_step():
    model = mlp(3, 4, 2)
    before = copy.deepcopy(model.state_dict())
    train_step(KFAC(model), model, scale=0.0)
    assert_same(model.state_dict(), before)


def test_only_the_statistics_pass_records_and_it_leaves_no_trace():
    model = mlp(3, 4, 2)
    description = repr(model), list(model.state_dict()), list(model.modules())
    optimizer = KFAC(model)
    with optimizer.statistics_pass() as record:
        with th.no_grad():
            model(100 * randn(5, 3))
        model(100 * randn(6, 3))  # The log-likelihoods do not depend on this one.
        record(model(inputs := randn(8, 3)).sum(1))
    assert all(parameter.grad is None for parameter in model.parameters())
    model(randn(8, 3)).sum().backward()
    close(factors(optimizer, model[0])[0], with_ones(inputs).T @ with_ones(inputs) / 8)
    with pytest.raises(ZeroDivisionError), optimizer.statistics_pass():
        model(inputs).sum().item() / 0
    assert not any(module._forward_hooks or module._backward_hooks for module in model.modules())
    assert (repr(model), list(model.state_dict()), list(model.modules())) == description


@pytest.mark.parametrize("shape", [(10, 3), (10, 2, 3)])
def test_an_in_place_activation_changes_nothing(shape):
    plain, inputs, scores = mlp(3, 4, 2, activation=nn.ReLU), randn(*shape), randn(*shape[:-1], 2)
    in_place, results = copy.deepcopy(plain), []
    in_place[1].inplace = True
    for model in (plain, in_place):
        observe(optimizer := KFAC(model), model, inputs, scores)
        results.append(factors(optimizer, model[0]))
    close(*results)


def test_a_layer_that_runs_twice_is_recorded_once_with_two_positions():
    layer, inputs, scores = nn.Linear(3, 2).double(), randn(9, 2, 3), randn(9, 2, 2)
    twice, at_once = KFAC(layer), KFAC(layer)
    observe(twice, lambda x: th.stack([layer(x[:, 0]), layer(input=x[:, 1])], dim=1), inputs, scores)
    observe(at_once, layer, inputs, scores)
    close(factors(twice, layer), factors(at_once, layer))
    close(factors(twice, layer)[1], 2 / 9 * scores.flatten(0, 1).T @ scores.flatten(0, 1))


class OwnLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.LayerNorm(2), r"part.weight \(in a LayerNorm\), part.bias"),
        (nn.LSTM(2, 2), "part.weight_ih_l0"),
        (nn.Conv2d(2, 2, 1, groups=2), "part.weight"),
        (nn.ParameterDict({"log_std": th.zeros(64, 1)}), "part.log_std"),  # gSDE's.
        (OwnLinear(2, 2), "OwnLinear"),
        (tied(), "part.0.weight"),
    ],
)
def test_parameters_without_a_rule_are_refused_by_name(module, name):
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "part": module})
    with pytest.raises(ValueError, match=f"no rule for .*{name}.*curvatures="):
        KFAC(model)
    KFAC(model, params=model["head"].parameters())


def test_a_stated_curvature_is_a_rule_and_frozen_parameters_stay():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)).double()
    frozen = [each.requires_grad_(False).clone() for each in (model[0].bias, model[1].bias)]
    train_step(KFAC(model, 0.1, damping=0.5, curvatures={"1.weight": 3}, **PLAIN), model)
    close(model[1].weight.detach(), 1 - 0.1 * model[1].weight.grad / 3.5)
    assert_same([model[0].bias, model[1].bias], frozen)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"damping": 0}, "damping must be positive"),
        ({"lr": float("nan")}, "lr must be at least 0"),
        ({"momentum": 1}, "below 1"),
        ({"refresh_interval": 0.5}, "whole number"),
        ({"kl_clip": "1e-3"}, "kl_clip must be positive, not '1e-3'"),
        ({"curvatures": {"0.wieght": 1}}, "Did you mean '0.weight'"),
        ({"params": [nn.Parameter(th.zeros(1))]}, "parameters of its model"),
    ],
)
def test_bad_settings_are_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        KFAC(mlp(2, 2), **kwargs)


def test_misuse_is_explained():
    model, inputs = mlp(3, 2), randn(5, 3)
    with pytest.raises(TypeError, match="takes the model itself"):
        KFAC(model.parameters())
    optimizer = KFAC(model)
    model(inputs).sum().backward()
    with pytest.raises(RuntimeError, match="no statistics for layer '0'"):
        optimizer.step()
    with pytest.raises(ValueError, match="one log-likelihood for each sample"), optimizer.statistics_pass() as record:
        record(model(inputs).mean())
    with pytest.raises(RuntimeError, match="was not called"), optimizer.statistics_pass():
        model(inputs)
    outputs = model(inputs)
    with pytest.raises(RuntimeError, match="Run the model inside"), optimizer.statistics_pass() as record:
        record(outputs.sum(1))


def test_a_factor_that_is_too_large_keeps_its_diagonal_and_names_its_layer():
    model = nn.Sequential(nn.Linear(100_000, 2))
    with pytest.warns(UserWarning, match="input factor of layer '0' is 100001 by 100001, and would take 80 GB"):
        optimizer = KFAC(model)
    train_step(optimizer, model, inputs := th.randn(4, 100_000))
    close(factors(optimizer, model[0])[0], with_ones(inputs).square().mean(0), rtol=1e-5)


def failing_eigh(monkeypatch, dtypes, how):
    real = th.linalg.eigh

    def eigh(matrix):
        if matrix.dtype in dtypes and how == "raises":
            raise th.linalg.LinAlgError("did not converge")
        return real(matrix) if matrix.dtype not in dtypes else (matrix[0] * th.nan, matrix * th.nan)

    monkeypatch.setattr(th.linalg, "eigh", eigh)


@pytest.mark.parametrize("how", ["raises", "returns NaN"])
def test_a_failed_decomposition_is_retried_in_float64(how, monkeypatch):
    models = [model := mlp(3, 4, 2).float(), copy.deepcopy(model)]
    for model in models:
        th.manual_seed(1)
        train_step(optimizer := KFAC(model), model)
        failing_eigh(monkeypatch, [th.float32], how)
    th.testing.assert_close(*(model.state_dict() for model in models))
    assert [optimizer.param_groups[0][key] for key in ("failed_decompositions", "stale_bases")] == [4, 0]


@pytest.mark.parametrize("good_steps", [0, 1])
def test_the_last_good_basis_stands_in_when_that_fails_too(good_steps, monkeypatch):
    model = mlp(3, 2).float()
    optimizer = KFAC(model, refresh_interval=1)
    for _ in range(good_steps):
        train_step(optimizer, model)
    basis, before = optimizer.state[model[0].weight].get("input_basis", th.eye(4)).clone(), matrix(model[0])
    failing_eigh(monkeypatch, [th.float32, th.float64], "raises")
    train_step(optimizer, model)
    assert_same(optimizer.state[model[0].weight]["input_basis"], basis)
    assert 0 < (matrix(model[0]) - before).norm() < 1
    assert [optimizer.param_groups[0][key] for key in ("failed_decompositions", "stale_bases")] == [2, 2]


@pytest.mark.parametrize("scale", [1.0, 1e30])
@pytest.mark.parametrize(
    "inputs", [th.zeros(16, 6), th.full((16, 6), 1e4), th.arange(16.0).repeat(6, 1).T, 1e-30 * th.ones(1, 6)]
)
def test_degenerate_inputs_dead_units_and_huge_losses_leave_finite_weights(inputs, scale):
    model = mlp(6, 8, 2, activation=nn.ReLU).float()
    model[0].bias.data[:4] = -1e9
    optimizer = KFAC(model, cold_steps=2, cold_lr=1e-6, refresh_interval=1, factor_decay=0.1)
    before = matrix(model[2])
    for _ in range(30):
        train_step(optimizer, model, inputs, scale / max(1.0, inputs.max().item() ** 2))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not th.equal(matrix(model[2]), before)


def test_non_finite_values_reach_neither_factors_nor_weights():
    model = mlp(3, 2)
    optimizer = KFAC(model)
    train_step(optimizer, model)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    observe(optimizer, model, randn(4, 3), th.inf * randn(4, 2))
    with pytest.raises(NonFiniteError, match="gradient of 0 is not finite"):
        train_step(optimizer, model, th.nan * randn(4, 3))
    assert_same((model.state_dict(), optimizer.state_dict()["state"]), before)
    assert optimizer.param_groups[0]["skipped_statistics"] == 2


def through_a_file(model, optimizer):
    th.save(optimizer.state_dict(), file := io.BytesIO())
    restored = KFAC(twin := copy.deepcopy(model), lr=123)
    restored.load_state_dict(th.load(io.BytesIO(file.getvalue()), weights_only=True))
    return twin, restored


@pytest.mark.parametrize("stop", [1, 2, 4])
@pytest.mark.parametrize("restore", [through_a_file, lambda *pair: pickle.loads(pickle.dumps(pair))])
def test_its_saved_state_continues_bit_for_bit(stop, restore):
    model = mlp(3, 8, 2).float()
    optimizer = KFAC(model, cold_steps=2, refresh_interval=4)
    for _ in range(stop):
        train_step(optimizer, model)
    results = []
    for own_model, own_optimizer in (restore(model, optimizer), (model, optimizer)):
        th.manual_seed(1)
        for _ in range(6):
            train_step(own_optimizer, own_model)
        results.append((own_model.state_dict(), own_optimizer.state_dict()))
    assert_same(*results)


def test_it_works_without_sb3():
    code = "import sys, sb3_ext.optim; assert not {'stable_baselines3', 'gymnasium', 'numba'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.gpu
def test_cuda_takes_the_step_that_the_cpu_takes():
    first = nn.Sequential(nn.Conv2d(16, 2, 5), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    inputs, scores, results = randn(20, 16, 6, 6), randn(20, 3), []
    for model, device in ((copy.deepcopy(first).cuda(), "cuda"), (first, "cpu")):
        observe(optimizer := KFAC(model), model, inputs.to(device), scores.to(device))
        model(inputs.to(device)).square().mean().backward()
        optimizer.step()
        results.append(model.cpu().state_dict())
    th.testing.assert_close(*results)


def fit_once(model, optimizer):
    with optimizer.statistics_pass() as record:
        outputs = model(th.randn(30, model.in_features))
        record((outputs * th.randn_like(outputs)).sum(1))
    optimizer.zero_grad()
    (outputs - 1).square().mean().backward()
    optimizer.step()


@pytest.mark.filterwarnings("ignore:The input factor")
@pytest.mark.parametrize(("before", "after"), [(float("inf"), 4), (4, 100)])
def test_factors_follow_a_new_size_limit_on_loading(before, after):
    model = nn.Linear(8, 2)
    saved, loaded = (KFAC(model, max_factor_size=limit) for limit in (before, after))
    fit_once(model, saved)
    loaded.load_state_dict(saved.state_dict())
    assert th.equal(loaded.state[model.weight]["input_factor"], saved.state[model.weight]["input_factor"].diag())
    fit_once(model, loaded)
    assert ("input_basis" in loaded.state[model.weight]) == (after > 8)


def test_freezing_later_is_honoured_and_thawing_later_is_refused():
    model = nn.Linear(3, 2)
    fit_once(model, optimizer := KFAC(model))
    weight, bias = model.weight.clone(), model.bias.requires_grad_(False).clone()
    fit_once(model, optimizer)
    assert th.equal(model.bias, bias) and not th.equal(model.weight, weight)
    optimizer = KFAC(model)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="bias was frozen when KFAC was built"):
        fit_once(model, optimizer)


def test_groups_foreign_states_and_a_nan_rate_are_refused():
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="one parameter group"):
        KFAC(model, params=[{"params": model.parameters()}])
    with pytest.raises(TypeError, match="not that of one KFAC"):
        KFAC(model).load_state_dict(th.optim.Adam(model.parameters()).state_dict())
    (optimizer := KFAC(model)).param_groups[0]["lr"] = float("nan")
    with pytest.raises(NonFiniteError, match="learning rate is nan"):
        fit_once(model, optimizer)
