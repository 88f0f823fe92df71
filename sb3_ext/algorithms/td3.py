"""TD3 (Fujimoto et al., 2018), and the update that it shares with DDPG."""

from typing import Any, ClassVar

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.td3.policies import TD3Policy

from sb3_ext.core.overrides import trusted
from sb3_ext.nn import ops
from sb3_ext.nn.actors import DeterministicActor
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.actor_critic import ActorCritic
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.buffered import PRIORITY_OPTIONS
from sb3_ext.training.off_policy.replay import Batch


class DeterministicActorCritic(ActorCritic[tuple[DeterministicActor, Critics]]):
    """The update of TD3. DDPG is the case of one critic, no policy delay and no target policy noise."""

    policy_delay: int
    target_policy_noise: float
    target_noise_clip: float
    critic_max_grad_norm: float | None = None

    def make_networks(self) -> tuple[DeterministicActor, Critics]:
        """The actor and the critics."""
        actor = self._part("actor")
        return DeterministicActor(actor, actor.optimizer, self._part("actor_target"), "the actor"), self._make_critics()

    def update(self, batch: Batch) -> dict[str, float]:
        """Update the critics. Once every ``policy_delay`` calls, also update the actor and both target networks."""
        actor, critics = self.networks
        with th.no_grad():
            next_actions = actor.target(batch.next_observations)
            if self.target_noise_clip:
                noise = self.target_policy_noise * ops.normal_like(next_actions)
                noise = ops.clip(noise, -self.target_noise_clip, self.target_noise_clip)
                next_actions = ops.clip(next_actions + noise, -1, 1)
            next_values = ops.minimum(critics.target(batch.next_observations, next_actions))
            targets = batch.rewards + batch.discounts * next_values
        values = critics(batch.observations, batch.actions)
        critic_loss = values.shape[1] * ops.squared_error(values, targets, batch.weights)
        metrics = {"critic_loss": critics.minimize(critic_loss, self.critic_max_grad_norm)}
        self._prioritize(batch, values, targets)

        if (self._n_updates + 1) % self.policy_delay == 0:
            actor_loss = -critics.first(batch.observations, actor(batch.observations)).mean()
            metrics["actor_loss"] = actor.minimize(actor_loss)
            critics.update_target(self.tau)
            actor.update_target(self.tau)
        return metrics


@trusted
class TD3(sb3.TD3, DeterministicActorCritic):
    """SB3's TD3, with the same arguments and the same maths.

    :param critic_learning_rate: The critics' learning rate. By default ``learning_rate``.
    :param random_steps: Act at random until this step, even if updates began at ``learning_starts``.
    :param prioritized_replay: Sample transitions by the critics' mean absolute TD error. ``DQN`` describes the
        ``prioritized_replay_*`` arguments.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param precision: ``"bf16"`` runs the matrix products of wide hidden layers in bfloat16, on a CPU with AMX or a GPU
        that supports bf16.
    """

    _option_names: ClassVar[tuple[str, ...]] = (*OffPolicyBase._option_names, *PRIORITY_OPTIONS, "random_steps")
    _updates_priorities = True

    def __init__(
        self,
        policy: str | type[TD3Policy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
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
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic_learning_rate: float | Schedule | None = None,
        random_steps: int = 0,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta0: float = 0.4,
        prioritized_replay_beta_iters: int | None = None,
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
    ) -> None:
        self.critic_learning_rate = critic_learning_rate
        self.random_steps = random_steps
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
            policy_delay=policy_delay,
            target_policy_noise=target_policy_noise,
            target_noise_clip=target_noise_clip,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches from the replay buffer."""
        OffPolicyBase.train(self, gradient_steps, batch_size)
