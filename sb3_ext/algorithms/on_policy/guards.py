"""Stopping a rollout when the env returns a NaN or an infinity."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.base.errors import NonFiniteError


def is_finite(batch: Any) -> bool:
    """Whether an array, or a dict of arrays, holds only finite numbers."""
    if isinstance(batch, dict):
        return all(map(is_finite, batch.values()))
    if batch.dtype.kind != "f":
        return True
    # One sum is the quickest test, and for a few numbers Python's beats NumPy's. It can overflow, so a failure is checked.
    total = sum(batch.ravel().tolist()) if batch.size <= 32 else np.vdot(batch, batch)
    return math.isfinite(total) or bool(np.isfinite(batch).all())


def non_finite_error(what: str, batches: Sequence[Any], learners: Sequence[Learner], timesteps: int) -> NonFiniteError:
    """The error for a bad value, naming the agents whose entry in ``batches`` holds it."""
    affected = [str(learner) for learner, batch in zip(learners, batches, strict=True) if not is_finite(batch)]
    return NonFiniteError(
        f"At step {timesteps} the env returned {what} that is not finite (NaN or infinity), for "
        f"{' and '.join(affected) or 'none of the agents'}. It has not reached the weights. Look for an unstable "
        "simulation or a division by zero in the env."
    )
