"""Converting sets of options, a user's or the built-in ones, to and from the form that model files store."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.algorithms.options.models import stored_form
from sb3_ext.algorithms.options.skills.base import Skills
from sb3_ext.algorithms.options.skills.fetch import FetchSkills
from sb3_ext.algorithms.options.skills.pick_and_place import PickAndPlaceSkills
from sb3_ext.algorithms.options.skills.push import PushSkills
from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.option import SKILLS_KEY, Option, names_skills, parse_options

FETCH = "fetch"
PRIMITIVE = "primitive"
_SKILLS: dict[str, type[Skills]] = {"pick_and_place": PickAndPlaceSkills, "push": PushSkills}
_BY_ENV_ID: dict[str, str | Skills] = {
    "FetchPickAndPlace": FETCH,
    "FetchPush": PushSkills(gripper=0, block=3),
    "PandaPickAndPlace(Dense)?-": PickAndPlaceSkills(gripper=0, block=7, fingers=[6], block_width=0.04),
}

StoredOptions = str | Mapping[str, Any]
"""The name of a built-in set, the name and arguments of skills, or a user's options. It refers to no class of this package."""


def stored_options(options: object, env_id: str, action_space: spaces.Space) -> StoredOptions:
    """Convert OptionA3C's ``options`` argument to its stored form. ``None`` selects the env's default options."""
    if options is None:
        options = _default_options(env_id, action_space)
    if isinstance(options, Skills):
        return _stored_skills(options)
    if isinstance(options, str) or names_skills(options):
        return options
    parsed = parse_options(options)
    return {name: {**vars(option), "policy": stored_form(name, option.policy)} for name, option in parsed.items()}


def _default_options(env_id: str, action_space: spaces.Space) -> str | Skills:
    if isinstance(action_space, spaces.Discrete):
        return PRIMITIVE
    for pattern, options in _BY_ENV_ID.items():
        if re.search(pattern, env_id):
            return options
    raise ValueError(
        "This env has no options of its own. Pass options={'name': Option(policy, is_done, max_steps), ...}, or for a robot "
        "arm PickAndPlaceSkills or PushSkills."
    )


def _stored_skills(skills: Skills) -> dict[str, object]:
    for name, cls in _SKILLS.items():
        if type(skills) is cls:
            return {SKILLS_KEY: name, **{key: np.asarray(value).tolist() for key, value in asdict(skills).items()}}
    raise TypeError(
        f"A model file cannot name the class {type(skills).__name__}. Pass options=skills.options(observation_space, "
        "action_space) and features=skills.features, which are saved as functions."
    )


def skills_in(options: StoredOptions) -> Skills | None:
    """The skills that stored options name, or ``None`` if they name no skills."""
    if options == FETCH:
        return FetchSkills()
    if not names_skills(options):
        return None
    arguments = dict(options)
    name = arguments.pop(SKILLS_KEY)
    if name not in _SKILLS:
        raise ValueError(f"There are no skills called {name!r}. {nearest_hint(name, _SKILLS)}")
    signature = inspect.signature(_SKILLS[name])
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(f"The skills {name!r} take {', '.join(signature.parameters)}: {error}.") from None
    return _SKILLS[name](**arguments)


def option_set(options: StoredOptions, observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Option]:
    """Build the options from their stored form."""
    skills = skills_in(options)
    if skills is not None:
        return skills.options(observation_space, action_space)
    if not isinstance(options, str):
        return parse_options(options)
    if options != PRIMITIVE:
        raise ValueError(f"There is no set of options called {options!r}. {nearest_hint(options, (FETCH, PRIMITIVE))}")
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"Only Discrete actions can be options themselves, but the env has {action_space}. Pass your own.")
    actions = range(action_space.start, action_space.start + action_space.n)
    return {str(action): Option(partial(_always, action), max_steps=1) for action in actions}


def _always(action: int, obs: object) -> int:
    return action
