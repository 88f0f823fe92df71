"""SAC (Haarnoja et al., 2018), and the update that it shares with TQC."""

from typing import Any, ClassVar

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.sac.policies import SACPolicy

from sb3_ext.core.overrides import trusted
from sb3_ext.nn import ops
from sb3_ext.nn.actors import EntropyCoefficient, GaussianActor
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.ops import Value
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.actor_critic import ActorCritic
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.buffered import PRIORITY_OPTIONS
from sb3_ext.training.off_policy.lattice_noise import LATTICE_NOISE_OPTIONS, LatticeExploration
from sb3_ext.training.off_policy.replay import Batch

SoftNetworks = tuple[GaussianActor, Critics] | tuple[GaussianActor, Critics, EntropyCoefficient]


class SoftActorCritic(ActorCritic[SoftNetworks], LatticeExploration[SoftNetworks]):
    """The update of SAC and TQC. A subclass defines the critics' loss, and how their outputs become values."""

    _option_names: ClassVar[tuple[str, ...]] = (
        *OffPolicyBase._option_names,
        *PRIORITY_OPTIONS,
        *LATTICE_NOISE_OPTIONS,
        "policy_delay",
        "random_steps",
    )
    _added_policy_kwargs = ("use_sde",)
    _updates_priorities = True
    policy_delay: int
    ent_coef: str | float
    target_entropy: str | float
    target_update_interval: int
    log_ent_coef: th.Tensor | None
    ent_coef_optimizer: th.optim.Adam | None
    ent_coef_tensor: th.Tensor

    def make_networks(self) -> SoftNetworks:
        """The actor, the critics, and the entropy coefficient if it is learned."""
        module = self._part("actor")
        actor = GaussianActor(module, module.optimizer, name="the actor")
        if self.log_ent_coef is None or self.ent_coef_optimizer is None:
            return actor, self._make_critics()
        return actor, self._make_critics(), EntropyCoefficient(self.log_ent_coef, self.ent_coef_optimizer)

    def update(self, batch: Batch) -> dict[str, float]:
        """Update the entropy coefficient, the critics, the actor and the target networks, in that order, as SB3 does."""
        actor, critics, *learned = self.networks
        ent_coef = learned[0].value if learned else self.ent_coef_tensor.item()
        metrics = {"ent_coef": ent_coef}
        updates_actor = (self._n_updates + 1) % self.policy_delay == 0
        actor.redraw_noise()
        if updates_actor:
            actions, log_probs = actor.sample(batch.observations)
            if learned:
                metrics["ent_coef_loss"] = learned[0].update(log_probs, float(self.target_entropy))

        with th.set_grad_enabled(False):  # th.no_grad() takes three times as long.
            next_actions, next_log_probs = actor.sample(batch.next_observations)
            next_values = self._next_values(critics.target(batch.next_observations, next_actions))
            targets = batch.rewards + batch.discounts * (next_values - ent_coef * next_log_probs)
        metrics["critic_loss"] = self._step_critics(critics, batch, targets)

        if updates_actor:
            values = self._action_values(critics(batch.observations, actions))
            metrics["actor_loss"] = actor.minimize(ops.soft_policy_loss(values, log_probs, ent_coef))
        if self._gradient_step % self.target_update_interval == 0:
            critics.update_target(self.tau)
        return metrics

    def _next_values(self, outputs: Value) -> Value:
        """Reduce the target critics' outputs to the values to bootstrap from, ``(batch, n_targets)``."""
        raise NotImplementedError

    def _step_critics(self, critics: Critics, batch: Batch, targets: Value) -> float:
        """Take one step towards ``targets``, and return the loss."""
        raise NotImplementedError

    def _action_values(self, outputs: Value) -> Value:
        """Reduce the critics' outputs to the value that the actor maximises, ``(batch, 1)``."""
        raise NotImplementedError

    def _action_head(self) -> th.nn.Module:
        return self._part("actor").mu

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name == "ent_coef":
            if self.log_ent_coef is not None:
                raise ValueError("This model learns its ent_coef. To schedule it, pass the schedule to the constructor.")
            self.ent_coef_tensor.fill_(value)

    def _own_state(self) -> dict[str, Any]:
        # SB3 saves log_ent_coef in its files, but leaves it out of get_parameters().
        learned = {} if self.log_ent_coef is None else {"log_ent_coef": self.log_ent_coef.item()}
        return super()._own_state() | learned

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        if self.log_ent_coef is not None and "log_ent_coef" in state:
            self.log_ent_coef.data.fill_(state["log_ent_coef"])

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if "ent_coef" in names and self.log_ent_coef is None:
            self.ent_coef_tensor.fill_(float(self.ent_coef))


@trusted
class SAC(sb3.SAC, SoftActorCritic):
    """SB3's SAC, with the same arguments and the same maths.

    :param policy_delay: The number of critic updates for each update of the actor and the entropy coefficient.
    :param critic_learning_rate: The critics' learning rate. By default ``learning_rate``.
    :param random_steps: Act at random until this step, even if updates began at ``learning_starts``.
    :param lattice_noise: The standard deviation of extra exploration noise, on actions scaled to ``[-1, 1]``. The noise is
        drawn in the actor's last hidden layer, so actions that the actor uses together move together (Chiappa et al.,
        2023). It is meant for bodies with many muscles.
    :param lattice_noise_steps: The correlation time of the lattice noise, in env steps.
    :param prioritized_replay: Sample transitions by the critics' mean absolute TD error. ``DQN`` describes the
        ``prioritized_replay_*`` arguments.
    :param backend: ``"tuned"`` runs MLPs on compiled kernels, ``"torch"`` runs any network, and ``"auto"`` picks
        ``"tuned"`` where it can. ``active_backend`` says which one runs.
    :param n_threads: Maximum number of threads for the kernels, or ``"auto"`` for one per core. No result depends on it.
    :param precision: ``"bf16"`` runs the matrix products of wide hidden layers in bfloat16, on a CPU with AMX or a GPU
        that supports bf16.
    """

    def __init__(
        self,
        policy: str | type[SACPolicy],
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

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Run ``update`` on ``gradient_steps`` minibatches from the replay buffer."""
        OffPolicyBase.train(self, gradient_steps, batch_size)

    def _next_values(self, outputs: Value) -> Value:
        return ops.minimum(outputs)

    def _step_critics(self, critics: Critics, batch: Batch, targets: Value) -> float:
        values = critics(batch.observations, batch.actions)
        loss = critics.minimize(0.5 * values.shape[1] * ops.squared_error(values, targets, batch.weights))
        self._prioritize(batch, values, targets)
        return loss

    def _action_values(self, outputs: Value) -> Value:
        return ops.minimum(outputs)
