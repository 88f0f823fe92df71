"""DDPG."""

from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.td3.policies import TD3Policy

from sb3_ext.algorithms.td3 import DeterministicActorCritic
from sb3_ext.core.overrides import trusted
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.base import OffPolicyBase

_NUMERIC_OPTIONS = ("noise_decay", "noise_floor", "critic_max_grad_norm", "actor_weight_decay", "critic_weight_decay")


@trusted
class DDPG(sb3.DDPG, DeterministicActorCritic):
    """SB3's DDPG, with the same arguments and the same maths, and options for its noise and its optimisers.

    Any ``action_noise`` is multiplied by ``max(noise_floor, noise_schedule(progress remaining) * noise_decay ** updates)``.

    :param noise_schedule: A factor on the action noise: a number, or a function of the progress remaining.
    :param noise_decay: Each gradient step multiplies the noise's scale by this.
    :param noise_floor: The lower bound of the noise's scale.
    :param critic_learning_rate: The critic's learning rate. By default ``learning_rate``.
    :param critic_max_grad_norm: Clip the critic's gradient to this norm.
    :param actor_weight_decay: Overrides the weight decay of the actor's optimiser.
    :param critic_weight_decay: Overrides the weight decay of the critic's optimiser.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param precision: ``"bf16"`` runs the matrix products of wide hidden layers in bfloat16, on a CPU with AMX or a GPU
        that supports bf16.
    """

    # noise_schedule and critic_learning_rate are not listed: they may be functions, so they are saved like SB3's schedules.
    _option_names: ClassVar[tuple[str, ...]] = (*OffPolicyBase._option_names, *_NUMERIC_OPTIONS)
    _added_policy_kwargs = ("n_critics",)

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
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        noise_schedule: float | Schedule = 1.0,
        noise_decay: float = 1.0,
        noise_floor: float = 0.0,
        critic_learning_rate: float | Schedule | None = None,
        critic_max_grad_norm: float | None = None,
        actor_weight_decay: float | None = None,
        critic_weight_decay: float | None = None,
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
    ) -> None:
        self.noise_schedule = noise_schedule
        self.noise_decay = noise_decay
        self.noise_floor = noise_floor
        self.critic_learning_rate = critic_learning_rate
        self.critic_max_grad_norm = critic_max_grad_norm
        self.actor_weight_decay = actor_weight_decay
        self.critic_weight_decay = critic_weight_decay
        self.backend = backend
        self.n_threads = n_threads
        self.precision = precision
        self._check_has_noise(action_noise)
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
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _setup_model(self) -> None:
        if self.critic_max_grad_norm == 0:
            raise ValueError("A critic_max_grad_norm of 0 would stop the critic. Pass None for no clip.")
        super()._setup_model()

    def _check_has_noise(self, action_noise: ActionNoise | None) -> None:
        if action_noise is None and (self.noise_schedule, self.noise_decay, self.noise_floor) != (1, 1, 0):
            raise ValueError("There is no action_noise to anneal. Pass one, or in a config set noise_type and noise_std.")

    def _choose_action(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        env_actions, actions = super()._choose_action(learning_starts, None, n_envs)
        if action_noise is None:
            return env_actions, actions
        scale = float(max(self.noise_floor, self._now(self.noise_schedule) * self.noise_decay**self._n_updates))
        self.logger.record("rollout/noise_scale", scale)
        noise = self._batched_noise or action_noise
        actions = np.clip(actions + scale * noise(), -1, 1)
        return self.policy.unscale_action(actions), actions

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches from the replay buffer."""
        OffPolicyBase.train(self, gradient_steps, batch_size)

    def _configure_optimizers(self) -> None:
        super()._configure_optimizers()
        for name, decay in {"actor": self.actor_weight_decay, "critic": self.critic_weight_decay}.items():
            if decay is not None:
                for group in self._part(name).optimizer.param_groups:
                    group["weight_decay"] = float(decay)

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if any(name.startswith("noise_") for name in names):
            self._check_has_noise(self.action_noise)
        for name in ("actor", "critic"):
            if f"{name}_weight_decay" in names:
                optimizer = getattr(self.policy, name).optimizer
                for group in optimizer.param_groups:
                    group["weight_decay"] = optimizer.defaults["weight_decay"]
