"""Agents bound to an environment's spaces: observations are divided among them, and their actions are joined."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.spaces.agents import Agents, parse_agents
from sb3_ext.spaces.parts import Part, all_entries, select


class Split:
    """A checked division of an environment among agents.

    :param n_frames: How many frames a flat observation stacks.
    """

    def __init__(self, agents: Agents, observation_space: spaces.Space, action_space: spaces.Space, n_frames: int = 1) -> None:
        self.specs = parse_agents(agents)
        self._action_space = action_space
        self.observations = self._select("obs", observation_space, n_frames)
        self.actions = self._select("action", action_space)
        self._check_ownership()
        self._action_parts = list(self.actions.values())
        self._is_dict = isinstance(action_space, spaces.Dict)
        self.is_undivided = type(self._action_parts[0]) is Part

    def _select(self, field: str, space: spaces.Space, n_frames: int = 1) -> dict[str, Part]:
        parts = {}
        for name, spec in self.specs.items():
            selection = getattr(spec, field)
            try:
                parts[name] = select(space, selection, is_action=field == "action", n_frames=n_frames)
            except ValueError as error:
                raise ValueError(f"Agent {name!r}: {field}={selection!r} {error}") from None
        return parts

    def _check_ownership(self) -> None:
        owners: dict[Any, str] = {}
        for name, part in self.actions.items():
            for entry in part.entries:
                if owners.setdefault(entry, name) != name:
                    raise ValueError(
                        f"Action {entry!r} belongs to both {owners[entry]!r} and {name!r}. "
                        "Every action needs exactly one agent: remove it from one of them."
                    )
        unowned = [entry for entry in all_entries(self._action_space) if entry not in owners]
        if unowned:
            raise ValueError(
                f"Actions {unowned} belong to no agent. "
                f"Every action needs exactly one agent: add them to the `action` of one of {list(self.specs)}."
            )

    def join(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """A batch of joint actions from each agent's batch. Dict actions come as an array of dicts, one for each env."""
        if self.is_undivided:
            return actions[0]
        n_envs = len(actions[0])
        space = self._action_space
        joint: Any = {} if self._is_dict else np.empty((n_envs, *space.shape), space.dtype)  # type: ignore[misc]
        for index, part in enumerate(self._action_parts):
            part.put(joint, actions[index])
        if self._is_dict:
            return np.array([{key: batch[env] for key, batch in joint.items()} for env in range(n_envs)], dtype=object)
        return joint

    def describe(self) -> str:
        """A line for each agent: what it sees, controls and earns."""
        return "\n".join(
            f"Agent {name!r} sees {_describe(self.observations[name])}, controls {_describe(self.actions[name])}, "
            f"and earns {'the shared reward' if spec.reward is None else f'info[{spec.reward!r}]'}"
            for name, spec in self.specs.items()
        )


def _describe(part: Part) -> str:
    space = part.space
    if isinstance(space, spaces.Dict):
        return f"{part} (Dict)"
    return f"{part} (Box of shape {space.shape})" if isinstance(space, spaces.Box) else f"{part} ({space})"
