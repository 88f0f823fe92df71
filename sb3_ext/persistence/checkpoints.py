"""Reading checkpoints, and finding the newest undamaged one."""

import warnings
import zlib
from pathlib import Path

from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.persistence.checkpoint_names import companion_path, list_checkpoints
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.persistence.replay_files import BlockedBuffer


def checksum(path: Path) -> int:
    """The CRC-32 of a file of any size."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return crc


def read_checkpoint(path: Path, with_buffer: bool = True) -> ModelFile:
    """Read a checkpoint. With ``with_buffer``, also verify the checksums of the replay buffer beside it."""
    file = ModelFile.read(path)
    expected = (file.manifest.get("training") or {}).get("replay_buffer_checksum")
    buffer = companion_path(Path(file.name), "replay_buffer")
    if with_buffer and expected is not None and buffer.exists():
        if checksum(buffer) != expected:
            raise DamagedFileError(str(buffer), "it fails its checksum")
        blocked = BlockedBuffer.read(buffer)
        if blocked is not None:
            blocked.verify()
    return file


def newest_checkpoint(folder: Path, prefix: str | None = None, with_buffer: bool = True) -> ModelFile:
    """The newest undamaged checkpoint. Each damaged one that is skipped gives a warning."""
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
