"""One agent in training: its policy, its buffer, and the back end that runs them."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.algorithms.on_policy.backend import Backend, Decision, LossTerms, Observations, flat_column
from sb3_ext.algorithms.on_policy.torch_backend import TorchBackend
from sb3_ext.algorithms.on_policy.tuned_backend import TunedBackend
from sb3_ext.base.errors import NonFiniteError
from sb3_ext.base.parts import Part
from sb3_ext.common.split_policy import env_action_map


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """SB3's, in float64, where the squares of huge returns still fit."""
    return utils.explained_variance(values.astype(np.float64), returns.astype(np.float64))


class Learner:
    """Nothing in this class outlives an update, so it has no state to save.

    :param name: The agent's name, or ``None`` for the only policy of a model without agents.
    :param view: The part of the joint observation that the agent sees.
    """

    backend_classes: ClassVar[tuple[type[TorchBackend], type[TunedBackend]]] = (TorchBackend, TunedBackend)
    policy: ActorCriticPolicy
    buffer: RolloutBuffer
    backend: Backend

    def __init__(self, name: str | None, view: Part) -> None:
        self.name = name
        self.view = view
        self._present: np.ndarray | None = None
        self.timesteps = 0

    def __str__(self) -> str:
        return "the policy" if self.name is None else f"agent {self.name!r}"

    def attach(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, tuned: bool) -> None:
        """Work on ``policy`` and ``buffer`` as they are now. Users may have replaced or rebound any part of them."""
        self.policy, self.buffer = policy, buffer
        backend_class = self.backend_classes[tuned]
        backend = getattr(self, "backend", None)
        if type(backend) is not backend_class or not backend.is_current(policy):
            self.backend = backend_class(policy)

    def start_rollout(self, n_steps: int) -> None:
        """Get ready to fill the buffer."""
        self._present = None
        self.to_env = env_action_map(self.policy, self.buffer.n_envs)
        self.backend.start_rollout(n_steps, self.buffer.n_envs)

    def observe(self, obs: Any, starts: np.ndarray) -> Observations:
        """What the policy reads of the env's observations. ``starts`` says where they begin one of the agent's episodes."""
        return self.view.take(obs)

    def observe_end(self, obs: Any, env: int) -> Observations:
        """The same for a batch of one: the last observation of the episode that the step under way ended in ``env``."""
        return self.view.take(obs)

    def record(
        self, obs: Observations, decision: Decision, rewards: np.ndarray, starts: np.ndarray, present: np.ndarray | None
    ) -> None:
        """Store a step. Where ``present`` is false it is a placeholder, which no update will read."""
        if present is not None:
            if self._present is None:
                self._present = np.ones((self.buffer.buffer_size, self.buffer.n_envs), dtype=bool)
            self._present[self.buffer.pos] = present
        self.backend.store(self.buffer, obs, decision, rewards, starts)

    def finish_rollout(self, last_obs: Observations, last_dones: np.ndarray) -> None:
        """Compute the advantages and returns."""
        self.backend.finish_rollout(self.buffer, last_obs, last_dones)
        if self._present is not None:
            self.buffer.advantages[~self._present] = self.buffer.returns[~self._present] = 0.0

    def _rows(self) -> np.ndarray | None:
        return None if self._present is None else np.flatnonzero(self._present.T)

    def start_update(self, timesteps: int) -> bool:
        """Get ready to learn from the rollout that ended at ``timesteps``. False if the agent never acted in it."""
        assert self.buffer.full, "The rollout buffer is not full. Collect a rollout before calling train()."
        self.timesteps = timesteps
        if not math.isfinite(rate := self.policy.optimizer.param_groups[0]["lr"]):
            raise NonFiniteError(
                f"The learning rate of {self} is {rate} after step {timesteps}, and has not reached the weights. "
                "Correct its schedule: the progress remaining may fall slightly below 0."
            )
        rows = self._rows()
        if rows is not None and not len(rows):
            return False
        self.backend.start_update(self.buffer, rows)
        return True

    def descend(self, terms: LossTerms, max_grad_norm: float) -> None:
        """Clip the gradient that gave ``terms``, and apply it if all is finite."""
        norm = self.backend.clip_gradient(max_grad_norm)
        if not math.isfinite(terms.total + norm):
            raise NonFiniteError(
                f"The loss of {self} is not finite (NaN or infinity) in the update after step {self.timesteps}: "
                f"policy loss {terms.policy}, value loss {terms.value}, gradient norm {norm}. Its weights did not take "
                "this step. Lower the learning rate, or normalise observations and rewards."
            )
        self.backend.apply_gradient()

    def diagnostics(self) -> dict[str, Any]:
        """What every update rule logs."""
        rows = self._rows()
        values, returns = (
            flat_column(self.buffer, column).reshape(-1) for column in (self.buffer.values, self.buffer.returns)
        )
        if rows is not None:
            values, returns = values[rows], returns[rows]
        metrics = {"explained_variance": explained_variance(values, returns)}
        if hasattr(self.policy, "log_std"):
            metrics["std"] = th.exp(self.policy.log_std.detach()).mean().item()
        return metrics
