"""Action masks: for each choice of a discrete action, whether it is legal.

The layout is sb3-contrib's. A MultiDiscrete space has its parts' masks end to end, and a MultiBinary space has two flags for
each bit: whether it may be 0, and whether it may be 1.
"""

import math

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_ext.core.errors import InputError
from sb3_ext.spaces.extra_inputs import space_with

MASK_KEY = "action_mask"
"""Where an env puts a mask, in a Dict observation or in ``info``."""
STORED_MASKS = "_action_masks"
"""The extra key under which a learner's observations carry their masks."""
ILLEGAL_LOGIT = -1e8
"""The logit of an illegal action. Its probability is exactly 0, and unlike minus infinity it keeps the entropy finite."""


def choice_counts(space: spaces.Space) -> list[int]:
    """How many choices each part of an action has. A space that is not discrete has no parts."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else []


def flat_mask(mask: ArrayLike) -> np.ndarray:
    """One env's mask as a 1-D array. Gymnasium gives the mask of a MultiDiscrete space as a tuple of arrays."""
    return np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)


def has_mask_entry(space: spaces.Space) -> bool:
    """Whether observations in ``space`` hold a mask."""
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def newest_flags(entry: np.ndarray, size: int) -> np.ndarray:
    """The newest boolean masks in an observation's mask entry, which may be normalised and frame-stacked on its last axis."""
    # A running mean of zeros and ones stays below 1, so only a 1 is above 0 after normalising.
    return entry[..., -size:] > 0


def masked_logits(logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """A batch of logits under which no illegal action is ever drawn."""
    if masks.shape[1] == logits.shape[1]:
        return np.where(masks, logits, np.float32(ILLEGAL_LOGIT))
    free_or_one = np.where(masks[:, 0::2], logits, np.float32(-ILLEGAL_LOGIT))
    return np.where(masks[:, 1::2], free_or_one, np.float32(ILLEGAL_LOGIT))


class MaskLayout:
    """Checks and reshapes the masks of one action space. Actions are counted from 0.

    :param whose: The name of the agent or policy, for error messages.
    """

    def __init__(self, action_space: spaces.Space, whose: str) -> None:
        counts = choice_counts(action_space)
        if not counts:
            raise InputError(
                f"Action masks need discrete actions, but {whose} acts in {action_space}. Pass action_masks=False, and "
                "limit continuous actions in the env."
            )
        self.size = sum(counts)
        self._starts = np.cumsum([0, *counts[:-1]])
        self._action_space = action_space
        self._whose = whose

    def stored_space(self, observation_space: spaces.Space) -> spaces.Dict:
        """The space of observations that carry their masks under ``STORED_MASKS``."""
        return space_with(observation_space, STORED_MASKS, spaces.MultiBinary(self.size))

    def check_entry(self, observation_space: spaces.Space, n_frames: int) -> None:
        """Refuse a mask of the wrong size in the observations, if they hold one."""
        if isinstance(observation_space, spaces.Dict) and has_mask_entry(observation_space):
            shape = observation_space[MASK_KEY].shape or ()
            if math.prod(shape) != self.size * n_frames:
                raise self._shape_error(shape)

    def in_observation(self, entry: ArrayLike) -> np.ndarray:
        """The masks in an observation's entry, or in a batch of them."""
        return newest_flags(np.asarray(entry), self.size)

    def shaped(self, masks: ArrayLike, n_rows: int) -> np.ndarray:
        """``masks`` as a new boolean array, ``(n_rows, size)``."""
        flags = np.asarray(masks)
        if flags.size != n_rows * self.size:
            raise self._shape_error(flags.shape[1:] if flags.shape[:1] == (n_rows,) else flags.shape)
        return flags.reshape(n_rows, self.size) != 0

    def checked(self, masks: ArrayLike, n_rows: int, acting: np.ndarray | None = None) -> np.ndarray:
        """Like ``shaped``, but raise unless every row allows an action.

        :param acting: Which rows really act, by default all. The other rows come back allowing everything.
        """
        flags = self.shaped(masks, n_rows)
        if acting is not None:
            flags |= ~acting[:, None]
        if not self.allows_an_action(flags):
            raise InputError(
                f"An action mask allows {self._whose} nothing, although it has to act. Allow at least one choice in each part "
                "of the action, such as a pass, or end the episode."
            )
        return flags

    def allows_an_action(self, flags: np.ndarray) -> bool:
        """Whether every row allows a choice in each part."""
        return bool(np.logical_or.reduceat(flags, self._starts, axis=1).all())

    def _shape_error(self, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"An action mask of {self._whose} has the shape {tuple(shape)}, but {self._action_space} needs {self.size} flags, "
            "one for each choice. Correct the mask."
        )

    def random_actions(self, masks: np.ndarray) -> np.ndarray:
        """A legal action for each row of ``checked`` masks, drawn uniformly from NumPy's global generator."""
        scores = np.where(masks, np.random.random(masks.shape), -1.0)
        choices = np.stack([part.argmax(axis=1) for part in np.split(scores, self._starts[1:], axis=1)], axis=1)
        return choices.reshape(len(masks), *self._action_space.shape or ())

    def allows(self, masks: np.ndarray, actions: np.ndarray) -> bool:
        """Whether every action of a batch is legal."""
        columns = self._starts + actions.reshape(len(masks), -1).astype(np.int64)
        return bool(np.take_along_axis(masks, columns, axis=1).all())
