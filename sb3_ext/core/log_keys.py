"""Log keys that contain a user-chosen name, such as an agent's or a key of ``info``."""

import re
from collections.abc import Iterable, Mapping
from statistics import median
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

if TYPE_CHECKING:  # Importing SB3 loads torch, which reading logs does not need.
    from stable_baselines3.common.logger import Logger

STEPS_COLUMN = "timesteps"
"""A Monitor file's column for the total steps of all envs. Summing episode lengths would miss the unfinished episodes."""

_LONGEST_CONSOLE_NAME = 20  # SB3's console cuts keys at 36 characters, and fails if two of them then collide.


def _label(name: str) -> str:
    """``name`` with special characters percent-encoded: SB3 does not escape CSV headers, and splits keys at slashes."""
    return re.sub(r"[^\w .-]", lambda match: quote(match[0], safe=""), name)


def named_key(section: str, name: str, key: str) -> str:
    """``section/name/key``, as it is logged."""
    return f"{section}/{_label(name)}/{key}"


def record_named(logger: "Logger", section: str, name: str, key: str, value: Any, exclude: tuple[str, ...] = ()) -> None:
    """Record ``section/name/key``. A name that is too long for SB3's console table goes only to the other outputs."""
    if len(_label(name)) > _LONGEST_CONSOLE_NAME:
        exclude = (*exclude, "stdout", "log")
    logger.record(named_key(section, name, key), value, exclude or None)


def record_return_spread(logger: "Logger", episodes: Iterable[Mapping[str, float]] | None) -> None:
    """Record the median and the minimum of the returns whose mean SB3 records. A mean hides an occasional fall."""
    returns = [episode["r"] for episode in episodes or () if "r" in episode]
    if returns:
        logger.record("rollout/ep_rew_median", float(median(returns)))
        logger.record("rollout/ep_rew_min", float(min(returns)))
