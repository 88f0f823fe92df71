"""The decorators that compile kernels."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.core.registry import cpu_target

from sb3_ext.nn.kernels.cache import cache_for

Function = TypeVar("Function", bound=Callable[..., object])

# Kernels allocate nothing, so they need no reference counting, which would cost more than the smallest of them.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def is_compiling() -> bool:
    """False under ``NUMBA_DISABLE_JIT``, where the kernels that use vectors cannot run."""
    return not numba.config.DISABLE_JIT


def cpu_has(*features: str) -> bool:
    """Whether the CPU that Numba compiles for has all of ``features``, which are named as in LLVM."""
    _, _, settings = cpu_target.target_context.codegen().magic_tuple()
    return all(f"+{feature}" in settings.split(",") for feature in features)


def _cached(function: Function, releases_gil: bool) -> Function:
    # Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning: callers look for them.
    compiled = numba.njit(fastmath={"contract", "reassoc"}, nogil=releases_gil, **_OPTIONS)(function)
    if not is_compiling():
        return function
    compiled._cache = cache_for(function)  # Numba's enable_caching() sets this too, but takes no cache of ours.
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile on the first call, and keep the result in the user's cache folder."""
    return _cached(function, releases_gil=False)


def kernel_without_gil(function: Function) -> Function:
    """Like ``kernel``, but release the GIL while the function runs."""
    return _cached(function, releases_gil=True)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call, and inline it into them."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
