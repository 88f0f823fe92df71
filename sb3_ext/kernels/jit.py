"""The decorators that compile kernels, and the place where compiled code is kept."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def _cache_directory() -> str:
    # Numba only notices edits to a kernel's own file, not to the helpers that it inlines from other files.
    # Naming the folder after all the sources makes stale code impossible.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(root, "sb3_ext", hashlib.sha256(sources).hexdigest()[:16])


_CACHE_DIRECTORY = _cache_directory()
# Kernels allocate nothing, so they need no reference counting, which would cost more than the smallest of them.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def is_compiling() -> bool:
    """False under ``NUMBA_DISABLE_JIT``, where the kernels that use vectors cannot run."""
    return not numba.config.DISABLE_JIT


def kernel(function: Function) -> Function:
    """Compile on the first call, and keep the result in the user's cache folder."""
    # Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning: callers look for them.
    compiled = numba.njit(fastmath={"contract", "reassoc"}, **_OPTIONS)(function)
    if not is_compiling():
        return function
    users_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_DIRECTORY
    try:
        compiled.enable_caching()
    except RuntimeError:
        pass  # No folder is writable, so each process compiles for itself.
    finally:
        numba.config.CACHE_DIR = users_directory
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call, and that disappears into them."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
