"""Stopping a rollout when the env returns a NaN or an infinity."""

from collections.abc import Sequence
from typing import Any

from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.base.errors import NonFiniteError
from sb3_ext.base.finite import is_finite


def non_finite_error(what: str, batches: Sequence[Any], learners: Sequence[Learner], timesteps: int) -> NonFiniteError:
    """The error for a bad value, naming the agents whose entry in ``batches`` holds it."""
    affected = [str(learner) for learner, batch in zip(learners, batches, strict=True) if not is_finite(batch)]
    return NonFiniteError(
        f"At step {timesteps} the env returned {what} that is not finite (NaN or infinity), for "
        f"{' and '.join(affected) or 'none of the agents'}. It has not reached the weights. Look for an unstable "
        "simulation or a division by zero in the env."
    )
