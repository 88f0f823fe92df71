"""ACKTR and DualACKTR."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_ext.algorithms.a2c import A2C
from sb3_ext.core.overrides import trusted
from sb3_ext.multiagent.router import AgentGroup
from sb3_ext.multiagent.split_policy import STOCK_POLICIES
from sb3_ext.nn.policies.extractors import extractor_of
from sb3_ext.nn.policies.informed_critic import InformedCriticPolicy, timed_space
from sb3_ext.nn.policies.layer_norm import without_gains
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.on_policy.backend import Loss
from sb3_ext.training.on_policy.dual import Dual
from sb3_ext.training.on_policy.natural import optimizers
from sb3_ext.training.on_policy.natural.learner import NaturalLearner
from sb3_ext.training.on_policy.natural.rules import AdaptiveRule, JointRule

# The defaults of the arguments that are None: (without desired_kl, with desired_kl).
_DEFAULTS = {
    "learning_rate": (0.25, 0.03),
    "gae_lambda": (1.0, 0.97),
    "max_grad_norm": (0.5, 100.0),
    "normalize_advantage": (False, True),
}
_SHORT_ROLLOUT = 20
_ADAPTIVE_BATCH = 2500
_PUBLISHED_ENT_COEF = 0.01
JOINT_DEFAULTS = {
    "n_steps": _SHORT_ROLLOUT,
    "ent_coef": _PUBLISHED_ENT_COEF,
    **{name: pair[0] for name, pair in _DEFAULTS.items()},
}


@trusted
class ACKTR(A2C):
    """Actor-critic with a Kronecker-factored trust region (Wu et al., 2017). Arguments not listed here are as for ``A2C``.

    By default one K-FAC optimiser trains the whole policy. Passing ``desired_kl`` selects the adaptive variant, which has
    other defaults.

    :param learning_rate: By default 0.25. With ``desired_kl`` it is only the actor's initial rate, by default 0.03.
    :param n_steps: By default 20. With ``desired_kl``, enough for 2,500 steps over all envs.
    :param gae_lambda: By default 1, or 0.97 with ``desired_kl``.
    :param ent_coef: By default 0, or the published 0.01 if both ``normalize_values`` and ``desired_kl`` are off.
    :param max_grad_norm: Clips only the gradients of K-FAC's cold start. By default 0.5, or 100 with ``desired_kl``.
    :param normalize_advantage: By default on only with ``desired_kl``.
    :param normalize_values: By default on, unless a custom policy overrides how values are computed.
    :param vf_coef: Unused with ``desired_kl``.
    :param vf_fisher_coef: The critic's weight in the Fisher matrix. The curvature at its output is ``4 * vf_fisher_coef**2``.
    :param kfac_kwargs: Arguments for ``sb3_ext.optim.KFAC``, such as ``kl_clip`` and ``damping``. With ``desired_kl`` they
        apply to the actor's optimiser only.
    :param desired_kl: Give the actor and the critic an optimiser each, and adapt the actor's learning rate so that an
        update moves the policy by about this KL divergence.
    :param n_critic_steps: With ``desired_kl``, the number of gradient steps that the critic takes on each rollout.
    :param critic_kfac_kwargs: With ``desired_kl``, arguments for the critic's ``KFAC``, including its ``lr``.
    :param monte_carlo_targets: Fit the critic to discounted returns, whatever ``gae_lambda`` is.
    :param informed_critic: Also give the critic the distribution of actions, and the time since the episode began.
    """

    _option_names: ClassVar[tuple[str, ...]] = (
        *A2C._option_names,
        *("vf_fisher_coef", "kfac_kwargs", "desired_kl", "n_critic_steps", "critic_kfac_kwargs"),
        *("monte_carlo_targets", "informed_critic"),
    )
    _released_defaults: ClassVar[dict[str, object]] = {"normalize_values": False}
    _added_policy_kwargs = ("features_extractor_class",)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        ent_coef: float | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = None,
        *,
        normalize_advantage: bool | None = None,
        normalize_values: bool | None = None,
        vf_fisher_coef: float = 1.0,
        kfac_kwargs: dict[str, Any] | None = None,
        desired_kl: float | None = None,
        n_critic_steps: int = 25,
        critic_kfac_kwargs: dict[str, Any] | None = None,
        monte_carlo_targets: bool = False,
        informed_critic: bool = False,
        use_sde: bool = False,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        distributed: bool = False,
        action_masks: bool | None = None,
        _init_setup_model: bool = True,
    ) -> None:
        given = locals()
        variant = 0 if desired_kl is None else 1
        with_defaults: dict[str, Any] = {
            name: defaults[variant] if given[name] is None else given[name] for name, defaults in _DEFAULTS.items()
        }
        self.vf_fisher_coef = vf_fisher_coef
        self.desired_kl = desired_kl
        self.n_critic_steps = n_critic_steps
        self.kfac_kwargs = dict(kfac_kwargs or {})
        self.critic_kfac_kwargs = dict(critic_kfac_kwargs or {})
        self.monte_carlo_targets = monte_carlo_targets
        self.informed_critic = informed_critic
        self._decomposition_seconds = 0.0
        super().__init__(
            policy,
            env,
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=vf_coef,
            use_rms_prop=False,
            use_sde=use_sde,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            backend=backend,
            n_threads=n_threads,
            distributed=distributed,
            action_masks=action_masks,
            normalize_values=normalize_values,  # type: ignore[arg-type]
            **with_defaults,
        )

    def _setup_model(self) -> None:
        self._check_arguments()
        if self.n_steps is None:
            self.n_steps = _SHORT_ROLLOUT if self.desired_kl is None else math.ceil(_ADAPTIVE_BATCH / self.n_envs)
        if self.informed_critic and self.policy_class in STOCK_POLICIES:
            self._keep_extractor()
            self.policy_class = InformedCriticPolicy
        super()._setup_model()
        if self.ent_coef is None:
            # Once a task is solved, scaled advantages are so small that any bonus would undo the policy.
            self.ent_coef = 0.0 if self.normalize_values or self.desired_kl is not None else _PUBLISHED_ENT_COEF
        if self.desired_kl is not None and self.lr_schedule(1) != self.lr_schedule(0):
            warnings.warn("With desired_kl the learning rate adapts itself, so its schedule only starts it.", stacklevel=1)

    def _keep_extractor(self) -> None:
        """Copy the policy class's default features extractor into ``policy_kwargs``, before that class is replaced."""
        extractor = extractor_of(self.policy_class)
        self.policy_kwargs = {"features_extractor_class": extractor, **self.policy_kwargs}

    def _check_arguments(self) -> None:
        optimizers.check_has_rules([self.policy_class], self.use_sde)
        if self.informed_critic and not issubclass(self.rollout_buffer_class or DictRolloutBuffer, DictRolloutBuffer):
            raise ValueError("informed_critic needs a DictRolloutBuffer, and cannot be added to a saved model. Leave it out.")
        if self.desired_kl is None and self.critic_kfac_kwargs:
            raise ValueError("Only with desired_kl does the critic have its own optimiser. Pass that, or use kfac_kwargs.")
        optimizers.check_settings("kfac_kwargs", self.kfac_kwargs, {"lr": "learning_rate", "max_grad_norm": "max_grad_norm"})
        optimizers.check_settings("critic_kfac_kwargs", self.critic_kfac_kwargs, {"max_grad_norm": "max_grad_norm"})

    def _policy_kwargs(self) -> dict[str, Any]:
        policy_kwargs = without_gains(self.policy_kwargs)
        return policy_kwargs if self.desired_kl is None else {"share_features_extractor": False, **policy_kwargs}

    def _prepare_policy(self, policy: ActorCriticPolicy) -> None:
        # K-FAC cannot be the optimizer_class: SB3 passes that only the parameters, and K-FAC needs the layers.
        optimizers.check_has_default_optimizer(policy)
        if self.informed_critic != isinstance(policy, InformedCriticPolicy):
            raise ValueError(
                f"informed_critic={self.informed_critic} cannot change the critic of {type(policy).__name__}. "
                "Leave one of them out."
            )
        with optimizers.naming_kfac_kwargs():
            policy.optimizer = self._optimizer_for(policy)

    def _optimizer_for(self, policy: ActorCriticPolicy) -> Any:
        lr = policy.optimizer.param_groups[0]["lr"]
        if self.desired_kl is None:
            return optimizers.joint_optimizer(policy, lr, self.kfac_kwargs)
        return optimizers.separate_optimizers(policy, lr, self.desired_kl, self.kfac_kwargs, self.critic_kfac_kwargs)

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name == "desired_kl":
            for policy, _ in self._members(self.rollout_buffer):
                optimizers.follow_desired_kl(policy.optimizer, value, self.kfac_kwargs)

    def _stored_space(self, policy: ActorCriticPolicy) -> Any:
        return timed_space(policy.observation_space) if self.informed_critic else super()._stored_space(policy)

    def _make_learner(self, group: AgentGroup) -> NaturalLearner:
        return NaturalLearner(group, self.monte_carlo_targets, self.informed_critic)

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        kfacs = [each for policy, _ in self._members(self.rollout_buffer) for each in optimizers.kfacs_of(policy.optimizer)]
        vf_coef = float(self.vf_coef) if self.desired_kl is None else 0.0
        loss = Loss(float(self.ent_coef), vf_coef, bool(self.normalize_advantage))
        with optimizers.logged_update(self, kfacs):
            if self.desired_kl is None:
                self._train_with(JointRule(loss, self.vf_fisher_coef))
            else:
                rule = AdaptiveRule(loss, self.vf_fisher_coef, self.desired_kl, self.n_critic_steps)
                self._train_with(rule, follows_schedule=False)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. By default it logs about every 2,000 steps."""
        if log_interval == -1:
            log_interval = math.ceil(100 * _SHORT_ROLLOUT / max(self._rollout_length() * self.n_envs, _SHORT_ROLLOUT))
        if reset_num_timesteps:
            self._decomposition_seconds = 0.0
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        for policy, _ in self._members(self.rollout_buffer):
            optimizers.restore_settings(policy.optimizer, names)

    def _own_state(self) -> dict[str, Any]:
        learners = cast(list[NaturalLearner], self._collector.learners)
        return {**super()._own_state(), "learners": [learner.state_dict() for learner in learners]}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        learners = cast(list[NaturalLearner], self._collector.learners)
        for learner, learner_state in zip(learners, state["learners"], strict=True):
            learner.load_state_dict(learner_state)


@trusted
class DualACKTR(Dual, ACKTR):
    """ACKTR with one actor, critic and K-FAC for each of two or more agents. See ``__init__`` for its arguments."""

    _option_names: ClassVar[tuple[str, ...]] = tuple(dict.fromkeys((*ACKTR._option_names, *Dual._option_names)))

    def _keep_extractor(self) -> None:
        """Do nothing, since each agent gets the extractor that its own observation space needs."""

    def _check_arguments(self) -> None:
        agent_kwargs = (self.agent_kwargs or {}).values()
        policies = [kwargs["policy"] for kwargs in agent_kwargs if isinstance(kwargs, Mapping) and "policy" in kwargs]
        optimizers.check_has_rules([self.policy_aliases.get(policy, policy) for policy in policies], self.use_sde)
        super()._check_arguments()
        if self.informed_critic and self.central_critic:
            raise ValueError("informed_critic and central_critic each replace the critic. Leave one of them out.")
