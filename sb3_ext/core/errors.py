"""Errors of our own, and wording that several messages share."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A user's mistake that the message fully explains, so the command line prints no traceback."""


class DamagedFileError(InputError):
    """A file is truncated or corrupted."""

    def __init__(self, name: str, cause: object, is_model: bool = True) -> None:
        self.summary = f"{name} is truncated or damaged ({cause})"
        super().__init__(name, str(cause), is_model)

    def __str__(self) -> str:
        # For a model's zip, the message starts with SB3's own, so that code which matches that still works.
        name, _, is_model = self.args
        wording = f"Error: the file {name} wasn't a zip-file: " if is_model and not name.endswith(".pkl") else ""
        return f"{wording}{self.summary}. Use another copy."


class NonFiniteError(FloatingPointError, ValueError):
    """Training met a NaN or an infinity, and stopped before the value reached the weights."""


class RankError(RuntimeError):
    """Another rank has died, or has not answered in time."""


class WorkerError(RuntimeError, EOFError):
    """An env in a subprocess raised or died. It is an ``EOFError`` too, which is what SB3 raises."""


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Re-raise the errors that bad arguments usually cause as ``InputError``. SB3 checks many arguments with ``assert``."""
    import gymnasium  # Imported late, since the command line imports this module even for --help.

    try:
        yield
    except (InputError, RankError, WorkerError):
        raise
    except MemoryError as error:
        raise InputError(f"There is not enough memory ({error}). Lower the sizes in the config.") from error
    except (ValueError, TypeError, AssertionError, RuntimeError, ImportError, OSError, gymnasium.error.Error) as error:
        raise InputError(str(error) or repr(error)) from error


def _nearest(name: str, valid_names: Iterable[str]) -> str | None:
    by_lower_case = {valid.lower(): valid for valid in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def nearest_hint(name: object, valid_names: Iterable[str]) -> str:
    """A sentence with the valid name closest to ``name``, or with all of them if none is close."""
    names = sorted(set(valid_names))
    nearest = _nearest(str(name), names)
    if nearest is not None:
        return f"Did you mean {nearest!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def nearest_path_hint(path: Path) -> str | None:
    """A sentence with the existing path that ``path`` is probably a typo for. ``None`` if it exists, or if none is close."""
    corrected = Path()
    for part in path.parts:
        name = part if os.path.exists(corrected / part) else _nearest(part, (each.name for each in corrected.glob("*")))
        if name is None:
            return None
        corrected /= name
    return None if corrected == path else f"Did you mean {corrected}?"
