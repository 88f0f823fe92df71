"""Which model a command plays, and on which env: that of a run's folder, or of a bare zip."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import InputError
from sb3_ext.envs.catalog import find_spec, import_packages
from sb3_ext.envs.recorder import comparable
from sb3_ext.envs.restoring import describe_env
from sb3_ext.persistence.checkpoint_names import checkpoint_path, list_checkpoints
from sb3_ext.persistence.checkpoints import newest_checkpoint
from sb3_ext.persistence.loading import algorithm_in, check_is_registered
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.zoo.config import read_env_settings
from sb3_ext.zoo.run_folder import RunFolder, RunSettings
from sb3_ext.zoo.run_trust import check_may_build
from sb3_ext.zoo.schema import RUN_KEYS

Which = Literal["best", "last checkpoint"] | int | None
"""Which of a run's models to load: a name, a checkpoint's step count, or ``None`` for the final model."""


@dataclass(frozen=True)
class PlayedModel:
    """A model's zip, and how to build its env.

    :param env_config: The config's keys that describe the env, as they are written.
    :param config_source: The file that ``env_config`` comes from, for error messages.
    :param folder: The run that the zip belongs to, if that is known.
    """

    path: Path
    settings: RunSettings
    env_config: dict[str, Any]
    config_source: Path
    folder: RunFolder | None = None

    @classmethod
    def of_run(cls, folder: RunFolder, which: Which) -> "PlayedModel":
        """One of a run's models. If the run has not finished, its newest intact checkpoint replaces the final model."""
        return cls(_model_of(folder, which), folder.settings, _env_keys(folder.written_config()), folder.config, folder)

    @classmethod
    def of_zip(
        cls, path: Path, env_id: str | None, config: Path | None, gym_packages: list[str], env_python: str | None = None
    ) -> "PlayedModel":
        """A zip. Its env is ``env_id``, or else that of the run folder that holds the zip, or else the one in the zip."""
        file = ModelFile.read(path)
        path = Path(file.name)
        folder = RunFolder.holding(path)
        if folder is not None:
            settings = replace(folder.settings, env=env_id or folder.settings.env)
            played = cls(path, settings, _env_keys(folder.written_config()), folder.config, folder)
        else:
            import_packages(gym_packages, env_python)
            check_is_registered(file)
            own_id, own_kwargs = _env_named_in(file)
            if env_id is None and own_id is None:
                raise InputError(f"{path} does not say which env it was trained on. Pass --env, such as --env CartPole-v1.")
            settings = RunSettings(algorithm_in(file) or "ppo", env_id or str(own_id), seed=0)
            if settings.env == own_id:
                settings = replace(settings, vec_env=(file.manifest.get("env_recipe") or {}).get("vec_env", "dummy"))
            played = cls(path, settings, {"env_kwargs": own_kwargs} if settings.env == own_id else {}, path)
        if config is None:
            return played
        return replace(played, env_config=_env_keys(read_env_settings(config, played.settings.env)), config_source=config)

    @property
    def vec_env(self) -> str:
        """The ``--vec-env`` to play in. Only a vector entry point is kept, since its envs may differ from the single ones.

        ALE's, for example, stacks and resizes frames.
        """
        return "vector" if self.settings.vec_env == "vector" else "dummy"

    def missing_wrappers(self, manifest_env: dict[str, Any], env: VecEnv) -> list[str]:
        """The wrappers that a zip outside a run folder was trained with, and that ``env`` lacks. A zip holds only names."""
        now = describe_env(env)
        if self.folder is not None or manifest_env.get("id") != now.get("id"):
            return []
        return [name for name in manifest_env.get("wrappers", ()) if name not in (*now.get("wrappers", ()), "TimeLimit")]

    def warn_of_other_wrappers(self, manifest_env: dict[str, Any], env: VecEnv) -> None:
        """Warn if there are ``missing_wrappers``."""
        missing = self.missing_wrappers(manifest_env, env)
        if missing:
            warnings.warn(
                f"{self.path} was trained with the wrappers {missing}, and plays without. Pass a config with them as -conf.",
                stacklevel=1,
            )


def is_zip(path: Path) -> bool:
    """Whether the user means a model's zip, and not a run's folder."""
    return not path.is_dir() and (path.suffix == ".zip" or path.is_file() or Path(f"{path}.zip").is_file())


def zip_of(path: Path) -> Path:
    """``path`` if it is a zip, or else the final model of the run in that folder."""
    return path if is_zip(path) else _model_of(RunFolder.open(path), None)


def _env_keys(written: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in written.items() if key in RUN_KEYS and key != "callback"}


def _env_named_in(file: ModelFile) -> tuple[str | None, dict[str, Any]]:
    """The env id that the file names and the env's kwargs, or ``None`` for the id if we cannot build that env."""
    recipe = file.manifest.get("env_recipe")
    if recipe:
        return recipe["id"], recipe["kwargs"]
    description = file.manifest.get("env") or {}
    if "id" not in description:
        return None, {}
    check_may_build(description["id"])
    try:
        spec = find_spec(description["id"])
    except gym.error.Error:
        return None, {}
    defaults = comparable(spec.kwargs)
    kwargs = {key: value for key, value in description["arguments"].items() if key not in defaults or defaults[key] != value}
    if description["time limit"] not in (None, spec.max_episode_steps):
        kwargs["max_episode_steps"] = description["time limit"]
    return description["id"], kwargs


def _model_of(folder: RunFolder, which: Which) -> Path:
    if which == "best" or isinstance(which, int):
        path = folder.best_model if which == "best" else checkpoint_path(folder.path, "rl_model", which)
        if not path.exists():
            names = ", ".join(sorted(each.name for each in folder.path.glob("*.zip")))
            raise InputError(f"{folder.path} has no {path.name}. Its models are: {names or 'none yet'}.")
        return path
    if which is None and folder.model.exists():
        return folder.model
    if not list_checkpoints(folder.path, "rl_model"):
        if folder.model.exists():
            raise InputError(f"{folder.path} has no checkpoint. Leave out --load-last-checkpoint to play its final model.")
        raise InputError(f"{folder.path} has no model yet. Continue it with `sb3-ext train --resume`.")
    path = Path(newest_checkpoint(folder.path, "rl_model", with_buffer=False).name)
    if which is None:
        warnings.warn(f"{folder.path} has not finished, so {path.name} plays.", stacklevel=1)
    return path
