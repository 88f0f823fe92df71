"""``Demonstrations``, and the form in which a model file stores them."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.core.errors import InputError
from sb3_ext.imitation.demonstrations import npz
from sb3_ext.imitation.demonstrations.episodes import Episode, EpisodeError, arrays_of, checked_episode, length_of
from sb3_ext.imitation.demonstrations.readers import locate, read_episodes
from sb3_ext.spaces.batches import rows_of
from sb3_ext.system.atomic import atomic_file

Source = str | os.PathLike[str] | Sequence[Any] | Iterable[Any]
_EPISODES_PER_CHUNK = 256
_MOST_BYTES_IN_A_MODEL = 2**24


class Demonstrations(Sequence[Episode]):
    """Validated episodes of raw observations and actions. Each has ``obs``, ``acts``, ``terminal`` and optionally ``rews``.

    :param source: A path or a list. The path is that of a file from ``sb3-ext record``, a folder or ``.npz`` file of the
        imitation library, a ``.pt`` file of padded tensors, or a local Minari dataset, whose id works too. The list holds
        episodes (objects or dicts with the fields above, or Minari's), or paths and other ``Demonstrations`` to merge.
    """

    def __init__(self, source: Source) -> None:
        self._path = locate(source) if isinstance(source, (str, os.PathLike)) else None
        if self._path is None and (isinstance(source, (Mapping, Episode)) or not isinstance(source, Iterable)):
            raise TypeError(f"Demonstrations are a path or a list of episodes, not a {type(source).__name__}.")
        # Episodes are joined chunk by chunk, since a short one's Python objects take more memory than its data.
        episodes = _checked(_episodes_of(source))
        chunks = []
        lengths = list[int]()
        terminal = list[bool]()
        while chunk := list(islice(episodes, _EPISODES_PER_CHUNK)):
            lengths += map(length_of, chunk)
            terminal += (episode.terminal for episode in chunk)
            chunks.append(_joined(chunk))
        if not chunks:
            raise InputError("The demonstrations hold no episode. Record some with `sb3-ext record`.")
        self._bounds = np.cumsum([0, *lengths])
        self._terminal = np.array(terminal)
        self._joined = _joined(chunks)

    @property
    def n_steps(self) -> int:
        """The total number of steps in all episodes."""
        return int(self._bounds[-1])

    def __len__(self) -> int:
        return len(self._terminal)

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        if isinstance(number, range):
            return [self[each] for each in number]
        start, stop = self._bounds[number : number + 2]
        obs, acts, _, rews = self._joined
        steps = slice(start, stop)
        states = slice(start + number, stop + number + 1)
        terminal = bool(self._terminal[number])
        return Episode(rows_of(obs, states), rows_of(acts, steps), terminal, None if rews is None else rews[steps])

    def __repr__(self) -> str:
        return f"<Demonstrations: {len(self):,} episodes, {self.n_steps:,} steps>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the episodes to an ``.npz`` file of plain arrays, atomically."""
        with atomic_file(Path(path)) as file:
            np.savez(file, **self._arrays())

    def _arrays(self) -> dict[str, Any]:
        return npz.as_arrays(self._joined, self._bounds[:-1], self._terminal)

    @cached_property
    def _checksum(self) -> int:
        checksum = 0
        for array in (self._bounds, self._terminal, *(array for _, array in arrays_of(self._joined))):
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


def as_demonstrations(source: Source) -> Demonstrations:
    """Convert ``source`` to ``Demonstrations``, unless it already is one."""
    return source if isinstance(source, Demonstrations) else Demonstrations(source)


def stored_form(demonstrations: Demonstrations) -> dict[str, Any]:
    """What a model file keeps of the demonstrations: their arrays, or the path and checksum if they came from a large file."""
    arrays = demonstrations._arrays()
    if demonstrations._path is None or sum(array.nbytes for array in arrays.values()) <= _MOST_BYTES_IN_A_MODEL:
        return {"arrays": arrays}
    return {"path": str(demonstrations._path), "checksum": demonstrations._checksum}


def from_stored_form(stored: dict[str, Any]) -> Demonstrations:
    """The inverse of ``stored_form``."""
    if "arrays" in stored:
        return Demonstrations(npz.episodes_in(stored["arrays"], "The model's file"))
    cure = "Put them back, or pass demonstrations= to load() or resume()."
    if not Path(stored["path"]).exists():
        raise InputError(f"The model learned from the demonstrations in {stored['path']}, which is gone. {cure}")
    demonstrations = Demonstrations(stored["path"])
    if demonstrations._checksum != stored["checksum"]:
        raise InputError(f"{stored['path']} no longer holds the demonstrations that the model learned from. {cure}")
    return demonstrations


def _episodes_of(source: Any) -> Iterator[Any]:
    for each in read_episodes(locate(source)) if isinstance(source, (str, os.PathLike)) else source:
        yield from _episodes_of(each) if isinstance(each, (str, os.PathLike, Demonstrations)) else [each]


def _checked(given: Iterator[Any]) -> Iterator[Episode]:
    """Validate each episode, and check that its keys and row shapes match the first episode's."""
    first = None
    for number, each in enumerate(given):
        episode = checked_episode(each, number)
        own = {name: array.shape[1:] for name, array in arrays_of(episode)}
        first = first or own
        if own != first:
            name = next(name for name in first | own if own.get(name) != first.get(name))
            here, there = ("is missing" if name not in each else f"has rows of shape {each[name]}" for each in (own, first))
            raise EpisodeError(number, name, f"{here}, but in episode 0 it {there}. Take all episodes from one env.")
        yield episode


def _joined(episodes: list[Episode]) -> Episode:
    """Concatenate the episodes' fields. This empties the list, so that the data is never in memory twice."""
    obs, acts, _, rews = map(list, zip(*episodes, strict=True))
    episodes.clear()
    return Episode(_concatenated(obs), _concatenated(acts), False, _concatenated(rews))


def _concatenated(parts: list[Any]) -> Any:
    """Concatenate arrays, or dicts of them, and free each part once it is copied. ``None`` if any part is ``None``."""
    if any(part is None for part in parts):
        return None
    if isinstance(parts[0], dict):
        return {key: _concatenated([part.pop(key) for part in parts]) for key in list(parts[0])}
    stop = sum(map(len, parts))
    whole = np.empty((stop, *parts[0].shape[1:]), np.result_type(*{part.dtype for part in parts}))
    while parts:
        start = stop - len(parts[-1])
        whole[start:stop] = parts.pop()
        stop = start
    return whole
