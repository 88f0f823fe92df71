"""A replay buffer in a checkpoint, stored so that each save writes only what has changed.

The buffer's large arrays are cut into blocks of bytes. A block's file is named after its position and its checksum, so
successive checkpoints share their unchanged blocks. The checkpoint's own file holds a line that marks it, a line of
JSON that lists its blocks, and a pickle of the buffer without those arrays. A small buffer is an ordinary pickle.
"""

import copy
import json
import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.core.checks import check_format
from sb3_ext.core.errors import DamagedFileError
from sb3_ext.system.atomic import atomic_file, remove_partial_files, write_atomically

# "c" is pickle's GLOBAL opcode, so a plain pickle.load fails with an import error that quotes this line.
_MARK = b"cThis replay buffer lies in blocks: pass its path to load_replay_buffer of an sb3_ext model\n"
_FILLED_IN_ORDER = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts"),
    *("agent_rewards", "acted", "terminated", "is_cut"),  # A team's.
)
FORMAT_VERSION = 1
BLOCK_BYTES = 2**21

AttributePath = tuple[str, ...]
"""An attribute's name, and a key if the attribute is a dict."""


def _large_arrays(buffer: Any) -> Iterator[tuple[AttributePath, np.ndarray]]:
    for name, value in vars(buffer).items():
        members = {(name, key): each for key, each in value.items()} if isinstance(value, dict) else {(name,): value}
        for attribute, array in members.items():
            is_numbers = type(array) is np.ndarray and array.dtype.kind in "biuf" and array.flags.c_contiguous
            if is_numbers and array.nbytes > BLOCK_BYTES and all(type(part) is str for part in attribute):
                yield attribute, array


def _put(buffer: Any, attribute: AttributePath, value: Any) -> None:
    name, *key = attribute
    vars(buffer)[name] = {**vars(buffer)[name], key[0]: value} if key else value


def _blocks(array: np.ndarray, size: int) -> Iterator[np.ndarray]:
    content = array.reshape(-1).view(np.uint8)
    return (content[start : start + size] for start in range(0, len(content), size))


def write_buffer(buffer: Any, path: Path, folder: Path, known_blocks: set[str]) -> None:
    """Write ``buffer`` to ``path``, and its new blocks into ``folder`` beside it.

    :param known_blocks: The names of the blocks that this process has written or verified. Updated in place.
    """
    shell = copy.copy(buffer)
    entries = []
    for array_index, (attribute, array) in enumerate(_large_arrays(buffer)):
        # Rows of SB3's arrays that were never written are zeros, and reading them would only cost time.
        used = array[: buffer.pos + 1] if attribute[0] in _FILLED_IN_ORDER and not buffer.full else array
        names = []
        for index, block in enumerate(_blocks(used, BLOCK_BYTES)):
            name = f"{array_index}-{index}-{len(block)}-{zlib.crc32(block.data):08x}.block"
            names.append(name)
            if not (folder / name).exists() or (name not in known_blocks and (folder / name).read_bytes() != block.tobytes()):
                write_atomically(folder / name, block.tobytes())
            known_blocks.add(name)
        entries.append({"place": attribute, "dtype": array.dtype.str, "shape": array.shape, "blocks": names})
        _put(shell, attribute, None)
    with atomic_file(path) as file:
        if entries:
            listing = {"format": FORMAT_VERSION, "folder": folder.name, "arrays": entries}
            file.write(_MARK + json.dumps(listing).encode() + b"\n")
        pickle.dump(shell, file, pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class BlockedBuffer:
    """The list of blocks in a file that ``write_buffer`` wrote."""

    path: Path
    folder: Path
    entries: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "BlockedBuffer | None":
        """Read ``path``, or ``path`` with ``.pkl`` added. ``None`` if the file is missing, or is not stored in blocks."""
        path = path if path.exists() else Path(f"{path}.pkl")
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(len(_MARK)) != _MARK:
                return None
            try:
                index = json.loads(file.readline())
            except ValueError as error:
                raise DamagedFileError(str(path), error) from error
        check_format(path, index["format"], FORMAT_VERSION)
        return cls(path, path.with_name(index["folder"]), index["arrays"])

    @property
    def block_names(self) -> set[str]:
        """The names of this buffer's block files in ``folder``."""
        return {name for entry in self.entries for name in entry["blocks"]}

    def _read_block(self, name: str) -> bytes:
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise DamagedFileError(str(self.path), f"its block {self.folder / name} is missing") from None
        if not name.endswith(f"-{len(content)}-{zlib.crc32(content):08x}.block"):
            raise DamagedFileError(str(self.path), f"its block {self.folder / name} fails its checksum")
        return content

    def verify(self) -> None:
        """Raise ``DamagedFileError`` if a block is missing or fails its checksum."""
        for name in self.block_names:
            self._read_block(name)

    def read_arrays(self) -> list[np.ndarray]:
        """The array of each entry."""
        arrays = [np.zeros(entry["shape"], entry["dtype"]) for entry in self.entries]
        for array, entry in zip(arrays, self.entries, strict=True):
            content = array.reshape(-1).view(np.uint8)
            start = 0
            for block in map(self._read_block, entry["blocks"]):
                content[start : start + len(block)] = np.frombuffer(block, np.uint8)
                start += len(block)
        return arrays

    def shell(self) -> bytes:
        """The pickle of the buffer without its large arrays."""
        return self.path.read_bytes().split(b"\n", 2)[2]

    def fill(self, shell: Any, arrays: list[np.ndarray]) -> None:
        """Put ``read_arrays()`` into the unpickled ``shell()``."""
        for entry, array in zip(self.entries, arrays, strict=True):
            _put(shell, entry["place"], array)


def remove_unused_blocks(folder: Path, buffer_files: Iterable[Path]) -> None:
    """Delete the blocks in ``folder`` that none of ``buffer_files`` lists. No process may be writing there."""
    used: set[str] = set()
    for path in buffer_files:
        try:
            blocked = BlockedBuffer.read(path)
            used |= blocked.block_names if blocked else set()
        except DamagedFileError:
            pass  # A damaged file cannot be loaded, so its blocks need not be kept.
    remove_partial_files(folder)
    for block in folder.glob("*.block"):
        if block.name not in used:
            block.unlink(missing_ok=True)
