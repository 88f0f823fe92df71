"""Something from outside that acts for an agent: another model's policy, or a function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.base.errors import InputError
from sb3_ext.common.views import Moment, View


class Partner:
    """It never learns.

    :param actor: A policy, or a function from one observation to one action.
    :param file: The zip of the policy's model, which the team's own file carries.
    """

    def __init__(
        self, name: str, view: View, action_space: spaces.Space, actor: BasePolicy | Callable[[Any], Any], file: bytes | None
    ) -> None:
        self.name, self.view, self.action_space, self.actor, self.file = name, view, action_space, actor, file
        self.memory: Any = None
        """A recurrent policy's state in the training envs."""

    def act(self, moment: Moment, memory: Any, starts: np.ndarray, deterministic: bool) -> tuple[np.ndarray, Any]:
        """A batch of actions that the env may take, and the memory for the next step."""
        obs = self.view.take(moment)
        if isinstance(self.actor, BasePolicy):
            return self.actor.predict(obs, memory, starts, deterministic)
        # Copies, since the function may change what it is given.
        rows = (
            {key: batch[row].copy() for key, batch in obs.items()} if isinstance(obs, dict) else obs[row].copy()
            for row in range(len(starts))
        )
        return np.array([self._checked(self.actor(row)) for row in rows]), None

    def _checked(self, given: Any) -> np.ndarray:
        space, action = self.action_space, np.asarray(given)
        if action.shape == space.shape and action.dtype.kind in "biuf" and np.isfinite(action).all():
            if isinstance(space, spaces.Box):
                return np.minimum(np.maximum(action, space.low), space.high).astype(space.dtype)
            if ((whole := action.astype(space.dtype)) == action).all() and space.contains(whole):
                return whole
        raise InputError(f"The function for agent {self.name!r} returned {given!r}, but must return one action in {space}.")

    def reset_noise(self, n_envs: int) -> None:
        """Draw new gSDE noise, if the policy has any."""
        if isinstance(self.actor, BasePolicy) and getattr(getattr(self.actor, "actor", self.actor), "use_sde", False):
            self.actor.reset_noise(n_envs)  # type: ignore[operator]
