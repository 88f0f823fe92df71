"""Running a frozen MLP policy on kernels. A pool has many such policies, each with a small batch, where torch is slow."""

from typing import Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.sac.policies import SACPolicy

from sb3_ext.nn import support
from sb3_ext.nn.actors import GaussianActor
from sb3_ext.nn.features import flat_features
from sb3_ext.nn.layers import parameters_of
from sb3_ext.nn.parameters import FlatWeights
from sb3_ext.nn.policies.layer_norm import NormedActorCriticPolicy
from sb3_ext.spaces.masks import masked_logits

_POLICIES = (ActorCriticPolicy, MultiInputActorCriticPolicy, NormedActorCriticPolicy)


class KernelActor(Protocol):
    def act(self, obs: object, n_rows: int, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        """The actions that the policy's ``predict`` would give for a batch, but sampled with other random numbers."""


def kernel_actor_of(policy: object) -> KernelActor | None:
    """A ``KernelActor`` for ``policy``, or ``None`` if kernels cannot run it."""
    if isinstance(policy, SACPolicy):
        actor = GaussianActor(policy.actor)
        is_plain = actor.acts_for(policy) and not (policy.actor.use_sde or support.why_altered_module(policy))
        return _SoftActor(policy, actor) if is_plain and actor.why_not_tuned() is None else None
    if not isinstance(policy, _POLICIES) or policy.use_sde or policy.squash_output:
        return None
    if support.why_not_modules(policy, support.MLP_MODULES | {*_POLICIES, MlpExtractor}) or policy.device.type != "cpu":
        return None
    if not isinstance(policy.action_space, (spaces.Discrete, spaces.Box)):
        return None
    if support.why_not_observations(policy.observation_space) or not support.only_flattens(policy.pi_features_extractor):
        return None
    return None if support.why_not_mlp([*policy.mlp_extractor.policy_net, policy.action_net]) else _OnPolicyActor(policy)


class _OnPolicyActor:
    """The actor of an ``ActorCriticPolicy`` with Discrete or Box actions."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        modules = [*policy.mlp_extractor.policy_net, policy.action_net]
        self._mlp = FlatWeights(parameters_of([modules])).mlp(modules)
        self._observation_space = policy.observation_space
        self._box = policy.action_space if isinstance(policy.action_space, spaces.Box) else None
        self._std = np.empty(0) if self._box is None else policy.log_std.detach().exp().numpy()

    def act(self, obs: object, n_rows: int, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        outputs = self._mlp.forward(flat_features(obs, self._observation_space, n_rows), is_kept=False)
        if self._box is not None:
            samples = outputs if deterministic else outputs + self._std * np.random.standard_normal(outputs.shape)
            return samples.reshape(n_rows, *self._box.shape).clip(self._box.low, self._box.high)
        if masks is not None:
            outputs = masked_logits(outputs, masks)
        return (outputs if deterministic else outputs + np.random.gumbel(size=outputs.shape)).argmax(axis=1)


class _SoftActor:
    """The actor of a ``SACPolicy``."""

    def __init__(self, policy: SACPolicy, actor: GaussianActor) -> None:
        actor.use_kernels()
        self._actor = actor
        self._policy = policy

    def act(self, obs: object, n_rows: int, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        features = flat_features(obs, self._policy.observation_space, n_rows)
        squashed = self._actor.act_without_noise(features) if deterministic else self._actor.act(features)
        return self._policy.unscale_action(squashed.reshape(n_rows, *(self._policy.action_space.shape or ())))
