"""DQN's targets, loss and heads."""

import torch as th
import torch.nn.functional as F


def dueling_values(values: th.Tensor, advantages: th.Tensor) -> th.Tensor:
    """``Q = V + A - mean A`` (Wang et al., 2016), from ``(batch, 1)`` and ``(batch, n_actions)``."""
    return values + advantages - advantages.mean(dim=1, keepdim=True)


def td_targets(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor, choosing: th.Tensor) -> th.Tensor:
    """``r + discount * next_values[argmax choosing]``, ``(batch,)``.

    :param discounts: 0 where the episode terminated.
    :param next_values: The target network's, ``(batch, n_actions)``.
    :param choosing: The same again, or for double Q-learning the trained network's (van Hasselt et al., 2016).
    """
    return rewards + discounts * next_values.gather(1, choosing.argmax(dim=1, keepdim=True))[:, 0]


def td_loss(q_values: th.Tensor, targets: th.Tensor, weights: th.Tensor | float) -> tuple[th.Tensor, th.Tensor]:
    """``mean(weights * huber(q_values - targets))`` (Schaul et al., 2016), and the absolute errors. Each is ``(batch,)``."""
    return (weights * F.smooth_l1_loss(q_values, targets, reduction="none")).mean(), (q_values - targets).detach().abs()


def softmax_divergence(first: th.Tensor, second: th.Tensor) -> th.Tensor:
    """The mean over rows of ``KL(softmax(first) || softmax(second))``."""
    return F.kl_div(second.log_softmax(dim=1), first.log_softmax(dim=1), reduction="batchmean", log_target=True)
