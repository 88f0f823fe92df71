"""The actor-critic loss over decisions that last for different times (Sutton, Precup and Singh, 1999)."""

import torch as th


def advantages_of(rewards: th.Tensor, discounts: th.Tensor, values: th.Tensor, gae_lambda: float) -> th.Tensor:
    """GAE over decisions, ``A_i = r_i + d_i V_{i+1} - V_i + d_i lambda A_{i+1}``, ``(n,)``. No gradient flows through it.

    :param rewards: Each decision's reward, discounted to its first step, ``(n,)``.
    :param discounts: The discount over each decision's duration, or 0 at a termination, ``(n,)``.
    :param values: The value before each decision, and after the last one, ``(n + 1,)``.
    """
    advantages = (rewards + discounts * values[1:] - values[:-1]).detach()
    for index in reversed(range(len(rewards) - 1)):
        advantages[index] += discounts[index] * gae_lambda * advantages[index + 1]
    return advantages


def a3c_losses(
    logits: th.Tensor, values: th.Tensor, choices: th.Tensor, advantages: th.Tensor
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """The policy, value and entropy losses, each summed over decisions.

    They are ``-A log pi``, ``(R - V)^2 / 2`` with ``R = stopgrad(V) + A``, and minus the entropy.

    :param logits: ``(n, n_options)``, with minus infinity where an option cannot start. The other arguments are ``(n,)``.
    """
    distribution = th.distributions.Categorical(logits=logits, validate_args=False)
    errors = values.detach() + advantages - values
    policy_loss = -(advantages * distribution.log_prob(choices)).sum()
    value_loss = errors.square().sum() / 2
    entropy_loss = -distribution.entropy().sum()
    return policy_loss, value_loss, entropy_loss
