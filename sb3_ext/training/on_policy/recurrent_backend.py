"""The torch back end for a policy with memory. It learns from whole sequences, each from the state in which it began."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext.nn.frame_stacks import channels_last_in
from sb3_ext.nn.masking import masked
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.training.on_policy.backend import ROWS_PER_PASS, Decision, Loss, LossTerms, Observations, shuffled_batches
from sb3_ext.training.on_policy.torch_backend import TorchBackend


class _Sequences(NamedTuple):
    """A minibatch of whole sequences. ``kept`` has the indices of the steps to learn from, or is ``None`` for all."""

    samples: Any
    state: th.Tensor
    starts: np.ndarray
    kept: np.ndarray | None


class RecurrentBackend(TorchBackend):
    """See ``Backend``. The state between steps is ``learner_state.memory``, so it outlives this object."""

    _policy: RecurrentPolicy

    def start_rollout(self, n_steps: int, n_envs: int) -> None:
        fresh = self._policy.initial_state(n_envs)
        memory = self._learner_state.memory
        self._learner_state.memory = fresh if memory is None or memory.shape != fresh.shape else memory.to(fresh)
        self._learner_state.sequence_states = []

    def _memory_at(self, starts: np.ndarray) -> th.Tensor:
        memory: Any = self._learner_state.memory
        return memory.masked_fill(th.as_tensor(starts, device=self._device)[:, None], 0.0) if starts.any() else memory

    def act(self, obs: Observations, step: int, starts: np.ndarray, with_scores: bool) -> Decision:
        policy = self._policy
        learner_state = self._learner_state
        state = self._memory_at(starts)
        if step % learner_state.sequence_length == 0:
            learner_state.sequence_states.append(state)
        self._state_before_step = state
        obs, masks = self._inputs(obs)
        with th.no_grad(), self._mixed(), masked(policy, masks):
            tensors = obs_as_tensor(obs, self._device)
            remembered, learner_state.memory = policy.step(tensors, state)
            distribution = policy.distribution_after(remembered)
            actions = distribution.get_actions()
            scores = policy.values_after(remembered, tensors), distribution.log_prob(actions)
        return Decision(actions.cpu().numpy().reshape(-1, *(policy.action_space.shape or ())), *scores)

    def undo_step(self, waiting: np.ndarray) -> None:
        """Undo the last ``act``'s change of the memory where the agent is ``waiting``. Memory covers only its own turns."""
        own: Any = self._learner_state
        before = self._state_before_step
        waits = th.as_tensor(waiting, device=self._device)[:, None]
        own.memory = th.where(waits, before, own.memory)
        is_known = own.memory_before_move is not None and own.memory_before_move.shape == before.shape
        own.memory_before_move = th.where(waits, own.memory_before_move.to(before), before) if is_known else before

    def rewind_first_sequences(self, columns: np.ndarray) -> None:
        """Start these ``columns`` from the memory before their latest move, which was carried over into the first row."""
        own: Any = self._learner_state
        own.sequence_states[0] = own.sequence_states[0].clone()
        own.sequence_states[0][:, :, columns] = own.memory_before_move[:, :, columns].to(own.memory)

    def _values(self, obs: Observations, columns: np.ndarray | None = None) -> th.Tensor:
        obs, _ = self._inputs(obs)
        memory: Any = self._learner_state.memory
        with th.no_grad(), self._mixed():
            tensors = obs_as_tensor(obs, self._device)
            remembered, _ = self._policy.step(tensors, memory if columns is None else memory[:, :, columns])
            return self._policy.values_after(remembered, tensors)

    def finish_rollout(self, buffer: RolloutBuffer, last_obs: Observations, last_dones: np.ndarray) -> None:
        self._learner_state.memory = self._memory_at(last_dones)
        super().finish_rollout(buffer, last_obs, last_dones)

    def start_update(self, buffer: RolloutBuffer, rows: np.ndarray | None) -> None:
        super().start_update(buffer, rows)
        length = self._learner_state.sequence_length
        self._length = length
        # Sequences are counted env by env, as rows are. SB3 never flattens the starts.
        self._states = th.stack(self._learner_state.sequence_states, dim=3).flatten(2, 3)
        self._starts = buffer.episode_starts.T.reshape(-1, length) != 0
        self._sequence_rows = np.arange(self._starts.size).reshape(-1, length)
        waited = self._learner_state.waited
        if waited is not None:  # Each sequence takes the agent's own turns first. What follows them is never learned from.
            order = np.argsort(waited.T.reshape(-1, length), axis=1, kind="stable")
            self._starts = np.take_along_axis(self._starts, order, axis=1)
            self._sequence_rows = np.take_along_axis(self._sequence_rows, order, axis=1)

    def minibatches(self, batch_size: int | None) -> Iterator[_Sequences]:
        return map(self._sequences, self._sequence_batches(batch_size))

    def row_batches(self, batch_size: int | None) -> list[np.ndarray]:
        sequence_of_row = self._rows // self._length
        return [self._rows[np.isin(sequence_of_row, batch)] for batch in self._sequence_batches(batch_size)]

    def _sequence_batches(self, batch_size: int | None) -> Iterator[np.ndarray]:
        return shuffled_batches(np.unique(self._rows // self._length), batch_size and max(batch_size // self._length, 1))

    def minibatch_of(self, rows: np.ndarray) -> _Sequences:
        return self._sequences(np.unique(rows // self._length))

    def _sequences(self, sequence_indices: np.ndarray) -> _Sequences:
        rows = self._sequence_rows[sequence_indices].reshape(-1)
        kept = None if len(self._rows) == self._starts.size else np.flatnonzero(np.isin(rows, self._rows))
        samples = super().minibatch_of(rows)
        return _Sequences(samples, self._states[:, :, sequence_indices], self._starts[sequence_indices], kept)

    def _evaluate(self, minibatch: _Sequences) -> Any:
        policy = self._policy
        samples, state, starts, kept = minibatch
        obs, masks = self._inputs(samples.observations)
        with self._mixed(), channels_last_in(policy), masked(policy, masks):
            remembered = policy.unroll(obs, state, starts)
            distribution = policy.distribution_after(remembered)
            values = policy.values_after(remembered, obs)
        scores = values, distribution.log_prob(self._actions_of(samples)), distribution.entropy()
        return scores if kept is None else [None if each is None else each[kept] for each in scores]

    def gradient(self, minibatch: _Sequences, loss: Loss) -> LossTerms:
        samples = minibatch.samples
        kept = minibatch.kept
        if kept is not None:
            samples = type(samples)(None, *(column[kept] for column in samples[1:]))
        return self._backward(samples, loss, *self._evaluate(minibatch))

    def _passes(self, rows: np.ndarray) -> list[np.ndarray]:
        pass_of = rows // (self._length * max(ROWS_PER_PASS // self._length, 1))
        return np.split(rows, np.flatnonzero(np.diff(pass_of)) + 1)
