"""The ``infos`` of a step, which a loop can read key by key, without making a dict for each of thousands of envs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from sb3_ext.spaces.batches import rows_of

Info = dict[str, Any]
Infos = list[Info]
Observations = np.ndarray | dict[str, np.ndarray]

TIMEOUT_KEY = "TimeLimit.truncated"
LAST_OBSERVATION_KEY = "terminal_observation"
RESET_STEP_KEY = "reset_step"


class Layer(NamedTuple):
    """An ``info`` in Gymnasium's vector form: an array for each key, and a mask under ``_key``.

    :param where: The envs to which the entries apply, ``(n_envs,)``.
    """

    entries: Mapping[str, Any]
    where: np.ndarray

    def names(self) -> list[str]:
        """The keys of the entries, without the ``_key`` masks."""
        return [key for key in self.entries if not (str(key).startswith("_") and key[1:] in self.entries)]

    def mask(self, key: str) -> np.ndarray:
        """The envs that have ``key``, which must be among the entries."""
        own = self.entries.get(f"_{key}")
        return self.where if own is None else self.where & np.asarray(own, dtype=bool).ravel()

    def value(self, key: str, env: int) -> Any:
        """One env's value of ``key``. A value that has no row for each env is shared by all."""
        values = self.entries[key]
        if isinstance(values, Mapping):
            return Layer(values, self.where).row(env)
        if not self.has_rows(key):
            return values
        own = values[env]
        return own.item() if isinstance(own, np.generic) else own

    def has_rows(self, key: str) -> bool:
        """Whether the key's value has an entry for each env."""
        values = self.entries[key]
        if isinstance(values, np.ndarray):
            return values.shape[:1] == self.where.shape
        return isinstance(values, (list, tuple)) and len(values) == len(self.where)

    def row(self, env: int) -> Info:
        """One env's dict."""
        return {key: self.value(key, env) for key in self.names() if self.entries.get(f"_{key}", self.where)[env]}


class VectorInfos(Sequence[Info]):
    """SB3's list of infos, made lazily. An env's dict is built on first access, and keeps what is then written into it.

    :param layers: The sources of the entries. If several have a key, the last one wins.
    :param ended: The indices of the envs that have a terminal observation, in ascending order.
    :param last_observations: The terminal observations, with a row for each index in ``ended``.
    """

    reset_steps: np.ndarray | None = None
    """A mask of the envs that this step only reset. ``None`` if the vector env never takes reset steps."""
    awaiting_reset: np.ndarray | None = None
    """A mask of the envs that the next step will only reset, whose observations are placeholders. ``None`` likewise."""

    def __init__(
        self, layers: list[Layer], ended: np.ndarray | None = None, last_observations: Observations | None = None
    ) -> None:
        self._layers = layers
        self._n_envs = len(layers[0].where)
        self.ended = np.zeros(0, np.int64) if ended is None else ended
        self.last_observations = last_observations
        self._rows: dict[int, Info] = {}

    @property
    def is_untouched(self) -> bool:
        """Whether no env's dict has been accessed, so that no terminal observation can have been replaced."""
        return not self._rows

    def __len__(self) -> int:
        return self._n_envs

    def __iter__(self) -> Iterator[Info]:
        return map(self.__getitem__, range(self._n_envs))

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    @overload
    def __getitem__(self, index: int) -> Info: ...

    @overload
    def __getitem__(self, index: slice) -> list[Info]: ...

    def __getitem__(self, index: int | slice) -> Info | list[Info]:
        if isinstance(index, slice):
            return [self[env] for env in range(self._n_envs)[index]]
        env = range(self._n_envs)[index]
        if env not in self._rows:
            self._rows[env] = self._make_row(env)
        return self._rows[env]

    def __setitem__(self, index: int, info: Info) -> None:
        self._rows[range(self._n_envs)[index]] = info

    def _make_row(self, env: int) -> Info:
        row: Info = {}
        for layer in self._layers:
            if layer.where[env]:
                row.update(layer.row(env))
        index = self.ended.searchsorted(env)
        if index < len(self.ended) and self.ended[index] == env:
            row[LAST_OBSERVATION_KEY] = rows_of(self.last_observations, index)
        return row

    def may_have(self, key: str) -> bool:
        """False if no env has ``key``."""
        return any(key in layer.entries for layer in self._layers) or any(key in row for row in self._rows.values())

    def values_at(self, key: str, envs: np.ndarray) -> np.ndarray:
        """An array of objects with the value of each of ``envs``, or ``None`` where it has none."""
        found = np.full(len(envs), None)
        for layer in self._layers:
            if key not in layer.entries:
                continue
            indices = layer.mask(key)[envs].nonzero()[0]
            values = layer.entries[key]
            if isinstance(values, np.ndarray) and values.shape == layer.where.shape:
                found[indices] = values[envs[indices]]
            else:
                found[indices] = np.fromiter((layer.value(key, env) for env in envs[indices].tolist()), object)
        if self._rows:
            indices = np.isin(envs, list(self._rows)).nonzero()[0]
            found[indices] = np.fromiter((self._rows[env].get(key) for env in envs[indices].tolist()), object)
        return found


def values_at(infos: Sequence[Info], key: str, envs: np.ndarray) -> np.ndarray:
    """``info.get(key)`` for each of ``envs``, as an array of objects."""
    if type(infos) is VectorInfos:
        return infos.values_at(key, envs)
    return np.fromiter((infos[env].get(key) for env in envs.tolist()), object, len(envs))


def is_given(values: np.ndarray) -> np.ndarray:
    """Where the result of ``values_at`` is not ``None``."""
    return np.fromiter(map(id, values), np.uint64, len(values)) != id(None)


def may_have(infos: Sequence[Info], *keys: str) -> bool:
    """False if no env has any of ``keys``."""
    if type(infos) is VectorInfos:
        return any(map(infos.may_have, keys))
    return not all(map(set(keys).isdisjoint, infos))


def timeouts_at(infos: Sequence[Info], envs: np.ndarray) -> np.ndarray:
    """For each of ``envs``, whether a time limit ended its episode."""
    return values_at(infos, TIMEOUT_KEY, envs).astype(bool)


def last_observations_at(infos: Sequence[Info], envs: np.ndarray) -> Observations:
    """The terminal observations of ``envs``, as a batch. Each of these envs must have one."""
    if type(infos) is VectorInfos and infos.is_untouched:
        return rows_of(infos.last_observations, infos.ended.searchsorted(envs))
    rows = [infos[env][LAST_OBSERVATION_KEY] for env in envs.tolist()]
    if isinstance(rows[0], dict):
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def reset_steps_of(infos: Sequence[Info]) -> np.ndarray | None:
    """A mask of the envs that the step only reset, or ``None`` if there are none. Each shows as an episode of one step."""
    if type(infos) is VectorInfos and infos.reset_steps is not None and infos.reset_steps.any():
        return infos.reset_steps
    return None


def episode_ends(dones: np.ndarray, infos: Sequence[Info]) -> np.ndarray:
    """``dones`` without the reset steps."""
    reset_steps = reset_steps_of(infos)
    return dones if reset_steps is None else dones & ~reset_steps
