"""The demonstration file: the imitation library's ``.npz`` layout plus a format version, so each library reads the other's.

``obs``, ``acts`` and ``rews`` hold the concatenated episodes. ``indices`` holds the start of every episode but the first,
and ``terminal`` a flag for each episode. A Dict field becomes ``<field>_keys``, and ``<field>_0`` and so on for its entries.
"""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from sb3_ext.core.checks import check_format
from sb3_ext.core.errors import InputError
from sb3_ext.imitation.demonstrations.episodes import Episode, length_of
from sb3_ext.spaces.batches import rows_of

FORMAT_VERSION = 1
_FORMAT = "sb3_ext_format"


def as_arrays(joined: Episode, starts: np.ndarray, terminal: np.ndarray) -> dict[str, np.ndarray]:
    """The members of a file, for episodes that lie end to end in ``joined`` and begin at the steps ``starts``."""
    arrays = {_FORMAT: np.array(FORMAT_VERSION), "indices": starts[1:], "terminal": terminal}
    arrays["infos"] = np.zeros(length_of(joined), np.uint8)  # The imitation library requires one for each step.
    for field in ("obs", "acts", "rews"):
        values = getattr(joined, field)
        if isinstance(values, dict):
            arrays[f"{field}_keys"] = np.array(list(values))
            arrays |= {f"{field}_{index}": array for index, array in enumerate(values.values())}
        elif values is not None:
            arrays[field] = values
    return arrays


def episodes_in(arrays: Mapping[str, np.ndarray], name: str) -> Iterator[Episode]:
    """The inverse of ``as_arrays``. It never reads ``infos``, which imitation pickles."""
    if _FORMAT in arrays:
        check_format(name, int(arrays[_FORMAT]), FORMAT_VERSION)
    obs, acts, terminal, indices = (_read(arrays, field, name) for field in ("obs", "acts", "terminal", "indices"))
    rews = _read(arrays, "rews", name) if "rews" in arrays else None
    if indices.dtype.kind not in "iu" and indices.size:
        raise InputError(f"{name}: indices holds {indices.dtype}. It must hold the steps at which episodes begin.")
    starts = [0, *indices.tolist()]
    if terminal.shape != (len(starts),):
        raise InputError(f"{name}: terminal has the shape {terminal.shape}, for {len(starts)} episodes. Use another copy.")
    # The last episode takes all remaining rows, so that its check catches arrays of the wrong length.
    for number, (start, stop) in enumerate(zip_longest(starts, starts[1:])):
        steps = slice(start, stop)
        states = slice(start + number, None if stop is None else stop + number + 1)
        yield Episode(rows_of(obs, states), rows_of(acts, steps), terminal[number], None if rews is None else rews[steps])


def _read(arrays: Mapping[str, np.ndarray], field: str, name: str) -> Any:
    if f"{field}_keys" in arrays:
        keys = _read(arrays, f"{field}_keys", name).tolist()
        return {key: _read(arrays, f"{field}_{index}", name) for index, key in enumerate(keys)}
    if field not in arrays:
        raise InputError(f"{name} has no {field!r}, only {sorted(arrays)}. Pass a file that `sb3-ext record` wrote.")
    try:
        return arrays[field]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{name}: {field} holds pickled objects, which are never read. Save it as an array of numbers."
        ) from None
