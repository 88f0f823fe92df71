"""ScratchAssist with people who differ: a tremor, a limited range, an unwilling arm."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.core.ranges import Range
from sb3_ext.envs.tasks.scratch import JOINT_STEP, ScratchAssistEnv
from sb3_ext.envs.tasks.scratch_scene import N_JOINTS

_TRAIT_CHANCE = 0.5
_TREMORS = (0.03, 0.08)
_TREMOR_HERTZ = (3.0, 6.0)
_REACHES = (0.1, 0.35)
_UNWILLINGNESS = (0.5, 1.0)
_PREFERRED_POSES = np.radians([[15, 10, -35, 30, -40], [60, 45, 15, 95, 40]])
_ALLOWED = {
    "person": Range(0, is_whole=True, is_optional=True),
    "tremor": Range(0, is_finite=True, is_optional=True),
    "reach": Range(0, is_optional=True),
    "unwillingness": Range(0, 1, is_optional=True),
}


class Person(NamedTuple):
    """The traits that distort the human agent's actions before they reach the arm.

    :param tremor: The radians by which the servo targets swing to either side, ``tremor_hertz`` times a second.
    :param reach: The radians that a servo target may lie from the episode's first pose.
    :param unwillingness: The share of each action that heads for ``preferred_pose`` instead.
    """

    tremor: float
    tremor_hertz: float
    reach: float
    unwillingness: float
    preferred_pose: np.ndarray

    @classmethod
    def draw(cls, random: np.random.Generator) -> "Person":
        """Draw a person. Each of the three traits is present with probability 0.5."""
        trembles, is_stiff, is_unwilling = random.random(3) < _TRAIT_CHANCE
        tremor, hertz, reach, unwillingness = (
            random.uniform(*bounds) for bounds in (_TREMORS, _TREMOR_HERTZ, _REACHES, _UNWILLINGNESS)
        )
        return cls(
            tremor if trembles else 0.0,
            hertz,
            reach if is_stiff else math.inf,
            unwillingness if is_unwilling else 0.0,
            random.uniform(_PREFERRED_POSES[0], _PREFERRED_POSES[1]),
        )


class ScratchAssistPeopleEnv(ScratchAssistEnv):
    """Cooperative ScratchAssist with a ``Person`` whose traits neither agent observes. The spaces are unchanged.

    :param person: The seed of the one person to use in every episode. By default each episode draws a new person.
    :param tremor: If given, every person has this tremor.
    :param reach: If given, every person has this reach.
    :param unwillingness: If given, every person has this unwillingness.
    """

    def __init__(
        self,
        person: int | None = None,
        tremor: float | None = None,
        reach: float | None = None,
        unwillingness: float | None = None,
        render_mode: str | None = None,
        width: int = 480,
        height: int = 360,
    ) -> None:
        traits = {"tremor": tremor, "reach": reach, "unwillingness": unwillingness}
        for name, value in {"person": person, **traits}.items():
            if value not in _ALLOWED[name]:
                raise ValueError(f"{name} {_ALLOWED[name].complaint(value)}")
        super().__init__("cooperative", render_mode, width, height)
        self._number = person
        self._given: dict[str, Any] = {name: value for name, value in traits.items() if value is not None}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        start = super().reset(seed=seed, options=options)
        random = self.np_random if self._number is None else np.random.default_rng(self._number)
        self.person = Person.draw(random)._replace(**self._given)
        self._first_pose = self.data.qpos[:N_JOINTS].copy()
        self._tremor_phases = self.np_random.uniform(0, math.tau, N_JOINTS)
        return start

    def _set_targets(self, action: np.ndarray) -> None:
        super()._set_targets(action)
        person = self.person
        pose = self.data.qpos[:N_JOINTS]
        targets = self.data.ctrl[:N_JOINTS]  # A view.
        if person.unwillingness:
            own_targets = pose + (person.preferred_pose - pose).clip(-JOINT_STEP, JOINT_STEP)
            targets += person.unwillingness * (own_targets - targets)
        if person.reach < math.inf:
            targets.clip(self._first_pose - person.reach, self._first_pose + person.reach, out=targets)
        if person.tremor:
            targets += person.tremor * np.sin(math.tau * person.tremor_hertz * self.data.time + self._tremor_phases)
