"""Training a config: in a run folder, from the start or from its newest checkpoint, or without writing anything."""

import pickle
import shutil
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.callbacks import EvalCallback
from sb3_ext.callbacks.resuming import resume
from sb3_ext.core.errors import NonFiniteError, RankError, as_input_errors
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.persistence.checkpoint_names import list_checkpoints
from sb3_ext.persistence.model_file import save_model
from sb3_ext.persistence.run_lock import run_lock
from sb3_ext.system.atomic import atomic_file, remove_partial_files, write_atomically
from sb3_ext.system.disk import TrackedFolder
from sb3_ext.zoo.building import build_callbacks, build_listed_callbacks, build_logger, build_model, build_training_env
from sb3_ext.zoo.config import Config
from sb3_ext.zoo.core_plan import plan_cores, warn_of_crowded_cores
from sb3_ext.zoo.run_folder import RunFolder, RunSettings
from sb3_ext.zoo.tracking import TrackingCallback


class Trained(NamedTuple):
    """How a run's training ended."""

    model: BaseAlgorithm
    stop_signal: signal.Signals | None
    """The signal that stopped training early, if any."""
    folder: RunFolder
    """The run's folder, which may have been renamed during training."""


def train(
    folder: RunFolder,
    config: Config,
    *,
    is_new: bool,
    verbose: int,
    progress: bool,
    extra_callbacks: Sequence[BaseCallback] = (),
    ranks: Ranks | None = None,
) -> Trained:
    """Train to the config's ``n_timesteps`` and write the final model, unless a signal stops the run first.

    If the folder holds checkpoints, training resumes from the newest.

    :param is_new: Whether the folder was just created, and so is removed if the envs or the model cannot be built.
    :param extra_callbacks: Callbacks to add to the run's own.
    :param ranks: The ranks of a data-parallel run. Only their leader reads and writes the folder.
    """
    is_leader = ranks is None or ranks.is_leader
    verbose *= is_leader
    tracked = TrackedFolder(folder.path)
    # The folder is removed after the cleanup, since Windows cannot remove a folder whose files are open.
    with ExitStack() as on_build_failure, ExitStack() as cleanup:
        with nullcontext() if ranks is None else ranks.failing_together():
            has_checkpoints = is_leader and _lock_folder(folder, cleanup)
        has_checkpoints = has_checkpoints if ranks is None else ranks.broadcast(has_checkpoints)
        if is_leader:
            tracked.create()
        if is_new and is_leader:
            on_build_failure.callback(shutil.rmtree, folder.path, ignore_errors=True)
        with nullcontext() if ranks is None else ranks.failing_together(), as_input_errors():
            cores = plan_cores(folder.settings, config)
            settings = cores.applied_to(folder.settings)
            machine_kwargs = cores.model_arguments() | ({} if ranks is None else {"distributed": True})
            env = build_training_env(settings, config, folder.path if is_leader else None)
            cleanup.callback(close_env, env)
            callbacks: list[Any] = [*build_callbacks(folder, settings, config, verbose, ranks), *extra_callbacks]
            _close_later(callbacks, cleanup)
            model = None if has_checkpoints else build_model(settings, config, env, verbose, **machine_kwargs)
        on_build_failure.pop_all()
        if is_leader:
            print(f"Resuming {folder.path}" if model is None else _announcement(model, folder, ranks), flush=True)
        if is_leader and (verbose >= 1 or "auto" in (folder.settings.env_workers, settings.num_threads)):
            print(f"Using {cores}", flush=True)
        if model is None:
            resume_kwargs = {"progress_bar": progress, "device": settings.device, "verbose": verbose, **machine_kwargs}
            with _reporting_divergence():
                model = resume(folder.path, env, callbacks, **resume_kwargs)  # type: ignore[arg-type]
            cleanup.callback(_close_logger, model)
        else:
            warn_of_crowded_cores(settings, model)
            _warn_if_all_is_warm_up(model, config.values["n_timesteps"])
            model.set_logger(build_logger(folder, model) if is_leader else Logger(None, []))
            cleanup.callback(_close_logger, model)
            _learn(model, settings, config, callbacks, progress)
        if tracked.path != folder.path.absolute():
            folder = folder.moved_to(tracked.path)
        stop_signal = callbacks[0].stop_signal
        if stop_signal is None and is_leader:
            _write_final_model(folder, model)
    return Trained(model, stop_signal, folder)


def _close_later(callbacks: list[Any], cleanup: ExitStack) -> None:
    checkpoints = callbacks[0]
    cleanup.callback(checkpoints._cleanup.close)  # SB3 tells no callback when learn() raises.
    for callback in callbacks:
        if isinstance(callback, EvalCallback):
            cleanup.callback(close_env, callback.eval_env)
        if isinstance(callback, TrackingCallback):
            cleanup.enter_context(callback.finishing(checkpoints))


def _lock_folder(folder: RunFolder, cleanup: ExitStack) -> bool:
    """Lock the folder, remove half-written files, and return whether it holds checkpoints."""
    cleanup.enter_context(run_lock(folder.path))
    remove_partial_files(folder.path)
    return bool(list_checkpoints(folder.path, "rl_model"))


def _warn_if_all_is_warm_up(model: BaseAlgorithm, n_timesteps: int) -> None:
    if isinstance(model, OffPolicyAlgorithm) and model.num_timesteps + n_timesteps <= model.learning_starts:
        warnings.warn(
            f"The run ends after {n_timesteps:,} steps, but updates begin after {model.learning_starts:,}, so it will learn "
            "nothing. Raise -n, or lower learning_starts with -params.",
            stacklevel=1,
        )


def _announcement(model: BaseAlgorithm, folder: RunFolder, ranks: Ranks | None) -> str:
    settings = folder.settings
    where = "" if ranks is None else f" on {ranks.size} ranks"
    return f"Training {type(model).__name__} on {settings.env} with seed {settings.seed}{where}, into {folder.path}"


@contextmanager
def unsaved_model(settings: RunSettings, config: Config) -> Iterator[tuple[BaseAlgorithm, list[BaseCallback]]]:
    """The model that ``train`` would start from and the config's callbacks, with no folder and no logs."""
    with ExitStack() as cleanup:
        with as_input_errors():
            cores = plan_cores(settings, config)
            env = build_training_env(cores.applied_to(settings), config, None)
            cleanup.callback(close_env, env)
            callbacks = build_listed_callbacks(config)
            model = build_model(settings, config, env, verbose=0, **cores.model_arguments())
        model.set_logger(Logger(None, []))
        yield model, callbacks


def train_unsaved(settings: RunSettings, config: Config, extra_callbacks: Sequence[BaseCallback]) -> BaseAlgorithm:
    """Train as ``train`` would, but write nothing, and return the model."""
    with unsaved_model(settings, config) as (model, callbacks):
        _learn(model, settings, config, [*callbacks, *extra_callbacks], progress=False)
    return model


def _learn(model: BaseAlgorithm, settings: RunSettings, config: Config, callbacks: list[Any], progress: bool) -> None:
    arguments: dict[str, Any] = {"progress_bar": progress, "reset_num_timesteps": not settings.trained_agent}
    if settings.log_interval > 0 or settings.log_interval < -1:
        arguments["log_interval"] = settings.log_interval if settings.log_interval > 0 else None
    with _reporting_divergence():
        model.learn(config.values["n_timesteps"], callbacks, **arguments)
    check_weights(model)


def check_weights(model: BaseAlgorithm) -> None:
    """Raise if a weight is not finite. Our algorithms stop before that happens, but SB3's own may train on with NaNs."""
    if not all(parameter.isfinite().all() for parameter in model.policy.parameters()):
        raise NonFiniteError(
            f"Training diverged: the weights are not finite at step {model.num_timesteps}. Lower the learning rate."
        )


@contextmanager
def _reporting_divergence() -> Iterator[None]:
    """Turn torch's refusal of a distribution's parameters, the first sign of divergence in SB3, into ``NonFiniteError``."""
    try:
        yield
    except ValueError as error:
        if "to satisfy the constraint" not in str(error):
            raise
        raise NonFiniteError("Training diverged: the policy's outputs are not finite. Lower the learning rate.") from error


def close_env(env: VecEnv) -> None:
    """Close a VecEnv whose workers may have died."""
    try:
        env.close()
    except (EOFError, OSError, RankError):
        pass  # The error that killed the workers is already being raised.


def _close_logger(model: BaseAlgorithm) -> None:
    if hasattr(model, "_logger"):
        model.logger.close()


def _write_final_model(folder: RunFolder, model: BaseAlgorithm) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        write_atomically(folder.normalizer, pickle.dumps(normalizer))
    if folder.settings.save_replay_buffer and (buffer := getattr(model, "replay_buffer", None)) is not None:
        with atomic_file(folder.replay_buffer) as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
    save_model(model, folder.model)  # Last, since it marks the run as finished.
