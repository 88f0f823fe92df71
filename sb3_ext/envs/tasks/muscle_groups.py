"""Driving the muscles that do the same job with one action."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, cast

import gymnasium as gym
import numpy as np

if TYPE_CHECKING:
    from mujoco import MjModel


def actuated_model(env: gym.Env, wrapper: str) -> "MjModel":
    """Return the MuJoCo model of an env that takes one action for each actuator. Refuse any other env."""
    model = cast("MjModel", getattr(env.unwrapped, "model", None))
    if not hasattr(model, "nu"):
        raise ValueError(
            f"{wrapper} needs a MuJoCo env in the trainer's own Python. Install the simulator beside sb3_ext, or remove the "
            "wrapper: -params env_wrapper:None removes all of them."
        )
    if env.action_space.shape != (model.nu,):
        raise ValueError(f"{wrapper} needs one action for each actuator. List it before any wrapper that changes the actions.")
    return model


class MuscleGroups(gym.ActionWrapper):
    """Give each group of a MuJoCo model's muscles one excitation.

    Independent noise on muscles that pull the same way mostly cancels. Shared noise moves the joint, and leaves the critic
    fewer actions to tell apart.

    :param groups: the names of each group's muscles, in which ``*`` stands for any text.
    :param sides: endings such as ``["_r", "_l"]``. Each group is made once for each ending, which is added to its names.

    The actions are the groups of the first side, those of the next side, and then each muscle that is in no group.
    """

    def __init__(self, env: gym.Env, groups: Sequence[Sequence[str]], sides: Sequence[str] = ("",)) -> None:
        super().__init__(env)
        model = actuated_model(env, "MuscleGroups")
        space = cast(gym.spaces.Box, env.action_space)
        if any(isinstance(names, str) or len(names) == 0 for names in (groups, sides, *groups)):
            raise ValueError("Write groups as lists of names, such as [[soleus], [gaslat, gasmed]], and sides as a list.")

        muscles = [model.actuator(index).name for index in range(model.nu)]
        members = _members(muscles, [[f"{name}{side}" for name in group] for side in sides for group in groups])
        low = np.array([space.low[group].max() for group in members])
        high = np.array([space.high[group].min() for group in members])
        self.action_space = gym.spaces.Box(low, high, dtype=low.dtype.type)
        self._group_of_muscle = np.empty(len(muscles), dtype=np.intp)
        for index, group in enumerate(members):
            self._group_of_muscle[group] = index

    def action(self, action: np.ndarray) -> np.ndarray:
        return np.asarray(action)[self._group_of_muscle]


def _members(muscles: list[str], groups: list[list[str]]) -> list[list[int]]:
    """Return the indices of each group's muscles. A muscle that no group names forms a group of its own."""
    members = []
    taken: set[int] = set()
    for patterns in groups:
        group: set[int] = set()
        for pattern in patterns:
            matches = {index for index, muscle in enumerate(muscles) if fnmatchcase(muscle, pattern)}
            if not matches:
                raise ValueError(f"No muscle is called {pattern!r}. Choose from: {', '.join(muscles)}.")
            group |= matches
        if shared := group & taken:
            raise ValueError(f"The muscle {muscles[min(shared)]!r} is in two groups. Keep it in one.")
        taken |= group
        members.append(sorted(group))
    return members + [[index] for index in range(len(muscles)) if index not in taken]
