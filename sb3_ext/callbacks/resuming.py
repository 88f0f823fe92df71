"""Continuing a run from a checkpoint, as if it had never stopped."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ext.callbacks.checkpoint import CheckpointCallback, arithmetic_of, use_deterministic_torch
from sb3_ext.callbacks.curriculum import CurriculumCallback
from sb3_ext.callbacks.rank_state import as_seen_by, n_ranks_in
from sb3_ext.callbacks.state import CallbackStates
from sb3_ext.core.errors import InputError
from sb3_ext.core.objects import describe
from sb3_ext.core.overrides import trusted
from sb3_ext.core.trust import UntrustedFileError, is_safe_mode, safe_mode
from sb3_ext.core.versions import differences, warn_of_new_versions
from sb3_ext.distributed.ranks import Ranks, joined_ranks
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.restoring import changed_settings, describe_env, set_env_state, undo_edits, vec_wrapper_names
from sb3_ext.envs.vec.normalization import set_statistics
from sb3_ext.envs.vec.preprocessing import for_training, preprocessing_of, settings_of
from sb3_ext.persistence import model_settings
from sb3_ext.persistence.checkpoint_names import companion_path, list_checkpoints, prefix_of
from sb3_ext.persistence.checkpoint_trust import check_has_no_links, checkpoint_needs
from sb3_ext.persistence.checkpoints import newest_checkpoint, read_checkpoint
from sb3_ext.persistence.loading import class_in, restore_model, saved_attributes
from sb3_ext.persistence.log_files import reopen_logger, set_pending_values
from sb3_ext.persistence.loop_state import set_loop_state
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.persistence.run_lock import run_lock
from sb3_ext.persistence.stored_schedules import REPLACED_LR_SCHEDULE, rebuilt_schedule_names
from sb3_ext.persistence.vetting import buffer_source
from sb3_ext.training.callback_tree import run_before_rollouts, walk

_INEXACT = "The run goes on, but not exactly as it would have."
_MACHINE_ARGUMENTS = {"device", "verbose", "distributed", "n_threads"}


@trusted
class _Restorer(BaseCallback):
    """Undoes the side effects of starting ``learn``, at the point of the loop where the checkpoint was taken.

    :param lost: The names of the state that could not be restored so far.
    """

    _is_stateless = True

    def __init__(self, file: ModelFile, lost: list[str]) -> None:
        super().__init__()
        self._file_name = file.name
        self._training = file.manifest["training"]
        self._lost = lost

    def _on_training_start(self) -> None:
        self.locals["is_resumed"] = True
        self._settings = model_settings.settings_of_model(self.model)
        self._schedules = {name: each for name, each in vars(self.model).items() if callable(each)}
        self._weights = deepcopy(self.model.policy.state_dict())
        self._stop_listening = run_before_rollouts(self.locals["callback"], self._restore, first=True)

    def _restore(self) -> None:
        self._stop_listening()
        training = self._training
        callbacks = CallbackStates.of_run(self.locals)
        # The original callbacks' on_training_start already ran before the checkpoint. A new callback's changes must stay.
        if callbacks.are_among(training["callbacks"]):
            self._undo_training_start()
        self._weights = {}
        lost = [*self._lost, *callbacks.restore(training["callbacks"])]
        set_pending_values(self.logger, training["logger"])
        if training["loop"] is not None:
            set_loop_state(self.model, training["loop"])
        if "settings" in training:
            lost += model_settings.unrestored_settings(training["settings"], model_settings.settings_of_model(self.model))
        self._warn(lost)

    def _undo_training_start(self) -> None:
        now = model_settings.settings_of_model(self.model)
        model_settings.set_values(self.model, model_settings.differing_values(self._settings, now))
        vars(self.model).update(self._schedules)
        if self._weights.keys() == self.model.policy.state_dict().keys():
            self.model.policy.load_state_dict(self._weights)
        if self._training["env"] is not None:
            undo_edits(self.training_env, self._training["env"])

    def _warn(self, lost: list[str]) -> None:
        if lost:
            warnings.warn(
                f"The run had changed {', '.join(lost)}, which a checkpoint cannot hold. {_INEXACT} Keep such state as plain "
                "data, or give its env or callback state_dict() and load_state_dict().",
                stacklevel=1,
            )
        saved = self._training["arithmetic"]
        now = arithmetic_of(self.model)
        # The number of threads only counts on the torch back end.
        compared = [key for key in saved if saved[key] is not None and now[key] is not None]
        changes = differences({key: saved[key] for key in compared}, {key: now[key] for key in compared})
        if changes:
            warnings.warn(f"Since {self._file_name} was written, {'; '.join(changes)}. {_INEXACT}", stacklevel=1)

    def _on_step(self) -> bool:
        return True


def resume(
    path: str | os.PathLike[str],
    env: Any,
    callback: MaybeCallback = None,
    *,
    progress_bar: bool = False,
    algorithm: type[BaseAlgorithm] | None = None,
    safe: bool = False,
    **kwargs: Any,
) -> BaseAlgorithm:
    """Continue a run from a checkpoint to its original ``total_timesteps``, and return the model.

    Anything that keeps the run from continuing exactly gives a warning.

    :param path: A checkpoint, or the folder of a ``CheckpointCallback``, whose newest undamaged checkpoint is used.
    :param env: A new env, built like the original one. The run's ``VecNormalize`` and ``VecFrameStack`` are added if it lacks
        them.
    :param callback: New callbacks, built like the original ones. Their state is restored.
    :param algorithm: The model's class, if it is your own.
    :param safe: Run no code from the checkpoint or its replay buffer, as in ``load``. Only logs inside the checkpoint's folder
        are continued.
    :param kwargs: Passed to SB3's ``load``, such as ``device``, ``n_threads`` and ``verbose``. Resume a data-parallel run on
        every rank. With ``distributed=True``, only rank 0 reads ``path``.
    """
    with safe_mode(safe):
        return _resume(Path(path), env, callback, progress_bar, algorithm, kwargs)


def _resume(
    path: Path,
    env: Any,
    callback: MaybeCallback,
    progress_bar: bool,
    algorithm: type[BaseAlgorithm] | None,
    kwargs: dict[str, Any],
) -> BaseAlgorithm:
    callbacks = [
        each if isinstance(each, BaseCallback) else ConvertCallback(each)
        for each in (callback if isinstance(callback, list) else [callback])
    ]
    savers = [each for each in walk(CallbackList(callbacks)) if isinstance(each, CheckpointCallback)]
    file, ranks = _own_checkpoint(path, savers, kwargs.get("distributed"))
    training = file.manifest["training"]
    configs = [each.config for each in savers]
    if is_safe_mode():
        _check_needs_no_trust(file, callbacks)
    if configs and training["config"] not in configs:
        _refuse_changes(file, "config", training["config"], configs[0])
    is_leader = ranks is None or ranks.is_leader
    with run_lock(Path(file.name).parent, prefix_of(Path(file.name))) if is_leader else nullcontext():
        model = _restore_model(file, env, algorithm, kwargs)
        vars(model).update(training.get("progress", {}))
        if ranks is not None:
            vars(model)["_ranks"] = ranks
        remaining = training["total_timesteps"] - model.num_timesteps
        if remaining <= 0:
            return model
        saved = n_ranks_in(file)
        size = 1 if ranks is None else ranks.size
        if is_leader and saved != size:
            warnings.warn(f"{file.name} was written by {saved} rank(s), and now there are {size}. {_INEXACT}", stacklevel=1)
        lost = _restore_buffer_envs_and_logs(model, file, kwargs.get("verbose") if is_leader else 0)
        for each in walk(CallbackList(callbacks)):
            if isinstance(each, CurriculumCallback):
                each._expect_resume(are_envs_restored=model._last_obs is not None)
        arguments = {"reset_num_timesteps": False, "progress_bar": progress_bar, **training["learn_arguments"]}
        return model.learn(remaining, [_Restorer(file, lost), *callbacks], **arguments)


def _check_needs_no_trust(file: ModelFile, callbacks: list[BaseCallback]) -> None:
    curricula = [each for each in walk(CallbackList(callbacks)) if isinstance(each, CurriculumCallback)]
    needs = checkpoint_needs(file.manifest["training"], [name for each in curricula for name in each._courses])
    if needs:
        raise UntrustedFileError(file.name, needs)
    check_has_no_links(Path(file.name).parent)


def _own_checkpoint(path: Path, savers: list[CheckpointCallback], distributed: bool | None) -> tuple[ModelFile, Ranks | None]:
    """The checkpoint as this rank needs it. With ``distributed=True`` only the leader needs to reach the file."""
    file = None if distributed else _find_checkpoint(path, savers)
    if file is not None and distributed is None:
        distributed = file.manifest["options"].get("distributed")
    ranks = joined_ranks() if distributed else None
    if ranks is None:
        return file or _find_checkpoint(path, savers), None
    with ranks.failing_together():
        file = (file or _find_checkpoint(path, savers)) if ranks.is_leader else None
    return as_seen_by(ranks.rank, ranks.broadcast(file)), ranks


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
    changes = differences(saved, now)
    if changes:
        raise InputError(
            f"The {what} has changed since {file.name} was written: {'; '.join(changes)}. "
            "Undo that to resume, or start a new run."
        )


def _restore_model(file: ModelFile, env: Any, algorithm: type[BaseAlgorithm] | None, kwargs: dict[str, Any]) -> BaseAlgorithm:
    manifest = file.manifest
    training = manifest["training"]
    if algorithm is None:
        algorithm = class_in(file)
        if algorithm is None or algorithm.__name__ != manifest["class"]:
            raise InputError(f"{file.name} holds a {manifest['class']}. Pass that class as resume(..., algorithm=...).")
    vec_env = as_vec_env(env, training["stack"]["n_envs"])
    if manifest["env"] and (description := describe_env(vec_env)):
        _refuse_changes(file, "env", {**manifest["env"], "package": None}, {**description, "package": None})
    normalizer = unwrap_vec_normalize(vec_env)
    if normalizer is not None and "normalize" in manifest["preprocessing"]:
        set_statistics(normalizer, manifest["preprocessing"]["normalize"]["statistics"])  # Overwrite any that it has.
    vec_env = for_training(vec_env, manifest["preprocessing"])
    # A run may freeze its normaliser or change its other settings, so those do not count as a different env.
    changed = {"training", *changed_settings(training["env"] or {})}
    stack = {"n_envs": vec_env.num_envs, "VecEnv wrappers": vec_wrapper_names(vec_env)}
    saved_stack = training["stack"] | _wrapper_settings(manifest["preprocessing"], changed)
    _refuse_changes(file, "env", saved_stack, stack | _wrapper_settings(preprocessing_of(vec_env), changed))
    if training["deterministic_torch"]:
        use_deterministic_torch()
    model = restore_model(algorithm, file, vec_env, _optimizer_rebuilder(training), force_reset=False, **kwargs)
    _restore_settings(model, file, {*kwargs, *(kwargs.get("custom_objects") or {})} - _MACHINE_ARGUMENTS)
    return model


def _optimizer_rebuilder(training: dict[str, Any]) -> Callable[[BaseAlgorithm], None] | None:
    return partial(model_settings.rebuild_optimizers, training["settings"]) if "settings" in training else None


def _restore_settings(model: BaseAlgorithm, file: ModelFile, overridden: set[str]) -> None:
    """Restore the settings that the run had changed and ``load`` rebuilt, unless they follow from ``overridden`` arguments."""
    training = file.manifest["training"]
    as_loaded = model
    if overridden:
        as_loaded = restore_model(type(model), file, None, _optimizer_rebuilder(training), device="cpu", verbose=0)
    model.lr_schedule = vars(model).pop(REPLACED_LR_SCHEDULE, model.lr_schedule)
    rebuilt = set(rebuilt_schedule_names(type(model), file.stock_data()))
    for name, schedule in saved_attributes(file, rebuilt - overridden).items():
        if describe(schedule, {}) != describe(getattr(as_loaded, name, None), {}):
            setattr(model, name, schedule)
    if "settings" in training:
        changed = model_settings.differing_values(training["settings"], model_settings.settings_of_model(as_loaded))
        model_settings.set_values(model, changed, skipped_keys=overridden)


def _wrapper_settings(preprocessing: dict[str, Any], left_out: set[str]) -> dict[str, Any]:
    return {
        f"{kind}'s {name}": value
        for kind, step in preprocessing.items()
        for name, value in settings_of(step).items()
        if name not in left_out
    }


def _cut_episodes(buffer: Any) -> None:
    """End a replay buffer's open episodes as a time limit would, so that no goal or n-step return reaches into the next."""
    if hasattr(buffer, "truncate_last_trajectory"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # SB3's warning is meant for callers of load_replay_buffer.
            buffer.truncate_last_trajectory()
    elif buffer is not None and buffer.size() and buffer.handle_timeout_termination:
        is_open = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, is_open] = 1
        buffer.timeouts[buffer.pos - 1, is_open] = 1


def _restore_buffer_envs_and_logs(model: Any, file: ModelFile, verbose: int | None) -> list[str]:
    """Return the names of the env state that the run had changed, and that could not be restored."""
    training = file.manifest["training"]
    path = Path(file.name)
    warn_of_new_versions(file.name, file.manifest["versions"], _INEXACT)
    if model.device.type == "cuda" and not training["deterministic_torch"]:
        warnings.warn(f"CUDA repeats itself only with deterministic_torch (--deterministic-torch). {_INEXACT}", stacklevel=1)
    if getattr(model, "replay_buffer", None) is not None:
        buffer_path = companion_path(path, "replay_buffer")
        if buffer_path.exists():
            model.load_replay_buffer(buffer_source(model, buffer_path), truncate_last_traj=False)
        else:
            warnings.warn(
                f"{buffer_path} is missing (save_replay_buffer), so the buffer starts empty. {_INEXACT}", stacklevel=1
            )
    to_console = None if verbose is None else verbose >= 1
    model.set_logger(reopen_logger(training["logger"], path.parent, model.num_timesteps, to_console))
    if training["env"] is None:  # This rank is new.
        model._last_obs = None
        return []
    failure, lost = set_env_state(model.env, training["env"])
    if failure is not None:
        warnings.warn(f"Starting new episodes, because {failure}. {_INEXACT}", stacklevel=1)
        model._last_obs = None
        _cut_episodes(getattr(model, "replay_buffer", None))
        (training["loop"] or {}).pop("backlog", None)  # Its old episodes would run on into the new ones.
        model.env.seed(((model.seed or 0) + model.num_timesteps) % 2**31)
    return lost
