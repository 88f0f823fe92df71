"""Sets of options: a user's own, or one of ours under a name that model files store."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gymnasium import spaces

from sb3_ext.algorithms.options import fetch_kit
from sb3_ext.algorithms.options.models import stored_form
from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.option import Option, parse_options

FETCH, PRIMITIVE = "fetch", "primitive"


def stored_options(options: Any, env_id: str, action_space: spaces.Space) -> str | dict[str, dict[str, Any]]:
    """A set's name, or a user's options in a form that holds no class of ours."""
    if isinstance(options, str):
        return options
    if options is not None:
        parsed = parse_options(options)
        return {name: {**vars(option), "policy": stored_form(name, option.policy)} for name, option in parsed.items()}
    if "FetchPickAndPlace" in env_id:
        return FETCH
    if isinstance(action_space, spaces.Discrete):
        return PRIMITIVE
    raise ValueError("This env has no options of its own. Pass options={'name': Option(policy, is_done, max_steps), ...}.")


def option_set(
    options: str | Mapping[str, Any], observation_space: spaces.Space, action_space: spaces.Space
) -> tuple[dict[str, Option], Callable[[Any], Any] | None]:
    """The options that ``stored_options`` stand for, and the features that come with them, if any."""
    if not isinstance(options, str):
        return parse_options(options), None
    if options == FETCH:
        return fetch_kit.options(observation_space, action_space), fetch_kit.features
    if options != PRIMITIVE:
        raise ValueError(f"There is no set of options called {options!r}. {nearest_hint(options, (FETCH, PRIMITIVE))}")
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"Only Discrete actions can be options themselves, but the env has {action_space}. Pass your own.")
    actions = range(action_space.start, action_space.start + action_space.n)
    return {str(action): Option(partial(_always, action), max_steps=1) for action in actions}, None


def _always(action: int, obs: Any) -> int:
    return action
