"""What the torch back ends share: target networks, the discounts of a minibatch, and the critics' loss."""

from typing import Any

import torch as th
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update


def discounts_of(batch: Any, gamma: float) -> th.Tensor:
    """Of the next values in SB3's samples, ``(batch, 1)``: 0 after a termination, and with n-step returns each row's own."""
    return (1 - batch.dones) * (gamma if getattr(batch, "discounts", None) is None else batch.discounts)


def critics_gradient(policy: Any, batch: Any, next_actions: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> float:
    """Back-propagate the critics' summed squared errors against the least of their targets, and return that loss."""
    with th.no_grad():
        next_values = th.cat(policy.critic_target(batch.next_observations, next_actions), dim=1).amin(dim=1, keepdim=True)
        targets = rewards + discounts * next_values
    errors = [th.nn.functional.mse_loss(values, targets) for values in policy.critic(batch.observations, batch.actions)]
    policy.critic.optimizer.zero_grad()
    (loss := th.stack(errors).sum()).backward()
    return loss.item()


def follow(target: th.nn.Module, source: th.nn.Module, tau: float) -> None:
    """Polyak averaging. As in SB3, the statistics of batch norms are copied whole."""
    polyak_update(source.parameters(), target.parameters(), tau)
    if next(source.buffers(), None) is not None:
        polyak_update(get_parameters_by_name(source, ["running_"]), get_parameters_by_name(target, ["running_"]), 1.0)
