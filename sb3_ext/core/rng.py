"""The global random number generators of Python, NumPy and torch, which SB3 and this package draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces


def _space_generators(space: spaces.Space | None) -> list[np.random.Generator]:
    if isinstance(space, spaces.Dict):
        return [generator for member in space.values() for generator in _space_generators(member)]
    return [] if space is None else [space.np_random]


def _accelerators() -> dict[str, list[int]]:
    """The indices of the devices in use, by device type. Asking for another device's generator would initialise it."""
    counts = {
        "cuda": th.cuda.device_count() if th.cuda.is_initialized() else 0,
        "xpu": th.xpu.device_count() if th.xpu.is_initialized() else 0,
        "mps": int(th.backends.mps.is_available()),
    }
    return {kind: list(range(count)) for kind, count in counts.items()}


def rng_state(action_space: spaces.Space | None = None) -> dict[str, Any]:
    """The state of every global generator, and of a model's action space, as plain data."""
    version, words, gaussian = random.getstate()
    return {
        "action_space": [generator.bit_generator.state for generator in _space_generators(action_space)],
        "python": (version, np.array(words), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state().numpy(),
        **{
            kind: [getattr(th, kind).get_rng_state(device).numpy() for device in devices]
            for kind, devices in _accelerators().items()
        },
    }


def set_rng_state(state: dict[str, Any], action_space: spaces.Space | None = None) -> None:
    """The inverse of ``rng_state``."""
    for generator, generator_state in zip(_space_generators(action_space), state["action_space"], strict=True):
        generator.bit_generator.state = generator_state
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    th.set_rng_state(th.tensor(state["torch"]))
    for kind, devices in _accelerators().items():
        for device, device_state in zip(devices, state.get(kind, ()), strict=False):
            getattr(th, kind).set_rng_state(th.tensor(device_state), device)


def _seed_generators(seed: int) -> None:
    """Seed the generators that ``rng_state`` covers. ``th.manual_seed`` would also seed devices that are initialised later."""
    random.seed(seed)
    np.random.seed(seed)
    th.default_generator.manual_seed(seed)
    for kind, devices in _accelerators().items():
        if devices:
            (th.mps.manual_seed if kind == "mps" else getattr(th, kind).manual_seed_all)(seed)


@contextmanager
def borrowed_rng(seed: int, action_space: spaces.Space | None) -> Iterator[None]:
    """Seed the generators for the block, and restore their state afterwards."""
    before = rng_state(action_space)
    try:
        _seed_generators(seed)
        for generator in _space_generators(action_space):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        yield
    finally:
        set_rng_state(before, action_space)
