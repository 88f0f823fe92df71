"""The back end that runs GAC's MLP policies on compiled kernels."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.gac.backend import ActorLoss
from sb3_ext.algorithms.gac.policies import GACMultiInputPolicy, GACPolicy, PushForwardActor
from sb3_ext.algorithms.off_policy.critics import TunedCritics, why_not_critics
from sb3_ext.algorithms.off_policy.replay import Transitions, sample_transitions
from sb3_ext.algorithms.tuned import support
from sb3_ext.algorithms.tuned.features import flat_features
from sb3_ext.algorithms.tuned.parameters import FlatParameters, layout_of, parameters_of
from sb3_ext.functional.mmd import SMALLEST_SQUARE
from sb3_ext.kernels.mmd import squared_mmd

_MODULES = support.MLP_MODULES | {GACPolicy, GACMultiInputPolicy, PushForwardActor, ContinuousCritic}


def why_not_tuned(policy: Any) -> str | None:
    """The first reason why ``policy`` needs the torch back end, or ``None`` if it does not."""
    if reason := support.why_not_modules(policy, _MODULES):
        return reason
    if not support.only_flattens(policy.actor.features_extractor):
        return "its features extractor does more than flatten"
    n_features, n_actions = policy.actor.features_extractor.features_dim, math.prod(policy.action_space.shape)
    return (
        support.why_not_observations(policy.observation_space)
        or support.why_not_mlp(actor := list(policy.actor.net), n_features + policy.latent_dim, n_actions)
        or support.why_not_optimizer(policy.actor.optimizer, parameters_of([actor]))
        or why_not_critics(policy, n_features + n_actions)
    )


def _beside(features: np.ndarray, extras: np.ndarray) -> np.ndarray:
    """Each state's features before each of its extras, ``(batch, n, width)``, as ``batch * n`` rows."""
    (n_states, n, width), n_features = extras.shape, features.shape[1]
    rows = np.empty((n_states, n, n_features + width), np.float32)
    rows[:, :, :n_features], rows[:, :, n_features:] = features[:, None], extras
    return rows.reshape(n_states * n, -1)


class TunedBackend:
    """See ``Backend``. ``why_not_tuned`` says which policies it can run."""

    def __init__(self, policy: GACPolicy) -> None:
        self._policy, self._critics, self._layout = policy, TunedCritics(policy), layout_of(list(policy.actor.net))
        self._actor_weights = FlatParameters(policy.actor.optimizer)
        self._actor = self._actor_weights.mlp(list(policy.actor.net))

    def is_current(self, policy: Any) -> bool:
        return (
            policy is self._policy
            and self._critics.are_current(policy)
            and self._actor_weights.is_bound_to(policy.actor.optimizer)
            and self._layout == layout_of(list(policy.actor.net))
        )

    def _actions(self, features: np.ndarray, latents: np.ndarray) -> np.ndarray:
        return np.tanh(self._actor.forward(_beside(features, latents))).reshape(*latents.shape[:2], -1)

    def act(self, obs: Any, latents: np.ndarray) -> np.ndarray:
        """An action in ``[-1, 1]`` for each observation and its latent, ``(batch, 1, latent_dim)``."""
        return self._actions(flat_features(obs, self._policy.observation_space, len(latents)), latents)[:, 0]

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Transitions:
        return sample_transitions(buffer, batch_size, normalizer, gamma)

    def critic_gradient(self, batch: Transitions, latents: np.ndarray, reward_scale: float) -> float:
        return self._critics.gradient(batch, self._actions(batch.next_features, latents)[:, 0], reward_scale)

    def actor_gradient(
        self, batch: Transitions, latents: np.ndarray, uniform: np.ndarray | None, loss: ActorLoss
    ) -> tuple[float, float]:
        actions = self._actions(batch.features, latents)
        square, d_actions = squared_mmd(actions, uniform, loss.kernel, loss.n_nominal_samples)
        distance = math.sqrt(max(square, SMALLEST_SQUARE))
        d_actions *= loss.alpha / (2 * distance) if square >= SMALLEST_SQUARE else 0.0

        judged = d_actions[:, : loss.n_critic_samples]
        inputs = _beside(batch.features, actions[:, : loss.n_critic_samples])
        values = np.stack([critic.forward(inputs) for critic in self._critics.networks])
        lowest = values.argmin(axis=0)
        for index, critic in enumerate(self._critics.networks):
            critic.propagate((lowest == index) * np.float32(-1 / len(inputs)))
            judged += critic.input_gradients(first=batch.features.shape[1]).reshape(judged.shape)
        d_actions *= 1 - actions * actions
        self._actor.backward(d_actions.reshape(-1, actions.shape[2]), self._actor_weights.gradient)
        return loss.alpha * distance - float(values.min(axis=0).mean()), distance

    def step_critics(self) -> None:
        self._critics.weights.apply_gradient()

    def step_actor(self) -> None:
        self._actor_weights.apply_gradient()

    def update_targets(self, tau: float) -> None:
        self._critics.update_targets(tau)
