"""How well each saved agent does with the partners of other runs."""

import io
import os
from collections.abc import Sequence
from typing import Any

from sb3_ext.algorithms.on_policy.team.roster import Roster, as_file
from sb3_ext.common.evaluation import Evaluation, evaluate
from sb3_ext.common.loading import load
from sb3_ext.common.rng import borrowed_rng


def cross_play(
    agent: str,
    sources: Sequence[Any],
    teams: Sequence[Any],
    env: Any,
    n_episodes: int = 20,
    *,
    seed: int = 0,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
) -> list[list[Evaluation]]:
    """A table with a row for each source and a column for each team. Every cell plays the same episodes.

    :param agent: The agent that the row's source acts for. The column's team plays the others.
    :param sources: Whatever ``replace_agent`` takes.
    :param teams: Dual models or their paths. They stay as they are.
    :param env: As for ``evaluate``, like the arguments after it.
    """
    if not all(isinstance(each, (list, tuple)) for each in (sources, teams)):
        raise TypeError("sources and teams must each be a list, also if there is only one.")
    files = [_team_file(team, agent) for team in teams]
    table: list[list[Evaluation]] = []
    for source in sources:
        table.append([])
        for file in files:
            with borrowed_rng(seed, None):
                team: Any = load(io.BytesIO(file))
            team._replace(agent, source)
            cell = evaluate(team, env, n_episodes, seed=seed, deterministic=deterministic, max_episode_steps=max_episode_steps)
            table[-1].append(cell)
    return table


def _team_file(team: Any, agent: str) -> bytes:
    with borrowed_rng(0, None):
        model = load(team) if isinstance(team, (str, os.PathLike)) else team
    if not isinstance(model, Roster):
        raise TypeError(f"A team must be a Dual model or its path, not {team!r}.")
    model._known([agent])
    return as_file(model)
