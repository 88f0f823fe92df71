"""The requests that a simulator answers, for each API of envs."""

from __future__ import annotations

import inspect
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from .messages import NotPlainError, pack
from .state import (
    ChangedAttributes,
    GlobalGenerators,
    generator_state,
    generators_in,
    is_small_and_plain,
    layers_of,
    owner_in,
    set_generator_state,
)

_READ_ONLY_METHODS = ("render", "action_masks", "compute_reward")


class Simulator:
    """Hosts an env of any API. The public methods are the requests that the trainer may send.

    :param info_keys: If given, only these keys of a step's ``info`` are sent.
    """

    def __init__(self, env: Any, info_keys: list[str] | None = None) -> None:
        self._env = env
        self._info_keys = info_keys
        self._globals = GlobalGenerators()
        self._attributes: ChangedAttributes | None = None

    def _holder_of(self, name: str) -> Any:
        return self._env

    def get(self, name: str) -> tuple[str, Any]:
        try:
            value = attrgetter(name)(self._holder_of(name))
        except AttributeError:
            return "absent", None
        if callable(value):
            return "method", None
        try:
            pack(value)
        except NotPlainError as error:
            return "not plain", error.describe(name)
        return "value", value

    def set(self, name: str, value: object) -> None:
        setattr(self._holder_of(name), name, value)

    def can_adjust(self, name: str) -> bool:
        try:
            attrgetter(name)(owner_in(self._env, name))
        except AttributeError:
            return False
        return True

    def adjust(self, name: str, value: object) -> None:
        """Set an attribute, or call a method, whose name may have dots."""
        path, _, key = name.rpartition(".")
        owner = owner_in(self._env, name)
        holder = attrgetter(path)(owner) if path else owner
        if callable(getattr(holder, key)):
            with self._globals.in_use():
                getattr(holder, key)(value)
        else:
            setattr(holder, key, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _READ_ONLY_METHODS:
            return self._method(name)(*args, **kwargs)
        seed = None
        if name == "seed" and args:
            seed = args[0]
        elif name == "reset":
            seed = kwargs.get("seed")
        if isinstance(seed, (int, np.integer)):
            self._globals.seed(int(seed))
        with self._globals.in_use():
            result = self._method(name)(*args, **kwargs)
        if name == "reset" and self._attributes is None:
            self._attributes = ChangedAttributes(self._env)
        if name == "step" and self._info_keys is not None:
            return (*result[:-1], {key: item for key, item in result[-1].items() if key in self._info_keys})
        return result

    def _method(self, name: str) -> Callable[..., Any]:
        return attrgetter(name)(self._holder_of(name))

    def _declaring_layers(self) -> list[Any]:
        return [layer for layer in layers_of(self._env) if hasattr(type(layer), "load_state_dict")]

    def capture(self) -> dict[str, Any]:
        return {
            "globals": self._globals.seeds,
            "generators": {path: generator_state(generator) for path, generator in generators_in(self._env)},
            "attributes": [] if self._attributes is None else self._attributes.capture(),
            "declared": [layer.state_dict() for layer in self._declaring_layers()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._globals.seeds = state["globals"]
        if self._attributes is not None:
            self._attributes.restore(state["attributes"])
        for layer, declared in zip(self._declaring_layers(), state["declared"]):
            layer.load_state_dict(declared)
        for path, generator in generators_in(self._env):
            if path in state["generators"]:
                set_generator_state(generator, state["generators"][path])

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


class GymnasiumSimulator(Simulator):
    """A registered env of Gymnasium or of gym 0.26, without its ``TimeLimit``, which the trainer adds."""

    def __init__(self, library: Any, env_id: str, kwargs: dict[str, Any]) -> None:
        self._library = library
        self._env_id = env_id
        self._kwargs = kwargs
        self._time_limit: int | None = None
        super().__init__(self._without_time_limit(self._make()))

    def _make(self) -> Any:
        kwargs = {"disable_env_checker": True, **self._kwargs}
        with suppress(TypeError), warnings.catch_warnings():  # As in SB3, default to rgb_array if the env takes a mode.
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            return self._library.make(self._env_id, **{"render_mode": "rgb_array", **kwargs})
        return self._library.make(self._env_id, **kwargs)

    def _without_time_limit(self, env: Any) -> Any:
        if type(env).__name__ != "TimeLimit":
            self._time_limit = getattr(env.spec, "max_episode_steps", None)
            return env
        self._time_limit = env._max_episode_steps
        return env.env

    def _holder_of(self, name: str) -> Any:
        return owner_in(self._env, name)

    def describe(self) -> dict[str, Any]:
        metadata = {key: value for key, value in (self._env.metadata or {}).items() if is_small_and_plain(value)}
        return {
            "observation_space": self._env.observation_space,
            "action_space": self._env.action_space,
            "metadata": metadata,
            "render_mode": getattr(self._env, "render_mode", None),
            "time_limit": self._time_limit,
            "takes_seeds": True,
        }


class OldGymSimulator(GymnasiumSimulator):
    """An env of a gym before 0.26, with Gymnasium's ``reset``, ``step`` and ``render``."""

    def _make(self) -> Any:
        kwargs = {key: value for key, value in self._kwargs.items() if key not in ("render_mode", "max_episode_steps")}
        return self._library.make(self._env_id, **kwargs)

    def _method(self, name: str) -> Callable[..., Any]:
        own: dict[str, Callable[..., Any]] = {"reset": self._reset, "step": self._step, "render": self._render}
        return own.get(name) or super()._method(name)

    def _has_seed_method(self) -> bool:
        seed = getattr(self._env.unwrapped, "seed", None)
        return callable(seed) and bool(inspect.signature(seed).parameters)

    def _is_seeded_by_reset(self) -> bool:
        """From gym 0.22 on, an env may be seeded in either way."""
        *wrappers, base = (inspect.signature(layer.reset).parameters.keys() for layer in layers_of(self._env))
        return "seed" in base and all(names & {"seed", "kwargs"} for names in wrappers)

    def _takes_seeds(self) -> bool:
        return self._has_seed_method() or self._is_seeded_by_reset()

    def _reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        kwargs: dict[str, Any] = {"options": options} if options else {}
        if seed is not None and self._has_seed_method():
            self._env.seed(seed)
        if seed is not None and self._is_seeded_by_reset():
            kwargs["seed"] = seed
        observation = self._env.reset(**kwargs)
        self._show()
        return observation, {}

    def _step(self, action: Any) -> tuple[Any, ...]:
        result = self._env.step(action)
        self._show()
        if len(result) == 5:  # gym 0.25 with new_step_api=True.
            return result
        observation, reward, done, info = result
        is_truncated = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not is_truncated, is_truncated, info

    def _show(self) -> None:
        if self._kwargs.get("render_mode") == "human":
            self._env.render(mode="human")

    def _render(self) -> Any:
        return self._env.render(mode=self._kwargs.get("render_mode") or "rgb_array")

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        metadata = description["metadata"]
        modes = metadata.get("render.modes") or metadata.get("render_modes") or []
        metadata["render_modes"] = list(modes)
        if "video.frames_per_second" in metadata:
            metadata["render_fps"] = metadata["video.frames_per_second"]
        description["render_mode"] = self._kwargs.get("render_mode", "rgb_array" if "rgb_array" in modes else None)
        description["time_limit"] = self._kwargs.get("max_episode_steps") or self._time_limit
        description["takes_seeds"] = self._takes_seeds()
        return description


class ProcgenSimulator(OldGymSimulator):
    """Procgen ignores ``seed()`` and early resets, so each episode builds a new game, which takes about a millisecond."""

    def _make(self, **more: int) -> Any:
        kwargs = {key: value for key, value in self._kwargs.items() if key != "max_episode_steps"}
        return self._library.make(self._env_id, **kwargs, **more)

    def _takes_seeds(self) -> bool:
        return True

    def _reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if "rand_seed" not in self._kwargs:
            self._env = self._make(rand_seed=random.getrandbits(31))
        self._observation = self._env.reset()
        return self._observation, {}

    def _step(self, action: Any) -> tuple[Any, ...]:
        result = super()._step(action)
        self._observation = result[0]
        return result

    def _render(self) -> Any:
        """Procgen renders a large frame at every step or never, so without a ``render_mode`` this is the observation."""
        return super()._render() if self._kwargs.get("render_mode") else self._observation
