"""Changing an attribute of all the envs of a VecEnv, wherever they run."""

from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import InputError
from sb3_ext.envs.attributes import why_not_adjustable
from sb3_ext.envs.recorder import RECORDER
from sb3_ext.envs.restoring import start_recording
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv


class EnvAttribute:
    """An attribute or method that a curriculum sets on every env. The constructor checks that the envs have it.

    A change goes through each env's recorder, so that a resumed run repeats it. Envs without a recorder are reached through
    the VecEnv.

    :param is_reset: Whether the envs have been reset.
    """

    def __init__(self, env: VecEnv, name: str, *, is_reset: bool) -> None:
        start_recording(env, is_reset=is_reset)
        base = env.unwrapped
        self._env = base
        self._name = name
        reasons = base.env_method(RECORDER, "why_not_adjustable", name) if base.has_attr(RECORDER) else None
        self._is_recorded = reasons is not None and not any(reasons)
        if self._is_recorded:
            return
        is_vector_env = isinstance(base, GymnasiumVecEnv)  # It has its own attributes, besides those of its single envs.
        if (reasons is None or is_vector_env) and base.has_attr(name):
            self._is_method = callable(base.get_attr(name, 0)[0])
            return
        if isinstance(base, GymnasiumVecEnv) and not base._has_single_envs:
            reasons = [why_not_adjustable(base.vector_env, name)]
        reason = next(filter(None, reasons or ()), f"The env has no attribute or method {name!r}. Check its name.")
        raise InputError(f"The curriculum cannot set {name}. {reason}")

    def set(self, value: object) -> None:
        """Assign ``value`` to the attribute, or call the method with it."""
        if self._is_recorded:
            self._env.env_method(RECORDER, "adjust", self._name, value)
        elif self._is_method:
            self._env.env_method(self._name, value)
        elif isinstance(self._env, GymnasiumVecEnv):
            self._env.set_attr(self._name, value)
        else:  # SB3's set_attr stops at the outermost wrapper.
            self._env.env_method("set_wrapper_attr", self._name, value)
