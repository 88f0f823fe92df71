"""What a simulator carries between episodes: its random generators and its changed attributes."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from .messages import pack

_GENERATORS = (np.random.RandomState, getattr(np.random, "Generator", np.random.RandomState), random.Random)
_MOST_OBJECTS = 2000
_MOST_MEMBERS = 100
_LARGEST_KEPT_ARRAY = 10_000


def layers_of(env: Any) -> Iterator[Any]:
    """``env`` and all that it wraps, outermost first."""
    while env is not None:
        yield env
        members = members_of(env)
        env = None if getattr(env, "unwrapped", env) is env else members.get("env", members.get("aec_env"))


def owner_in(env: Any, name: str) -> Any:
    """The outermost layer that defines ``name`` itself. Some libraries' wrappers forward reads, but none forwards writes."""
    first_name = name.partition(".")[0]
    if hasattr(type(env), first_name):  # The fast path, which every step takes.
        return env
    layers = list(layers_of(env))
    owners = (layer for layer in layers if first_name in members_of(layer) or hasattr(type(layer), first_name))
    return next(owners, layers[-1])


def members_of(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, dict):
        return thing
    if isinstance(thing, (list, tuple)):
        return dict(enumerate(thing[:_MOST_MEMBERS]))
    members = None if isinstance(thing, (type, ModuleType)) else getattr(thing, "__dict__", None)
    return members if isinstance(members, dict) else {}


def generators_in(env: Any) -> Iterator[tuple[str, Any]]:
    seen = {id(env)}
    pending = deque([("", env)])
    while pending:
        path, holder = pending.popleft()
        for key, member in members_of(holder).items():
            if isinstance(member, _GENERATORS) and not isinstance(member, random.SystemRandom):
                yield f"{path}/{key}", member
            elif id(member) not in seen and len(seen) < _MOST_OBJECTS and members_of(member):
                seen.add(id(member))
                pending.append((f"{path}/{key}", member))


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.array(words, np.uint32), gauss
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def is_small_and_plain(value: Any, depth: int = 3) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf" and value.size <= _LARGEST_KEPT_ARRAY
    if type(value) in (list, tuple, set, dict):
        if depth == 0 or len(value) > _MOST_MEMBERS:
            return False
        members = [*value, *value.values()] if type(value) is dict else value
        return all(is_small_and_plain(member, depth - 1) for member in members)
    return value is None or type(value) in (bool, int, float, str)


class ChangedAttributes:
    """Tracks the small attributes of an env and its wrappers. Unchanged ones are not saved: they may be process handles."""

    def __init__(self, env: Any) -> None:
        self._layers = list(layers_of(env))
        self._first_values = dict(self._attributes())
        self._unchanged = {path: pack(value) for path, value in self._first_values.items()}

    def _attributes(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for depth, layer in enumerate(self._layers):
            for name, value in members_of(layer).items():
                if is_small_and_plain(value):
                    yield (depth, name), value

    def capture(self) -> list[tuple[Any, ...]]:
        changes = []
        for path, value in self._attributes():
            if path not in self._unchanged or self._unchanged[path] != pack(value):
                self._unchanged.pop(path, None)  # Going back to the first value is a change too.
                is_written_into = type(value) is np.ndarray and value is self._first_values.get(path)
                changes.append((path, value, is_written_into))
        return changes

    def restore(self, changes: list[tuple[Any, ...]]) -> None:
        for path, value, is_written_into in changes:
            self._unchanged.pop(path, None)
            depth, name = path
            members = members_of(self._layers[depth])
            if name in members and is_small_and_plain(members[name]) and pack(members[name]) == pack(value):
                continue  # It may be a view, or shared with another object.
            if is_written_into and getattr(self._first_values.get(path), "shape", None) == value.shape:
                members[name] = self._first_values[path]
                members[name][...] = value
            else:
                members[name] = value


class GlobalGenerators:
    """Gives one simulator its own streams of ``random`` and ``np.random``, independent of the others in this process.

    Each call starts from seeds that were drawn at the end of the previous call. Swapping whole states would take far longer.
    """

    def __init__(self) -> None:
        self.seed(None)

    def seed(self, seed: int | None) -> None:
        random.seed(seed)
        np.random.seed(random.getrandbits(32))
        self._draw_seeds()

    def _draw_seeds(self) -> None:
        self.seeds = random.getrandbits(128), np.random.random_sample(2).view(np.uint32)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        random.seed(self.seeds[0])
        np.random.seed(self.seeds[1])
        yield
        self._draw_seeds()
