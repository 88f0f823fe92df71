"""Kronecker factors: second moments of a layer's inputs and output gradients, and their eigendecompositions.

A factor is a symmetric ``(size, size)`` matrix, or only its diagonal, ``(size,)``, if the matrix would be too large.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch as th
from torch import nn

_SMALLEST_EIGENVALUE = 1e-6
_VALUES_PER_CHUNK = 2**20  # All patches at once would be several times the size of the images.
_BAND = 128


def input_rows(layer: Any, inputs: th.Tensor, with_one: bool) -> Iterator[th.Tensor]:
    """The rows that the layer's weight matrix multiplies, in chunks of ``(rows, n_in)``.

    :param with_one: Append a column of ones, for the bias.
    """
    if isinstance(layer, nn.Linear):
        rows = inputs.reshape(-1, inputs.shape[-1])
        yield nn.functional.pad(rows, (0, 1), value=1.0) if with_one else rows
        return
    patches = _patches(layer, inputs.reshape(-1, *inputs.shape[-3:]))
    width = patches.shape[3:].numel()
    for chunk in patches.split(max(1, _VALUES_PER_CHUNK // patches.shape[1:].numel())):
        rows = chunk.new_empty(chunk.shape[:3].numel(), width + with_one)
        rows[:, :width].view(chunk.shape).copy_(chunk)
        rows[:, width:] = 1.0
        yield rows


def _patches(conv: nn.Conv2d, images: th.Tensor) -> th.Tensor:
    """The patches that ``conv`` reads, as a view: ``(n, out_height, out_width, channels, kernel_height, kernel_width)``."""
    padding = conv._reversed_padding_repeated_twice
    if any(padding):
        images = nn.functional.pad(images, padding, "constant" if conv.padding_mode == "zeros" else conv.padding_mode)
    for axis, size, stride, dilation in zip((2, 3), conv.kernel_size, conv.stride, conv.dilation, strict=True):
        images = images.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return images.permute(0, 2, 3, 1, 4, 5)


def output_rows(layer: nn.Module, gradients: th.Tensor) -> th.Tensor:
    """The gradients at the layer's output, ``(rows, n_out)``, in the order of ``input_rows``."""
    gradients = gradients if isinstance(layer, nn.Linear) else gradients.movedim(-3, -1)
    return gradients.reshape(-1, gradients.shape[-1])


def sum_of_outer_products(chunks: Iterable[th.Tensor], only_diagonal: bool) -> th.Tensor:
    """The sum of ``x x^T`` over every row ``x`` of every chunk."""
    total = None
    for rows in chunks:
        part = rows.square().sum(0) if only_diagonal else _lower_outer_products(rows)
        total = part if total is None else total.add_(part)
    assert total is not None
    return total if only_diagonal or len(total) < 2 * _BAND else total.tril() + total.tril(-1).T


def _lower_outer_products(rows: th.Tensor) -> th.Tensor:
    """``rows.T @ rows``. For a large product only the lower triangle is valid, which saves up to half of the work."""
    size = rows.shape[1]
    if size < 2 * _BAND:
        return rows.T @ rows
    product = rows.new_zeros(size, size)
    for start, stop in pairwise([*range(0, size - _BAND + 1, _BAND), size]):
        th.mm(rows[:, start:stop].T, rows[:, :stop], out=product[start:stop, :stop])
    return product


class Eigen(NamedTuple):
    """``factor = basis @ diag(values) @ basis.T``. A diagonal factor has no basis."""

    values: th.Tensor
    basis: th.Tensor | None
    n_failures: int = 0
    is_stale: bool = False


def decompose(factor: th.Tensor, last_basis: th.Tensor | None) -> Eigen:
    """Eigendecompose a factor. On failure, retry in float64, and as a last resort use its diagonal in ``last_basis``."""
    if factor.ndim == 1:
        return Eigen(_zero_small(factor), None)
    symmetric = factor / 2 + factor.T / 2
    eigen = _try_eigh(symmetric)
    if eigen is not None:
        return Eigen(_zero_small(eigen[0]), eigen[1].contiguous())
    # The jitter differs along the diagonal, so that it separates the repeated eigenvalues that stall the solver.
    precise = symmetric.to("cpu", th.float64, copy=True)
    precise.diagonal().add_(1e-12 * precise.trace() * th.linspace(1, 2, len(precise)) / len(precise))
    eigen = _try_eigh(precise)
    if eigen is not None:
        return Eigen(_zero_small(eigen[0].to(factor)), eigen[1].to(factor).contiguous(), n_failures=1)
    basis = th.eye(len(factor)).to(factor) if last_basis is None else last_basis
    return Eigen(_zero_small((basis * (symmetric @ basis)).sum(0)), basis, n_failures=1, is_stale=True)


def _try_eigh(matrix: th.Tensor) -> tuple[th.Tensor, th.Tensor] | None:
    try:
        values, basis = th.linalg.eigh(matrix)
    except th.linalg.LinAlgError:
        return None
    # LAPACK may also report success and return NaN.
    return (values, basis) if (values.sum() + basis.sum()).isfinite() else None


def _zero_small(eigenvalues: th.Tensor) -> th.Tensor:
    return th.where(eigenvalues > _SMALLEST_EIGENVALUE, eigenvalues, 0.0)
