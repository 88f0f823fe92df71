"""A ``VecEnv`` whose envs live on the other ranks of a ``torchrun`` job."""

import atexit
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.core.errors import InputError, RankError, WorkerError
from sb3_ext.distributed.ranks import Ranks, joined_ranks
from sb3_ext.envs.monitor import PatientMonitor, write_episode
from sb3_ext.envs.vec.lean_vec_env import LeanDummyVecEnv
from sb3_ext.system.signals import STOP_SIGNALS

Call = tuple[str, tuple[Any, ...], dict[str, Any]]
"""A method of an observer's ``_Shard``, with its arguments."""


class _Shard(LeanDummyVecEnv):
    """The envs of one ``RemoteVecEnv`` that live on one observer."""

    def spaces(self) -> tuple[gym.Space, gym.Space, dict[str, Any]]:
        return self.observation_space, self.action_space, self.metadata

    def look_up(self, name: str, indices: list[int]) -> list[list[Any]]:
        """For each env, a list of the attribute, or an empty one."""
        return [self.get_attr(name, index) if self.envs[index].has_wrapper_attr(name) else [] for index in indices]

    def reset_with(self, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[Any, ...]:
        self._seeds, self._options = seeds, options
        return self.reset(), self.reset_infos

    def step_with(self, actions: np.ndarray) -> tuple[Any, ...]:
        return *self.step(actions), self.reset_infos


def _answer(shards: dict[int, _Shard], request: bytes) -> bytes:
    """A pickle of the result and the failure, of which one is ``None``."""
    try:
        number, call = pickle.loads(request)
        if call is None:
            return pickle.dumps((None, None))
        name, args, kwargs = call
        if name == "build":
            shards[number], name, args = _Shard(*args), "spaces", ()
        return pickle.dumps((getattr(shards.pop(number) if name == "close" else shards[number], name)(*args, **kwargs), None))
    except Exception:
        return pickle.dumps((None, traceback.format_exc()))


def serve_envs() -> None:
    """Call this first in a script. On rank 0 it returns. Every other rank runs envs for it, and exits when it does."""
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
    """Rank 0's line to the others. Each gets every request, if only an empty one, so that none times out while idle."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.numbers = ranks, count()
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
        """If they are not listening, they will notice that this process has gone."""
        for rank in range(1, self.ranks.size) if self.is_idle else ():
            with suppress(RankError, ValueError):  # The user may have ended the process group.
                self.ranks.send(None, rank)
        self.is_idle = False


_line: list[_Observers] = []


def _observers() -> _Observers:
    if not _line:
        if (ranks := joined_ranks()) is None:
            raise InputError("Remote envs need other ranks to live on. Start this with torchrun, and two or more processes.")
        _line.append(_Observers(ranks))
        Ranks.are_observers = True
    return _line[0]


class RemoteVecEnv(VecEnv):
    """Divides its envs evenly among the ranks that are in ``serve_envs``. Pass it to ``make_vec_env`` as ``vec_env_cls``."""

    def __init__(
        self,
        env_fns: list[Callable[[], gym.Env]],
        *,
        monitor_dir: str | None = None,
        monitor_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._observers, self.closed = _observers(), False
        if not self._observers.ranks.is_leader:
            raise InputError("Only rank 0 builds a RemoteVecEnv. Call sb3_ext.envs.serve_envs() first, on every rank.")
        self._number, n_observers = next(self._observers.numbers), self._observers.ranks.size - 1
        self._shards = [each.tolist() for each in np.array_split(np.arange(len(env_fns)), n_observers)]
        if self._number == 0 and len(env_fns) < n_observers:
            warnings.warn(f"There are {len(env_fns)} env(s) for {n_observers} observers. Raise n_envs.", stacklevel=1)
        observation_space, action_space, metadata = self._call(lambda own: ("build", ([env_fns[i] for i in own],), {}))[0]
        super().__init__(len(env_fns), observation_space, action_space)
        self.metadata = metadata
        file = None if monitor_dir is None else os.path.join(monitor_dir, f"0.{Monitor.EXT}")
        self._monitor = PatientMonitor(gym.Env(), file, **(monitor_kwargs or {}))  # For its file alone.

    def _ask(self, call_for: Callable[[list[int]], Call | None]) -> None:
        calls = [call_for(own) if own else None for own in self._shards]
        self._observers.ask(self._number, calls)
        self._asked = [call is not None for call in calls]

    def _results(self) -> list[Any]:
        answers = self._observers.answers()
        for rank, (_, failure) in enumerate(answers, 1):
            if failure is not None:
                raise WorkerError(f"An env failed on rank {rank}:\n\n{failure}")
        return [result for (result, _), was_asked in zip(answers, self._asked, strict=True) if was_asked]

    def _call(self, call_for: Callable[[list[int]], Call | None]) -> list[Any]:
        self._ask(call_for)
        return self._results()

    def _call_each(self, name: str, indices: VecEnvIndices, /, *args: Any, **kwargs: Any) -> list[Any]:
        """A method that takes ``indices``, and gives a result for each."""
        wanted = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        order = [index for own in self._shards for index in wanted if index in own]

        def call_for(own: list[int]) -> Call | None:
            local = [index - own[0] for index in wanted if index in own]
            return (name, args, {**kwargs, "indices": local}) if local else None

        by_index = dict(zip(order, (each for results in self._call(call_for) for each in results or ()), strict=False))
        return [by_index.get(index) for index in wanted]

    def reset(self) -> VecEnvObs:
        self._monitor.claim_file()
        seeds, options = self._seeds, self._options
        results = self._call(lambda own: ("reset_with", ([seeds[i] for i in own], [options[i] for i in own]), {}))
        self._reset_seeds()
        self._reset_options()
        obs, self.reset_infos = map(_joined, zip(*results, strict=True))
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._ask(lambda own: ("step_with", (actions[own[0] : own[-1] + 1],), {}))

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos, self.reset_infos = map(_joined, zip(*self._results(), strict=True))
        for info in (info for info in infos if "episode" in info):
            write_episode(self._monitor, info["episode"])
        return obs, rewards, dones, infos

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._monitor.results_writer is not None:
                self._monitor.results_writer.close()
            if self._observers.is_idle:
                self._call(lambda _: ("close", (), {}))

    def get_images(self) -> Sequence[np.ndarray | None]:
        return _joined(self._call(lambda _: ("get_images", (), {})))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call(lambda _: ("has_attr", (attr_name,), {})))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not all(found := self._call_each("look_up", indices, attr_name)):
            raise AttributeError(f"An env has no attribute {attr_name!r}.")
        return [value for (value,) in found]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call_each("set_attr", indices, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._call_each("env_method", indices, method_name, *method_args, **method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_each("env_is_wrapped", indices, wrapper_class)


def _joined(parts: Sequence[Any]) -> Any:
    """The observers' batches, end to end."""
    if isinstance(parts[0], dict):
        return {key: _joined([each[key] for each in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(map(_joined, zip(*parts, strict=True)))
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [item for each in parts for item in each]
