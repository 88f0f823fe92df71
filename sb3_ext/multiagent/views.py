"""The input of an agent's policy: its part of the observation, normalised, and optionally its id and the time left."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.multiagent.scaling import Scaling
from sb3_ext.spaces.extra_inputs import space_with, with_extra
from sb3_ext.spaces.parts import Part
from sb3_ext.spaces.policy_spaces import ObservationAdapter

TIME_KEY = "_time"
IDENTITY_KEY = "_agent_id"


class JointObservation(NamedTuple):
    """A batch of joint observations, with everything else that a view may need.

    :param raw: The observations before normalisation, if any view reads them.
    :param steps: The number of steps so far in each row's episode, ``(batch,)``.
    :param central: For central critics, each row's index in the ``CentralTable``, ``(batch, 1)``.
    :param masks: The action masks of each agent that has any.
    :param acting: For each agent, the rows in which its action counts. An agent without an entry acts in every row.
    """

    obs: Any
    raw: Any
    steps: np.ndarray
    central: np.ndarray | None = None
    masks: Mapping[str, np.ndarray] = MappingProxyType({})
    acting: Mapping[str, np.ndarray] = MappingProxyType({})


class View:
    """Builds one agent's policy input from a joint observation. ``space`` is the space of that input.

    :param horizon: If given, append the time left, ``max(1 - steps / horizon, 0)``.
    :param scaling: If given, normalise the raw observations with it, instead of reading the env's normalised ones.
    :param identity: If given, append this vector, which tells the agent apart from the others of its group.
    """

    def __init__(
        self, part: Part, horizon: int | None = None, scaling: Scaling | None = None, identity: np.ndarray | None = None
    ) -> None:
        self.part = part
        self.horizon = horizon
        self.scaling = scaling
        self.identity = identity
        self._adapter = ObservationAdapter(part.space)
        self.space = self._adapter.space
        self._appends = isinstance(self.space, spaces.Box) and len(self.space.shape) == 1
        if identity is not None:
            self._widen(IDENTITY_KEY, len(identity))
        if horizon is not None:
            self._widen(TIME_KEY, 1)

    def _widen(self, key: str, size: int) -> None:
        if isinstance(self.space, spaces.Box) and self._appends:
            low = np.append(self.space.low, np.zeros(size))
            high = np.append(self.space.high, np.ones(size))
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        else:
            self.space = space_with(self.space, key, spaces.Box(0, 1, (size,)))

    def _widened(self, obs: Any, key: str, extra: np.ndarray) -> Any:
        if self._appends:
            return np.concatenate([obs, extra], axis=1, dtype=np.float32)
        return with_extra(obs, key, extra.astype(np.float32))

    def own_obs(self, joint: JointObservation) -> Any:
        """The agent's part of a batch, in the env's own space."""
        return self.part.take(joint.obs) if self.scaling is None else self.scaling.apply(self.part.take(joint.raw))

    def take(self, joint: JointObservation) -> Any:
        """The policy's batch of observations."""
        return self.for_policy(self.own_obs(joint), joint.steps)

    def for_policy(self, obs: Any, steps: np.ndarray) -> Any:
        """The policy's batch, from a result of ``own_obs`` and the step count of each row's episode."""
        if self._adapter.is_needed:
            obs = self._adapter.to_policy(obs)
        if self.identity is not None:
            obs = self._widened(obs, IDENTITY_KEY, np.broadcast_to(self.identity, (len(steps), len(self.identity))))
        if self.horizon is not None:
            obs = self._widened(obs, TIME_KEY, np.maximum(1 - steps / self.horizon, 0)[:, None])
        return obs


def layout_of(space: spaces.Space) -> Any:
    """What two observation spaces must have in common for one network to read both. A Box's bounds are left out."""
    if isinstance(space, spaces.Dict):
        return [(key, layout_of(member)) for key, member in space.spaces.items()]
    return space.shape if isinstance(space, spaces.Box) else space
