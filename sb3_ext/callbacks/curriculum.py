"""Changing the training envs as a run goes on."""

import re
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.core.checks import check_count
from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.core.log_keys import record_named
from sb3_ext.core.overrides import trusted
from sb3_ext.core.plain_data import is_plain
from sb3_ext.core.ranges import Range
from sb3_ext.core.schedules import SHAPES, ScheduleFunction, has_shape, schedule_from
from sb3_ext.core.watch import is_equal
from sb3_ext.distributed.ranks import ranks_of
from sb3_ext.envs.vec.adjusting import EnvAttribute
from sb3_ext.envs.vec.infos import is_given, values_at

_N_TICKS = 1000
"""A schedule's value changes at most this often in a run. Each change calls every env, and a rollout may be one step."""
_NAME = re.compile(r"(?!__)[^\W\d]\w*(\.(?!__)[^\W\d]\w*)*")
_RATES = Range(0, 1, excludes_low=True)


@dataclass(frozen=True)
class Levels:
    """A sequence of values. The next one comes when ``success_rate`` is reached, or without that, at equal intervals."""

    levels: Sequence[Any]
    success_rate: float | None = None
    window: int = 100

    def __post_init__(self) -> None:
        if not (isinstance(self.levels, (list, tuple)) and self.levels and is_plain(self.levels)):
            raise ValueError(f"levels must list numbers, strings, lists or mappings, not {self.levels!r}.")
        if self.success_rate is not None and self.success_rate not in _RATES:
            raise ValueError(f"success_rate {_RATES.complaint(self.success_rate)}")
        check_count("window", self.window)


def parse_course(name: object, written: object) -> ScheduleFunction | Levels:
    """Parse one entry of a curriculum into its course: a schedule, or ``Levels``."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is not the name of an attribute or a method. Write it as in gravity or world.damping.")
    if callable(written) or isinstance(written, Levels):
        return written
    if not isinstance(written, Mapping) or not (has_shape(written) or "levels" in written):
        raise ValueError(f"{name} needs a mapping with one of {', '.join(SHAPES)} or levels, not {written!r}.")
    try:
        return _levels_from(written) if "levels" in written else schedule_from(written)
    except ValueError as error:
        raise ValueError(f"For {name}: {error}") from None


def _levels_from(written: Mapping[str, Any]) -> Levels:
    keys = [each.name for each in fields(Levels)]
    for key in written:
        if key not in keys:
            raise ValueError(f"levels take no {key!r}. {nearest_hint(key, keys)}")
    if "window" in written and written.get("success_rate") is None:
        raise ValueError("window is for a success_rate. Add one, or leave it out.")
    return Levels(**written)


@dataclass
class _Standing:
    """The progress through ``Levels`` that advance by success rate.

    :param is_counted: For each env, whether its episode began at this level.
    :param recent: Whether each of the latest such episodes succeeded, over all ranks.
    :param new: The outcomes on this rank since the rollout started, not yet in ``recent``.
    """

    is_counted: np.ndarray
    level: int = 0
    recent: list[bool] = field(default_factory=list)
    new: list[bool] = field(default_factory=list)


@trusted
class CurriculumCallback(BaseCallback):
    """Sets attributes of the training envs, or calls their methods, between rollouts. Evaluation envs are left as they are.

    :param curriculum: Maps the name of an attribute or a method, which may be dotted, to a schedule or to ``{"levels":
        [...]}``. By default each level lasts for an equal share of the run. With ``"success_rate"``, the next level starts
        once that fraction of the last ``"window"`` episodes (default 100) at the current level ended with a true
        ``info["is_success"]``.
    """

    _is_collective = True

    def __init__(self, curriculum: Mapping[str, ScheduleFunction | Mapping[str, Any]]) -> None:
        super().__init__()
        if not isinstance(curriculum, Mapping):
            raise TypeError(f"curriculum must map the names of the env's attributes to schedules, not {curriculum!r}.")
        courses = {name: parse_course(name, written) for name, written in curriculum.items()}
        self._courses = dict(sorted(courses.items()))  # A run's saved config may have another order.
        self._by_success = {name: each for name, each in courses.items() if isinstance(each, Levels) and each.success_rate}
        self._standings: dict[str, _Standing] = {}
        self._values: dict[str, Any] = {}
        self._n_unmarked_episodes: int | None = 0
        """How many episodes ended without ``is_success``. ``None`` once one had the key, or the warning was given."""
        self._learn_started_at: float | None = None
        self._is_resuming = False
        self._are_envs_restored = True

    def _expect_resume(self, are_envs_restored: bool) -> None:
        """Note that the next ``learn`` continues from a checkpoint."""
        self._is_resuming = True
        self._are_envs_restored = are_envs_restored

    def _init_callback(self) -> None:
        model = self.model
        # On several ranks this is called more than once, and first before the envs are reset.
        if model._last_obs is None or self._learn_started_at == model.start_time:
            return
        self._learn_started_at = model.start_time
        if self.parent is not None:
            raise InputError("Under an event, a CurriculumCallback hears of no rollout. Pass it to learn() itself.")
        if getattr(model, "n_workers", 1) > 1:
            raise InputError(f"A curriculum cannot reach the envs of {type(model).__name__}'s workers. Set n_workers to 1.")
        self._attributes = {name: EnvAttribute(self.training_env, name, is_reset=True) for name in self._courses}
        is_new_run = model.num_timesteps == 0 and not self._is_resuming
        self._values = {}
        for name in self._by_success:
            if is_new_run or name not in self._standings:
                self._standings[name] = _Standing(np.full(model.n_envs, is_new_run))
            elif len(self._standings[name].is_counted) != model.n_envs:
                self._standings[name].is_counted = np.zeros(model.n_envs, bool)
        if is_new_run:
            self._set_values(tick=0)
            self._reset_envs()

    def _on_training_start(self) -> None:
        self._is_resuming = False

    def _reset_envs(self) -> None:
        """Reset the envs again: SB3's reset precedes every callback, and many envs read their settings only on reset."""
        self.model._last_obs = self.training_env.reset()  # type: ignore[assignment]
        normalizer = self.model.get_vec_normalize_env()
        if normalizer is not None:
            self.model._last_original_obs = normalizer.get_original_obs()

    def _on_rollout_start(self) -> None:
        if self._standings:
            self._gather_outcomes()
        for name, standing in self._standings.items():
            self._promote(name, standing)
        self._set_values(tick=self.model.num_timesteps * _N_TICKS // self.model._total_timesteps)
        for name, value in self._values.items():
            if isinstance(value, Real):
                record_named(self.logger, "curriculum", name, "value", value)

    def _gather_outcomes(self) -> None:
        ranks = ranks_of(self.model)
        own = {name: (each.level, each.recent, each.new) for name, each in self._standings.items()}
        every_rank = [own] if ranks is None else ranks.gather(own)
        for name, standing in self._standings.items():
            standing.level, recent, _ = every_rank[0][name]  # A rank may have joined when the run resumed.
            new = [outcome for of_rank in every_rank for outcome in of_rank[name][2]]
            standing.recent = (recent + new)[-self._by_success[name].window :]
            standing.new = []

    def _promote(self, name: str, standing: _Standing) -> None:
        course = self._by_success[name]
        assert course.success_rate is not None
        if not standing.recent:
            return
        rate = sum(standing.recent) / len(standing.recent)
        record_named(self.logger, "curriculum", name, "success_rate", rate)
        is_passed = len(standing.recent) == course.window and rate >= course.success_rate
        if is_passed and standing.level < len(course.levels) - 1:
            self._standings[name] = _Standing(np.zeros_like(standing.is_counted), standing.level + 1)

    def _set_values(self, tick: int) -> None:
        for name, course in self._courses.items():
            if isinstance(course, Levels):
                level = self._standings[name].level if name in self._standings else tick * len(course.levels) // _N_TICKS
                record_named(self.logger, "curriculum", name, "level", level)
                value = course.levels[level]
            else:
                value = course(1 - tick / _N_TICKS)
            if name not in self._values or not is_equal(value, self._values[name]):
                self._attributes[name].set(value)
                self._values[name] = value

    def _on_step(self) -> bool:
        if not self._standings:
            return True
        if "infos" not in self.locals:
            raise InputError(f"{type(self.model).__name__} shows its callbacks no infos. Give the curriculum no success_rate.")
        ended = self.locals["dones"].nonzero()[0]
        if len(ended):
            successes = values_at(self.locals["infos"], "is_success", ended)
            self._warn_if_no_success_key(successes)
            for standing in self._standings.values():
                standing.new += successes[standing.is_counted[ended]].astype(bool).tolist()
                standing.is_counted[ended] = True
        return True

    def _warn_if_no_success_key(self, successes: np.ndarray) -> None:
        """A missing ``is_success`` is not an error, since some envs set the key only when they succeed."""
        if self._n_unmarked_episodes is None:
            return
        self._n_unmarked_episodes += len(successes)
        if is_given(successes).any():
            self._n_unmarked_episodes = None
        elif self._n_unmarked_episodes >= min(course.window for course in self._by_success.values()):
            warnings.warn(
                f"None of {self._n_unmarked_episodes} episodes has ended with info['is_success'], so the curriculum stays at "
                "its level. Have the env or a wrapper set that key.",
                stacklevel=1,
            )
            self._n_unmarked_episodes = None

    def state_dict(self) -> dict[str, Any]:
        """The values that the envs were last given, and the progress of the levels that advance by success rate."""
        return deepcopy({"values": self._values, "standings": {name: vars(each) for name, each in self._standings.items()}})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        state = deepcopy(state)
        for name in self._by_success.keys() & state["standings"].keys():
            self._standings[name] = _Standing(**state["standings"][name])
        if self._are_envs_restored:  # Otherwise the next rollout must set every value again.
            self._values = {name: value for name, value in state["values"].items() if name in self._courses}
