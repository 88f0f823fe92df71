"""The maximum mean discrepancy between a policy's actions and the uniform distribution on ``[-1, 1]^d``."""

import math
from typing import Literal

import torch as th

KernelName = Literal["energy", "gaussian", "mean_action"]
SMALLEST_SQUARE = 1e-4
"""The squared MMD is clamped to at least this: its estimate may be negative, and the root's slope is unbounded near 0."""
UNIFORM_GAUSSIAN_MEAN = math.sqrt(math.pi / 2) * math.erf(math.sqrt(2)) - (1 - math.exp(-2)) / 2
"""The mean of the Gaussian kernel between two uniform points, in one dimension."""


def _kernel_matrix(x: th.Tensor, y: th.Tensor, kernel: KernelName) -> th.Tensor:
    differences = x[:, :, None] - y[:, None]
    if kernel == "energy":
        return -th.linalg.vector_norm(differences, dim=-1)
    squares = differences.square().sum(-1)
    return (-squares / 2).exp() if kernel == "gaussian" else -squares


def _mean_between_pairs(x: th.Tensor, kernel: KernelName) -> th.Tensor:
    matrix = _kernel_matrix(x, x, kernel)
    n = x.shape[1]
    return matrix.triu(1).sum((1, 2)).mean() * 2 / (n * (n - 1))


def squared_mmd(actions: th.Tensor, uniform: th.Tensor | None, kernel: KernelName, n_nominal: int) -> th.Tensor:
    """The squared MMD, corrected to have the expectation of the plain double sum over ``n_nominal`` samples on each side.

    With ``U`` the mean of the kernel over distinct pairs, ``K`` that over all pairs, and ``E = n_nominal``, it is
    ``(1 - 1/E) (U_xx + U_uu) + 2 k(x, x) / E - 2 K_xu``, averaged over states. Given ``E`` samples, this is the double sum.

    :param actions: Two or more samples for each state, ``(batch, n_samples, d)``.
    :param uniform: Uniform points of the same shape, or ``None`` to use the kernel's closed form. ``energy`` has none.
    :param kernel: ``energy`` is ``-|x - y|``, ``gaussian`` is ``exp(-|x - y|^2 / 2)``, and ``mean_action`` is ``-|x - y|^2``.
    """
    d = actions.shape[-1]
    if uniform is not None:
        between_uniform: th.Tensor | float = _mean_between_pairs(uniform, kernel)
        across = _kernel_matrix(actions, uniform, kernel).mean()
    elif kernel == "gaussian":
        per_axis = math.sqrt(math.pi / 8) * (th.erf((1 - actions) / math.sqrt(2)) + th.erf((1 + actions) / math.sqrt(2)))
        between_uniform = UNIFORM_GAUSSIAN_MEAN**d
        across = per_axis.prod(-1).mean()
    elif kernel == "mean_action":
        between_uniform = -2 * d / 3
        across = -actions.square().sum(-1).mean() - d / 3
    else:
        raise ValueError("The energy kernel has no closed form against the uniform distribution. Pass uniform points.")
    with_itself = 1.0 if kernel == "gaussian" else 0.0
    within = _mean_between_pairs(actions, kernel) + between_uniform
    return (1 - 1 / n_nominal) * within + 2 * with_itself / n_nominal - 2 * across


def mmd(actions: th.Tensor, uniform: th.Tensor | None, kernel: KernelName, n_nominal: int) -> th.Tensor:
    """The root of ``squared_mmd``, taken once, after the mean over states."""
    return squared_mmd(actions, uniform, kernel, n_nominal).clamp(min=SMALLEST_SQUARE).sqrt()
