"""Checks that many arguments and files share, so that their errors read alike."""

import math
from numbers import Integral

from sb3_ext.core.errors import InputError, NonFiniteError

MOST_ENVS = 100_000


def is_count(value: object, least: int = 1) -> bool:
    """Whether ``value`` is an integer of at least ``least``. A bool does not count."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_count(name: str, value: object, least: int = 1, why: str = "") -> None:
    """Refuse what fails ``is_count``."""
    if not is_count(value, least):
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}. {why}".strip())


def check_flag(name: str, value: object) -> None:
    """Refuse a value that is neither True nor False, such as the string ``"false"``, which is truthy."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_format(source: object, version: int, newest: int) -> None:
    """Refuse a file that a later release wrote."""
    if version > newest:
        raise InputError(f"{source} has format {version}, but this sb3_ext reads up to format {newest}. Upgrade sb3_ext.")


def checked_learning_rate(rate: float, timesteps: int, whose: object = None) -> float:
    """Return the ``rate`` that a schedule gave, or raise if it is not finite. ``whose`` names its owner in the error."""
    if not math.isfinite(rate):
        raise NonFiniteError(
            f"The learning rate{'' if whose is None else f' of {whose}'} is {rate} after step {timesteps}, and has not "
            "reached the weights. Correct its schedule: the progress remaining may fall slightly below 0."
        )
    return rate
