"""``policy_kwargs=dict(layer_norm=True)``: a ``LayerNorm`` before the activation of every layer of ``net_arch``.

SB3's policies take no such argument, so ``with_layer_norm`` puts a subclass in their place when it is on. With
``layer_norm_gains=False`` the norms have no gains and no bias.
"""

from collections.abc import Mapping
from typing import Any

from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common import policies as common
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn

from sb3_ext.nn.policies.extractors import extractor_of

LAYER_NORM_KEYS = ("layer_norm", "layer_norm_gains")


def insert_norms(network: nn.Module, *, has_output_layer: bool, has_gains: bool = True) -> None:
    """Put a ``LayerNorm`` after each hidden linear layer of a ``Sequential``, in place."""
    assert isinstance(network, nn.Sequential)
    linears = [(index, module) for index, module in enumerate(network) if isinstance(module, nn.Linear)]
    for index, linear in reversed(linears[:-1] if has_output_layer else linears):
        network.insert(index + 1, nn.LayerNorm(linear.out_features, elementwise_affine=has_gains, device=linear.weight.device))


class _TakesLayerNorm(common.BasePolicy):
    def __init__(self, *args: Any, layer_norm: bool = False, layer_norm_gains: bool = True, **kwargs: Any) -> None:
        # Exported agents carry this class and run without our package, so it cannot call check_flag.
        for name, value in zip(LAYER_NORM_KEYS, (layer_norm, layer_norm_gains), strict=True):
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
        self.layer_norm = layer_norm
        self.layer_norm_gains = layer_norm_gains
        super().__init__(*args, **kwargs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"layer_norm": True, "layer_norm_gains": self.layer_norm_gains} if self.layer_norm else {}
        return super()._get_constructor_parameters() | own

    def _add_norms(self, *networks: nn.Module, has_output_layer: bool) -> None:
        if not self.layer_norm:
            return
        for network in networks:
            insert_norms(network, has_output_layer=has_output_layer, has_gains=self.layer_norm_gains)


class NormedActorCriticPolicy(_TakesLayerNorm, common.ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``, which also takes ``layer_norm``."""

    def _build(self, lr_schedule: Schedule) -> None:
        # The norms are added last, since subclasses replace the hidden layers while they are built.
        super()._build(lr_schedule)
        if self.layer_norm:
            self._add_norms(self.mlp_extractor.policy_net, self.mlp_extractor.value_net, has_output_layer=False)
            settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
            self.optimizer = self.optimizer_class(self.parameters(), **settings)


class NormedDQNPolicy(_TakesLayerNorm, dqn.DQNPolicy):
    """SB3's ``DQNPolicy``, which also takes ``layer_norm``."""

    def make_q_net(self) -> dqn.QNetwork:
        network = super().make_q_net()
        self._add_norms(network.q_net, has_output_layer=True)
        return network


class NormedTD3Policy(_TakesLayerNorm, td3.TD3Policy):
    """SB3's ``TD3Policy``, which also takes ``layer_norm``. DDPG uses it too."""

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> td3.Actor:
        actor = super().make_actor(features_extractor)
        self._add_norms(actor.mu, has_output_layer=True)
        return actor

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> common.ContinuousCritic:
        critic = super().make_critic(features_extractor)
        self._add_norms(*critic.q_networks, has_output_layer=True)
        return critic


class NormedSACPolicy(_TakesLayerNorm, sac.SACPolicy):
    """SB3's ``SACPolicy``, which also takes ``layer_norm``."""

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> sac.Actor:
        actor = super().make_actor(features_extractor)
        self._add_norms(actor.latent_pi, has_output_layer=False)
        return actor

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> common.ContinuousCritic:
        critic = super().make_critic(features_extractor)
        self._add_norms(*critic.q_networks, has_output_layer=True)
        return critic


class NormedTQCPolicy(_TakesLayerNorm, tqc.TQCPolicy):
    """sb3-contrib's ``TQCPolicy``, which also takes ``layer_norm``."""

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> tqc.Actor:
        actor = super().make_actor(features_extractor)
        self._add_norms(actor.latent_pi, has_output_layer=False)
        return actor

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> tqc.Critic:
        critic = super().make_critic(features_extractor)
        self._add_norms(*critic.q_networks, has_output_layer=True)
        return critic


NORMED_POLICIES: dict[type, type[common.BasePolicy]] = {
    **dict.fromkeys(
        (common.ActorCriticPolicy, common.ActorCriticCnnPolicy, common.MultiInputActorCriticPolicy), NormedActorCriticPolicy
    ),
    **dict.fromkeys((dqn.DQNPolicy, dqn.CnnPolicy, dqn.MultiInputPolicy), NormedDQNPolicy),
    **dict.fromkeys((td3.TD3Policy, td3.CnnPolicy, td3.MultiInputPolicy), NormedTD3Policy),
    **dict.fromkeys((sac.SACPolicy, sac.CnnPolicy, sac.MultiInputPolicy), NormedSACPolicy),
    **dict.fromkeys((tqc.TQCPolicy, tqc.CnnPolicy, tqc.MultiInputPolicy), NormedTQCPolicy),
}
"""Our subclass for each stock policy. A family's three policies differ only in their default features extractor."""


def without_gains(policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """``policy_kwargs`` with ``layer_norm_gains`` off by default, since K-FAC cannot precondition a norm's gains."""
    defaults = {"layer_norm_gains": False} if policy_kwargs.get("layer_norm") else {}
    return {**defaults, **policy_kwargs}


def with_layer_norm(policy_class: type, policy_kwargs: Mapping[str, Any]) -> tuple[type, dict[str, Any]]:
    """The policy class to build, and its arguments. A custom class is kept, and gets ``layer_norm`` like any argument."""
    if policy_class not in NORMED_POLICIES:
        return policy_class, dict(policy_kwargs)
    if policy_kwargs.get("layer_norm", False) is False:
        return policy_class, {key: value for key, value in policy_kwargs.items() if key not in LAYER_NORM_KEYS}
    extractor = extractor_of(policy_class)
    return NORMED_POLICIES[policy_class], {"features_extractor_class": extractor, **policy_kwargs}
