"""Which GPU each rank of a job takes. A host is a machine, or a set of visible GPUs on one."""

import os
import socket
import warnings

from sb3_ext.core.errors import InputError
from sb3_ext.distributed.ranks import Ranks


def _count_gpus() -> int:
    import torch as th  # Imported late, since the command line imports this module even for --help.

    return th.cuda.device_count()


def select_gpu(index: int | None) -> None:
    """Make ``"cuda"`` mean GPU ``index``. With ``None``, choose the GPU from ``LOCAL_RANK``, if that is set."""
    import torch as th

    if index is None and "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"]) % _count_gpus()
    if index is not None:
        th.cuda.set_device(index)


def _choices_on_this_host(ranks: Ranks, choice: object) -> tuple[list[object], list[list[object]]]:
    """All-gather ``choice``. Return this host's choices, and a list of the choices on each host with several GPUs."""
    host = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), _count_gpus()
    by_host: dict[tuple[str, str | None, int], list[object]] = {}
    for their_host, their_choice in ranks.gather((host, choice)):
        by_host.setdefault(their_host, []).append(their_choice)
    return by_host[host], [choices for (_, _, n_gpus), choices in by_host.items() if n_gpus > 1]


def _share_one_gpu(choices: list[object]) -> bool:
    return len(choices) > 1 and len(set(choices)) == 1


def spread_device(ranks: Ranks, device: str) -> str:
    """This rank's device, given the ``device`` from the command line that all ranks share.

    If all ranks of a host with several GPUs name the same one, they take consecutive GPUs from that index on.
    """
    choices, _ = _choices_on_this_host(ranks, device)
    kind, _, index = device.partition(":")
    if kind != "cuda" or not index.isdigit() or not _share_one_gpu(choices) or _count_gpus() < 2:
        return device
    if ranks.is_leader:
        warnings.warn(f"With --device {device}, a host's ranks take that GPU and those after it, one each.", stacklevel=1)
    return f"cuda:{(int(index) + int(os.environ.get('LOCAL_RANK', 0))) % _count_gpus()}"


def check_gpus_are_spread(ranks: Ranks, index: int) -> None:
    """Refuse, on every rank, a job in which all ranks of a host are on one GPU while it has others."""
    _, hosts = _choices_on_this_host(ranks, index)
    choices = next(filter(_share_one_gpu, hosts), None)
    if choices is not None:
        raise InputError(
            f"{len(choices)} ranks are all on cuda:{choices[0]}, although their host has more GPUs. Pass device='cuda', "
            "which gives each its own. To share one on purpose, hide the others with CUDA_VISIBLE_DEVICES."
        )
