"""DDPG."""

import math
from numbers import Real
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.td3.policies import TD3Policy

from sb3_ext.algorithms.ddpg.backends import Backend, TorchBackend, TunedBackend, why_not_tuned
from sb3_ext.algorithms.off_policy.base import OffPolicyBase
from sb3_ext.algorithms.tuned.choice import BackendName, first_device
from sb3_ext.base.checks import checked_learning_rate
from sb3_ext.common.algorithm import Algorithm
from sb3_ext.common.overrides import trusted

_UPDATE_OPTIONS = ("critic_learning_rate", "critic_max_grad_norm", "actor_weight_decay", "critic_weight_decay")
_SCHEDULES = ("noise_schedule", "critic_learning_rate")
_NUMBERS = ("noise_decay", "noise_floor", "critic_max_grad_norm", "actor_weight_decay", "critic_weight_decay")


@trusted
class DDPG(sb3.DDPG, OffPolicyBase[Backend]):
    """SB3's DDPG, with the same arguments and the same maths, and options for its noise and its optimisers.

    Any ``action_noise`` is multiplied by ``max(noise_floor, noise_schedule(progress remaining) * noise_decay ** updates)``.

    :param critic_learning_rate: By default ``learning_rate``, which is otherwise the actor's alone.
    :param critic_max_grad_norm: Clip the critic's gradient to this norm.
    :param actor_weight_decay: Replaces that of the actor's optimiser.
    :param critic_weight_decay: And of the critic's.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs anything, and ``"auto"`` takes the first
        where it can. ``active_backend`` says which one runs.
    """

    # A schedule may be a function, so those are saved where SB3 saves its own.
    _option_names: ClassVar[tuple[str, ...]] = (*OffPolicyBase._option_names, *_NUMBERS)
    _added_policy_kwargs = ("n_critics",)
    _alias_names = ("actor", "actor_target", "critic", "critic_target")
    _backend_classes = (TorchBackend, TunedBackend)
    _why_not_kernels = staticmethod(why_not_tuned)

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
    ) -> None:
        self.noise_schedule, self.noise_decay, self.noise_floor = noise_schedule, noise_decay, noise_floor
        self._check_has_noise(action_noise)
        self.critic_learning_rate, self.critic_max_grad_norm = critic_learning_rate, critic_max_grad_norm
        self.actor_weight_decay, self.critic_weight_decay = actor_weight_decay, critic_weight_decay
        self.backend, self._is_device_auto = backend, device == "auto"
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
            replay_buffer_kwargs=dict(replay_buffer_kwargs or {}),
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            tensorboard_log=tensorboard_log,
            policy_kwargs=dict(policy_kwargs or {}),
            verbose=verbose,
            seed=seed,
            device=first_device(device),
            _init_setup_model=_init_setup_model,
        )

    def _setup_model(self) -> None:
        for name in (*_SCHEDULES, *_NUMBERS):
            value = self._now(name) if name in _SCHEDULES else getattr(self, name)
            highest = 1 if name == "noise_decay" else math.inf
            if not (isinstance(value, Real) and 0 <= float(value) <= highest) and (value is not None or "noise" in name):
                raise ValueError(f"{name} must be a number from 0{' to 1' * (highest == 1)}, not {value!r}.")
        if self.critic_max_grad_norm == 0:
            raise ValueError("A critic_max_grad_norm of 0 would stop the critic. Pass None for no clip.")
        super()._setup_model()

    def _check_has_noise(self, action_noise: ActionNoise | None) -> None:
        if action_noise is None and (self.noise_schedule, self.noise_decay, self.noise_floor) != (1, 1, 0):
            raise ValueError("There is no action_noise to anneal. Pass one, or in a config set noise_type and noise_std.")

    def _now(self, name: str) -> Any:
        return schedule(self._current_progress_remaining) if callable(schedule := getattr(self, name)) else schedule

    def _choose_action(self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int) -> tuple[Any, Any]:
        if self.num_timesteps >= learning_starts and self._acts_on_kernels(Algorithm.predict):
            backend: Any = self._attached_backend()
            actions = backend.act(self._policy_obs(self._last_obs), n_envs).reshape(n_envs, *self.action_space.shape or ())
        else:
            actions = super()._choose_action(learning_starts, None, n_envs)[1]
        if action_noise is not None:
            scale = float(max(self.noise_floor, self._now("noise_schedule") * self.noise_decay**self._n_updates))
            self.logger.record("rollout/noise_scale", scale)
            actions = np.clip(actions + scale * action_noise(), -1, 1)
        return self.policy.unscale_action(actions), actions

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the critic, the actor and their targets, ``gradient_steps`` times."""
        if self._has_lost_its_episodes():
            return None
        if self._has_rebound_aliases(any(getattr(self, name) is not None for name in _UPDATE_OPTIONS)):
            return super().train(gradient_steps, batch_size)
        backend, gamma, losses = self._attached_backend(), float(self.gamma), {"critic": list[float](), "actor": list[float]()}
        assert self.replay_buffer is not None
        self._configure_optimizers()
        for _ in range(gradient_steps):
            batch = backend.sample(self.replay_buffer, batch_size, self._vec_normalize_env, gamma)
            losses["critic"].append(backend.critic_gradient(batch, gamma, self._target_noise(batch.actions.shape)))
            self._check_loss("the critic", losses["critic"][-1])
            backend.step_critics(self.critic_max_grad_norm)
            self._n_updates += 1
            if self._n_updates % self.policy_delay == 0:
                losses["actor"].append(backend.actor_gradient(batch))
                self._check_loss("the actor", losses["actor"][-1])
                backend.step_actor()
                backend.update_targets(float(self.tau))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name in filter(losses.get, losses):
            self.logger.record(f"train/{name}_loss", fmean(losses[name]))

    def _target_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """TD3's, which SB3's DDPG turns off by a clip of 0."""
        if not (clip := self.target_noise_clip):
            return np.zeros(1, np.float32)
        return np.random.normal(0, self.target_policy_noise, shape).clip(-clip, clip).astype(np.float32)

    def _configure_optimizers(self) -> None:
        actor, critic = self.policy.actor.optimizer, self.policy.critic.optimizer
        self._schedule_learning_rate([actor, critic])
        if (rate := self._now("critic_learning_rate")) is not None:
            self.logger.record("train/critic_learning_rate", checked_learning_rate(rate, self.num_timesteps))
        own = [(actor, "weight_decay", self.actor_weight_decay), (critic, "weight_decay", self.critic_weight_decay)]
        for optimizer, key, value in [*own, (critic, "lr", rate)]:
            if value is not None:
                for group in optimizer.param_groups:
                    group[key] = float(value)

    def _honour_overrides(self, names: set[str]) -> None:
        if any(name.startswith("noise_") for name in names):
            self._check_has_noise(self.action_noise)
        for name in (name for name in ("actor", "critic") if f"{name}_weight_decay" in names):
            optimizer = getattr(self.policy, name).optimizer
            for group in optimizer.param_groups:
                group["weight_decay"] = optimizer.defaults["weight_decay"]
