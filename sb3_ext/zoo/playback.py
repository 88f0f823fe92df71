"""Scoring, showing and filming the model of a run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import imageio.v2 as imageio
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.base.errors import InputError, as_input_errors
from sb3_ext.common.atomic import write_atomically
from sb3_ext.common.evaluation import MAX_EVALUATION_ENVS, Evaluation, evaluate
from sb3_ext.common.loading import load
from sb3_ext.zoo.building import build_raw_env, config_for
from sb3_ext.zoo.run_folder import RunFolder

_VIDEO_SUFFIXES = (".mp4", ".gif")


@contextmanager
def _model_and_env(folder: RunFolder, n_envs: int, **env_kwargs: Any) -> Iterator[tuple[BaseAlgorithm, VecEnv]]:
    with as_input_errors():
        if not folder.model.exists():
            raise InputError(f"{folder.path} has no {folder.model.name}: the run has not finished.")
        settings = replace(folder.settings, vec_env="dummy")
        config = config_for(settings, folder.config)
        # Playing needs no replay buffer, which would take memory and, with HER, an env.
        model = load(folder.model, custom_objects={"replay_buffer_class": None, "replay_buffer_kwargs": {}, "buffer_size": 1})
        env = build_raw_env(settings, config, n_envs, **env_kwargs)
    with closing(env):
        yield model, env


def score(folder: RunFolder, n_episodes: int, seed: int, deterministic: bool) -> dict[str, Any]:
    """The final model's results, in the form that ``eval --json`` prints."""
    with _model_and_env(folder, min(n_episodes, MAX_EVALUATION_ENVS)) as (model, env):
        result = evaluate(model, env, n_episodes, seed=seed, deterministic=deterministic)
    return {
        "mean_reward": result.mean_reward,
        "std_reward": result.std_reward,
        "success_rate": result.success_rate,
        "agent_rewards": result.agent_rewards,
        "timesteps": model.num_timesteps,
        "train_episodes": folder.count_training_episodes(),
    }


def show(folder: RunFolder, n_episodes: int, seed: int, deterministic: bool) -> Evaluation:
    """Play in the env's own window."""
    with _model_and_env(folder, 1, render_mode="human") as (model, env):
        return evaluate(model, env, n_episodes, seed=seed, deterministic=deterministic)


def film(folder: RunFolder, n_episodes: int, seed: int, deterministic: bool, video: Path) -> Evaluation:
    """Play into a video file, which appears only once it is whole."""
    if video.suffix.lower() not in _VIDEO_SUFFIXES:
        raise InputError(f"Cannot write a video as {video.name!r}. End the name with {' or '.join(_VIDEO_SUFFIXES)}.")
    with _model_and_env(folder, 1) as (model, env), TemporaryDirectory() as scratch:
        if env.render_mode != "rgb_array":
            raise InputError(f"{folder.settings.env} cannot be filmed: it needs the render mode 'rgb_array'.")
        fps: Any = env.unwrapped.metadata.get("render_fps") or 30
        is_gif = video.suffix.lower() == ".gif"
        options = {"duration": 1000 / fps, "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 2}
        # The user's file name never reaches ffmpeg's command line.
        recording = Path(scratch, f"video{video.suffix.lower()}")
        with imageio.get_writer(recording, **options) as writer:
            result = evaluate(
                model, env, n_episodes, seed=seed, deterministic=deterministic, on_step=lambda e: writer.append_data(_frame(e))
            )
        with as_input_errors():
            write_atomically(video, recording.read_bytes())
    return result


def _frame(env: VecEnv) -> Any:
    try:
        return env.render()
    except Exception as error:  # Each renderer fails in a way of its own.
        raise InputError(
            f"The env could not draw a frame ({error!r}). Without a screen, MuJoCo needs EGL "
            "(Debian: libegl1 libgl1-mesa-dri), or OSMesa with MUJOCO_GL=osmesa."
        ) from error
