"""Exporting a raw policy: convert it, describe it, check it, and only then write it."""

import json
import warnings
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import InputError
from sb3_ext.core.rng import borrowed_rng
from sb3_ext.core.versions import LIBRARIES, versions_of
from sb3_ext.deployment import checking
from sb3_ext.deployment.conversion import to_onnx
from sb3_ext.deployment.graph import PolicyGraph
from sb3_ext.envs.catalog import install_hint
from sb3_ext.envs.factory import spare_env
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.persistence.model_file import env_entries
from sb3_ext.spaces.batches import rows_of
from sb3_ext.spaces.description import describe_space
from sb3_ext.system.atomic import write_atomically

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def check_can_export(path: Path) -> None:
    """Refuse a path without ``.onnx``, or a missing package, before any work is done."""
    if path.suffix.lower() != ".onnx":
        raise InputError(f"Cannot export to {path.name!r}. End the name with .onnx.")
    for package in _PACKAGES:
        if find_spec(package) is None:
            raise ImportError(f"Exporting needs {package}. {install_hint('onnx')}")


def agent_to_export(model: BaseAlgorithm, agent: str | None) -> str | None:
    """``agent``, or by default a team's only agent. A team of several is refused unless ``agent`` is given."""
    team = model.policy
    if agent is not None or not isinstance(team, SplitPolicy):
        return agent
    if len(team.agents) > 1:
        raise InputError(f"A team is exported one agent at a time. Pass one of {list(team.agents)} as agent (--agent).")
    return next(iter(team.agents))


def write_onnx(raw: RawPolicy, path: Path, env: VecEnv | None = None) -> checking.Agreement:
    """Export ``raw``, check it in ONNX Runtime, and write it. The model, its env and the global generators do not change.

    :param env: A raw env that supplies observations for the check. The default is a copy of the model's env, if
        ``make_vec_env`` built that. Without one, the observations are random.
    """
    check_can_export(path)
    with borrowed_rng(0, raw.model.action_space):
        graph = _on_the_cpu(PolicyGraph(raw))
        obeys_masks = graph.n_mask_flags > 0
        inputs = checking.trial_inputs(raw, _observations(raw, env), obeys_masks)
        model = to_onnx(graph, rows_of(dict(inputs), [0, 0]))
        for key, value in _metadata(raw).items():
            model.metadata_props.add(key=key, value=json.dumps(value))
        content = model.SerializeToString()
        agreement = checking.compare(content, raw, inputs, obeys_masks, getattr(graph.policy, "share_of_ties", 0.0))
    if raw.array_space != raw.observation_space:
        warnings.warn(f"{path} takes its agent's observation through gymnasium.spaces.flatten.", stacklevel=1)
    write_atomically(path, content)
    return agreement


def _on_the_cpu(graph: PolicyGraph) -> PolicyGraph:
    """Give ``graph`` a CPU copy of its policy, since tracing leaves fake tensors in SB3's distributions."""
    # deepcopy would refuse the non-leaf tensors that the last update has left in the distributions.
    graph.policy = cloudpickle.loads(cloudpickle.dumps(graph.policy)).cpu()
    return graph


def _observations(raw: RawPolicy, env: VecEnv | None) -> Any:
    if env is not None:
        return checking.played_observations(raw, env)
    spare = None if raw.model.env is None else spare_env(raw.model.env)
    if spare is None:
        return checking.drawn_observations(raw)
    with closing(spare):
        return checking.played_observations(raw, spare)


def _metadata(raw: RawPolicy) -> dict[str, object]:
    entries = env_entries(raw.model)
    return {
        "algorithm": type(raw.model).__name__,
        "timesteps": int(raw.model.num_timesteps),
        "env": entries["env_recipe"].get("id") or entries["env"].get("id"),
        "env_wrappers": entries["env"].get("wrappers", []),
        "agent": raw.agent,
        "observation_space": describe_space(raw.array_space),
        "action_space": describe_space(raw.action_space),
        "versions": versions_of((*LIBRARIES, *_PACKAGES)) | entries["simulators"],
    }
