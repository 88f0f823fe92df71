"""Which keys a config may hold, and what each value means. Error messages continue a sentence that names the key."""

import math
import pkgutil
import re
import types
import typing
from collections import abc
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.callbacks.curriculum import Levels, parse_course
from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.option import names_skills
from sb3_ext.core.ranges import CONFIG_RANGES, Range
from sb3_ext.core.registry import adjustable_of, algorithm_name, entry_of, why_constant
from sb3_ext.core.schedules import Schedule, ScheduleFunction, extremes_of, has_shape, schedule_from
from sb3_ext.core.signatures import arguments_of
from sb3_ext.multiagent.outside_agents import RANDOM
from sb3_ext.multiagent.pools import PartnerPool
from sb3_ext.nn.policies.layer_norm import NORMED_POLICIES
from sb3_ext.spaces.agents import parse_agents
from sb3_ext.training.algorithm import Algorithm
from sb3_ext.zoo.run_trust import check_is_own_code, check_may_import
from sb3_ext.zoo.values import CLASS_KEYS, allowed_class, parse_value


@dataclass(frozen=True)
class Import:
    """A class or function named by its dotted path, with arguments. Nothing is imported until a run is built."""

    path: str
    kwargs: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Any:
        """Import the class or function, which runs its module."""
        check_may_import(self.path)
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"Cannot import {self.path} ({error}). Check the path, and that it is installed.") from error
        check_is_own_code(self.path, found)
        return found


# RL Zoo's keys that describe the run and its env. The rest go to the algorithm's constructor.
RUN_KEYS: dict[str, Any] = {
    "n_timesteps": int,
    "n_envs": int,
    "normalize": bool | dict,
    "frame_stack": int | None,
    "env_kwargs": dict | None,
    "monitor_kwargs": dict | None,
    "pettingzoo_wrapper": Import,
    "env_wrapper": Import,
    "vec_env_wrapper": Import,
    "callback": Import,
    "curriculum": dict | None,
    "score": str | None,
    "opponent": str | None,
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
    noise = NOISE_KEYS if "action_noise" in arguments else {}
    kinds = RUN_KEYS | noise | {name: kind for name, kind in arguments.items() if name not in _SET_BY_FLAGS}
    for name in kinds.keys() & (*(() if entry is None else entry.schedules), *adjustable_of(algorithm)):
        kinds[name] = typing.Union[kinds[name], abc.Callable]  # noqa: UP007
    return kinds


def interpret_for(algorithm: Any, key: str, value: Any, policy: Any) -> Any:
    """``interpret`` a key with the type and the range that ``algorithm`` gives it.

    :param policy: The config's policy. ``policy_kwargs`` is checked against its arguments, unless it is a dotted path.
    """
    annotation = key_types(algorithm)[key]
    own_range = _registered_range(algorithm, key)
    if _is_schedule(value) and _is_scalar(annotation) and why_constant(algorithm, key):
        raise ValueError(why_constant(algorithm, key))
    if key == "normalize" and isinstance(value, dict):
        _refuse_inner_schedules(algorithm, value)
    value = interpret(key, value, annotation, own_range)
    if isinstance(value, LinearSchedule) and key in adjustable_of(algorithm) and own_range is not None and 0 not in own_range:
        raise ValueError(f"must stay {own_range}, but lin_ ends at 0. Write {{linear: [{value.start}, END]}}.")
    if isinstance(value, dict) and key.endswith("_kwargs") and key not in RUN_KEYS:
        _refuse_inner_schedules(algorithm, value)
    aliases = algorithm.policy_aliases
    if key == "policy" and isinstance(value, str) and value not in aliases:
        recurrent = value.replace("Policy", "LstmPolicy")
        if recurrent not in aliases:  # RL Zoo says MlpPolicy for RecurrentPPO.
            raise ValueError(f"{value!r} is unknown. {nearest_hint(value, aliases)}")
        return recurrent
    if key == "policy_kwargs" and value and (policy is None or (isinstance(policy, str) and policy in aliases)):
        classes = aliases.values() if policy is None else [aliases[policy]]
        if issubclass(algorithm, Algorithm):
            classes = [*classes, *(NORMED_POLICIES[cls] for cls in classes if cls in NORMED_POLICIES)]
        names = {name for cls in classes for name in arguments_of(cls)} - {"self", "observation_space", "action_space"}
        for name in value:
            if name not in names:
                raise ValueError(f"has no setting {name!r}. {nearest_hint(name, names)}")
    return value


def _kinds_of(annotation: Any) -> set[Any]:
    return {typing.get_origin(member) or member for member in _members_of(annotation)}


def _members_of(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _is_scalar(annotation: Any) -> bool:
    kinds = _kinds_of(annotation)
    return not kinds.isdisjoint((bool, int, float)) and kinds.isdisjoint((dict, abc.Mapping))


def _is_mapping(value: object) -> bool:
    return isinstance(value, dict) or str(value).lower().lstrip().startswith(("dict", "{"))


def _linear_start(value: object) -> float | None:
    """The initial value of RL Zoo's linear schedule, such as ``lin_0.001``, or ``None`` for any other value."""
    word = str(value).lower()
    return _number(word.removeprefix("lin_")) if word.startswith("lin_") else None


def _is_schedule(value: object) -> bool:
    return isinstance(value, Schedule) or has_shape(value) or _linear_start(value) is not None


def _refuse_inner_schedules(algorithm: type, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if _is_schedule(value) and not str(name).endswith("kwargs"):
            raise ValueError(f"holds {name}, and its entries {why_constant(algorithm, '')}")


def _schedule(value: Any) -> Schedule:
    try:
        return schedule_from(_mapping(value))
    except ValueError as error:
        raise ValueError(f"has a bad schedule. {error}") from None


def _curriculum(courses: dict[Any, Any]) -> dict[str, ScheduleFunction | Levels]:
    parsed = {}
    for name, course in courses.items():
        start = _linear_start(course)
        try:
            parsed[name] = parse_course(name, course if start is None else {"linear": [start, 0.0]})
        except ValueError as error:
            raise ValueError(f"has a mistake. {error}") from None
    return parsed


def _registered_range(algorithm: type, key: str) -> Range | None:
    entry = entry_of(algorithm)
    if entry is None or (algorithm_name(algorithm)[1] and entry.own is not None):
        return None  # The entry's ranges are for our class, but this is SB3's.
    return entry.ranges.get(key)


def interpret(key: str, value: Any, annotation: Any, own_range: Range | None = None) -> Any:
    """The Python value that a config's ``value`` stands for, checked against the type and the ranges of its key."""
    if annotation is Import:
        return _imports(value)
    if key == "policy":
        return Import(value) if _DOTTED_PATH.fullmatch(_expect(value, str, "a policy's name or dotted path")) else value
    if key == "features" and value is not None:
        return _function(value)
    if key == "options" and isinstance(value, dict):
        if names_skills(value):
            return value
        return {name: _option(_mapping(entry)) for name, entry in value.items()}
    if key == "partners" and value is not None:
        return {name: _partner(source) for name, source in _mapping(value).items()}
    if key == "opponent":
        return None if str(value).lower() in ("none", "null") else _partner(value)
    if key == "agents" and value is not None:
        return parse_agents(_mapping(value))
    if key == "curriculum" and _is_mapping(value):
        return _curriculum(_mapping(value))
    result = _convert(value, annotation)
    if key == "normalize" and isinstance(result, dict):
        return _normalizer_settings(result)
    for number in _numbers_in(result):
        _check_range(number, value, CONFIG_RANGES.get(key, Range(-math.inf)))
        if own_range is not None:
            _check_range(number, value, own_range)
    return result


def _numbers_in(value: object) -> tuple[float, ...]:
    if isinstance(value, Schedule):
        return extremes_of(value)
    if isinstance(value, LinearSchedule):
        return (value.start,)
    return (value,) if isinstance(value, (int, float)) else ()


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
    if isinstance(source, list):
        return list(map(_one_partner, source))
    if not isinstance(source, dict):
        return _one_partner(source)
    names = [each.name for each in fields(PartnerPool)]
    for name in source.keys() - set(names):
        raise ValueError(f"has a pool with the unknown setting {name!r}. {nearest_hint(name, names)}")
    if not isinstance(source.get("members"), list):
        raise ValueError(f"has a pool without a list under members: {source!r}.")
    try:
        return PartnerPool(**{**source, "members": _partner(source["members"])})
    except (TypeError, ValueError) as error:
        raise ValueError(f"has a bad pool. {error}") from None


def _one_partner(source: Any) -> Any:
    if source == RANDOM or str(source).endswith(".zip"):
        return source
    if not _DOTTED_PATH.fullmatch(str(source)):
        raise ValueError(f"must give each agent a model's .zip or a function's dotted path, or random, not {source!r}.")
    return Import(source)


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
    members = _members_of(annotation)
    kinds = _kinds_of(annotation)
    choices = [choice for member in members if typing.get_origin(member) is Literal for choice in typing.get_args(member)]
    word = str(value).lower()
    number = _number(value)
    if type(None) in kinds and word in ("none", "null"):
        return None
    if bool in kinds and word in ("true", "false"):
        return word == "true"
    if int in kinds and number is not None and number.is_integer():
        return int(number)
    if float in kinds and number is not None:
        return number
    if abc.Callable in kinds and callable(value):  # Passed from Python, since YAML cannot hold a function.
        return value
    start = _linear_start(value)
    if abc.Callable in kinds and start is not None:
        return LinearSchedule(start, 0.0, 1.0)
    if abc.Callable in kinds and (has_shape(value) or (_is_mapping(value) and _is_scalar(annotation))):
        return _schedule(value)
    if tuple in kinds and isinstance(value, (list, tuple)):
        return tuple(value)
    if abc.Sequence in kinds and isinstance(value, (list, tuple)):
        return list(value)
    if kinds & {dict, abc.Mapping} and _is_mapping(value):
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
    """Interpret the entries of a nested mapping that take classes, schedules or further mappings."""
    settings = {}
    for key, value in mapping.items():
        if key == "learning_rate" and has_shape(value):
            value = interpret(key, value, float | abc.Callable)
        elif isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("dict(")):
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


def with_partners(source: Any) -> Any:
    """``with_imports`` for a partner, a list of partners or a ``PartnerPool``."""
    if isinstance(source, PartnerPool):
        return replace(source, members=with_partners(source.members))
    return list(map(with_imports, source)) if isinstance(source, list) else with_imports(source)
