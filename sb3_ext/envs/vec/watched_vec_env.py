"""A ``SubprocVecEnv`` that says why a worker failed, and leaves no process behind when one does."""

import faulthandler
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ext.core.errors import WorkerError
from sb3_ext.system.child_process import EXIT_CODE_HINT


class _RemoteError(Exception):
    """Holds a worker's traceback as text."""


def _raise_remote_error(text: str) -> NoReturn:
    raise _RemoteError(text)


class _Report:
    """Carries a traceback in an ``info``, the only free field of SB3's protocol. Unpickling it raises ``_RemoteError``."""

    def __init__(self) -> None:
        self._text = traceback.format_exc()

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise_remote_error, (self._text,)


def _reporting(method: Callable[..., Any], filler: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception:
        return (*filler, {"error": _Report()})


def _build_watched(build: Callable[[], gym.Env]) -> gym.Env:
    with suppress(OSError, ValueError):  # There may be no standard error to write to.
        faulthandler.enable(2)  # A crash in a simulator's native code then prints the Python stack.
    env = build()
    # Not a wrapper, which would hide the env from set_attr.
    vars(env).update(
        step=partial(_reporting, env.step, (None, 0.0, False, False)), reset=partial(_reporting, env.reset, (None,))
    )
    return env


class WatchedSubprocVecEnv(SubprocVecEnv):
    """Raises a ``WorkerError`` that says why a worker failed. SB3's gives a bare ``EOFError``, and may hang in ``close``."""

    def __init__(self, env_fns: list[Callable[[], gym.Env]], start_method: str | None = None) -> None:
        super().__init__([partial(_build_watched, build) for build in env_fns], start_method)

    def step_async(self, actions: Any) -> None:
        self._watch(super().step_async, actions)

    def step_wait(self) -> Any:
        return self._watch(super().step_wait)

    def reset(self) -> Any:
        return self._watch(super().reset)

    def env_method(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(super().env_method, *args, **kwargs)

    def get_attr(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(super().get_attr, *args, **kwargs)

    def set_attr(self, *args: Any, **kwargs: Any) -> None:
        self._watch(super().set_attr, *args, **kwargs)

    def _watch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except _RemoteError as error:
            self._end_workers()
            raise WorkerError(f"An env failed in its worker process:\n\n{error}") from None
        except (EOFError, ConnectionError) as error:
            for process in self.processes:
                process.join(0.2)  # The pipe closes a moment before the exit code is known.
            deaths = [f"env {i} exited with code {each.exitcode}" for i, each in enumerate(self.processes) if each.exitcode]
            self._end_workers()
            raise WorkerError(f"A worker process has died: {', '.join(deaths) or error}. {EXIT_CODE_HINT}") from None

    def _end_workers(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self.closed = True
