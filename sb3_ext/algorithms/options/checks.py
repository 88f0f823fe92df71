"""The checks of OptionA3C's arguments."""

import math
from typing import Any, get_args

import cloudpickle
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.options.player import RewardName
from sb3_ext.envs.factory import as_vec_env


def single_raw_env(env: Any) -> VecEnv:
    """Convert ``env`` to a VecEnv, and refuse it if it has several envs or any VecEnv wrapper."""
    vec_env = as_vec_env(env)
    if vec_env.num_envs != 1:
        raise ValueError(f"OptionA3C takes one env, not {vec_env.num_envs}. To play several, pass n_workers.")
    if vec_env is not vec_env.unwrapped:
        raise ValueError(
            f"Options read raw observations, so OptionA3C takes no {type(vec_env).__name__}. "
            "Wrap the env itself, or scale observations for the networks with features=."
        )
    return vec_env


def check_arguments(model: Any) -> None:
    """Check ``ent_coef``, ``discount``, ``controller_reward`` and the observation space."""
    if not math.isfinite(model.ent_coef):
        raise ValueError(f"ent_coef must be a finite number, not {model.ent_coef}.")
    for name, choices in {"discount": ("duration", "decision"), "controller_reward": get_args(RewardName)}.items():
        if getattr(model, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {getattr(model, name)!r}.")
    if isinstance(model.observation_space, spaces.Tuple):
        raise ValueError("Tuple observations are not supported. Wrap the env in gymnasium.wrappers.FlattenObservation.")


def check_picklable(part: Any, what: str, purpose: str = "saving") -> None:
    """Refuse an unpicklable ``part`` now, since saving would otherwise fail only after training."""
    try:
        cloudpickle.dumps(part)
    except Exception as error:  # The exception's type depends on the object.
        raise TypeError(
            f"{what} cannot be pickled for {purpose} ({error}). Capture no lock, open file, env or live model: make it inside "
            "the function, or load the model without its env."
        ) from error
