"""The VecEnv wrappers that preprocess a policy's observations, described as plain data that is saved with a model."""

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
)

from sb3_ext.envs.vec.normalization import SETTINGS, LeanVecNormalize, set_statistics, statistics_of

Preprocessing = dict[str, dict[str, Any]]
"""For each wrapper, innermost first: its arguments, and for ``normalize`` also its ``statistics``."""

PREPROCESSORS = (VecNormalize, VecFrameStack, VecTransposeImage)
_WRAPPERS: dict[str, type[VecEnvWrapper]] = {
    "normalize": LeanVecNormalize,
    "frame_stack": VecFrameStack,
    "transpose": VecTransposeImage,
}


def wrappers_of(env: VecEnv) -> Iterator[VecEnvWrapper]:
    """The wrappers of a VecEnv, outermost first."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def preprocessors_of(env: VecEnv) -> list[VecNormalize | VecFrameStack | VecTransposeImage]:
    """The normalisers, frame stacks and image transposers of ``env``, innermost first."""
    return [each for each in wrappers_of(env) if isinstance(each, PREPROCESSORS)][::-1]


def preprocessing_of(env: VecEnv) -> Preprocessing:
    """Describe the wrappers of ``env`` as they are now. A second one of a kind gets a ``+`` after its name."""
    steps: Preprocessing = {}
    for wrapper in preprocessors_of(env):
        if isinstance(wrapper, VecNormalize):
            kind = "normalize"
            step = normalizer_step(wrapper)
        elif isinstance(wrapper, VecFrameStack):
            stack = wrapper.stacked_obs
            kind = "frame_stack"
            step = {"n_stack": stack.n_stack, "channels_order": _channels_order(stack)}
        else:
            kind = "transpose"
            step = {"skip": wrapper.skip}
        steps[kind + "+" * sum(name.startswith(kind) for name in steps)] = step
    return steps


def normalizer_step(normalizer: VecNormalize) -> dict[str, Any]:
    """The normaliser's entry in a ``Preprocessing``."""
    settings = {name: getattr(normalizer, name) for name in ("training", *SETTINGS)}
    return {**settings, "statistics": statistics_of(normalizer)}


def settings_of(step: dict[str, Any]) -> dict[str, Any]:
    """The constructor arguments in an entry of a ``Preprocessing``."""
    return {name: value for name, value in step.items() if name != "statistics"}


def _channels_order(stack: Any) -> Any:
    if hasattr(stack, "sub_stacked_observations"):
        return {key: _channels_order(member) for key, member in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"


def _add_missing_wrappers(env: VecEnv, steps: Preprocessing) -> VecEnv:
    present = preprocessing_of(env)
    for name, step in steps.items():
        if name not in present:
            env = _WRAPPERS[name.rstrip("+")](env, **settings_of(step))
            if isinstance(env, VecNormalize):
                _check_fit(env, step)
                set_statistics(env, step["statistics"])
    return env


def observation_moments(statistics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The moments of each normalised key, or of a flat observation under ``"obs"``."""
    return {"obs": statistics["obs"]} if "obs" in statistics else statistics.get("obs_by_key", {})


def normalize_with(step: dict[str, Any], obs: Any) -> Any:
    """What the ``VecNormalize`` that ``step`` describes would make of ``obs``."""

    def normalized(values: Any, moments: dict[str, Any]) -> np.ndarray:
        scores = (values - moments["mean"]) / np.sqrt(moments["var"] + step["epsilon"])
        return scores.clip(-step["clip_obs"], step["clip_obs"]).astype(np.float32)

    moments = observation_moments(step["statistics"]) if step["norm_obs"] else {}
    if isinstance(obs, dict):
        return {**obs, **{key: normalized(obs[key], each) for key, each in moments.items()}}
    return normalized(obs, moments["obs"]) if moments else obs


def _observation_shapes(statistics: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: moments["mean"].shape for key, moments in observation_moments(statistics).items()}


def _check_fit(normalizer: VecNormalize, step: dict[str, Any]) -> None:
    saved = _observation_shapes(step["statistics"])
    found = _observation_shapes(statistics_of(normalizer))
    if saved != found:
        raise ValueError(
            f"Observation spaces do not match: the model's statistics have the shapes {saved}, but this env needs {found}. "
            "Pass the env that the model trained on, without VecEnv wrappers: the model adds its own."
        )


def for_training(env: VecEnv, steps: Preprocessing) -> VecEnv:
    """Wrap ``env`` as the model's env was wrapped. A ``VecNormalize`` that has statistics of its own keeps them."""
    normalizer = unwrap_vec_normalize(env)
    step = steps.get("normalize")
    if normalizer is not None and step and normalizer.norm_obs == step["norm_obs"]:
        _check_fit(normalizer, step)
        saved = observation_moments(step["statistics"])
        own = observation_moments(statistics_of(normalizer))
        # A reset alone adds one observation from each env.
        if normalizer.ret_rms.count < 1 and all(_is_new(moments, normalizer.num_envs) for moments in own.values()):
            set_statistics(normalizer, step["statistics"])
        elif not all(np.array_equal(own[key]["mean"], saved[key]["mean"]) for key in saved):
            warnings.warn(
                "This env's VecNormalize has other statistics than the model trained with, and keeps them. "
                "To use the model's own, pass an env with a new VecNormalize, or with none.",
                stacklevel=3,
            )
    return _add_missing_wrappers(env, steps)


def _is_new(moments: dict[str, Any], n_envs: int) -> bool:
    if moments["count"] < 1:
        return not moments["mean"].any() and (moments["var"] == 1).all()
    return moments["count"] < n_envs + 1


@contextmanager
def for_evaluation(env: VecEnv, steps: Preprocessing) -> Iterator[VecEnv]:
    """Yield ``env`` with the model's statistics, frozen, and with raw rewards. Its own statistics are restored on exit."""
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
        normalizer.training = False
        normalizer.norm_reward = False
        yield env
    finally:
        normalizer.__dict__ = before
