"""A run under ``torchrun``: what the ranks do, and which folder a restart goes on in."""

import os
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from sb3_ext.core.errors import InputError
from sb3_ext.core.registry import algorithm_class
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.envs.catalog import import_packages
from sb3_ext.system.atomic import write_atomically
from sb3_ext.zoo.run_folder import RunFolder, RunSettings, runs_of
from sb3_ext.zoo.run_trust import check_may_start


def check_can_share(settings: RunSettings) -> None:
    """Refuse an algorithm whose ranks would each train a copy."""
    check_may_start(settings)
    import_packages(settings.gym_packages, settings.env_python)
    algorithm = algorithm_class(settings.algo, stock=settings.stock)
    if settings.vec_env != "remote" and "distributed" not in getattr(algorithm, "_option_names", ()):
        name = f"SB3's {algorithm.__name__}" if settings.stock else algorithm.__name__
        raise InputError(
            f"{name} cannot train data-parallel. Pass --vec-env remote, so that it learns on rank 0 from envs on the others."
        )


def job_names(ranks: Ranks | None) -> set[str]:
    """What a restart has in common with the attempt before it: a host's launcher, or the job's ``--rdzv-id``."""
    launcher = psutil.Process().parent()
    while launcher is not None and "TORCHELASTIC_RUN_ID" in _environment_of(launcher):  # A script may stand between.
        launcher = launcher.parent()
    own = set()
    if launcher is not None and (run_id := os.environ.get("TORCHELASTIC_RUN_ID")) is not None:
        own = {f"launcher {socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}", f"id {run_id!r}"} - {
            "id 'none'"
        }
    return own if ranks is None else set().union(*ranks.gather(own))


def _environment_of(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _attempt() -> str:
    return f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"


def mark(folder: RunFolder, command: str, names: set[str]) -> None:
    """Say that this job trains in ``folder``."""
    if names:
        write_atomically(folder.job_mark, "\n".join([ascii(command), _attempt(), *sorted(names), ""]).encode())


def run_of_job(log_folder: Path, settings: RunSettings, command: str, names: set[str]) -> Path | None:
    """The run that an earlier attempt of this job began with this command, if any."""
    for path in reversed(runs_of(log_folder, settings.algo, settings.env)):
        file = RunFolder(path, settings).job_mark
        if not file.exists():
            continue
        marked_command, *marked = file.read_text(errors="replace").splitlines() or [""]
        shared = names.intersection(marked) if marked_command == ascii(command) else set()
        # A finished run is this job's only if a rank died just after the end. Otherwise the command is run once more.
        is_restart = any(name.startswith("launcher") for name in shared) and _attempt() not in marked
        if is_restart or (shared and not RunFolder.open(path).is_finished()):
            return path
    return None


def describe_command(settings: RunSettings, written_config: dict[str, Any]) -> dict[str, Any]:
    """What must be the same on every rank."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in asdict(settings).items()}
    return {
        name: value
        for name, value in flags.items()
        if name not in ("--device", "--num-threads", "--env-workers", "--env-python")
    } | written_config
