"""DDPG's updates on autograd, and on kernels. Random numbers come as arguments, so both compute the same."""

import math
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.td3.policies import Actor, MultiInputPolicy, TD3Policy

from sb3_ext.algorithms.off_policy.critics import TunedCritics, why_not_critics
from sb3_ext.algorithms.off_policy.replay import Transitions, sample_transitions
from sb3_ext.algorithms.off_policy.targets import critics_gradient, discounts_of, follow
from sb3_ext.algorithms.tuned import support
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.parameters import FlatParameters, layout_of, parameters_of

_MODULES = support.MLP_MODULES | {TD3Policy, MultiInputPolicy, Actor, ContinuousCritic}


class Backend(Protocol):
    """Runs one ``TD3Policy``, which stays the only owner of its weights and its optimisers' state."""

    def is_current(self, policy: Any) -> bool:
        """Whether this back end still runs ``policy`` as it now is."""

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Any:
        """A minibatch, in the form that the gradients take."""

    def critic_gradient(self, batch: Any, gamma: float, noise: np.ndarray) -> float:
        """Leave the gradient of the critics' summed squared errors in their ``grad``, and return that loss.

        :param noise: For the target's actions.
        """

    def actor_gradient(self, batch: Any) -> float:
        """Leave the gradient of ``-mean Q(s, actor(s))`` in the actor's ``grad``, and return that loss."""

    def step_critics(self, max_norm: float | None) -> None:
        """Clip their gradient, and take one step of their optimiser."""

    def step_actor(self) -> None:
        """Take one step of the actor's optimiser."""

    def update_targets(self, tau: float) -> None:
        """Move both targets by the share ``tau`` of the way to the trained networks."""


class TorchBackend:
    """See ``Backend``."""

    def __init__(self, policy: TD3Policy) -> None:
        self._policy = policy

    def is_current(self, policy: Any) -> bool:
        return policy is self._policy

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Any:
        return buffer.sample(batch_size, env=normalizer)

    def critic_gradient(self, batch: Any, gamma: float, noise: np.ndarray) -> float:
        policy = self._policy
        policy.set_training_mode(True)
        with th.no_grad():
            next_actions = (policy.actor_target(batch.next_observations) + th.from_numpy(noise).to(policy.device)).clamp(-1, 1)
        return critics_gradient(policy, batch, next_actions, batch.rewards, discounts_of(batch, gamma))

    def actor_gradient(self, batch: Any) -> float:
        actor = self._policy.actor
        loss = -self._policy.critic.q1_forward(batch.observations, actor(batch.observations)).mean()
        actor.optimizer.zero_grad()
        if trained := [each for each in actor.parameters() if each.requires_grad]:
            loss.backward(inputs=trained)
        return loss.item()

    def step_critics(self, max_norm: float | None) -> None:
        optimizer = self._policy.critic.optimizer
        if max_norm is not None:
            th.nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], max_norm)
        optimizer.step()

    def step_actor(self) -> None:
        self._policy.actor.optimizer.step()

    def update_targets(self, tau: float) -> None:
        follow(self._policy.critic_target, self._policy.critic, tau)
        follow(self._policy.actor_target, self._policy.actor, tau)


def _actors(policy: Any) -> list[list[Any]]:
    """The modules of the actor and of its target, without the last tanh."""
    return [list(each.mu)[:-1] for each in (policy.actor, policy.actor_target)]


def why_not_tuned(policy: Any) -> str | None:
    """The first reason why ``policy`` needs the torch back end, or ``None`` if it does not."""
    if reason := support.why_not_modules(policy, _MODULES):
        return reason
    actors = policy.actor, policy.actor_target
    if not all(support.only_flattens(each.features_extractor) and type(each.mu[-1]) is th.nn.Tanh for each in actors):
        return "its actor does more than flatten, apply layers and squash"
    n_features, n_actions = policy.actor.features_extractor.features_dim, math.prod(policy.action_space.shape)
    actor, target = _actors(policy)
    reasons = (
        support.why_not_observations(policy.observation_space),
        *(support.why_not_mlp(modules, n_features, n_actions) for modules in (actor, target)),
        support.why_not_optimizer(policy.actor.optimizer, parameters_of([actor])),
        support.why_not_target(parameters_of([target]), parameters_of([actor])),
        why_not_critics(policy, n_features + n_actions),
    )
    return next(filter(None, reasons), None)


class TunedBackend:
    """See ``Backend``. ``why_not_tuned`` says which policies it can run."""

    def __init__(self, policy: TD3Policy) -> None:
        self._policy, self._critics, (actor, target) = policy, TunedCritics(policy), _actors(policy)
        self._layouts = [layout_of(modules) for modules in (actor, target)]
        self._weights = FlatParameters(policy.actor.optimizer)
        self._target_weights = self._weights.mirror(parameters_of([actor]), parameters_of([target]))
        self._actor, self._target = self._weights.mlp(actor), self._target_weights.mlp(target)

    def is_current(self, policy: Any) -> bool:
        return (
            policy is self._policy
            and self._critics.are_current(policy)
            and self._weights.is_bound_to(policy.actor.optimizer)
            and self._target_weights.is_bound()
            and self._layouts == [layout_of(modules) for modules in _actors(policy)]
        )

    def act(self, obs: Any, n_rows: int) -> np.ndarray:
        """An action in ``[-1, 1]`` for each observation."""
        return np.tanh(self._actor.forward(flat_features(obs, self._policy.observation_space, n_rows)))

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Transitions:
        return sample_transitions(buffer, batch_size, normalizer, gamma)

    def critic_gradient(self, batch: Transitions, gamma: float, noise: np.ndarray) -> float:
        next_actions = (np.tanh(self._target.forward(batch.next_features)) + noise).clip(-1, 1)
        return self._critics.gradient(batch, next_actions, reward_scale=1.0)

    def actor_gradient(self, batch: Transitions) -> float:
        actions, critic = np.tanh(self._actor.forward(batch.features)), self._critics.networks[0]
        values = critic.forward(np.concatenate([batch.features, actions], axis=1))
        critic.propagate(np.full_like(values, -1 / len(values)))
        d_actions = critic.input_gradients(first=batch.features.shape[1])
        self._actor.backward(d_actions * (1 - actions * actions), self._weights.gradient)
        return -float(values.mean())

    def step_critics(self, max_norm: float | None) -> None:
        if max_norm is not None:
            self._critics.weights.clip_gradient(max_norm)
        self._critics.weights.apply_gradient()

    def step_actor(self) -> None:
        self._weights.apply_gradient()

    def update_targets(self, tau: float) -> None:
        self._critics.update_targets(tau)
        self._target_weights.follow(self._weights, tau)
