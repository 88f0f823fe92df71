"""How many cores this process may use."""


def usable_cores() -> int:
    """Those that its affinity and its container's quota allow."""
    from joblib import cpu_count  # Here, since most runs need not wait for it.

    return int(cpu_count())
