"""Exporting one agent of a team as a stock ``PPO`` or ``SAC``, and copying weights between policies."""

import io
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import stable_baselines3 as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.sac.policies import SACPolicy

from sb3_ext.core.rng import borrowed_rng
from sb3_ext.multiagent import portable
from sb3_ext.multiagent.scaling import Scaling
from sb3_ext.multiagent.split_policy import SOFT_POLICIES, STOCK_POLICIES, stock_class_for
from sb3_ext.nn.policies import extractors, layer_norm
from sb3_ext.nn.policies.recurrent import RECURRENT_POLICIES
from sb3_ext.persistence.model_file import with_zip_suffix
from sb3_ext.system.atomic import write_atomically

_CRITIC_PREFIXES = ("mlp_extractor.value_net.", "mlp_extractor.central_cnn.", "value_net.", "critic.", "critic_target.")
_EXPORTED_BUFFER_SIZE = 10_000
_NORMED_POLICIES = (layer_norm.NormedActorCriticPolicy, layer_norm.NormedSACPolicy)


def _declares_stock_actor(policy: object) -> bool:
    """Whether the policy's class declares that only its critic differs from SB3's. Subclasses do not inherit the flag."""
    return vars(type(policy)).get("_has_stock_actor", False)


def _is_normalising(policy: object) -> bool:
    # Compare names: a file pickles the class by value, so the loaded class is another object.
    owner = policy.actor if isinstance(policy, SACPolicy) else policy
    return type(getattr(owner, "features_extractor", None)).__name__ == portable.NormalisingExtractor.__name__


def _has_central_critic(policy: BasePolicy) -> bool:
    """Whether a SAC policy's critics have outputs for other agents too, and so belong to the whole team."""
    return isinstance(policy, SACPolicy) and policy.critic.q_networks[0][-1].out_features > 1  # type: ignore[index]


def _actor_architecture(policy: ActorCriticPolicy | SACPolicy) -> list[Any]:
    if isinstance(policy, SACPolicy):
        return [repr(policy.actor), policy.features_extractor_class, policy.features_extractor_kwargs, policy.normalize_images]
    layers = policy.pi_features_extractor, getattr(policy, "memory", None), policy.mlp_extractor.policy_net, policy.action_net
    settings = policy.features_extractor_class, policy.features_extractor_kwargs, policy.normalize_images, policy.dist_kwargs
    return [*map(repr, layers), *settings, policy.share_features_extractor or not [*layers[0].parameters()]]


def have_like_actors(first: Any, second: Any) -> bool:
    """Whether two policies for the same spaces would act alike, given the same weights."""
    known = (*STOCK_POLICIES, *SOFT_POLICIES, *_NORMED_POLICIES, *RECURRENT_POLICIES.values())
    are_known = all(type(policy) in known or _declares_stock_actor(policy) for policy in (first, second))
    return are_known and _actor_architecture(first) == _actor_architecture(second)


def _extractor_prefix(policy: BasePolicy) -> str:
    return "features_extractor.inner." if _is_normalising(policy) else "features_extractor."


def _critic_shapes(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: value.shape for key, value in state.items() if key.startswith(_CRITIC_PREFIXES)}


def copy_weights(source: BasePolicy, target: BasePolicy) -> None:
    """Copy the actor's weights, and the critic's too if their shapes match and the target's critic is not the team's."""
    source_prefix = _extractor_prefix(source)
    target_prefix = _extractor_prefix(target)
    state = {key.replace(source_prefix, target_prefix, 1): value for key, value in source.state_dict().items()}
    target_state = target.state_dict()
    critic_shapes = _critic_shapes(target_state)
    takes_critic = _critic_shapes(state) == critic_shapes and not _has_central_critic(target)
    if critic_shapes and not takes_critic:
        state = {key: value for key, value in state.items() if not key.startswith(_CRITIC_PREFIXES)}
        state |= {key: target_state[key] for key in critic_shapes}
    target.load_state_dict(state)


def as_stock_model(model: Any, name: str, scaling: Scaling) -> sb3.PPO | sb3.SAC:
    """A stock model without an env, whose policy applies ``scaling`` and then acts as agent ``name`` does."""
    policy = model.policy.agents[name]
    kwargs = dict(model.policy.agent_arguments[name])
    policy_class = type(policy)
    use_sde = kwargs.pop("use_sde", False)
    if policy_class in _NORMED_POLICIES or _declares_stock_actor(policy):
        policy_class = stock_class_for(policy.observation_space, policy_class)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("n_central", "central_image")}
        kwargs["share_features_extractor"] = policy.share_features_extractor
    if scaling.moments is not None:
        inner = {"inner_class": policy.features_extractor_class, "inner_kwargs": policy.features_extractor_kwargs}
        kwargs.update(features_extractor_class=portable.NormalisingExtractor, features_extractor_kwargs=inner | vars(scaling))
        if not policy.net_arch:
            kwargs["net_arch"] = []  # SB3's default depends on the extractor's class.
    return _stock_model(model, policy, policy_class, {**kwargs, "use_sde": use_sde}, f"agent {name!r}")


def without_extractor(model: Any) -> tuple[sb3.PPO | sb3.SAC, Scaling] | None:
    """Split an exported agent into a model without its ``NormalisingExtractor``, and that extractor's ``Scaling``.

    :return: ``None`` if the model has no such extractor.
    """
    if not _is_normalising(model.policy):
        return None
    own = dict(model.policy.features_extractor_kwargs)
    inner = {"features_extractor_class": own.pop("inner_class"), "features_extractor_kwargs": own.pop("inner_kwargs")}
    kwargs = {**model.policy_kwargs, **inner, "use_sde": model.use_sde}
    return _stock_model(model, model.policy, type(model.policy), kwargs, "the source"), Scaling(**own)


def _stock_model(model: Any, policy: BasePolicy, policy_class: Any, kwargs: dict[str, Any], whose: str) -> sb3.PPO | sb3.SAC:
    settings = {"gamma": model.gamma, "use_sde": kwargs.pop("use_sde"), "device": "cpu"}
    policy_class, kwargs = layer_norm.with_layer_norm(policy_class, kwargs)
    algorithm: type[sb3.PPO | sb3.SAC]
    if isinstance(policy, SACPolicy):
        algorithm = sb3.SAC
        # SB3 would derive the target entropy from an env, and allocate a full-sized replay buffer at every load.
        settings |= {"target_entropy": -get_action_dim(policy.action_space), "buffer_size": _EXPORTED_BUFFER_SIZE}
    else:
        algorithm = sb3.PPO
        settings["gae_lambda"] = model.gae_lambda
    stock = algorithm(policy_class, None, policy_kwargs=kwargs, _init_setup_model=False, **settings)  # type: ignore[arg-type]
    stock.observation_space = policy.observation_space
    stock.action_space = policy.action_space
    stock.n_envs = 1
    with borrowed_rng(0, model.action_space):  # Initialising the weights must not advance the run's generators.
        try:
            stock._setup_model()
        except TypeError as error:
            raise ValueError(
                f"The {policy_class.__name__} of {whose} must take a features_extractor_class to be exported: {error}"
            ) from error
    copy_weights(policy, stock.policy)
    return stock


def write_stock_model(stock: sb3.PPO | sb3.SAC, path: Path) -> None:
    """Save ``stock`` with our classes pickled by value, so that the file loads without this package."""
    content = io.BytesIO()
    with ExitStack() as stack:
        for module in (extractors, layer_norm, portable):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        stock.save(content)
    write_atomically(with_zip_suffix(path), content.getvalue())
