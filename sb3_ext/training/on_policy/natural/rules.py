"""ACKTR's two update rules."""

from dataclasses import dataclass
from typing import Any, cast

import torch as th
from stable_baselines3.common.distributions import kl_divergence

from sb3_ext.core.errors import NonFiniteError
from sb3_ext.optim import KFAC
from sb3_ext.training.on_policy.backend import Loss
from sb3_ext.training.on_policy.learner import Learner, explained_variance
from sb3_ext.training.on_policy.natural.backends import NaturalBackend
from sb3_ext.training.on_policy.natural.optimizers import ActorCriticKFAC
from sb3_ext.training.on_policy.rules import Update, a2c_metrics

_RATE_CHANGE = 1.5
_LOWEST_RATE = 1e-8
_HIGHEST_RATE = 1.0


def _step(optimizer: KFAC, learner: Learner) -> None:
    # The loss is not checked: its square of a huge return may overflow while the gradient is fine.
    try:
        optimizer.step()
    except NonFiniteError as error:
        raise NonFiniteError(
            f"The update of {learner} after step {learner.timesteps} failed. {error} Normalise observations and rewards."
        ) from None


@dataclass(frozen=True)
class JointRule:
    """One natural gradient step on A2C's loss, with the actor and the critic in one trust region."""

    loss: Loss
    vf_fisher_coef: float

    def update(self, learner: Learner) -> Update:
        backend = cast(NaturalBackend, learner.backend)
        optimizer = cast(KFAC, learner.policy.optimizer)
        (batch,) = backend.minibatches(None)
        terms = backend.joint_gradient(batch, learner.own_loss(self.loss), optimizer, self.vf_fisher_coef)
        _step(optimizer, learner)
        return Update(1, a2c_metrics(terms))


@dataclass(frozen=True)
class AdaptiveRule:
    """Several steps of the critic, then one of the actor, whose learning rate follows the KL divergence that it caused."""

    loss: Loss
    vf_fisher_coef: float
    desired_kl: float
    n_critic_steps: int

    def update(self, learner: Learner) -> Update:
        backend = cast(NaturalBackend, learner.backend)
        optimizers = cast(ActorCriticKFAC, learner.policy.optimizer)
        (batch,) = backend.minibatches(None)
        # The critic goes first, while any distribution that it reads is still the one that acted.
        for _ in range(self.n_critic_steps):
            backend.critic_gradient(batch, optimizers.critic, self.vf_fisher_coef)
            _step(optimizers.critic, learner)
        fit = explained_variance(*backend.values_and_targets(batch))

        before = backend.distribution(batch)
        terms = backend.joint_gradient(batch, learner.own_loss(self.loss), optimizers.actor, self.vf_fisher_coef)
        _step(optimizers.actor, learner)
        divergences: th.Tensor = kl_divergence(before, backend.distribution(batch))
        own = divergences.sum().item(), len(divergences)
        totals, counts = zip(*([own] if learner.ranks is None else learner.ranks.gather(own)), strict=True)
        kl = sum(totals) / sum(counts)
        rate = self._adapt(optimizers.actor.param_groups[0], kl)
        return Update(1, {**a2c_metrics(terms), "kl": kl, "learning_rate": rate, "fitted_explained_variance": fit})

    def _adapt(self, group: dict[str, Any], kl: float) -> float:
        if kl > 2 * self.desired_kl:
            group["lr"] = max(group["lr"] / _RATE_CHANGE, _LOWEST_RATE)
        elif kl < self.desired_kl / 2:
            group["lr"] = min(group["lr"] * _RATE_CHANGE, _HIGHEST_RATE)
        return group["lr"]
