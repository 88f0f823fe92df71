"""The two back ends, with the passes that feed K-FAC's factors.

The statistics are those of ``log pi(a|s) - vf_fisher_coef * (V - stopgrad(V + noise))^2``, with the rollout's own actions
and standard normal noise. No advantage or return enters them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution

from sb3_ext.nn.kernels.mlp import Mlp
from sb3_ext.nn.masking import masked
from sb3_ext.optim import KFAC
from sb3_ext.training.on_policy.backend import Backend, Loss, LossTerms
from sb3_ext.training.on_policy.torch_backend import TorchBackend
from sb3_ext.training.on_policy.tuned_backend import TunedBackend, actor_and_critic


class NaturalBackend(Backend, Protocol):
    """What ACKTR's rules ask of a back end."""

    def joint_gradient(self, batch: Any, loss: Loss, optimizer: KFAC, vf_fisher_coef: float) -> LossTerms:
        """Like ``gradient``, but also update the K-FAC factors of ``optimizer`` from the batch."""

    def critic_gradient(self, batch: Any, optimizer: KFAC, vf_fisher_coef: float) -> None:
        """Like ``joint_gradient``, for the critic alone and its mean squared error."""

    def values_and_targets(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """The critic's current predictions and its targets, each ``(batch,)``."""

    def distribution(self, batch: Any) -> Distribution:
        """A snapshot of the action distribution, which later optimiser steps do not change."""


def _value_noise(n_rows: int) -> np.ndarray:
    return np.random.standard_normal(n_rows).astype(np.float32)


def _value_log_likelihoods(values: th.Tensor, coefficient: float) -> th.Tensor:
    # Only the gradient matters. Written as a product, the noise survives beside values of any size.
    return 2 * coefficient * th.from_numpy(_value_noise(len(values))).to(values) * values.flatten()


class NaturalTorchBackend(TorchBackend):
    """See ``NaturalBackend``."""

    def joint_gradient(self, batch: Any, loss: Loss, optimizer: KFAC, vf_fisher_coef: float) -> LossTerms:
        with optimizer.statistics_pass() as record:
            values, log_probs, entropy = self._evaluate(batch)
            record(log_probs + _value_log_likelihoods(values, vf_fisher_coef))
        return self._backward(batch, loss, values, log_probs, entropy)

    def critic_gradient(self, batch: Any, optimizer: KFAC, vf_fisher_coef: float) -> None:
        with optimizer.statistics_pass() as record:
            values = self._batch_values(batch)
            record(_value_log_likelihoods(values, vf_fisher_coef))
        optimizer.zero_grad()
        th.nn.functional.mse_loss(values.flatten(), batch.returns).backward()

    def _batch_values(self, batch: Any) -> th.Tensor:
        return self._policy.predict_values(self._inputs(batch.observations)[0])

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        self._policy.set_training_mode(False)  # Dropout's noise would pass for a change of the policy.
        with th.no_grad():
            yield
        self._policy.set_training_mode(True)

    def values_and_targets(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        with self._measuring():
            return self._batch_values(batch).flatten().cpu().numpy(), batch.returns.cpu().numpy()

    def distribution(self, batch: Any) -> Distribution:
        obs, masks = self._inputs(batch.observations)
        with self._measuring(), masked(self._policy, masks):
            return copy(self._policy.get_distribution(obs))


class NaturalTunedBackend(TunedBackend):
    """See ``NaturalBackend``."""

    _needs_whole_layers = True

    def joint_gradient(self, batch: np.ndarray, loss: Loss, optimizer: KFAC, vf_fisher_coef: float) -> LossTerms:
        outputs = self._actor_outputs(batch)
        # This writes a gradient for log_std too, which the loss's then replaces.
        scores = self._distribution.backward(outputs, self._rollout.actions, batch, np.ones(len(batch), np.float32), 0.0)
        calls = _calls(self.actor, actor_and_critic(self._policy)[0], scores)
        terms = self.gradient(batch, loss)
        optimizer._update_factors(calls | self._critic_calls(len(batch), vf_fisher_coef), len(batch))
        return terms

    def critic_gradient(self, batch: np.ndarray, optimizer: KFAC, vf_fisher_coef: float) -> None:
        values = self._critic.forward(self._rollout.inputs, batch)
        _, d_values = self._value_loss(values, batch, 1.0, None, False)
        self.critic.backward(d_values, self._parameters.gradient)
        optimizer._update_factors(self._critic_calls(len(batch), vf_fisher_coef), len(batch))

    def _critic_calls(self, n_rows: int, coefficient: float) -> dict[th.nn.Module, Any]:
        scores = np.float32(2 * coefficient) * _value_noise(n_rows)[:, None]
        return _calls(self.critic, actor_and_critic(self._policy)[1], scores)

    def values_and_targets(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._critic.forward(self._rollout.inputs, batch)[:, 0], self._rollout.returns[batch]

    def distribution(self, batch: np.ndarray) -> Distribution:
        outputs = th.from_numpy(self._actor_outputs(batch))
        policy = self._policy
        log_std = [policy.log_std.detach()] if hasattr(policy, "log_std") else []
        return copy(policy.action_dist).proba_distribution(outputs, *log_std)


def _calls(network: Mlp, modules: list[th.nn.Module], scores: np.ndarray) -> dict[th.nn.Module, Any]:
    """For each linear layer, its input in the last forward pass and its output gradient from backpropagating ``scores``."""
    network.propagate(scores)
    return {
        layer: [(th.from_numpy(network.layer_inputs(depth)), th.from_numpy(network.layer_output_gradients(depth)))]
        for depth, layer in enumerate(module for module in modules if isinstance(module, th.nn.Linear))
    }
