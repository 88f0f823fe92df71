"""The per-rank state in a checkpoint of a data-parallel run. Rank 0's is the checkpoint's main state."""

from dataclasses import replace
from typing import Any

from sb3_ext.persistence.model_file import ModelFile

_OWN_ENTRIES = ("loop", "env", "callbacks")
_LAST_STEP = ("_last_obs", "_last_original_obs", "_last_episode_starts")


def rank_state(model: Any, training: dict[str, Any]) -> dict[str, Any]:
    """The parts of a model's state and of its checkpoint's ``training`` entry that may differ from rank 0's."""
    progress = {name: getattr(model, name) for name in _LAST_STEP}
    return {
        "training": {name: training[name] for name in _OWN_ENTRIES} | {"progress": progress},
        "state": {name: value for name, value in model._own_state().items() if name not in model._shared_state_names},
    }


def n_ranks_in(file: ModelFile) -> int:
    """The number of ranks that wrote a checkpoint."""
    return 1 + len(file.manifest["training"].get("ranks", ()))


def as_seen_by(rank: int, file: ModelFile) -> ModelFile:
    """The checkpoint as if ``rank`` had written it. A rank that is new to the run has no envs or callbacks to restore."""
    if rank == 0:
        return file
    manifest = file.manifest
    training = manifest["training"]
    new: dict[str, Any] = {"training": {"loop": None, "env": None, "callbacks": {}}, "state": {}}
    own = training["ranks"][rank - 1] if rank < n_ranks_in(file) else new
    silent: dict[str, Any] = {"logger": {"outputs": [], "pending": {}}}
    own_entries = {"training": training | own["training"] | silent, "state": manifest["state"] | own["state"]}
    return replace(file, manifest=manifest | own_entries)
