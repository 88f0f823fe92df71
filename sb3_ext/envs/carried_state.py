"""What an env carries from one episode into the next: its random generators, its counters, and what it declares."""

import random
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_OBJECTS = 2000


def layers_of(env: gym.Env) -> Iterator[gym.Env]:
    """``env`` and all that it wraps, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers_of(env.env)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.bool_)) and not isinstance(value, Enum)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _members(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, dict):
        return thing
    if isinstance(thing, (list, tuple)):
        return dict(enumerate(thing[:100]))
    return {} if isinstance(thing, (type, ModuleType)) else getattr(thing, "__dict__", {})


def _find_generators(env: gym.Env) -> dict[str, tuple[Any, Any]]:
    """Where generators are held, as ``path: (holder, key)``. Adapters and PettingZoo keep theirs several objects deep."""
    found, seen = {}, {id(env)}
    pending: deque[tuple[str, Any]] = deque([("", env)])
    while pending:
        path, holder = pending.popleft()
        for key, member in _members(holder).items():
            if isinstance(member, _GENERATORS):
                found[f"{path}/{key}"] = holder, key
            elif id(member) not in seen and len(seen) < _MOST_OBJECTS and _members(member):
                seen.add(id(member))
                pending.append((f"{path}/{key}", member))
    return found


class CarriedState:
    """Reads and writes that state. Build it just after the env's first reset."""

    def __init__(self, env: gym.Env) -> None:
        # A Monitor has a clock and a file, which are restored apart.
        self._layers: list[Any] = [layer for layer in layers_of(env) if not isinstance(layer, Monitor)]
        self._declaring = [layer for layer in self._layers if hasattr(layer, "load_state_dict")]
        self._initial = [vars(layer).copy() for layer in self._layers]
        # An Atari emulator has a generator of its own for sticky actions, and plays on when only a life is lost.
        self._emulator = getattr(self._layers[-1], "ale", None)
        self.find_generators()

    def find_generators(self) -> None:
        """Look again, since a seeded reset may have made new ones."""
        self._generators = _find_generators(self._layers[0])

    def capture(self) -> dict[str, Any]:
        """Quick, since it runs before every reset. ``as_plain_data`` does the rest when a checkpoint is taken."""
        return {
            "generators": {path: _generator_state(generator) for path, generator in self._live_generators()},
            "declared": [layer.state_dict() for layer in self._declaring],
            "attributes": [vars(layer).copy() for layer in self._layers],
            "emulator": self._emulator and np.frombuffer(self._emulator.cloneState(include_rng=True).serialize(), np.uint8),
        }

    def _live_generators(self) -> Iterator[tuple[str, Any]]:
        for path, (holder, key) in self._generators.items():
            if isinstance(generator := _members(holder).get(key), _GENERATORS):
                yield path, generator

    def as_plain_data(self, captured: dict[str, Any]) -> dict[str, Any]:
        """Keep the numbers that have changed. One that never does may be a handle, which means nothing to another process."""
        changed = [
            {name: value for name, value in attributes.items() if _is_number(value) and value is not initial.get(name)}
            for attributes, initial in zip(captured["attributes"], self._initial, strict=True)
        ]
        return {**captured, "attributes": changed}

    def restore(self, state: dict[str, Any]) -> None:
        """Put back what ``as_plain_data`` gave."""
        for layer, numbers in zip(self._layers, state["attributes"], strict=True):
            vars(layer).update(numbers)
        for layer, declared in zip(self._declaring, state["declared"], strict=True):
            layer.load_state_dict(declared)
        if self._emulator is not None and state.get("emulator") is not None:
            self._emulator.restoreState(type(self._emulator.cloneState())(state["emulator"].tobytes()))
        for path, generator in self._live_generators():
            if path in state["generators"]:
                _set_generator_state(generator, state["generators"][path])
