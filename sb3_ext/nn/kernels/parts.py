"""How a kernel's work is divided into parts, for threads to run."""

from sb3_ext.nn.kernels.jit import helper

_GRAIN = 256


@helper
def share_of(count: int, part: int, n_parts: int) -> tuple[int, int]:
    """The half-open range ``(first, end)`` of this part's share of ``count`` items."""
    return count * part // n_parts, count * (part + 1) // n_parts


@helper
def entries_of(start: int, stop: int, part: int, n_parts: int) -> tuple[int, int]:
    """The half-open range of this part's share of a flat array's entries from ``start`` to ``stop``.

    A vectorised loop may round its last few entries differently. The parts are cut at multiples of every vector length, so
    those are the same entries for any ``n_parts``.
    """
    first, end = share_of((stop - start) // _GRAIN, part, n_parts)
    return start + first * _GRAIN, stop if part == n_parts - 1 else start + end * _GRAIN
