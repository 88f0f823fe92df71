"""Which keys a config may hold, and what each value means. Error messages continue a sentence that names the key."""

import math
import pkgutil
import re
import types
import typing
from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal

from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.ranges import CONFIG_RANGES, Range
from sb3_ext.core.registry import algorithm_name, entry_of
from sb3_ext.core.signatures import arguments_of
from sb3_ext.nn.policies.layer_norm import NORMED_POLICIES
from sb3_ext.spaces.agents import parse_agents
from sb3_ext.training.algorithm import Algorithm
from sb3_ext.zoo.values import CLASS_KEYS, allowed_class, parse_value


@dataclass(frozen=True)
class Import:
    """A class or function named by its dotted path, with arguments. Nothing is imported until a run is built."""

    path: str
    kwargs: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Any:
        """Import it, which runs its module."""
        try:
            return pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"Cannot import {self.path} ({error}). Check the path, and that it is installed.") from error


# RL Zoo's keys that describe the run and its env. The rest go to the algorithm's constructor.
RUN_KEYS: dict[str, Any] = {
    "n_timesteps": int,
    "n_envs": int,
    "normalize": bool | dict,
    "frame_stack": int | None,
    "env_kwargs": dict | None,
    "monitor_kwargs": dict | None,
    "env_wrapper": Import,
    "vec_env_wrapper": Import,
    "callback": Import,
}
NOISE_KEYS: dict[str, Any] = {"noise_type": Literal["normal", "ornstein-uhlenbeck"] | None, "noise_std": float}
_SET_BY_FLAGS = {
    "self",
    "env",
    "seed",
    "device",
    "verbose",
    "tensorboard_log",
    "action_noise",
    "distributed",
    "n_threads",
    "_init_setup_model",
}
_DOTTED_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")


def key_types(algorithm: type) -> dict[str, Any]:
    """Every key that a config for ``algorithm`` may hold, with its type."""
    arguments = dict(arguments_of(algorithm))
    entry = entry_of(algorithm)
    for name in arguments.keys() & (() if entry is None else entry.schedules):
        arguments[name] = typing.Union[arguments[name], abc.Callable]  # noqa: UP007
    noise = NOISE_KEYS if "action_noise" in arguments else {}
    return RUN_KEYS | noise | {name: kind for name, kind in arguments.items() if name not in _SET_BY_FLAGS}


def interpret_for(algorithm: Any, key: str, value: Any, policy: Any) -> Any:
    """``interpret`` for a key of ``algorithm``, with ``policy_kwargs`` checked against ``policy`` unless that is a path."""
    value = interpret(key, value, key_types(algorithm)[key], _entrys_range(algorithm, key))
    aliases = algorithm.policy_aliases
    if key == "policy" and isinstance(value, str) and value not in aliases:
        if (recurrent := value.replace("Policy", "LstmPolicy")) not in aliases:  # RL Zoo says MlpPolicy for RecurrentPPO.
            raise ValueError(f"{value!r} is unknown. {nearest_hint(value, aliases)}")
        return recurrent
    if key == "policy_kwargs" and value and (policy is None or (isinstance(policy, str) and policy in aliases)):
        classes = aliases.values() if policy is None else [aliases[policy]]
        if issubclass(algorithm, Algorithm):
            classes = [*classes, *(NORMED_POLICIES[cls] for cls in classes if cls in NORMED_POLICIES)]
        names = {name for cls in classes for name in arguments_of(cls)} - {"self", "observation_space", "action_space"}
        for name in (name for name in value if name not in names):
            raise ValueError(f"has no setting {name!r}. {nearest_hint(name, names)}")
    return value


def _entrys_range(algorithm: type, key: str) -> Range | None:
    entry = entry_of(algorithm)
    if entry is None or (algorithm_name(algorithm)[1] and entry.own is not None):
        return None  # The ranges are those of our class, and SB3's was asked for.
    return entry.ranges.get(key)


def interpret(key: str, value: Any, annotation: Any, own_range: Range | None = None) -> Any:
    """The Python value that a config's ``value`` stands for, under the type and the ranges of its key."""
    if annotation is Import:
        return _imports(value)
    if key == "policy":
        return Import(value) if _DOTTED_PATH.fullmatch(_expect(value, str, "a policy's name or dotted path")) else value
    if key == "features" and value is not None:
        return _function(value)
    if key == "options" and isinstance(value, dict):
        return {name: _option(_mapping(entry)) for name, entry in value.items()}
    if key == "partners" and value is not None:
        return {name: _partner(source) for name, source in _mapping(value).items()}
    if key == "agents" and value is not None:
        return parse_agents(_mapping(value))
    result = _convert(value, annotation)
    if key == "normalize" and isinstance(result, dict):
        return _normalizer_settings(result)
    number = result.start if isinstance(result, LinearSchedule) else result
    if isinstance(number, (int, float)):
        _check_range(number, value, CONFIG_RANGES.get(key, Range(-math.inf)))
        if own_range is not None:
            _check_range(number, value, own_range)
    return result


def _check_range(number: float, written: object, allowed: Range) -> None:
    if number in allowed:
        return
    if allowed.low == -math.inf or allowed.excludes_low or allowed.low <= number <= allowed.high:
        raise ValueError(allowed.complaint(written))
    bounds = f"at least {allowed.low}" if allowed.high == math.inf else f"between {allowed.low} and {allowed.high:,}"
    raise ValueError(f"must be {bounds}, not {written!r}. {allowed.why}".strip())


def _function(value: Any) -> Import:
    if not isinstance(value, str) or not _DOTTED_PATH.fullmatch(value):
        raise ValueError(f"must name each function by its dotted path, not as {value!r}.")
    return Import(value)


def _partner(source: Any) -> Any:
    if not str(source).endswith(".zip") and not _DOTTED_PATH.fullmatch(str(source)):
        raise ValueError(f"must give each agent a model's .zip or a function's dotted path, not {source!r}.")
    return source if source.endswith(".zip") else Import(source)


def _option(entry: dict[str, Any]) -> dict[str, Any]:
    functions = {"is_done", "can_start"} | (set() if str(entry.get("policy")).endswith(".zip") else {"policy"})
    return {key: _function(value) if key in functions and value is not None else value for key, value in entry.items()}


def _normalizer_settings(settings: dict[str, Any]) -> dict[str, Any]:
    types_ = {name: kind for name, kind in VecNormalize.__init__.__annotations__.items() if name != "venv"}
    for name in settings.keys() - types_.keys():
        raise ValueError(f"has no setting {name!r}. {nearest_hint(name, types_)}")
    return {
        name: value if isinstance(value, list) else interpret(name, value, types_[name]) for name, value in settings.items()
    }


def _expect(value: Any, kind: type, description: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"must be {description}, not {value!r}.")
    return value


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _convert(value: Any, annotation: Any) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    kinds = {typing.get_origin(member) or member for member in members}
    choices = [choice for member in members if typing.get_origin(member) is Literal for choice in typing.get_args(member)]
    word, number = str(value).lower(), _number(value)
    if type(None) in kinds and word in ("none", "null"):
        return None
    if bool in kinds and word in ("true", "false"):
        return word == "true"
    if int in kinds and number is not None and number.is_integer():
        return int(number)
    if float in kinds and number is not None:
        return number
    if abc.Callable in kinds and word.startswith("lin_") and (start := _number(word.removeprefix("lin_"))) is not None:
        return LinearSchedule(start, 0.0, 1.0)
    if tuple in kinds and isinstance(value, (list, tuple)):
        return tuple(value)
    if abc.Sequence in kinds and isinstance(value, (list, tuple)):
        return list(value)
    if kinds & {dict, abc.Mapping} and (isinstance(value, dict) or word.lstrip().startswith(("dict", "{"))):
        return _settings(_mapping(value))
    if type in kinds and isinstance(value, str):
        return _class(value)
    if value in choices or (str in kinds and isinstance(value, str)):
        return value
    raise ValueError(f"must be {_describe(kinds, choices)}, not {value!r}.")


def _describe(kinds: set[Any], choices: list[Any]) -> str:
    descriptions = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        abc.Callable: "a schedule such as lin_0.001",
        tuple: "a list",
        abc.Sequence: "a list",
        dict: "a mapping or 'dict(...)'",
        abc.Mapping: "a mapping or 'dict(...)'",
        type: "a class's name",
        str: "text",
    }
    return ", or ".join([*map(repr, choices), *(text for kind, text in descriptions.items() if kind in kinds)])


def _mapping(value: Any) -> dict[Any, Any]:
    return _expect(parse_value(value) if isinstance(value, str) else value, dict, "a mapping or 'dict(...)'")


def _class(name: str) -> Any:
    if (cls := allowed_class(name)) is not None:
        return cls
    if _DOTTED_PATH.fullmatch(name) and not name.startswith(("nn.", "th.", "optim.")):
        return Import(name)
    return _expect(parse_value(name), type, "a class's name")


def _settings(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Inside a mapping, read the keys that take classes, schedules or further settings."""
    settings = {}
    for key, value in mapping.items():
        if isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("dict(")):
            value = _settings(_mapping(value))
        elif isinstance(value, str) and key in CLASS_KEYS:
            value = _class(value)
        elif isinstance(value, str) and key == "policy":
            value = interpret(key, value, str)
        elif key == "learning_rate":
            value = interpret(key, value, float | abc.Callable)
        settings[key] = value
    return settings


def _imports(value: Any) -> list[Import]:
    imports = []
    for item in value if isinstance(value, list) else [] if value is None else [value]:
        path, kwargs = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, None)
        if not isinstance(path, str) or not _DOTTED_PATH.fullmatch(path):
            raise ValueError(f"must list dotted paths, each alone or with its arguments indented below it, not {item!r}.")
        imports.append(Import(path, _settings(_mapping(kwargs or {}))))
    return imports


def with_imports(value: Any) -> Any:
    """``value`` with every ``Import`` in it loaded."""
    if isinstance(value, dict):
        return {key: with_imports(item) for key, item in value.items()}
    return value.load() if isinstance(value, Import) else value
