"""What the torch back ends share: target networks, and the discounts of a minibatch."""

from typing import Any

import torch as th
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update


def discounts_of(batch: Any, gamma: float) -> th.Tensor:
    """Of the next values in SB3's samples, ``(batch, 1)``: 0 after a termination, and with n-step returns each row's own."""
    return (1 - batch.dones) * (gamma if getattr(batch, "discounts", None) is None else batch.discounts)


def follow(target: th.nn.Module, source: th.nn.Module, tau: float) -> None:
    """Polyak averaging. As in SB3, the statistics of batch norms are copied whole."""
    polyak_update(source.parameters(), target.parameters(), tau)
    if next(source.buffers(), None) is not None:
        polyak_update(get_parameters_by_name(source, ["running_"]), get_parameters_by_name(target, ["running_"]), 1.0)
