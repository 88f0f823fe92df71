"""The script that another Python runs to host simulators, and the messages that both sides exchange.

It stands alone: it must run on Python 3.7 with any NumPy, and imports nothing of ours.
"""

from __future__ import annotations

import difflib
import faulthandler
import inspect
import os
import pickle
import random
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from operator import attrgetter
from types import ModuleType
from typing import Any

try:
    import numpy as np
except ImportError as import_error:
    Connection(int(sys.argv[-1])).send_bytes(str(import_error).encode())  # In place of the empty greeting.
    sys.exit(1)

_PICKLE_PROTOCOL = 4  # The newest that Python 3.7 reads.
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
# The arguments from which Gymnasium builds each of its spaces. Older libraries lack some of them.
_SPACE_ARGUMENTS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "dtype", "start"),
    "MultiBinary": ("n",),
    "Tuple": ("spaces",),
    "Dict": ("spaces",),
    "OneOf": ("spaces",),
    "Text": ("max_length", "min_length", "charset"),
    "Sequence": ("space", "stack"),
    "Graph": ("node_space", "edge_space"),
    "GraphInstance": ("nodes", "edges", "edge_links"),
    "Space": ("shape", "dtype"),
}
_ATTRIBUTES_OF_ARGUMENTS = {"charset": "characters", "space": "feature_space"}
_GENERATORS = (np.random.RandomState, getattr(np.random, "Generator", np.random.RandomState), random.Random)
_READ_ONLY_METHODS = ("render", "action_masks", "compute_reward")
_MOST_OBJECTS = 2000
_MOST_MEMBERS = 100
_LARGEST_KEPT_ARRAY = 10_000


class NotPlainError(TypeError):
    """A value cannot be sent. ``place`` holds the keys that lead down to it."""

    def __init__(self, value: object) -> None:
        super().__init__()
        self.class_name = type(value).__name__
        self.place = ""

    def naming(self, whole: str) -> str:
        """What is wrong, given the name of the value that was to be sent."""
        return f"{whole}{self.place} is of the class {self.class_name}, which cannot be sent to another Python"


def pack(value: Any) -> Any:
    """``value`` in built-in types, since NumPy's own pickles do not load in other versions. Every tuple starts with a tag."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.names:
            raise NotPlainError(value)
        if value.dtype.hasobject:  # Such as the infos that HER passes to compute_reward.
            return "objects", value.shape, _pack_sequence(value.flat)
        return "array", value.dtype.str, value.shape, value.tobytes(), isinstance(value, np.generic)
    if type(value) is list:
        return _pack_sequence(value)
    if type(value) is tuple:
        return "tuple", _pack_sequence(value)
    if type(value) is dict:
        return _pack_mapping(value)
    return _pack_uncommon(value)


def _pack_member(key: object, member: object) -> Any:
    try:
        return pack(member)
    except NotPlainError as error:
        error.place = f"[{key!r}]{error.place}"
        raise


def _pack_sequence(sequence: Iterable[Any]) -> list[Any]:
    return [item if type(item) in _ATOMS else _pack_member(index, item) for index, item in enumerate(sequence)]


def _pack_mapping(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return "dict", [(pack(key), _pack_member(key, item)) for key, item in mapping.items()]


def _pack_uncommon(value: Any) -> Any:
    for parent in type(value).__mro__:
        if parent.__name__ in _SPACE_ARGUMENTS and parent.__module__.startswith(("gym.", "gymnasium.")):
            return "space", parent.__name__, pack(_space_arguments(value, parent.__name__))
    if isinstance(value, Mapping):
        return _pack_mapping(value)
    if type(value).__name__ == "AgentSpec":  # Wherever one is taken, so is a dict of its fields.
        return _pack_mapping(vars(value))
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return tag, _pack_sequence(value)
    if isinstance(value, (list, deque)):
        return _pack_sequence(value)
    if isinstance(value, slice):
        return "slice", pack([value.start, value.stop, value.step])
    if isinstance(value, np.dtype):
        return value.str
    for number in (int, float):  # Such as an IntEnum.
        if isinstance(value, number):
            return number(value)
    if hasattr(type(value), "__array__"):  # Such as gym's LazyFrames.
        return pack(np.asarray(value))
    raise NotPlainError(value)


def _space_arguments(space: Any, kind: str) -> dict[str, Any]:
    if kind == "Dict":
        return {"spaces": list(space.spaces.items())}  # Gymnasium would sort a dict.
    attributes = {name: _ATTRIBUTES_OF_ARGUMENTS.get(name, name) for name in _SPACE_ARGUMENTS[kind]}
    return {name: getattr(space, attribute) for name, attribute in attributes.items() if hasattr(space, attribute)}


def unpack(packed: Any) -> Any:
    """The inverse of ``pack``. Spaces come back as Gymnasium's."""
    if type(packed) is list:
        return [item if type(item) in _ATOMS else unpack(item) for item in packed]
    if type(packed) is not tuple:
        return packed
    tag = packed[0]
    if tag == "array":
        _, dtype, shape, content, is_scalar = packed
        array: Any = np.ndarray(shape, dtype, content)
        return array[()] if is_scalar else array.copy()
    if tag == "objects":
        objects = np.empty(packed[1], object)
        for index, item in zip(np.ndindex(*packed[1]), packed[2]):
            objects[index] = unpack(item)
        return objects
    if tag == "dict":
        return {unpack(key): unpack(item) for key, item in packed[1]}
    if tag == "space":
        return getattr(import_module("gymnasium.spaces"), packed[1])(**unpack(packed[2]))
    if tag == "slice":
        return slice(*unpack(packed[1]))
    return _COLLECTIONS[tag](unpack(packed[1]))


def message_of(*packed: object) -> bytes:
    """A request or an answer, of parts that are packed."""
    return pickle.dumps(packed, _PICKLE_PROTOCOL)


class _UsersError(Exception):
    """A mistake of the user's, whose message has the cure."""


def _import(name: str) -> ModuleType:
    try:
        return import_module(name)
    except Exception as error:  # A package that does not fit its dependencies fails in any way.
        raise _UsersError(f"it cannot import {name} ({type(error).__name__}: {error}). Install or repair it there.") from None


def _nearest_hint(name: str, names: list[str]) -> str:
    return "".join(f" Did you mean {nearest!r}?" for nearest in difflib.get_close_matches(name, names, n=1))


def _library_with(env_id: str) -> ModuleType:
    """``gymnasium`` or ``gym``. The env's package has imported the one that it registered with."""
    known: list[str] = []
    failures = []
    for name in sorted(("gymnasium", "gym"), key=lambda name: name not in sys.modules):
        try:
            registry = import_module(f"{name}.envs.registration").registry
        except ImportError as error:
            failures.append(f"{name} ({error})")
            continue
        ids = list(registry if isinstance(registry, dict) else registry.env_specs)
        if any(env_id in (each, each.rpartition("-v")[0]) for each in ids):
            return sys.modules[name]
        known += ids
    if not known:
        raise _UsersError(f"it can import neither {' nor '.join(failures)}. Install the one that the env needs there.")
    raise _UsersError(
        f"no env is registered as {env_id!r} there.{_nearest_hint(env_id, known)} Name the module that registers it, "
        "as module:id or with --gym-packages."
    )


def _layers_of(env: Any) -> Iterator[Any]:
    """``env`` and all that it wraps, outermost first."""
    while env is not None:
        yield env
        members = _members_of(env)
        env = None if getattr(env, "unwrapped", env) is env else members.get("env", members.get("aec_env"))


def _owner_in(env: Any, name: str) -> Any:
    """The outermost layer that has it itself. Some libraries' wrappers pass on a read, but none a write."""
    first_name = name.partition(".")[0]
    if hasattr(type(env), first_name):  # As for every step.
        return env
    layers = list(_layers_of(env))
    owners = (layer for layer in layers if first_name in _members_of(layer) or hasattr(type(layer), first_name))
    return next(owners, layers[-1])


def _members_of(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, dict):
        return thing
    if isinstance(thing, (list, tuple)):
        return dict(enumerate(thing[:_MOST_MEMBERS]))
    members = None if isinstance(thing, (type, ModuleType)) else getattr(thing, "__dict__", None)
    return members if isinstance(members, dict) else {}


def _generators_in(env: Any) -> Iterator[tuple[str, Any]]:
    seen = {id(env)}
    pending = deque([("", env)])
    while pending:
        path, holder = pending.popleft()
        for key, member in _members_of(holder).items():
            if isinstance(member, _GENERATORS) and not isinstance(member, random.SystemRandom):
                yield f"{path}/{key}", member
            elif id(member) not in seen and len(seen) < _MOST_OBJECTS and _members_of(member):
                seen.add(id(member))
                pending.append((f"{path}/{key}", member))


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.array(words, np.uint32), gauss
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.bit_generator.state


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _is_small_and_plain(value: Any, depth: int = 3) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf" and value.size <= _LARGEST_KEPT_ARRAY
    if type(value) in (list, tuple, set, dict):
        if depth == 0 or len(value) > _MOST_MEMBERS:
            return False
        members = [*value, *value.values()] if type(value) is dict else value
        return all(_is_small_and_plain(member, depth - 1) for member in members)
    return value is None or type(value) in (bool, int, float, str)


class _ChangedAttributes:
    """The small attributes of an env and its wrappers that have changed. The others may be handles of this process."""

    def __init__(self, env: Any) -> None:
        self._layers = list(_layers_of(env))
        self._first_values = dict(self._attributes())
        self._unchanged = {place: pack(value) for place, value in self._first_values.items()}

    def _attributes(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for depth, layer in enumerate(self._layers):
            for name, value in _members_of(layer).items():
                if _is_small_and_plain(value):
                    yield (depth, name), value

    def capture(self) -> list[tuple[Any, ...]]:
        changes = []
        for place, value in self._attributes():
            if place not in self._unchanged or self._unchanged[place] != pack(value):
                self._unchanged.pop(place, None)  # Going back to the first value is a change too.
                is_written_into = type(value) is np.ndarray and value is self._first_values.get(place)
                changes.append((place, value, is_written_into))
        return changes

    def restore(self, changes: list[tuple[Any, ...]]) -> None:
        for place, value, is_written_into in changes:
            self._unchanged.pop(place, None)
            depth, name = place
            members = _members_of(self._layers[depth])
            if name in members and _is_small_and_plain(members[name]) and pack(members[name]) == pack(value):
                continue  # It may be a view, or shared with another object.
            if is_written_into and getattr(self._first_values.get(place), "shape", None) == value.shape:
                members[name] = self._first_values[place]
                members[name][...] = value
            else:
                members[name] = value


class _GlobalGenerators:
    """One simulator's stream of ``random`` and ``np.random``, so that it does not depend on the others in this process.

    Each call starts from seeds that were drawn at the end of the one before. Swapping whole states takes far longer.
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


class _Simulator:
    """Any object. Its public methods are the requests that it answers.

    :param info_keys: If given, all that is sent of a step's ``info``.
    """

    def __init__(self, env: Any, info_keys: list[str] | None = None) -> None:
        self._env = env
        self._info_keys = info_keys
        self._globals = _GlobalGenerators()
        self._attributes: _ChangedAttributes | None = None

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
            return "not plain", error.naming(name)
        return "value", value

    def set(self, name: str, value: object) -> None:
        setattr(self._holder_of(name), name, value)

    def can_adjust(self, name: str) -> bool:
        try:
            attrgetter(name)(_owner_in(self._env, name))
        except AttributeError:
            return False
        return True

    def adjust(self, name: str, value: object) -> None:
        """Set an attribute, or call a method, whose name may have dots."""
        path, _, key = name.rpartition(".")
        owner = _owner_in(self._env, name)
        holder = attrgetter(path)(owner) if path else owner
        if callable(getattr(holder, key)):
            with self._globals.in_use():
                getattr(holder, key)(value)
        else:
            setattr(holder, key, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _READ_ONLY_METHODS:
            return self._method(name)(*args, **kwargs)
        seed = args[0] if name == "seed" and args else kwargs.get("seed") if name == "reset" else None
        if isinstance(seed, (int, np.integer)):
            self._globals.seed(int(seed))
        with self._globals.in_use():
            result = self._method(name)(*args, **kwargs)
        if name == "reset" and self._attributes is None:
            self._attributes = _ChangedAttributes(self._env)
        if name == "step" and self._info_keys is not None:
            return (*result[:-1], {key: item for key, item in result[-1].items() if key in self._info_keys})
        return result

    def _method(self, name: str) -> Callable[..., Any]:
        return attrgetter(name)(self._holder_of(name))

    def _declaring_layers(self) -> list[Any]:
        return [layer for layer in _layers_of(self._env) if hasattr(type(layer), "load_state_dict")]

    def capture(self) -> dict[str, Any]:
        return {
            "globals": self._globals.seeds,
            "generators": {path: _generator_state(generator) for path, generator in _generators_in(self._env)},
            "attributes": [] if self._attributes is None else self._attributes.capture(),
            "declared": [layer.state_dict() for layer in self._declaring_layers()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._globals.seeds = state["globals"]
        if self._attributes is not None:
            self._attributes.restore(state["attributes"])
        for layer, declared in zip(self._declaring_layers(), state["declared"]):
            layer.load_state_dict(declared)
        for path, generator in _generators_in(self._env):
            if path in state["generators"]:
                _set_generator_state(generator, state["generators"][path])

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


class _Gymnasium(_Simulator):
    """A registered env of Gymnasium or of gym 0.26, without its ``TimeLimit``, which the other side adds."""

    def __init__(self, library: Any, env_id: str, kwargs: dict[str, Any]) -> None:
        self._library = library
        self._env_id = env_id
        self._kwargs = kwargs
        self._time_limit: int | None = None
        super().__init__(self._without_time_limit(self._make()))

    def _make(self) -> Any:
        kwargs = {"disable_env_checker": True, **self._kwargs}
        with suppress(TypeError), warnings.catch_warnings():  # As in SB3, an env can be filmed unless it takes no mode.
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
        return _owner_in(self._env, name)

    def describe(self) -> dict[str, Any]:
        metadata = {key: value for key, value in (self._env.metadata or {}).items() if _is_small_and_plain(value)}
        return {
            "observation_space": self._env.observation_space,
            "action_space": self._env.action_space,
            "metadata": metadata,
            "render_mode": getattr(self._env, "render_mode", None),
            "time_limit": self._time_limit,
            "takes_seeds": True,
        }


class _OldGym(_Gymnasium):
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
        *wrappers, base = (inspect.signature(layer.reset).parameters.keys() for layer in _layers_of(self._env))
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


class _Procgen(_OldGym):
    """Procgen ignores ``seed()`` and early resets, so each episode gets a new game. That takes about a millisecond."""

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
        """It draws a large picture at every step, or never."""
        return super()._render() if self._kwargs.get("render_mode") else self._observation


def _make_registered(
    env_id: str, kwargs: dict[str, Any], modules: list[str], optional_modules: list[str], registration: dict[str, Any] | None
) -> _Simulator:
    failures = []
    for module in optional_modules:
        try:
            _import(module)
        except _UsersError as error:
            failures.append(error)
    for module in modules:
        _import(module)
    if registration is not None and env_id not in _import("gymnasium").registry:
        _import("gymnasium").register(env_id, **registration)
    try:
        library = _library_with(env_id)
    except _UsersError as error:
        raise (failures[0] if failures else error) from None
    if library.__name__ == "gymnasium" or tuple(map(int, library.__version__.split(".")[:2])) >= (0, 26):
        return _Gymnasium(library, env_id, kwargs)
    is_procgen = str(library.spec(env_id).entry_point).startswith("procgen.")
    return (_Procgen if is_procgen else _OldGym)(library, env_id, kwargs)


def _construct(module: str, name: str, args: list[Any], kwargs: dict[str, Any], info_keys: list[str] | None) -> _Simulator:
    members = _import(module)
    if not hasattr(members, name):
        raise _UsersError(f"{module} has no {name!r} there.{_nearest_hint(name, dir(members))} Check the id.")
    return _Simulator(getattr(members, name)(*args, **kwargs), info_keys)


_BUILDERS: dict[str, Callable[..., _Simulator]] = {"make": _make_registered, "construct": _construct}


def _build(how: str, args: list[Any]) -> _Simulator:
    try:
        return _BUILDERS[how](*args)
    except Exception as error:
        if isinstance(error, ImportError) or type(error).__name__ == "DependencyNotInstalled":
            raise _UsersError(f"it cannot import all that the env needs ({error}). Install that there.") from None
        if isinstance(error, TypeError) and "argument" in str(error):
            raise _UsersError(f"{error}. Check the env's arguments (--env-kwargs).") from None
        raise


def _answer(simulators: dict[int, _Simulator], key: int, request: str, packed_args: Any) -> tuple[str, Any]:
    try:
        args = unpack(packed_args)
        if request in _BUILDERS:
            simulators[key] = _build(request, args)
            return "result", None
        result = getattr(simulators[key], request)(*args)
    except _UsersError as error:
        return "mistake", str(error)
    except Exception as error:
        return "raised", [type(error).__name__, traceback.format_exc()]
    return _packed_result(result, args[0] if request == "call" else request)


def _packed_result(result: Any, method: str) -> tuple[str, Any]:
    try:
        return "result", pack(result)
    except NotPlainError as error:
        info_place = f"[{len(result) - 1}]" if method in ("step", "reset") and type(result) is tuple else None
        if info_place is not None and error.place.startswith(info_place):
            error.place = error.place[len(info_place) :]
            return "not plain", error.naming("info")
        return "not plain", error.naming(f"{method}()")
    except RecursionError:
        return "not plain", f"the result of {method}() refers to itself, so it cannot be sent to another Python"


def _close(simulator: _Simulator) -> None:
    try:
        simulator.close()
    except Exception:  # Nobody waits for an answer, and the others must still close.
        traceback.print_exc()


def _serve(requests: Connection, answers: Connection) -> None:
    simulators: dict[int, _Simulator] = {}
    with suppress(EOFError, BrokenPipeError):
        answers.send_bytes(b"")
        while True:
            number, key, request, packed_args = pickle.loads(requests.recv_bytes())
            if request != "close":
                answers.send_bytes(message_of(number, *_answer(simulators, key, request, packed_args)))
            elif key in simulators:
                _close(simulators.pop(key))
    for simulator in simulators.values():
        _close(simulator)


def _main() -> None:
    faulthandler.enable()
    # The trainer needs its envs until it has saved. Unlike SIG_IGN, a handler is not passed on to what a simulator starts.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    os.dup2(2, 1)  # Simulators print, also from C, and the trainer's output may be JSON.
    sys.stdout = sys.stderr
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [*(folder for folder in sys.path if os.path.realpath(folder) != own_folder), os.getcwd()]
    reading, writing = map(int, sys.argv[-2:])
    del sys.argv[1:]  # Some simulators parse it.
    for descriptor in (reading, writing):
        os.set_inheritable(descriptor, False)
    _serve(Connection(reading, writable=False), Connection(writing, readable=False))


if __name__ == "__main__":
    _main()
