"""How many cores this process may use."""


def usable_cores() -> int:
    """The number of cores that the CPU affinity and the container's quota allow."""
    from joblib import cpu_count  # Imported late, since it is slow and most runs do not need it.

    return int(cpu_count())
