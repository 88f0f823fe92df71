"""A3C's worker processes. They update shared weights without a lock, and report each rollout to the parent.

A worker is never more than one rollout ahead of the parent, so workers wait during a slow callback. The parent's policy is
a copy that changes only between callbacks, so the weights that a callback saves or evaluates are consistent.
"""

import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing import connection
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed

from sb3_ext.algorithms.options.player import Decision, Episode, Player, Settings, Step
from sb3_ext.algorithms.options.policy import OptionPolicy
from sb3_ext.algorithms.options.update import apply_gradient, compute_gradient
from sb3_ext.core.errors import WorkerError
from sb3_ext.envs.vec.lean_vec_env import LeanDummyVecEnv
from sb3_ext.optim.shared_adam import SharedAdam
from sb3_ext.system.supervisor import Supervisor, Worker, WorkerDiedError

_MAX_COPY_ATTEMPTS = 1000
_STEPS_PER_POLL = 8
_SECONDS_TO_CLOSE = 3.0


class Report(NamedTuple):
    """A rollout that a worker has collected, and whose gradient it has already applied."""

    worker: int
    steps: list[Step]
    decisions: list[Decision]
    losses: dict[str, float]


def _pickle_job(build_env: Callable[[], gym.Env], policy: OptionPolicy) -> bytes:
    weights = {name: tensor.numpy() for name, tensor in policy.state_dict().items()}
    return cloudpickle.dumps((build_env, type(policy), policy._get_constructor_parameters(), weights))


def _serve(pipe: connection.Connection, shared: SharedAdam, writes: th.Tensor, seed: int) -> None:
    build_env, policy_class, arguments, weights = cloudpickle.loads(pipe.recv())
    policy = policy_class(**arguments)
    policy.load_state_dict({name: th.from_numpy(array) for name, array in weights.items()})
    set_random_seed(seed)
    steps: list[Step] = []

    def on_step(step: Step) -> bool:
        steps.append(step)
        # The parent sends nothing during a rollout, so a readable pipe has been closed.
        return len(steps) % _STEPS_PER_POLL > 0 or not pipe.poll()

    with closing(LeanDummyVecEnv([build_env])) as env:
        env.seed(seed)
        obs = env.reset()
        episode = Episode(policy.empty_memory(), set())
        while True:
            settings = pipe.recv()
            with th.no_grad():
                for own, source in zip(policy.controller.parameters(), shared.parameters(), strict=True):
                    own.copy_(source)
            steps.clear()
            rollout = Player(policy, env, episode, settings, on_step).play(obs)
            if rollout is None:
                return
            obs = steps[-1].new_obs
            losses = compute_gradient(policy.controller, rollout, settings)
            writes += 1  # Odd while the shared tensors are half written.
            apply_gradient(policy.controller, shared, settings)
            writes += 1
            pipe.send((steps, rollout.decisions, losses))


def _work(pipe: connection.Connection, *args: Any) -> None:
    th.set_num_threads(1)
    try:
        _serve(pipe, *args)
    except Exception:
        with suppress(OSError):
            pipe.send(traceback.format_exc())


class Workers:
    """The pool of worker processes. The first ``next_report`` starts them from the policy's weights at that time."""

    def __init__(self, n_workers: int, build_env: Callable[[], gym.Env], policy: OptionPolicy) -> None:
        self._n_workers = n_workers
        self._build_env = build_env
        self._policy = policy
        self._supervisor = Supervisor(th.multiprocessing.get_context("spawn"), _SECONDS_TO_CLOSE)
        self._ranks: dict[Worker, int] = {}

    def _start(self, settings: Settings) -> None:
        job = _pickle_job(self._build_env, self._policy)
        self._shared = self._policy.optimizer.shared_copy()
        self._writes = th.zeros(self._n_workers, dtype=th.long).share_memory_()
        first_seed = int(np.random.randint(2**31))
        for rank in range(self._n_workers):
            arguments = (self._shared, self._writes[rank], first_seed + rank)
            worker = self._supervisor.start(_work, *arguments, name=f"worker {rank}", daemon=True)
            self._ranks[worker] = rank
        for worker in self._ranks:
            worker.send(job)
            worker.send(settings)

    def next_report(self, settings: Settings) -> Report:
        """Wait for a rollout, let its worker start the next, and copy the shared weights into the parent's policy."""
        if not self._ranks:
            self._start(settings)
        ready: list[Worker] = []
        while not ready:
            ready = self._supervisor.ready(timeout=0.5)
        worker = next((each for each in ready if not each.process.is_alive()), ready[0])
        try:
            report = self._supervisor.receive(worker)
        except WorkerDiedError as death:
            raise WorkerError(
                f"A3C's {worker.process.name} has died with exit code {death.exit_code}. A negative code is a signal, such as "
                "-11 for a crash in native code, or -9 when memory ran out. If it died on starting, put the training in your "
                "script under `if __name__ == '__main__':`."
            ) from None
        if isinstance(report, str):
            raise WorkerError(f"A3C's {worker.process.name} failed:\n\n{report}")
        worker.send(settings)
        self._copy_to_parent()
        return Report(self._ranks[worker], *report)

    def _copy_to_parent(self) -> None:
        """Copy the shared tensors, and retry until no write overlapped the copy (a seqlock). Workers never wait."""
        for _ in range(_MAX_COPY_ATTEMPTS):
            before = self._writes.clone()
            if not (before % 2).any():
                copies = [tensor.clone() for tensor in self._shared.tensors()]
                if before.equal(self._writes):
                    for own, copy in zip(self._policy.optimizer.tensors(), copies, strict=True):
                        own.copy_(copy)
                    return
            time.sleep(0.0005)
        # A worker has died during a write, which next_report will notice. The parent keeps its last consistent copy.

    def close(self) -> None:
        """Give each worker a moment to close its env, and then end it. Unfinished rollouts are dropped."""
        self._supervisor.end(self._supervisor.workers, _SECONDS_TO_CLOSE)
        self._ranks.clear()
