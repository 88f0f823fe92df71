"""Reading the action masks that a VecEnv's envs offer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import InputError
from sb3_ext.envs.discovery import count_frames, has_attribute
from sb3_ext.envs.vec.infos import LAST_OBSERVATION_KEY, Info, Observations, VectorInfos
from sb3_ext.spaces.batches import count_rows, entries_of
from sb3_ext.spaces.masks import MASK_KEY, MaskLayout, choice_counts, flat_mask, has_mask_entry, newest_flags

MaskSource = Literal["observation", "method", "info"]
OfferedMasks = np.ndarray | dict[str, np.ndarray]
"""Unchecked masks, with a row for each env. For Dict actions, a dict of such batches, which may lack some keys."""

_SOURCE_NAMES = {"observation": f"observation[{MASK_KEY!r}]", "method": "action_masks()", "info": f"info[{MASK_KEY!r}]"}
NO_MASKS_OFFERED = (
    "action_masks=True, but the env offers no masks. Give it a method action_masks(), or put each mask under "
    f"{MASK_KEY!r} in its Dict observations or in the info of both reset() and step()."
)


def mask_source(env: VecEnv) -> MaskSource | None:
    """Where the envs offer action masks, if they do. Masks in ``info`` can be seen only after a reset."""
    if has_mask_entry(env.observation_space):
        return "observation"
    if has_attribute(env, "action_masks"):
        return "method"
    reset_infos = getattr(env.unwrapped, "reset_infos", [])
    return "info" if len(reset_infos) and MASK_KEY in reset_infos[0] else None


def warn_of_unused_masks(env: VecEnv) -> None:
    """Warn if the env offers action masks. Call it for a model whose ``action_masks`` was left unset."""
    source = mask_source(env) if any(map(choice_counts, entries_of(env.action_space).values())) else None
    if source is not None:
        warnings.warn(
            f"The env offers action masks in {_SOURCE_NAMES[source]}, and this model ignores them, so it will choose illegal "
            "actions. Pass action_masks=True to obey them, or action_masks=False if you mean that.",
            stacklevel=1,
        )


def warn_of_missing_masks(whose: str) -> None:
    """Warn that ``predict`` got no masks for ``whose``, though the model was trained with them."""
    warnings.warn(
        f"The model was trained with action masks, but predict() got none for {whose}, so an action may be illegal. "
        "Pass action_masks=, or play with sb3_ext.evaluate.",
        stacklevel=1,
    )


def _stacked(rows: Sequence[Any]) -> OfferedMasks:
    if isinstance(rows[0], Mapping):
        return {key: np.asarray(_stacked([row[key] for row in rows])) for key in rows[0]}
    flat = [flat_mask(row) for row in rows]
    sizes = set(map(len, flat))
    if len(sizes) > 1:
        raise InputError(f"The envs' action masks have {sorted(sizes)} flags. Give each one a flag for each choice.")
    return np.array(flat)


class MaskReader:
    """Keeps the action masks that came with a VecEnv's newest observations."""

    def __init__(self) -> None:
        self.source: MaskSource | None = None
        self._n_frames = 1
        self.newest: OfferedMasks | None = None
        self.acting: np.ndarray | None = None
        """A mask of the envs whose next step is a real one. ``None`` if the VecEnv takes no reset steps."""

    def restart(self, env: VecEnv) -> None:
        """Find and read the masks after ``env.reset()``."""
        self.source = mask_source(env)
        self._n_frames = count_frames(env)
        self.newest = None
        self.advance(env, np.ones(env.num_envs, bool), [])

    def advance(self, env: VecEnv, dones: np.ndarray, infos: Sequence[Info]) -> None:
        """Read the masks after an ``env.step()``."""
        awaiting_reset = infos.awaiting_reset if type(infos) is VectorInfos else None
        self.acting = None if awaiting_reset is None else ~awaiting_reset
        if self.source == "method":
            self.newest = _stacked(env.env_method("action_masks"))
        elif self.source == "info":
            reset_infos = env.unwrapped.reset_infos
            is_reset = dones if self.acting is None else dones & self.acting
            newest_infos = [reset_infos[index] if flag else infos[index] for index, flag in enumerate(is_reset.tolist())]
            if not all(MASK_KEY in info for info in newest_infos):
                raise InputError(f"The env left {MASK_KEY!r} out of an info. Return it from every reset() and step().")
            self.newest = _stacked([info[MASK_KEY] for info in newest_infos])

    def offered(self, obs: Observations) -> OfferedMasks | None:
        """The unchecked masks for the newest observations, ``obs``, from whichever source the env uses."""
        return self.newest if self.source != "observation" else self._newest_frame(entries_of(obs)[MASK_KEY])

    def _newest_frame(self, entry: np.ndarray) -> np.ndarray:
        return newest_flags(entry, entry.shape[-1] // self._n_frames).reshape(len(entry), -1)

    def predict_arguments(self, obs: Observations) -> dict[str, OfferedMasks]:
        """The offered masks as keyword arguments of ``predict``. An env that will only reset allows every action."""
        masks = self.offered(obs)
        if isinstance(masks, np.ndarray) and self.acting is not None:
            masks = np.where(self.acting[:, None], masks, True)
        return {} if masks is None else {"action_masks": masks}

    def state_dict(self) -> dict[str, Any]:
        """The reader's state, including the masks that the env cannot be asked for again."""
        return {"source": self.source, "newest": self.newest, "acting": self.acting, "n_frames": self._n_frames}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.source = state["source"]
        self.newest = state["newest"]
        self.acting = state["acting"]
        self._n_frames = state["n_frames"]


class PolicyMasks(MaskReader):
    """The checked masks of a single policy."""

    def __init__(self, action_space: spaces.Space) -> None:
        super().__init__()
        self.layout = MaskLayout(action_space, "the policy")

    def restart(self, env: VecEnv) -> None:
        self.layout.check_entry(env.observation_space, count_frames(env))
        super().restart(env)
        if self.source is None:
            raise InputError(NO_MASKS_OFFERED)

    def of_newest(self, obs: Observations) -> np.ndarray:
        """The checked masks for the env's newest observations."""
        masks: Any = self.offered(obs)
        return self.layout.checked(masks, count_rows(obs), self.acting)

    def of_last(self, info: Info) -> np.ndarray | None:
        """The mask for an episode's terminal observation, or ``None`` if it is unknown or allows no action."""
        if self.source == "observation":
            mask = self.layout.in_observation(info[LAST_OBSERVATION_KEY][MASK_KEY])
        else:
            mask = flat_mask(info.get(MASK_KEY, 0))
        return self.layout.checked(mask, 1)[0] if mask.any() else None


def masks_to_predict_with(
    action_space: spaces.Space, observation: object, given: ArrayLike | None, n_rows: int
) -> np.ndarray | None:
    """A single policy's checked masks: those that were ``given``, or else those in the observation."""
    layout = MaskLayout(action_space, "the policy")
    if given is not None:
        return layout.checked(flat_mask(given) if isinstance(given, tuple) else given, n_rows)
    if isinstance(observation, dict) and MASK_KEY in observation:
        return layout.checked(layout.in_observation(observation[MASK_KEY]), n_rows)
    warn_of_missing_masks("the policy")
    return None
