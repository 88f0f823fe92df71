"""Lets a model continue in an env whose spaces differ from its own only in their bounds."""

import warnings

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

_CONSEQUENCES = {
    "observation_space": "The model takes the env's.",
    "action_space": "The model takes the env's, so its actions are clipped or scaled differently.",
}


def differ_only_in_bounds(first: spaces.Space, second: spaces.Space) -> bool:
    """Whether two spaces are unequal, but one network serves both. Floats may be of either width."""
    return first != second and _have_one_layout(first, second)


def _have_one_layout(first: spaces.Space, second: spaces.Space) -> bool:
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        return first.keys() == second.keys() and all(_have_one_layout(first[key], second[key]) for key in first)
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box)):
        return first == second
    is_same_kind = np.dtype(first.dtype).kind == np.dtype(second.dtype).kind
    return first.shape == second.shape and is_same_kind and is_image_space(first) == is_image_space(second)


def adopted_spaces(own: dict[str, spaces.Space], env: object) -> dict[str, spaces.Space]:
    """By attribute name, the spaces of ``env`` that differ from ``own`` only in their bounds. Each causes a warning."""
    adopted = {}
    for name, space in own.items():
        offered = getattr(env, name)
        is_usable = name == "observation_space" or not isinstance(offered, spaces.Box) or offered.is_bounded()
        if is_usable and differ_only_in_bounds(space, offered):
            adopted[name] = _in_order_of(space, offered)
            warnings.warn(
                f"The model's {name} is {space}, and the env's is {offered}, with other bounds. {_CONSEQUENCES[name]}",
                stacklevel=1,
            )
    return adopted


def _in_order_of(own: spaces.Space, offered: spaces.Space) -> spaces.Space:
    """``offered`` with a Dict's keys in the order of ``own``, which is the order of the network's inputs."""
    if isinstance(own, spaces.Dict) and isinstance(offered, spaces.Dict):
        return spaces.Dict([(key, offered[key]) for key in own])
    return offered
