"""How a Gymnasium vector env resets after an episode, and whether it can be made to do so without spending a step."""

import warnings
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

_STATELESS_WRAPPERS = frozenset(
    f"gymnasium.{name}"
    for name in (
        *("TransformObservation", "FilterObservation", "FlattenObservation", "GrayscaleObservation", "ResizeObservation"),
        *("ReshapeObservation", "RescaleObservation", "DtypeObservation", "TransformAction", "ClipAction", "RescaleAction"),
        *("TransformReward", "ClipReward", "DictInfoToList"),
    )
)
"""Other wrappers may mistake a partial reset for a full one, as ``NormalizeReward`` and ``RecordEpisodeStatistics`` do."""
_TOTALS_OF_WRAPPERS = {
    RecordEpisodeStatistics: ("episode_returns", "episode_lengths", "episode_start_times"),
    NormalizeReward: ("accumulated_reward",),
}
DECLARE_MODE = (
    "Give it a dict of its own, `metadata = {{'autoreset_mode': gymnasium.vector.AutoresetMode.{}}}`, since all vector envs "
    "share the one that it inherits."
)


class Restart(Enum):
    """How an env whose episode has ended gets its next first observation."""

    SAME_STEP = auto()
    """The vector env resets it within the step, and puts the terminal observation into ``info``."""
    RESET_MASK = auto()
    """We reset it with ``options["reset_mask"]``."""
    CARTPOLE = auto()
    """We reset it with ``restart_cartpoles``."""
    RESET_STEP = auto()
    """The vector env resets it in the next step, which is then no real transition."""


def vector_layers(env: VectorEnv) -> Iterator[VectorEnv]:
    """``env`` and all that it wraps, outermost first."""
    yield env
    if isinstance(env, VectorWrapper):
        yield from vector_layers(env.env)


def _class_name(thing: object) -> str:
    """``package.Class``, by which a class can be recognised without importing its package."""
    return f"{type(thing).__module__.partition('.')[0]}.{type(thing).__name__}"


def is_ale(env: VectorEnv) -> bool:
    """Whether ``env`` is ALE's own vector env, wrapped or not."""
    return _class_name(env.unwrapped) == "ale_py.AtariVectorEnv"


def is_known_to_obey_masks(env: VectorEnv) -> bool:
    """Whether the unwrapped env resets only the envs in ``reset_mask``. Most vector envs ignore the option, and reset all."""
    return type(env.unwrapped) in (SyncVectorEnv, AsyncVectorEnv) or is_ale(env)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The autoreset mode that the env declares. If it declares none, this warns and assumes ``NEXT_STEP``."""
    # ALE writes its mode into the dict of VectorEnv itself, which every env without metadata of its own shares.
    declared = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
    if declared is None or env.metadata is env.unwrapped.metadata:
        declared = getattr(env.unwrapped, "autoreset_mode", declared)
    if declared is None:
        warnings.warn(
            f"{type(env.unwrapped).__name__} does not say how it resets, so it is taken to do so in the step after an "
            f"episode's last. {DECLARE_MODE.format('NEXT_STEP')} If it has another mode, name that.",
            stacklevel=1,
        )
        return AutoresetMode.NEXT_STEP
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise ValueError(f"The env's autoreset_mode is {declared!r}. Use one of gymnasium.vector.AutoresetMode.") from None


def restart_of(env: VectorEnv) -> Restart:
    """How to restart the env's episodes: without a reset step, if the env is known to allow that."""
    mode = autoreset_mode(env)
    if mode is AutoresetMode.SAME_STEP:
        return Restart.SAME_STEP
    if mode is AutoresetMode.DISABLED:
        return Restart.RESET_MASK
    if is_ale(env) and env.spec is not None and env.spec.kwargs.get("life_loss_info"):
        raise ValueError("With life_loss_info, ALE reports ends that no reset follows. Pass autoreset_mode='SameStep' too.")
    if type(env) is CartPoleVectorEnv:
        return Restart.CARTPOLE
    *wrappers, _ = vector_layers(env)
    if is_known_to_obey_masks(env) and _STATELESS_WRAPPERS.issuperset(map(_class_name, wrappers)):
        return Restart.RESET_MASK
    return Restart.RESET_STEP


def reset_with_mask(env: VectorEnv, mask: np.ndarray) -> tuple[Any, Any]:
    """Reset the envs in ``mask``. Gymnasium's wrappers would clear the other envs' running totals too, so those are kept."""
    kept = [
        (layer, name, getattr(layer, name)[~mask])
        for layer in vector_layers(env)
        for wrapper_class, names in _TOTALS_OF_WRAPPERS.items()
        if isinstance(layer, wrapper_class)
        for name in names
    ]
    result = env.reset(options={"reset_mask": mask.copy()})
    for layer, name, totals in kept:
        getattr(layer, name)[~mask] = totals
    return result


def restart_cartpoles(env: CartPoleVectorEnv, ended: np.ndarray) -> np.ndarray:
    """Reset the envs at the indices ``ended`` now, as the next step would, and return their first observations."""
    states = env.np_random.uniform(env.low, env.high, (4, len(ended)))
    assert env.state is not None
    env.state[:, ended] = states
    env.steps[ended] = 0
    env.prev_done = np.zeros(env.num_envs, bool)
    return states.T.astype(np.float32)
