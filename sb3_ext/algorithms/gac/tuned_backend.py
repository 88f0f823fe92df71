"""The back end that runs GAC's MLP policies on compiled kernels."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.gac.backend import ActorLoss
from sb3_ext.algorithms.gac.policies import GACMultiInputPolicy, GACPolicy, PushForwardActor
from sb3_ext.algorithms.off_policy.replay import Transitions, sample_transitions
from sb3_ext.algorithms.tuned import support
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.parameters import FlatParameters, layout_of
from sb3_ext.functional.mmd import SMALLEST_SQUARE
from sb3_ext.kernels.mmd import squared_mmd

_MODULES = support.MLP_MODULES | {GACPolicy, GACMultiInputPolicy, PushForwardActor, ContinuousCritic}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _networks(policy: GACPolicy) -> list[list[Any]]:
    """The modules of the actor, of each critic, and of each target."""
    return [list(each) for each in (policy.actor.net, *policy.critic.q_networks, *policy.critic_target.q_networks)]  # type: ignore[call-overload]


def why_not_tuned(policy: Any) -> str | None:
    """The first reason why ``policy`` needs the torch back end, or ``None`` if it does not."""
    if reason := support.why_not_modules(policy, _MODULES):
        return reason
    parts = policy.actor, policy.critic, policy.critic_target
    if not all(support.only_flattens(part.features_extractor) for part in parts):
        return "its features extractor does more than flatten"
    n_features, n_actions = policy.actor.features_extractor.features_dim, math.prod(policy.action_space.shape)
    actor, *critics = _networks(policy)
    reasons = (
        support.why_not_observations(policy.observation_space),
        support.why_not_mlp(actor, n_features + policy.latent_dim, n_actions),
        *(support.why_not_mlp(modules, n_features + n_actions, 1) for modules in critics),
        support.why_not_optimizer(policy.actor.optimizer, _parameters([actor])),
        support.why_not_optimizer(policy.critic.optimizer, own := _parameters(critics[: len(policy.critic.q_networks)])),
        support.why_not_target(_parameters(critics[len(policy.critic.q_networks) :]), own),
    )
    return next(filter(None, reasons), None)


def _parameters(networks: list[list[Any]]) -> list[Any]:
    return [parameter for modules in networks for module in modules for parameter in module._parameters.values()]


def _beside(features: np.ndarray, extras: np.ndarray) -> np.ndarray:
    """Each state's features before each of its extras, ``(batch, n, width)``, as ``batch * n`` rows."""
    (n_states, n, width), n_features = extras.shape, features.shape[1]
    rows = np.empty((n_states, n, n_features + width), np.float32)
    rows[:, :, :n_features], rows[:, :, n_features:] = features[:, None], extras
    return rows.reshape(n_states * n, -1)


class TunedBackend:
    """See ``Backend``. ``why_not_tuned`` says which policies it can run."""

    def __init__(self, policy: GACPolicy) -> None:
        self._policy, (actor, *critics) = policy, _networks(policy)
        critics, targets = critics[: len(critics) // 2], critics[len(critics) // 2 :]
        self._layouts = [layout_of(modules) for modules in _networks(policy)]
        self._actor_weights, self._critic_weights = (
            FlatParameters(policy.actor.optimizer),
            FlatParameters(policy.critic.optimizer),
        )
        self._target_weights = self._critic_weights.mirror(_parameters(critics), _parameters(targets))
        self._actor = self._actor_weights.mlp(actor)
        self._critics = [self._critic_weights.mlp(modules) for modules in critics]
        self._targets = [self._target_weights.mlp(modules) for modules in targets]

    def is_current(self, policy: Any) -> bool:
        return (
            policy is self._policy
            and self._actor_weights.is_bound_to(policy.actor.optimizer)
            and self._critic_weights.is_bound_to(policy.critic.optimizer)
            and self._target_weights.is_bound()
            and self._layouts == [layout_of(modules) for modules in _networks(policy)]
        )

    def _actions(self, features: np.ndarray, latents: np.ndarray) -> np.ndarray:
        return np.tanh(self._actor.forward(_beside(features, latents))).reshape(*latents.shape[:2], -1)

    def act(self, obs: Any, latents: np.ndarray) -> np.ndarray:
        """An action in ``[-1, 1]`` for each observation and its latent, ``(batch, 1, latent_dim)``."""
        return self._actions(flat_features(obs, self._policy.observation_space, len(latents)), latents)[:, 0]

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Transitions:
        return sample_transitions(buffer, batch_size, normalizer, gamma)

    def critic_gradient(self, batch: Transitions, latents: np.ndarray, reward_scale: float) -> float:
        next_inputs = _beside(batch.next_features, self._actions(batch.next_features, latents))
        next_values = np.minimum.reduce([target.forward(next_inputs) for target in self._targets])
        targets = reward_scale * batch.rewards[:, None] + batch.discounts[:, None] * next_values
        inputs, loss = _beside(batch.features, batch.actions[:, None]), 0.0
        for critic in self._critics:
            errors = critic.forward(inputs) - targets
            loss += float(np.square(errors, dtype=np.float64).sum()) / len(errors)
            critic.backward(errors * (2 / len(errors)), self._critic_weights.gradient)
        return loss if loss < _LARGEST_FLOAT32 else math.inf  # Its gradient's square would overflow in Adam.

    def actor_gradient(
        self, batch: Transitions, latents: np.ndarray, uniform: np.ndarray | None, loss: ActorLoss
    ) -> tuple[float, float]:
        actions = self._actions(batch.features, latents)
        square, d_actions = squared_mmd(actions, uniform, loss.kernel, loss.n_nominal_samples)
        distance = math.sqrt(max(square, SMALLEST_SQUARE))
        d_actions *= loss.alpha / (2 * distance) if square >= SMALLEST_SQUARE else 0.0

        judged = d_actions[:, : loss.n_critic_samples]
        inputs = _beside(batch.features, actions[:, : loss.n_critic_samples])
        values = np.stack([critic.forward(inputs) for critic in self._critics])
        lowest = values.argmin(axis=0)
        for index, critic in enumerate(self._critics):
            critic.propagate((lowest == index) * np.float32(-1 / len(inputs)))
            judged += critic.input_gradients(first=batch.features.shape[1]).reshape(judged.shape)
        d_actions *= 1 - actions * actions
        self._actor.backward(d_actions.reshape(-1, actions.shape[2]), self._actor_weights.gradient)
        return loss.alpha * distance - float(values.min(axis=0).mean()), distance

    def step_critics(self) -> None:
        self._critic_weights.apply_gradient()

    def step_actor(self) -> None:
        self._actor_weights.apply_gradient()

    def update_targets(self, tau: float) -> None:
        self._target_weights.follow(self._critic_weights, tau)
