"""The back end that runs any policy, through its own methods and autograd."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext.algorithms.on_policy.backend import Decision, Loss, LossTerms, Observations, passes, shuffled_batches
from sb3_ext.functional import losses


class TorchBackend:
    """See ``Backend``."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy
        self._device = policy.device

    def is_current(self, policy: Any) -> bool:
        return policy is self._policy and policy.device == self._device

    def start_rollout(self, n_steps: int, n_envs: int) -> None:
        pass

    def act(self, obs: Observations, step: int, with_scores: bool) -> Decision:
        with th.no_grad():
            actions, values, log_probs = self._policy(obs_as_tensor(obs, self._device))
        return Decision(actions.cpu().numpy(), values, log_probs)

    def _values(self, obs: Observations) -> th.Tensor:
        with th.no_grad():
            return self._policy.predict_values(obs_as_tensor(obs, self._device))

    def predict_values(self, obs: Observations) -> np.ndarray:
        return self._values(obs).cpu().numpy().reshape(-1)

    def store(
        self, buffer: RolloutBuffer, obs: Observations, decision: Decision, rewards: np.ndarray, starts: np.ndarray
    ) -> None:
        actions = decision.actions.reshape(-1, 1) if decision.actions.ndim == 1 else decision.actions
        buffer.add(obs, actions, rewards, starts, decision.values, decision.log_probs)  # type: ignore[arg-type]

    def finish_rollout(self, buffer: RolloutBuffer, last_obs: Observations, last_dones: np.ndarray) -> None:
        buffer.compute_returns_and_advantage(last_values=self._values(last_obs), dones=last_dones)

    def start_update(self, buffer: RolloutBuffer, rows: np.ndarray | None) -> None:
        self._buffer, self._rows = buffer, rows
        if rows is not None:
            # Only sampling flattens a buffer, as _get_samples needs it. That draw must not count.
            generator_state = np.random.get_state()
            next(buffer.get(1))
            np.random.set_state(generator_state)

    def minibatches(self, batch_size: int | None) -> Iterator[Any]:
        if self._rows is None:
            return self._buffer.get(batch_size)
        return map(self._buffer._get_samples, shuffled_batches(self._rows, batch_size))

    def gradient(self, minibatch: Any, loss: Loss) -> LossTerms:
        return self._backward(minibatch, loss, *self._evaluate(minibatch))

    def _evaluate(self, minibatch: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        policy = self._policy
        actions = minibatch.actions.long().flatten() if isinstance(policy.action_space, spaces.Discrete) else minibatch.actions
        return policy.evaluate_actions(minibatch.observations, actions)

    def _backward(
        self, minibatch: Any, loss: Loss, values: th.Tensor, log_probs: th.Tensor, entropy: th.Tensor | None
    ) -> LossTerms:
        advantages = losses.standardised(minibatch.advantages) if loss.normalize_advantage else minibatch.advantages
        if loss.clip_range is None:
            policy_loss = losses.policy_gradient_loss(log_probs, advantages)
            approx_kl = clip_fraction = th.zeros_like(policy_loss)
        else:
            policy_loss, approx_kl, clip_fraction = losses.clipped_surrogate_loss(
                log_probs, minibatch.old_log_prob, advantages, loss.clip_range
            )
        value_loss = losses.value_loss(values.flatten(), minibatch.old_values, minibatch.returns, loss.clip_range_vf)
        # Where the entropy has no closed form, the samples estimate it.
        entropy_loss = log_probs.mean() if entropy is None else -entropy.mean()
        total = policy_loss + loss.ent_coef * entropy_loss + loss.vf_coef * value_loss
        self._policy.optimizer.zero_grad()
        total.backward()
        # One transfer, since each makes a GPU wait.
        return LossTerms(*th.stack([total, policy_loss, value_loss, entropy_loss, approx_kl, clip_fraction]).tolist())

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        self._policy.set_training_mode(False)  # As when it acted.
        with th.no_grad():
            log_probs = th.cat([self._evaluate(self._buffer._get_samples(each))[1] for each in passes(rows)])
        self._policy.set_training_mode(True)
        return log_probs.cpu().numpy()

    def clip_gradient(self, max_norm: float) -> float:
        return th.nn.utils.clip_grad_norm_(self._policy.parameters(), max_norm).item()

    def apply_gradient(self) -> None:
        self._policy.optimizer.step()
