"""Giving a worker the env ids that the trainer has registered, without running the trainer's script there."""

import pickle
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym

from sb3_ext.envs.workers.messages import dumps


class _PickledEntryPoint:
    """Unpickles a class or a function only when it is called, since its module may import torch."""

    def __init__(self, entry_point: object) -> None:
        self._pickle = dumps(entry_point)
        if hasattr(entry_point, "metadata"):  # Gymnasium reads the render modes there.
            self.metadata = entry_point.metadata

    def __call__(self, **kwargs: Any) -> gym.Env:
        return pickle.loads(self._pickle)(**kwargs)


def pickled_registry() -> list[bytes]:
    """The entries of Gymnasium's registry, each pickled. One that cannot be pickled is left out, and is unknown to workers."""
    entries = []
    for spec in gym.registry.values():
        with suppress(Exception):  # An object's own __reduce__ may raise anything.
            entry_point = _PickledEntryPoint(spec.entry_point) if callable(spec.entry_point) else spec.entry_point
            entries.append(dumps(replace(spec, entry_point=entry_point, vector_entry_point=None)))
    return entries


def adopt_registry(entries: list[bytes]) -> None:
    """Register what ``pickled_registry`` gave."""
    warnings.filterwarnings("ignore", ".*Overriding environment")  # A package registers its ids again when it is imported.
    for entry in entries:
        with suppress(ImportError, AttributeError):  # The entry refers to code that only the trainer has.
            spec = pickle.loads(entry)
            gym.registry[spec.id] = spec
