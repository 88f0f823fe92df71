"""``make_model``: building a model from a config in Python, as ``sb3-ext train`` does."""

import os
import secrets
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.core.registry import algorithm_class
from sb3_ext.core.schedules import has_shape
from sb3_ext.zoo.building import build_model, build_raw_env, with_preprocessing
from sb3_ext.zoo.config import config_path, read_config
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.schema import NOISE_KEYS, RUN_KEYS, key_types


def make_model(
    algo: str,
    env: str | Callable[..., gym.Env],
    *,
    seed: int | None = None,
    config: str | os.PathLike[str] | None = None,
    n_workers: int = 1,
    verbose: int = 0,
    **settings: object,
) -> BaseAlgorithm:
    """Build the untrained model that ``sb3-ext train`` would start from, with the config's envs, normaliser and settings.

    Call ``learn`` to train it. The config's ``n_timesteps``, callbacks and curriculum are not part of the model.

    :param algo: The algorithm's name, as for ``--algo``, such as ``"sac"``.
    :param env: An env id, which also selects the config's section, or a function that returns a new env, which selects the
        section ``default``.
    :param seed: As for ``--seed``: the model and its envs get a seed derived from it, so that runs with neighbouring seeds
        share no env seed. By default it is drawn at random.
    :param config: A YAML file, or the name of a shipped one such as ``"ppo_recurrent.yml"``. The default is the algorithm's
        shipped config.
    :param n_workers: The number of processes that step the envs, this one included.
    :param settings: Overrides of the config. Write a value as in a config, or pass any argument that the algorithm's
        constructor takes, including ``device`` and ``n_threads``.
    """
    if not isinstance(env, str) and not callable(env):
        raise TypeError(f"The config builds its own envs. Pass an id, or a function such as `lambda: MyEnv()`, not {env}.")
    if "n_timesteps" in settings:
        raise TypeError("n_timesteps is no setting of a model. Pass it to learn().")
    algo = algo.lower()
    algorithm = algorithm_class(algo)
    run = RunSettings(
        algo,
        env if isinstance(env, str) else "default",
        secrets.randbelow(2**31) if seed is None else seed,
        independent_seed=True,
        env_workers=n_workers,
    )
    overrides = {key: value for key, value in settings.items() if _is_for_config(algorithm, key, value)}
    constructor_kwargs = {key: value for key, value in settings.items() if key not in overrides}
    path = config_path(None if config is None else Path(config), algo)
    # The caller passes the steps to learn().
    chosen = read_config(path, algorithm, run.env, {"n_timesteps": 1, **overrides})
    if chosen.values.get("callback"):
        warnings.warn("The config's callbacks are not part of the model. Pass them to learn().", stacklevel=2)
    if chosen.values.get("curriculum"):
        warnings.warn("The config's curriculum is not part of the model. Pass learn() a CurriculumCallback.", stacklevel=2)
    with ExitStack() as on_failure:
        env_function = None if isinstance(env, str) else env
        vec_env = build_raw_env(run, chosen, chosen.values.get("n_envs", 1), env_function=env_function)
        on_failure.callback(vec_env.close)
        model = build_model(run, chosen, with_preprocessing(vec_env, chosen), verbose, **constructor_kwargs)
        on_failure.pop_all()
    return model


def _is_for_config(algorithm: type[BaseAlgorithm], key: str, value: object) -> bool:
    """Whether a setting overrides the config, or goes straight to the constructor.

    Python objects go to the constructor, except for ``gamma``, which the normaliser reads from the config.
    """
    is_spelled_as_data = isinstance(value, (str, int, float)) or has_shape(value)
    return key in RUN_KEYS | NOISE_KEYS or key == "gamma" or (key in key_types(algorithm) and is_spelled_as_data)
