"""Gradients and moments of a minibatch that is spread over the ranks."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch as th

from sb3_ext.distributed.ranks import Ranks

Sums = tuple[int, float, float]
"""The count of a set of values, their mean, and the sum of their squared deviations from that mean."""


def average(ranks: Ranks, tensors: Sequence[th.Tensor], numbers: Sequence[float], share: float) -> list[float]:
    """Replace ``tensors`` by their weighted mean over the ranks, in one all-reduce.

    :param numbers: Scalars to average in the same all-reduce.
    :param share: This rank's weight. The weights of all ranks add up to 1.
    :return: The weighted means of ``numbers``.
    """
    message = th.cat([*(each.reshape(-1) for each in tensors), tensors[0].new_tensor(numbers)]).mul_(share)
    ranks.all_reduce(message)
    *parts, means = message.split([*map(th.numel, tensors), len(numbers)])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))
    return means.tolist()


def gradients_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    """The gradients that the optimiser's next step will read."""
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


def sums_of(values: np.ndarray) -> Sums:
    """The ``Sums`` of a 1-D array, computed in float64."""
    mean = float(values.mean(dtype=np.float64)) if len(values) else 0.0
    return len(values), mean, float(np.square(values - mean, dtype=np.float64).sum())


def pooled_sums(first: Sums, second: Sums) -> Sums:
    """The ``Sums`` of two sets of values taken together, by the parallel variance algorithm."""
    first_count, first_mean, first_squares = first
    second_count, second_mean, second_squares = second
    if second_count == 0:
        return first
    count = first_count + second_count
    delta = second_mean - first_mean
    squares = first_squares + second_squares + delta**2 * first_count * second_count / count
    return count, first_mean + delta * second_count / count, squares


def pooled_moments(every_rank: Sequence[Sums]) -> tuple[float, float]:
    """The mean and the standard deviation (``ddof=1``) of all ranks' values.

    Fewer than two values give ``(0, 1)``, so that standardising leaves a single value unchanged.
    """
    count, mean, squares = reduce(pooled_sums, every_rank, (0, 0.0, 0.0))
    if count < 2:
        return 0.0, 1.0
    return mean, math.sqrt(squares / (count - 1))
