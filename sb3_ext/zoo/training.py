"""Training a config in a run folder, from the start or from its newest checkpoint."""

import pickle
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.base.errors import as_input_errors
from sb3_ext.callbacks import EvalCallback
from sb3_ext.callbacks.resuming import resume
from sb3_ext.common.atomic import remove_partial_files, write_atomically
from sb3_ext.common.checkpoints import list_checkpoints, run_lock
from sb3_ext.common.model_file import save_model
from sb3_ext.zoo.building import build_callbacks, build_logger, build_model, build_training_env
from sb3_ext.zoo.config import Config
from sb3_ext.zoo.run_folder import RunFolder


def train(folder: RunFolder, config: Config, *, is_new: bool, verbose: int, progress: bool) -> signal.Signals | None:
    """Train to the config's total, and write the final model. If a signal stops the run first, return that signal.

    :param is_new: Whether the folder was made just now, and so goes again if the run cannot be built.
    """
    settings = folder.settings
    if settings.num_threads > 0:
        th.set_num_threads(settings.num_threads)
    with run_lock(folder.path), ExitStack() as closing:
        remove_partial_files(folder.path)
        has_checkpoints = bool(list_checkpoints(folder.path, "rl_model"))
        with as_input_errors(), ExitStack() as on_failure:
            if is_new:
                on_failure.callback(shutil.rmtree, folder.path)
            env = build_training_env(settings, config, folder.path)
            closing.callback(_close, env)
            callbacks: list[Any] = build_callbacks(folder, config, verbose)
            for evaluation in (each for each in callbacks if isinstance(each, EvalCallback)):
                closing.callback(_close, evaluation.eval_env)
            model = None if has_checkpoints else build_model(settings, config, env, verbose)
            on_failure.pop_all()
        if model is None:
            print(f"Resuming {folder.path}", flush=True)
            model = resume(folder.path, env, callbacks, progress_bar=progress, device=settings.device, verbose=verbose)
        else:
            print(
                f"Training {type(model).__name__} on {settings.env} with seed {settings.seed}, into {folder.path}", flush=True
            )
            model.set_logger(build_logger(folder, model))
            logging: dict[str, Any] = {"log_interval": settings.log_interval} if settings.log_interval > 0 else {}
            model.learn(config.values["n_timesteps"], callbacks, progress_bar=progress, **logging)
        if hasattr(model, "_logger"):
            model.logger.close()
        if (stop_signal := callbacks[0].stop_signal) is None:
            _write_final_model(folder.model, folder.normalizer, model)
    return stop_signal


def _close(env: Any) -> None:
    try:
        env.close()
    except (EOFError, OSError):
        pass  # A worker has died, and the error that says why is already on its way.


def _write_final_model(path: Path, normalizer_path: Path, model: BaseAlgorithm) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        write_atomically(normalizer_path, pickle.dumps(normalizer))
    save_model(model, path)  # Last, since it marks the run as finished.
