"""From a config to envs and a model. Here, and only here, a config's dotted paths are imported."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import CSVOutputFormat, Logger
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import configure_logger, get_device
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from sb3_ext.callbacks import CheckpointCallback, CurriculumCallback, EvalCallback
from sb3_ext.core.env_ids import OBSTACLE_TOWER
from sb3_ext.core.registry import algorithm_class, algorithm_name
from sb3_ext.core.schedules import first_value
from sb3_ext.core.trust import UntrustedFileError, is_safe_mode, may_use
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.envs.catalog import env_constructor, import_packages
from sb3_ext.envs.factory import make_vec_env, normalized
from sb3_ext.envs.foreign.interpreter import Interpreter
from sb3_ext.envs.single_env import with_pettingzoo_wrappers, wrapped
from sb3_ext.envs.vec.adjusting import EnvAttribute
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv
from sb3_ext.envs.vec.remote import RemoteVecEnv
from sb3_ext.evaluation.scoring import MAX_EVALUATION_ENVS
from sb3_ext.evaluation.sides import check_sides
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.persistence.run_lock import run_lock
from sb3_ext.spaces.policy_spaces import has_start
from sb3_ext.training.device import first_device
from sb3_ext.zoo.config import Config, config_path, parse_assignments, read_config
from sb3_ext.zoo.run_folder import RunFolder, RunSettings, env_file_name
from sb3_ext.zoo.run_trust import check_may_start
from sb3_ext.zoo.schema import NOISE_KEYS, RUN_KEYS, Import, with_imports, with_partners
from sb3_ext.zoo.tracking import TrackingCallback
from sb3_ext.zoo.trained_agent import load_to_train, restart_schedules, warn_of_spent_rates, was_normalized

DEFAULT_SAVE_SECONDS = 60
DEFAULT_KEPT_CHECKPOINTS = 3


def prepare(settings: RunSettings) -> type[BaseAlgorithm]:
    """Import the run's packages, set its threads, check that its device and env exist, and return its algorithm."""
    check_may_start(settings)
    import_packages(settings.gym_packages, settings.env_python)
    algorithm = algorithm_class(settings.algo, stock=settings.stock)
    try:
        device = get_device(first_device(settings.device))
    except RuntimeError:
        raise ValueError(f"--device {settings.device!r} is not a torch device. Use auto, cpu, cuda or cuda:N.") from None
    if settings.device.startswith("cuda") and device.type == "cpu":
        warnings.warn(f"Torch finds no GPU, so --device {settings.device} runs on the CPU.", stacklevel=1)
    if settings.env_python is None:
        env_constructor(settings.env)
    else:
        Interpreter(settings.env_python).executable()
    if settings.given_threads is not None:
        th.set_num_threads(settings.given_threads)
    return algorithm


def config_for(settings: RunSettings, path: Path | None, overrides: dict[str, Any] | None = None) -> Config:
    """``prepare`` the run, and read its config. ``path`` is the value of ``-conf``, or ``None`` for the shipped config."""
    algorithm = prepare(settings)
    can_normalize = path is not None or not settings.trained_agent or was_normalized(ModelFile.read(settings.trained_agent))
    return read_config(config_path(path, settings.algo), algorithm, settings.env, overrides, can_normalize=can_normalize)


def _load_wrappers(wrappers: list[Import]) -> list[Callable[[Any], Any]]:
    return [partial(wrapper.load(), **with_imports(wrapper.kwargs)) for wrapper in wrappers]


def build_raw_env(
    settings: RunSettings,
    config: Config,
    n_envs: int,
    monitor_dir: Path | None = None,
    *,
    env_function: Callable[..., gym.Env] | None = None,
    **env_kwargs: Any,
) -> VecEnv:
    """The run's vector env with its wrappers, but without the normaliser and the frame stack, which a saved model holds.

    :param env_function: Builds one env, in place of the run's env id.
    :param env_kwargs: Overrides of the config's ``env_kwargs``.
    """
    values = with_imports(config.values)
    monitor_kwargs = {key: tuple(v) if isinstance(v, list) else v for key, v in (values.get("monitor_kwargs") or {}).items()}
    classes: dict[str, type[SubprocVecEnv] | type[RemoteVecEnv] | type[GymnasiumVecEnv] | None] = {
        "subproc": SubprocVecEnv if n_envs > 1 else None,
        "remote": RemoteVecEnv,
        "vector": GymnasiumVecEnv,
    }
    constructor: str | Callable[..., Any] = env_function or settings.env
    if values.get("pettingzoo_wrapper"):
        if settings.env_python is not None:
            raise ValueError("pettingzoo_wrapper needs the env in this interpreter. Leave out --env-python.")
        build = env_function or env_constructor(settings.env)
        constructor = partial(with_pettingzoo_wrappers, build, _load_wrappers(values["pettingzoo_wrapper"]))
    wrappers = _load_wrappers(values.get("env_wrapper", []))
    env = make_vec_env(
        constructor,
        n_envs,
        settings.stream_seed,
        monitor_dir=None if monitor_dir is None else str(monitor_dir),
        wrapper_class=partial(wrapped, wrappers=wrappers) if wrappers else None,
        env_kwargs={**(values.get("env_kwargs") or {}), **env_kwargs},
        vec_env_cls=classes.get(settings.vec_env),
        monitor_kwargs=monitor_kwargs,
        n_workers=settings.env_workers if isinstance(settings.env_workers, int) else 1,
        python=None if settings.env_python is None else Interpreter(settings.env_python, settings.gym_packages),
    )
    return wrapped(env, _load_wrappers(values.get("vec_env_wrapper", [])))


def held_out_kwargs(settings: RunSettings, config: Config) -> dict[str, Any]:
    """The env kwargs that select held-out levels, if the env has such levels and the config chooses no others."""
    has_towers = settings.env == OBSTACLE_TOWER and "towers" not in (config.values.get("env_kwargs") or {})
    return {"towers": "evaluation"} if has_towers else {}


def build_evaluation_env(settings: RunSettings, config: Config) -> VecEnv:
    """The raw env on which the run is evaluated while it trains."""
    n_envs = settings.n_eval_envs or min(settings.eval_episodes, MAX_EVALUATION_ENVS)
    env_kwargs = held_out_kwargs(settings, config) | parse_assignments(settings.eval_env_kwargs)
    return build_raw_env(settings, config, n_envs, **env_kwargs)


def build_training_env(settings: RunSettings, config: Config, monitor_dir: Path | None) -> VecEnv:
    """The run's training env, with its wrappers, normaliser and frame stack."""
    env = with_preprocessing(build_raw_env(settings, config, config.values.get("n_envs", 1), monitor_dir), config)
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        for name in config.values.get("curriculum") or ():
            EnvAttribute(env, name, is_reset=False)  # Raises for an unknown name, while a new run's folder can still go.
        on_failure.pop_all()
    return env


def with_preprocessing(env: VecEnv, config: Config) -> VecEnv:
    """Wrap a raw env in the config's normaliser and then its frame stack, which is RL Zoo's order."""
    values = config.values
    normalize = values.get("normalize", False)
    if normalize is not False:
        kwargs = {} if normalize is True else normalize
        if "gamma" in kwargs and callable(values.get("gamma")):
            raise ValueError("The normaliser follows the schedule of gamma. Remove the gamma under normalize.")
        # VecNormalize refuses discrete observations, but a shipped default config must work for those too.
        if kwargs.get("norm_reward", True) or isinstance(env.observation_space, (spaces.Box, spaces.Dict)):
            env = normalized(env, **{"gamma": first_value(values.get("gamma", 0.99)), **kwargs})
    if n_stack := values.get("frame_stack"):
        env = VecFrameStack(env, n_stack)
    return env


def build_model(settings: RunSettings, config: Config, env: VecEnv, verbose: int, **overrides: Any) -> BaseAlgorithm:
    """A new model, or the one loaded from ``trained_agent``. If the config names no policy, a new model gets an MLP."""
    algorithm = algorithm_class(settings.algo, stock=settings.stock)
    _check_supports_space_starts(algorithm, env)
    kwargs = with_imports({key: value for key, value in config.values.items() if key not in RUN_KEYS | NOISE_KEYS})
    if kwargs.get("partners"):
        kwargs["partners"] = {name: with_partners(source) for name, source in kwargs["partners"].items()}
    if config.values.get("noise_type"):
        kwargs["action_noise"] = _action_noise(config, env.action_space)
    kwargs |= {"seed": settings.stream_seed, "device": settings.device, "verbose": verbose, **overrides}
    if settings.trained_agent:
        model = load_to_train(algorithm, Path(settings.trained_agent), env, kwargs)
        if settings.restart_schedules:
            restart_schedules(model)
        warn_of_spent_rates(model, config.values["n_timesteps"])
    else:
        kwargs.setdefault("policy", default_policy(algorithm, env.observation_space))
        model = algorithm(env=env, **kwargs)
    if "action_noise" in kwargs and callable(config.values.get("noise_std")):
        vars(model)["noise_std"] = config.values["noise_std"]
    check_sides(model, **sides_in(config))
    return model


def sides_in(config: Config) -> dict[str, Any]:
    """The config's ``score`` and ``opponent``, as keyword arguments for ``evaluate``."""
    return {"score": config.values.get("score"), "opponent": with_partners(config.values.get("opponent"))}


def _check_supports_space_starts(algorithm: type[BaseAlgorithm], env: VecEnv) -> None:
    _, is_stock = algorithm_name(algorithm)
    for space in (env.observation_space, env.action_space):
        if has_start(space) and is_stock:
            raise ValueError(
                f"The env has {space}, but SB3's {algorithm.__name__} ignores the start of a space. Use one of sb3_ext's own "
                "algorithms, or count from 0 in an env_wrapper."
            )


def default_policy(algorithm: type[BaseAlgorithm], observation_space: gym.Space) -> str:
    """The name of the algorithm's MLP policy for this observation space."""
    prefix = "MultiInput" if isinstance(observation_space, spaces.Dict) else "Mlp"
    return next((name for name in algorithm.policy_aliases if name.startswith(prefix)), "MlpPolicy")


def _action_noise(config: Config, space: gym.Space) -> ActionNoise:
    if not isinstance(space, spaces.Box):
        raise ValueError(f"noise_type needs continuous actions, but the env has {space}. Remove it from the config.")
    noise_class = NormalActionNoise if config.values["noise_type"] == "normal" else OrnsteinUhlenbeckActionNoise
    return noise_class(np.zeros(space.shape), np.full(space.shape, first_value(config.values["noise_std"])))


def build_logger(folder: RunFolder, model: BaseAlgorithm) -> Logger:
    """SB3's logger for the console and TensorBoard, which also writes ``progress.csv``."""
    root = folder.settings.tensorboard_log
    tensorboard_log = None if root is None else str(Path(root, env_file_name(folder.settings.env)))
    name = type(model).__name__
    with ExitStack() as stack:
        # SB3 names the log folder by the next free number, which a parallel job could take at the same moment.
        if tensorboard_log is not None and folder.settings.n_jobs > 1:
            stack.enter_context(run_lock(Path(tensorboard_log), name, seconds_to_wait=60))
        logger = configure_logger(model.verbose, tensorboard_log, name)
    logger.output_formats.append(CSVOutputFormat(str(folder.progress)))
    return logger


def build_callbacks(
    folder: RunFolder, settings: RunSettings, config: Config, verbose: int, ranks: Ranks | None
) -> list[BaseCallback]:
    """The run's callbacks: checkpoints first, then evaluation and W&B tracking if they are on, then the config's own."""
    total = config.values["n_timesteps"]
    is_leader = ranks is None or ranks.is_leader
    n_envs = config.values.get("n_envs", 1) * (1 if ranks is None else ranks.size)
    is_timed = settings.save_freq is None
    save_freq = settings.save_freq or -1
    keep = settings.keep_checkpoints or (DEFAULT_KEPT_CHECKPOINTS if is_timed else -1)
    # The flags count steps over all envs, but a callback counts its calls, one for each step of the vector env.
    callbacks: list[BaseCallback] = [
        CheckpointCallback(
            max(save_freq // n_envs, 1) if save_freq > 0 else None,
            folder.path,
            save_replay_buffer=True,
            verbose=verbose,
            save_seconds=DEFAULT_SAVE_SECONDS if is_timed else None,
            keep_last=keep if keep > 0 else None,
            deterministic_torch=settings.deterministic_torch,
            config={
                "algo": settings.algo,
                "stock": settings.stock,
                "env": settings.env,
                "seed": settings.seed,
                **config.written,
            },
        )
    ]
    eval_freq = max(total // 20, min(total, 25_000)) if settings.eval_freq is None else settings.eval_freq
    if eval_freq > 0 and is_leader:
        callbacks.append(
            EvalCallback(
                build_evaluation_env(settings, config),
                n_eval_episodes=settings.eval_episodes,
                eval_freq=max(eval_freq // n_envs, 1),
                log_path=folder.path,
                best_model_save_path=folder.path,
                verbose=verbose,
                max_episode_steps=settings.max_episode_steps,
                **sides_in(config),
            )
        )
    if settings.track and not may_use("--track"):
        raise UntrustedFileError("The run", ["--track"])
    if settings.track and is_leader:
        callbacks.append(TrackingCallback(folder, config))
    return [*callbacks, *build_listed_callbacks(config)]


def build_listed_callbacks(config: Config) -> list[BaseCallback]:
    """The callbacks that the config lists, and a ``CurriculumCallback`` if it has a curriculum."""
    listed = [each.load()(**with_imports(each.kwargs)) for each in config.values.get("callback", [])]
    curriculum = config.values.get("curriculum")
    if curriculum and is_safe_mode():
        raise UntrustedFileError("The config", ["a curriculum, which may call any method that the env can reach"])
    return [*listed, CurriculumCallback(curriculum)] if curriculum else listed
