"""Storing the steps of a Gymnasium vector env in a replay buffer, without a loop over its envs and without its reset steps."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_ext.core.overrides import acting_type
from sb3_ext.envs.vec.gymnasium_vector import NO_RESET_STEPS
from sb3_ext.envs.vec.infos import LAST_OBSERVATION_KEY, TIMEOUT_KEY, Info, Observations
from sb3_ext.spaces.batches import entries_of, map_entries, rows_of
from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.replay import KNOWN_BUFFERS

LONGEST_LEAD = 64
"""How many transitions an env may be ahead of the env that has reset most often, in a buffer where order matters."""


class Transitions(NamedTuple):
    """One transition for each env. ``infos`` is an array of dicts for a buffer that may read them, and otherwise ``None``."""

    obs: Observations
    next_obs: Observations
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    infos: np.ndarray | None


def _is_known(buffer: ReplayBuffer) -> bool:
    return acting_type(buffer) in KNOWN_BUFFERS and "add" not in vars(buffer)


def infos_for(buffer: ReplayBuffer, infos: Sequence[Info]) -> np.ndarray | None:
    """The ``infos`` of ``Transitions``. Only a buffer that may read more than the time limits gets any."""
    if _is_known(buffer) or (type(buffer) is HerReplayBuffer and not buffer.copy_info_dict):
        return None
    return np.fromiter(infos, object, len(infos))


def add_transitions(buffer: ReplayBuffer, step: Transitions) -> None:
    """Add one transition for each env to ``buffer``."""
    # SB3 makes an array of the time limits in its list of infos, and one array in one info gives the same.
    infos = [{TIMEOUT_KEY: step.timeouts}] if step.infos is None else step.infos.tolist()
    buffer.add(step.obs, step.next_obs, step.actions, step.rewards, step.dones, infos)  # type: ignore[arg-type]


def _reads_single_steps(buffer: ReplayBuffer) -> bool:
    """Whether the buffer samples transitions one by one, so that their order does not matter."""
    is_simple = acting_type(buffer) in (ReplayBuffer, DictReplayBuffer, PrioritizedReplayBuffer) and _is_known(buffer)
    return is_simple and getattr(buffer, "n_steps", 1) == 1 and not buffer.optimize_memory_usage


def check_takes_reset_steps(buffer: ReplayBuffer) -> None:
    """Refuse a buffer in which ``Backlog`` could not cut an episode."""
    if not _reads_single_steps(buffer) and not buffer.handle_timeout_termination:
        raise ValueError(
            "This env spends a step on each reset, which a replay buffer with optimize_memory_usage, n-step returns or HER "
            f"can only leave out with handle_timeout_termination=True. Change the buffer. Or: {NO_RESET_STEPS}."
        )


class Backlog:
    """Queues transitions until they fill a buffer row, since an env that spends a step on a reset has none for that step.

    There is a queue for each of the buffer's columns. If the buffer reads single steps, a transition joins the shortest,
    and none is lost. Otherwise it joins its env's own. If that is full it is dropped, and the episode is cut as a time
    limit would cut it.
    """

    def __init__(self) -> None:
        self._queues: Transitions | None = None
        """Ring buffers of shape ``(capacity, n_envs, ...)``."""
        self._head = 0
        self._lengths = np.zeros(0, np.int64)

    def add(self, buffer: ReplayBuffer, step: Transitions, is_real: np.ndarray) -> None:
        """Queue the transitions where ``is_real``, and add a row to ``buffer`` if every queue now has one."""
        is_pooled = _reads_single_steps(buffer)
        if self._queues is None:
            self._allocate(step, 2 if is_pooled else LONGEST_LEAD)
        queues = self._queues
        assert queues is not None
        capacity = len(queues.dones)
        envs = is_real.nonzero()[0]
        if is_pooled:
            columns = np.sort(self._lengths.argsort(kind="stable")[: len(envs)])
        else:
            is_full = self._lengths[envs] == capacity
            self._cut_episodes(queues, envs[is_full])
            envs = envs[~is_full]
            columns = envs
        slots = (self._head + self._lengths[columns]) % capacity
        for ring, batch in _paired_arrays(queues, step):
            ring[slots, columns] = batch[envs]
        self._lengths[columns] += 1
        if self._lengths.all():
            oldest = Transitions._make(None if rings is None else rows_of(rings, self._head) for rings in queues)
            add_transitions(buffer, oldest)
            self._head = (self._head + 1) % capacity
            self._lengths -= 1

    def _allocate(self, step: Transitions, capacity: int) -> None:
        def ring_for(batch: np.ndarray | None) -> np.ndarray | None:
            return None if batch is None else np.zeros((capacity, *batch.shape), batch.dtype)

        self._queues = Transitions(*(map_entries(ring_for, field) for field in step))
        self._lengths = np.zeros(len(step.dones), np.int64)

    def _cut_episodes(self, queues: Transitions, full_columns: np.ndarray) -> None:
        newest = self._head - 1
        columns = full_columns[~queues.dones[newest, full_columns]]
        queues.dones[newest, columns] = True
        queues.timeouts[newest, columns] = True
        if queues.infos is not None:
            for column in columns.tolist():
                last_obs = deepcopy(rows_of(queues.next_obs, (newest, column)))
                queues.infos[newest, column] = queues.infos[newest, column] | {
                    TIMEOUT_KEY: True,
                    LAST_OBSERVATION_KEY: last_obs,
                }

    def state_dict(self) -> dict[str, Any]:
        """A copy of the queued transitions."""
        queues = None
        if self._queues is not None:
            *arrays, infos = deepcopy(self._queues)
            queues = [*arrays, None if infos is None else infos.tolist()]
        return {"queues": queues, "head": self._head, "lengths": self._lengths.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._queues = None
        if state["queues"] is not None:
            *arrays, infos = deepcopy(state["queues"])
            self._queues = Transitions._make([*arrays, None if infos is None else np.array(infos, object)])
        self._head = state["head"]
        self._lengths = state["lengths"].copy()


def _paired_arrays(queues: Transitions, step: Transitions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rings, batches in zip(queues, step, strict=True):
        if rings is not None:
            for key, ring in entries_of(rings).items():
                yield ring, entries_of(batches)[key]
