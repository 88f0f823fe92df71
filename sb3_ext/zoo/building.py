"""From a config to envs and a model. Here, and only here, a config's dotted paths are imported."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from sb3_ext.base.algorithms import algorithm_class
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.envs.factory import make_vec_env, normalized
from sb3_ext.zoo.config import Config, read_config
from sb3_ext.zoo.run_folder import RunSettings, env_file_name
from sb3_ext.zoo.schema import NOISE_KEYS, RUN_KEYS, Import, with_imports


def config_for(settings: RunSettings, path: Path, overrides: dict[str, Any] | None = None) -> Config:
    """Check that the run's algorithm and env exist, and read its config."""
    algorithm = algorithm_class(settings.algo, stock=settings.stock)
    for package in settings.gym_packages:
        import_module(package)
    env_constructor(settings.env)
    return read_config(path, algorithm, settings.env, overrides)


def _wrap(env: Any, wrappers: list[Import]) -> Any:
    for wrapper in wrappers:
        env = wrapper.load()(env, **with_imports(wrapper.kwargs))
    return env


def build_raw_env(
    settings: RunSettings, config: Config, n_envs: int, monitor_dir: Path | None = None, **env_kwargs: Any
) -> VecEnv:
    """The run's env with its wrappers, but without the normaliser and the frame stack, which a saved model brings."""
    values = with_imports(config.values)
    for wrapper in values.get("env_wrapper", []):
        wrapper.load()  # Here, where a failure is not hidden in a subprocess.
    monitor_kwargs = {key: tuple(v) if isinstance(v, list) else v for key, v in (values.get("monitor_kwargs") or {}).items()}
    env = make_vec_env(
        settings.env,
        n_envs,
        settings.seed,
        monitor_dir=None if monitor_dir is None else str(monitor_dir),
        wrapper_class=partial(_wrap, wrappers=values.get("env_wrapper", [])),
        env_kwargs={**(values.get("env_kwargs") or {}), **env_kwargs},
        vec_env_cls=SubprocVecEnv if settings.vec_env == "subproc" and n_envs > 1 else None,
        monitor_kwargs=monitor_kwargs,
    )
    return _wrap(env, values.get("vec_env_wrapper", []))


def build_training_env(settings: RunSettings, config: Config, monitor_dir: Path | None) -> VecEnv:
    """The run's whole env stack, in RL Zoo's order."""
    values = config.values
    env = build_raw_env(settings, config, values.get("n_envs", 1), monitor_dir)
    if (normalize := values.get("normalize", False)) is not False:
        env = normalized(env, **{"gamma": values.get("gamma", 0.99), **({} if normalize is True else normalize)})
    if n_stack := values.get("frame_stack"):
        env = VecFrameStack(env, n_stack)
    return env


def build_model(settings: RunSettings, config: Config, env: VecEnv, verbose: int) -> BaseAlgorithm:
    """A new model. Without a ``policy`` in the config, it gets the MLP that fits the observations."""
    algorithm = algorithm_class(settings.algo, stock=settings.stock)
    kwargs = with_imports({key: value for key, value in config.values.items() if key not in RUN_KEYS | NOISE_KEYS})
    try:
        get_device(settings.device)
    except RuntimeError:
        raise ValueError(f"--device {settings.device!r} is not a torch device. Use auto, cpu, cuda or cuda:N.") from None
    prefix = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    kwargs.setdefault("policy", next((name for name in algorithm.policy_aliases if name.startswith(prefix)), "MlpPolicy"))
    if config.values.get("noise_type"):
        kwargs["action_noise"] = _action_noise(config, env.action_space)
    log = None if settings.tensorboard_log is None else str(Path(settings.tensorboard_log, env_file_name(settings.env)))
    return algorithm(env=env, seed=settings.seed, device=settings.device, verbose=verbose, tensorboard_log=log, **kwargs)


def _action_noise(config: Config, space: gym.Space) -> ActionNoise:
    if not isinstance(space, spaces.Box):
        raise ValueError(f"noise_type needs continuous actions, but the env has {space}. Remove it from the config.")
    noise_class = NormalActionNoise if config.values["noise_type"] == "normal" else OrnsteinUhlenbeckActionNoise
    return noise_class(np.zeros(space.shape), np.full(space.shape, config.values["noise_std"]))


def build_callbacks(config: Config) -> list[BaseCallback]:
    """The callbacks that the config lists."""
    return [callback.load()(**with_imports(callback.kwargs)) for callback in config.values.get("callback", [])]
