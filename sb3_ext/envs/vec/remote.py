"""A ``VecEnv`` whose envs run on the other ranks of a ``torchrun`` job. Those ranks are called observers."""

import atexit
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs, obs_space_info

from sb3_ext.core.errors import InputError, RankError, WorkerError
from sb3_ext.distributed.ranks import Ranks, joined_ranks
from sb3_ext.envs.monitor import PatientMonitor, monitor_path, write_episode
from sb3_ext.envs.vec.shard import EnvShard
from sb3_ext.envs.vec.sharded import Call, ShardedVecEnv, divide_envs
from sb3_ext.envs.vec.stepping import Buffers
from sb3_ext.system.signals import STOP_SIGNALS


class _Shard(EnvShard):
    """The envs of one ``RemoteVecEnv`` that live on one observer. Their observations travel with the results."""

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]]) -> None:
        super().__init__(env_fns)
        keys, shapes, dtypes = obs_space_info(self.envs[0].observation_space)
        self.observations = {key: np.zeros((len(self.envs), *shapes[key]), dtypes[key]) for key in keys}

    def answer(self, name: str, args: tuple[Any, ...]) -> tuple[Any, Buffers | None]:
        return getattr(self, name)(*args), self.observations if name in ("reset", "step") else None


def _answer(shards: dict[int, _Shard], request: bytes) -> bytes:
    """Run one request, and return the pickled pair of its result and its traceback. At most one of them is set."""
    try:
        number, call = pickle.loads(request)
        if call is None:
            return pickle.dumps((None, None))
        name, args = call
        if name == "build":
            shards[number] = _Shard(*args)
            name = "describe"
            args = ()
        shard = shards.pop(number) if name == "close" else shards[number]
        return pickle.dumps((shard.answer(name, args), None))
    except Exception:
        return pickle.dumps((None, traceback.format_exc()))


def serve_envs() -> None:
    """Make every rank but rank 0 a server of envs for ``RemoteVecEnv``. Call it first in a ``torchrun`` script.

    On rank 0 it returns at once. On the other ranks it never returns: they step envs for rank 0, and exit when it does.
    """
    ranks = _observers().ranks
    if ranks.is_leader:
        return
    for number in STOP_SIGNALS:  # They reach the whole job, and rank 0 needs these envs until it has saved.
        signal.signal(number, lambda *_: None)
    shards: dict[int, _Shard] = {}
    while (request := ranks.receive(0)) is not None:
        ranks.send(_answer(shards, request), 0)
    for shard in shards.values():
        shard.close()
    sys.exit()


class _Observers:
    """Rank 0's connection to the observers. Every request goes to all, empty where unneeded, so that none times out idle."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.numbers = count()
        self.is_idle = True
        if ranks.is_leader:
            atexit.register(self.dismiss)

    def ask(self, number: int, calls: Sequence[Call | None]) -> None:
        if not self.is_idle:
            raise RankError("The observers have not answered the last request, so they cannot take another.")
        requests = [cloudpickle.dumps((number, call)) for call in calls]
        self.is_idle = False
        for rank, request in enumerate(requests, 1):
            self.ranks.send(request, rank)

    def answers(self) -> list[tuple[Any, Any]]:
        replies = [self.ranks.receive(rank) for rank in range(1, self.ranks.size)]
        self.is_idle = True
        return [*map(pickle.loads, replies)]

    def dismiss(self) -> None:
        """Tell the observers to exit. If a request is still unanswered, they notice instead that this process has gone."""
        if not self.is_idle:
            return
        for rank in range(1, self.ranks.size):
            with suppress(RankError, ValueError):  # The user may have ended the process group.
                self.ranks.send(None, rank)
        self.is_idle = False


@cache
def _observers() -> _Observers:
    """The one connection that all the remote envs of this process share."""
    ranks = joined_ranks()
    if ranks is None:
        raise InputError("Remote envs need other ranks to live on. Start this with torchrun, and two or more processes.")
    Ranks.are_observers = True
    return _Observers(ranks)


class RemoteVecEnv(ShardedVecEnv):
    """A VecEnv whose envs are divided evenly among the ranks that called ``serve_envs``. Only rank 0 builds one.

    Pass the class to ``make_vec_env`` as ``vec_env_cls``.

    :param env_fns: A function that builds each env. They are pickled and sent to the other ranks.
    :param monitor_dir: The folder in which rank 0 writes one Monitor file for all the envs.
    :param monitor_kwargs: Arguments of the ``Monitor`` that writes this file.
    """

    def __init__(
        self,
        env_fns: list[Callable[[], gym.Env]],
        *,
        monitor_dir: str | None = None,
        monitor_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._observers = _observers()
        self.closed = False
        if not self._observers.ranks.is_leader:
            raise InputError("Only rank 0 builds a RemoteVecEnv. Call sb3_ext.envs.serve_envs() first, on every rank.")
        self._number = next(self._observers.numbers)
        n_observers = self._observers.ranks.size - 1
        self._shards = divide_envs(len(env_fns), n_observers)
        if self._number == 0 and len(env_fns) < n_observers:
            warnings.warn(f"There are {len(env_fns)} env(s) for {n_observers} observers. Raise n_envs.", stacklevel=1)
        builds = {number: ("build", (env_fns[own],)) for number, own in enumerate(self._shards)}
        observation_space, action_space, metadata = self._call(builds)[0]
        super().__init__(len(env_fns), observation_space, action_space)
        self.metadata = metadata
        file = monitor_path(monitor_dir, 0)
        self._monitor = PatientMonitor(gym.Env(), file, **(monitor_kwargs or {}))  # Used only to write the file.

    def _ask(self, calls: Mapping[int, Call]) -> None:
        self._observers.ask(self._number, [calls.get(number) for number in range(self._observers.ranks.size - 1)])
        self._asked = sorted(calls)

    def _results(self) -> list[Any]:
        answers = self._observers.answers()
        for rank, (_, failure) in enumerate(answers, 1):
            if failure is not None:
                raise WorkerError(f"An env failed on rank {rank}:\n\n{failure}")
        asked = [answers[number][0] for number in self._asked]
        self._batches = [observations for _, observations in asked]
        return [result for result, _ in asked]

    def _newest_observations(self) -> VecEnvObs:
        joined = {key: np.concatenate([batch[key] for batch in self._batches]) for key in self._batches[0]}
        return dict_to_obs(self.observation_space, joined)

    def reset(self) -> VecEnvObs:
        self._monitor.claim_file()
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = super().step_wait()
        for info in infos:
            if "episode" in info:
                write_episode(self._monitor, info["episode"])
        return obs, rewards, dones, infos

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._monitor.results_writer is not None:
                self._monitor.results_writer.close()
            if self._observers.is_idle:
                self.call_shards("close")
