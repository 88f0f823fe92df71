"""Finding what in a checkpoint needs trust: whatever resuming would do beyond setting numbers."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.core.trust import UntrustedFileError, is_safe_mode
from sb3_ext.core.watch import Change


def _members_of(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple, deque, set, frozenset)) else ()


def _holds_text(value: object) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "SU"
    return isinstance(value, str) or any(map(_holds_text, _members_of(value)))


def _dicts_in(value: object) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict):
        yield value
    for member in _members_of(value):
        yield from _dicts_in(member)


def _adjusted_names(training: Mapping[str, Any]) -> Iterator[str]:
    """The env attributes that a curriculum changed. Resuming follows each dotted name, and may call what it finds."""
    for recording in _dicts_in(training):
        if "before_reset" in recording:
            yield from recording.get("adjusted", ())
            for changes in recording.get("adjustments", {}).values():
                yield from (name for name, _ in changes)


def _texts_of_callbacks(training: Mapping[str, Any]) -> Iterator[str]:
    """The callbacks' attributes that hold text, which could be a path that a callback writes to."""
    for holder in _dicts_in(training):
        if not isinstance(holder.get("callbacks"), dict):
            continue
        for name, state in holder["callbacks"].items():
            values = dict(state.get("attributes", {}))
            changes = [change for change in map(Change._make, state.get("changes", ())) if change.how != "lost"]
            values |= {str(change.path[1:]): change.value for change in changes}
            yield from (f"{key} of {name}" for key, value in values.items() if _holds_text(value))


def checkpoint_needs(training: Mapping[str, Any], own_curriculum: Collection[str] = ()) -> list[str]:
    """Describe everything in a manifest's ``training`` entry that needs trust, for all ranks.

    :param own_curriculum: The names in the user's own ``CurriculumCallback``, which are trusted.
    """
    calls = [f"a call of the env's {name}" for name in _adjusted_names(training) if name not in own_curriculum]
    return [*calls, *(f"text in {attribute}" for attribute in _texts_of_callbacks(training))]


def check_has_no_links(folder: Path) -> None:
    """In safe mode, refuse a run's folder that contains symbolic links, through which a write could land elsewhere."""
    links = [f"the link {path}" for path in folder.rglob("*") if path.is_symlink()] if is_safe_mode() else []
    if links:
        raise UntrustedFileError(str(folder), links)
