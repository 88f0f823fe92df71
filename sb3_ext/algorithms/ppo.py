"""PPO and DualPPO."""

import warnings
from typing import Any, ClassVar, Self

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.core.checks import is_count
from sb3_ext.core.overrides import trusted
from sb3_ext.nn.policies.recurrent import RECURRENT_POLICIES
from sb3_ext.nn.precision import Precision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName, first_device
from sb3_ext.training.on_policy.backend import Loss
from sb3_ext.training.on_policy.base import OnPolicyBase
from sb3_ext.training.on_policy.dual import Dual
from sb3_ext.training.on_policy.rules import PPORule


@trusted
class PPO(sb3.PPO, OnPolicyBase):
    """SB3's PPO, with the same arguments and the same maths, several times faster on a CPU.

    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param sequence_length: For a recurrent policy, the number of steps of backpropagation through time. By default the
        smaller of ``n_steps`` and ``batch_size``.
    :param huber_value_loss: Fit the critic with the Huber loss, of threshold 1, in place of the squared error.
    :param normalize_values: Learn from returns and advantages that are scaled by the returns' running statistics (PopArt).
    :param precision: ``"bf16"``, or on CUDA ``"fp16"``, runs the hidden layers under autocast.
    :param n_sampled_envs: Make each epoch one gradient step, on the whole rollouts of this many envs, drawn at random.
    :param action_masks: Obey the env's action masks. The default, ``None``, ignores them and warns if the env has any.
    :param distributed: Under ``torchrun``, train one model on the envs of all ranks. Sizes then apply to each rank.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {**sb3.PPO.policy_aliases, **RECURRENT_POLICIES}
    _option_names: ClassVar[tuple[str, ...]] = (*OnPolicyBase._option_names, "n_sampled_envs")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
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
        n_sampled_envs: int | None = None,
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
        self.n_sampled_envs = n_sampled_envs
        self._is_device_auto = device == "auto"
        self._is_new = _init_setup_model
        with warnings.catch_warnings():
            # SB3 warns if batch_size does not divide the rollout, but n_sampled_envs does not use batch_size.
            if n_sampled_envs is not None:
                warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            super().__init__(
                policy,
                env,
                learning_rate=learning_rate,
                n_steps=n_steps,
                batch_size=batch_size,
                n_epochs=n_epochs,
                gamma=gamma,
                gae_lambda=gae_lambda,
                clip_range=clip_range,
                clip_range_vf=clip_range_vf,
                normalize_advantage=normalize_advantage,
                ent_coef=ent_coef,
                vf_coef=vf_coef,
                max_grad_norm=max_grad_norm,
                use_sde=use_sde,
                sde_sample_freq=sde_sample_freq,
                rollout_buffer_class=rollout_buffer_class,
                rollout_buffer_kwargs=rollout_buffer_kwargs,
                target_kl=target_kl,
                stats_window_size=stats_window_size,
                tensorboard_log=tensorboard_log,
                policy_kwargs=dict(policy_kwargs or {}),
                verbose=verbose,
                seed=seed,
                device=first_device(device),
                _init_setup_model=_init_setup_model,
            )

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_sampled_envs is not None and not (is_count(self.n_sampled_envs) and self.n_sampled_envs <= self.n_envs):
            raise ValueError(
                f"n_sampled_envs must be from 1 to the {self.n_envs} envs, not {self.n_sampled_envs!r}. Lower it."
            )

    def _minibatch_size(self) -> int | None:
        return self.batch_size if self.n_sampled_envs is None else None

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        progress = self._current_progress_remaining
        clip_range = FloatSchedule(self.clip_range)(progress)
        clip_range_vf = None if self.clip_range_vf is None else FloatSchedule(self.clip_range_vf)(progress)
        loss = Loss(
            ent_coef=float(self.ent_coef),
            vf_coef=float(self.vf_coef),
            normalize_advantage=bool(self.normalize_advantage),
            clip_range=clip_range,
            clip_range_vf=clip_range_vf,
            huber=bool(self.huber_value_loss),
        )
        rule = PPORule(
            loss, self.max_grad_norm, self.n_epochs, self.batch_size, self.target_kl, self.verbose, self.n_sampled_envs
        )
        self._train_with(rule)
        self.logger.record("train/clip_range", clip_range)
        if clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", clip_range_vf)


@trusted
class DualPPO(Dual, PPO):
    """PPO with one actor, critic and optimiser for each of two or more agents. See ``__init__`` for its arguments."""

    _option_names: ClassVar[tuple[str, ...]] = tuple(dict.fromkeys((*PPO._option_names, *Dual._option_names)))

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "DualPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
