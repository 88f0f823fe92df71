"""The K-FAC optimisers of an actor-critic policy, with ACKTR's published settings."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.core.errors import nearest_hint
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.optim import KFAC
from sb3_ext.optim.blocks import NoRuleError
from sb3_ext.optim.kfac import COUNTERS

_SETTINGS = frozenset(inspect.signature(KFAC).parameters) - {"model", "params"}
_JOINT = {"cold_steps": 10}
# The published damping is 0.01 plus a weight decay of 0.0003 that is not in the actor's loss.
_ACTOR = {"damping": 0.0103, "refresh_interval": 2, "cold_steps": 1}
_CLIP_PER_DESIRED_KL = 5  # As published. Under a fixed kl_clip, no learning rate could reach a larger desired_kl.
_CRITIC = {
    "lr": 0.001,
    "kl_clip": 0.3,
    "damping": 0.1,
    "weight_decay": 3e-4,
    "factor_decay": 0.95,
    "refresh_interval": 2,
    "cold_steps": 50,
    "cold_lr": 1e-4,
}


class ActorCriticKFAC:
    """An optimiser for the actor and one for the critic, where SB3 expects one to save, load and inspect."""

    def __init__(self, actor: KFAC, critic: KFAC) -> None:
        self.actor = actor
        self.critic = critic

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The actor's group, then the critic's."""
        return [*self.actor.param_groups, *self.critic.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of both."""
        self.actor.zero_grad(set_to_none)
        self.critic.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Each optimiser's own state."""
        return {"actor": self.actor.state_dict(), "critic": self.critic.state_dict()}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Continue from a ``state_dict``."""
        if "actor" not in state:
            raise TypeError(
                "The saved state is that of one optimiser, and with desired_kl there are two. "
                "To take over the weights alone, use policy.load_state_dict."
            )
        self.actor.load_state_dict(state["actor"])
        self.critic.load_state_dict(state["critic"])


def kfacs_of(optimizer: object) -> list[KFAC]:
    """The K-FAC optimisers behind a policy's ``optimizer``, if any."""
    if isinstance(optimizer, ActorCriticKFAC):
        return [optimizer.actor, optimizer.critic]
    return [optimizer] if isinstance(optimizer, KFAC) else []


def restore_settings(optimizer: object, arguments: set[str]) -> None:
    """Reset the settings that come from these ACKTR ``arguments`` to the values that ``optimizer`` was built with."""
    settings = _SETTINGS - {"max_grad_norm"}
    own_keys: tuple[dict[str, Set[str]], ...] = (
        {"kfac_kwargs": settings - {"lr"}, "learning_rate": {"lr"}, "agent_kwargs": {"lr"}, "desired_kl": {"kl_clip"}},
        {"critic_kfac_kwargs": settings},
    )
    for kfac, keys in zip(kfacs_of(optimizer), own_keys, strict=False):
        for argument in arguments & keys.keys():
            kfac.param_groups[0].update({key: kfac.defaults[key] for key in kfac.defaults.keys() & keys[argument]})


def follow_desired_kl(optimizer: object, desired_kl: float, actor_settings: Mapping[str, Any]) -> None:
    """Set the actor's ``kl_clip`` in proportion to a new ``desired_kl``, unless the user has set ``kl_clip``."""
    if not isinstance(optimizer, ActorCriticKFAC):
        raise ValueError("This model was built without desired_kl. To schedule it, pass the schedule to the constructor.")
    if "kl_clip" not in actor_settings:
        optimizer.actor.param_groups[0]["kl_clip"] = _CLIP_PER_DESIRED_KL * desired_kl


def check_settings(name: str, settings: Mapping[str, Any], set_elsewhere: Mapping[str, str]) -> None:
    """Refuse keys that ``KFAC`` does not take, and those for which ACKTR has an argument of its own."""
    for key in settings:
        if key in set_elsewhere:
            raise ValueError(f"{name} cannot set {key!r}. Pass {set_elsewhere[key]}= instead.")
        if key not in _SETTINGS:
            raise ValueError(f"{name} has no setting {key!r}. {nearest_hint(key, _SETTINGS)}")


def check_has_rules(policy_classes: Iterable[object], use_sde: bool) -> None:
    """Refuse recurrent policies and gSDE, which K-FAC cannot train."""
    for cls in policy_classes:
        if isinstance(cls, type) and issubclass(cls, RecurrentPolicy):
            raise ValueError(f"K-FAC has no rule for memory, so ACKTR cannot train {cls.__name__}. Use PPO or A2C.")
    if use_sde:
        raise ValueError("K-FAC has no rule for gSDE's log_std, so ACKTR cannot use it. Pass use_sde=False, or use PPO.")


def check_has_default_optimizer(policy: ActorCriticPolicy) -> None:
    """Refuse an optimiser that the user chose, since K-FAC would silently replace it."""
    if policy.optimizer_class is not th.optim.Adam or policy.optimizer_kwargs.keys() - {"eps"}:
        raise ValueError("ACKTR's optimiser is K-FAC. Pass kfac_kwargs in place of optimizer_class and its kwargs.")


@contextmanager
def naming_kfac_kwargs() -> Iterator[None]:
    """Extend K-FAC's error about an unsupported layer with the ACKTR argument that takes the fix."""
    try:
        yield
    except NoRuleError as error:
        raise ValueError(f"{error} That goes into kfac_kwargs, or critic_kfac_kwargs for a critic's own.") from None


@contextmanager
def logged_update(model: Any, kfacs: list[KFAC]) -> Iterator[None]:
    """Give ``kfacs`` the model's ``max_grad_norm`` for an update, then log their counters and decomposition time."""
    for kfac in kfacs:
        kfac.param_groups[0]["max_grad_norm"] = float(model.max_grad_norm)
    seconds_before = sum(kfac.decomposition_seconds for kfac in kfacs)
    yield
    model._decomposition_seconds += sum(kfac.decomposition_seconds for kfac in kfacs) - seconds_before
    model.logger.record("time/decomposition_seconds", model._decomposition_seconds)
    for name in COUNTERS:
        model.logger.record(f"train/{name}", sum(kfac.param_groups[0][name] for kfac in kfacs))


def joint_optimizer(policy: ActorCriticPolicy, lr: float, settings: Mapping[str, Any]) -> KFAC:
    """One optimiser for the whole policy."""
    return KFAC(policy, lr, **{**_JOINT, **settings})


def separate_optimizers(
    policy: ActorCriticPolicy,
    lr: float,
    desired_kl: float,
    actor_settings: Mapping[str, Any],
    critic_settings: Mapping[str, Any],
) -> ActorCriticKFAC:
    """One optimiser for the critic, and one for all the rest."""
    if not hasattr(policy.mlp_extractor, "value_net"):
        raise ValueError("With desired_kl, the critic's hidden layers must be the policy's mlp_extractor.value_net.")
    modules = (policy.vf_features_extractor, policy.mlp_extractor.value_net, policy.value_net)
    critic = {parameter for module in modules for parameter in module.parameters() if parameter.requires_grad}
    if critic.intersection(policy.pi_features_extractor.parameters()):
        raise ValueError("With desired_kl, the actor and the critic cannot share layers. Pass share_features_extractor=False.")
    actor_settings = {**_ACTOR, "cold_lr": lr / 10, "kl_clip": _CLIP_PER_DESIRED_KL * desired_kl, **actor_settings}
    return ActorCriticKFAC(
        KFAC(policy, lr, params=[each for each in policy.parameters() if each not in critic], **actor_settings),
        KFAC(policy, params=[each for each in policy.parameters() if each in critic], **{**_CRITIC, **critic_settings}),
    )
