"""PPO's update for several agents at once, so that each thread can have whole agents, however small they are."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from sb3_ext.nn.kernels.threads import Jobs, jobs_for
from sb3_ext.training.on_policy.backend import LossTerms
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.rules import PPORule, Update, ppo_metrics
from sb3_ext.training.on_policy.tuned_backend import TunedBackend


class _LearnerUpdate:
    """One learner's minibatches for an update, drawn in advance, and its losses so far."""

    def __init__(self, learner: Learner, rule: PPORule) -> None:
        self.learner = learner
        self.loss = learner.own_loss(rule.loss)
        self.backend = cast(TunedBackend, learner.backend)
        epochs = [self.backend.row_batches(rule.batch_size) for _ in range(rule.n_epochs)]
        self.minibatches: list[np.ndarray] = [rows for epoch in epochs for rows in epoch]
        self.last_epoch_start = len(self.minibatches) - len(epochs[-1])
        self.history: list[LossTerms] = []


def _jobs_for(learners: Sequence[Learner], rule: PPORule) -> Jobs | None:
    work = 0
    for learner in learners:
        if type(learner.backend) is not TunedBackend:
            return None
        n_rows = learner.buffer.values.size
        work += min(rule.batch_size or n_rows, n_rows) * learner.backend.n_weights
    return jobs_for(work)


def is_possible(learners: Sequence[Learner], rule: PPORule) -> bool:
    """Whether ``updates`` can use threads, and would give the same result as updating one learner after another."""
    if len(learners) < 2 or _jobs_for(learners, rule) is None:
        return False
    # Minibatches are drawn in advance. After an early stop, the next learner would have drawn other ones.
    is_foreseeable = rule.target_kl is None and rule.n_sampled_envs is None
    # Where two policies share a module, the second must learn from what the first has made of it.
    tensors = [id(tensor) for learner in learners for tensor in learner.policy.parameters()]
    return is_foreseeable and len(set(tensors)) == len(tensors)


def updates(learners: Sequence[Learner], rule: PPORule, timesteps: int) -> Iterator[tuple[Learner, Update]]:
    """Update the learners in lockstep, one minibatch each at a time. An agent that was sometimes absent finishes early."""
    jobs = _jobs_for(learners, rule)
    assert jobs is not None
    pending = [_LearnerUpdate(learner, rule) for learner in learners if learner.start_update(timesteps)]
    for step in range(max((len(update.minibatches) for update in pending), default=0)):
        _take_step([update for update in pending if step < len(update.minibatches)], step, rule, jobs)
    for update in pending:
        yield update.learner, Update(rule.n_epochs, ppo_metrics(update.history, update.last_epoch_start))


def _take_step(pending: list[_LearnerUpdate], step: int, rule: PPORule, jobs: Jobs) -> None:
    passes = [update.backend.forward(update.minibatches[step], jobs) for update in pending]
    jobs.run()
    for update, (outputs, values) in zip(pending, passes, strict=True):
        update.history.append(update.backend.backward(update.minibatches[step], update.loss, outputs, values, jobs))
    jobs.run()
    for update in pending:
        update.learner.check_finite(update.history[-1], update.backend.clip_gradient(rule.max_grad_norm))
    for update in pending:
        update.backend.apply_gradient(jobs)
    jobs.run()
