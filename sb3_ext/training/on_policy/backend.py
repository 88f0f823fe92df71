"""The interface of a back end, as the collector and the update rules use it. Each learner has its own back end."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.multiagent.central import CentralTable

ROWS_PER_PASS = 256
"""Bounds the scratch memory of a pass over a whole rollout."""


class Decision(NamedTuple):
    """Unclipped actions for a batch of envs, with the values and log-probabilities of ``policy.forward`` if computed."""

    actions: np.ndarray
    values: th.Tensor | None
    log_probs: th.Tensor | None


@dataclass(frozen=True)
class Loss:
    """``policy loss + ent_coef * entropy loss + vf_coef * value loss``, as in ``nn.losses``.

    :param clip_range: PPO's, or ``None`` for the plain policy gradient.
    :param advantage_moments: On several ranks, the mean and standard deviation of all their advantages, to standardise by.
    """

    ent_coef: float
    vf_coef: float
    normalize_advantage: bool
    clip_range: float | None = None
    clip_range_vf: float | None = None
    huber: bool = False
    advantage_moments: tuple[float, float] | None = None


class LossTerms(NamedTuple):
    """A minibatch's loss and its parts."""

    total: float
    policy: float
    value: float
    entropy: float
    approx_kl: float
    clip_fraction: float


@dataclass
class LearnerState:
    """A back end's settings, and the state that must outlive it: back ends are rebuilt whenever a policy changes."""

    dtype: th.dtype = th.float32
    sequence_length: int = 1
    memory: th.Tensor | None = None
    """A recurrent policy's state after its latest step."""
    sequence_states: list[th.Tensor] = field(default_factory=list)
    """The recurrent state at the start of each sequence of the rollout."""
    memory_before_move: th.Tensor | None = None
    """In a turn-based game, the recurrent state before the agent's latest move."""
    waited: np.ndarray | None = None
    """Where in the rollout the agent waited for its turn, ``(n_steps, n_envs)``, if it did at all."""
    loss_scaler: Any = None
    central: CentralTable | None = None
    """What a central critic reads."""
    n_sharing: int = 1
    """The number of agents in the buffer that share each entry of ``central``."""

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one rollout to the next."""
        of_turns = {} if self.memory_before_move is None else {"memory_before_move": self.memory_before_move}
        return {"memory": self.memory, "loss_scaler": self.loss_scaler and self.loss_scaler.state_dict(), **of_turns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.memory = state["memory"]
        self.memory_before_move = state.get("memory_before_move")
        if self.loss_scaler and state["loss_scaler"]:
            self.loss_scaler.load_state_dict(state["loss_scaler"])


class Backend(Protocol):
    """Runs one SB3 policy, which stays the only owner of its weights and its optimiser's state."""

    def is_current(self, policy: ActorCriticPolicy) -> bool:
        """Whether this back end still runs ``policy`` as it now is."""

    def start_rollout(self, n_steps: int, n_envs: int) -> None:
        """Get ready to act."""

    def act(self, obs: Observations, step: int, starts: np.ndarray, with_scores: bool) -> Decision:
        """Sample the actions of step ``step`` of the rollout.

        :param with_scores: Whether values and log-probabilities are needed too. It must not change the actions.
        """

    def predict_values(self, obs: Observations, columns: np.ndarray | None = None) -> np.ndarray:
        """The values, ``(batch,)``, of the next observation of every env, or of those in some ``columns`` of the buffer."""

    def store(
        self, buffer: RolloutBuffer, obs: Observations, decision: Decision, rewards: np.ndarray, starts: np.ndarray
    ) -> None:
        """Append a step to ``buffer``."""

    def finish_rollout(self, buffer: RolloutBuffer, last_obs: Observations, last_dones: np.ndarray) -> None:
        """Complete the values, log-probabilities, advantages and returns of a full buffer."""

    def start_update(self, buffer: RolloutBuffer, rows: np.ndarray | None) -> None:
        """Get ready to learn from ``rows`` of the buffer, counted env by env, or from all of them."""

    def minibatches(self, batch_size: int | None) -> Iterator[Any]:
        """One pass in random order, in the form that ``gradient`` takes. ``None`` gives one batch of everything."""

    def row_batches(self, batch_size: int | None) -> list[np.ndarray]:
        """The row indices of each minibatch of one pass in random order."""

    def minibatch_of(self, rows: np.ndarray) -> Any:
        """The minibatch of these rows, in the form that ``gradient`` takes."""

    def gradient(self, minibatch: Any, loss: Loss) -> LossTerms:
        """Leave the gradient of ``loss`` in each parameter's ``grad``."""

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        """The log-probabilities that the policy now gives the actions in ``rows`` of the update's buffer."""

    def clip_gradient(self, max_norm: float) -> float:
        """Scale the gradient to at most ``max_norm``, and return the norm that it had."""

    def apply_gradient(self) -> None:
        """Take one step of the policy's optimiser."""


def shuffled_batches(rows: np.ndarray, batch_size: int | None, n_joint_steps: int | None = None) -> Iterator[np.ndarray]:
    """``rows`` in random order, drawn and cut as SB3's buffers do.

    :param n_joint_steps: If given, the number of rows that each agent has. All agents' rows of one step then stay together.
    """
    if n_joint_steps is None:
        rows = np.random.permutation(rows)
    else:
        step_order = np.random.permutation(n_joint_steps)
        rows = rows[np.argsort(step_order[rows % n_joint_steps], kind="stable")]
    size = batch_size or len(rows)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def joint_steps_of(buffer: RolloutBuffer, state: LearnerState) -> int | None:
    """``n_joint_steps`` for ``shuffled_batches``, or ``None`` unless the buffer is a group's with a central critic.

    Keeping a step's rows together leaves few distinct central observations in a minibatch.
    """
    return None if state.n_sharing == 1 else buffer.values.size // state.n_sharing


def passes(rows: np.ndarray) -> list[np.ndarray]:
    """``rows`` in order, in chunks of at most ``ROWS_PER_PASS``."""
    return [rows[start : start + ROWS_PER_PASS] for start in range(0, len(rows), ROWS_PER_PASS)]


def flatten(buffer: RolloutBuffer) -> None:
    """Flatten a full buffer to one row per transition. SB3 only does so when sampling, so NumPy's RNG state is restored."""
    if not buffer.generator_ready:
        generator_state = np.random.get_state()
        next(buffer.get(1))
        np.random.set_state(generator_state)


def flat_column(buffer: RolloutBuffer, array: np.ndarray) -> np.ndarray:
    """One of the buffer's arrays with a row for each transition, env by env. SB3 does this in place when it samples."""
    return array if buffer.generator_ready else buffer.swap_and_flatten(array)
