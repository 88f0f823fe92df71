"""The disk cache of compiled kernels. A damaged, unreadable or unwritable file only causes a recompilation."""

import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache, NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

_FORMAT_VERSION = 1
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def _build_id() -> str:
    """A hash of all that compiled code depends on: the kernels' sources, the compiler and the CPU."""
    # Numba only notices edits to a kernel's own file, not to the helpers that it inlines from other files.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions = numba.__version__, llvmlite.__version__, np.__version__
    cpu = cpu_target.target_context.codegen().magic_tuple()
    return _short_hash(sources + repr((versions, cpu)).encode())


def _checksum(path: Path, payload: bytes) -> bytes:
    """A hash of the payload and the file's name, so that an intact file under the wrong name is rejected too."""
    return hashlib.sha256(path.name.encode() + payload).digest()


class _CheckedFiles:
    """A kernel's cache files, one for each signature. Each holds a checksum and then a pickle.

    Numba's own cache runs machine code unchecked, and numbers its files through an index, so two processes can give the same
    number to different signatures. Here a file's name is a hash of its key, and there is no index.
    """

    def __init__(self, folder: Path, kernel_name: str) -> None:
        self._folder = folder
        self._kernel_name = kernel_name

    def _path(self, key: object) -> Path:
        # The name includes the build's id, since Numba may fall back on a folder that all builds share.
        entry = _short_hash(repr((_build_id(), key)).encode())
        return self._folder / f"{self._kernel_name}.{entry}.{_FORMAT_VERSION}.nbc"

    def load(self, key: object) -> object | None:
        """What was saved under ``key``, or ``None`` if it is missing or damaged."""
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(path, payload):
            return None
        return pickle.loads(payload)

    def save(self, key: object, data: object) -> None:
        """Replace the file. A half-written file fails its checksum, so no temporary file is needed."""
        path = self._path(key)
        payload = serialize.dumps(data)
        path.unlink(missing_ok=True)
        with path.open("xb") as file:  # Exclusive, so that two writers never mix their bytes.
            file.write(_checksum(path, payload) + payload)

    def flush(self) -> None:
        """Forget every signature, as Numba's ``recompile`` asks."""
        for path in self._folder.glob(f"{self._kernel_name}.*.nbc"):
            path.unlink(missing_ok=True)


class _KernelCache(FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(Path(self.cache_path), self._impl.filename_base)

    def save_overload(self, sig: object, data: CompileResult) -> None:
        with suppress(OSError):  # The kernel is compiled already, and only the next process misses the file.
            super().save_overload(sig, data)


def cache_for(function: Callable[..., object]) -> FunctionCache | NullCache:
    """A cache in the user's cache folder, or else in one that Numba falls back on, or else none."""
    users_folder = numba.config.CACHE_DIR
    root = users_folder or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    numba.config.CACHE_DIR = os.path.abspath(os.path.join(root, "sb3_ext", _build_id()))
    try:
        return _KernelCache(function)
    except RuntimeError:
        return NullCache()  # No folder is writable, so each process compiles for itself.
    finally:
        numba.config.CACHE_DIR = users_folder
