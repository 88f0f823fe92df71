"""The MMD against the plain double sum that defines it, and its kernel against autograd."""

import numpy as np
import pytest
import torch as th

from sb3_ext.algorithms.gac.mmd import SMALLEST_SQUARE, mmd, squared_mmd
from sb3_ext.nn.kernels import mmd as tuned

KERNELS = {
    "energy": lambda difference: -np.linalg.norm(difference, axis=-1),
    "gaussian": lambda difference: np.exp(-np.square(difference).sum(-1) / 2),
    "mean_action": lambda difference: -np.square(difference).sum(-1),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)
every_form = pytest.mark.parametrize(
    ("kernel", "draws_uniform"), [*((kernel, True) for kernel in KERNELS), ("gaussian", False), ("mean_action", False)]
)


def double_sum(actions, uniform, kernel):
    """For each state, with diagonals."""
    k, n, total = KERNELS[kernel], actions.shape[1], 0
    for i in range(n):
        for j in range(n):
            total += k(actions[:, i] - actions[:, j]) + k(uniform[:, i] - uniform[:, j]) - 2 * k(actions[:, i] - uniform[:, j])
    return total / n**2


def policy_samples(rng, *shape):
    return np.tanh(0.6 * rng.normal(size=shape) + np.linspace(-0.5, 1, shape[-1]))


@every_kernel
@pytest.mark.parametrize("seed", range(4))
def test_the_full_estimator_is_the_double_sum(kernel, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6), rng.integers(2, 9), rng.integers(1, 20)
    actions, uniform = policy_samples(rng, *shape), rng.uniform(-1, 1, shape)
    expected = double_sum(actions, uniform, kernel).mean()
    assert squared_mmd(th.tensor(actions), th.tensor(uniform), kernel, shape[1]).item() == pytest.approx(expected)
    assert mmd(th.tensor(actions), th.tensor(uniform), kernel, shape[1]).item() == pytest.approx(expected**0.5)
    on_kernels = tuned.squared_mmd(actions.astype(np.float32), uniform.astype(np.float32), kernel, shape[1])[0]
    assert on_kernels == pytest.approx(expected, abs=1e-5)


@every_form
def test_the_cheap_estimators_mean_is_the_full_ones(kernel, draws_uniform):
    rng, n_nominal = np.random.default_rng(0), 12
    full = double_sum(policy_samples(rng, 20_000, n_nominal, 3), rng.uniform(-1, 1, (20_000, n_nominal, 3)), kernel)
    actions, uniform = th.tensor(policy_samples(rng, 50_000, 4, 3)), th.tensor(rng.uniform(-1, 1, (50_000, 4, 3)))
    cheap, uncorrected = (squared_mmd(actions, uniform if draws_uniform else None, kernel, n).item() for n in (n_nominal, 4))
    error = full.std() / len(full) ** 0.5
    assert abs(cheap - full.mean()) < 4 * error
    assert abs(uncorrected - full.mean()) > 40 * error


@every_form
@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_gradient_is_autograds(kernel, draws_uniform, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6), rng.integers(2, 9), rng.integers(1, 8)
    actions = policy_samples(rng, *shape).astype(np.float32)
    actions[0, 1] = actions[0, 0]  # Saturated actions coincide, where the distance has no slope.
    uniform = rng.uniform(-1, 1, shape).astype(np.float32) if draws_uniform else None
    tensor = th.tensor(actions, dtype=th.float64, requires_grad=True)
    (expected := squared_mmd(tensor, None if uniform is None else th.tensor(uniform).double(), kernel, 100)).backward()
    value, gradient = tuned.squared_mmd(actions, uniform, kernel, 100)
    assert value == pytest.approx(expected.item(), abs=1e-5)
    np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-4, atol=1e-6)


@every_kernel
def test_only_the_published_kernel_prefers_a_constant_action_to_uniform_ones(kernel):
    th.manual_seed(0)
    spread, uniform = th.rand(2, 2000, 8, 3) * 2 - 1
    constant, wide = (squared_mmd(actions, uniform, kernel, 8) for actions in (th.zeros_like(spread), spread))
    assert (constant < wide) == (kernel == "mean_action")


def test_a_negative_estimate_has_a_finite_root_and_no_gradient():
    actions = th.tensor([[[-1.0], [1.0]]], requires_grad=True)
    assert squared_mmd(actions, None, "mean_action", 100) < 0
    (distance := mmd(actions, None, "mean_action", 100)).backward()
    assert distance.item() == pytest.approx(SMALLEST_SQUARE**0.5)
    assert not actions.grad.any()
