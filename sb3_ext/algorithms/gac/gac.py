"""GAC."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_ext.algorithms.gac.alpha import Alpha
from sb3_ext.algorithms.gac.mmd import KernelName
from sb3_ext.algorithms.gac.network import PushForward, distance_from_uniform
from sb3_ext.algorithms.gac.policies import GACCnnPolicy, GACMultiInputPolicy, GACPolicy, LatentName, PushForwardActor
from sb3_ext.core.overrides import trusted
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.nn import ops
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.lattice_noise import LATTICE_NOISE_OPTIONS, LatticeExploration
from sb3_ext.training.off_policy.replay import Batch

_LATENT_OPTIONS = ("latent_dim", "latent_distribution", "eval_latent_scale")


@trusted
class GAC(LatticeExploration[tuple[PushForward, Critics]]):
    """The generative actor-critic (arXiv 2105.03733). Arguments not listed here are as for SB3's SAC.

    The actor maps an observation and latent noise to an action. A penalty on the maximum mean discrepancy (MMD) between its
    actions and the uniform distribution keeps them spread out.

    :param kernel: The MMD's kernel. ``"energy"`` and ``"gaussian"`` reward spread. ``"mean_action"``, the published one,
        only pulls the mean action to the middle of its range.
    :param alpha: The penalty's weight: a fixed number, ``"auto"`` to adapt it, or ``"auto_1.2"`` to adapt it from 1.2.
    :param alpha_min: The lower end of the band that an adaptive alpha is steered into. The default depends on the kernel.
    :param alpha_max: The upper end of that band.
    :param reward_scale: Multiplies the rewards that the critics learn from.
    :param random_steps: Act at random until this step, even if updates began at ``learning_starts``.
    :param policy_delay: The number of critic updates for each update of the actor and alpha.
    :param n_action_samples: The number of actions sampled for each observation to estimate the MMD, at least 2.
    :param n_critic_samples: How many of those actions the critics evaluate for the actor's loss.
    :param n_nominal_samples: The squared MMD is corrected to have the expectation that this many samples would give.
    :param latent_dim: The dimension of the latent noise. By default that of an action, but at most 16.
    :param latent_distribution: ``"gaussian"``, or ``"uniform"`` on ``[-1, 1]``.
    :param eval_latent_scale: Make ``predict(deterministic=True)`` sample latents and scale them by this factor. The paper
        uses 0.5. By default the prediction is repeatable: of the actions of eight fixed latents, the one of highest Q-value.
    :param lattice_noise: As for ``SAC``.
    :param lattice_noise_steps: As for ``SAC``.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param precision: ``"bf16"`` runs the matrix products of wide hidden layers in bfloat16, on a CPU with AMX or a GPU
        that supports bf16.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": GACPolicy,
        "CnnPolicy": GACCnnPolicy,
        "MultiInputPolicy": GACMultiInputPolicy,
    }
    _option_names: ClassVar[tuple[str, ...]] = (
        *OffPolicyBase._option_names,
        *("kernel", "alpha", "alpha_min", "alpha_max", "reward_scale", "random_steps", "policy_delay"),
        *("n_action_samples", "n_critic_samples", "n_nominal_samples"),
        *_LATENT_OPTIONS,
        *LATTICE_NOISE_OPTIONS,
    )
    policy: GACPolicy

    def __init__(
        self,
        policy: str | type[GACPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 100,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        *,
        kernel: KernelName = "energy",
        alpha: float | str = "auto",
        alpha_min: float | None = None,
        alpha_max: float | None = None,
        reward_scale: float = 1.0,
        random_steps: int = 0,
        policy_delay: int = 1,
        n_action_samples: int = 4,
        n_critic_samples: int = 1,
        n_nominal_samples: int = 100,
        latent_dim: int | None = None,
        latent_distribution: LatentName = "gaussian",
        eval_latent_scale: float | None = None,
        lattice_noise: float = 0.0,
        lattice_noise_steps: float = 8.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
        _init_setup_model: bool = True,
    ) -> None:
        vec_env: Any = None if env is None else as_vec_env(env)
        if vec_env is not None:
            _check_action_space(vec_env.action_space)
        super().__init__(
            policy,
            vec_env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,
            action_noise,
            replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            seed=seed,
            sde_support=False,
            supported_action_spaces=(spaces.Box,),
        )
        self.kernel = kernel
        self.alpha = alpha
        self.alpha_min = alpha_min
        self.alpha_max = alpha_max
        self.reward_scale = reward_scale
        self.random_steps = random_steps
        self.policy_delay = policy_delay
        self.n_action_samples = n_action_samples
        self.n_critic_samples = n_critic_samples
        self.n_nominal_samples = n_nominal_samples
        self.latent_dim = latent_dim
        self.latent_distribution = latent_distribution
        self.eval_latent_scale = eval_latent_scale
        self.lattice_noise = lattice_noise
        self.lattice_noise_steps = lattice_noise_steps
        self.backend = backend
        self.n_threads = n_threads
        self.precision = precision
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._take_schedules()
        self._check_arguments()
        self._alpha = Alpha(*self._alpha_arguments())
        super()._setup_model()

    def _alpha_arguments(self) -> tuple[float | str, str, float | None, float | None]:
        return self.alpha, self.kernel, self.alpha_min, self.alpha_max

    def _policy_stand_ins(self) -> dict[str, object]:
        for name in self.policy_kwargs.keys() & _LATENT_OPTIONS:
            raise ValueError(f"policy_kwargs cannot set {name}. Pass {name}= to GAC instead.")
        return {"policy_kwargs": self.policy_kwargs | {name: getattr(self, name) for name in _LATENT_OPTIONS}}

    def _check_arguments(self) -> None:
        if self.n_critic_samples > self.n_action_samples:
            raise ValueError(
                f"The critics cannot judge {self.n_critic_samples} of {self.n_action_samples} actions. "
                "Lower n_critic_samples, or raise n_action_samples."
            )

    @property
    def actor(self) -> PushForwardActor:  # type: ignore[override]
        """The policy's actor."""
        return self.policy.actor

    @property
    def critic(self) -> ContinuousCritic:
        """The policy's critics."""
        return self.policy.critic

    @property
    def critic_target(self) -> ContinuousCritic:
        """The policy's target critics."""
        return self.policy.critic_target

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches from the replay buffer."""
        self._alpha.configure(*self._alpha_arguments())  # A callback may have changed them.
        super().train(gradient_steps, batch_size)
        self.logger.record("train/alpha", self._alpha.value)
        if self._alpha.is_adaptive:
            self.logger.record("train/beta", self._alpha.beta)

    def make_networks(self) -> tuple[PushForward, Critics]:
        """The actor and the critics."""
        actor = PushForward(self.actor, self.actor.optimizer, name="the actor")
        actor.draw_latents = self.policy.draw_latents
        return actor, Critics(self.critic, self.critic.optimizer, self.critic_target, "the critics")

    def update(self, batch: Batch) -> dict[str, float]:
        """Update the critics, then the actor on ``alpha * MMD - mean min Q``, then alpha and the target critics."""
        actor, critics = self.networks
        with th.no_grad():
            next_latents = ops.constant(self.policy.draw_latents(len(batch.actions), 1), like=batch.actions)
            next_actions = actor(batch.next_observations, next_latents)[:, 0]
            next_values = ops.minimum(critics.target(batch.next_observations, next_actions))
            targets = self.reward_scale * batch.rewards + batch.discounts * next_values
        values = critics(batch.observations, batch.actions)
        metrics = {"critic_loss": critics.minimize(values.shape[1] * ops.squared_error(values, targets))}
        if (self._n_updates + 1) % self.policy_delay == 0:
            metrics |= self._step_actor(batch)
        critics.update_target(self.tau)
        return metrics

    def _step_actor(self, batch: Batch) -> dict[str, float]:
        actor, critics = self.networks
        n_rows, n_actions = batch.actions.shape
        latents = ops.constant(self.policy.draw_latents(n_rows, self.n_action_samples), like=batch.actions)
        actions = actor(batch.observations, latents)
        distance = distance_from_uniform(actions, self._draw_uniform(n_rows), self.kernel, self.n_nominal_samples)
        scored_actions = actions[:, : self.n_critic_samples].reshape(-1, n_actions)
        action_values = ops.minimum(critics(ops.repeat_rows(batch.observations, self.n_critic_samples), scored_actions))
        actor_loss = actor.minimize(self._alpha.value * distance - action_values.mean())

        self._alpha.update(distance.item(), float(self.actor.optimizer.param_groups[0]["lr"]))
        return {"actor_loss": actor_loss, "mmd": distance.item()}

    def _action_head(self) -> th.nn.Module:
        return self.actor.net

    def _draw_uniform(self, batch_size: int) -> np.ndarray | None:
        """Uniform points for the MMD, or ``None`` to use the kernel's closed form, which has less variance."""
        # With n_nominal_samples actions, the points are sampled anyway, which gives the published estimator.
        if self.kernel != "energy" and self.n_action_samples != self.n_nominal_samples:
            return None
        shape = batch_size, self.n_action_samples, math.prod(self.action_space.shape or ())
        return np.random.uniform(-1, 1, shape).astype(np.float32)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "GAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_alpha"]

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"alpha": self._alpha.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        self._alpha.load_state_dict(state["alpha"])

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if "alpha" in names:
            self._alpha = Alpha(*self._alpha_arguments())


def _check_action_space(space: spaces.Space) -> None:
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"GAC needs continuous actions, a Box of floats, but the env has {space}. Use PPO, ACKTR or DQN.")
    widths = space.high.astype(float) - space.low
    if not ((widths > 0) & (widths <= np.finfo(np.float32).max)).all():
        raise ValueError(
            f"Continuous action space must have a finite lower and upper bound that differ, but the env has {space}. "
            "Give it bounds, for example with gymnasium.wrappers.TransformAction."
        )
