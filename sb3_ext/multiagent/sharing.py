"""Which agents share a policy."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from sb3_ext.core.errors import nearest_hint
from sb3_ext.multiagent.views import View, layout_of


def groups_of(shared_weights: Mapping[str, Sequence[str]] | None, agents: list[str]) -> dict[str, list[str]]:
    """Every policy's name and its agents, in the agents' order. An agent in no group has a policy under its own name."""
    groups = shared_weights or {}
    if not isinstance(groups, Mapping) or not all(isinstance(names, (list, tuple)) and names for names in groups.values()):
        raise TypeError(f"shared_weights must map names to lists of agents, as in {{'all': {agents}}}, not {groups!r}.")
    group_of: dict[str, str] = {}
    for group, names in groups.items():
        if group in agents and group not in names:
            raise ValueError(f"The group {group!r} has the name of an agent outside it. Rename the group.")
        for name in names:
            if name not in agents:
                raise ValueError(f"The group {group!r} names the unknown agent {name!r}. {nearest_hint(name, agents)}")
            if name in group_of:
                raise ValueError(f"Agent {name!r} is listed twice, in {group_of[name]!r} and {group!r}. Remove one of them.")
            group_of[name] = str(group)
    result: dict[str, list[str]] = {}
    for name in agents:
        result.setdefault(group_of.get(name, name), []).append(name)
    return result


def _comparable(arguments: dict[str, Any]) -> dict[str, Any]:
    return {**arguments, "lr_schedule": [arguments["lr_schedule"](progress) for progress in (1.0, 0.5, 0.0)]}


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
            raise ValueError(f"The group {group!r} has one policy, so {first!r} and {name!r} need the same agent_kwargs.")
