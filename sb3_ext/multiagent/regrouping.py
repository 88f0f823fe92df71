"""Applying shared policies to a PettingZoo env whose agents differ from those in training."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.preprocessing import Preprocessing
from sb3_ext.multiagent.sharing import Groups, SharedWeights, groups_matching
from sb3_ext.multiagent.views import layout_of
from sb3_ext.spaces.agents import AgentSpec

AgentSpaces = Mapping[str, tuple[spaces.Space, spaces.Space]]
"""Each agent's observation and action space."""


def role_models(trained: AgentSpaces, present: AgentSpaces, groups: Groups, shared_weights: SharedWeights) -> dict[str, str]:
    """Map each ``present`` agent to the ``trained`` agent whose policy and normaliser statistics it uses."""

    def fits(model: str, agent: str) -> bool:
        return (layout_of(trained[model][0]), trained[model][1]) == (layout_of(present[agent][0]), present[agent][1])

    models = {}
    for agent in present:
        shared = [group for group, names in groups.items() if names != [group]]
        candidates = [groups[group][0] for group in groups_matching(shared_weights, agent) or shared]
        fitting = [model for model in ([agent] if agent in trained else candidates) if fits(model, agent)]
        if len(fitting) != 1:
            raise InputError(
                f"The model was trained with the agents {list(trained)}, and has {len(fitting)} policies for agent {agent!r}, "
                f"who sees {present[agent][0]} and controls {present[agent][1]}. Another number of agents needs "
                "shared_weights, and spaces that do not depend on that number."
            )
        models[agent] = fitting[0]
    return models


def _keys_of(spec: AgentSpec) -> list[str]:
    return list(spec.obs.values()) if isinstance(spec.obs, Mapping) else [str(spec.obs)]


def regrouped_preprocessing(
    steps: Preprocessing, trained: Mapping[str, AgentSpec], present: Mapping[str, AgentSpec], models: Mapping[str, str]
) -> Preprocessing:
    """The preprocessing ``steps``, re-keyed for the ``present`` agents. ``models`` is the result of ``role_models``."""
    source_of: dict[str, str] = {}
    for agent, model in models.items():
        source_of |= zip(_keys_of(present[agent]), _keys_of(trained[model]), strict=True)

    def by_new_keys(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: entries[source] for key, source in source_of.items() if source in entries}

    regrouped = {name: dict(step) for name, step in steps.items()}
    for step in regrouped.values():
        if isinstance(step.get("channels_order"), dict):
            step["channels_order"] = by_new_keys(step["channels_order"])
        if "obs_by_key" in step.get("statistics", ()):
            moments = by_new_keys(step["statistics"]["obs_by_key"])
            step["statistics"] = {**step["statistics"], "obs_by_key": moments}
            step["norm_obs_keys"] = list(moments)
    return regrouped
