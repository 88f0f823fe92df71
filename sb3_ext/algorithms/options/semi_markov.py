"""The actor-critic loss over decisions that last for different times (Sutton, Precup and Singh, 1999)."""

import torch as th


def advantages_of(rewards: th.Tensor, discounts: th.Tensor, values: th.Tensor, gae_lambda: float) -> th.Tensor:
    """``A_i = r_i + d_i V_{i+1} - V_i + d_i lambda A_{i+1}``, ``(n,)``. No gradient flows through it.

    :param rewards: Of each decision, discounted to its start, ``(n,)``.
    :param discounts: Over each decision's duration, and 0 where nothing follows, ``(n,)``.
    :param values: Before each decision, and after the last, ``(n + 1,)``.
    """
    advantages = (rewards + discounts * values[1:] - values[:-1]).detach()
    for index in reversed(range(len(rewards) - 1)):
        advantages[index] += discounts[index] * gae_lambda * advantages[index + 1]
    return advantages


def a3c_losses(
    logits: th.Tensor, values: th.Tensor, choices: th.Tensor, advantages: th.Tensor
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """The sums over decisions of ``-A log pi``, of ``(R - V)^2 / 2`` with ``R = stopgrad(V) + A``, and of minus the entropy.

    :param logits: Minus infinity where an option cannot start, ``(n, n_options)``. The rest are ``(n,)``.
    """
    distribution = th.distributions.Categorical(logits=logits, validate_args=False)
    errors = values.detach() + advantages - values
    return -(advantages * distribution.log_prob(choices)).sum(), errors.square().sum() / 2, -distribution.entropy().sum()
