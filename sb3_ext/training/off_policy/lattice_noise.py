"""Exploration that is correlated over actions and over time, after Lattice (Chiappa et al., 2023, arXiv 2305.20065).

Independent noise on many muscles cancels at the joints. Noise on the actor's last hidden layer moves together those muscles
that the actor has learned to use together.
"""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from torch import nn

from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.networked import Networks

LATTICE_NOISE_OPTIONS = ("lattice_noise", "lattice_noise_steps")


def drifted(latents: np.ndarray, correlation_steps: float) -> np.ndarray:
    """One step of a process with unit variance, whose correlation over ``k`` steps is ``exp(-k / correlation_steps)``."""
    kept = math.exp(-1 / correlation_steps)
    return kept * latents + math.sqrt(1 - kept**2) * np.random.standard_normal(latents.shape)


def unit_noise(latents: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Noise of unit variance, ``(n_envs, n_actions)``. Two actions correlate by the cosine of their rows of ``weights``.

    :param latents: Standard normal, ``(n_envs, n_hidden)``.
    :param weights: The weights of the actor's output layer, ``(n_actions, n_hidden)``.
    """
    lengths = np.linalg.norm(weights, axis=1)
    return latents @ weights.T / np.maximum(lengths, np.finfo(np.float32).tiny)


class LatticeExploration(OffPolicyBase[Networks]):
    """Adds lattice noise to the actions that it collects. As with ``action_noise``, updates are unchanged."""

    lattice_noise = 0.0
    lattice_noise_steps = 8.0
    _latents = np.zeros((0, 0))

    def _action_head(self) -> nn.Module:
        """The part of the actor that ends in the linear layer whose outputs are the actions before squashing."""
        raise NotImplementedError

    def _choose_action(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, buffer_actions = super()._choose_action(learning_starts, action_noise, n_envs)
        if not self.lattice_noise or self.num_timesteps < max(learning_starts, self.random_steps):
            return actions, buffer_actions
        noise = self.lattice_noise * self._draw_lattice_noise(n_envs).reshape(buffer_actions.shape)
        buffer_actions = np.clip(buffer_actions + noise, -1, 1).astype(buffer_actions.dtype)
        return self.policy.unscale_action(buffer_actions), buffer_actions

    def _draw_lattice_noise(self, n_envs: int) -> np.ndarray:
        layer = [each for each in self._action_head().modules() if isinstance(each, nn.Linear)][-1]
        shape = n_envs, layer.in_features
        if self._latents.shape == shape:
            self._latents = drifted(self._latents, self.lattice_noise_steps)
        else:
            self._latents = np.random.standard_normal(shape)
        return unit_noise(self._latents, layer.weight.numpy(force=True))

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | ({"latents": self._latents} if self._latents.size else {})

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        self._latents = state.get("latents", LatticeExploration._latents)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_latents"]
