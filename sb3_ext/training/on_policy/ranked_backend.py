"""Data-parallel updates, in which a minibatch is the union of one minibatch from each rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.distributed.averaging import average, gradients_of, pooled_moments, sums_of
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.optim import KFAC
from sb3_ext.training.on_policy.backend import Loss, LossTerms, flat_column
from sb3_ext.training.on_policy.learner import Learner


class _LocalMinibatch(NamedTuple):
    """This rank's minibatch, its fraction of all ranks' rows, and the mean and standard deviation of all their advantages."""

    batch: Any
    share: float
    moments: tuple[float, float]


class RankedBackend:
    """Wraps a learner's back end during an update, and all-reduces its gradients. See ``Backend`` and ``NaturalBackend``."""

    def __init__(self, inner: Any, ranks: Ranks, policy: ActorCriticPolicy) -> None:
        self.inner = inner
        self._ranks = ranks
        self._policy = policy

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def start_update(self, buffer: RolloutBuffer, rows: np.ndarray | None) -> None:
        self._is_absent = rows is not None and not len(rows)
        self.inner.start_update(buffer, None if self._is_absent else rows)
        self._advantages = flat_column(buffer, buffer.advantages).reshape(-1)

    def minibatches(self, batch_size: int | None) -> Iterator[_LocalMinibatch]:
        return self._local_minibatches(self.inner.row_batches(batch_size))

    def minibatch_of(self, rows: np.ndarray) -> _LocalMinibatch:
        return next(self._local_minibatches(self.inner.row_batches(None) if self._is_absent else [rows]))

    def _local_minibatches(self, batches: list[np.ndarray]) -> Iterator[_LocalMinibatch]:
        """An epoch's minibatches, from one all-gather of their advantage statistics.

        A rank that runs out of minibatches, because its agent was absent more often, repeats some with a weight of 0.
        """
        counted = [] if self._is_absent else batches
        every_rank = self._ranks.gather([sums_of(self._advantages[rows]) for rows in counted])
        for index in range(max(map(len, every_rank))):
            sums = [own[index] for own in every_rank if index < len(own)]
            share = len(batches[index]) / sum(n for n, _, _ in sums) if index < len(counted) else 0.0
            yield _LocalMinibatch(self.inner.minibatch_of(batches[index % len(batches)]), share, pooled_moments(sums))

    @staticmethod
    def _loss(local: _LocalMinibatch, loss: Loss) -> Loss:
        return replace(loss, normalize_advantage=False, advantage_moments=local.moments) if loss.normalize_advantage else loss

    def gradient(self, local: _LocalMinibatch, loss: Loss) -> LossTerms:
        terms = self.inner.gradient(local.batch, self._loss(local, loss))
        return LossTerms(*average(self._ranks, gradients_of(self._policy.optimizer), terms, local.share))

    def joint_gradient(self, local: _LocalMinibatch, loss: Loss, optimizer: KFAC, vf_fisher_coef: float) -> LossTerms:
        terms = self.inner.joint_gradient(local.batch, self._loss(local, loss), optimizer, vf_fisher_coef)
        return LossTerms(*self._average_with_factors(optimizer, terms, local))

    def critic_gradient(self, local: _LocalMinibatch, optimizer: KFAC, vf_fisher_coef: float) -> None:
        self.inner.critic_gradient(local.batch, optimizer, vf_fisher_coef)
        self._average_with_factors(optimizer, (), local)

    def _average_with_factors(self, optimizer: KFAC, numbers: Sequence[float], local: _LocalMinibatch) -> list[float]:
        # The running factors were equal before this batch, so their mean is what the whole batch would have left.
        return average(self._ranks, [*gradients_of(optimizer), *optimizer._factors()], numbers, local.share)

    def values_and_targets(self, local: _LocalMinibatch) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.values_and_targets(local.batch)

    def distribution(self, local: _LocalMinibatch) -> Any:
        return self.inner.distribution(local.batch)


@contextmanager
def averaged_gradients(learners: Sequence[Learner], ranks: Ranks, policy: th.nn.Module) -> Iterator[None]:
    """Within this context, the gradients of ``learners`` are averaged over the ranks. ``policy`` holds all their networks."""
    own_backends = [learner.backend for learner in learners]
    for learner in learners:
        learner.backend = RankedBackend(learner.backend, ranks, learner.policy)
        learner.ranks = ranks
    try:
        yield
    finally:
        for learner, backend in zip(learners, own_backends, strict=True):
            learner.backend = backend
            learner.ranks = None
    ranks.broadcast_tensors(list(policy.buffers()))  # Gradients do not keep buffers, such as a batch norm's, in sync.
