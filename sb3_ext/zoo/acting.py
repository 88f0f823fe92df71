"""``raw_policy``: a model, a zip or a run's folder as a policy for the env's raw observations."""

import os
from functools import partial
from pathlib import Path

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.core.rng import borrowed_rng
from sb3_ext.core.trust import safe_mode
from sb3_ext.envs.vec.preprocessing import Preprocessing, normalizer_step
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.persistence.loading import NO_BUFFER, load
from sb3_ext.persistence.model_file import SAVED_ENV, ModelFile, ZipPath, model_preprocessing
from sb3_ext.spaces.batches import entries_of
from sb3_ext.zoo.run_folder import RunFolder
from sb3_ext.zoo.trained_agent import warn_of_missing_statistics, zoo_normalizer


def raw_policy(
    model_or_path: BaseAlgorithm | ZipPath, agent: str | None = None, *, device: th.device | str = "cpu", safe: bool = False
) -> RawPolicy:
    """A policy with SB3's ``predict`` that maps the env's raw observations to the env's actions. It needs no env.

    The policy applies the model's observation normalisation and frame stack itself. Earlier frames and recurrent memory are
    kept in the state that ``predict`` returns. The env's own wrappers, such as Atari's, are not applied: they count as part
    of the env.

    :param model_or_path: A model, any zip that ``load`` opens, or the folder of a finished run. A zip from RL Zoo must still
        be in its run folder, which holds its normalisation statistics.
    :param agent: For a Dual model, act only for this agent, on that agent's own observation.
    :param device: Where to load the model, if ``model_or_path`` is a path.
    :param safe: Run no code from the model's files, as in ``load``.
    """
    if isinstance(model_or_path, BaseAlgorithm):
        return RawPolicy(model_or_path, partial(model_preprocessing, model_or_path), agent)
    with safe_mode(safe):
        return _saved_policy(model_or_path, agent, device)


def _saved_policy(path: ZipPath, agent: str | None, device: th.device | str) -> RawPolicy:
    if isinstance(path, (str, os.PathLike)) and Path(path).is_dir() and not Path(f"{path}.zip").is_file():
        path = RunFolder.open(Path(path)).model
    with borrowed_rng(0, None):  # Loading seeds the global generators.
        model = load(path, device=device, custom_objects=NO_BUFFER, verbose=0)
    if hasattr(model, SAVED_ENV):
        return RawPolicy(model, partial(model_preprocessing, model), agent)
    return RawPolicy(model, partial(dict, _preprocessing_beside(Path(ModelFile.read(path).name), model)), agent)


def _preprocessing_beside(path: Path, model: BaseAlgorithm) -> Preprocessing:
    """The preprocessing of a zip that does not store its own, read from the RL Zoo run folder that holds the zip."""
    folder = RunFolder.holding(path)
    if folder is None:
        warn_of_missing_statistics(path, model)
        return {}
    config = folder.written_config()
    steps: Preprocessing = {}
    if config.get("normalize"):
        steps["normalize"] = normalizer_step(zoo_normalizer(folder, path))
    if config.get("frame_stack"):
        steps["frame_stack"] = {"n_stack": int(config["frame_stack"]), "channels_order": "last"}
    if steps and any(map(is_image_space, entries_of(model.observation_space).values())):
        steps["transpose"] = {"skip": False}
    return steps
