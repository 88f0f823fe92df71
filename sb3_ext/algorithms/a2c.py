"""A2C and DualA2C."""

from typing import Any, ClassVar, Self

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_ext.core.overrides import trusted
from sb3_ext.nn.policies.recurrent import RECURRENT_POLICIES
from sb3_ext.nn.precision import Precision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName, first_device
from sb3_ext.training.on_policy.backend import Loss
from sb3_ext.training.on_policy.base import OnPolicyBase
from sb3_ext.training.on_policy.dual import Dual
from sb3_ext.training.on_policy.rules import A2CRule


@trusted
class A2C(sb3.A2C, OnPolicyBase):
    """SB3's A2C, with the same arguments and the same maths, several times faster on a CPU.

    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param sequence_length: For a recurrent policy, the number of steps of backpropagation through time. By default
        ``n_steps``.
    :param huber_value_loss: Fit the critic with the Huber loss, of threshold 1, in place of the squared error.
    :param normalize_values: Learn from returns and advantages that are scaled by the returns' running statistics (PopArt).
    :param precision: ``"bf16"``, or on CUDA ``"fp16"``, runs the hidden layers under autocast.
    :param action_masks: Obey the env's action masks. The default, ``None``, ignores them and warns if the env has any.
    :param distributed: Under ``torchrun``, train one model on the envs of all ranks. Sizes then apply to each rank.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {**sb3.A2C.policy_aliases, **RECURRENT_POLICIES}
    _added_policy_kwargs: ClassVar[tuple[str, ...]] = ("optimizer_class", "optimizer_kwargs")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        sequence_length: int | None = None,
        huber_value_loss: bool = False,
        precision: Precision = "float32",
        distributed: bool = False,
        action_masks: bool | None = None,
        normalize_values: bool = False,
    ) -> None:
        self.backend = backend
        self.n_threads = n_threads
        self.precision = precision
        self.distributed = distributed
        self.action_masks = action_masks
        self.sequence_length = sequence_length
        self.huber_value_loss = huber_value_loss
        self.normalize_values = normalize_values
        self._is_device_auto = device == "auto"
        self._is_new = _init_setup_model
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            rms_prop_eps=rms_prop_eps,
            use_rms_prop=use_rms_prop,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            normalize_advantage=normalize_advantage,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=dict(policy_kwargs or {}),
            verbose=verbose,
            seed=seed,
            device=first_device(device),
            _init_setup_model=_init_setup_model,
        )

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        loss = Loss(
            ent_coef=float(self.ent_coef),
            vf_coef=float(self.vf_coef),
            normalize_advantage=bool(self.normalize_advantage),
            huber=bool(self.huber_value_loss),
        )
        self._train_with(A2CRule(loss, self.max_grad_norm))


@trusted
class DualA2C(Dual, A2C):
    """A2C with one actor, critic and optimiser for each of two or more agents. See ``__init__`` for its arguments."""

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "DualA2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
