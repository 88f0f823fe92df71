"""SB3's ``ContinuousCritic`` and its target, on kernels."""

import math
from typing import Any

import numpy as np

from sb3_ext.algorithms.off_policy.replay import Transitions
from sb3_ext.algorithms.tuned import support
from sb3_ext.algorithms.tuned.parameters import FlatParameters, layout_of, parameters_of

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _networks(policy: Any) -> list[list[list[Any]]]:
    """The modules of each critic, and of each target."""
    return [[list(each) for each in critic.q_networks] for critic in (policy.critic, policy.critic_target)]


def why_not_critics(policy: Any, n_inputs: int) -> str | None:
    """The first reason why the critics of ``policy``, whose modules are of known types, need the torch back end."""
    if not all(support.only_flattens(each.features_extractor) for each in (policy.critic, policy.critic_target)):
        return "its features extractor does more than flatten"
    critics, targets = _networks(policy)
    reasons = (
        *(support.why_not_mlp(modules, n_inputs, 1) for modules in (*critics, *targets)),
        support.why_not_optimizer(policy.critic.optimizer, parameters_of(critics)),
        support.why_not_target(parameters_of(targets), parameters_of(critics)),
    )
    return next(filter(None, reasons), None)


class TunedCritics:
    """Those of a policy that has ``critic`` and ``critic_target``."""

    def __init__(self, policy: Any) -> None:
        critics, targets = _networks(policy)
        self._layouts = [layout_of(modules) for modules in (*critics, *targets)]
        self.weights = FlatParameters(policy.critic.optimizer)
        self._target_weights = self.weights.mirror(parameters_of(critics), parameters_of(targets))
        self.networks = [self.weights.mlp(modules) for modules in critics]
        self._targets = [self._target_weights.mlp(modules) for modules in targets]

    def are_current(self, policy: Any) -> bool:
        """Whether these still run the critics of ``policy`` as they now are."""
        return (
            self.weights.is_bound_to(policy.critic.optimizer)
            and self._target_weights.is_bound()
            and self._layouts == [layout_of(modules) for each in _networks(policy) for modules in each]
        )

    def gradient(self, batch: Transitions, next_actions: np.ndarray, reward_scale: float) -> float:
        """Leave the gradient of the summed squared errors from the lowest target in each ``grad``, and return that loss."""
        next_inputs = np.concatenate([batch.next_features, next_actions], axis=1)
        next_values = np.minimum.reduce([target.forward(next_inputs) for target in self._targets])
        targets = reward_scale * batch.rewards[:, None] + batch.discounts[:, None] * next_values
        inputs, loss = np.concatenate([batch.features, batch.actions], axis=1), 0.0
        for critic in self.networks:
            errors = critic.forward(inputs) - targets
            loss += float(np.square(errors, dtype=np.float64).sum()) / len(errors)
            critic.backward(errors * (2 / len(errors)), self.weights.gradient)
        return loss if loss < _LARGEST_FLOAT32 else math.inf  # Its gradient's square would overflow in Adam.

    def update_targets(self, tau: float) -> None:
        """Move the targets by the share ``tau`` of the way to the critics."""
        self._target_weights.follow(self.weights, tau)
