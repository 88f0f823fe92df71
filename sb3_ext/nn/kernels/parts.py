"""What each part of a divided kernel takes."""

from sb3_ext.nn.kernels.jit import helper

_GRAIN = 256


@helper
def share_of(count: int, part: int, n_parts: int) -> tuple[int, int]:
    """The first of the ``count`` items that are this part's, and the one after its last."""
    return count * part // n_parts, count * (part + 1) // n_parts


@helper
def entries_of(start: int, stop: int, part: int, n_parts: int) -> tuple[int, int]:
    """The same for the entries of a flat array from ``start`` to ``stop``.

    A vectorised loop may round its last few entries differently. Cuts fall on multiples of any vector's length, so those
    are the same entries for any ``n_parts``.
    """
    first, end = share_of((stop - start) // _GRAIN, part, n_parts)
    return start + first * _GRAIN, stop if part == n_parts - 1 else start + end * _GRAIN
