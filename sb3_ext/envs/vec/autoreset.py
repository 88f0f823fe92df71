"""How a Gymnasium vector env begins its next episodes, and whether it can be made to begin them at once."""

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
"""Others may take a reset of some envs for one of all, as ``NormalizeReward`` and ``RecordEpisodeStatistics`` do."""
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
    """The env has reset it, and the last observation is in ``info``."""
    RESET_MASK = auto()
    """We reset it with ``options["reset_mask"]``."""
    CARTPOLE = auto()
    """With ``restart_cartpoles``."""
    RESET_STEP = auto()
    """The env spends its next step on that."""


def vector_layers(env: VectorEnv) -> Iterator[VectorEnv]:
    """``env`` and all that it wraps, outermost first."""
    yield env
    if isinstance(env, VectorWrapper):
        yield from vector_layers(env.env)


def _class_name(thing: object) -> str:
    """With its package, so that none has to be imported."""
    return f"{type(thing).__module__.partition('.')[0]}.{type(thing).__name__}"


def is_ale(env: VectorEnv) -> bool:
    """Whether it is ALE's own vector env."""
    return _class_name(env.unwrapped) == "ale_py.AtariVectorEnv"


def is_known_to_obey_masks(env: VectorEnv) -> bool:
    """Whether its innermost env resets only those of ``reset_mask``. Most ignore the option, and reset all."""
    return type(env.unwrapped) in (SyncVectorEnv, AsyncVectorEnv) or is_ale(env)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The mode that the env declares."""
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
    """The way that takes no reset step, if the env is known to allow one."""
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
    """``env.reset`` of some envs. Gymnasium's wrappers would forget the totals of the others too, so those are put back."""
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
    """Do now what its next step would do to the envs at the indices ``ended``, and return their first observations."""
    states = env.np_random.uniform(env.low, env.high, (4, len(ended)))
    assert env.state is not None
    env.state[:, ended] = states
    env.steps[ended] = 0
    env.prev_done = np.zeros(env.num_envs, bool)
    return states.T.astype(np.float32)
