"""The index of the env that is being built, for a simulator that needs a port of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ENV_INDEX = ContextVar("env_index", default=0)


@contextmanager
def building_env(index: int) -> Iterator[None]:
    """Set ``ENV_INDEX`` inside the block. A context variable reaches the env's constructor through any factory function."""
    token = ENV_INDEX.set(index)
    try:
        yield
    finally:
        ENV_INDEX.reset(token)
