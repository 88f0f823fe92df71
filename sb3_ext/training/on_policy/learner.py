"""One policy in training, with its buffer and the back end that runs them."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.core.checks import checked_learning_rate
from sb3_ext.core.errors import NonFiniteError
from sb3_ext.distributed.averaging import sums_of
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.multiagent.router import AgentGroup, Shared
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.spaces.actions import env_action_map
from sb3_ext.training.on_policy.backend import Backend, Decision, LearnerState, Loss, LossTerms, Observations, flat_column
from sb3_ext.training.on_policy.recurrent_backend import RecurrentBackend
from sb3_ext.training.on_policy.torch_backend import TorchBackend
from sb3_ext.training.on_policy.tuned_backend import TunedBackend
from sb3_ext.training.on_policy.turns import OpenMoves, RolloutEnd, TurnEstimates, estimate_over_turns
from sb3_ext.training.on_policy.value_normalization import ReturnMoments, standardised_values


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """SB3's ``explained_variance`` in float64, where the squares of huge returns do not overflow."""
    return utils.explained_variance(values.astype(np.float64), returns.astype(np.float64))


def _bootstrap_segments(buffer: RolloutBuffer, length: int) -> None:
    """Make each rollout in the buffer bootstrap from its own last value, by taking out what GAE carried over from the next."""
    advantages = buffer.advantages.reshape(-1, length, buffer.n_envs)
    decays = buffer.gamma * buffer.gae_lambda * (1.0 - np.roll(buffer.episode_starts, -1, axis=0).reshape(advantages.shape))
    carried = np.cumprod(decays[:-1, ::-1], axis=1)[:, ::-1] * advantages[1:, :1]
    advantages[:-1] -= carried
    buffer.returns = buffer.advantages + buffer.values


class Learner:
    """A policy, its buffer and its back end. What must outlive an update is in its ``state``, or a subclass's own.

    :param group: The agents that the policy acts for.
    """

    backend_classes: ClassVar[tuple[type[TorchBackend], type[TunedBackend]]] = (TorchBackend, TunedBackend)
    policy: ActorCriticPolicy
    buffer: RolloutBuffer
    backend: Backend

    def __init__(self, group: AgentGroup) -> None:
        self.group = group
        self.state = LearnerState()
        self.timesteps = 0
        self._acted: np.ndarray | None = None
        self.segment_length: int | None = None
        """If the buffer holds several rollouts one after the other, the steps of each."""
        self.may_be_absent = group.name is not None
        """Whether a rollout may have no step to learn from. The ranks must then agree on whether to update."""
        self.ranks: Ranks | None = None
        """Set only during a data-parallel update."""
        self.own_gamma: float | None = None
        self.own_ent_coef: float | None = None
        """If set, ``own_gamma`` and ``own_ent_coef`` override the model's settings."""
        self.open_moves: OpenMoves | None = None
        """Between two rollouts of a turn-based game, the moves that the next one will close."""
        self.return_moments = ReturnMoments()
        """The statistics of all the critic's targets so far, with ``normalize_values``."""

    def __str__(self) -> str:
        return str(self.group)

    def attach(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, tuned: bool) -> None:
        """Work on ``policy`` and ``buffer`` as they are now. Users may have replaced or rebound any part of them."""
        self.policy = policy
        self.buffer = buffer
        if self.own_gamma is not None:
            buffer.gamma = self.own_gamma
        backend_class = RecurrentBackend if isinstance(policy, RecurrentPolicy) else self.backend_classes[tuned]
        backend = getattr(self, "backend", None)
        if type(backend) is not backend_class or not backend.is_current(policy):
            self.backend = backend_class(policy, self.state)

    def start_rollout(self, n_steps: int) -> None:
        """Get ready to fill the buffer."""
        self._acted = None
        self.state.waited = None
        self._carried_moves = self.open_moves
        self.open_moves = None  # If this rollout is cut short, the game will have gone on without them.
        self.to_env = env_action_map(self.policy, self.buffer.n_envs)
        self.backend.start_rollout(n_steps, self.buffer.n_envs)

    def observe(self, shared: Shared, starts: np.ndarray) -> Observations:
        """The policy's observations. ``starts`` says which of them begin an episode."""
        return self.group.observe(shared)

    def observe_end(self, shared: Shared, member: int, columns: np.ndarray) -> Observations:
        """The last observations of the group's agent number ``member``, whose episodes ended in these buffer ``columns``."""
        return self.group.views[member](shared)

    def record(
        self, obs: Observations, decision: Decision, rewards: np.ndarray, starts: np.ndarray, acted: np.ndarray | None
    ) -> None:
        """Store a step. Where ``acted`` is false it is a placeholder, which no update will read."""
        if acted is not None:
            if self._acted is None:
                self._acted = np.ones((self.buffer.buffer_size, self.buffer.n_envs), dtype=bool)
            self._acted[self.buffer.pos] = acted
        self.backend.store(self.buffer, obs, decision, rewards, starts)

    def note_waiting(self, waiting: np.ndarray) -> None:
        """Before ``record``, mark where the agent only waited for its turn. Such a reward belongs to an earlier move."""
        self._waited()[self.buffer.pos] = waiting
        if isinstance(self.backend, RecurrentBackend):
            if self.buffer.pos == 0 and self._carried_moves is not None:
                self.backend.rewind_first_sequences(self._carried_moves.columns)
            self.backend.undo_step(waiting)

    def _waited(self) -> np.ndarray:
        if self.state.waited is None:
            self.state.waited = np.zeros((self.buffer.buffer_size, self.buffer.n_envs), dtype=bool)
        return self.state.waited

    def finish_rollout(self, last_obs: Observations, last_dones: np.ndarray, waiting: np.ndarray | None = None) -> None:
        """Compute the advantages and returns.

        :param waiting: Where the agent waits for its turn at ``last_obs``.
        """
        if waiting is not None or self.state.waited is not None:
            self._finish_turns(last_obs, last_dones, np.zeros_like(last_dones) if waiting is None else waiting)
        else:
            self.backend.finish_rollout(self.buffer, last_obs, last_dones)
            if self.segment_length is not None:
                _bootstrap_segments(self.buffer, self.segment_length)
        if self._acted is not None:
            self.buffer.advantages[~self._acted] = 0.0
            self.buffer.returns[~self._acted] = 0.0

    def _finish_turns(self, last_obs: Observations, last_dones: np.ndarray, waiting: np.ndarray) -> None:
        buffer = self.buffer
        carried = self._carried_moves
        if self._acted is None:
            self._acted = np.ones_like(self._waited())
        if carried is not None:
            carried.put_moves(buffer, self.state.central)
            self._waited()[0, carried.columns] = False
            self._acted[0, carried.columns] = True
        self.backend.finish_rollout(buffer, last_obs, last_dones)  # For the values and the log-probabilities.
        if carried is not None:
            carried.put_scores(buffer)
        self._end = RolloutEnd(self.backend.predict_values(last_obs), last_dones, waiting)
        estimates = self.estimate_over_turns(buffer.gae_lambda)
        buffer.advantages[...] = estimates.advantages
        buffer.returns = buffer.advantages + buffer.values
        steps, columns = np.nonzero(estimates.is_open & self._acted)
        if len(steps):
            rewards = estimates.gathered[steps, columns]
            self.open_moves = OpenMoves.taken_from(buffer, self.state.central, steps, columns, rewards)
            self._acted[steps, columns] = False

    def estimate_over_turns(self, gae_lambda: float) -> TurnEstimates:
        """GAE over the agent's own moves, for a finished rollout in which it waited for turns."""
        return estimate_over_turns(self.buffer, self._waited(), self._end, gae_lambda, self.segment_length)

    @property
    def acted(self) -> np.ndarray | None:
        """The steps of the rollout to learn from, ``(n_steps, n_envs)``, or ``None`` for all."""
        return self._acted

    def rows(self) -> np.ndarray | None:
        """The rows of the buffer to learn from, counted env by env, or ``None`` for all."""
        return None if self._acted is None else np.flatnonzero(self._acted.T)

    def normalized_values(self) -> AbstractContextManager[None]:
        """Add the rollout's returns to ``return_moments``, and return a context that standardises the critic and buffer."""
        rows = self.rows()
        returns = flat_column(self.buffer, self.buffer.returns).reshape(-1)
        with np.errstate(invalid="ignore"):  # The update raises a clearer error for non-finite returns.
            own = self.return_moments, ReturnMoments(*sums_of(returns if rows is None else returns[rows]))
        every_rank = [own] if self.ranks is None else self.ranks.gather(own)
        self.return_moments, _ = every_rank[0]  # Start from rank 0's statistics, as the weights do.
        for _, new in every_rank:
            self.return_moments = self.return_moments.joined(new)
        return standardised_values(self.policy.value_net, self.buffer, self.return_moments)

    def start_update(self, timesteps: int) -> bool:
        """Get ready to learn from the rollout that ended at ``timesteps``. False if the agent never acted in it."""
        assert self.buffer.full, "The rollout buffer is not full. Collect a rollout before calling train()."
        self.timesteps = timesteps
        checked_learning_rate(self.policy.optimizer.param_groups[0]["lr"], timesteps, self)
        rows = self.rows()
        has_rows = rows is None or len(rows) > 0
        if self.ranks is not None and self.may_be_absent:
            has_rows = any(self.ranks.gather(has_rows))
        if not has_rows:
            return False
        self.backend.start_update(self.buffer, rows)
        return True

    def own_loss(self, loss: Loss) -> Loss:
        """The model's ``loss`` under this learner's own settings."""
        return loss if self.own_ent_coef is None else replace(loss, ent_coef=self.own_ent_coef)

    def sample_envs(self, n_envs: int) -> Any:
        """A minibatch of all the steps of ``n_envs`` of the buffer's envs, drawn without replacement."""
        own_rows = self.rows()
        rows = np.arange(self.buffer.values.size) if own_rows is None else own_rows
        env_of = rows // self.buffer.buffer_size
        return self.backend.minibatch_of(rows[np.isin(env_of, np.random.permutation(np.unique(env_of))[:n_envs])])

    def descend(self, terms: LossTerms, max_grad_norm: float) -> None:
        """Clip the gradient that gave ``terms``, and apply it if all is finite."""
        self.check_finite(terms, self.backend.clip_gradient(max_grad_norm))
        self.backend.apply_gradient()

    def check_finite(self, terms: LossTerms, norm: float) -> None:
        """Raise ``NonFiniteError`` if the loss or the gradient ``norm`` is NaN or infinite."""
        if not math.isfinite(terms.total + norm):
            raise NonFiniteError(
                f"The loss of {self} is not finite (NaN or infinity) in the update after step {self.timesteps}: "
                f"policy loss {terms.policy}, value loss {terms.value}, gradient norm {norm}. Its weights did not take "
                "this step. Lower the learning rate, or normalise observations and rewards."
            )

    def diagnostics(self) -> dict[str, float]:
        """What every update rule logs."""
        rows = self.rows()
        values, returns = (
            flat_column(self.buffer, column).reshape(-1) for column in (self.buffer.values, self.buffer.returns)
        )
        if rows is not None and len(rows):
            values = values[rows]
            returns = returns[rows]
        metrics = {"explained_variance": explained_variance(values, returns)}
        if hasattr(self.policy, "log_std"):
            metrics["std"] = th.exp(self.policy.log_std.detach()).mean().item()
        return metrics
