"""A policy whose critic also reads the distribution of actions and the time."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.nn.policies.extractors import default_extractor
from sb3_ext.nn.policies.layer_norm import NormedActorCriticPolicy
from sb3_ext.spaces.extra_inputs import space_with, split_extra, with_extra

_TIME = "_steps_into_episode"
_STEPS_PER_UNIT = 10


def timed_space(space: spaces.Space) -> spaces.Dict:
    """The space of ``with_time``'s results."""
    return space_with(space, _TIME, spaces.Box(0, np.inf, (1,)))


def with_time(obs: Any, steps: np.ndarray) -> dict[str, np.ndarray]:
    """A batch of observations with ``steps``, ``(batch,)``, as an extra entry: how far each is into its episode."""
    return with_extra(obs, _TIME, steps.astype(np.float32)[:, None])


class InformedCriticPolicy(NormedActorCriticPolicy):
    """An actor-critic policy whose critic also reads the action distribution and the episode's step count, divided by 10.

    The distribution enters as its means and standard deviations, or as its probabilities. Every method takes the observations
    of ``with_time``, or plain ones, which count as step 0.
    """

    _has_stock_actor = True

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any):
        kwargs.setdefault("features_extractor_class", default_extractor(observation_space))
        super().__init__(observation_space, action_space, lr_schedule, **{**kwargs, "share_features_extractor": False})

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        n_per_action = 2 if isinstance(self.action_space, spaces.Box) else 1
        n_inputs = self.features_dim + n_per_action * spaces.flatdim(self.action_space) + 1
        # ELU, since the time grows far beyond the range in which tanh responds.
        wider = MlpExtractor(n_inputs, self.net_arch, th.nn.ELU, self.device)
        self.mlp_extractor.value_net = wider.value_net
        self.mlp_extractor.latent_dim_vf = wider.latent_dim_vf

    def get_distribution(self, obs: Any) -> Distribution:
        return super().get_distribution(split_extra(obs, _TIME)[0])

    def _values(self, obs: Any, distribution: Any) -> th.Tensor:
        obs, steps = split_extra(obs, _TIME)
        features = BaseModel.extract_features(self, obs, self.vf_features_extractor)
        inner = distribution.distribution
        if isinstance(self.action_space, spaces.Box):
            description = [inner.mean, inner.stddev]
        else:
            description = [each.probs for each in (inner if isinstance(inner, list) else [inner])]
        time = features.new_zeros(len(features), 1) if steps is None else steps / _STEPS_PER_UNIT
        inputs = th.cat([features, *(each.detach() for each in description), time], dim=1)
        return self.value_net(self.mlp_extractor.forward_critic(inputs))

    def predict_values(self, obs: Any) -> th.Tensor:
        with th.no_grad():
            distribution = self.get_distribution(obs)
        return self._values(obs, distribution)

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic=deterministic)
        shaped = actions.reshape(-1, *(self.action_space.shape or ()))
        return shaped, self._values(obs, distribution), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        distribution = self.get_distribution(obs)
        return self._values(obs, distribution), distribution.log_prob(actions), distribution.entropy()
