"""A3C's processes. They step shared weights without a lock, and report each rollout to the parent.

A worker is never more than one rollout ahead of the parent, so workers wait while a callback takes long. The parent's
policy is a copy that changes only between callbacks, and so whatever they save or evaluate holds still.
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

_MOST_COPY_ATTEMPTS = 1000
_STEPS_PER_POLL = 8
_SECONDS_TO_CLOSE = 3.0


class Report(NamedTuple):
    """A rollout that has been played and learned from."""

    worker: int
    steps: list[Step]
    decisions: list[Decision]
    losses: dict[str, float]


def _job(build_env: Callable[[], gym.Env], policy: OptionPolicy) -> bytes:
    weights = {name: tensor.numpy() for name, tensor in policy.state_dict().items()}
    return cloudpickle.dumps((build_env, type(policy), policy._get_constructor_parameters(), weights))


def _serve(pipe: connection.Connection, shared: SharedAdam, writes: th.Tensor, seed: int) -> None:
    build_env, policy_class, arguments, weights = cloudpickle.loads(pipe.recv())
    policy = policy_class(**arguments)
    policy.load_state_dict({name: th.from_numpy(array) for name, array in weights.items()})
    set_random_seed(seed)
    steps: list[Step] = []

    def keep(step: Step) -> bool:
        steps.append(step)
        return len(steps) % _STEPS_PER_POLL > 0 or not pipe.poll()  # In mid-rollout, only its closing can arrive.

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
            if (rollout := Player(policy, env, episode, settings, keep).play(obs)) is None:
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
    """They start at the first call of ``next_report``, from the policy as it is then. ``close`` ends them."""

    def __init__(self, n_workers: int, build_env: Callable[[], gym.Env], policy: OptionPolicy) -> None:
        self._n_workers = n_workers
        self._build_env = build_env
        self._policy = policy
        self._supervisor = Supervisor(th.multiprocessing.get_context("spawn"), _SECONDS_TO_CLOSE)
        self._ranks: dict[Worker, int] = {}

    def _start(self, settings: Settings) -> None:
        job = _job(self._build_env, self._policy)
        self._shared = self._policy.optimizer.shared_copy()
        self._writes = th.zeros(self._n_workers, dtype=th.long).share_memory_()
        first_seed = int(np.random.randint(2**31))
        for rank in range(self._n_workers):
            arguments = (self._shared, self._writes[rank], first_seed + rank)
            self._ranks[self._supervisor.start(_work, *arguments, name=f"worker {rank}", daemon=True)] = rank
        for worker in self._ranks:
            worker.send(job)
            worker.send(settings)

    def next_report(self, settings: Settings) -> Report:
        """Wait for a rollout, set its worker going again, and bring the parent's policy up to date."""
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
        """Copy again until no step overlapped the copy. Workers never wait for it."""
        for _ in range(_MOST_COPY_ATTEMPTS):
            before = self._writes.clone()
            if not (before % 2).any():
                copies = [tensor.clone() for tensor in self._shared.tensors()]
                if before.equal(self._writes):
                    for own, copy in zip(self._policy.optimizer.tensors(), copies, strict=True):
                        own.copy_(copy)
                    return
            time.sleep(0.0005)
        # A worker has died in mid-step, which its pipe will tell. The last whole copy stays.

    def close(self) -> None:
        """End every process, after a moment in which it can close its env. Their rollouts under way are dropped."""
        self._supervisor.end(self._supervisor.workers, _SECONDS_TO_CLOSE)
        self._ranks.clear()
