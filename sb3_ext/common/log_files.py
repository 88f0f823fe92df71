"""SB3's logger across a checkpoint: its files go on from where they were, with no row lost or repeated."""

import os
import sys
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import (
    CSVOutputFormat,
    HumanOutputFormat,
    JSONOutputFormat,
    KVWriter,
    Logger,
    TensorBoardOutputFormat,
)
from torch.utils.tensorboard import SummaryWriter

from sb3_ext.common.atomic import write_atomically
from sb3_ext.common.plain_data import is_plain

_FILE_FORMATS: dict[str, Any] = {"csv": CSVOutputFormat, "json": JSONOutputFormat, "log": HumanOutputFormat}


def _describe(output: Any, folder: Path) -> dict[str, Any]:
    if type(output) is HumanOutputFormat and not output.own_file:
        return {"kind": "stdout"}
    if type(output) is TensorBoardOutputFormat:
        return {"kind": "tensorboard", "path": os.path.abspath(output.writer.log_dir)}
    for kind, cls in _FILE_FORMATS.items():
        if type(output) is cls:
            os.fsync(output.file.fileno())
            # Lines, since a CSV file is rewritten when it gains a column. A relative path, so that a run can be copied.
            n_lines = Path(output.file.name).read_bytes().count(b"\n")
            return {"kind": kind, "path": os.path.relpath(output.file.name, folder), "lines": n_lines}
    return {"kind": "other", "name": type(output).__name__}


def logger_state(logger: Logger, folder: Path) -> dict[str, Any]:
    """Where ``logger`` writes, seen from ``folder``, and the values that it has not written yet."""
    pending = {
        key: (value, logger.name_to_count.get(key, 0), logger.name_to_excluded[key])
        for key, value in logger.name_to_value.items()
        if is_plain(value)
    }
    return {"outputs": [_describe(output, folder) for output in logger.output_formats], "pending": pending}


def set_pending_values(logger: Logger, state: dict[str, Any]) -> None:
    """Give ``logger`` back the values of a ``logger_state`` that it had not written."""
    for key, (value, count, excluded) in state["pending"].items():
        logger.name_to_value[key], logger.name_to_count[key], logger.name_to_excluded[key] = value, count, excluded


def _reopen_file(output: dict[str, Any], folder: Path) -> KVWriter:
    path = Path(os.path.normpath(folder / output["path"]))
    lines = path.read_bytes().splitlines(keepends=True)[: output["lines"]] if path.exists() else []
    if len(lines) < output["lines"]:
        warnings.warn(
            f"{path} has lost rows from before the checkpoint. Do not configure a logger before resuming.", stacklevel=1
        )
    write_atomically(path, b"".join(lines))
    writer = _FILE_FORMATS[output["kind"]](os.devnull)  # SB3's writers empty the file that they open.
    writer.file.close()
    writer.file = path.open("r+")
    writer.file.seek(0, os.SEEK_END)
    if output["kind"] == "csv" and lines:
        writer.keys = lines[0].decode(writer.file.encoding).rstrip("\r\n").split(",")
    return writer


def _reopen_tensorboard(path: str, timesteps: int) -> KVWriter:
    output = TensorBoardOutputFormat.__new__(TensorBoardOutputFormat)
    # This tells TensorBoard to forget what the interrupted run logged after the checkpoint.
    output.writer, output._is_closed = SummaryWriter(path, purge_step=timesteps + 1), False
    return output


def reopen_logger(state: dict[str, Any], folder: Path, timesteps: int, to_console: bool | None) -> Logger:
    """A logger that goes on from a ``logger_state``, taken after ``timesteps``.

    :param to_console: Whether to print as well, or ``None`` to do as before.
    """
    outputs: list[KVWriter] = []
    directory = str(folder)
    if any(output["kind"] == "stdout" for output in state["outputs"]) if to_console is None else to_console:
        outputs.append(HumanOutputFormat(sys.stdout))
    for output in state["outputs"]:
        if output["kind"] in _FILE_FORMATS:
            outputs.append(_reopen_file(output, folder))
        elif output["kind"] == "tensorboard":
            outputs.append(_reopen_tensorboard(directory := output["path"], timesteps))
        elif output["kind"] == "other":
            warnings.warn(f"The logger's {output['name']} cannot be reopened. Add it again from a callback.", stacklevel=1)
    return Logger(directory, outputs)
