"""Noticing that an env draws from a process's global random generators."""

import pickle
import random

import numpy as np


def global_generators_state() -> bytes:
    """A snapshot of ``random`` and ``np.random``, which differs after any draw from either."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def seed_global_generators(seed: int) -> None:
    """Seed ``random`` and ``np.random``, independently of the streams that SB3 gives the trainer for the same seed."""
    own_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    random.seed(own_seed)
    np.random.seed(own_seed)
