"""Training a config into a run folder."""

import pickle
import shutil
from contextlib import ExitStack
from pathlib import Path

import torch as th

from sb3_ext.base.errors import as_input_errors
from sb3_ext.common.atomic import write_atomically
from sb3_ext.common.model_file import save_model
from sb3_ext.zoo.building import build_callbacks, build_model, build_training_env
from sb3_ext.zoo.config import Config
from sb3_ext.zoo.run_folder import RunFolder, RunSettings


def train(settings: RunSettings, config: Config, log_folder: Path, command: str, *, verbose: int, progress: bool) -> RunFolder:
    """Train into a new folder under ``log_folder``. A run that cannot be built leaves no folder."""
    if settings.num_threads > 0:
        th.set_num_threads(settings.num_threads)
    with ExitStack() as closing:
        with as_input_errors(), ExitStack() as on_failure:
            folder = RunFolder.create(log_folder, settings, config.written, command)
            on_failure.callback(shutil.rmtree, folder.path)
            env = build_training_env(settings, config, folder.path)
            closing.callback(env.close)
            model, callbacks = build_model(settings, config, env, verbose), build_callbacks(config)
            on_failure.pop_all()
        print(f"Training {type(model).__name__} on {settings.env} with seed {settings.seed}, into {folder.path}", flush=True)
        logging = {"log_interval": settings.log_interval} if settings.log_interval > 0 else {}
        model.learn(config.values["n_timesteps"], callbacks, progress_bar=progress, **logging)  # type: ignore[arg-type]
        if (normalizer := model.get_vec_normalize_env()) is not None:
            write_atomically(folder.normalizer, pickle.dumps(normalizer))
        save_model(model, folder.model)
    return folder
