"""Which agents share a policy."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from gymnasium import spaces

from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.multiagent.views import View, layout_of

SharedWeights = bool | Mapping[str, str | Sequence[str]] | None
"""``True`` for one group of all agents, or a dict from each group's name to its agents' names or glob patterns."""
Groups = Mapping[str, Sequence[str]]
EVERYONE = "all"
"""The name of the group of ``shared_weights=True``."""


def plain_groups(shared_weights: SharedWeights) -> SharedWeights:
    """``shared_weights`` in types that survive a round trip through JSON."""
    if not isinstance(shared_weights, Mapping):
        return shared_weights or None
    return {group: names if isinstance(names, str) else list(names) for group, names in shared_weights.items()} or None


def _patterns_of(shared_weights: SharedWeights) -> Groups:
    groups = {EVERYONE: "*"} if shared_weights is True else shared_weights or {}
    are_listed = isinstance(groups, Mapping) and all(isinstance(each, (str, list, tuple)) and each for each in groups.values())
    if not are_listed:
        raise TypeError(
            "shared_weights must be True, or map names to lists of agents or to patterns, as in {'team': 'agent_*'}, "
            f"not {groups!r}."
        )
    return {str(group): [names] if isinstance(names, str) else names for group, names in groups.items()}


def _matching(pattern: str, agents: Sequence[str]) -> list[str]:
    """The agents that match a glob pattern. An agent's exact name is never read as a pattern."""
    return [pattern] if pattern in agents else [name for name in agents if fnmatchcase(name, str(pattern))]


def groups_matching(shared_weights: SharedWeights, agent: str) -> list[str]:
    """The groups with a name or a pattern that matches ``agent``."""
    return [group for group, names in _patterns_of(shared_weights).items() if any(_matching(name, [agent]) for name in names)]


def groups_of(shared_weights: SharedWeights, agents: list[str]) -> dict[str, list[str]]:
    """Every policy's name and its agents, in the agents' order. An agent in no group has a policy under its own name."""
    group_of: dict[str, str] = {}
    for group, patterns in _patterns_of(shared_weights).items():
        for pattern in patterns:
            names = _matching(pattern, agents)
            if not names:
                raise ValueError(f"The group {group!r} names the unknown agent {pattern!r}. {nearest_hint(pattern, agents)}")
            for name in names:
                if name in group_of:
                    raise ValueError(
                        f"Agent {name!r} is listed twice, in {group_of[name]!r} and {group!r}. Remove one of them."
                    )
                group_of[name] = group
        if group in agents and group_of.get(group) != group:
            raise ValueError(f"The group {group!r} has the name of an agent outside it. Rename the group.")
    result: dict[str, list[str]] = {}
    for name in agents:
        result.setdefault(group_of.get(name, name), []).append(name)
    return result


def names_in(groups: Groups) -> list[str]:
    """The names of all agents, followed by the names of the groups."""
    return list(dict.fromkeys([*(name for names in groups.values() for name in names), *groups]))


def agents_named(name: object, groups: Groups) -> list[str]:
    """The agent of this name, or else the agents of the group."""
    if any(name in names for names in groups.values()):
        return [str(name)]
    if isinstance(name, str) and name in groups:
        return list(groups[name])
    raise InputError(f"There is no agent {name!r}, and no such group. {nearest_hint(name, names_in(groups))}")


def _comparable(arguments: dict[str, Any]) -> dict[str, Any]:
    return {**arguments, "lr_schedule": [arguments["lr_schedule"](progress) for progress in (1.0, 0.5, 0.0)]}


def unlike_settings_error(group: str, first: str, other: str) -> ValueError:
    """The error for two agents of a group whose ``agent_kwargs`` differ."""
    return ValueError(f"The group {group!r} has one policy, so {first!r} and {other!r} need the same agent_kwargs.")


def check_alike(group: str, agents: Mapping[str, tuple[View, spaces.Space, dict[str, Any]]]) -> None:
    """Check that one policy can serve ``agents``, each given with its view, its actions and its policy's arguments."""
    (first, (view, actions, arguments)), *others = agents.items()
    for name, (other_view, other_actions, other_arguments) in others:
        if (layout_of(view.space), actions) != (layout_of(other_view.space), other_actions):
            raise ValueError(
                f"The group {group!r} cannot share weights: {first!r} sees {view.space} and controls {actions}, but "
                f"{name!r} sees {other_view.space} and controls {other_actions}. Group only agents with like spaces."
            )
        if _comparable(arguments) != _comparable(other_arguments) or view.horizon != other_view.horizon:
            raise unlike_settings_error(group, first, name)
