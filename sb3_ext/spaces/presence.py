"""The ``info`` keys that sb3_ext reads. Three of them say which agents act, since a VecEnv has only one ``done``."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

ABSENT_KEY = "absent_agents"
"""In the info of ``reset`` and ``step``: the agents that will not act on the observation that came with it."""

WAITING_KEY = "waiting_agents"
"""In the same infos: the absent agents that are still in the game, and wait for their turn. They still earn rewards."""

ENDED_KEY = "ended_agents"
"""In the info of ``step``: the agents whose last step this was, each with whether a time limit cut it short."""

STATS_KEY = "episode_stats"
"""In the info of an episode's last step: named numbers, whose means an evaluation reports."""


def absent_agents(
    infos: Sequence[dict[str, Any]], dones: np.ndarray, reset_infos: Sequence[dict[str, Any]], key: str = ABSENT_KEY
) -> list[Collection[str]]:
    """For each env of a VecEnv, the agents that will not act on its newest observation, or those under another ``key``."""
    return [(reset_infos[env] if done else infos[env]).get(key, ()) for env, done in enumerate(dones.tolist())]


def is_observation_of(key: str, agent: str) -> bool:
    """Whether a key of a Dict observation belongs to ``agent``: it is ``agent``, or starts with ``agent + "/"``."""
    return key == agent or key.startswith(f"{agent}/")
