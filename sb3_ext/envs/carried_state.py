"""The state that an env carries from one episode into the next: random generators, attributes and any ``state_dict``."""

from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ext.core.objects import GENERATORS, Kind, generator_state, set_generator_state
from sb3_ext.core.watch import Watch

_MOST_OBJECTS = 2000
# Not state: the attributes that the recorder installs, and those that Gymnasium uses to rebuild or render an env.
_UNWATCHED = (
    *("step", "reset", "get_wrapper_attr", "episode_recorder", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"),
    *("metadata", "viewer", "screen", "surf", "window", "render_mode"),
)


def layers_of(env: gym.Env) -> Iterator[gym.Env]:
    """``env`` and all that it wraps, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers_of(env.env)


def _members(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, dict):
        return thing
    if isinstance(thing, (list, tuple)):
        return dict(enumerate(thing[:100]))
    return {} if isinstance(thing, (type, ModuleType)) else getattr(thing, "__dict__", {})


def _find_generators(env: gym.Env) -> dict[str, tuple[Any, Any]]:
    """The env's random generators, as ``path: (holder, key)``. Adapters and PettingZoo keep theirs several objects deep."""
    found = {}
    seen = {id(env)}
    pending: deque[tuple[str, Any]] = deque([("", env)])
    while pending:
        path, holder = pending.popleft()
        for key, member in _members(holder).items():
            if isinstance(member, GENERATORS):
                found[f"{path}/{key}"] = holder, key
            elif id(member) not in seen and len(seen) < _MOST_OBJECTS and _members(member):
                seen.add(id(member))
                pending.append((f"{path}/{key}", member))
    return found


class CarriedState:
    """Captures and restores the state that ``env`` carries between episodes. Build it just after the env's first reset."""

    def __init__(self, env: gym.Env) -> None:
        layers = list(layers_of(env))
        # A Monitor has a clock and a file, which are restored separately.
        self._layers: list[Any] = [layer for layer in layers if not isinstance(layer, Monitor)]
        self._declaring = [layer for layer in self._layers if hasattr(layer, "load_state_dict")]
        unwatched = [layer for layer in layers if isinstance(layer, (Monitor, gym.wrappers.PassiveEnvChecker))]
        # Depth counts from the innermost layer, since SB3 may or may not have added a Monitor on the outside.
        roots = {depth: layer for depth, layer in enumerate(reversed(self._layers)) if layer not in unwatched}
        self.watch = Watch(roots, unwatched, _UNWATCHED, [Kind.GENERATOR])
        # An Atari emulator has a generator of its own for sticky actions, and plays on when only a life is lost.
        self._emulator = getattr(self._layers[-1], "ale", None)
        self.find_generators()

    def find_generators(self) -> None:
        """Search the env for generators again, since a seeded reset may have made new ones."""
        self._generators = _find_generators(self._layers[0])

    def capture(self, *, is_thorough: bool) -> dict[str, Any]:
        """The current state.

        :param is_thorough: Whether to compare large values too (see ``Watch.changes``). That is too slow to do before every
            reset.
        """
        return {
            "generators": {path: generator_state(generator) for path, generator in self._live_generators()},
            "declared": [layer.state_dict() for layer in self._declaring],
            "changes": self.watch.changes(is_thorough=is_thorough),
            "emulator": self._emulator and np.frombuffer(self._emulator.cloneState(include_rng=True).serialize(), np.uint8),
        }

    def _live_generators(self) -> Iterator[tuple[str, Any]]:
        for path, (holder, key) in self._generators.items():
            generator = _members(holder).get(key)
            if isinstance(generator, GENERATORS):
                yield path, generator

    def restore(self, state: dict[str, Any]) -> None:
        """Restore a state that ``capture`` returned."""
        self.restore_attributes(state)
        if self._emulator is not None and state.get("emulator") is not None:
            self._emulator.restoreState(type(self._emulator.cloneState())(state["emulator"].tobytes()))
        for path, generator in self._live_generators():
            if path in state["generators"]:
                set_generator_state(generator, state["generators"][path])

    def restore_attributes(self, state: dict[str, Any]) -> None:
        """Restore only the attributes and any ``state_dict``, which still apply if a new episode has to start."""
        # Checkpoints of version 0.3.0 hold each layer's changed numbers.
        for layer, numbers in zip(self._layers, state.get("attributes", ()), strict=False):
            vars(layer).update(numbers)
        self.watch.restore(state.get("changes", ()))
        for layer, declared in zip(self._declaring, state.get("declared", ()), strict=False):
            layer.load_state_dict(declared)
