"""A process that answers messages, is watched for hangs, and cannot outlive its parent."""

import os
import select
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.system.framing import read_message, read_some, write_message

TIMEOUT_VARIABLE = "SB3_EXT_ENV_TIMEOUT"
EXIT_CODE_HINT = (
    "A negative code is a signal, such as -11 for a crash in native code, whose stack is printed above, or -9 when memory "
    "ran out."
)
_DEFAULT_TIMEOUT = 60.0
_SLOWEST_ANSWERS_IN_TIMEOUT = 10
_POLL_SECONDS = 0.25
_SECONDS_TO_CLOSE = 5.0
_SECONDS_TO_DIE = 1.0


def _chosen_timeout() -> float | None:
    text = os.environ.get(TIMEOUT_VARIABLE)
    if not text:
        return None
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, or inf, not {text!r}.")


class ChildProcess:
    """Starts ``command`` with two more arguments: the descriptors on which it reads requests and writes answers.

    Messages are framed as in ``framing``. The child should exit when the request pipe closes. It leads its own POSIX session,
    so a terminal's signals do not reach it, and the processes that it starts are killed with it.

    :param name: The child's name in error messages.
    :param environment: The child's environment variables. By default it inherits this process's.
    :param shared: Further descriptors that the child inherits.
    """

    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None, shared: Sequence[int] = ()
    ) -> None:
        if os.name != "posix":
            raise InputError("Env workers need Linux or macOS. On Windows, use WSL, or SB3's SubprocVecEnv.")
        self.name = name
        self._chosen_timeout = _chosen_timeout()
        self._slowest_answer = 0.0
        their_requests, self._requests = _pipe()
        self._answers, their_answers = _pipe()
        their_lifeline, self._lifeline = _pipe()
        with their_requests, their_answers, their_lifeline:
            channel = [their_requests.fileno(), their_answers.fileno()]
            self._process = subprocess.Popen(
                [*command, *map(str, channel)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[*channel, their_lifeline.fileno(), *shared],
                start_new_session=True,
            )
            _kill_group_on_hangup(their_lifeline, self._process.pid)
        self.pid = self._process.pid
        self._poller = select.poll()
        self._poller.register(self._answers, select.POLLIN)
        self._end = weakref.finalize(self, _end, self._process, self._requests, self._answers, self._lifeline)
        _children.add(self)

    @property
    def is_open(self) -> bool:
        """False once the child has been closed, or has failed."""
        return not self._requests.closed

    def send(self, request: bytes) -> None:
        """Send a request, without waiting for its answer."""
        if not self.is_open:
            raise WorkerError(f"{self.name} has ended. Build the env again.")
        try:
            write_message(self._requests.fileno(), request)
        except BrokenPipeError:
            self._raise_death()

    def has_answer(self) -> bool:
        """Whether ``receive`` would return or raise at once."""
        return bool(self._poller.poll(0))

    def receive(self, is_timed: bool = True) -> bytes:
        """Wait for the next answer. Raises a ``WorkerError`` if the child dies, or if ``is_timed`` and the child hangs."""
        return self._read(read_message, is_timed)

    def skip_past(self, ending: bytes) -> None:
        """Discard incoming bytes until they end in ``ending``. Framing is ignored, since an answer may be half read."""
        tail = b""
        while not tail.endswith(ending):
            tail = tail[-len(ending) :] + self._read(read_some, is_timed=True)

    def _read(self, read: Callable[[int], bytes], is_timed: bool) -> bytes:
        waited = 0.0  # Counted in polls, since the clock also runs while a job is suspended.
        while not self._poller.poll(1000 * _POLL_SECONDS):
            waited += _POLL_SECONDS
            if self._process.poll() is not None:  # The child is dead, but a process that it forked holds the pipe open.
                self._raise_death()
            if is_timed and waited >= self._timeout():
                self._raise_hang(waited)
        if waited > self._slowest_answer:
            self._slowest_answer = waited
        try:
            return read(self._answers.fileno())
        except (EOFError, OSError):
            self._raise_death()

    def _timeout(self) -> float:
        return self._chosen_timeout or max(_DEFAULT_TIMEOUT, _SLOWEST_ANSWERS_IN_TIMEOUT * self._slowest_answer)

    def _raise_death(self) -> NoReturn:
        _wait(self._process, _SECONDS_TO_DIE)  # The pipe closes a moment before the exit code is known.
        self.kill()
        raise WorkerError(f"{self.name} has died with exit code {self._process.returncode}. {EXIT_CODE_HINT}") from None

    def _raise_hang(self, seconds: float) -> NoReturn:
        self._process.send_signal(signal.SIGABRT)  # Python's faulthandler then prints where it hangs.
        _wait(self._process, _SECONDS_TO_DIE)
        self.kill()
        raise WorkerError(
            f"{self.name} has not answered for {seconds:g} s, so it was ended. Its stack is printed above. If the env is only "
            f"slow, set {TIMEOUT_VARIABLE} to more seconds."
        )

    def hang_up(self) -> None:
        """Close the request pipe, so that the child starts to exit."""
        self._requests.close()

    def close(self) -> None:
        """Give the child a few seconds to exit, and then kill its process group."""
        self._end()

    def kill(self) -> None:
        """Kill the child at once, with the processes that it has started."""
        self._process.kill()
        self._end()

    def disown(self) -> None:
        """In a fork of the parent, close the inherited pipes, which would keep the child from noticing the parent's exit."""
        self._end.detach()
        for connection in (self._requests, self._answers, self._lifeline):
            connection.close()


_children: weakref.WeakSet[ChildProcess] = weakref.WeakSet()


def _disown_children() -> None:
    for child in _children:
        child.disown()


if os.name == "posix":
    os.register_at_fork(after_in_child=_disown_children)


def _pipe() -> tuple[Connection, Connection]:
    reading, writing = os.pipe()
    return Connection(reading, writable=False), Connection(writing, readable=False)


def _kill_group_on_hangup(lifeline: Connection, group: int) -> None:
    """Have Linux kill a process group when the pipe's other end closes, even if its code is stuck and holds the GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _end(process: subprocess.Popen[bytes], requests: Connection, *others: Connection) -> None:
    requests.close()
    _wait(process, _SECONDS_TO_CLOSE)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for connection in others:
        connection.close()
