"""DQN's Q-function as a network."""

from contextlib import ExitStack
from functools import partial
from typing import cast

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from sb3_ext.algorithms.dqn.policies import DuelingHead, ShapedQNetwork
from sb3_ext.nn import ops
from sb3_ext.nn.actors import acts_like
from sb3_ext.nn.frame_stacks import channels_last_in
from sb3_ext.nn.kernel_form import KernelForm
from sb3_ext.nn.kernels.q_learning import softmax_divergence
from sb3_ext.nn.layers import Modules
from sb3_ext.nn.network import Network, modules_of
from sb3_ext.nn.ops import NetworkInput, Value
from sb3_ext.nn.tape import derived, value_of


class QFunction(Network[QNetwork]):
    """``q_function(observations)`` gives each action's value, ``(batch, n_actions)``."""

    _module_types = frozenset({QNetwork, ShapedQNetwork, DuelingHead})

    def greedy_actions(self, observations: NetworkInput, masks: np.ndarray | None = None) -> Value:
        """The best legal action for each observation, ``(batch, 1)``, computed in evaluation mode."""
        if self._kernels is not None and masks is None:
            return self.act(ops.dense(cast(Value, observations)))[:, None]
        if self._kernels is not None:
            advantages = self._kernels.mlp(0).forward(ops.dense(cast(Value, observations)), is_kept=False)
            return ops.argmax(legal_values(advantages, masks))
        was_training = self.module.training
        self.module.set_training_mode(False)
        with th.no_grad():
            if masks is None:
                actions: Value = self.module._predict(cast(th.Tensor, observations))[:, None]
            else:
                actions = ops.argmax(legal_values(self.module(observations), masks))
        self.module.set_training_mode(was_training)
        return actions

    def acts_for(self, policy: BasePolicy) -> bool:
        return acts_like(policy, DQNPolicy) and policy.q_net is self.module

    def act(self, features: np.ndarray) -> np.ndarray:
        assert self._kernels is not None
        # A dueling head's value stream shifts all actions equally, so the argmax needs only the advantages.
        return self._kernels.mlp(0).forward(features, is_kept=False).argmax(axis=1)

    def noise_distance(self, observations: NetworkInput, sigma: float) -> float:
        """The mean KL divergence between the Q-values' softmax without and with weight noise, drawn anew for each row."""
        if self._kernels is None:
            return softmax_divergence(*self._with_and_without_noise(observations, sigma))
        features = ops.dense(cast(Value, observations))
        mlp = self._kernels.mlp(0)  # The softmax does not depend on a dueling head's value stream.
        noise = np.zeros((2 * len(features), mlp.n_neurons), np.float32)
        noise[len(features) :] = np.random.normal(0.0, sigma, (len(features), mlp.n_neurons))
        values = mlp.forward(np.concatenate([features, features]), noise=noise)  # A few rows cost no more than one.
        return softmax_divergence(values[: len(features)], values[len(features) :])

    @th.no_grad()
    def _with_and_without_noise(self, observations: NetworkInput, sigma: float) -> tuple[np.ndarray, np.ndarray]:
        values = self.module(observations)
        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(partial(_add_weight_noise, sigma)))
            return ops.to_numpy(values), ops.to_numpy(self.module(observations))

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        if not th.is_grad_enabled():
            return self.module(*inputs)
        with channels_last_in(self.module):
            return self.module(*inputs)

    def _on_kernels(self, kernels: KernelForm, *inputs: Value) -> Value:
        advantages = kernels.run((0,), *inputs)
        return advantages if kernels.n_stacks == 1 else _dueling_values(kernels.run((1,), *inputs), advantages)

    def _stacks(self) -> list[Modules]:
        head = self.module.q_net
        return [modules_of(head.advantage), modules_of(head.value)] if isinstance(head, DuelingHead) else [modules_of(head)]


def legal_values(values: Value, masks: np.ndarray | None) -> Value:
    """The Q-values, with minus infinity for illegal actions. Use it only where no gradient is needed."""
    if masks is None:
        return values
    if isinstance(values, th.Tensor):
        return th.where(th.as_tensor(masks, device=values.device), values, -th.inf)
    return np.where(masks, value_of(values), np.float32(-np.inf))


def _dueling_values(values: Value, advantages: Value) -> Value:
    """``DuelingHead``'s last step, on kernels."""

    def centred(numbers: np.ndarray) -> np.ndarray:
        return numbers - row_sums(numbers) / numbers.shape[1]

    def row_sums(numbers: np.ndarray) -> np.ndarray:
        return np.add.reduce(numbers, axis=1, keepdims=True)

    return derived(value_of(values) + centred(value_of(advantages)), (values, row_sums), (advantages, centred))


def _add_weight_noise(sigma: float, layer: nn.Linear, inputs: tuple[th.Tensor], outputs: th.Tensor) -> th.Tensor:
    """A forward hook that samples weight noise's effect on the outputs: local reparameterisation (Kingma et al., 2015)."""
    deviations = (inputs[0].square().sum(dim=-1, keepdim=True) + (layer.bias is not None)).sqrt()
    return outputs + sigma * deviations * th.randn_like(outputs)
