"""A run under ``torchrun``: checking that the ranks agree, and finding the run's folder again after a restart."""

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
from sb3_ext.zoo.run_folder import MACHINE_SETTINGS, RunFolder, RunSettings, runs_of
from sb3_ext.zoo.run_trust import check_may_start


def check_can_share(settings: RunSettings) -> None:
    """Refuse an algorithm that cannot train data-parallel, since each rank would train its own copy."""
    check_may_start(settings)
    import_packages(settings.gym_packages, settings.env_python)
    algorithm = algorithm_class(settings.algo, stock=settings.stock)
    if settings.vec_env != "remote" and "distributed" not in getattr(algorithm, "_option_names", ()):
        name = f"SB3's {algorithm.__name__}" if settings.stock else algorithm.__name__
        raise InputError(
            f"{name} cannot train data-parallel. Pass --vec-env remote, so that it learns on rank 0 from envs on the others."
        )


def job_names(ranks: Ranks | None) -> set[str]:
    """Identifiers that survive a restart of the job: each host's launcher process, and the job's ``--rdzv-id``."""
    launcher = psutil.Process().parent()
    # Torchrun may have started a wrapper script, which then started this process.
    while launcher is not None and "TORCHELASTIC_RUN_ID" in _environment_of(launcher):
        launcher = launcher.parent()
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    own: set[str] = set()
    if launcher is not None and run_id is not None:
        own.add(f"launcher {socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}")
        if run_id != "none":  # Torchrun's default, which unrelated jobs share.
            own.add(f"id {run_id!r}")
    return own if ranks is None else set().union(*ranks.gather(own))


def _environment_of(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _attempt() -> str:
    return f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"


def mark(folder: RunFolder, command: str, names: set[str]) -> None:
    """Record in ``folder`` that this job trains there, so that ``run_of_job`` finds it after a restart."""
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
        # A finished run is this job's only if torchrun restarted it, as when a rank died just after the end.
        # Otherwise the user has repeated the command, and gets a new run.
        is_restart = any(name.startswith("launcher") for name in shared) and _attempt() not in marked
        if is_restart or (shared and not RunFolder.open(path).is_finished()):
            return path
    return None


def describe_command(settings: RunSettings, written_config: dict[str, Any]) -> dict[str, Any]:
    """The flags and config values that must be the same on every rank."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in asdict(settings).items() if name not in MACHINE_SETTINGS}
    return flags | written_config
