"""The losses of PPO and A2C. Every argument is ``(batch,)``, and every result a scalar, unless stated."""

import torch as th

ADVANTAGE_EPSILON = 1e-8
"""What SB3 adds to the advantages' standard deviation before it divides by it."""


def standardised(advantages: th.Tensor) -> th.Tensor:
    """Advantages with mean 0 and standard deviation 1, ``(batch,)``. A single one has no spread, and stays as it is."""
    if len(advantages) < 2:
        return advantages
    return (advantages - advantages.mean()) / (advantages.std() + ADVANTAGE_EPSILON)


def policy_gradient_loss(log_probs: th.Tensor, advantages: th.Tensor) -> th.Tensor:
    """``-mean(A * log pi)`` (Mnih et al., 2016)."""
    return -(advantages * log_probs).mean()


def clipped_surrogate_loss(
    log_probs: th.Tensor, old_log_probs: th.Tensor, advantages: th.Tensor, clip_range: float
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """``-mean(min(r * A, clip(r, 1 - eps, 1 + eps) * A))``, with ``r = pi / pi_old`` (Schulman et al., 2017).

    :return: The loss, the estimate ``mean(r - 1 - log r)`` of the KL divergence, and the fraction of clipped ratios.
    """
    log_ratios = log_probs - old_log_probs
    ratios = log_ratios.exp()
    loss = -th.min(advantages * ratios, advantages * ratios.clamp(1 - clip_range, 1 + clip_range)).mean()
    with th.no_grad():
        return loss, (ratios - 1 - log_ratios).mean(), ((ratios - 1).abs() > clip_range).float().mean()


def value_loss(
    values: th.Tensor, old_values: th.Tensor, returns: th.Tensor, clip_range: float | None, huber: bool = False
) -> th.Tensor:
    """``mean((V - R)^2)`` or the Huber loss with threshold 1, with ``V`` clipped to within ``clip_range`` of its old value."""
    if clip_range is not None:
        values = old_values + (values - old_values).clamp(-clip_range, clip_range)
    return (th.nn.functional.huber_loss if huber else th.nn.functional.mse_loss)(values, returns)
