"""What ``tune`` searches, as plain data. Error messages continue a sentence that starts with ``search_space``.

A space maps a setting's name to a list of choices, or to a range: ``{"low": ..., "high": ..., "log": ...}``.
A dotted name, such as ``policy_kwargs.net_arch``, reaches into a mapping.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.registry import entry_named
from sb3_ext.core.schedules import has_shape, schedule_from, with_peak
from sb3_ext.zoo.schema import interpret_for, key_types
from sb3_ext.zoo.values import parse_value, spell_value
from sb3_ext.zoo.yaml_file import plain

SEARCH_SPACE = "search_space"
LEAST_UPDATES = 8
"""``fitted`` narrows a space so that a trial has room for this many rollouts, target updates or warm-ups."""

Space = dict[str, Any]

_STEPS_OF_EACH_ENV = ("n_steps", "train_freq")
_STEPS_OF_ALL_ENVS = ("learning_starts", "target_update_interval")


def parse_dimension(name: Any, dimension: Any, algorithm: type, policy: Any = None) -> Any:
    """Validate one dimension: a list of choices, a range, or ``None``, which keeps the setting out of the search."""
    types = key_types(algorithm)
    key = str(name).partition(".")[0]
    del types["n_timesteps"]
    if key not in types:
        raise ValueError(f"cannot vary {name!r}. {nearest_hint(key, types)}")

    def interpreted(value: Any) -> Any:
        try:
            result = interpret_for(algorithm, key, with_setting({}, name, value)[key], policy)
        except (TypeError, ValueError) as error:
            raise ValueError(f"holds a bad value: {key} {error}") from None
        return result if name == key and isinstance(result, (int, float)) else value

    if dimension is None:
        return None
    if isinstance(dimension, list) and dimension:
        return [interpreted(choice) for choice in dimension]
    if not isinstance(dimension, dict) or not {"low", "high"} <= dimension.keys() <= {"low", "high", "log"}:
        raise ValueError(f"needs a list of choices, {{low: ..., high: ..., log: ...}} or null for {name}, not {dimension!r}.")
    low = interpreted(dimension["low"])
    high = interpreted(dimension["high"])
    log = dimension.get("log", False)
    if not all(type(bound) in (int, float) and math.isfinite(bound) for bound in (low, high)) or low > high:
        raise ValueError(f"needs two numbers for {name}, with low at most high, not {low!r} and {high!r}.")
    if not isinstance(log, bool) or (log and low <= 0):
        raise ValueError(f"needs log to be false for {name}, or true with low above 0.")
    return {"low": low, "high": high, "log": log}


def space_for(algo: str, algorithm: type, changes: Space, fixed: Collection[str] = ()) -> Space:
    """The algorithm's registered search space, with a config's ``changes``.

    :param fixed: Keys that are not searched. Registered dimensions below such a key, as in ``policy_kwargs.net_arch``, are
        dropped too.
    """
    space = {}
    for name, dimension in entry_named(algo).search_space.items():
        try:
            if name.partition(".")[0] not in fixed:
                space[name] = parse_dimension(name, plain(dimension), algorithm)
        except ValueError as error:
            raise ValueError(f"The registered search_space of {algo} {error}") from None
    return {name: dimension for name, dimension in (space | changes).items() if dimension is not None and name not in fixed}


def fitted(space: Space, budget: int, n_envs: int, episode_steps: int | None = None) -> Space:
    """``space`` without the rollout lengths and intervals that are too long for a trial of ``budget`` steps.

    :param episode_steps: The env's time limit, if it has one.
    """
    most_envs = space.get("n_envs", [n_envs])
    most_envs = most_envs["high"] if isinstance(most_envs, dict) else max(most_envs)
    limits = dict.fromkeys(_STEPS_OF_ALL_ENVS, max(budget // LEAST_UPDATES, 1))
    # Advantages cannot be normalised over a single step.
    limits |= dict.fromkeys(_STEPS_OF_EACH_ENV, max(budget // LEAST_UPDATES // most_envs, 2))
    if episode_steps is not None:  # ARS plays two episodes for each direction.
        limits |= dict.fromkeys(("n_delta", "n_top"), max(budget // LEAST_UPDATES // (2 * episode_steps), 1))
    return {name: _at_most(dimension, limits[name]) if name in limits else dimension for name, dimension in space.items()}


def _at_most(dimension: Any, limit: int) -> Any:
    if isinstance(dimension, dict):
        return {**dimension, "low": min(dimension["low"], limit), "high": min(dimension["high"], limit)}
    return [choice for choice in dimension if not isinstance(choice, int) or choice <= limit] or [limit]


def with_setting(config: Mapping[Any, Any], name: str, value: Any) -> dict[str, Any]:
    """A copy of a written config with one setting replaced. For a dotted name, the mapping's other entries stay."""
    key, dot, rest = name.partition(".")
    if not dot:
        return {**config, key: value}
    inner = config.get(key)
    if isinstance(inner, str) and inner.lstrip().startswith(("dict", "{")):
        return {**config, key: spell_value(with_setting(parse_value(inner), rest, value))}
    return {**config, key: with_setting(inner if isinstance(inner, dict) else {}, rest, value)}


def _in_shape_of(written: object, number: float) -> object:
    """The value to write for a sampled ``number``. If ``written`` is a schedule, it is rescaled to peak at that number."""
    if str(written).lower().startswith("lin_"):
        return f"lin_{number}"
    data: Any = parse_value(written) if isinstance(written, str) and written.lstrip().startswith(("dict", "{")) else written
    return with_peak(schedule_from(data), number) if has_shape(data) else number


def with_sample(start: Mapping[str, Any], sample: Mapping[str, Any], algorithm: type) -> dict[str, Any]:
    """The starting config with sampled settings. A schedule keeps its shape, and ``batch_size`` is at most one rollout."""
    config = dict(start)
    for name, value in sample.items():
        is_number = type(value) in (int, float)
        config = with_setting(config, name, _in_shape_of(start.get(name), value) if is_number else value)
    if "batch_size" in sample and "n_steps" in config and issubclass(algorithm, OnPolicyAlgorithm):
        n_rollouts = config.get("n_rollouts") or config.get("n_envs", 1)
        config["batch_size"] = min(sample["batch_size"], config["n_steps"] * n_rollouts)
    return config
