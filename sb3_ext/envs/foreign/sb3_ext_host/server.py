"""The host's main loop, which answers the trainer's requests until the trainer closes the pipe."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .building import BUILDERS, UsersError, build
from .messages import NotPlainError, message_of, pack, unpack
from .simulators import Simulator


def _answer(simulators: dict[int, Simulator], key: int, request: str, packed_args: Any) -> tuple[str, Any]:
    try:
        args = unpack(packed_args)
        if request in BUILDERS:
            simulators[key] = build(request, args)
            return "result", None
        result = getattr(simulators[key], request)(*args)
    except UsersError as error:
        return "mistake", str(error)
    except Exception as error:
        return "raised", [type(error).__name__, traceback.format_exc()]
    return _packed_result(result, args[0] if request == "call" else request)


def _packed_result(result: Any, method: str) -> tuple[str, Any]:
    try:
        return "result", pack(result)
    except NotPlainError as error:
        info_path = f"[{len(result) - 1}]" if method in ("step", "reset") and type(result) is tuple else None
        if info_path is not None and error.path.startswith(info_path):
            error.path = error.path[len(info_path) :]
            return "not plain", error.describe("info")
        return "not plain", error.describe(f"{method}()")
    except RecursionError:
        return "not plain", f"the result of {method}() refers to itself, so it cannot be sent to another Python"


def _close(simulator: Simulator) -> None:
    try:
        simulator.close()
    except Exception:  # Nobody waits for an answer, and the other simulators must still be closed.
        traceback.print_exc()


def serve(requests: Connection, answers: Connection) -> None:
    simulators: dict[int, Simulator] = {}
    with suppress(EOFError, BrokenPipeError):
        answers.send_bytes(b"")
        while True:
            number, key, request, packed_args = pickle.loads(requests.recv_bytes())
            if request != "close":
                answers.send_bytes(message_of(number, *_answer(simulators, key, request, packed_args)))
            elif key in simulators:
                _close(simulators.pop(key))
    for simulator in simulators.values():
        _close(simulator)
