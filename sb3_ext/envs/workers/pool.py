"""A ``VecEnv`` whose envs are stepped by the trainer and by worker processes, side by side."""

import json
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.envs.vec.shard import EnvShard
from sb3_ext.envs.vec.sharded import Call, ShardedVecEnv, divide_envs
from sb3_ext.envs.workers.messages import dump_actions, dumps, is_pickle, load_steps
from sb3_ext.envs.workers.registry import pickled_registry
from sb3_ext.envs.workers.shared_memory import SharedBatches, open_nameless_file
from sb3_ext.system.child_process import ChildProcess
from sb3_ext.system.cores import usable_cores
from sb3_ext.system.spinning import Spinner

# Multiprocessing would run the user's script again in each worker, and with it import torch.
_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from sb3_ext.system.deferred_torch import defer_torch
defer_torch()
from sb3_ext.envs.workers.worker import serve
serve(*map(int, sys.argv[2:]))
"""
_LONGEST_PAUSE_AWAKE = 1e-3
"""If the trainer spends more seconds than this between two steps, the workers sleep through them."""
_TIMED_CALLS = ("step", "reset")
"""Building an env, or replaying a whole episode, may take any time."""


class WorkerPoolVecEnv(ShardedVecEnv):
    """Gives what ``DummyVecEnv`` gives. Observations come through shared memory, and all else through pipes.

    :param n_workers: The processes in all. This one is the first, and steps the first envs.
    """

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], n_workers: int) -> None:
        self._shards = divide_envs(len(env_fns), n_workers)
        self._workers: dict[int, ChildProcess] = {}
        self._asked: list[int] = []
        """The workers whose answers have not been read."""
        self._own_call: Call | None = None
        self._is_timed = False
        self._has_spare_cores = len(self._shards) <= usable_cores()
        self._spinner = Spinner()
        self._stepped_at = 0.0
        self.closed = False
        file = open_nameless_file()
        try:
            self._start(env_fns, file)
        except BaseException:
            self._kill_workers()
            raise
        finally:
            os.close(file)

    def _start(self, env_fns: Sequence[Callable[[], gym.Env]], file: int) -> None:
        command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps([os.path.abspath(each) for each in sys.path])]
        their_env_fns = {number: _pickled(env_fns[own]) for number, own in enumerate(self._shards) if number > 0}
        for number in their_env_fns:
            self._workers[number] = ChildProcess(_worker_name(self._shards[number]), command, shared=[file])
        registry = pickled_registry()
        self._ask({number: ("build", (registry, pickled)) for number, pickled in their_env_fns.items()})
        self._own_shard = EnvShard(env_fns[self._shards[0]])
        self._results()
        observation_space, action_space, metadata = self._own_shard.describe()
        keys, shapes, dtypes = obs_space_info(observation_space)
        layout = {key: ((len(env_fns), *shapes[key]), np.dtype(dtypes[key])) for key in keys}
        self._shared = SharedBatches(file, layout)  # type: ignore[arg-type]
        self._own_shard.observations = self._shared.rows(self._shards[0])
        self._call({number: ("share", (file, layout, self._shards[number])) for number in self._workers})
        super().__init__(len(env_fns), observation_space, action_space)
        self.metadata = metadata

    @property
    def own_envs(self) -> list[gym.Env]:
        """Those that this process steps."""
        return self._own_shard.envs

    def _ask(self, calls: Mapping[int, Call]) -> None:
        if self.closed:
            raise WorkerError("The env workers have ended. Build the env again.")
        while self._asked:  # An error or a Ctrl-C came before their answers.
            self._receive()
        self._own_call = calls.get(0)
        requests = {number: _pickled_call(call) for number, call in calls.items() if number > 0}
        for number, request in requests.items():
            self._is_timed = calls[number][0] in _TIMED_CALLS
            try:
                self._workers[number].send(request)
            except WorkerError:
                self._kill_workers()
                raise
            self._asked.append(number)

    def _receive(self) -> bytes:
        worker = self._workers[self._asked[0]]
        if self._has_spare_cores:
            self._spinner.spin_until(worker.has_answer)
        try:
            answer = worker.receive(self._is_timed)
        except WorkerError:
            self._kill_workers()
            raise
        del self._asked[0]
        return answer

    def _results(self) -> list[Any]:
        results = []
        if self._own_call is not None:
            name, args = self._own_call
            self._own_call = None
            results.append(getattr(self._own_shard, name)(*args))
        while self._asked:
            result, failure, caught = _unpickled(self._receive())
            for message, category in caught:
                warnings.warn(message, category, stacklevel=1)
            if failure is not None:
                raise failure
            results.append(result)
        return results

    def _newest_observations(self) -> VecEnvObs:
        copies = {key: batch.copy() for key, batch in self._shared.observations.items()}
        return copies[None] if None in copies else dict_to_obs(self.observation_space, copies)

    def step_async(self, actions: np.ndarray) -> None:
        pause = time.perf_counter() - self._stepped_at
        self._shared.is_step_near = self._has_spare_cores and pause < _LONGEST_PAUSE_AWAKE
        super().step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        step = super().step_wait()
        self._stepped_at = time.perf_counter()
        return step

    def rest(self) -> None:
        """Have the workers sleep until the next step."""
        self._shared.is_step_near = False

    def _kill_workers(self) -> None:
        self.closed = True
        for worker in self._workers.values():
            worker.kill()

    def close(self) -> None:
        self.closed = True
        for worker in self._workers.values():
            worker.hang_up()
        try:
            self._own_shard.close()
        finally:
            for worker in self._workers.values():
                worker.close()


def rest_workers(env: VecEnv | None) -> None:
    """Call this as an update starts. Any workers of ``env`` then leave their cores to it at once."""
    base = None if env is None else env.unwrapped
    if type(base) is WorkerPoolVecEnv:
        base.rest()


def _worker_name(envs: slice) -> str:
    last = envs.stop - 1
    return f"The worker of env {last}" if last == envs.start else f"The worker of envs {envs.start} to {last}"


def _pickled(value: object) -> bytes:
    try:
        return dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The env's function or its arguments cannot be sent to an env worker ({error}). Create such objects inside the "
            "env, or use one worker."
        ) from None


def _pickled_call(call: Call) -> bytes:
    return dump_actions(*call[1]) if call[0] == "step" else _pickled(call)


def _unpickled(answer: bytes) -> tuple[Any, Exception | None, list[tuple[str, type[Warning]]]]:
    try:
        return pickle.loads(answer) if is_pickle(answer) else (load_steps(answer), None, [])
    except Exception as error:  # An object's own constructor may raise anything.
        raise InputError(
            f"An env's info or result cannot be read outside its worker ({error!r}). Remove that entry, or make it plain data."
        ) from None
