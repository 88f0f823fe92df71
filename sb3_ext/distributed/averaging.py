"""Gradients and moments of a minibatch that is spread over the ranks."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_ext.distributed.ranks import Ranks


def average(ranks: Ranks, tensors: Sequence[th.Tensor], numbers: Sequence[float], share: float) -> list[float]:
    """In one message: replace ``tensors`` by their weighted mean over the ranks, and return that of ``numbers``.

    :param share: This rank's weight. Those of all ranks add up to 1.
    """
    message = th.cat([*(each.reshape(-1) for each in tensors), tensors[0].new_tensor(numbers)]).mul_(share)
    ranks.all_reduce(message)
    *parts, means = message.split([*map(th.numel, tensors), len(numbers)])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))
    return means.tolist()


def gradients_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    """Those that its next step will read."""
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


def sums_of(values: np.ndarray) -> tuple[int, float, float]:
    """What ``pooled_moments`` needs of one rank's values."""
    mean = float(values.mean(dtype=np.float64)) if len(values) else 0.0
    return len(values), mean, float(np.square(values - mean, dtype=np.float64).sum())


def pooled_moments(every_rank: Sequence[tuple[int, float, float]]) -> tuple[float, float]:
    """The mean and the unbiased deviation of all the ranks' values. A single value is left as it is."""
    count = sum(n for n, _, _ in every_rank)
    if count < 2:
        return 0.0, 1.0
    mean = sum(n * own for n, own, _ in every_rank) / count
    return mean, math.sqrt(sum(squares + n * (own - mean) ** 2 for n, own, squares in every_rank) / (count - 1))
