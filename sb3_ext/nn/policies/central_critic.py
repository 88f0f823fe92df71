"""A policy whose critic sees more than its actor does (Yu et al., 2022)."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.nn.policies.extractors import cnn_for, default_extractor
from sb3_ext.nn.policies.layer_norm import NormedActorCriticPolicy
from sb3_ext.spaces.extra_inputs import split_extra

CENTRAL = "_central"


def widen_critic(policy: ActorCriticPolicy, n_own: int, n_central: int, central_image: spaces.Box | None) -> None:
    """Rebuild the critic's hidden layers for ``n_own + n_central`` inputs.

    :param central_image: If given, a CNN is added that encodes such an image as the ``n_central`` inputs.
    """
    wider = MlpExtractor(n_own + n_central, policy.net_arch, policy.activation_fn, policy.device)
    policy.mlp_extractor.value_net = wider.value_net
    policy.mlp_extractor.latent_dim_vf = wider.latent_dim_vf
    if central_image is not None:
        policy.mlp_extractor.central_cnn = cnn_for(central_image)(central_image, n_central)


def central_values(policy: ActorCriticPolicy, features: th.Tensor, central: th.Tensor | None) -> th.Tensor:
    """The values, ``(batch, 1)``, of a widened critic."""
    if central is None:
        raise ValueError("A central critic needs more than its agent's observation. Read values from the rollout buffer.")
    cnn = getattr(policy.mlp_extractor, "central_cnn", None)
    if cnn is not None:
        central = cnn(central / 255.0)
    return policy.value_net(policy.mlp_extractor.forward_critic(th.cat([features, central], dim=1)))


class CentralCriticPolicy(NormedActorCriticPolicy):
    """An actor-critic policy with a centralised critic. Acting needs only the agent's own observation.

    The critic reads the agent's own features, followed by the observation's extra entry ``CENTRAL``.

    :param n_central: The number of features in that entry.
    :param central_image: The entry's space, if it is an image. A CNN then encodes it as ``n_central`` features.
    """

    _has_stock_actor = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        n_central: int,
        central_image: spaces.Box | None = None,
        **kwargs: Any,
    ) -> None:
        self.n_central = n_central
        self.central_image = central_image
        kwargs.setdefault("features_extractor_class", default_extractor(observation_space))
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        widen_critic(self, self.features_dim, self.n_central, self.central_image)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("share_features_extractor", "n_central", "central_image")}
        return {**super()._get_constructor_parameters(), **own}

    def get_distribution(self, obs: Any) -> Distribution:
        return super().get_distribution(split_extra(obs, CENTRAL)[0])

    def _distribution_and_values(self, obs: Any) -> tuple[Distribution, th.Tensor]:
        own, central = split_extra(obs, CENTRAL)
        features: Any = self.extract_features(own)
        for_actor, for_critic = (features, features) if self.share_features_extractor else features
        distribution = self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(for_actor))
        return distribution, central_values(self, for_critic, central)

    def predict_values(self, obs: Any) -> th.Tensor:
        own, central = split_extra(obs, CENTRAL)
        return central_values(self, BaseModel.extract_features(self, own, self.vf_features_extractor), central)

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        distribution, values = self._distribution_and_values(obs)
        actions = distribution.get_actions(deterministic=deterministic)
        return actions.reshape(-1, *(self.action_space.shape or ())), values, distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        distribution, values = self._distribution_and_values(obs)
        return values, distribution.log_prob(actions), distribution.entropy()
