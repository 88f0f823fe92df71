"""PPO with a choice of update rule."""

import inspect
import warnings
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.algorithms import acktr
from sb3_ext.algorithms.a2c import A2C
from sb3_ext.algorithms.ppo import PPO
from sb3_ext.multiagent.router import AgentGroup
from sb3_ext.nn.policies.layer_norm import without_gains
from sb3_ext.training.on_policy.backend import Loss
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.natural import optimizers
from sb3_ext.training.on_policy.natural.learner import NaturalLearner
from sb3_ext.training.on_policy.natural.rules import JointRule
from sb3_ext.training.on_policy.rules import A2CRule

RuleName = Literal["ppo", "a2c", "acktr"]
_A2C_DEFAULTS = {name: each.default for name, each in inspect.signature(A2C).parameters.items()}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "a2c": {name: _A2C_DEFAULTS[name] for name in acktr.JOINT_DEFAULTS},
    "acktr": acktr.JOINT_DEFAULTS,
}
_RMSPROP = {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": 1e-5, "weight_decay": 0}}


class AnyRule(PPO):
    """PPO whose update can be replaced by A2C's or by the published ACKTR's, with that algorithm's optimiser and defaults."""

    _option_names: ClassVar[tuple[str, ...]] = (*PPO._option_names, "update_rule", "kfac_kwargs")
    _added_policy_kwargs = tuple(_RMSPROP)

    def __init__(
        self, policy: Any, env: Any, *, update_rule: RuleName = "ppo", kfac_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if update_rule not in _DEFAULTS:
            raise ValueError(f"update_rule must be 'ppo', 'a2c' or 'acktr', not {update_rule!r}.")
        self.update_rule = update_rule
        self.kfac_kwargs = dict(kfac_kwargs or {})
        self._decomposition_seconds = 0.0
        policy_kwargs = kwargs.get("policy_kwargs") or {}
        if update_rule == "a2c" and "optimizer_class" not in policy_kwargs:
            kwargs["policy_kwargs"] = {**_RMSPROP, **policy_kwargs}
        with warnings.catch_warnings():
            if update_rule != "ppo":
                warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            super().__init__(policy, env, **{**_DEFAULTS[update_rule], **kwargs})

    def _make_policy(self) -> ActorCriticPolicy:
        if self.update_rule != "acktr":
            if self.kfac_kwargs:
                raise ValueError("kfac_kwargs are for update_rule='acktr'. Pass that, or leave them out.")
            return super()._make_policy()
        if not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {self.max_grad_norm!r}.")
        optimizers.check_has_rules([self.policy_class], self.use_sde)
        optimizers.check_settings("kfac_kwargs", self.kfac_kwargs, {"lr": "learning_rate", "max_grad_norm": "max_grad_norm"})
        policy = super()._make_policy()
        optimizers.check_has_default_optimizer(policy)
        with optimizers.naming_kfac_kwargs():
            policy.optimizer = optimizers.joint_optimizer(policy, policy.optimizer.param_groups[0]["lr"], self.kfac_kwargs)
        return policy

    def _policy_kwargs(self) -> dict[str, Any]:
        return without_gains(self.policy_kwargs) if self.update_rule == "acktr" else self.policy_kwargs

    def _make_learner(self, group: AgentGroup) -> Learner:
        return NaturalLearner(group, False, False) if self.update_rule == "acktr" else super()._make_learner(group)

    def _minibatch_size(self) -> int | None:
        return super()._minibatch_size() if self.update_rule == "ppo" else None

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        if self.update_rule == "ppo":
            return super().train()
        loss = Loss(
            ent_coef=float(self.ent_coef),
            vf_coef=float(self.vf_coef),
            normalize_advantage=bool(self.normalize_advantage),
            huber=bool(self.huber_value_loss),
        )
        if self.update_rule == "a2c":
            return self._train_with(A2CRule(loss, self.max_grad_norm))
        with optimizers.logged_update(self, optimizers.kfacs_of(self.policy.optimizer)):
            return self._train_with(JointRule(loss, vf_fisher_coef=1.0))

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        optimizers.restore_settings(self.policy.optimizer, names)
