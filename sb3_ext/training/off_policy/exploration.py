"""Random actions and action noise for many envs in one draw. The numbers are those that a loop over the envs would give."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise

_FEW_ENVS = 4


def random_actions(space: spaces.Space, n_envs: int) -> np.ndarray:
    """``space.sample()`` for each env."""
    if n_envs > _FEW_ENVS and "sample" not in vars(space):
        if type(space) is spaces.Discrete and space.dtype == np.int64:
            return space.start + space.np_random.integers(space.n, size=n_envs)
        if type(space) is spaces.Box and space.dtype.kind == "f" and space.is_bounded():
            return space.np_random.uniform(space.low, space.high, (n_envs, *space.shape)).astype(space.dtype)
    return np.array([space.sample() for _ in range(n_envs)])


def set_deviation(noise: ActionNoise | None, deviation: float) -> None:
    """Set the noise's standard deviation for every action of every env."""
    for each in noise.noises if isinstance(noise, VectorizedActionNoise) else [noise]:
        if not isinstance(each, (NormalActionNoise, OrnsteinUhlenbeckActionNoise)):
            raise ValueError(f"A schedule of noise_std needs normal or Ornstein-Uhlenbeck action_noise, not {each!r}.")
        each._sigma = np.full(np.shape(each._sigma), deviation)


def batched_noise(noise: ActionNoise | None) -> Callable[[], np.ndarray] | None:
    """A function that draws all envs' Gaussian noise at once, or ``None`` for other noise. It copies the current settings."""
    if type(noise) is not VectorizedActionNoise or any(type(each) is not NormalActionNoise for each in noise.noises):
        return None
    settings = [vars(each) for each in noise.noises]
    means = np.array([np.broadcast_arrays(each["_mu"], each["_sigma"])[0] for each in settings])
    deviations = np.array([np.broadcast_arrays(each["_mu"], each["_sigma"])[1] for each in settings])
    dtype = settings[0]["_dtype"]
    return lambda: np.random.normal(means, deviations).astype(dtype)
