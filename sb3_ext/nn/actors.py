"""The actors of SB3's TD3 and SAC as networks, and SAC's entropy coefficient."""

import math
from functools import cached_property
from typing import cast

import numpy as np
import torch as th
from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn

from sb3_ext.nn import ops, support
from sb3_ext.nn.kernel_form import KernelForm
from sb3_ext.nn.kernels.operations import HIGHEST_LOG_STD, LOG_ROOT_TWO_PI, LOWEST_LOG_STD, SQUASH_EPSILON
from sb3_ext.nn.layers import Modules, linear_layers_of
from sb3_ext.nn.network import Network, modules_of
from sb3_ext.nn.noise import NormalNoise
from sb3_ext.nn.ops import NetworkInput, Value

_ACTING_METHODS = ("predict", "_predict", "forward", "obs_to_tensor", "scale_action", "unscale_action", "set_training_mode")
_LARGEST_ACTION = 1 - float(np.finfo(np.float32).eps)


def acts_like(policy: BasePolicy, *stock_classes: type[BasePolicy]) -> bool:
    """Whether ``policy`` acts as one of these classes does. A subclass that only builds other layers passes."""
    return any(
        isinstance(policy, stock) and all(getattr(type(policy), name) is getattr(stock, name) for name in _ACTING_METHODS)
        for stock in stock_classes
    )


class DeterministicActor(Network[td3.Actor]):
    """The actor of SB3's TD3 policy as a ``Network``. ``actor(observations)`` gives actions in ``[-1, 1]``."""

    _module_types = frozenset({td3.Actor})

    def acts_for(self, policy: BasePolicy) -> bool:
        return acts_like(policy, td3.TD3Policy) and policy.actor is self.module

    def act(self, features: np.ndarray) -> np.ndarray:
        assert self._kernels is not None
        return np.tanh(self._kernels.mlp(0).forward(features, is_kept=False))

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        return self.module(*inputs)

    def _on_kernels(self, kernels: KernelForm, *inputs: Value) -> Value:
        return ops.tanh(kernels.run((0,), *inputs))

    def _stacks(self) -> list[Modules]:
        return [modules_of(self.module.mu)[:-1]]

    def _why_not_structure(self) -> str | None:
        is_squashed = type(modules_of(self.module.mu)[-1]) is nn.Tanh
        return None if is_squashed else "its actor does more than flatten, apply layers and squash"


class GaussianActor(Network[sac.Actor | tqc.Actor]):
    """The actor of SAC's or TQC's policy as a ``Network``: a Gaussian squashed by tanh.

    The noise is independent for each action, or with gSDE a linear function of the last hidden layer.
    """

    _module_types = frozenset({sac.Actor, tqc.Actor, nn.Hardtanh})
    _noise: tuple[Value, Value] | None = None
    """With gSDE on kernels: the exploration matrix that an update uses, and its standard deviations."""

    @cached_property
    def _normal(self) -> NormalNoise:
        return NormalNoise()

    def sample(self, observations: NetworkInput) -> tuple[Value, Value]:
        """Sample actions in ``[-1, 1]`` and their log-probabilities, ``(batch, 1)``. Gradients flow through both."""
        if self._kernels is None:
            actions, log_probs = self.module.action_log_prob(cast(th.Tensor, observations))
            return actions, log_probs.reshape(-1, 1)
        outputs = self._kernels.run((0,), cast(Value, observations))
        return self._sample_with_sde(outputs) if self.module.use_sde else ops.squashed_gaussian(outputs, self._normal)

    def redraw_noise(self, n_envs: int = 1) -> None:
        """Resample gSDE's exploration matrices. Call it at the start of each update. Without gSDE it does nothing.

        :param n_envs: How many envs get a matrix of their own, besides the one that all rows of a batch share.
        """
        if not self.module.use_sde:
            return
        if self._kernels is None:
            self.module.reset_noise(n_envs)
            return
        distribution = self.module.action_dist
        std = self._sde_std(self._kernels.parameter(self._other_tensors()[0]))
        shape = (len(std), distribution.action_dim)
        shared = std * th.randn(shape).numpy()
        # Stored on the distribution, so that the policy's own predict() explores with the same noise.
        distribution.exploration_mat = th.from_numpy(ops.dense(shared))
        distribution.exploration_matrices = th.from_numpy(ops.dense(std) * th.randn(n_envs, *shape).numpy())
        self._noise = (shared, std if distribution.full_std else std * np.ones(shape, np.float32))

    def minimize(self, loss: Value, max_grad_norm: float | None = None) -> float:
        self._noise = None  # This step changes the standard deviations that it was drawn with.
        return super().minimize(loss, max_grad_norm)

    def _sde_std(self, log_std: Value) -> Value:
        distribution = self.module.action_dist
        if not distribution.use_expln:
            return ops.exp(log_std)
        is_large = (ops.to_numpy(log_std) > 0).astype(np.float32)
        slow_growth = ops.log(log_std * is_large + (1 + distribution.epsilon)) + 1
        return slow_growth * is_large + ops.exp(log_std * (1 - is_large)) * (1 - is_large)

    def _sde_mean(self, latent: Value) -> Value:
        assert self._kernels is not None
        mean = self._kernels.run((1,), latent)
        last = modules_of(self.module.mu)[-1]
        return ops.clip(mean, last.min_val, last.max_val) if isinstance(last, nn.Hardtanh) else mean

    def _sample_with_sde(self, latent: Value) -> tuple[Value, Value]:
        if self._noise is None:
            raise ValueError("An actor with gSDE has no noise yet. Call its redraw_noise() as each update starts.")
        matrix, std = self._noise if th.is_grad_enabled() else map(ops.detach, self._noise)
        mean = self._sde_mean(latent)
        variance = ops.matrix_product(latent * latent, std * std) + self.module.action_dist.epsilon
        actions = ops.tanh(mean + ops.matrix_product(latent, matrix))
        # As in SB3, the density is taken at atanh(action). That differs from the sample once an action saturates.
        inner = ops.clip(actions, -_LARGEST_ACTION, _LARGEST_ACTION)
        offset = ops.arctanh(inner) - mean
        gaussian = -0.5 * (offset * offset / variance + ops.log(variance)) - LOG_ROOT_TWO_PI
        return actions, ops.row_sum(gaussian - ops.log(1 - inner * inner + SQUASH_EPSILON))

    def acts_for(self, policy: BasePolicy) -> bool:
        return acts_like(policy, sac.SACPolicy, tqc.TQCPolicy) and policy.actor is self.module

    def act(self, features: np.ndarray) -> np.ndarray:
        assert self._kernels is not None
        outputs = self._kernels.mlp(0).forward(features, is_kept=False)
        if not self.module.use_sde:
            return ops.to_numpy(ops.squashed_gaussian(outputs, self._normal)[0])
        distribution = self.module.action_dist
        is_shared = len(outputs) == 1 or len(outputs) != len(distribution.exploration_matrices)
        matrices = distribution.exploration_mat if is_shared else distribution.exploration_matrices
        noise = np.einsum("...i,...ij->...j", outputs, ops.to_numpy(matrices))
        return np.tanh(ops.to_numpy(self._sde_mean(outputs)) + noise)

    def act_without_noise(self, features: np.ndarray) -> np.ndarray:
        """On kernels and without gSDE, each row's deterministic action."""
        assert self._kernels is not None
        heads = self._kernels.mlp(0).forward(features, is_kept=False)
        return np.tanh(heads[:, : heads.shape[1] // 2])

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        return self.module(*inputs)

    def _on_kernels(self, kernels: KernelForm, *inputs: Value) -> Value:
        return self.sample(*inputs)[0]

    def _stacks(self) -> list[Modules]:
        trunk = modules_of(self.module.latent_pi)
        if not self.module.use_sde:
            return [[*trunk, (self.module.mu, cast(nn.Module, self.module.log_std))]]
        head = modules_of(self.module.mu)
        return [trunk, head[:-1] if type(head[-1]) is nn.Hardtanh else head]

    def _hidden_layers(self) -> list[nn.Linear]:
        return linear_layers_of([self.module.latent_pi])[1:]

    def _other_tensors(self) -> list[th.Tensor]:
        return [cast(th.Tensor, self.module.log_std)] if self.module.use_sde else []

    def _why_not_structure(self) -> str | None:
        distribution = self.module.action_dist
        stock_class = StateDependentNoiseDistribution if self.module.use_sde else SquashedDiagGaussianDistribution
        reason = support.why_not_unaltered(distribution, [stock_class])
        if reason is not None:
            return reason
        squashing = distribution.bijector if self.module.use_sde else distribution
        is_stock = getattr(squashing, "epsilon", None) == SQUASH_EPSILON and getattr(distribution, "learn_features", True)
        policies = tqc if isinstance(self.module, tqc.Actor) else sac
        is_stock = is_stock and (policies.LOG_STD_MIN, policies.LOG_STD_MAX) == (LOWEST_LOG_STD, HIGHEST_LOG_STD)
        return None if is_stock else "the settings of its action distribution were changed"

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_noise": None}


class EntropyCoefficient(Network[nn.Module]):
    """SAC's learned temperature. It rises while the entropy is below a target, and else falls (Haarnoja et al., 2018)."""

    _NO_LAYERS = nn.Sequential()

    def __init__(self, log_coefficient: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        super().__init__(self._NO_LAYERS, optimizer, name="the entropy coefficient")
        self._log_coefficient = log_coefficient

    @property
    def value(self) -> float:
        """The coefficient."""
        log_coefficient = self._log_coefficient if self._kernels is None else self._kernels.weights.weights[:1]
        return math.exp(log_coefficient.item())

    def update(self, log_probs: Value, target_entropy: float) -> float:
        """Take one step on the loss ``-log(coefficient) * mean(log_probs + target_entropy)``, and return that loss."""
        assert self.optimizer is not None
        slope = -(ops.detach(log_probs).sum().item() / len(log_probs) + target_entropy)
        if self._kernels is None:
            return self.minimize(slope * self._log_coefficient)
        # The tape would take longer than this whole step.
        weights = self._kernels.trained
        weights.gradient[0] = slope
        return self._step(self.optimizer, slope * weights.weights.item(0), math.inf)

    def stands_for(self, other: Network[nn.Module]) -> bool:
        return super().stands_for(other) and other._other_tensors()[0] is self._log_coefficient

    def _stacks(self) -> list[Modules]:
        return []

    def _other_tensors(self) -> list[th.Tensor]:
        return [self._log_coefficient]
