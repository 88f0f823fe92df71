"""Exploring by noise on the weights (Plappert et al., 2018)."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import QNetwork

from sb3_ext.algorithms.dqn.network import QFunction
from sb3_ext.nn.network import on_backend
from sb3_ext.nn.ops import NetworkInput
from sb3_ext.spaces.batches import rows_of

_INITIAL_SIGMA = 0.01
_SIGMA_FACTOR = 1.01
# Sigma can recover from either bound within a few thousand steps.
_MIN_SIGMA = 1e-8
_MAX_SIGMA = 1e3


def distance_of_epsilon(epsilon: float, n_actions: int) -> float:
    """The KL divergence from a greedy policy to its epsilon-greedy form."""
    return -math.log(1 - epsilon + epsilon / n_actions)


class _NoisyCopy:
    """The perturbed copy of the Q-network that one env acts with."""

    def __init__(self, source: QNetwork) -> None:
        self.source = source
        self.network = deepcopy(source).requires_grad_(False)
        self.network.set_training_mode(False)
        self.function = QFunction(self.network)
        self._tensors = [*self.network.parameters(), *self.network.buffers()]
        self._source_tensors = [*source.parameters(), *source.buffers()]
        layers = (module for module in self.network.modules() if isinstance(module, th.nn.Linear))
        self._perturbed = [tensor for layer in layers for tensor in layer.parameters()]

    @th.no_grad()
    def redraw(self, sigma: float) -> None:
        """Copy the source's current weights, and add fresh noise to those of the linear layers."""
        for tensor, source in zip(self._tensors, self._source_tensors, strict=True):
            tensor.copy_(source)
        for tensor in self._perturbed:
            tensor.add_(th.randn_like(tensor), alpha=sigma)


class ParameterNoise:
    """Each env acts greedily with its own noisy copy of the network, which is fixed for the length of an episode."""

    def __init__(self) -> None:
        self.sigma = _INITIAL_SIGMA
        self._copies: dict[int, _NoisyCopy] = {}
        self._in_episode: set[int] = set()
        self._loaded: dict[int, dict[str, th.Tensor]] = {}

    def end_episodes(self, envs: list[int] | None = None) -> None:
        """Make ``envs``, or by default all envs, draw new noise before their next action."""
        self._in_episode.difference_update(list(self._in_episode) if envs is None else envs)

    def act(self, source: QFunction, observations: NetworkInput, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        """An action for each env."""
        actions = np.empty(n_envs, np.int64)
        for env in range(n_envs):
            copy = self._copy_of(env, source.module)
            if copy.function.is_tuned != source.is_tuned:
                copy.function = on_backend(QFunction(copy.network), source.is_tuned, None)
            row = slice(env, env + 1)
            mask = None if masks is None else masks[row]
            actions[env] = copy.function.greedy_actions(rows_of(observations, row), mask).item()
        return actions

    def _copy_of(self, env: int, source: QNetwork) -> _NoisyCopy:
        copy = self._copies.get(env)
        if copy is None or copy.source is not source:
            copy = _NoisyCopy(source)
            self._copies[env] = copy
            weights = self._loaded.pop(env, None)
            if weights is None:
                self._in_episode.discard(env)
            else:
                copy.network.load_state_dict(weights)
        if env not in self._in_episode:
            copy.redraw(self.sigma)
            self._in_episode.add(env)
        return copy

    def adapt(self, distance: float, threshold: float) -> None:
        """Raise sigma if the noise moved the policy by a ``distance`` below ``threshold``, and lower it otherwise."""
        sigma = self.sigma * _SIGMA_FACTOR if distance < threshold else self.sigma / _SIGMA_FACTOR
        self.sigma = min(max(sigma, _MIN_SIGMA), _MAX_SIGMA)

    def state_dict(self) -> dict[str, Any]:
        """Sigma, and the noisy weights of each env that is in mid-episode."""
        weights = {env: dict(copy.network.state_dict()) for env, copy in self._copies.items()} | self._loaded
        return {"sigma": self.sigma, "weights": {env: weights[env] for env in sorted(self._in_episode)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self.sigma = state["sigma"]
        self._loaded = dict(state["weights"])
        self._in_episode = set(state["weights"])
        self._copies = {}
