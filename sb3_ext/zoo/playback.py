"""Scoring, showing and filming the model of a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import imageio.v2 as imageio
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.base.errors import InputError, as_input_errors
from sb3_ext.common.atomic import write_atomically
from sb3_ext.common.checkpoints import checkpoint_path, list_checkpoints, newest_checkpoint
from sb3_ext.common.evaluation import MAX_EVALUATION_ENVS, Evaluation, evaluate
from sb3_ext.common.loading import NO_BUFFER, load
from sb3_ext.zoo.building import build_raw_env, config_for
from sb3_ext.zoo.run_folder import RunFolder

_VIDEO_SUFFIXES = (".mp4", ".gif")


@dataclass(frozen=True)
class Playback:
    """Which model of which run plays, and how.

    :param checkpoint: The steps of a checkpoint to play. Without it or ``best``, the final model plays.
    """

    folder: RunFolder
    n_episodes: int
    seed: int
    deterministic: bool
    best: bool = False
    checkpoint: int | None = None

    def model_path(self) -> Path:
        """The chosen file. For a run that has not finished, its newest whole checkpoint stands in for the final model."""
        folder = self.folder
        if self.best or self.checkpoint is not None:
            path = folder.best_model if self.best else checkpoint_path(folder.path, "rl_model", self.checkpoint or 0)
            if not path.exists():
                names = ", ".join(sorted(each.name for each in folder.path.glob("*.zip")))
                raise InputError(f"{folder.path} has no {path.name}. Its models are: {names or 'none yet'}.")
            return path
        if folder.model.exists():
            return folder.model
        if not list_checkpoints(folder.path, "rl_model"):
            raise InputError(f"{folder.path} has no model yet. Continue it with `sb3-ext train --resume`.")
        path = Path(newest_checkpoint(folder.path, "rl_model", with_buffer=False).name)
        warnings.warn(f"{folder.path} has not finished, so {path.name} plays.", stacklevel=1)
        return path

    def play(self, model: BaseAlgorithm, env: VecEnv, on_step: Callable[[VecEnv], None] | None = None) -> Evaluation:
        """Play the episodes."""
        return evaluate(model, env, self.n_episodes, seed=self.seed, deterministic=self.deterministic, on_step=on_step)


@contextmanager
def _model_and_env(playback: Playback, n_envs: int, **env_kwargs: Any) -> Iterator[tuple[BaseAlgorithm, VecEnv]]:
    with as_input_errors():
        settings = replace(playback.folder.settings, vec_env="dummy")
        config = config_for(settings, playback.folder.config)
        model = load(playback.model_path(), custom_objects=NO_BUFFER)
        env = build_raw_env(settings, config, n_envs, **env_kwargs)
    with closing(env):
        yield model, env


def score(playback: Playback) -> dict[str, Any]:
    """The model's results, in the form that ``eval --json`` prints."""
    with _model_and_env(playback, min(playback.n_episodes, MAX_EVALUATION_ENVS)) as (model, env):
        result = playback.play(model, env)
    return {
        "mean_reward": result.mean_reward,
        "std_reward": result.std_reward,
        "success_rate": result.success_rate,
        "agent_rewards": result.agent_rewards,
        "timesteps": model.num_timesteps,
        "train_episodes": playback.folder.count_training_episodes(),
    }


def show(playback: Playback) -> Evaluation:
    """Play in the env's own window."""
    with _model_and_env(playback, 1, render_mode="human") as (model, env):
        return playback.play(model, env)


def film(playback: Playback, video: Path) -> Evaluation:
    """Play into a video file, which appears only once it is whole."""
    if video.suffix.lower() not in _VIDEO_SUFFIXES:
        raise InputError(f"Cannot write a video as {video.name!r}. End the name with {' or '.join(_VIDEO_SUFFIXES)}.")
    with _model_and_env(playback, 1) as (model, env), TemporaryDirectory() as scratch:
        if env.render_mode != "rgb_array":
            raise InputError(f"{playback.folder.settings.env} cannot be filmed: it needs the render mode 'rgb_array'.")
        fps: Any = env.unwrapped.metadata.get("render_fps") or 30
        is_gif = video.suffix.lower() == ".gif"
        options = {"duration": 1000 / fps, "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 2}
        # The user's file name never reaches ffmpeg's command line.
        recording = Path(scratch, f"video{video.suffix.lower()}")
        with imageio.get_writer(recording, **options) as writer:
            result = playback.play(model, env, on_step=lambda e: writer.append_data(_frame(e)))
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
