"""The back end that runs DQN's MLP policies on compiled kernels."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_ext.algorithms.dqn.policies import STOCK_POLICIES, DuelingHead, ShapedPolicy, ShapedQNetwork
from sb3_ext.algorithms.off_policy.replay import Transitions, sample_transitions
from sb3_ext.algorithms.tuned import support
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.parameters import FlatParameters, FlatWeights, layout_of, parameters_of
from sb3_ext.kernels import q_learning

_MODULES = support.MLP_MODULES | {*STOCK_POLICIES, ShapedPolicy, QNetwork, ShapedQNetwork, DuelingHead, th.nn.LayerNorm}


def _streams(network: Any) -> list[list[Any]]:
    """The modules that give a number for each action, and then those of a dueling head's value."""
    head = network.q_net
    return [list(each) for each in ((head.advantage, head.value) if type(head) is DuelingHead else (head,))]


def why_not_tuned(policy: Any) -> str | None:
    """The first reason why ``policy`` needs the torch back end, or ``None`` if it does not."""
    if reason := support.why_not_modules(policy, _MODULES):
        return reason
    networks = policy.q_net, policy.q_net_target
    if not all(support.only_flattens(each.features_extractor) for each in networks):
        return "its features extractor does more than flatten"
    if not all(type(each.q_net) in (DuelingHead, th.nn.Sequential) for each in networks):
        return "its networks are not sequences of layers"
    own, target = map(_streams, networks)
    n_features, widths = policy.q_net.features_extractor.features_dim, (policy.action_space.n, 1)
    reasons = (
        support.why_not_observations(policy.observation_space),
        *(support.why_not_mlp(s, n_features, n) for each in (own, target) for s, n in zip(each, widths, strict=False)),
        support.why_not_optimizer(policy.optimizer, parameters_of(own)),
        support.why_not_target(parameters_of(target), parameters_of(own)),
    )
    return next(filter(None, reasons), None)


class _QFunction:
    """A ``QNetwork`` whose tensors are views of ``weights``."""

    def __init__(self, network: QNetwork, weights: FlatWeights) -> None:
        self.weights, self._layouts = weights, [layout_of(modules) for modules in _streams(network)]
        self.streams = [weights.mlp(modules) for modules in _streams(network)]

    def runs(self, network: QNetwork) -> bool:
        return self.weights.is_bound() and self._layouts == [layout_of(modules) for modules in _streams(network)]

    def forward(self, features: np.ndarray) -> np.ndarray:
        return self._joined([mlp.forward(features) for mlp in self.streams])

    def forward_twice(self, features: np.ndarray, sigma: float) -> np.ndarray:
        """The rows as they are, and then with noise on the weights. A few rows cost no more than one."""
        outputs, both = [], np.concatenate([features, features])
        for mlp in self.streams:
            noise = np.zeros((len(both), mlp.n_neurons), np.float32)
            noise[len(features) :] = np.random.normal(0.0, sigma, (len(features), mlp.n_neurons))
            outputs.append(mlp.forward(both, noise=noise))
        return self._joined(outputs)

    @staticmethod
    def _joined(outputs: list[np.ndarray]) -> np.ndarray:
        if len(outputs) == 2:
            q_learning.add_centred(outputs[1], outputs[0])
        return outputs[0]

    def backward(self, d_q_values: np.ndarray, gradient: np.ndarray) -> None:
        if len(self.streams) == 2:
            self.streams[1].backward(d_values := d_q_values.sum(axis=1, keepdims=True), gradient)
            d_q_values -= d_values / d_q_values.shape[1]
        self.streams[0].backward(d_q_values, gradient)


class TunedBackend:
    """See ``Backend``. ``why_not_tuned`` says which policies it can run."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy, self._space, self._parameters = policy, policy.observation_space, FlatParameters(policy.optimizer)
        own, target = (parameters_of(_streams(each)) for each in (policy.q_net, policy.q_net_target))
        self._online = _QFunction(policy.q_net, self._parameters)
        self._target = _QFunction(policy.q_net_target, self._parameters.mirror(own, target))
        self._functions = {policy.q_net: self._online}

    def is_current(self, policy: Any) -> bool:
        return (
            policy is self._policy
            and self._parameters.is_bound_to(policy.optimizer)
            and self._online.runs(policy.q_net)
            and self._target.runs(policy.q_net_target)
        )

    def greedy_actions(self, network: QNetwork, obs: Any, n_rows: int) -> np.ndarray:
        if (function := self._functions.get(network)) is None:
            function = self._functions[network] = _QFunction(network, FlatWeights(list(network.parameters())))
        return function.forward(flat_features(obs, self._space, n_rows)).argmax(axis=1)

    def noise_distance(self, obs: Any, n_rows: int, sigma: float) -> float:
        values = self._online.forward_twice(flat_features(obs, self._space, n_rows), sigma)
        return q_learning.softmax_divergence(values[:n_rows], values[n_rows:])

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Transitions:
        return sample_transitions(buffer, batch_size, normalizer, gamma)

    def gradient(self, batch: Transitions, gamma: float, double_q: bool, is_weighted: bool) -> tuple[float, np.ndarray]:
        next_values, (targets, errors) = (
            self._target.forward(batch.next_features),
            np.empty((2, len(batch.rewards)), np.float32),
        )
        choosing = self._online.forward(batch.next_features) if double_q else next_values
        q_learning.td_targets(batch.rewards, batch.discounts, next_values, choosing, targets)
        q_values, d_q_values = self._online.forward(batch.features), np.empty_like(next_values)
        weights = np.ones(len(errors), np.float32) if batch.weights is None else batch.weights
        loss = q_learning.td_loss(q_values, batch.actions, targets, weights, d_q_values, errors)
        self._online.backward(d_q_values, self._parameters.gradient)
        return loss, errors

    def clip_gradient(self, max_norm: float) -> float:
        return self._parameters.clip_gradient(max_norm)

    def apply_gradient(self) -> None:
        self._parameters.apply_gradient()

    def update_target(self, tau: float) -> None:
        self._target.weights.follow(self._parameters, tau)
