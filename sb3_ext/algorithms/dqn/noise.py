"""Exploring by noise on the weights (Plappert et al., 2018)."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import QNetwork

from sb3_ext.algorithms.dqn.network import QFunction
from sb3_ext.nn.network import on_backend
from sb3_ext.nn.ops import Observations
from sb3_ext.spaces.batches import rows_of

_FIRST_SIGMA = 0.01
_SIGMA_CHANGE = 1.01
_LEAST_SIGMA, _LARGEST_SIGMA = 1e-8, 1e3  # From either it can come back in a few thousand steps.


def distance_of_epsilon(epsilon: float, n_actions: int) -> float:
    """The KL divergence from a greedy policy to its epsilon-greedy form."""
    return -math.log(1 - epsilon + epsilon / n_actions)


class _Copy:
    """A network that an env acts with."""

    def __init__(self, source: QNetwork) -> None:
        self.source = source
        self.network = deepcopy(source).requires_grad_(False)
        self.network.set_training_mode(False)
        self.function = QFunction(self.network)
        self._own, self._sources = ([*each.parameters(), *each.buffers()] for each in (self.network, source))
        layers = (module for module in self.network.modules() if isinstance(module, th.nn.Linear))
        self._perturbed = [tensor for layer in layers for tensor in layer.parameters()]

    @th.no_grad()
    def redraw(self, sigma: float) -> None:
        for own, source in zip(self._own, self._sources, strict=True):
            own.copy_(source)
        for tensor in self._perturbed:
            tensor.add_(th.randn_like(tensor), alpha=sigma)


class ParameterNoise:
    """Each env acts greedily with a noisy copy of the network, which stays as it is until its episode ends."""

    def __init__(self) -> None:
        self.sigma = _FIRST_SIGMA
        self._copies: dict[int, _Copy] = {}
        self._in_episode: set[int] = set()
        self._loaded: dict[int, dict[str, th.Tensor]] = {}

    def end_episodes(self, envs: list[int] | None = None) -> None:
        """Those of ``envs``, or of all."""
        self._in_episode.difference_update(list(self._in_episode) if envs is None else envs)

    def act(self, source: QFunction, observations: Observations, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        """An action for each env."""
        actions = np.empty(n_envs, np.int64)
        for env in range(n_envs):
            copy = self._copy_of(env, source.module)
            if copy.function.is_tuned != source.is_tuned:
                copy.function = on_backend(QFunction(copy.network), source.is_tuned, None)
            row = slice(env, env + 1)
            actions[env] = copy.function.greedy_actions(
                rows_of(observations, row), None if masks is None else masks[row]
            ).item()
        return actions

    def _copy_of(self, env: int, source: QNetwork) -> _Copy:
        copy = self._copies.get(env)
        if copy is None or copy.source is not source:
            copy = self._copies[env] = _Copy(source)
            if (weights := self._loaded.pop(env, None)) is None:
                self._in_episode.discard(env)
            else:
                copy.network.load_state_dict(weights)
        if env not in self._in_episode:
            copy.redraw(self.sigma)
            self._in_episode.add(env)
        return copy

    def adapt(self, distance: float, threshold: float) -> None:
        """Steer the noise so that it moves the policy by about ``threshold``."""
        sigma = self.sigma * _SIGMA_CHANGE if distance < threshold else self.sigma / _SIGMA_CHANGE
        self.sigma = min(max(sigma, _LEAST_SIGMA), _LARGEST_SIGMA)

    def state_dict(self) -> dict[str, Any]:
        """The scale, and the weights of each episode under way."""
        weights = {env: dict(copy.network.state_dict()) for env, copy in self._copies.items()} | self._loaded
        return {"sigma": self.sigma, "weights": {env: weights[env] for env in sorted(self._in_episode)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.sigma = state["sigma"]
        self._loaded = dict(state["weights"])
        self._in_episode = set(state["weights"])
        self._copies = {}
