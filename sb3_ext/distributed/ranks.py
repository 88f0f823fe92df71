"""The processes of a ``torchrun`` job. They send each other pickles, so they must trust each other and their network."""

import atexit
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from sb3_ext.core.errors import InputError, RankError

if TYPE_CHECKING:
    import torch as th

TIMEOUT_VARIABLE = "SB3_EXT_RANK_TIMEOUT"
_DEFAULT_TIMEOUT = 600.0


def is_launched() -> bool:
    """Whether ``torchrun``, or a launcher that sets the same environment variables, started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def _timeout() -> timedelta:
    try:
        timeout = timedelta(seconds=float(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)))
        if timeout > timedelta(0):
            return timeout
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {os.environ[TIMEOUT_VARIABLE]!r}.")


@contextmanager
def _as_rank_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = re.sub(r"^\[.*?\] ", "", str(error).splitlines()[0]).partition(". ")[0]
        raise RankError(
            f"Another rank has died, or has not answered within {_timeout().total_seconds():g} s ({cause}). Its own output "
            f"may say why. If a rollout or an evaluation takes longer than that, raise {TIMEOUT_VARIABLE}."
        ) from None


class Ranks:
    """The default process group of ``torch.distributed``. Rank 0 is the leader.

    Every rank must make the same collective calls, in the same order.
    """

    are_observers = False
    """Whether the other ranks only run envs for the leader, and so take no part in training."""

    def __init__(self) -> None:
        self.rank = _torch_distributed().get_rank()
        self.size = _torch_distributed().get_world_size()
        self.is_leader = self.rank == 0

    def all_reduce(self, tensor: "th.Tensor") -> None:
        """Replace ``tensor`` by its sum over the ranks, which is the same on each to the last bit."""
        with _as_rank_errors():
            _torch_distributed().all_reduce(tensor)

    def gather(self, own: Any) -> list[Any]:
        """All-gather: every rank's ``own``, in rank order."""
        values: list[Any] = [None] * self.size
        with _as_rank_errors():
            _torch_distributed().all_gather_object(values, own)
        return values

    def gather_at_leader(self, own: Any) -> list[Any] | None:
        """Like ``gather``, but only the leader receives the list, and the other ranks get ``None``. For large values."""
        values: list[Any] | None = [None] * self.size if self.is_leader else None
        with _as_rank_errors():
            _torch_distributed().gather_object(own, values)
        return values

    def broadcast(self, own: Any) -> Any:
        """The leader's ``own``, on every rank."""
        holder = [own]
        with _as_rank_errors():
            _torch_distributed().broadcast_object_list(holder)
        return holder[0]

    def broadcast_bytes(self, own: bytes, device: "th.device") -> bytes:
        """Like ``broadcast``, for megabytes of data, which torch is slow to send as a pickle.

        :param device: A device whose tensors the process group can send.
        """
        import torch as th

        size = self.broadcast(len(own))
        data = th.frombuffer(bytearray(own if self.is_leader else size), dtype=th.uint8).to(device)
        self.broadcast_tensors([data])
        return data.cpu().numpy().tobytes()

    def broadcast_tensors(self, tensors: Sequence["th.Tensor"]) -> None:
        """Overwrite ``tensors`` in place with the leader's."""
        with _as_rank_errors():
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                _torch_distributed().broadcast(dense, 0)
                tensor.detach().copy_(dense)

    def send(self, value: Any, rank: int) -> None:
        """Send ``value`` to ``rank``, which must call ``receive``."""
        with _as_rank_errors():
            _torch_distributed().send_object_list([value], rank)

    def receive(self, rank: int) -> Any:
        """Wait for the next value that ``rank`` sends."""
        holder = [None]
        with _as_rank_errors():
            _torch_distributed().recv_object_list(holder, rank)
        return holder[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises ``InputError`` or ``FileNotFoundError`` on any rank, raise on all, so that none hangs."""
        mistake = None
        try:
            yield
        except (InputError, FileNotFoundError) as error:
            mistake = error
        messages = self.gather(mistake and str(mistake))
        if mistake is not None:
            raise mistake
        for rank, message in enumerate(messages):
            if message is not None:
                raise InputError(f"On rank {rank}: {message}")

    def check_alike(self, description: Mapping[str, Any]) -> None:
        """Raise ``InputError`` on every rank if any rank's ``description`` differs from the leader's."""
        first, *others = self.gather(dict(description))
        for rank, own in enumerate(others, 1):
            keys = [key for key in first | own if first.get(key) != own.get(key)]
            changes = [f"{key} is {first.get(key)!r} on rank 0 and {own.get(key)!r} on rank {rank}" for key in keys]
            if changes:
                raise InputError(f"The ranks differ: {'; '.join(changes)}. Start them all alike.")


def ranks_of(model: object) -> Ranks | None:
    """The ranks that train ``model``, or ``None`` if it trains alone. Stock SB3 models are accepted too."""
    return getattr(model, "_ranks", None)


def is_leader(model: object) -> bool:
    """Whether this process writes the model's files."""
    ranks = ranks_of(model)
    return ranks is None or ranks.is_leader


@cache
def _torch_distributed() -> Any:
    import torch.distributed  # Imported late, since the command line imports this module even for --help.

    return torch.distributed


def joined_ranks() -> Ranks | None:
    """The job's ranks, or ``None`` for a process that is alone. A process group that the user has made is used as it is."""
    distributed = _torch_distributed()
    if not distributed.is_available() or Ranks.are_observers:
        return None
    if not distributed.is_initialized():
        if not is_launched() or int(os.environ["WORLD_SIZE"]) == 1:
            return None
        try:
            _start_group(distributed)
        except RuntimeError as error:
            raise RankError(
                f"The ranks could not connect within {_timeout().total_seconds():g} s: {str(error).splitlines()[0]}. "
                "Check that all have started, and the addresses and GLOO_SOCKET_IFNAME."
            ) from None
    return Ranks() if distributed.get_world_size() > 1 else None


def _start_group(distributed: Any) -> None:
    import torch as th

    n_gpus = th.cuda.device_count()  # Counting does not start CUDA.
    store, rank, size = next(distributed.rendezvous("env://", timeout=_timeout()))
    store.set_timeout(_timeout())
    store = distributed.PrefixStore(f"sb3_ext/{_agree_on_attempt(store, rank, size)}", store)
    # NCCL needs a GPU for each rank. If ranks share a GPU, gloo carries the CUDA tensors too.
    store.set(f"gpu/{rank}", str(distributed.is_nccl_available() and n_gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    has_own_gpus = all(store.get(f"gpu/{each}") == b"True" for each in range(size))
    backend = "cpu:gloo,cuda:nccl" if has_own_gpus else "gloo"
    distributed.init_process_group(backend, timeout=_timeout(), world_size=size, rank=rank, store=store)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def _agree_on_attempt(store: Any, rank: int, size: int) -> str:
    """Agree with the other ranks on a key prefix that no earlier start of the job has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and its hosts need not count restarts alike.
    """
    name = secrets.token_hex(8)
    if rank > 0:
        store.set(f"sb3_ext/asks/{rank}", name)
        attempt = store.get(f"sb3_ext/answer/{name}").decode()
        store.add(f"sb3_ext/{attempt}/joined", 1)
        return attempt
    deadline = time.monotonic() + _timeout().total_seconds()
    while (n_joined := store.add(f"sb3_ext/{name}/joined", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {n_joined} of {size} ranks have started")
        for other in range(1, size):
            if store.check([f"sb3_ext/asks/{other}"]):
                store.set(f"sb3_ext/answer/{store.get(f'sb3_ext/asks/{other}').decode()}", name)
        time.sleep(0.02)
    return name
