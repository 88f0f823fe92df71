"""Each agent's action masks, from its own observation or from the masks of the joint action."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.masks import MASK_KEY, MaskLayout, choice_counts, has_mask_entry
from sb3_ext.spaces.split import Split

JointMasks = ArrayLike | Mapping[str, ArrayLike]
"""The masks of the joint action, or a dict of masks keyed by agent or by entry of a Dict action."""


class TeamMasks:
    """Finds and checks each agent's action masks. ``layouts`` has an entry for each agent with discrete actions."""

    def __init__(self, split: Split, action_space: spaces.Space) -> None:
        self._split = split
        self._action_space = action_space
        self.layouts = {
            name: MaskLayout(part.space, f"agent {name!r}")
            for name, part in split.actions.items()
            if choice_counts(part.space)
        }
        self._observing = [name for name in self.layouts if has_mask_entry(split.observations[name].space)]
        self.unobserved = [name for name in self.layouts if name not in self._observing]
        """The agents whose masks can only come from outside their observations."""

    @cached_property
    def _joint_layout(self) -> MaskLayout:
        return MaskLayout(self._action_space, "the team")

    def check_observations(self, n_frames: int) -> None:
        """Raise if a mask in an agent's observation does not fit its actions, or if no agent has discrete actions."""
        for name, part in self._split.observations.items():
            if has_mask_entry(part.space) or not self.layouts:
                MaskLayout(self._split.actions[name].space, f"agent {name!r}").check_entry(part.space, n_frames)

    @property
    def are_any_observed(self) -> bool:
        """Whether some agent's observation holds its mask."""
        return bool(self._observing)

    def in_observation(self, name: str, obs: Observations) -> np.ndarray | None:
        """An agent's unchecked masks in a batch of joint observations, if they are there."""
        if name not in self._observing:
            return None
        return self.layouts[name].in_observation(self._split.observations[name].take(obs)[MASK_KEY])

    def of_team(self, obs: Observations, given: JointMasks | None, acting: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The checked masks of every agent with discrete actions."""
        return {name: self.of_agent(name, obs, given, acting.get(name)) for name in self.layouts}

    def acting_by_observation(self, obs: Observations) -> dict[str, np.ndarray]:
        """Infer where each agent acts without the env's ``info``: an agent that does not act observes a mask of zeros."""
        return {name: np.any(self.in_observation(name, obs), axis=1) for name in self._observing}

    def of_agent(self, name: str, obs: Observations, given: JointMasks | None, acting: np.ndarray | None) -> np.ndarray:
        """An agent's checked masks: from ``given``, or else from its observation. With neither, every action is legal."""
        layout = self.layouts[name]
        n_rows = count_rows(obs)
        masks = None if given is None else self._share_of(name, given, n_rows)
        if masks is None:
            masks = self.in_observation(name, obs)
        return np.ones((n_rows, layout.size), bool) if masks is None else layout.checked(masks, n_rows, acting)

    def _share_of(self, name: str, given: JointMasks, n_rows: int) -> ArrayLike | None:
        part = self._split.actions[name]
        if not isinstance(given, Mapping):
            flags = self._joint_layout.shaped(given, n_rows)
            if self._split.is_undivided:
                return flags
            bounds = np.cumsum([0, *choice_counts(self._action_space)])
            return np.hstack([flags[:, bounds[index] : bounds[index + 1]] for index in part.entries])
        if name in given:
            return given[name]
        if given.keys().isdisjoint(part.entries):
            return None
        members: Any = self._action_space
        everything = {key: np.ones((n_rows, sum(choice_counts(members[key]))), bool) for key in part.entries}
        return np.hstack([np.reshape(given.get(key, everything[key]), (n_rows, -1)) for key in part.entries])
