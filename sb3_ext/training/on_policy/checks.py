"""Checks of settings that would otherwise fail late, or with an error that does not say what to do."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from gymnasium import spaces

from sb3_ext.core.checks import check_count
from sb3_ext.spaces.sizes import bytes_of, total_memory

_FLOATS_PER_STEP = 6  # The reward, return, start, value, log-probability and advantage.
_MIN_SUGGESTED_SEQUENCE_LENGTH = 8


class ImageTooSmallError(RuntimeError, ValueError):
    """An image is too small for the CNN. It is also a ``RuntimeError``, since stock SB3 raises that here."""


@contextmanager
def naming_small_images() -> Iterator[None]:
    """Turn torch's error for a kernel that is larger than its input into one that says what to change."""
    try:
        yield
    except RuntimeError as error:
        if "Kernel size can't be greater" not in str(error):
            raise
        raise ImageTooSmallError(
            f"{error}. The image is too small for the CNN: NatureCNN needs 36 by 36. In policy_kwargs, set "
            "features_extractor_class to sb3_ext.SmallCNN, or for a Dict to sb3_ext.ImageAndVectorExtractor."
        ) from error


def sequence_length_for(asked: int | None, n_steps: int, batch_size: int | None) -> int:
    """The length of backpropagation through time: by default, the longest that a rollout and a minibatch allow."""
    if asked is not None:
        check_count("sequence_length", asked)
    length = asked or min(n_steps, batch_size or n_steps)
    if n_steps % length or (batch_size or length) % length:
        sizes = f"n_steps={n_steps}" + (f" and batch_size={batch_size}" if batch_size else "")
        divisor = math.gcd(n_steps, batch_size or length)
        alternative = f", or pass sequence_length={divisor}" if divisor >= _MIN_SUGGESTED_SEQUENCE_LENGTH else ""
        raise ValueError(
            f"A recurrent policy learns from whole sequences of {length} steps, and {sizes} must each be a multiple of that. "
            f"Change them{alternative}."
        )
    return length


def step_bytes(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """The bytes that a rollout buffer stores for one step of one env."""
    return bytes_of(observation_space) + bytes_of(action_space) + 4 * _FLOATS_PER_STEP


def check_fits_in_memory(n_bytes: int, n_steps: int, n_envs: int) -> None:
    """Refuse a buffer that is larger than the memory. Pages are allocated lazily, so the run would be killed mid-rollout."""
    limit = total_memory()
    if n_bytes > limit:
        raise ValueError(
            f"The rollout buffer needs {n_bytes / 1e9:,.1f} GB for {n_steps:,} steps of {n_envs} envs, but the memory is "
            f"{limit / 1e9:,.1f} GB. Lower n_steps or the number of envs, or keep images as uint8."
        )
