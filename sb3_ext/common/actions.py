"""From a policy's samples to an env's actions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy


def env_action_map(policy: BasePolicy, n_envs: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a batch of the policy's samples to what an env may take: actions within the bounds of a Box."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return np.asarray
    if policy.squash_output:
        return policy.unscale_action
    # On a few numbers, np.clip and broadcasting each take longer than the arithmetic.
    low, high = (np.repeat(bound[None], n_envs, axis=0) for bound in (space.low, space.high))
    return partial(_clip, low, high)


def _clip(low: np.ndarray, high: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(actions, low), high)


def unit_actions(actions: Any, space: spaces.Box) -> Any:
    """An array or a tensor of actions, scaled so that the bounds of ``space`` become exactly -1 and 1."""
    low, width = space.low, np.where(space.high > space.low, space.high - space.low, 1)
    if isinstance(actions, th.Tensor):
        return 2 * (actions - actions.new_tensor(low)) / actions.new_tensor(width) - 1
    return 2 * ((actions - low) / width) - 1
