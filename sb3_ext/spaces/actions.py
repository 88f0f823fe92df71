"""From a policy's samples to an env's actions."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

_WIDEST_BOUNDS = 2000


def env_action_map(policy: BasePolicy, n_envs: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a batch of the policy's samples to what an env may take: actions within the bounds of a Box."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return np.array  # A copy, since an env may edit its action.
    if policy.squash_output:
        return policy.unscale_action
    # On a few numbers, np.clip and broadcasting each take longer than the arithmetic.
    low, high = (np.repeat(bound[None], n_envs, axis=0) for bound in (space.low, space.high))
    return partial(_clip, low, high)


def _clip(low: np.ndarray, high: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(actions, low), high)


def action_units(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale that map each action's bounds to -1 and 1. Infinite, huge or equal bounds give 0 and 1."""
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    is_bounded = (low < high) & (high - low <= _WIDEST_BOUNDS)
    centre = np.where(is_bounded, (low + high) / 2, 0)
    scale = np.where(is_bounded, (high - low) / 2, 1)
    return centre.astype(np.float32), scale.astype(np.float32)
