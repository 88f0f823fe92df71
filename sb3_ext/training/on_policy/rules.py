"""The update rules. Each improves one agent from its buffer, on either back end."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

from sb3_ext.training.on_policy.backend import Loss, LossTerms
from sb3_ext.training.on_policy.learner import Learner


class Update(NamedTuple):
    """What an update did: how much to add to SB3's ``n_updates``, and what to log under ``train/``."""

    n_updates: int
    metrics: dict[str, float]


class UpdateRule(Protocol):
    """An algorithm's update, holding the current values of its scheduled settings."""

    def update(self, learner: Learner) -> Update:
        """Learn from the rollout in ``learner``."""


def a2c_metrics(terms: LossTerms) -> dict[str, float]:
    """The losses that SB3's A2C logs."""
    return {"policy_loss": terms.policy, "value_loss": terms.value, "entropy_loss": terms.entropy}


@dataclass(frozen=True)
class A2CRule:
    """One gradient step on the whole rollout."""

    loss: Loss
    max_grad_norm: float

    def update(self, learner: Learner) -> Update:
        for batch in learner.backend.minibatches(None):
            terms = learner.backend.gradient(batch, learner.own_loss(self.loss))
            learner.descend(terms, self.max_grad_norm)
        return Update(1, a2c_metrics(terms))


def ppo_metrics(history: list[LossTerms], last_epoch_start: int) -> dict[str, float]:
    """What SB3 logs of an update's minibatches."""
    total, policy, value, entropy, approx_kl, clip_fraction = zip(*history, strict=True)
    return {
        "loss": total[-1],
        "policy_gradient_loss": fmean(policy),
        "value_loss": fmean(value),
        "entropy_loss": fmean(entropy),
        "approx_kl": fmean(approx_kl[last_epoch_start:]),
        "clip_fraction": fmean(clip_fraction),
    }


@dataclass(frozen=True)
class PPORule:
    """Epochs of minibatch steps on the clipped surrogate, cut short when the policy moves past ``target_kl``."""

    loss: Loss
    max_grad_norm: float
    n_epochs: int
    batch_size: int
    target_kl: float | None
    verbose: int
    n_sampled_envs: int | None = None
    """If given, an epoch is one gradient step on the whole rollouts of this many randomly drawn envs."""

    def update(self, learner: Learner) -> Update:
        history: list[LossTerms] = []
        for epoch in range(self.n_epochs):
            epoch_start = len(history)
            if not self._run_epoch(learner, history):
                if self.verbose >= 1:
                    whose = "" if learner.group.name is None else f" ({learner})"
                    print(f"Early stopping at step {epoch} due to reaching max kl: {history[-1].approx_kl:.2f}{whose}")
                break
        return Update(epoch + 1, ppo_metrics(history, epoch_start))

    def _run_epoch(self, learner: Learner, history: list[LossTerms]) -> bool:
        n_envs = self.n_sampled_envs
        minibatches = learner.backend.minibatches(self.batch_size) if n_envs is None else iter([learner.sample_envs(n_envs)])
        for minibatch in minibatches:
            terms = learner.backend.gradient(minibatch, learner.own_loss(self.loss))
            history.append(terms)
            if self.target_kl is not None and terms.approx_kl > 1.5 * self.target_kl:
                return False
            learner.descend(terms, self.max_grad_norm)
        return True
