"""The script that another Python runs to host simulators. It must run on Python 3.7, and so must ``sb3_ext_host``."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from importlib import import_module
from multiprocessing.connection import Connection


def _main() -> None:
    try:
        import_module("numpy")
    except ImportError as error:
        Connection(int(sys.argv[-1])).send_bytes(str(error).encode())  # The first message is empty if all is well.
        sys.exit(1)
    faulthandler.enable()
    # The trainer needs its envs until it has saved. Unlike SIG_IGN, a handler is not inherited by a simulator's subprocesses.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    os.dup2(2, 1)  # Simulators print, also from C, and the trainer's output may be JSON.
    sys.stdout = sys.stderr
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path.insert(0, own_folder)  # PYTHONSAFEPATH would have left it out.
    server = import_module("sb3_ext_host.server")
    sys.path[:] = [*(folder for folder in sys.path if os.path.realpath(folder) != own_folder), os.getcwd()]
    reading, writing = map(int, sys.argv[-2:])
    del sys.argv[1:]  # Some simulators parse the command line.
    for descriptor in (reading, writing):
        os.set_inheritable(descriptor, False)
    server.serve(Connection(reading, writable=False), Connection(writing, readable=False))


if __name__ == "__main__":
    _main()
