"""The global random number generators of Python, NumPy and torch, which SB3 and this package draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed


def rng_state() -> dict[str, Any]:
    """The state of every global generator, as plain data."""
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state().numpy(),
        "cuda": [state.numpy() for state in th.cuda.get_rng_state_all()] if th.cuda.is_initialized() else [],
    }


def set_rng_state(state: dict[str, Any]) -> None:
    """The inverse of ``rng_state``."""
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    th.set_rng_state(th.tensor(state["torch"]))
    for device, device_state in enumerate(state["cuda"][: th.cuda.device_count()]):
        th.cuda.set_rng_state(th.tensor(device_state), device)


@contextmanager
def borrowed_rng(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and leave them as they were."""
    before = rng_state()
    try:
        set_random_seed(seed)
        yield
    finally:
        set_rng_state(before)
