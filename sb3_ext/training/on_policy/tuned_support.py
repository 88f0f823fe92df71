"""Which actor-critic policies the tuned back end can run."""

from typing import cast

from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_ext.multiagent.split_policy import STOCK_POLICIES
from sb3_ext.nn import support
from sb3_ext.nn.layers import parameters_of
from sb3_ext.nn.policies.central_critic import CentralCriticPolicy
from sb3_ext.nn.policies.layer_norm import NormedActorCriticPolicy
from sb3_ext.training.on_policy.natural.optimizers import kfacs_of
from sb3_ext.training.on_policy.tuned_backend import actor_and_critic

_MODULES = support.MLP_MODULES | {*STOCK_POLICIES, NormedActorCriticPolicy, CentralCriticPolicy, MlpExtractor}
_DISTRIBUTIONS = (
    distributions.DiagGaussianDistribution,
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
    distributions.StateDependentNoiseDistribution,
)


def _why_not_log_std(policy: ActorCriticPolicy, n_actions: int) -> str | None:
    distribution = policy.action_dist
    if not isinstance(distribution, distributions.StateDependentNoiseDistribution):
        if isinstance(policy.action_space, spaces.Box) and policy.log_std.shape != (n_actions,):
            return "its log_std does not have one entry for each action"
        return None
    if distribution.learn_features:  # SB3's actor-critic policies have no argument that turns it on.
        return "its gSDE learns its features"
    n_features = cast(nn.Linear, policy.action_net).weight.shape[1]
    if policy.log_std.shape != (n_features, n_actions if distribution.full_std else 1):
        return "its log_std does not have one row for each unit of the last hidden layer"
    if distribution.bijector is None:
        return None
    return support.why_not_unaltered(distribution.bijector, (distributions.TanhBijector,))


def why_not_tuned(policy: ActorCriticPolicy, buffer: RolloutBuffer) -> str | None:
    """The first reason why ``policy`` needs the torch back end, or ``None`` if it does not."""
    reason = support.why_not_modules(policy, _MODULES)
    if reason:
        return reason
    if not all(support.only_flattens(extractor) for extractor in (policy.pi_features_extractor, policy.vf_features_extractor)):
        return "its features extractor does more than flatten"
    n_inputs = policy.features_dim
    n_outputs = spaces.flatdim(policy.action_space)
    actor, critic = actor_and_critic(policy)
    parameters = parameters_of([[policy], actor, critic])
    return (
        support.why_not_observations(policy.observation_space)
        or support.why_not_mlp(actor, n_inputs, n_outputs)
        or support.why_not_mlp(critic, n_inputs + getattr(policy, "n_central", 0), 1)
        or support.why_not_unaltered(policy.action_dist, _DISTRIBUTIONS)
        or _why_not_log_std(policy, n_outputs)
        or support.why_not_unaltered(buffer, (RolloutBuffer, DictRolloutBuffer))
        or (support.why_not_parameters if kfacs_of(policy.optimizer) else support.why_not_optimizer)(
            policy.optimizer, parameters
        )
    )
