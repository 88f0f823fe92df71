"""HAPPO's sequential update (Kuba et al., 2022, arXiv 2109.11251)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_ext.distributed.averaging import pooled_moments, sums_of
from sb3_ext.nn.losses import ADVANTAGE_EPSILON
from sb3_ext.training.on_policy.backend import flat_column
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.rules import Update


def sequential_updates(learners: Sequence[Learner], rule: Any, timesteps: int) -> Iterator[tuple[Learner, Update]]:
    """Update in random order. Each learner's advantages are weighted by ``prod(new / old)`` over the policies before it."""
    permutation = np.random.permutation(len(learners))
    ranks = learners[0].ranks if learners else None
    if ranks is not None:
        permutation = ranks.broadcast(permutation)
    order = [learners[index] for index in permutation]
    # Standardising comes before weighting, so it is done here, over the whole rollout.
    weighted_rule = replace(rule, loss=replace(rule.loss, normalize_advantage=False))
    log_factor = np.zeros(order[0].buffer.values.size if order else 0)
    for learner in order:
        rows = learner.rows()
        _weigh_advantages(learner, np.exp(log_factor), slice(None) if rows is None else rows, rule.loss.normalize_advantage)
        if not learner.start_update(timesteps):
            continue
        yield learner, weighted_rule.update(learner)
        if learner is not order[-1] and (rows is None or len(rows)):
            rows = np.arange(len(log_factor)) if rows is None else rows
            new_log_probs = learner.backend.log_probs(rows)
            old_log_probs = flat_column(learner.buffer, learner.buffer.log_probs)[rows, 0]
            log_factor[rows] += new_log_probs - old_log_probs


def _weigh_advantages(learner: Learner, factor: np.ndarray, rows: np.ndarray | slice, standardise: bool) -> None:
    buffer = learner.buffer
    advantages = flat_column(buffer, buffer.advantages)[:, 0].astype(np.float64)
    if standardise and learner.ranks is not None:
        mean, deviation = pooled_moments(learner.ranks.gather(sums_of(advantages[rows])))
        advantages = (advantages - mean) / (deviation + ADVANTAGE_EPSILON)
    elif standardise and len(advantages[rows]) > 1:
        own = advantages[rows]
        advantages = (advantages - own.mean()) / (own.std(ddof=1) + ADVANTAGE_EPSILON)
    weighted = (advantages * factor).astype(np.float32)
    buffer.advantages[...] = weighted[:, None] if buffer.generator_ready else weighted.reshape(buffer.n_envs, -1).T
