"""One demonstrated episode, and what makes it valid."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.core.errors import InputError
from sb3_ext.spaces.batches import entries_of

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Episode(NamedTuple):
    """One episode, with the field names of the imitation library's trajectories. ``obs`` and ``acts`` may be dicts of arrays.

    :param obs: Raw observations, one more than there are actions.
    :param terminal: Whether the episode terminated. False if a time limit or the recording cut it off.
    :param rews: The env's rewards, if they are known. Nothing learns from them.
    """

    obs: Any
    acts: Any
    terminal: bool
    rews: np.ndarray | None = None


class EpisodeError(InputError):
    """A field of an episode is invalid. The arguments are the episode's index, the field's name and the problem."""

    def __str__(self) -> str:
        number, field, problem = self.args
        return f"Episode {number} of the demonstrations: {field} {problem}"


def field_name(field: str, key: str | None) -> str:
    """How messages refer to a field, or to one entry of it."""
    return field if key is None else f"{field}[{key!r}]"


def arrays_of(episode: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The observations and the actions of an episode, entry by entry, each with its name."""
    for field in ("obs", "acts"):
        yield from ((field_name(field, key), array) for key, array in entries_of(getattr(episode, field)).items())


def length_of(episode: Episode) -> int:
    """The number of steps."""
    return len(next(iter(entries_of(episode.acts).values())))


def checked_episode(given: Any, number: int) -> Episode:
    """Convert an object or a dict with ``Episode``'s fields, or a Minari episode, to an ``Episode`` of finite arrays.

    :param number: The episode's index, for error messages.
    """
    if hasattr(given, "terminations"):
        given = Episode(given.observations, given.actions, bool(np.any(given.terminations[-1:])), given.rewards)
    obs, acts, terminal, rews = (
        given.get(name) if isinstance(given, Mapping) else getattr(given, name, None) for name in Episode._fields
    )
    for name, value in {"obs": obs, "acts": acts, "terminal": terminal}.items():
        if value is None:
            raise EpisodeError(number, name, f"is missing from a {type(given).__name__}. Give obs, acts and terminal.")
    if np.asarray(terminal, object).ndim != 0 or terminal not in (True, False):
        raise EpisodeError(number, "terminal", "must be one true or false: whether the episode's last step terminated it.")
    rews = None if rews is None else _checked_array(rews, number, "rews")
    episode = Episode(_checked_field(obs, number, "obs"), _checked_field(acts, number, "acts"), bool(terminal), rews)
    n_steps = length_of(episode)
    if n_steps == 0:
        raise EpisodeError(number, "acts", "is empty. Leave the episode out.")
    for name, array in arrays_of(episode):
        expected = n_steps + name.startswith("obs")
        if len(array) != expected:
            raise EpisodeError(
                number,
                name,
                f"has {len(array)} rows, but {n_steps} steps need {expected}. "
                "Give each step's action and observation, and then the last observation.",
            )
    if rews is not None and rews.shape != (n_steps,):
        raise EpisodeError(number, "rews", f"has the shape {rews.shape}. Give one for each of the {n_steps} steps, or none.")
    return episode


def _checked_field(values: Any, number: int, field: str) -> Any:
    if isinstance(values, (list, tuple)) and values and all(isinstance(step, Mapping) for step in values):
        if any(step.keys() != values[0].keys() for step in values):
            raise EpisodeError(number, field, "is ragged: its steps have different keys. Give each the same.")
        values = {key: [step[key] for step in values] for key in values[0]}
    if not hasattr(values, "items"):  # imitation's DictObs is no Mapping.
        return _checked_array(values, number, field)
    entries = dict(values.items())
    if not entries or not all(isinstance(key, str) for key in entries):
        raise EpisodeError(number, field, f"has the keys {list(entries)}. Give it those of the env's Dict space.")
    return {key: _checked_array(entries[key], number, field_name(field, key)) for key in sorted(entries)}


def _checked_array(values: Any, number: int, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise EpisodeError(number, name, "is ragged: its steps differ in shape. Give each the same.") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise EpisodeError(number, name, f"holds {array.dtype} of shape {array.shape}. Give a row of numbers for each step.")
    # The negated comparison also catches NaN.
    if array.dtype.kind == "f" and array.size and not max(float(array.max()), -float(array.min())) <= _LARGEST_FLOAT32:
        step = np.argwhere(~(np.abs(array, dtype=np.float64) <= _LARGEST_FLOAT32))[0, 0]
        raise EpisodeError(number, name, f"is not finite in float32 at step {step}. Leave the episode out, or record it anew.")
    return array


def shape_fits(shape: tuple[int, ...], space: Any) -> bool:
    """Whether rows of this shape can be members of ``space``. Many files store a Discrete value with shape ``(1,)``."""
    return shape == space.shape or (isinstance(space, spaces.Discrete) and shape == (1,))


def first_row_outside(array: np.ndarray, space: Any) -> int | None:
    """The index of the first row that lies outside a discrete or an image space, if any.

    Other Boxes are not checked, since many envs exceed their own bounds.
    """
    if isinstance(space, spaces.Box):
        if not is_image_space(space) or array.dtype == np.uint8:
            return None
        size = 256
    elif isinstance(space, spaces.MultiBinary):
        size = 2
    else:
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
    start = getattr(space, "start", 0)
    is_outside = (array < start) | (array >= start + size) | (array != array.round() if array.dtype.kind == "f" else False)
    return int(np.argwhere(is_outside)[0, 0]) if is_outside.any() else None
