"""TQC (Kuznetsov et al., 2020): SAC with quantile critics, whose highest targets are dropped."""

from typing import Any

import sb3_contrib
import torch as th
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.algorithms.sac import SoftActorCritic
from sb3_ext.core.overrides import trusted
from sb3_ext.nn import ops
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.ops import Value
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.replay import Batch


@trusted
class TQC(sb3_contrib.TQC, SoftActorCritic):
    """sb3-contrib's TQC, with the same arguments and the same maths. ``SAC`` describes the keyword-only options."""

    def __init__(
        self,
        policy: str | type[TQCPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        top_quantiles_to_drop_per_net: int = 2,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        policy_delay: int = 1,
        critic_learning_rate: float | Schedule | None = None,
        random_steps: int = 0,
        lattice_noise: float = 0.0,
        lattice_noise_steps: float = 8.0,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta0: float = 0.4,
        prioritized_replay_beta_iters: int | None = None,
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
    ) -> None:
        self.policy_delay = policy_delay
        self.critic_learning_rate = critic_learning_rate
        self.random_steps = random_steps
        self.lattice_noise = lattice_noise
        self.lattice_noise_steps = lattice_noise_steps
        self.prioritized_replay = prioritized_replay
        self.prioritized_replay_alpha = prioritized_replay_alpha
        self.prioritized_replay_beta0 = prioritized_replay_beta0
        self.prioritized_replay_beta_iters = prioritized_replay_beta_iters
        self.backend = backend
        self.n_threads = n_threads
        self.precision = precision
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            ent_coef=ent_coef,
            target_update_interval=target_update_interval,
            target_entropy=target_entropy,
            top_quantiles_to_drop_per_net=top_quantiles_to_drop_per_net,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            use_sde_at_warmup=use_sde_at_warmup,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.top_quantiles_to_drop_per_net >= self.critic.n_quantiles:
            raise ValueError(
                f"Dropping {self.top_quantiles_to_drop_per_net} of {self.critic.n_quantiles} quantiles leaves no target. "
                "Lower top_quantiles_to_drop_per_net, or raise n_quantiles in policy_kwargs."
            )

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches from the replay buffer."""
        OffPolicyBase.train(self, gradient_steps, batch_size)

    def _next_values(self, outputs: Value) -> Value:
        n_kept = outputs.shape[1] - self.top_quantiles_to_drop_per_net * self.critic.n_critics
        return ops.sort(outputs)[:, :n_kept]

    def _step_critics(self, critics: Critics, batch: Batch, targets: Value) -> float:
        outputs = critics(batch.observations, batch.actions)
        quantiles = outputs.reshape(len(outputs), self.critic.n_critics, -1)
        loss = critics.minimize(ops.quantile_loss(quantiles, targets, batch.weights))
        if batch.indices is not None:
            self._prioritize(batch, ops.to_numpy(quantiles).mean(axis=2), ops.row_mean(targets))
        return loss

    def _action_values(self, outputs: Value) -> Value:
        return ops.row_mean(outputs)
