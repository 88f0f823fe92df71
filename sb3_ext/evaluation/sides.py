"""Whose return counts in an evaluation, and who plays the other agents."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.core.errors import InputError
from sb3_ext.multiagent.self_play import sides_of
from sb3_ext.multiagent.sources import PartnerBuilder, Source
from sb3_ext.multiagent.split_policy import SplitPolicy


def scored_sides(model: BaseAlgorithm, score: str | None, opponent: Source | None) -> list[list[str]]:
    """The sides whose returns count, each a list of agents. Empty if the env's own return counts.

    Against an opponent there may be several sides, which the model plays in turn.
    """
    if score is None and opponent is None:
        return []
    team = model.policy
    if not isinstance(team, SplitPolicy):
        raise InputError(f"A score and an opponent need agents, but this {type(model).__name__} has a single policy.")
    scored = list(team.agents) if score is None else team.named(score)
    if opponent is None or len(scored) < len(team.agents):
        return [scored]
    if len(team.agents) == 1:
        raise InputError(f"An opponent needs a second agent, but there is only {scored[0]!r}.")
    return sides_of(team.groups, left_out=team.partners)


@contextmanager
def playing_against(model: BaseAlgorithm, side: Sequence[str], opponent: Source | None) -> Iterator[None]:
    """Within the context, ``opponent``, if given, acts for the model's agents outside ``side``."""
    if opponent is None:
        yield
        return
    team = cast(SplitPolicy, model.policy)
    builder = PartnerBuilder(model)
    own_partners = team.partners
    team.partners = own_partners | {name: builder.build(name, opponent) for name in team.agents if name not in side}
    try:
        yield
    finally:
        team.partners = own_partners


def check_sides(model: BaseAlgorithm, score: str | None, opponent: Source | None) -> None:
    """Raise now any error that ``score`` and ``opponent`` would cause in an evaluation."""
    for side in scored_sides(model, score, opponent):
        with playing_against(model, side, opponent):
            pass
