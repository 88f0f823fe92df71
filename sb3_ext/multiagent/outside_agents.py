"""Something from outside that acts for an agent: another model's policy, or a function."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.core.errors import InputError
from sb3_ext.multiagent.views import JointObservation, View
from sb3_ext.spaces.policy_spaces import ActionAdapter


class Partner:
    """It never learns.

    :param actor: A policy, or a function from one observation to one action.
    :param file: The zip of the policy's model, which the team's own file carries.
    """

    def __init__(
        self, name: str, view: View, action_space: spaces.Space, actor: BasePolicy | Callable[[Any], Any], file: bytes | None
    ) -> None:
        self.name, self.view, self.action_space, self.actor, self.file = name, view, action_space, actor, file
        self._actions = ActionAdapter(action_space)
        self.memory: Any = None
        """A recurrent policy's state in the training envs."""
        self.n_state_arrays = 0
        if isinstance(actor, BasePolicy):
            self.n_state_arrays = len(actor.predict(deepcopy(actor.observation_space).sample(), deterministic=True)[1] or ())

    def act(self, joint: JointObservation, memory: Any, starts: np.ndarray, deterministic: bool) -> tuple[np.ndarray, Any]:
        """A batch of actions that the env may take, and the memory for the next step."""
        if isinstance(self.actor, BasePolicy):
            actions, memory = self.actor.predict(self.view.take(joint), memory, starts, deterministic)
            return self._actions.to_env(actions), memory
        obs = self.view.own_obs(joint)
        # Copies, since the function may change what it is given.
        rows = (
            {key: batch[row].copy() for key, batch in obs.items()} if isinstance(obs, dict) else obs[row].copy()
            for row in range(len(starts))
        )
        return np.array([self._checked(self.actor(row)) for row in rows]), None

    def _checked(self, given: Any) -> np.ndarray:
        is_from_predict = isinstance(given, tuple) and len(given) == 2 and not np.isscalar(given[1])
        space, action = self.action_space, np.asarray(None if is_from_predict else given)
        if action.shape == space.shape and action.dtype.kind in "biuf" and np.isfinite(action).all():
            if isinstance(space, spaces.Box):
                return self._actions.to_env(np.minimum(np.maximum(action, space.low), space.high)).astype(space.dtype)
            if ((whole := action.astype(space.dtype)) == action).all() and space.contains(whole):
                return whole
        cure = " Pass the model itself, not its predict." if is_from_predict else ""
        raise InputError(f"The function for agent {self.name!r} returned {given!r}, not one action in {space}.{cure}")

    def reset_noise(self, n_envs: int) -> None:
        """Draw new gSDE noise, if the policy has any."""
        if isinstance(self.actor, BasePolicy) and getattr(getattr(self.actor, "actor", self.actor), "use_sde", False):
            self.actor.reset_noise(n_envs)  # type: ignore[operator]
