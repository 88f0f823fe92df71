"""Running a function on several ranks, each a new process on loopback."""

import atexit
import os
import pickle
import secrets
import socket
import traceback
import warnings
from multiprocessing import connection, get_context

import cloudpickle
import torch as th


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_rank(pipe, function, arguments, rank, size, store, folder, timeout):
    os.chdir(folder)
    th.set_num_threads(1)
    # What torchrun sets. The store is a file, so that nothing listens but gloo on loopback.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    os.environ["SB3_EXT_RANK_TIMEOUT"] = str(timeout)
    th.distributed.rendezvous = lambda *_, **__: iter([(th.distributed.FileStore(store, -1), rank, size)])
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            result = function(rank, *arguments)
        pipe.send_bytes(cloudpickle.dumps((result, [str(each.message) for each in caught if each.category is UserWarning])))
    except SystemExit:
        pipe.send_bytes(cloudpickle.dumps((None, [])))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        pipe.send_bytes(cloudpickle.dumps((error, [])))
    finally:
        atexit._run_exitfuncs()  # A process of multiprocessing would skip them.


class Results(list):
    """Each rank's result, or its exception, or its exit code if it died. ``warnings`` has each one's too."""

    warnings: list

    def checked(self):
        for result in self:
            if isinstance(result, BaseException):
                raise result
        return self


def on_ranks(size, folder, function, *arguments, timeout=120):
    context, store, started = get_context("forkserver"), str(folder / f"store-{secrets.token_hex(4)}"), []
    for rank in range(size):
        own, other = context.Pipe()
        process = context.Process(target=_run_rank, args=(other, function, arguments, rank, size, store, folder, timeout))
        process.start()
        other.close()
        started.append((process, own))
    results = Results()
    results.warnings = []
    try:
        for process, pipe in started:
            assert connection.wait([pipe], 240), "A rank hangs."
            try:
                result, caught = pickle.loads(pipe.recv_bytes())
            except EOFError:
                process.join()
                result, caught = process.exitcode, []
            results.append(result)
            results.warnings.append(caught)
    finally:
        for process, _ in started:
            process.join(0 if len(results) < size else 10)
            process.kill()
    return results
