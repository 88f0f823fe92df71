"""The losses and rewards of learning from demonstrations."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch as th
import torch.nn.functional as F

RewardForm = Literal["logit", "positive", "negative"]


def cloning_errors(outputs: th.Tensor, labels: th.Tensor, low: th.Tensor | float, high: th.Tensor | float) -> th.Tensor:
    """``outputs - labels``, for actions between ``low`` and ``high``.

    The error is 0 where the output overshoots a label that lies at a bound, since actions are clipped anyway. The network
    then need not fit the kink of the clip.
    """
    errors = outputs - labels
    return errors * th.where(errors > 0, labels < high, labels > low)


def gradient_penalty(
    logits_of: Callable[..., th.Tensor], expert: Sequence[th.Tensor], policy: Sequence[th.Tensor], shares: th.Tensor
) -> th.Tensor:
    """``mean (|grad f(x)| - 1)^2`` at ``x = share * expert + (1 - share) * policy`` (Gulrajani et al., 2017).

    :param expert: The inputs of ``logits_of``, each ``(batch, ...)``. The gradient's norm is over all of them together.
    :param shares: The expert's interpolation weight in each row, ``(batch,)``.
    """
    mixed = [
        th.lerp(policy_input, expert_input, shares.view(-1, *[1] * (expert_input.ndim - 1))).requires_grad_()
        for expert_input, policy_input in zip(expert, policy, strict=True)
    ]
    gradients = th.autograd.grad(logits_of(*mixed).sum(), mixed, create_graph=True)
    return (th.cat([each.flatten(1) for each in gradients], dim=1).norm(dim=1) - 1).square().mean()


def imitation_reward(logits: th.Tensor, form: RewardForm) -> th.Tensor:
    """``log D - log(1 - D)``, ``-log(1 - D)`` or ``log D``. Computing them from the logits keeps them finite."""
    if form == "logit":
        return logits
    return F.softplus(logits) if form == "positive" else -F.softplus(-logits)
