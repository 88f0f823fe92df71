"""What an agent's policy reads: its part of the observation, through the env's statistics or its own, and perhaps the time."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.multiagent.scaling import Scaling
from sb3_ext.spaces.extra_inputs import space_with, with_extra
from sb3_ext.spaces.parts import Part
from sb3_ext.spaces.policy_spaces import ObservationAdapter

_TIME = "_time"


class JointObservation(NamedTuple):
    """A batch of joint observations, with what else a view may need.

    :param raw: The same before the normaliser, if any view reads that.
    :param steps: How many steps each one's episode has taken, ``(batch,)``.
    :param central: What central critics read, ``(batch, n)``.
    :param masks: By agent, its action masks, if it has any.
    :param acting: By agent, the rows in which its action counts, unless that is all.
    """

    obs: Any
    raw: Any
    steps: np.ndarray
    central: np.ndarray | None = None
    masks: Mapping[str, np.ndarray] = MappingProxyType({})
    acting: Mapping[str, np.ndarray] = MappingProxyType({})


class View:
    """``space`` is the space of what ``take`` gives.

    :param horizon: Add the share of this many steps that the episode has left.
    :param scaling: Read raw observations through this, instead of normalised ones.
    """

    def __init__(self, part: Part, horizon: int | None = None, scaling: Scaling | None = None) -> None:
        self.part, self.horizon, self.scaling = part, horizon, scaling
        self._adapter = ObservationAdapter(part.space)
        self.space = own = self._adapter.space
        self._appends = isinstance(own, spaces.Box) and len(own.shape) == 1
        if horizon is not None and isinstance(own, spaces.Box) and self._appends:
            low, high = np.append(own.low, 0), np.append(own.high, 1)
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        elif horizon is not None:
            self.space = space_with(own, _TIME, spaces.Box(0, 1, (1,)))

    def own_obs(self, joint: JointObservation) -> Any:
        """The agent's part of a batch, in the env's own space."""
        return self.part.take(joint.obs) if self.scaling is None else self.scaling.apply(self.part.take(joint.raw))

    def take(self, joint: JointObservation) -> Any:
        """The policy's batch of observations."""
        return self.for_policy(self.own_obs(joint), joint.steps)

    def for_policy(self, obs: Any, steps: np.ndarray) -> Any:
        """The same from what ``own_obs`` gave, and the steps that each row's episode has taken."""
        if self._adapter.is_needed:
            obs = self._adapter.to_policy(obs)
        if self.horizon is None:
            return obs
        time_left = np.maximum(1 - steps / self.horizon, 0)[:, None]
        if self._appends:
            return np.concatenate([obs, time_left], axis=1, dtype=np.float32)
        return with_extra(obs, _TIME, time_left.astype(np.float32))


def layout_of(space: spaces.Space) -> Any:
    """What a network needs to be the same in two observation spaces. The bounds of a Box are not part of it."""
    if isinstance(space, spaces.Dict):
        return [(key, layout_of(member)) for key, member in space.spaces.items()]
    return space.shape if isinstance(space, spaces.Box) else space
