"""The part of ``make_vec_env`` that builds a Gymnasium vector env."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import HumanRendering

from sb3_ext.envs.catalog import find_spec, is_game
from sb3_ext.envs.monitor import monitor_path
from sb3_ext.envs.single_env import EnvBuilder
from sb3_ext.envs.vec.autoreset import is_ale
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv

_OUR_FAMILIES = ("mpe2/", "mamujoco/", "assistive_gym/")
_MONITOR_ARGUMENTS = {"info_keywords", "override_existing"}


def is_only_vectorized(env_id: object) -> bool:
    """Whether ``env_id`` is the class of a vector env, or an id that has no entry point for a single env."""
    if isinstance(env_id, str):
        return not _is_built_by_adapter(env_id) and find_spec(env_id).entry_point is None
    return isinstance(env_id, type) and issubclass(env_id, VectorEnv)


def _is_built_by_adapter(env_id: str) -> bool:
    """Whether one of our adapters builds ``env_id``, so that Gymnasium's registry does not have it."""
    return env_id.startswith(_OUR_FAMILIES) or is_game(env_id)


def vector_env_of(
    env_id: str | Callable[..., Any],
    env_kwargs: dict[str, Any],
    n_envs: int,
    settings: EnvBuilder,
    index: int,
    kwargs: dict[str, Any],
) -> GymnasiumVecEnv:
    """Build a vector env from an id, a class or a function, and adapt it. See ``adapted`` for the last four arguments."""
    if isinstance(env_id, str):
        env, own_kwargs = _registered(env_id, n_envs, env_kwargs)
        return adapted(env, n_envs, settings, index, own_kwargs | kwargs)
    if is_only_vectorized(env_id) and "num_envs" in inspect.signature(env_id).parameters:
        is_required = inspect.signature(env_id).parameters["num_envs"].default is inspect.Parameter.empty
        env_kwargs = {"num_envs": n_envs, **env_kwargs} if n_envs > 1 or is_required else env_kwargs
    return adapted(env_id(**env_kwargs), n_envs, settings, index, kwargs)


def _registered(env_id: str, n_envs: int, env_kwargs: dict[str, Any]) -> tuple[VectorEnv, dict[str, bool]]:
    """What the id's vector entry point builds, and the arguments that ``GymnasiumVecEnv`` needs for it."""
    spec = None if _is_built_by_adapter(env_id) else find_spec(env_id)
    if spec is None or spec.vector_entry_point is None:
        raise ValueError(f"{env_id} has no vector entry point. Leave out --vec-env vector, or vec_env_cls=GymnasiumVecEnv.")
    entry_point = spec.vector_entry_point
    creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
    kwargs = dict(env_kwargs)
    clips_rewards = False
    if getattr(creator, "__name__", "") == "AtariVectorEnv":
        # ALE would clip the rewards before the monitor could count the game's score.
        clips_rewards = kwargs.get("reward_clipping", True)
        kwargs = {"autoreset_mode": AutoresetMode.SAME_STEP.value, **kwargs, "reward_clipping": False}
    modes = getattr(creator, "metadata", {}).get("render_modes", ())
    needs_window = kwargs.get("render_mode") == "human" and "human" not in modes and "rgb_array" in modes
    if needs_window or ("rgb_array" in modes and "render_mode" not in kwargs):  # SB3's default, for videos.
        kwargs["render_mode"] = "rgb_array"
    env = gym.make_vec(spec, n_envs, vectorization_mode="vector_entry_point", **kwargs)
    return HumanRendering(env) if needs_window else env, {"clip_rewards": clips_rewards}


def adapted(env: VectorEnv, n_envs: int, settings: EnvBuilder, index: int, kwargs: dict[str, Any]) -> GymnasiumVecEnv:
    """Wrap ``env`` as ``settings`` say, and return it as a monitored ``GymnasiumVecEnv``.

    :param n_envs: The number of envs that was asked for. The default of 1 accepts any number.
    :param index: Names the Monitor file, and offsets the action space's seed.
    :param kwargs: Further arguments of ``GymnasiumVecEnv``.
    """
    if not isinstance(env, VectorEnv):
        raise TypeError(f"GymnasiumVecEnv needs a function that returns a vector env, not {env}. Leave out vec_env_cls.")
    if n_envs not in (1, env.num_envs):
        raise ValueError(f"n_envs is {n_envs}, but the vector env has {env.num_envs} envs. Leave out n_envs.")
    unknown = sorted(settings.monitor_kwargs.keys() - _MONITOR_ARGUMENTS)
    if unknown:
        raise ValueError(f"A vector env's monitor takes only {sorted(_MONITOR_ARGUMENTS)}. Remove {unknown}.")
    wrapped = _wrapped(env, settings)
    if settings.seed is not None:
        wrapped.single_action_space.seed(settings.seed + index)
    return GymnasiumVecEnv(wrapped, monitor_path(settings.monitor_dir, index), **settings.monitor_kwargs, **kwargs)


def _wrapped(env: VectorEnv, settings: EnvBuilder) -> VectorEnv:
    if settings.wrapper_class is None:
        return env
    cure = "A vector env needs vector wrappers, such as those of gymnasium.wrappers.vector."
    if is_ale(env):
        cure += " ALE's prepares and stacks its frames itself, so leave out AtariWrapper and frame_stack."
    try:
        wrapped: object = settings.wrapper_class(env, **settings.wrapper_kwargs)
    except (AssertionError, TypeError) as error:
        raise TypeError(f"A wrapper has refused {env} ({error}). {cure}") from error
    if not isinstance(wrapped, VectorEnv):
        raise TypeError(f"A wrapper has made a {type(wrapped).__name__} of {env}. {cure}")
    return wrapped
