"""Monitor files that a resumed run continues, with no row lost or repeated."""

import csv
import os
import time
import warnings
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor, ResultsWriter

from sb3_ext.envs.carried_state import layers_of
from sb3_ext.system.log_file import LogFile

if TYPE_CHECKING:  # Its package imports torch, which env workers do without.
    from stable_baselines3.common.vec_env import VecMonitor


class PatientMonitor(Monitor):
    """A ``Monitor`` that overwrites an existing file only at the first reset, so that ``resume`` can still continue it."""

    def __init__(self, env: gym.Env, filename: str | None = None, override_existing: bool = True, **kwargs: Any) -> None:
        is_taken = filename is not None and os.path.isfile(filename)
        super().__init__(env, filename, override_existing=override_existing and not is_taken, **kwargs)
        self.file_to_overwrite = filename if is_taken and override_existing else None
        log_file_of(self)

    def claim_file(self) -> None:
        """Overwrite the existing file now, unless ``resume`` is continuing it."""
        if self.file_to_overwrite is not None and self.results_writer is not None:
            self.results_writer.close()
            header: dict[str, Any] = {"t_start": self.t_start, "env_id": str(self.env.spec and self.env.spec.id)}
            self.results_writer = ResultsWriter(self.file_to_overwrite, header, self.reset_keywords + self.info_keywords)
            self.file_to_overwrite = None
            log_file_of(self)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.claim_file()
        return super().reset(**kwargs)


def monitor_path(folder: str | None, index: int) -> str | None:
    """The path of the Monitor file of env ``index``, or ``None`` if there is no folder."""
    return None if folder is None else os.path.join(folder, f"{index}.{Monitor.EXT}")


def log_file_of(monitor: "Monitor | VecMonitor") -> LogFile | None:
    """The monitor's open file, if any. The first call replaces it with a ``LogFile``, which survives a full disk."""
    writer = monitor.results_writer
    if writer is None or writer.file_handler.closed:
        return None
    file: object = writer.file_handler
    if not isinstance(file, LogFile):
        file = LogFile(writer.file_handler)
        writer.file_handler = file  # type: ignore[assignment]
        writer.logger = csv.DictWriter(file, writer.logger.fieldnames)
    return file


def write_episode(env: gym.Env, episode: dict[str, Any]) -> None:
    """Add an episode that was played elsewhere to the file of the env's Monitor, on that Monitor's clock."""
    for monitor in (layer for layer in layers_of(env) if isinstance(layer, Monitor)):
        episode["t"] = round(time.time() - monitor.t_start, 6)
        writer = monitor.results_writer
        if writer is not None:
            writer.write_row({key: episode.get(key, "") for key in writer.logger.fieldnames})


def monitor_state(monitor: "Monitor | VecMonitor") -> dict[str, Any]:
    """The monitor's clock, and the size of its file, which is flushed to the disk."""
    size = None
    file = log_file_of(monitor)
    if file is not None:
        file.sync()
        size = os.fstat(file.fileno()).st_size
    return {"seconds": time.time() - monitor.t_start, "file_size": size}


def set_monitor_state(monitor: "Monitor | VecMonitor", state: dict[str, Any]) -> None:
    """Rewind the monitor's clock to a ``monitor_state``, and drop the rows that were written after it."""
    monitor.t_start = time.time() - state["seconds"]
    if isinstance(monitor, PatientMonitor):
        monitor.file_to_overwrite = None
    file = log_file_of(monitor)
    if file is None or state["file_size"] is None:
        return
    if os.fstat(file.fileno()).st_size < state["file_size"]:
        warnings.warn(
            f"{file.name} has lost rows from before the checkpoint. SB3's Monitor empties its file when it is built; "
            "sb3_ext.make_vec_env keeps it.",
            stacklevel=1,
        )
        return
    file.truncate(state["file_size"])
