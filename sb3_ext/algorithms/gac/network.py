"""GAC's actor as a network, and the distance of its actions from the uniform distribution."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.algorithms.gac.mmd import SMALLEST_SQUARE, KernelName, mmd
from sb3_ext.algorithms.gac.policies import GACPolicy, PushForwardActor
from sb3_ext.nn import ops
from sb3_ext.nn.actors import acts_like
from sb3_ext.nn.kernel_form import KernelForm
from sb3_ext.nn.kernels.mmd import squared_mmd
from sb3_ext.nn.layers import Modules
from sb3_ext.nn.network import Network, modules_of
from sb3_ext.nn.ops import Value


class PushForward(Network[PushForwardActor]):
    """``actor(observations, latents)`` turns latents, ``(batch, n, latent_dim)``, into actions, ``(batch, n, d)``."""

    _module_types = frozenset({PushForwardActor})
    draw_latents: Callable[[int], np.ndarray]

    def acts_for(self, policy: BasePolicy) -> bool:
        return acts_like(policy, GACPolicy) and policy.actor is self.module

    def act(self, features: np.ndarray) -> np.ndarray:
        assert self._kernels is not None
        inputs = np.concatenate([features, self.draw_latents(len(features))], axis=1)
        return np.tanh(self._kernels.mlp(0).forward(inputs, is_kept=False))

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        return self.module(*inputs)

    def _on_kernels(self, kernels: KernelForm, *inputs: Value) -> Value:
        features, latents = inputs
        n_rows, n_samples, latent_dim = latents.shape
        repeated = cast(Value, ops.repeat_rows(features, n_samples))
        return ops.tanh(kernels.run((0,), repeated, latents.reshape(-1, latent_dim))).reshape(n_rows, n_samples, -1)

    def _stacks(self) -> list[Modules]:
        return [modules_of(self.module.net)]


def distance_from_uniform(actions: Value, uniform: np.ndarray | None, kernel: KernelName, n_nominal: int) -> Value:
    """``algorithms.gac.mmd.mmd`` on either back end."""
    if isinstance(actions, th.Tensor):
        return mmd(actions, None if uniform is None else th.from_numpy(uniform).to(actions.device), kernel, n_nominal)
    square, gradient = squared_mmd(ops.dense(actions), uniform, kernel, n_nominal)
    distance = math.sqrt(max(square, SMALLEST_SQUARE))
    return ops.scalar(distance, actions, gradient * (0.5 / distance if square >= SMALLEST_SQUARE else 0.0))
