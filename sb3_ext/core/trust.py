"""Safe mode: while it is on, no file may bring code, or choose what is imported or started."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sb3_ext.core.errors import InputError

_VOUCHED_FOR: ContextVar[frozenset[str] | None] = ContextVar("vouched_for", default=None)
_MOST_LISTED = 8


class UntrustedFileError(InputError):
    """A file needs more than safe mode allows.

    :param needs: What the file asks for, such as the modules that it would import.
    """

    def __init__(self, name: str, needs: Iterable[str]) -> None:
        self.needs = list(dict.fromkeys(needs))
        super().__init__(name, self.needs)

    def __str__(self) -> str:
        listed = ", ".join(map(printable, self.needs[:_MOST_LISTED])) + (" and more" if len(self.needs) > _MOST_LISTED else "")
        return (
            f"{self.args[0]} asks for {listed}, which safe mode does not allow. If you trust its author, leave out safe=True "
            "(--safe)."
        )


def printable(text: str) -> str:
    """Text from a file, with control characters escaped so that it cannot manipulate a terminal."""
    return text if text.isprintable() else repr(text)


@contextmanager
def safe_mode(is_on: bool, vouched_for: Iterable[str] = ()) -> Iterator[None]:
    """Turn safe mode on for every file that the block reads, even a partner's zip in a team's. Nested blocks cannot undo it.

    :param vouched_for: The modules, env ids and interpreters that the user has named, and that files may therefore use.
    """
    if not isinstance(is_on, bool):
        raise TypeError(f"safe must be True or False, not {is_on!r}.")
    if not is_on:
        yield
        return
    token = _VOUCHED_FOR.set((_VOUCHED_FOR.get() or frozenset()) | frozenset(vouched_for))
    try:
        yield
    finally:
        _VOUCHED_FOR.reset(token)


def is_safe_mode() -> bool:
    """Whether the caller is inside a ``safe_mode`` block that is on."""
    return _VOUCHED_FOR.get() is not None


def may_use(name: str) -> bool:
    """Whether a file may use ``name``: a module, a dotted path below one, an env id or an interpreter."""
    vouched_for = _VOUCHED_FOR.get()
    return vouched_for is None or any(name == each or name.startswith(f"{each}.") for each in vouched_for)
