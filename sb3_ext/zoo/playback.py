"""Scoring, recording, showing and filming the model of a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import imageio.v2 as imageio
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.on_policy.team.cross_play import cross_play
from sb3_ext.base.errors import InputError, as_input_errors
from sb3_ext.common.atomic import write_atomically
from sb3_ext.common.checkpoints import checkpoint_path, list_checkpoints, newest_checkpoint
from sb3_ext.common.demonstrations.data import Demonstrations
from sb3_ext.common.demonstrations.recording import record
from sb3_ext.common.evaluation import MAX_EVALUATION_ENVS, Evaluation, evaluate
from sb3_ext.common.loading import NO_BUFFER, load
from sb3_ext.common.model_file import SAVED_ENV
from sb3_ext.common.split_policy import SplitPolicy
from sb3_ext.zoo.building import build_raw_env, prepare, with_preprocessing
from sb3_ext.zoo.config import config_from
from sb3_ext.zoo.run_folder import RunFolder
from sb3_ext.zoo.schema import RUN_KEYS
from sb3_ext.zoo.trained_agent import adopt_zoo_statistics

_VIDEO_SUFFIXES = (".mp4", ".gif")


@dataclass(frozen=True)
class Playback:
    """Which model of which run plays, and how.

    :param which: A name, the steps of a checkpoint, or ``None`` for the final model.
    """

    folder: RunFolder
    seed: int
    deterministic: bool
    which: Literal["best", "last checkpoint"] | int | None
    n_envs: int | None
    env_kwargs: dict[str, Any]

    def model_path(self) -> Path:
        """The chosen file. For a run that has not finished, its newest whole checkpoint stands in for the final model."""
        folder = self.folder
        if self.which == "best" or isinstance(self.which, int):
            path = folder.best_model if self.which == "best" else checkpoint_path(folder.path, "rl_model", self.which)
            if not path.exists():
                names = ", ".join(sorted(each.name for each in folder.path.glob("*.zip")))
                raise InputError(f"{folder.path} has no {path.name}. Its models are: {names or 'none yet'}.")
            return path
        if self.which is None and folder.model.exists():
            return folder.model
        if not list_checkpoints(folder.path, "rl_model"):
            if folder.model.exists():
                raise InputError(f"{folder.path} has no checkpoint. Leave out --load-last-checkpoint to play its final model.")
            raise InputError(f"{folder.path} has no model yet. Continue it with `sb3-ext train --resume`.")
        path = Path(newest_checkpoint(folder.path, "rl_model", with_buffer=False).name)
        if self.which is None:
            warnings.warn(f"{folder.path} has not finished, so {path.name} plays.", stacklevel=1)
        return path


class Length(NamedTuple):
    """Playing stops at whichever of these comes first."""

    n_episodes: int | None
    n_steps: int | None


class _OutOfStepsError(Exception):
    pass


@contextmanager
def _model_and_env(playback: Playback, default_n_envs: int, **env_kwargs: Any) -> Iterator[tuple[BaseAlgorithm, VecEnv]]:
    folder = playback.folder
    with as_input_errors():
        # The model holds the other settings.
        written = {key: value for key, value in folder.written_config().items() if key in RUN_KEYS and key != "callback"}
        config = config_from(written, prepare(folder.settings), str(folder.config))
        path = playback.model_path()
        model = load(path, device=folder.settings.device, custom_objects=NO_BUFFER)
        env = build_raw_env(folder.settings, config, playback.n_envs or default_n_envs, **(env_kwargs | playback.env_kwargs))
        if not hasattr(model, SAVED_ENV):
            env = with_preprocessing(env, config)
            adopt_zoo_statistics(env, folder, path)
    with closing(env):
        yield model, env


def score(playback: Playback, n_episodes: int) -> dict[str, Any]:
    """The model's results, in the form that ``eval --json`` prints."""
    with _model_and_env(playback, min(n_episodes, MAX_EVALUATION_ENVS)) as (model, env):
        result = evaluate(model, env, n_episodes, seed=playback.seed, deterministic=playback.deterministic)
    return {
        "mean_reward": result.mean_reward,
        "std_reward": result.std_reward,
        "success_rate": result.success_rate,
        "agent_rewards": result.agent_rewards,
        "timesteps": model.num_timesteps,
        "train_episodes": playback.folder.count_training_episodes(),
        **({"episode_stats": result.episode_stats} if result.episode_stats else {}),
    }


def demonstrate(playback: Playback, n_episodes: int) -> Demonstrations:
    """The episodes that ``score`` plays."""
    with _model_and_env(playback, min(n_episodes, MAX_EVALUATION_ENVS)) as (model, env):
        return record(model, env, n_episodes, seed=playback.seed, deterministic=playback.deterministic)


def score_pairs(playbacks: list[Playback], agent: str | None, n_episodes: int) -> tuple[str, list[list[Evaluation]]]:
    """The agent that was swapped, by default the first, and the ``cross_play`` of the runs on the first one's env."""
    with _model_and_env(playbacks[0], min(n_episodes, MAX_EVALUATION_ENVS)) as (model, env), as_input_errors():
        if not isinstance(model.policy, SplitPolicy):
            raise InputError(f"{playbacks[0].folder.path} holds a single policy. Pass runs of a Dual algorithm.")
        agent, paths = agent or next(iter(model.policy.agents)), [each.model_path() for each in playbacks]
        return agent, cross_play(agent, paths, paths, env, n_episodes, seed=playbacks[0].seed)


def _play(playback: Playback, length: Length, model: BaseAlgorithm, env: VecEnv, draw: Callable[[VecEnv], Any]) -> list[float]:
    steps, returns = count(), list[float]()

    def on_step(env: VecEnv) -> None:
        if next(steps) == length.n_steps:
            raise _OutOfStepsError
        draw(env)

    # Under a limit on steps, one episode of each env at a time, so that the limit cuts off only the last.
    n_at_once = env.num_envs if length.n_steps or not length.n_episodes else length.n_episodes
    with suppress(_OutOfStepsError):
        while length.n_episodes is None or len(returns) < length.n_episodes:
            seed = (playback.seed + len(returns)) % 2**32
            returns += evaluate(
                model, env, n_at_once, seed=seed, deterministic=playback.deterministic, on_step=on_step
            ).episode_rewards
    return returns[: length.n_episodes]


def show(playback: Playback, length: Length, in_window: bool) -> list[float]:
    """Play, in the env's own window or unseen, and return the returns."""
    with _model_and_env(playback, 1, **({"render_mode": "human"} if in_window else {})) as (model, env):
        return _play(playback, length, model, env, lambda _: None)


def film(playback: Playback, length: Length, video: Path) -> list[float]:
    """Play into a video file, which appears only once it is whole, and return the returns."""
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
            returns = _play(playback, length, model, env, lambda e: writer.append_data(_frame(e)))
        with as_input_errors():
            write_atomically(video, recording.read_bytes())
    return returns


def _frame(env: VecEnv) -> Any:
    try:
        return env.render()
    except Exception as error:  # Each renderer fails in a way of its own.
        raise InputError(
            f"The env could not draw a frame ({error!r}). Without a screen, MuJoCo needs EGL "
            "(Debian: libegl1 libgl1-mesa-dri), or OSMesa with MUJOCO_GL=osmesa."
        ) from error
