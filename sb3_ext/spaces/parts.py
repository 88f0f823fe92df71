"""The part of a joint observation or action space that one selection picks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.core.errors import nearest_hint
from sb3_ext.spaces.agents import EVERYTHING, Selection, parse_slice


class Part:
    """An agent's part of a joint space. This base class is the whole space, and subclasses select less.

    ``space`` is the part's own space, and ``entries`` lists the indices or keys that it covers.
    """

    def __init__(self, space: spaces.Space, entries: list[Any]) -> None:
        self.space = space
        self.entries = entries

    def take(self, joint: Any) -> Any:
        """This part of a batch of joint values, in arrays or in tensors."""
        return joint

    def put(self, joint: Any, batch: Any) -> None:
        """Write a batch of this part into a batch of joint values."""
        if isinstance(joint, dict):
            joint.update(batch)
        else:
            joint[...] = batch

    def __str__(self) -> str:
        return "everything"


class IndexPart(Part):
    """Some entries of a flat space."""

    def __init__(self, joint: spaces.Space, indices: list[int], *, is_action: bool) -> None:
        is_contiguous = indices == list(range(indices[0], indices[0] + len(indices)))
        self._index: int | slice | list[int] = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
        space: spaces.Space
        if isinstance(joint, spaces.Box):
            space = spaces.Box(joint.low[indices], joint.high[indices], dtype=joint.dtype)
        elif not isinstance(joint, spaces.MultiDiscrete):
            space = spaces.MultiBinary(len(indices))
        elif is_action and len(indices) == 1:
            self._index = indices[0]
            space = spaces.Discrete(joint.nvec[indices[0]], start=joint.start[indices[0]])
        else:
            space = spaces.MultiDiscrete(joint.nvec[indices], start=joint.start[indices])
        super().__init__(space, indices)

    def take(self, joint: Any) -> Any:
        return joint[:, self._index]

    def put(self, joint: Any, batch: Any) -> None:
        joint[:, self._index] = batch

    def __str__(self) -> str:
        return f"[{self._index.start}:{self._index.stop}]" if isinstance(self._index, slice) else str(self.entries)


class KeyPart(Part):
    """One entry of a Dict space."""

    def __init__(self, joint: spaces.Dict, key: str) -> None:
        super().__init__(joint[key], [key])
        self._key = key

    def take(self, joint: Any) -> Any:
        return joint[self._key]

    def put(self, joint: Any, batch: Any) -> None:
        joint[self._key] = batch

    def __str__(self) -> str:
        return str(self.entries)


class DictPart(Part):
    """Several entries of a Dict observation, as a Dict with the agent's own keys."""

    def __init__(self, joint: spaces.Dict, keys: Mapping[str, str]) -> None:
        super().__init__(spaces.Dict({own: joint[key] for own, key in keys.items()}), list(keys.values()))
        self._keys = keys

    def take(self, joint: Any) -> Any:
        return {own: joint[key] for own, key in self._keys.items()}

    def put(self, joint: Any, batch: Any) -> None:
        joint.update({key: batch[own] for own, key in self._keys.items()})

    def __str__(self) -> str:
        return str(self.entries)


class ConcatenatedPart(Part):
    """Several entries of a Dict action, as the one flat action that a policy can choose."""

    def __init__(self, joint: spaces.Dict, keys: list[str]) -> None:
        self._members = {key: joint[key] for key in keys}
        space = concatenate_spaces(list(self._members.values()))
        if space is None:
            raise ValueError(
                f"mixes {list(self._members.values())}, but one policy chooses one kind of action. "
                "Give an agent only Box keys or only Discrete keys, and the others to another agent."
            )
        super().__init__(space, keys)

    def take(self, joint: Any) -> Any:
        return np.concatenate([joint[key].reshape(len(joint[key]), -1) for key in self._members], axis=1)

    def put(self, joint: Any, batch: Any) -> None:
        start = 0
        for key, member in self._members.items():
            stop = start + int(np.prod(member.shape or ()))
            joint[key] = batch[:, start:stop].reshape(-1, *(member.shape or ()))
            start = stop

    def __str__(self) -> str:
        return str(self.entries)


def concatenate_spaces(members: list[Any]) -> spaces.Space | None:
    """A flat space that holds ``members`` end to end, if they are all Boxes of one dtype or all Discrete."""
    if all(isinstance(member, spaces.Box) and member.dtype == members[0].dtype for member in members):
        return spaces.flatten_space(spaces.Tuple(members))
    if all(isinstance(member, spaces.Discrete) for member in members):
        return spaces.MultiDiscrete([member.n for member in members], start=[member.start for member in members])
    return None


def flat_size(space: spaces.Space) -> int | None:
    """The length of a space that indices can address, or ``None`` for any other."""
    is_flat = isinstance(space, (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)) and len(space.shape) == 1
    return space.shape[0] if is_flat else None  # type: ignore[index]


def all_entries(space: spaces.Space) -> list[Any]:
    """Every key or index of a space. One that cannot be divided counts as the single entry 0."""
    return list(space.spaces) if isinstance(space, spaces.Dict) else list(range(flat_size(space) or 1))


def select(joint: spaces.Space, selection: Selection, *, is_action: bool, n_frames: int = 1) -> Part:
    """The part of ``joint`` that ``selection`` picks. The caller prefixes any error's message with the selection.

    :param n_frames: How many frames a flat space stacks. Indices address one frame, and are taken from each.
    """
    if not selection:
        raise ValueError("is empty. Select at least one entry.")
    if selection == EVERYTHING and not (is_action and isinstance(joint, spaces.Dict)):
        return Part(joint, all_entries(joint))
    if isinstance(joint, spaces.Dict):
        return _select_keys(joint, list(joint.spaces) if selection == EVERYTHING else selection, is_action)
    size = flat_size(joint)
    if size is None:
        raise ValueError(f"cannot divide {joint}. Use ':' for all of it, or give the env a flat or a Dict space.")
    frame_size = size // n_frames
    indices = _resolve_indices(selection, frame_size, "one frame of the stack" if n_frames > 1 else "the space")
    stacked_indices = [frame * frame_size + index for frame in range(n_frames) for index in indices]
    return IndexPart(joint, stacked_indices, is_action=is_action)


def _resolve_indices(selection: Any, size: int, whole: str) -> list[int]:
    out_of_range = f"is out of range: {whole} has {size} entries. Stay within '0:{size}'."
    bounds = parse_slice(selection) if isinstance(selection, str) else None
    if bounds is not None:
        # Python would trim such a slice silently.
        if any(bound is not None and abs(bound) > size for bound in (bounds.start, bounds.stop)):
            raise ValueError(out_of_range)
        indices = list(range(size)[bounds])
        if not indices:
            raise ValueError("is an empty slice. Its stop is excluded, so it must be greater than its start.")
        return indices
    if not isinstance(selection, list) or not isinstance(selection[0], int):
        raise ValueError(f"names keys, but the space is not a Dict. Use a slice such as '0:{size}', or a list of indices.")
    if not all(-size <= index < size for index in selection):
        raise ValueError(out_of_range)
    indices = [index % size for index in selection]
    if len(set(indices)) < len(indices):
        raise ValueError("repeats an index. List each one once.")
    return indices


def _select_keys(joint: spaces.Dict, selection: Any, is_action: bool) -> Part:
    if isinstance(selection, str):
        keys = [selection]
    elif isinstance(selection, dict):
        keys = list(selection.values())
    else:
        keys = list(selection)
    for key in keys:
        if key not in joint.spaces:
            raise ValueError(f"must name keys of the Dict space, which has no {key!r}. {nearest_hint(key, joint.spaces)}")
    if len(set(keys)) < len(keys):
        raise ValueError("repeats a key. List each one once.")
    if isinstance(selection, str) or (is_action and len(keys) == 1):
        return KeyPart(joint, keys[0])
    if is_action:
        return ConcatenatedPart(joint, keys)
    return DictPart(joint, selection if isinstance(selection, dict) else {key: key for key in keys})
