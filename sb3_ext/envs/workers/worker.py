"""The program of an env worker. It answers each call with a pickle of its result, its failure and its warnings."""

import os
import pickle
import select
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.envs.global_generators import global_generators_state, seed_global_generators
from sb3_ext.envs.vec.infos import Info
from sb3_ext.envs.vec.shard import EnvShard
from sb3_ext.envs.vec.stepping import Steps, unsendable_info_error
from sb3_ext.envs.workers.messages import ECHO, dump_steps, dumps, is_pickle, load_actions
from sb3_ext.envs.workers.registry import adopt_registry
from sb3_ext.envs.workers.shared_memory import Layout, SharedBatches
from sb3_ext.system.framing import read_message, write_message
from sb3_ext.system.processes import leave_signals_to_parent
from sb3_ext.system.spinning import Spinner


class _WorkerShard(EnvShard):
    """A worker's shard. It has no envs until ``build``, and warns if they draw from the global generators."""

    def __init__(self) -> None:
        super().__init__([])
        self.shared: SharedBatches | None = None
        self._generators: bytes | None = None
        self._n_steps = 0

    def build(self, registry: list[bytes], pickled_env_fns: bytes) -> None:
        adopt_registry(registry)
        try:
            env_fns = pickle.loads(pickled_env_fns)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"An env worker cannot import the env ({error}). Put it in a module on sys.path, or use one worker."
            ) from None
        self._generators = global_generators_state()
        super().__init__(env_fns)

    def share(self, file: int, layout: Layout, own_envs: slice) -> None:
        self.shared = SharedBatches(file, layout)
        self.observations = self.shared.rows(own_envs)
        os.close(file)

    def reset(self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]]) -> list[Info]:
        if seeds[0] is not None:
            self._check_generators()
            seed_global_generators(seeds[0])
            self._generators = self._generators and global_generators_state()
        return super().reset(seeds, options)

    def step(self, actions: Any) -> Steps:
        steps = super().step(actions)
        self._n_steps += 1
        if self._n_steps.bit_count() == 1:  # Only at powers of two, since the check costs as much as a step.
            self._check_generators()
        return steps

    def _check_generators(self) -> None:
        if self._generators is not None and self._generators != global_generators_state():
            self._generators = None
            warnings.warn(
                "The env draws from the global generator of `random` or `np.random`. Each env worker has its own, so results "
                "depend on their number, and a run does not resume exactly. Draw from the env's np_random instead.",
                stacklevel=1,
            )


def _pickled_answer(name: str, result: Any, caught: list[tuple[str, type[Warning]]]) -> bytes:
    try:
        if name == "step" and not caught:
            with suppress(RecursionError):
                return dump_steps(result)
        return dumps((result, None, caught))
    except Exception as error:  # An object's own __reduce__ may raise anything.
        infos: list[Info] = []
        if name == "step":
            infos = result.infos + result.reset_infos
        elif name == "reset":
            infos = result
        raise unsendable_info_error(infos, dumps) or InputError(
            f"An env worker cannot send what an env returned ({error}). Ask the env for plain data."
        ) from None


def _answer(shard: _WorkerShard, request: bytes, caught: list[tuple[str, type[Warning]]]) -> bytes:
    if request.startswith(ECHO):
        return request
    try:
        name, args = pickle.loads(request) if is_pickle(request) else ("step", (load_actions(request),))
        return _pickled_answer(name, getattr(shard, name)(*args), caught)
    except InputError as error:
        return dumps((None, InputError(str(error)), caught))
    except (Exception, SystemExit):
        return dumps((None, WorkerError(f"An env failed in its worker process:\n\n{traceback.format_exc()}"), caught))


def serve(requests: int, answers: int) -> None:
    """Answer the trainer's calls until it closes the pipe. The arguments are the descriptors of the two pipes."""
    leave_signals_to_parent()
    for file in (requests, answers):
        os.set_inheritable(file, False)
    caught: list[tuple[str, type[Warning]]] = []
    warnings.showwarning = lambda message, category, *_, **__: caught.append((str(message), category))
    shard = _WorkerShard()
    spinner = Spinner()
    poller = select.poll()
    poller.register(requests, select.POLLIN)

    def is_spin_over() -> bool:
        return shard.shared is None or not shard.shared.is_step_near or bool(poller.poll(0))

    with suppress(EOFError, BrokenPipeError):
        while True:
            write_message(answers, _answer(shard, read_message(requests), caught))
            caught.clear()
            spinner.spin_until(is_spin_over)
    shard.close()
