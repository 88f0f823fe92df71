"""How well each saved agent does with the partners of other runs."""

import io
import os
from collections.abc import Sequence
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.core.errors import InputError
from sb3_ext.core.rng import borrowed_rng
from sb3_ext.evaluation.results import Evaluation
from sb3_ext.evaluation.scoring import evaluate
from sb3_ext.multiagent.partners import Partners
from sb3_ext.multiagent.sources import Source, as_file, is_team
from sb3_ext.persistence.loading import NO_BUFFER, load


def cross_play(
    agent: str,
    sources: Sequence[Source],
    teams: Sequence[BaseAlgorithm | str | os.PathLike[str]],
    env: Any,
    n_episodes: int = 20,
    *,
    seed: int = 0,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
    score: str | None = None,
    device: th.device | str = "auto",
) -> list[list[Evaluation]]:
    """Evaluate each source as one agent of each team. Every pairing plays the same episodes.

    The other arguments are as in ``evaluate``.

    :param agent: The agent or group that each source plays. The team plays the other agents.
    :param sources: A list of anything that ``replace_agent`` takes.
    :param teams: A list of Dual models or their paths. The models are not modified.
    :param device: Where the teams play.
    :return: A table with a row for each source and a column for each team.
    """
    if not all(isinstance(each, (list, tuple)) for each in (sources, teams)):
        raise TypeError("sources and teams must each be a list, also if there is only one.")
    files = [_team_file(team, agent) for team in teams]
    table: list[list[Evaluation]] = []
    for source in sources:
        row = []
        for file in files:
            with borrowed_rng(seed, None):
                team = load(io.BytesIO(file), device=device, verbose=0, custom_objects=NO_BUFFER)
            Partners(team).replace_unchecked(agent, source)
            cell = evaluate(
                team, env, n_episodes, seed=seed, deterministic=deterministic, max_episode_steps=max_episode_steps, score=score
            )
            row.append(cell)
        table.append(row)
    return table


def _team_file(team: BaseAlgorithm | str | os.PathLike[str], agent: str) -> bytes:
    with borrowed_rng(0, None):
        model = load(team, verbose=0, custom_objects=NO_BUFFER) if isinstance(team, (str, os.PathLike)) else team
    if not is_team(model):
        raise TypeError(f"A team must be a Dual model or its path, not {team!r}.")
    policy = Partners(model).policy
    names = list(policy.agents)
    if len(names) > 1 and policy.named(agent) == names:
        raise InputError(f"The group {agent!r} holds every agent, and leaves none to play with. Name one of {names}.")
    return as_file(model)
