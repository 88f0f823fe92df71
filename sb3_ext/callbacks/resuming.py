"""Continuing a run from a checkpoint, as if it had never stopped."""

import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.base.algorithms import algorithm_class
from sb3_ext.base.errors import InputError
from sb3_ext.base.ranks import Ranks, joined_ranks
from sb3_ext.callbacks.checkpoint import CheckpointCallback, arithmetic_of, use_deterministic_torch
from sb3_ext.callbacks.rank_state import as_seen_by, n_ranks_in
from sb3_ext.callbacks.state import set_callback_states
from sb3_ext.common.callback_tree import run_before_rollouts, walk
from sb3_ext.common.checkpoints import (
    companion_path,
    list_checkpoints,
    newest_checkpoint,
    prefix_of,
    read_checkpoint,
    run_lock,
)
from sb3_ext.common.loading import restore_model
from sb3_ext.common.log_files import reopen_logger, set_pending_values
from sb3_ext.common.loop_state import set_loop_state
from sb3_ext.common.model_file import ModelFile
from sb3_ext.common.schedules import REPLACED_LR_SCHEDULE
from sb3_ext.common.versions import differences, warn_of_new_versions
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.normalization import set_statistics
from sb3_ext.envs.preprocessing import for_training, preprocessing_of, settings_of
from sb3_ext.envs.restoring import describe_env, set_env_state, vec_wrapper_names

_INEXACT = "The run goes on, but not exactly as it would have."


class _Restorer(BaseCallback):
    """Undoes what starting ``learn`` did, at the very point of the loop where the checkpoint was taken."""

    _needs_scores = False
    _is_stateless = True

    def __init__(self, training: dict[str, Any]) -> None:
        super().__init__()
        self._training = training

    def _on_training_start(self) -> None:
        self._stop_listening = run_before_rollouts(self.locals["callback"], self._restore, first=True)

    def _restore(self) -> None:
        self._stop_listening()
        set_callback_states(self.locals["callback"], self._training["callbacks"])
        set_pending_values(self.logger, self._training["logger"])
        if self._training["loop"] is not None:
            set_loop_state(self.model, self._training["loop"])

    def _on_step(self) -> bool:
        return True


def resume(
    path: str | os.PathLike[str],
    env: Any,
    callback: MaybeCallback = None,
    *,
    progress_bar: bool = False,
    algorithm: type[BaseAlgorithm] | None = None,
    **kwargs: Any,
) -> BaseAlgorithm:
    """Train a run on from a checkpoint to its original total, and return the model. Anything inexact gives a warning.

    :param path: A checkpoint, or the folder of a ``CheckpointCallback``, whose newest whole checkpoint is used.
    :param env: A new env, built as the run's was. Its normaliser and frame stack are added if it lacks them.
    :param callback: New callbacks, built as the run's were. They get their state back.
    :param algorithm: The model's class, if it is your own.
    :param kwargs: For SB3's ``load``, such as ``device`` and ``verbose``. A data-parallel run is resumed on every rank,
        and with ``distributed=True`` only rank 0 reads ``path``.
    """
    callbacks = [
        each if isinstance(each, BaseCallback) else ConvertCallback(each)
        for each in (callback if isinstance(callback, list) else [callback])
    ]
    savers = [each for each in walk(CallbackList(callbacks)) if isinstance(each, CheckpointCallback)]
    file, ranks = _own_checkpoint(Path(path), savers, kwargs.get("distributed"))
    training, configs = file.manifest["training"], [each.config for each in savers]
    if configs and training["config"] not in configs:
        _refuse_changes(file, "config", training["config"], configs[0])
    is_leader = ranks is None or ranks.is_leader
    with run_lock(Path(file.name).parent, prefix_of(Path(file.name))) if is_leader else nullcontext():
        model = _restore_model(file, env, algorithm, kwargs)
        vars(model).update(training.get("progress", {}), **({} if ranks is None else {"_ranks": ranks}))
        if (remaining := training["total_timesteps"] - model.num_timesteps) <= 0:
            return model
        if is_leader and (saved := n_ranks_in(file)) != (size := 1 if ranks is None else ranks.size):
            warnings.warn(f"{file.name} was written by {saved} rank(s), and now there are {size}. {_INEXACT}", stacklevel=1)
        _restore_surroundings(model, file, kwargs.get("verbose") if is_leader else 0)
        arguments = {"reset_num_timesteps": False, "progress_bar": progress_bar, **training["learn_arguments"]}
        return model.learn(remaining, [_Restorer(training), *callbacks], **arguments)


def _own_checkpoint(path: Path, savers: list[CheckpointCallback], distributed: bool | None) -> tuple[ModelFile, Ranks | None]:
    """The checkpoint as this rank needs it. With ``distributed=True`` only the leader needs to reach the file."""
    file = None if distributed else _find_checkpoint(path, savers)
    if file is not None and distributed is None:
        distributed = file.manifest["options"].get("distributed")
    if (ranks := joined_ranks() if distributed else None) is None:
        return file or _find_checkpoint(path, savers), None
    with ranks.failing_together():
        file = (file or _find_checkpoint(path, savers)) if ranks.is_leader else None
    return as_seen_by(ranks.rank, ranks.leaders(file)), ranks


def _find_checkpoint(path: Path, savers: list[CheckpointCallback]) -> ModelFile:
    if not (path.exists() or Path(f"{path}.zip").exists()):
        raise FileNotFoundError(f"There is no {path}. Pass a checkpoint, or the save_path of the run's CheckpointCallback.")
    # Where a folder holds several kinds of checkpoint, the first callback that has written there decides.
    prefix = next((each.name_prefix for each in savers if path.is_dir() and list_checkpoints(path, each.name_prefix)), None)
    file = newest_checkpoint(path, prefix) if path.is_dir() else read_checkpoint(path)
    if file.manifest.get("training") is None:
        raise InputError(
            f"{file.name} holds a model, but not the state of its run. Resume from a file of sb3_ext's CheckpointCallback, "
            "or load() this one and call learn(..., reset_num_timesteps=False)."
        )
    return file


def _refuse_changes(file: ModelFile, what: str, saved: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := differences(saved, now):
        raise InputError(
            f"The {what} has changed since {file.name} was written: {'; '.join(changes)}. "
            "Undo that to resume, or start a new run."
        )


def _restore_model(file: ModelFile, env: Any, algorithm: type[BaseAlgorithm] | None, kwargs: dict[str, Any]) -> BaseAlgorithm:
    manifest, training = file.manifest, file.manifest["training"]
    if algorithm is None:
        algorithm = manifest["algorithm"] and algorithm_class(manifest["algorithm"], stock=manifest["stock"])
        if algorithm is None or algorithm.__name__ != manifest["class"]:
            raise InputError(f"{file.name} holds a {manifest['class']}. Pass that class as resume(..., algorithm=...).")
    vec_env = as_vec_env(env, training["stack"]["n_envs"])
    if manifest["env"] and (description := describe_env(vec_env)):
        _refuse_changes(file, "env", {**manifest["env"], "package": None}, {**description, "package": None})
    if (normalizer := unwrap_vec_normalize(vec_env)) is not None and "normalize" in manifest["preprocessing"]:
        set_statistics(normalizer, manifest["preprocessing"]["normalize"]["statistics"])  # Whatever it has seen.
    vec_env = for_training(vec_env, manifest["preprocessing"])
    _refuse_changes(file, "env", _stack_of(training["stack"], manifest["preprocessing"]), _stack_now(vec_env))
    if training["deterministic_torch"]:
        use_deterministic_torch()
    model = restore_model(algorithm, file, vec_env, force_reset=False, **kwargs)
    model.lr_schedule = vars(model).pop(REPLACED_LR_SCHEDULE, model.lr_schedule)
    return model


def _stack_of(stack: dict[str, Any], preprocessing: dict[str, Any]) -> dict[str, Any]:
    settings = {f"{kind}'s {name}": value for kind, step in preprocessing.items() for name, value in settings_of(step).items()}
    settings.pop("normalize's training", None)  # A run may freeze its statistics on the way.
    return {**stack, **settings}


def _stack_now(env: VecEnv) -> dict[str, Any]:
    return _stack_of({"n_envs": env.num_envs, "VecEnv wrappers": vec_wrapper_names(env)}, preprocessing_of(env))


def _cut_episodes(buffer: Any) -> None:
    """End a replay buffer's open episodes as a time limit would, so that no goal or n-step return reaches into the next."""
    if hasattr(buffer, "truncate_last_trajectory"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Its advice is for those who call load_replay_buffer.
            buffer.truncate_last_trajectory()
    elif buffer is not None and buffer.size() and buffer.handle_timeout_termination:
        is_open = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, is_open] = buffer.timeouts[buffer.pos - 1, is_open] = 1


def _restore_surroundings(model: Any, file: ModelFile, verbose: int | None) -> None:
    """The replay buffer, the envs and the logs."""
    training, path = file.manifest["training"], Path(file.name)
    warn_of_new_versions(file.name, file.manifest["versions"], _INEXACT)
    if changes := differences(training["arithmetic"], arithmetic_of(model)):
        warnings.warn(f"Since {file.name} was written, {'; '.join(changes)}. {_INEXACT}", stacklevel=1)
    if model.device.type == "cuda" and not training["deterministic_torch"]:
        warnings.warn(f"CUDA repeats itself only with deterministic_torch (--deterministic-torch). {_INEXACT}", stacklevel=1)
    if getattr(model, "replay_buffer", None) is not None:
        if (buffer_path := companion_path(path, "replay_buffer")).exists():
            model.load_replay_buffer(buffer_path, truncate_last_traj=False)
        else:
            warnings.warn(
                f"{buffer_path} is missing (save_replay_buffer), so the buffer starts empty. {_INEXACT}", stacklevel=1
            )
    if training["env"] is None:  # This rank is new.
        model._last_obs = None
    elif failure := set_env_state(model.env, training["env"]):
        warnings.warn(f"Starting new episodes, because {failure}. {_INEXACT}", stacklevel=1)
        model._last_obs = None
        _cut_episodes(getattr(model, "replay_buffer", None))
        model.env.seed(((model.seed or 0) + model.num_timesteps) % 2**31)
    to_console = None if verbose is None else verbose >= 1
    model.set_logger(reopen_logger(training["logger"], path.parent, model.num_timesteps, to_console))
