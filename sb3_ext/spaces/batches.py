"""Observations and actions that are either one array or a dict of them."""

from collections.abc import Callable, Mapping
from typing import Any


def map_entries(function: Callable[[Any], Any], batch: Any) -> Any:
    """``function`` of an array, or of each array in a dict."""
    return {key: function(value) for key, value in batch.items()} if isinstance(batch, dict) else function(batch)


def rows_of(batch: Any, rows: Any) -> Any:
    """``batch[rows]``, or the same of each entry."""
    return {key: value[rows] for key, value in batch.items()} if isinstance(batch, dict) else batch[rows]


def entries_of(batch: Any) -> dict[str | None, Any]:
    """The entries of a dict or of a Dict space, as a new dict. Anything else becomes ``{None: batch}``."""
    return dict(batch.items()) if hasattr(batch, "items") else {None: batch}


def from_entries(entries: Mapping[Any, Any]) -> Any:
    """The inverse of ``entries_of``."""
    return entries.get(None, entries)


def count_rows(batch: Any) -> int:
    """The length of an array, or of those in a dict."""
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
