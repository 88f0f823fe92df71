"""Seeds for runs, trials and their evaluations. Each purpose has a range of its own, far from the seeds that people type."""

_RANGES = {"sampler": 1, "trial": 2, "trial episodes": 3, "rerun": 4, "rerun episodes": 5, "streams": 6}
_RANGE_SIZE = 2**28
_GOLDEN_FRACTION = 2_654_435_769
"""``2**32`` over the golden ratio."""


def derived_seed(purpose: str, *numbers: int) -> int:
    """A seed that is a hash of ``numbers``, in the range that is reserved for ``purpose``."""
    from numpy.random import SeedSequence  # Imported here, so that listing runs need not wait for NumPy.

    index = _RANGES[purpose]
    return index * _RANGE_SIZE + int(SeedSequence([index, *numbers]).generate_state(1)[0]) % _RANGE_SIZE


def stream_seed(seed: int) -> int:
    """The seed that SB3 gets for a run's ``--seed``.

    SB3 seeds env ``i`` with ``seed + i``, so runs with neighbouring seeds would share most of their env seeds. Multiples of
    the golden ratio spread consecutive seeds evenly: any thousand of them stay more than 100,000 apart.
    """
    fraction = seed * _GOLDEN_FRACTION % 2**32
    return _RANGES["streams"] * _RANGE_SIZE + fraction * _RANGE_SIZE // 2**32
