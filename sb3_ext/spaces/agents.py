"""What an agent sees, controls and earns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import numpy as np

from sb3_ext.core.errors import nearest_hint

Selection = slice | str | Sequence[int] | Sequence[str] | Mapping[str, str]
EVERYTHING = ":"


@dataclass(frozen=True)
class AgentSpec:
    """Which observations one agent of a team sees, which actions it controls, and which reward it earns.

    :param obs: The agent's observation. In a flat space: a slice, a ``"start:stop"`` string or a list of indices. In a Dict
        space: one key (it sees that entry), a list of keys (it sees a Dict), or ``{own_key: key}`` to rename them.
        ``":"`` is the whole of any space. Agents' observations may overlap.
    :param action: The agent's actions, in the same forms. Every action belongs to exactly one agent.
    :param reward: The ``info`` key that holds its reward, or ``None`` for the env's shared reward.
    """

    obs: Selection
    action: Selection
    reward: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "obs", plain_selection(self.obs, "obs"))
        object.__setattr__(self, "action", plain_selection(self.action, "action"))
        if self.reward is not None and not isinstance(self.reward, str):
            raise TypeError(f"reward must name a key of `info`, or be None for the shared reward, not {self.reward!r}.")


Agents = Mapping[str, AgentSpec | Mapping[str, Any]]


def _is_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def plain_selection(selection: Any, field: str) -> Selection:
    """``selection`` in types that survive JSON and YAML. ``field`` names it in errors."""
    if isinstance(selection, str):
        return selection
    if isinstance(selection, slice):
        bounds = (selection.start, selection.stop, selection.step)
        if all(bound is None or _is_index(bound) for bound in bounds):
            return ":".join("" if bound is None else str(bound) for bound in bounds).removesuffix(":")
    elif isinstance(selection, Mapping):
        if all(isinstance(key, str) for pair in selection.items() for key in pair):
            return dict(selection)
    elif isinstance(selection, (Sequence, np.ndarray)):
        if all(map(_is_index, selection)):
            return [int(index) for index in selection]
        if all(isinstance(key, str) for key in selection):
            return [str(key) for key in selection]
    raise TypeError(
        f"{field} must be a slice, a 'start:stop' string, a list of indices, or keys of a Dict space, not {selection!r}."
    )


def parse_slice(text: str) -> slice | None:
    """The slice that ``text`` spells, such as ``"0:4"``, or ``None`` if it is not one."""
    match = re.fullmatch(r"(-?\d+)?:(-?\d+)?(?::(-?0*[1-9]\d*)?)?", text.replace(" ", ""))
    return None if match is None else slice(*(None if bound is None else int(bound) for bound in match.groups()))


def parse_agents(agents: Agents) -> dict[str, AgentSpec]:
    """Check the form of ``agents``, and turn its dicts into specs."""
    example = "{'robot': {'obs': '0:4', 'action': '0:2'}, 'human': {'obs': '4:8', 'action': '2:4'}}"
    if not isinstance(agents, Mapping):
        raise TypeError(f"agents must map names to specs, as in {example}, but is {agents!r}.")
    if not agents:
        raise ValueError(f"agents is empty. Name them, as in {example}, or pass None to use the env's own split.")
    return {name: _parse_agent(name, spec) for name, spec in agents.items()}


def _parse_agent(name: object, spec: object) -> AgentSpec:
    if not isinstance(name, str) or not name:
        raise TypeError(f"An agent's name must be a non-empty string, not {name!r}.")
    if isinstance(spec, AgentSpec):
        return spec
    if not isinstance(spec, Mapping):
        raise TypeError(f"Agent {name!r} must be an AgentSpec, or a dict with 'obs' and 'action', not {spec!r}.")
    valid_keys = [field.name for field in fields(AgentSpec)]
    for key in spec:
        if key not in valid_keys:
            raise ValueError(
                f"Agent {name!r} has the unknown key {key!r}. {nearest_hint(key, valid_keys)} "
                "Networks and learning rates go in agent_kwargs."
            )
    for key in ("obs", "action"):
        if key not in spec:
            raise ValueError(f"Agent {name!r} has no {key!r}. Give it a slice such as '0:4', indices or keys.")
    try:
        return AgentSpec(**spec)
    except TypeError as error:
        raise TypeError(f"Agent {name!r}: {error}") from None
