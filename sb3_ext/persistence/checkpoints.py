"""Checkpoint files under SB3's names, and finding the newest one that is whole."""

import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import filelock

from sb3_ext.core.errors import InputError
from sb3_ext.persistence.model_file import DamagedFileError, ModelFile
from sb3_ext.persistence.replay_files import BlockedBuffer

_NAME = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+)_steps\.zip")


def checkpoint_path(folder: Path, prefix: str, steps: int) -> Path:
    """Where the checkpoint after ``steps`` goes."""
    return folder / f"{prefix}_{steps}_steps.zip"


def companion_path(checkpoint: Path, kind: str) -> Path:
    """Where a checkpoint's ``replay_buffer`` or ``vecnormalize`` pickle goes."""
    return checkpoint.with_name(re.sub(r"(_\d+_steps)?\.zip$", rf"_{kind}\1.pkl", checkpoint.name))


def prefix_of(checkpoint: Path) -> str:
    """The ``name_prefix`` that a checkpoint was saved with."""
    return match["prefix"] if (match := _NAME.fullmatch(checkpoint.name)) else checkpoint.stem


def steps_of(checkpoint: Path) -> int:
    """The steps in the name of one of ``list_checkpoints``."""
    return int(checkpoint.name.split("_")[-2])


def list_checkpoints(folder: Path, prefix: str | None = None) -> list[Path]:
    """The checkpoints in ``folder``, newest first."""
    matches = [match for path in folder.glob("*.zip") if (match := _NAME.fullmatch(path.name))]
    if prefix is None and len(prefixes := sorted({match["prefix"] for match in matches})) > 1:
        raise InputError(
            f"{folder} holds the checkpoints of several runs: {', '.join(prefixes)}. Pass the file to resume from."
        )
    ordered = sorted(matches, key=lambda match: -int(match["steps"]))
    return [folder / match[0] for match in ordered if prefix in (None, match["prefix"])]


@contextmanager
def run_lock(folder: Path, prefix: str = "rl_model") -> Iterator[None]:
    """Be the only process that trains on these checkpoints. The system frees the lock when its holder dies."""
    try:
        lock = filelock.FileLock(folder.resolve() / f".{prefix}.lock", is_singleton=True).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is training in {folder}. Wait for it, or stop it first.") from None
    except (OSError, NotImplementedError):  # A folder that is read-only, or a file system without locks.
        lock = nullcontext()  # type: ignore[assignment]
    with lock:
        yield


def checksum(path: Path) -> int:
    """The CRC-32 of a file of any size."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return crc


def read_checkpoint(path: Path, with_buffer: bool = True) -> ModelFile:
    """Read a checkpoint, and check the replay buffer beside it too if that will be needed."""
    file = ModelFile.read(path)
    expected = (file.manifest.get("training") or {}).get("replay_buffer_checksum")
    buffer = companion_path(Path(file.name), "replay_buffer")
    if with_buffer and expected is not None and buffer.exists():
        if checksum(buffer) != expected:
            raise DamagedFileError(str(buffer), "it fails its checksum")
        if (blocked := BlockedBuffer.read(buffer)) is not None:
            blocked.verify()
    return file


def newest_checkpoint(folder: Path, prefix: str | None = None, with_buffer: bool = True) -> ModelFile:
    """The newest checkpoint that is whole. Each damaged one that is passed over gives a warning."""
    paths = list_checkpoints(folder, prefix)
    for path in paths:
        try:
            return read_checkpoint(path, with_buffer)
        except DamagedFileError as error:
            warnings.warn(f"{error.summary}. Trying the checkpoint before it.", stacklevel=1)
    if paths:
        names = ", ".join(path.name for path in paths)
        raise InputError(
            f"Every checkpoint in {folder} is damaged: {names}. Restore one, or remove them to start again. "
            "If only a replay buffer is damaged, remove its .pkl file to go on with an empty one."
        )
    raise InputError(f"{folder} holds no checkpoint. Pass the save_path of the run's CheckpointCallback.")
