"""A ``VecEnv`` whose envs are stepped by the trainer and by worker processes, side by side."""

import json
import os
import pickle
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.envs.recorder import RECORDER
from sb3_ext.envs.vec.shard import EnvShard
from sb3_ext.envs.vec.sharded import Call, ShardedVecEnv, divide_envs
from sb3_ext.envs.workers.messages import ECHO, dump_actions, dumps, is_pickle, load_steps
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
"""Seconds. If the trainer takes longer than this between two steps, the workers sleep instead of spinning."""


class WorkerPoolVecEnv(ShardedVecEnv):
    """A VecEnv with the same results as ``DummyVecEnv``. Observations come through shared memory, and all else through pipes.

    :param n_workers: The total number of processes. This process is the first, and steps the first shard of envs.
    """

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], n_workers: int) -> None:
        self._shards = divide_envs(len(env_fns), n_workers)
        self._workers: dict[int, ChildProcess] = {}
        self._calls: Mapping[int, Call] = {}
        """The calls that await their results, keyed by their shard's index."""
        self._is_stepping = False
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
        what = "The env's function or one of its arguments"
        their_env_fns = {number: _pickled(env_fns[own], what) for number, own in enumerate(self._shards) if number > 0}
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
        """The envs that this process steps."""
        return self._own_shard.envs

    def _ask(self, calls: Mapping[int, Call]) -> None:
        if self.closed:
            raise WorkerError("The env workers have ended. Build the env again.")
        self._is_stepping = False
        try:
            if self._calls:
                self._drop_answers()
            self._calls = calls
            for number, call in calls.items():
                if number > 0:
                    self._workers[number].send(dump_actions(*call[1]) if call[0] == "step" else _pickled(call, "A value"))
        except WorkerError:
            self._kill_workers()
            raise

    def _drop_answers(self) -> None:
        """Discard all pending answers. An error or Ctrl-C has interrupted a call, so their number is not known."""
        echo = ECHO + uuid.uuid4().bytes
        for worker in self._workers.values():
            worker.send(echo)
            worker.skip_past(echo)

    def _results(self) -> list[Any]:
        results = [
            self._result_of(self._workers[number], call) if number > 0 else getattr(self._own_shard, call[0])(*call[1])
            for number, call in self._calls.items()
        ]
        self._calls = {}
        return results

    def _result_of(self, worker: ChildProcess, call: Call) -> Any:
        if self._has_spare_cores:
            self._spinner.spin_until(worker.has_answer)
        try:
            answer = worker.receive(is_timed=not _is_replay(call))
        except WorkerError:
            self._kill_workers()
            raise
        result, failure, caught = _unpickled(answer)
        for message, category in caught:
            warnings.warn(message, category, stacklevel=1)
        if failure is not None:
            raise failure
        return result

    def _newest_observations(self) -> VecEnvObs:
        copies = {key: batch.copy() for key, batch in self._shared.observations.items()}
        return copies[None] if None in copies else dict_to_obs(self.observation_space, copies)

    def step_async(self, actions: np.ndarray) -> None:
        pause = time.perf_counter() - self._stepped_at
        self._shared.is_step_near = self._has_spare_cores and pause < _LONGEST_PAUSE_AWAKE
        super().step_async(actions)
        self._is_stepping = True

    def step_wait(self) -> VecEnvStepReturn:
        if not self._is_stepping:
            raise RuntimeError("No step is under way. Call step_wait() straight after step_async(), with no call between.")
        self._is_stepping = False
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
    """Have any workers of ``env`` stop spinning. Call it as an update starts, so that the update gets their cores."""
    base = None if env is None else env.unwrapped
    if type(base) is WorkerPoolVecEnv:
        base.rest()


def _worker_name(envs: slice) -> str:
    last = envs.stop - 1
    return f"The worker of env {last}" if last == envs.start else f"The worker of envs {envs.start} to {last}"


def _is_replay(call: Call) -> bool:
    """Whether the call replays an episode, which may take any time and so has no timeout."""
    name, args = call
    return name == "env_method" and args[1] == RECORDER and args[2][0] == "replay"


def _pickled(value: object, what: str) -> bytes:
    try:
        return dumps(value)
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise InputError(
            f"{what} cannot be sent to an env worker ({error}). Create such objects inside the env, or use one worker."
        ) from None


def _unpickled(answer: bytes) -> tuple[Any, Exception | None, list[tuple[str, type[Warning]]]]:
    try:
        return pickle.loads(answer) if is_pickle(answer) else (load_steps(answer), None, [])
    except Exception as error:  # An object's own constructor may raise anything.
        raise InputError(
            f"An env's info or result cannot be read outside its worker ({error!r}). Remove that entry, or make it plain data."
        ) from None
