"""Naming a process in a file or a database, so that others can tell later whether it still lives."""

import os
import socket
from pathlib import Path
from typing import TypedDict

import psutil

_START_TIME_DRIFT = 10.0
"""Seconds. The system computes a process's start from the clock, which may have been set since."""


class ProcessIdentity(TypedDict):
    """Identifies a process. The start time is included because the system reuses process ids."""

    machine: str
    pid: int
    started: float


def _this_machine() -> str:
    namespace = Path("/proc/self/ns/pid")  # Containers may share a host's name, but not its process ids.
    return socket.gethostname() + (f" {os.readlink(namespace)}" if namespace.is_symlink() else "")


def this_process() -> ProcessIdentity:
    """The caller's identity."""
    return {"machine": _this_machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}


def is_alive(identity: ProcessIdentity) -> bool | None:
    """Whether the process still runs, or ``None`` if it is on another machine."""
    if identity["machine"] != _this_machine():
        return None
    try:
        process = psutil.Process(identity["pid"])
        is_same = abs(process.create_time() - identity["started"]) <= _START_TIME_DRIFT
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
