"""What a description of today's code has lost of a pinned one."""

from collections.abc import Iterator
from typing import Any

REQUIRED = "must be given"


def losses(pinned: Any, current: Any, place: str = "") -> Iterator[str]:
    """A line for each loss. A mapping or a list may grow, and any other value must stay as it is.

    A list under ``REQUIRED`` is the exception: it holds what callers must pass, and so may only shrink.
    """
    if isinstance(pinned, dict) and isinstance(current, dict):
        yield from _lost_entries(pinned, current, place)
    elif isinstance(pinned, list) and isinstance(current, list):
        for item in pinned:
            if item not in current:
                yield f"{place}: {item!r} is gone"
    elif pinned != current:
        yield f"{place}: was {pinned!r} and is now {current!r}"


def _lost_entries(pinned: dict[str, Any], current: dict[str, Any], place: str) -> Iterator[str]:
    for key, value in pinned.items():
        if key not in current:
            yield f"{place}: {key!r} is gone"
        elif key == REQUIRED:
            for name in current[key]:
                if name not in value:
                    yield f"{place}: {name!r} must now be given"
        else:
            yield from losses(value, current[key], f"{place}/{key}")


def plain_default(value: Any) -> Any:
    """A default as a single YAML value that names no module."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (tuple, list)):
        return repr(list(value))
    return getattr(value, "__name__", str(value))
