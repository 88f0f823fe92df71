"""DQN."""

from typing import Any, ClassVar, cast

import numpy as np
import stable_baselines3 as sb3
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.algorithms.dqn.network import QFunction, legal_values
from sb3_ext.algorithms.dqn.noise import ParameterNoise, distance_of_epsilon
from sb3_ext.algorithms.dqn.policies import STOCK_POLICIES, ShapedPolicy
from sb3_ext.core.checks import check_flag
from sb3_ext.core.overrides import overrides, trusted
from sb3_ext.envs.vec.infos import Infos, Observations
from sb3_ext.envs.vec.masks import PolicyMasks, warn_of_unused_masks
from sb3_ext.nn import ops
from sb3_ext.nn.masking import masked
from sb3_ext.nn.policies.extractors import extractor_of
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.masks import MaskLayout
from sb3_ext.training.algorithm import Algorithm, ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.buffered import PRIORITY_OPTIONS
from sb3_ext.training.off_policy.exploration import random_actions
from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.replay import Batch


@trusted
class DQN(sb3.DQN, OffPolicyBase[tuple[QFunction]]):
    """SB3's DQN, with the same arguments and the same maths, and options that combine freely.

    :param double_q: Double DQN: the online network chooses the next action, and the target network evaluates it.
    :param dueling: Learn a state's value and its actions' advantages in two streams, each with the layers of ``net_arch``.
    :param prioritized_replay: Sample transitions by their absolute TD errors, from a ``PrioritizedReplayBuffer``.
    :param prioritized_replay_alpha: The exponent of the priorities, from 0 (uniform sampling) to 1.
    :param prioritized_replay_beta0: The initial exponent, beta, of the importance-sampling weights. Beta rises linearly to 1.
    :param prioritized_replay_beta_iters: The number of env steps over which beta rises. By default, the whole run.
    :param param_noise: Explore with parameter noise (Plappert et al., 2018). Its scale adapts until it changes the policy
        as much as the scheduled epsilon would.
    :param layer_norm: Normalise the hidden layers, so that one scale of noise suits them all. By default it is on with
        ``param_noise``, except for a custom policy class.
    :param action_masks: Obey the env's action masks. The default, ``None``, ignores them and warns if the env has any.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param precision: ``"bf16"`` runs the matrix products of wide hidden layers in bfloat16, on a CPU with AMX or a GPU
        that supports bf16.
    """

    _option_names: ClassVar[tuple[str, ...]] = (
        *OffPolicyBase._option_names,
        *PRIORITY_OPTIONS,
        "double_q",
        "dueling",
        "param_noise",
        "layer_norm",
        "action_masks",
    )
    _structural_options = ("dueling", "layer_norm")
    _progress_names = (*OffPolicyBase._progress_names, "_n_calls", "exploration_rate")
    _updates_priorities = True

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
        action_masks: bool | None = None,
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
    ) -> None:
        self.double_q = double_q
        self.dueling = dueling
        self.param_noise = param_noise
        self.prioritized_replay = prioritized_replay
        self.prioritized_replay_alpha = prioritized_replay_alpha
        self.prioritized_replay_beta0 = prioritized_replay_beta0
        self.prioritized_replay_beta_iters = prioritized_replay_beta_iters
        if layer_norm is None:
            policy_class = self.policy_aliases.get(policy) if isinstance(policy, str) else policy
            layer_norm = bool(param_noise) and policy_class in STOCK_POLICIES
        self.layer_norm = layer_norm
        self.action_masks = action_masks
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
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _make_buffer_and_policy(self) -> None:
        for name in ("double_q", "dueling", "param_noise", "layer_norm"):
            check_flag(name, getattr(self, name))
        if self.action_masks is not None:
            check_flag("action_masks", self.action_masks)
        super()._make_buffer_and_policy()
        self._noise = ParameterNoise()
        self._masks = PolicyMasks(self.policy.action_space) if self.action_masks else None
        self._step_masks: np.ndarray | None = None
        if self._masks is not None:
            buffer = cast(PrioritizedReplayBuffer, self.replay_buffer)
            buffer._next_masks = np.zeros((*buffer.dones.shape, self._masks.layout.size), bool)
        if self.param_noise and not any(isinstance(module, th.nn.Linear) for module in self.policy.q_net.modules()):
            raise ValueError(
                f"param_noise perturbs nn.Linear layers, and {self.policy_class.__name__} has none. Leave it out."
            )

    def _policy_stand_ins(self) -> dict[str, object]:
        if not (self.dueling or self.layer_norm):
            return super()._policy_stand_ins()
        if self.policy_class not in STOCK_POLICIES:
            raise ValueError(
                f"{'dueling' if self.dueling else 'layer_norm'} cannot change the network of {self.policy_class.__name__}. "
                "Leave it out, or give one of SB3's policies your features_extractor_class."
            )
        extractor = extractor_of(self.policy_class)
        shape = {"features_extractor_class": extractor, "dueling": self.dueling, "layer_norm": self.layer_norm}
        return {"policy_class": ShapedPolicy, "policy_kwargs": shape | self.policy_kwargs}

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self._step_masks is not None:  # A callback stopped a step before it was stored, so its masks are out of date.
            self._last_obs = None
            self._step_masks = None
        resets_env = reset_num_timesteps or self._last_obs is None
        if resets_env:
            self._noise.end_episodes()
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        assert self.env is not None
        if self.action_masks is None:
            warn_of_unused_masks(self.env)
        if self._masks is not None and self._backlog is not None:
            raise ValueError("action_masks needs a vector env that resets in the same step. Use AutoresetMode.SAME_STEP.")
        if self._masks is not None and resets_env:
            self._masks.restart(self.env)
        return setup

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3: unless ``deterministic`` is set, the action is random with probability ``exploration_rate``.

        :param action_masks: The legal actions. By default, a model trained with masks reads them from the observation, if
            that contains them.
        """
        masks = self._masks_to_predict_with(observation, action_masks)
        if deterministic or np.random.rand() >= self.exploration_rate:
            with masked(self.policy, masks):
                return Algorithm.predict(self, observation, state, episode_start, deterministic)
        obs = self._policy_obs(observation)
        is_batch = self.policy.is_vectorized_observation(obs)
        if masks is not None:
            actions = self._env_actions(MaskLayout(self.policy.action_space, "the policy").random_actions(masks))
            return (actions if is_batch else np.array(actions[0])), state
        if not is_batch:
            return np.array(self.action_space.sample()), state
        return random_actions(self.action_space, count_rows(obs)), state

    def _choose_action(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._masks is not None:
            actions = self._env_actions(self._choose_legal_actions(self._masks, learning_starts))
            return actions, actions
        if self.num_timesteps < learning_starts:
            return super()._choose_action(learning_starts, action_noise, n_envs)
        if self.param_noise:
            actions = self._env_actions(self._act_with_noise(n_envs))
            return actions, actions
        q_function = self._kernel_actor()
        if q_function is None:
            return super()._choose_action(learning_starts, action_noise, n_envs)
        if np.random.random() < self.exploration_rate:  # As in SB3, one draw decides for all envs.
            actions = random_actions(self.action_space, n_envs)
        else:
            actions = self._env_actions(q_function.act(self._last_features(n_envs)))
        return actions, actions

    def _choose_legal_actions(self, source: PolicyMasks, learning_starts: int) -> np.ndarray:
        assert self._last_obs is not None
        masks = source.of_newest(self._last_obs)
        self._step_masks = masks
        if self.num_timesteps < learning_starts or (not self.param_noise and np.random.random() < self.exploration_rate):
            return source.layout.random_actions(masks)
        if self.param_noise:
            return self._act_with_noise(len(masks), masks)
        (q_function,) = self._current_networks()
        observations = q_function.observe(self._policy_obs(self._last_obs), self.policy.observation_space)
        return ops.to_numpy(q_function.greedy_actions(observations, masks))[:, 0]

    def _act_with_noise(self, n_envs: int, masks: np.ndarray | None = None) -> np.ndarray:
        (q_function,) = self._current_networks()
        observations = q_function.observe(self._policy_obs(self._last_obs), self.policy.observation_space)
        distance = q_function.noise_distance(observations, self._noise.sigma)
        self._noise.adapt(distance, distance_of_epsilon(self.exploration_rate, int(self.q_net.action_space.n)))
        self.logger.record("rollout/param_noise_scale", self._noise.sigma)
        self.logger.record_mean("rollout/param_noise_distance", distance)
        return self._noise.act(q_function, observations, n_envs, masks)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        if self._masks is not None:
            self._store_next_masks(self._masks, cast(PrioritizedReplayBuffer, replay_buffer), new_obs, dones, infos)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self.param_noise:
            self._noise.end_episodes(dones.nonzero()[0].tolist())

    def _store_next_masks(
        self, source: PolicyMasks, buffer: PrioritizedReplayBuffer, new_obs: Observations, dones: np.ndarray, infos: Infos
    ) -> None:
        assert self.env is not None and self._step_masks is not None and buffer._next_masks is not None
        source.advance(self.env, dones, infos)
        masks = source.of_newest(new_obs)
        for env in dones.nonzero()[0].tolist():
            # The env has already reset, so action_masks() cannot give the terminal mask. The previous one is the fallback.
            last = source.of_last(infos[env])
            masks[env] = self._step_masks[env] if last is None else last
        buffer._next_masks[buffer.pos] = masks
        self._step_masks = None

    def _on_step(self) -> None:
        if self._checked_for != "learn" and overrides(self, "train"):
            return super()._on_step()
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._current_networks()[0].update_target(self.tau)
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches from the replay buffer."""
        OffPolicyBase.train(self, gradient_steps, batch_size)

    def make_networks(self) -> tuple[QFunction]:
        """The Q-function, which is DQN's only network."""
        return (QFunction(self._part("q_net"), self.policy.optimizer, self._part("q_net_target"), "the Q-network"),)

    def update(self, batch: Batch) -> dict[str, float]:
        """One step on the Huber loss of the TD errors. With ``double_q``, the target is that of van Hasselt et al. (2016)."""
        (q_function,) = self.networks
        masks = None
        if self._masks is not None and batch.indices is not None:
            masks = cast(PrioritizedReplayBuffer, self.replay_buffer)._next_masks_at(batch.indices)
        with th.set_grad_enabled(False):  # th.no_grad() takes three times as long.
            next_values = q_function.target(batch.next_observations)
            if self.double_q:
                next_values = ops.take(next_values, q_function.greedy_actions(batch.next_observations, masks))
            else:
                next_values = ops.maximum(legal_values(next_values, masks))
            targets = batch.rewards + batch.discounts * next_values
        values = ops.take(q_function(batch.observations), batch.actions)
        loss = q_function.minimize(ops.huber_error(values, targets, batch.weights), self.max_grad_norm)
        self._prioritize(batch, values, targets)
        return {"loss": loss}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_noise", "_masks", "_step_masks"]

    def _own_state(self) -> dict[str, Any]:
        return {"noise": self._noise.state_dict()} | ({} if self._masks is None else {"masks": self._masks.state_dict()})

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])
        if self._masks is not None and "masks" in state:
            self._masks.load_state_dict(state["masks"])
