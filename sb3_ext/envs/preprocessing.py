"""The VecEnv wrappers that stand between an env's observations and a policy, as plain data that travels with a model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from sb3_ext.envs.normalization import SETTINGS, LeanVecNormalize, set_statistics, statistics_of

Preprocessing = dict[str, dict[str, Any]]
"""For each wrapper, innermost first: its arguments, and for ``normalize`` also its ``statistics``."""

_WRAPPERS: dict[str, type[VecEnvWrapper]] = {
    "normalize": VecNormalize,
    "frame_stack": VecFrameStack,
    "transpose": VecTransposeImage,
}


def preprocessing_of(env: VecEnv) -> Preprocessing:
    """Describe the wrappers of ``env`` as they are now."""
    steps: Preprocessing = {}
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize):
            settings = {name: getattr(env, name) for name in ("training", *SETTINGS)}
            steps["normalize"] = {**settings, "statistics": statistics_of(env)}
        elif isinstance(env, VecFrameStack):
            steps["frame_stack"] = {"n_stack": env.stacked_obs.n_stack, "channels_order": _channels_order(env.stacked_obs)}
        elif isinstance(env, VecTransposeImage):
            steps["transpose"] = {"skip": env.skip}
        env = env.venv
    return dict(reversed(steps.items()))


def _channels_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _channels_order(member) for key, member in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"


def _add_missing_wrappers(env: VecEnv, steps: Preprocessing) -> VecEnv:
    for kind, step in steps.items():
        if unwrap_vec_wrapper(env, _WRAPPERS[kind]) is None:
            arguments = {name: value for name, value in step.items() if name != "statistics"}
            env = (LeanVecNormalize if kind == "normalize" else _WRAPPERS[kind])(env, **arguments)
    return env


def _observation_moments(statistics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"obs": statistics["obs"]} if "obs" in statistics else statistics.get("obs_by_key", {})


def _check_fit(normalizer: VecNormalize, step: dict[str, Any]) -> None:
    saved, found = (
        {key: moments["mean"].shape for key, moments in _observation_moments(statistics).items()}
        for statistics in (step["statistics"], statistics_of(normalizer))
    )
    if saved != found:
        raise ValueError(
            f"Observation spaces do not match: the model's statistics have the shapes {saved}, but this env needs {found}. "
            "Pass the env that the model trained on, without VecEnv wrappers: the model adds its own."
        )


def for_training(env: VecEnv, steps: Preprocessing) -> VecEnv:
    """Wrap ``env`` as the model's env was wrapped. A ``VecNormalize`` that has learned statistics keeps them."""
    env = _add_missing_wrappers(env, steps)
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and "normalize" in steps:
        _check_fit(normalizer, steps["normalize"])
        saved = steps["normalize"]["statistics"]
        if normalizer.ret_rms.count < 1:
            set_statistics(normalizer, saved)
        elif not _have_same_means(saved, statistics_of(normalizer)):
            warnings.warn(
                "This env's VecNormalize has other statistics than the model trained with, and keeps them. "
                "To use the model's own, pass an env with a new VecNormalize, or with none.",
                stacklevel=3,
            )
    return env


def _have_same_means(first: dict[str, Any], second: dict[str, Any]) -> bool:
    others = _observation_moments(second)
    return all(np.array_equal(moments["mean"], others[key]["mean"]) for key, moments in _observation_moments(first).items())


@contextmanager
def for_evaluation(env: VecEnv, steps: Preprocessing) -> Iterator[VecEnv]:
    """Lend ``env`` with the model's statistics, frozen, and with raw rewards. Its own statistics come back afterwards."""
    env = _add_missing_wrappers(env, steps)
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        yield env
        return
    before = dict(vars(normalizer))
    try:
        if step := steps.get("normalize"):
            _check_fit(normalizer, step)
            vars(normalizer).update({name: step[name] for name in SETTINGS})
            set_statistics(normalizer, step["statistics"])
        normalizer.training = normalizer.norm_reward = False
        yield env
    finally:
        vars(normalizer).update(before)
