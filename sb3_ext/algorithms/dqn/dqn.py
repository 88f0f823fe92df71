"""DQN."""

import inspect
from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.algorithms.dqn.backend import Backend
from sb3_ext.algorithms.dqn.noise import ParameterNoise, distance_of_epsilon
from sb3_ext.algorithms.dqn.policies import STOCK_POLICIES, ShapedPolicy
from sb3_ext.algorithms.dqn.torch_backend import TorchBackend
from sb3_ext.algorithms.dqn.tuned_backend import TunedBackend, why_not_tuned
from sb3_ext.algorithms.off_policy.base import OffPolicyBase
from sb3_ext.algorithms.off_policy.prioritized import PrioritizedReplayBuffer, check_exponent
from sb3_ext.algorithms.off_policy.replay import STOCK_BUFFERS
from sb3_ext.algorithms.tuned.choice import BackendName, first_device
from sb3_ext.base.batches import count_rows
from sb3_ext.base.checks import check_count, check_flag
from sb3_ext.common.algorithm import Algorithm
from sb3_ext.common.overrides import trusted


@trusted
class DQN(sb3.DQN, OffPolicyBase[Backend]):
    """SB3's DQN, with the same arguments and the same maths, and four options that combine freely.

    :param double_q: Let the trained network choose the next action, and the target network value it.
    :param dueling: Learn a state's value and its actions' advantages in two streams, each with the layers of ``net_arch``.
    :param prioritized_replay: Replay transitions by their TD errors, from a ``PrioritizedReplayBuffer``.
    :param prioritized_replay_alpha: How much the errors count, from 0 to 1.
    :param prioritized_replay_beta0: How far importance weights undo the bias at first. It rises linearly to 1.
    :param prioritized_replay_beta_iters: The steps over which it rises. By default, the whole run.
    :param param_noise: Explore with noisy weights. The schedule of epsilon then says how far they move the policy.
    :param layer_norm: Normalise the hidden layers, so that one scale of noise suits them all. By default it comes with
        ``param_noise``, unless the policy's class is your own.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs anything, and ``"auto"`` takes the first
        where it can. ``active_backend`` says which one runs.
    """

    _option_names: ClassVar[tuple[str, ...]] = (
        *OffPolicyBase._option_names,
        *("double_q", "dueling", "param_noise", "layer_norm", "prioritized_replay"),
        *("prioritized_replay_alpha", "prioritized_replay_beta0", "prioritized_replay_beta_iters"),
    )
    _structural_options = ("dueling", "layer_norm")
    _progress_names = (*OffPolicyBase._progress_names, "_n_calls", "exploration_rate")
    _alias_names = ("q_net", "q_net_target")
    _updates_priorities = True
    _backend_classes = (TorchBackend, TunedBackend)
    _why_not_kernels = staticmethod(why_not_tuned)

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        dueling: bool = False,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta0: float = 0.4,
        prioritized_replay_beta_iters: int | None = None,
        param_noise: bool = False,
        layer_norm: bool | None = None,
        backend: BackendName = "auto",
    ) -> None:
        self.double_q, self.dueling, self.param_noise = double_q, dueling, param_noise
        self.prioritized_replay, self.prioritized_replay_alpha = prioritized_replay, prioritized_replay_alpha
        self.prioritized_replay_beta0 = prioritized_replay_beta0
        self.prioritized_replay_beta_iters = prioritized_replay_beta_iters
        is_stock = (self.policy_aliases.get(policy) if isinstance(policy, str) else policy) in STOCK_POLICIES
        self.layer_norm = bool(param_noise) and is_stock if layer_norm is None else layer_norm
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
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=dict(replay_buffer_kwargs or {}),
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=dict(policy_kwargs or {}),
            verbose=verbose,
            seed=seed,
            device=first_device(device),
            _init_setup_model=_init_setup_model,
        )

    def _make_buffer_and_policy(self) -> None:
        for name in ("prioritized_replay_alpha", "prioritized_replay_beta0"):
            check_exponent(name, getattr(self, name))
        if self.prioritized_replay_beta_iters is not None:
            check_count("prioritized_replay_beta_iters", self.prioritized_replay_beta_iters)
        for name in ("double_q", "dueling", "prioritized_replay", "param_noise", "layer_norm"):
            check_flag(name, getattr(self, name))
        # The saved attributes stay SB3's. Ours stand in for them only while SB3 builds.
        stand_ins = self._buffer_stand_ins() | self._policy_stand_ins()
        given = {name: getattr(self, name) for name in stand_ins}
        vars(self).update(stand_ins)
        super()._make_buffer_and_policy()
        vars(self).update(given)
        self._noise = ParameterNoise()
        if self.param_noise and not any(isinstance(module, th.nn.Linear) for module in self.policy.q_net.modules()):
            raise ValueError(
                f"param_noise perturbs nn.Linear layers, and {self.policy_class.__name__} has none. Leave it out."
            )

    def _buffer_stand_ins(self) -> dict[str, Any]:
        given = self.replay_buffer_class
        is_chosen = given is not None and issubclass(given, PrioritizedReplayBuffer)
        # SB3 has no n-step returns for a Dict. Our buffer has, and at alpha 0 it is uniform.
        lacks_stock = given is None and self.n_steps > 1 and isinstance(self.observation_space, spaces.Dict)
        if not (self.prioritized_replay or is_chosen or lacks_stock):
            return {}
        if not is_chosen and given not in (None, *STOCK_BUFFERS):
            raise ValueError(
                f"prioritized_replay needs a PrioritizedReplayBuffer, which {given.__name__} is not. "
                "Derive it from that class, or leave one of them out."
            )
        alpha = self.prioritized_replay_alpha if self.prioritized_replay or is_chosen else 0.0
        settings = {"alpha": alpha, "beta": self.prioritized_replay_beta0, "n_steps": self.n_steps, "gamma": self.gamma}
        for key, argument in {"alpha": "prioritized_replay_alpha", "beta": "prioritized_replay_beta0"}.items():
            if key in self.replay_buffer_kwargs:
                raise ValueError(f"DQN sets the buffer's {key}. Pass {argument}, and not replay_buffer_kwargs.")
        # SB3 saves the model's n_steps and gamma among them, where a later change would not reach.
        given_kwargs = {
            k: v
            for k, v in self.replay_buffer_kwargs.items()
            if k not in settings or given is not NStepReplayBuffer or self.n_steps == 1
        }
        return {
            "replay_buffer_class": given if is_chosen else PrioritizedReplayBuffer,
            "replay_buffer_kwargs": settings | given_kwargs,
            "n_steps": 1,
        }

    def _policy_stand_ins(self) -> dict[str, Any]:
        if not (self.dueling or self.layer_norm):
            return {}
        if self.policy_class not in STOCK_POLICIES:
            raise ValueError(
                f"{'dueling' if self.dueling else 'layer_norm'} cannot change the network of {self.policy_class.__name__}. "
                "Leave it out, or give one of SB3's policies your features_extractor_class."
            )
        extractor = inspect.signature(self.policy_class).parameters["features_extractor_class"].default
        shape = {"features_extractor_class": extractor, "dueling": self.dueling, "layer_norm": self.layer_norm}
        return {"policy_class": ShapedPolicy, "policy_kwargs": shape | self.policy_kwargs}

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None:
            self._noise.end_episodes()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3: unless it is ``deterministic``, the action is random with the present ``exploration_rate``."""
        if deterministic or np.random.rand() >= self.exploration_rate:
            return Algorithm.predict(self, observation, state, episode_start, deterministic)
        obs = self._policy_obs(observation)
        if not self.policy.is_vectorized_observation(obs):
            return np.array(self.action_space.sample()), state
        return np.array([self.action_space.sample() for _ in range(count_rows(obs))]), state

    def _choose_action(self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int) -> tuple[Any, Any]:
        if self.num_timesteps < learning_starts:
            return super()._choose_action(learning_starts, action_noise, n_envs)
        if self.param_noise:
            actions = self._env_actions(self._act_with_noise(n_envs))
        elif not self._acts_on_kernels(DQN.predict):
            return super()._choose_action(learning_starts, action_noise, n_envs)
        elif np.random.random() < self.exploration_rate:  # As in SB3, one draw decides for all envs.
            actions = np.array([self.action_space.sample() for _ in range(n_envs)])
        else:
            obs = self._policy_obs(self._last_obs)
            actions = self._env_actions(self._attached_backend().greedy_actions(self.policy.q_net, obs, n_envs))
        return actions, actions

    def _act_with_noise(self, n_envs: int) -> np.ndarray:
        backend, noise = self._attached_backend(), self._noise
        obs = self._policy_obs(self._last_obs)
        distance = backend.noise_distance(obs, n_envs, noise.sigma)
        noise.adapt(distance, distance_of_epsilon(self.exploration_rate, int(self.action_space.n)))  # type: ignore[attr-defined]
        self.logger.record("rollout/param_noise_scale", noise.sigma)
        self.logger.record_mean("rollout/param_noise_distance", distance)
        return noise.act(backend, self.policy.q_net, obs, n_envs)

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: list[Any]
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self.param_noise:
            self._noise.end_episodes(dones.nonzero()[0].tolist())

    def _on_step(self) -> None:
        if self._has_own_train() or self._has_rebound_aliases():
            return super()._on_step()
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._attached_backend().update_target(float(self.tau))
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the network ``gradient_steps`` times."""
        if self._has_lost_its_episodes():
            return None
        if self._has_rebound_aliases(self.double_q or isinstance(self.replay_buffer, PrioritizedReplayBuffer)):
            return super().train(gradient_steps, batch_size)
        backend, buffer, gamma, total = self._attached_backend(), self.replay_buffer, float(self.gamma), 0.0
        assert buffer is not None
        self._schedule_learning_rate([self.policy.optimizer])
        if (prioritized := buffer if isinstance(buffer, PrioritizedReplayBuffer) else None) is not None:
            self._anneal(prioritized)
        for _ in range(gradient_steps):
            batch = backend.sample(buffer, batch_size, self._vec_normalize_env, gamma)
            loss, errors = backend.gradient(batch, gamma, self.double_q, prioritized is not None)
            self._check_loss("the Q-network", loss + 0.0 * backend.clip_gradient(self.max_grad_norm))
            backend.apply_gradient()
            if prioritized is not None:
                prioritized.update_priorities(batch.indices, errors)
            self._n_updates += 1
            total += loss
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total / max(gradient_steps, 1))

    def _anneal(self, buffer: PrioritizedReplayBuffer) -> None:
        steps, first = self.prioritized_replay_beta_iters, self.prioritized_replay_beta0
        progress = 1 - self._current_progress_remaining if steps is None else self.num_timesteps / steps
        buffer.beta = first + (1 - first) * min(progress, 1.0)
        if buffer.alpha:
            self.logger.record("train/prioritized_replay_beta", buffer.beta)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_noise"]

    def _own_state(self) -> dict[str, Any]:
        return {"noise": self._noise.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])
