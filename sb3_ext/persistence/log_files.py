"""Saving and reopening SB3's logger, so that its files continue from a checkpoint with no row lost or repeated."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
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

from sb3_ext.core.plain_data import is_plain
from sb3_ext.core.trust import UntrustedFileError, is_safe_mode
from sb3_ext.system.atomic import write_atomically
from sb3_ext.system.disk import warning_if_unwritten
from sb3_ext.system.log_file import LogFile

_FILE_FORMATS: dict[str, Any] = {"csv": CSVOutputFormat, "json": JSONOutputFormat, "log": HumanOutputFormat}


def outlast_full_disk(logger: Logger) -> None:
    """Keep a failure to write any of the logger's outputs from ending the run."""
    for output in logger.output_formats:
        file = getattr(output, "file", None)
        if isinstance(file, LogFile) or "write" in vars(output):
            continue
        has_own_file = type(output) in _FILE_FORMATS.values() and getattr(output, "own_file", True)
        if file is not None and has_own_file and not file.closed:
            output.file = LogFile(file)  # type: ignore[attr-defined]
        elif type(output) in (TensorBoardOutputFormat, HumanOutputFormat):
            what = "TensorBoard's log" if file is None else "The console's output"
            output.write = partial(_call_or_warn, what, output.write)  # type: ignore[method-assign]
            output.close = partial(_call_or_warn, what, output.close)  # type: ignore[method-assign]


def _call_or_warn(what: str, method: Callable[..., None], *args: object, **kwargs: object) -> None:
    with warning_if_unwritten(what):
        method(*args, **kwargs)


def _location(path: str, folder: Path) -> dict[str, str]:
    original = os.path.abspath(path)
    try:
        return {"path": os.path.relpath(path, folder), "original": original}
    except ValueError:  # On Windows no relative path leads to another drive.
        return {"path": original, "original": original}


def _describe(output: Any, folder: Path) -> dict[str, Any]:
    if type(output) is HumanOutputFormat and not output.own_file:
        return {"kind": "stdout"}
    if type(output) is TensorBoardOutputFormat:
        return {"kind": "tensorboard", **_location(output.writer.log_dir, folder)}
    for kind, cls in _FILE_FORMATS.items():
        if type(output) is cls and os.path.isfile(output.file.name):
            if isinstance(output.file, LogFile):
                output.file.sync()
            # Lines, not bytes: a CSV file is rewritten when it gains a column.
            n_lines = Path(output.file.name).read_bytes().count(b"\n")
            return {"kind": kind, "lines": n_lines, **_location(output.file.name, folder)}
    return {"kind": "other", "name": type(output).__name__}


def logger_state(logger: Logger, folder: Path) -> dict[str, Any]:
    """The outputs of ``logger``, with paths relative to ``folder``, and the values that it has not dumped yet."""
    pending = {
        key: (value, logger.name_to_count.get(key, 0), logger.name_to_excluded[key])
        for key, value in logger.name_to_value.items()
        if is_plain(value)
    }
    outputs = [_describe(output, folder) for output in logger.output_formats if not hasattr(output, "_reopens_itself")]
    # Without files, SB3's logger has a temporary folder that is not worth storing in a checkpoint.
    has_files = any("path" in output for output in outputs)
    locations = {"folder": os.path.abspath(folder), "dir": _location(str(logger.dir or folder), folder)} if has_files else {}
    return {"outputs": outputs, "pending": pending, **locations}


def set_pending_values(logger: Logger, state: dict[str, Any]) -> None:
    """Restore the values of a ``logger_state`` that had not been dumped yet."""
    for key, (value, count, excluded) in state["pending"].items():
        logger.name_to_value[key] = value
        logger.name_to_count[key] = count
        logger.name_to_excluded[key] = excluded


def _source_and_target(location: dict[str, Any], state: dict[str, Any], folder: Path) -> tuple[Path, Path]:
    """A log's current path, and the path at which it continues.

    A log that moved with its checkpoints continues where it is. One that stayed behind is copied into ``folder``.
    """
    path = Path(os.path.normpath(folder.absolute() / location["path"]))
    has_moved = os.path.abspath(folder) != state["folder"]
    if has_moved and (str(path) == location["original"] or not path.exists()):
        source = Path(location["original"])
        target = folder / path.name
    else:
        source = target = path
    # An untrusted checkpoint must not make us copy or truncate a file outside its folder.
    if is_safe_mode() and not source.resolve().is_relative_to(folder.resolve()):
        return folder / path.name, folder / path.name
    return source, target


def _reopen_file(output: dict[str, Any], source: Path, path: Path) -> KVWriter:
    if is_safe_mode() and (path.is_symlink() or path.suffix not in (".csv", ".json", ".txt")):
        raise UntrustedFileError("The checkpoint", [f"a log in {path}"])
    lines = source.read_bytes().splitlines(keepends=True)[: output["lines"]] if source.exists() else []
    if len(lines) < output["lines"]:
        warnings.warn(
            f"{source} has lost rows from before the checkpoint. Do not configure a logger before resuming.", stacklevel=1
        )
    write_atomically(path, b"".join(lines))
    writer = _FILE_FORMATS[output["kind"]](os.devnull)  # SB3's writers empty the file that they open.
    writer.file.close()
    writer.file = path.open("r+")
    writer.file.seek(0, os.SEEK_END)
    if output["kind"] == "csv" and lines:
        writer.keys = lines[0].decode(writer.file.encoding, "replace").rstrip("\r\n").split(",")
    return writer


def _reopen_tensorboard(path: str, timesteps: int) -> KVWriter:
    output = TensorBoardOutputFormat.__new__(TensorBoardOutputFormat)
    # This tells TensorBoard to forget what the interrupted run logged after the checkpoint.
    output.writer = SummaryWriter(path, purge_step=timesteps + 1)
    output._is_closed = False
    return output


def reopen_logger(state: dict[str, Any], folder: Path, timesteps: int, to_console: bool | None) -> Logger:
    """A logger that continues from a ``logger_state``, taken after ``timesteps``.

    :param to_console: Whether to print as well, or ``None`` to do as the saved logger did.
    """
    outputs: list[KVWriter] = []
    if to_console is None:
        to_console = any(output["kind"] == "stdout" for output in state["outputs"])
    if to_console:
        outputs.append(HumanOutputFormat(sys.stdout))
    for output in state["outputs"]:
        if output["kind"] in _FILE_FORMATS:
            outputs.append(_reopen_file(output, *_source_and_target(output, state, folder)))
        elif output["kind"] == "tensorboard":
            outputs.append(_reopen_tensorboard(str(_source_and_target(output, state, folder)[1]), timesteps))
        elif output["kind"] == "other":
            warnings.warn(f"The logger's {output['name']} cannot be reopened. Add it again from a callback.", stacklevel=1)
    return Logger(str(_source_and_target(state["dir"], state, folder)[1] if "dir" in state else folder), outputs)
