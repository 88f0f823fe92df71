"""Scoring, recording, showing and filming the model of a run."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium as gym
import imageio.v2 as imageio
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.envs.vec.preprocessing import PREPROCESSORS, preprocessing_of
from sb3_ext.envs.vec.raw_frames import raw_space_of
from sb3_ext.evaluation.cross_play import cross_play
from sb3_ext.evaluation.results import Evaluation, warn_of_opposed_returns
from sb3_ext.evaluation.scoring import MAX_EVALUATION_ENVS, evaluate
from sb3_ext.evaluation.sides import check_sides
from sb3_ext.imitation.demonstrations.data import Demonstrations
from sb3_ext.imitation.demonstrations.recording import record
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.views import layout_of
from sb3_ext.persistence.loading import NO_BUFFER, load
from sb3_ext.persistence.model_file import SAVED_ENV, env_entries, model_preprocessing
from sb3_ext.spaces.batches import entries_of
from sb3_ext.system.atomic import write_atomically
from sb3_ext.zoo.building import build_raw_env, held_out_kwargs, prepare, sides_in, with_preprocessing
from sb3_ext.zoo.config import Config, config_from
from sb3_ext.zoo.played_model import PlayedModel, zip_of
from sb3_ext.zoo.trained_agent import adopt_zoo_statistics, warn_of_missing_statistics

_VIDEO_SUFFIXES = (".mp4", ".gif")


@dataclass(frozen=True)
class Playback:
    """Which model plays, and how."""

    played: PlayedModel
    seed: int
    deterministic: bool
    n_envs: int | None
    env_kwargs: dict[str, Any]
    max_episode_steps: int | None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for ``evaluate``. ``max_episode_steps`` defaults to the one that ``train`` was given."""
        cap = self.max_episode_steps or self.played.settings.max_episode_steps
        return {"seed": self.seed, "deterministic": self.deterministic, "max_episode_steps": cap}

    def config(self) -> Config:
        """The validated part of the run's config that describes its env and its evaluations."""
        return _env_config_of(self.played)


def _env_config_of(played: PlayedModel) -> Config:
    return config_from(played.env_config, prepare(played.settings), str(played.config_source))


class Length(NamedTuple):
    """How long to play. Playing stops at whichever limit comes first, and ``None`` sets no limit."""

    n_episodes: int | None
    n_steps: int | None


class _OutOfStepsError(Exception):
    pass


@contextmanager
def _model_and_env(
    playback: Playback, default_n_envs: int, is_held_out: bool = True, **env_kwargs: Any
) -> Iterator[tuple[BaseAlgorithm, VecEnv]]:
    played = playback.played
    with as_input_errors():
        config = playback.config()
        model = load(played.path, device=played.settings.device, custom_objects=NO_BUFFER)
        if is_held_out:
            env_kwargs |= held_out_kwargs(played.settings, config)
        env = build_raw_env(played.settings, config, playback.n_envs or default_n_envs, **(env_kwargs | playback.env_kwargs))
        if hasattr(model, SAVED_ENV):
            played.warn_of_other_wrappers(getattr(model, SAVED_ENV)["env"], env)
        else:
            env = _with_zoo_preprocessing(env, config, played, model)
        if hasattr(model, "_for_agents_of"):
            model = model._for_agents_of(env)
        _check_fits(played, model, env)
    with closing(env):
        yield model, env


def raw_env_of(played: PlayedModel, env_kwargs: dict[str, Any]) -> VecEnv:
    """One env of a run or a zip, without the model's normaliser and frame stack."""
    config = _env_config_of(played)
    env = build_raw_env(replace(played.settings, vec_env=played.vec_env, env_workers=1), config, 1, **env_kwargs)
    while isinstance(env, PREPROCESSORS):  # The config's vec_env_wrapper may list them.
        env = env.venv
    return env


def own_env_of(model_or_path: object, model: BaseAlgorithm) -> VecEnv | None:
    """The raw env that a run or a zip names, or ``None`` if it names none that can be built here with all its wrappers."""
    if not isinstance(model_or_path, (str, os.PathLike)):
        return None
    path = Path(model_or_path)
    try:
        played = PlayedModel.of_zip(zip_of(path), None, None, [])
        env = raw_env_of(played, {})
    except (ImportError, ValueError, gym.error.Error):
        return None
    if not played.missing_wrappers(env_entries(model)["env"], env):
        return env
    env.close()
    return None


def _with_zoo_preprocessing(env: VecEnv, config: Config, played: PlayedModel, model: BaseAlgorithm) -> VecEnv:
    """Add the config's normaliser and frame stack, for a zip from SB3 or RL Zoo, which stores neither."""
    env = with_preprocessing(env, config)
    if played.folder is not None:
        adopt_zoo_statistics(env, played.folder, played.path)
    elif config.values.get("normalize"):
        raise InputError(f"The config normalises, but {played.path} holds no statistics. Pass its run's folder instead.")
    else:
        warn_of_missing_statistics(played.path, model)
    return env


def _check_fits(played: PlayedModel, model: BaseAlgorithm, env: VecEnv) -> None:
    steps = model_preprocessing(model)
    needed = raw_space_of(model.observation_space, steps)
    # The env has some of the model's steps already, if the config's vec_env_wrapper lists them.
    shared_steps = {name: step for name, step in preprocessing_of(env).items() if name in steps}
    observed = raw_space_of(env.observation_space, shared_steps)
    # Shapes are sorted, since SB3 transposes images by itself.
    sizes = [{key: sorted(each.shape or ()) for key, each in entries_of(space).items()} for space in (needed, observed)]
    acts_alike = layout_of(model.action_space) == layout_of(env.action_space)
    if sizes[0] != sizes[1] or not acts_alike:
        raise InputError(
            f"{played.path} maps {needed} to {model.action_space}, but {played.settings.env} has {observed} and "
            f"{env.action_space}. Check --env, and pass any wrappers and frame_stack in a config with -conf."
        )


def score(playback: Playback, n_episodes: int) -> dict[str, Any]:
    """The model's results, in the form that ``eval --json`` prints."""
    with _model_and_env(playback, min(n_episodes, MAX_EVALUATION_ENVS)) as (model, env):
        with as_input_errors():
            sides = sides_in(playback.config())
            check_sides(model, **sides)
        result = evaluate(model, env, n_episodes, **playback.arguments(), **sides)
    warn_of_opposed_returns(result)
    folder = playback.played.folder
    return {
        "mean_reward": result.mean_reward,
        "std_reward": result.std_reward,
        "success_rate": result.success_rate,
        "agent_rewards": result.agent_rewards,
        "timesteps": model.num_timesteps,
        "train_episodes": None if folder is None else folder.count_training_episodes(),
        **({"episode_stats": result.episode_stats} if result.episode_stats else {}),
        **({"outcomes": result.outcomes} if result.outcomes else {}),
        **({"agent_outcomes": result.agent_outcomes} if result.agent_outcomes else {}),
    }


def demonstrate(playback: Playback, n_episodes: int) -> Demonstrations:
    """Record the model's episodes as demonstrations. Unlike ``score``, it plays the training levels, not held-out ones."""
    with _model_and_env(playback, min(n_episodes, MAX_EVALUATION_ENVS), is_held_out=False) as (model, env):
        return record(model, env, n_episodes, **playback.arguments())


def score_pairs(
    playback: Playback, rows: list[Path], columns: list[Path], agent: str | None, n_episodes: int, score: str | None
) -> tuple[str, list[str], list[list[Evaluation]]]:
    """Run ``cross_play`` on the zips.

    :param agent: The agent or group that the rows play. The default is the first agent.
    :return: That name, the agents that it stands for, and the table of evaluations.
    """
    with _model_and_env(playback, min(n_episodes, MAX_EVALUATION_ENVS)) as (model, env), as_input_errors():
        if not isinstance(model.policy, SplitPolicy):
            raise InputError(f"{playback.played.path} holds a single policy. Pass runs or zips of a Dual algorithm.")
        agent = agent or next(iter(model.policy.agents))
        table = cross_play(agent, rows, columns, env, n_episodes, score=score, device=model.device, **playback.arguments())
        return agent, model.policy.named(agent), table


def _play(playback: Playback, length: Length, model: BaseAlgorithm, env: VecEnv, draw: Callable[[VecEnv], Any]) -> list[float]:
    steps = count()
    returns: list[float] = []

    def on_step(env: VecEnv) -> None:
        if next(steps) == length.n_steps:
            raise _OutOfStepsError
        draw(env)

    # With a limit on steps, each call plays one episode in each env, so that the limit loses only the last call's returns.
    n_at_once = env.num_envs if length.n_steps or not length.n_episodes else length.n_episodes
    with suppress(_OutOfStepsError):
        while length.n_episodes is None or len(returns) < length.n_episodes:
            seed = (playback.seed + len(returns)) % 2**32
            arguments: dict[str, Any] = playback.arguments() | {"seed": seed}
            returns += evaluate(model, env, n_at_once, on_step=on_step, **arguments).episode_rewards
    return returns[: length.n_episodes]


def show(playback: Playback, length: Length, in_window: bool) -> list[float]:
    """Play, in the env's own window or without rendering, and return each episode's return."""
    env_kwargs: dict[str, Any] = {"render_mode": "human"} if in_window else {}
    with _model_and_env(playback, 1, **env_kwargs) as (model, env):
        return _play(playback, length, model, env, lambda _: None)


def film(playback: Playback, length: Length, video: Path) -> list[float]:
    """Play into a video file, which is written atomically, and return each episode's return."""
    if video.suffix.lower() not in _VIDEO_SUFFIXES:
        raise InputError(f"Cannot write a video as {video.name!r}. End the name with {' or '.join(_VIDEO_SUFFIXES)}.")
    with _model_and_env(playback, 1) as (model, env), TemporaryDirectory() as scratch:
        if env.render_mode != "rgb_array":
            raise InputError(f"{playback.played.settings.env} cannot be filmed: it needs the render mode 'rgb_array'.")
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
    except Exception as error:  # Each renderer raises a different class.
        raise InputError(
            f"The env could not draw a frame ({error!r}). Without a screen, MuJoCo needs EGL "
            "(Debian: libegl1 libgl1-mesa-dri), or OSMesa with MUJOCO_GL=osmesa."
        ) from error
