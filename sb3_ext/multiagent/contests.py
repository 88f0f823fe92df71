"""Who won an episode, judged by the agents' returns."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

Returns = Mapping[str, float]
_MIN_EPISODES_FOR_CORRELATION = 10
_OPPOSED_CORRELATION = -0.9


def outcome_of(side: Collection[str], returns: Returns) -> int:
    """1 if an agent of ``side`` has the highest return, 0 if all returns are equal, and otherwise -1."""
    best = max(returns.values())
    if best == min(returns.values()):
        return 0
    return 1 if any(returns.get(name) == best for name in side) else -1


def tally(outcomes: Iterable[int]) -> dict[str, int]:
    """The numbers of wins, draws and losses."""
    listed = list(outcomes)
    return {"wins": listed.count(1), "draws": listed.count(0), "losses": listed.count(-1)}


def are_opposed(episodes: Sequence[Returns]) -> bool:
    """Whether the agents compete: their returns sum to zero, or those of two agents are strongly anticorrelated."""
    names = [name for name in (episodes[0] if episodes else ()) if all(name in returns for returns in episodes)]
    if len(names) < 2:
        return False
    table = np.array([[returns[name] for name in names] for returns in episodes])
    if table.any() and np.allclose(table.sum(axis=1), 0, atol=1e-6 * np.abs(table).max()):
        return True
    varying = table[:, table.std(axis=0) > 0]
    if len(table) < _MIN_EPISODES_FOR_CORRELATION or varying.shape[1] < 2:
        return False
    return bool(np.corrcoef(varying, rowvar=False).min() < _OPPOSED_CORRELATION)
