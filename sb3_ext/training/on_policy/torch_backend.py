"""The back end that runs any policy, through its own methods and autograd."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext.multiagent.central import CENTRAL_ROW
from sb3_ext.nn import losses
from sb3_ext.nn.frame_stacks import channels_last_in
from sb3_ext.nn.losses import ADVANTAGE_EPSILON
from sb3_ext.nn.masking import masked
from sb3_ext.nn.policies.central_critic import CENTRAL
from sb3_ext.nn.precision import hidden_layers_in
from sb3_ext.nn.support import why_not_unaltered
from sb3_ext.spaces.extra_inputs import split_extra, with_extra
from sb3_ext.spaces.masks import STORED_MASKS
from sb3_ext.training.on_policy.backend import (
    Decision,
    LearnerState,
    Loss,
    LossTerms,
    Observations,
    flatten,
    joint_steps_of,
    passes,
    shuffled_batches,
)


class TorchBackend:
    """See ``Backend``."""

    def __init__(self, policy: ActorCriticPolicy, learner_state: LearnerState) -> None:
        self._policy = policy
        self._learner_state = learner_state
        self._device = policy.device

    def _mixed(self) -> AbstractContextManager[None]:
        dtype = self._learner_state.dtype
        return nullcontext() if dtype is th.float32 else hidden_layers_in(dtype, self._policy)

    def _inputs(self, stored: Any) -> tuple[Any, Any]:
        """Split stored observations, as arrays or tensors, into the policy's input and its action masks."""
        obs, masks = split_extra(stored, STORED_MASKS)
        table = self._learner_state.central
        if table is None:
            return obs, masks
        obs, rows = split_extra(obs, CENTRAL_ROW)
        if isinstance(rows, np.ndarray):
            return with_extra(obs, CENTRAL, table.entries[rows[:, 0]]), masks
        return with_extra(obs, CENTRAL, th.as_tensor(table.entries[rows[:, 0].cpu().numpy()], device=self._device)), masks

    def is_current(self, policy: ActorCriticPolicy) -> bool:
        return policy is self._policy and policy.device == self._device

    def start_rollout(self, n_steps: int, n_envs: int) -> None:
        pass

    def act(self, obs: Observations, step: int, starts: np.ndarray, with_scores: bool) -> Decision:
        obs, masks = self._inputs(obs)
        with th.no_grad(), self._mixed(), masked(self._policy, masks):
            actions, values, log_probs = self._policy(obs_as_tensor(obs, self._device))
        return Decision(actions.cpu().numpy(), values, log_probs)

    def _values(self, obs: Observations, columns: np.ndarray | None = None) -> th.Tensor:
        obs, _ = self._inputs(obs)
        with th.no_grad(), self._mixed():
            return self._policy.predict_values(obs_as_tensor(obs, self._device))

    def predict_values(self, obs: Observations, columns: np.ndarray | None = None) -> np.ndarray:
        return self._values(obs, columns).cpu().numpy().reshape(-1)

    def store(
        self, buffer: RolloutBuffer, obs: Observations, decision: Decision, rewards: np.ndarray, starts: np.ndarray
    ) -> None:
        actions = decision.actions.reshape(-1, 1) if decision.actions.ndim == 1 else decision.actions
        buffer.add(obs, actions, rewards, starts, decision.values, decision.log_probs)  # type: ignore[arg-type]

    def finish_rollout(self, buffer: RolloutBuffer, last_obs: Observations, last_dones: np.ndarray) -> None:
        buffer.compute_returns_and_advantage(last_values=self._values(last_obs), dones=last_dones)

    def start_update(self, buffer: RolloutBuffer, rows: np.ndarray | None) -> None:
        self._buffer = buffer
        self._rows = np.arange(buffer.values.size) if rows is None else rows
        # SB3 samples from a flattened copy, for which a buffer of images needs twice its memory.
        self._reads_in_place = not buffer.generator_ready and not why_not_unaltered(buffer, (RolloutBuffer, DictRolloutBuffer))

    def minibatches(self, batch_size: int | None) -> Iterator[Any]:
        is_stock_pass = len(self._rows) == self._buffer.values.size and self._learner_state.n_sharing == 1
        if is_stock_pass and not self._reads_in_place:
            return self._buffer.get(batch_size)
        return map(self.minibatch_of, self.row_batches(batch_size))

    def row_batches(self, batch_size: int | None) -> list[np.ndarray]:
        return list(shuffled_batches(self._rows, batch_size, joint_steps_of(self._buffer, self._learner_state)))

    def minibatch_of(self, rows: np.ndarray) -> Any:
        buffer: Any = self._buffer
        if not self._reads_in_place or buffer.generator_ready:
            flatten(buffer)
            return buffer._get_samples(rows)
        indices = np.divmod(rows, buffer.buffer_size)[::-1]
        columns = buffer.actions, buffer.values, buffer.log_probs, buffer.advantages, buffer.returns
        rest = (th.as_tensor(column[indices], dtype=th.float32, device=buffer.device) for column in columns)
        stored = buffer.observations
        if isinstance(stored, dict):
            obs = {key: th.as_tensor(each[indices], device=buffer.device) for key, each in stored.items()}
            return DictRolloutBufferSamples(obs, *rest)
        return RolloutBufferSamples(th.as_tensor(stored[indices], device=buffer.device), *rest)

    def gradient(self, minibatch: Any, loss: Loss) -> LossTerms:
        return self._backward(minibatch, loss, *self._evaluate(minibatch))

    def _actions_of(self, samples: Any) -> th.Tensor:
        return samples.actions.long().flatten() if isinstance(self._policy.action_space, spaces.Discrete) else samples.actions

    def _evaluate(self, minibatch: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        obs, masks = self._inputs(minibatch.observations)
        with self._mixed(), channels_last_in(self._policy), masked(self._policy, masks):
            return self._policy.evaluate_actions(obs, self._actions_of(minibatch))

    def _backward(
        self, minibatch: Any, loss: Loss, values: th.Tensor, log_probs: th.Tensor, entropy: th.Tensor | None
    ) -> LossTerms:
        advantages = losses.standardised(minibatch.advantages) if loss.normalize_advantage else minibatch.advantages
        if loss.advantage_moments is not None:
            mean, deviation = loss.advantage_moments
            advantages = (advantages - mean) / (deviation + ADVANTAGE_EPSILON)
        if loss.clip_range is None:
            policy_loss = losses.policy_gradient_loss(log_probs, advantages)
            approx_kl = clip_fraction = th.zeros_like(policy_loss)
        else:
            policy_loss, approx_kl, clip_fraction = losses.clipped_surrogate_loss(
                log_probs, minibatch.old_log_prob, advantages, loss.clip_range
            )
        value_loss = losses.value_loss(
            values.flatten(), minibatch.old_values, minibatch.returns, loss.clip_range_vf, loss.huber
        )
        # Where the entropy has no closed form, the samples estimate it.
        entropy_loss = log_probs.mean() if entropy is None else -entropy.mean()
        total = policy_loss + loss.ent_coef * entropy_loss + loss.vf_coef * value_loss
        self._policy.optimizer.zero_grad()
        scaler = self._learner_state.loss_scaler
        (total if scaler is None else scaler.scale(total)).backward()
        # One transfer, since each makes a GPU wait.
        return LossTerms(*th.stack([total, policy_loss, value_loss, entropy_loss, approx_kl, clip_fraction]).tolist())

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        self._policy.set_training_mode(False)  # As when it acted.
        with th.no_grad():
            log_probs = th.cat([self._evaluate(self.minibatch_of(each))[1] for each in self._passes(rows)])
        self._policy.set_training_mode(True)
        return log_probs.cpu().numpy()

    def _passes(self, rows: np.ndarray) -> list[np.ndarray]:
        return passes(rows)

    def clip_gradient(self, max_norm: float) -> float:
        scaler = self._learner_state.loss_scaler
        if scaler is not None:
            scaler.unscale_(self._policy.optimizer)
        norm = th.nn.utils.clip_grad_norm_(self._policy.parameters(), max_norm).item()
        # With fp16 an overflow is expected: the scaler skips that step and lowers its scale.
        return 0.0 if scaler is not None and not math.isfinite(norm) else norm

    def apply_gradient(self) -> None:
        scaler = self._learner_state.loss_scaler
        if scaler is None:
            self._policy.optimizer.step()
        else:
            scaler.step(self._policy.optimizer)
            scaler.update()
