"""Preparing a loop for a vector env that may spend a step on each reset."""

from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.gymnasium_vector import NO_RESET_STEPS, GymnasiumVecEnv
from sb3_ext.envs.vec.normalization import LeanVecNormalize
from sb3_ext.envs.vec.preprocessing import wrappers_of

_HARMLESS = (LeanVecNormalize, VecFrameStack, VecTransposeImage, VecCheckNan, VecVideoRecorder, VecExtractDictObs)


def expect_reset_steps(env: VecEnv) -> bool:
    """Allow reset steps, and return whether ``env`` has any. The caller must then skip them. Call it after ``env.reset()``."""
    base = env.unwrapped
    if not (isinstance(base, GymnasiumVecEnv) and base.has_reset_steps):
        return False
    for wrapper in wrappers_of(env):
        if not _is_harmless(wrapper):
            raise InputError(
                f"{base.vector_env} spends a step on each reset, which {type(wrapper).__name__} would take for a real one. "
                f"Leave that wrapper out. Or: {NO_RESET_STEPS}."
            )
    base.allow_reset_steps()
    return True


def _is_harmless(wrapper: VecEnvWrapper) -> bool:
    if type(wrapper) is VecNormalize:
        return not wrapper.training
    return type(wrapper) in _HARMLESS or getattr(type(wrapper), "handles_reset_steps", False)
