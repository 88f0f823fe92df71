"""A quick test for NaN and infinity."""

import math
from typing import Any

import numpy as np


def is_finite(batch: Any) -> bool:
    """Whether an array, or a dict of arrays, holds only finite numbers."""
    if isinstance(batch, dict):
        return all(map(is_finite, batch.values()))
    if batch.dtype.kind != "f":
        return True
    size = batch.size
    if size == 1:  # The reward of one env.
        return math.isfinite(batch.item())
    # A sum is the quickest test, and for a few numbers Python's beats NumPy's. It can overflow, so a failure is rechecked.
    total = sum(batch.ravel().tolist()) if size <= 32 else np.vdot(batch, batch)
    return math.isfinite(total) or bool(np.isfinite(batch).all())
