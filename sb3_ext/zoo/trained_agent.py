"""Starting a new run from a saved model (``-i``), and reading the normalisation statistics of RL Zoo's models."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.core.registry import algorithm_class, algorithm_name
from sb3_ext.core.schedules import ScheduleFunction
from sb3_ext.core.trust import is_safe_mode
from sb3_ext.envs.vec.normalization import set_statistics, statistics_of
from sb3_ext.envs.vec.preprocessing import preprocessing_of
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.persistence.checkpoint_names import companion_path
from sb3_ext.persistence.loading import algorithm_in, restore_model
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.persistence.old_files import unpickle
from sb3_ext.persistence.safe_unpickling import unpickle_safely
from sb3_ext.persistence.stored_schedules import adjusted_schedules
from sb3_ext.persistence.vetting import buffer_source
from sb3_ext.training.off_policy.buffered import OtherEnvCountError
from sb3_ext.zoo.run_folder import RunFolder

# Only the constructor reads these settings, so a loaded model keeps its saved values.
_CONSTRUCTOR_ONLY = ("policy", "policy_kwargs", "use_sde", "zero_policy", "use_rms_prop", "rms_prop_eps", "stats_window_size")
_SPENT_RATE = 0.1
"""A rate below this share of its peak counts as near zero."""
_N_PROBES = 101


def adopt_zoo_statistics(env: VecEnv, folder: RunFolder, model_path: Path) -> None:
    """If ``env`` has a normaliser, give it the statistics that RL Zoo saved beside the model."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None:
        set_statistics(normalizer, statistics_of(zoo_normalizer(folder, model_path)))


def zoo_normalizer(folder: RunFolder, model_path: Path) -> VecNormalize:
    """The normaliser that RL Zoo kept beside a model."""
    if not folder.normalizer.exists():
        raise InputError(f"{model_path} was trained with normalisation, but {folder.normalizer} is missing. Restore it.")
    try:
        content = folder.normalizer.read_bytes()
        saved = unpickle_safely(content, str(folder.normalizer)) if is_safe_mode() else unpickle(content)
    except InputError:
        raise
    except Exception as error:  # What pickle raises depends on which bytes are wrong.
        raise DamagedFileError(str(folder.normalizer), error) from error
    if not isinstance(saved, VecNormalize):
        raise DamagedFileError(str(folder.normalizer), "it holds no VecNormalize")
    # RL Zoo writes that file with each best model, and again at the end.
    if model_path.name != (folder.model if folder.model.exists() else folder.best_model).name:
        warnings.warn(
            f"RL Zoo kept no statistics for {model_path.name}. With those of another moment, it may play much worse.",
            stacklevel=1,
        )
    vars(saved).setdefault("norm_obs_keys", None)  # SB3 had none before version 1.4.
    return saved


def warn_of_missing_statistics(path: Path, model: BaseAlgorithm) -> None:
    """Warn if an SB3 zip that plays without statistics was trained with them. Only an on-policy model reveals that."""
    if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
        warnings.warn(
            f"{path} was trained with VecNormalize, but does not hold its statistics, so it may play much worse. Load it with "
            "sb3_ext.load(path, env), where env has the saved VecNormalize, and save it again.",
            stacklevel=1,
        )


def check_model_exists(path: Path) -> None:
    """Refuse an ``-i`` that names no file. As in SB3, the path may lack its ``.zip``."""
    if not (path.is_file() or Path(f"{path}.zip").is_file()):
        inside = f" In a run's folder it is {path / '<env>.zip'}." if path.is_dir() else ""
        raise InputError(f"-i needs a model's zip, but there is no file {path}.{inside}")


def load_to_train(algorithm: type[BaseAlgorithm], path: Path, env: VecEnv, kwargs: dict[str, Any]) -> BaseAlgorithm:
    """Load the model in ``path`` to train on ``env``, with ``kwargs`` as its new settings, and any saved replay buffer."""
    check_model_exists(path)
    file = ModelFile.read(path)
    path = Path(file.name)
    name, is_stock = algorithm_name(algorithm)
    held = algorithm_in(file)
    if held != name:
        raise InputError(f"{path} holds no {algorithm.__name__}." + (f" Pass --algo {held}." if held else ""))
    if is_stock and name:
        for option in getattr(algorithm_class(name), "_structural_options", ()):
            if file.manifest.get("options", {}).get(option):
                raise _not_for_stock(algorithm, path, option)
    _match_preprocessing(file, env)
    constructor_only = (*_CONSTRUCTOR_ONLY, *getattr(algorithm, "_structural_options", ()))
    settings = {key: value for key, value in kwargs.items() if key not in constructor_only}
    try:
        model = restore_model(algorithm, file, env, tensorboard_log=None, **settings)
    except (AttributeError, KeyError) as error:  # SB3 finds no attribute for a saved optimiser or tensor.
        raise InputError(
            f"The config leaves no place for part of {path} ({error}). Pass its run's config with -conf."
        ) from error
    if is_stock and isinstance(model.policy, RecurrentPolicy):
        raise _not_for_stock(algorithm, path, "a policy with memory")
    ignored = [key for key in constructor_only if key in kwargs and not _has_setting(model, key, kwargs[key])]
    if ignored:
        warnings.warn(f"{path.name} keeps its own {' and '.join(ignored)}. The config's have no effect with -i.", stacklevel=1)
    if getattr(model, "replay_buffer", None) is not None:
        _load_replay_buffer(model, path)
    return model


def restart_schedules(model: BaseAlgorithm) -> None:
    """Reset the step count, which every schedule follows. A warm-up that has ended is not repeated."""
    for name in ("learning_starts", "random_steps"):
        if getattr(model, name, 0):
            setattr(model, name, max(getattr(model, name) - model.num_timesteps, 0))
    model.num_timesteps = 0
    model._episode_num = 0
    model._current_progress_remaining = 1.0


def warn_of_spent_rates(model: BaseAlgorithm, n_more_steps: int) -> None:
    """Warn if a learning-rate schedule stays near zero throughout the model's next ``n_more_steps``."""
    if model.num_timesteps == 0:
        return
    remaining = n_more_steps / (model.num_timesteps + n_more_steps)
    for name, schedule in _learning_rates(model).items():
        ahead = max(map(schedule, np.linspace(remaining, 0, _N_PROBES).tolist()))
        peak = max(map(schedule, np.linspace(1, 0, _N_PROBES).tolist()))
        if ahead < _SPENT_RATE * peak:
            warnings.warn(
                f"The model is {1 - remaining:.0%} through the schedule of {name}, so this run starts at "
                f"{schedule(remaining):.2g}, down from {peak:.2g}. Pass --restart-schedules, or a constant rate.",
                stacklevel=1,
            )


def _learning_rates(model: BaseAlgorithm) -> dict[str, ScheduleFunction]:
    settings = {**vars(model), **adjusted_schedules(model)}
    for agent, kwargs in (settings.get("agent_kwargs") or {}).items():
        settings[f"{agent}'s learning_rate"] = kwargs.get("learning_rate")
    return {name: value for name, value in settings.items() if name.endswith("learning_rate") and callable(value)}


def _not_for_stock(algorithm: type[BaseAlgorithm], path: Path, part: str) -> InputError:
    return InputError(f"{path} has {part}, which SB3's {algorithm.__name__} lacks. Leave out --stock.")


def was_normalized(file: ModelFile) -> bool:
    """Whether the model was trained with ``VecNormalize``. For a model from RL Zoo, only its run's config tells."""
    if file.manifest:
        return "normalize" in file.manifest["preprocessing"]
    folder = RunFolder.holding(Path(file.name))
    return folder is not None and bool(folder.written_config().get("normalize"))


def _match_preprocessing(file: ModelFile, env: VecEnv) -> None:
    path = Path(file.name)
    folder = RunFolder.holding(path)
    had_normalizer = was_normalized(file)
    if had_normalizer != ("normalize" in preprocessing_of(env)):
        state, cure = ("was trained with", "true") if had_normalizer else ("has no statistics for", "false")
        raise InputError(f"{path} {state} normalisation. Pass its run's config with -conf, or -params normalize:{cure}.")
    if not file.manifest and folder is not None:
        adopt_zoo_statistics(env, folder, path)


def _has_setting(model: BaseAlgorithm, key: str, value: Any) -> bool:
    if key == "policy":
        return model.policy_aliases.get(value, value) is model.policy_class
    if key == "policy_kwargs":
        return all(model.policy_kwargs.get(name) == each for name, each in (value or {}).items())
    own = getattr(model, key, getattr(model, f"_{key}", None))
    return (list(own) if isinstance(own, tuple) else own) == value


def _buffer_settings(buffer: Any) -> list[Any]:
    names = "buffer_size", "n_steps", "optimize_memory_usage", "n_sampled_goal", "goal_selection_strategy"
    return [type(buffer), *(getattr(buffer, name, None) for name in names)]


def _load_replay_buffer(model: Any, path: Path) -> None:
    candidates = companion_path(path, "replay_buffer"), path.with_name("replay_buffer.pkl")
    saved = next((each for each in candidates if each.exists()), None)
    if saved is None:
        _warm_up_again(model, f"There is no replay buffer beside {path.name} (--save-replay-buffer)")
        return
    configured = model.replay_buffer
    try:
        model.load_replay_buffer(buffer_source(model, saved))
        fits = model.replay_buffer.n_envs == model.n_envs
    except OtherEnvCountError:
        fits = False
    if not fits:
        model.replay_buffer = configured
        _warm_up_again(model, f"{saved.name} holds the steps of another number of envs")
    elif _buffer_settings(configured) != _buffer_settings(model.replay_buffer):
        warnings.warn(f"{saved.name} keeps its own size and kind. The config's have no effect with -i.", stacklevel=1)


def _warm_up_again(model: Any, reason: str) -> None:
    warnings.warn(f"{reason}, so the run warms up again.", stacklevel=1)
    model.learning_starts += model.num_timesteps
