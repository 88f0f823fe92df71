"""Saving and restoring a whole VecEnv in mid-episode, as plain data."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from sb3_ext.core.errors import InputError, RankError
from sb3_ext.core.plain_data import plain_state_of
from sb3_ext.core.watch import Watch
from sb3_ext.envs.monitor import log_file_of, monitor_state, set_monitor_state, write_episode
from sb3_ext.envs.recorder import RECORDER, Replay, add_recorders, describe_layers, lost_recording
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv
from sb3_ext.envs.vec.normalization import load_normalizer_state, normalizer_state
from sb3_ext.envs.vec.preprocessing import wrappers_of
from sb3_ext.envs.vec.remote import RemoteVecEnv
from sb3_ext.envs.vec.sharded import ShardedVecEnv
from sb3_ext.envs.vec.vector_state import describe_vector_env, record_single_envs, set_vector_env_state, vector_env_state
from sb3_ext.envs.workers.pool import WorkerPoolVecEnv

_MONITOR_COUNTS = ("episode_count", "episode_returns", "episode_lengths")
# _wrapper_state saves the state of these, or they have none that training depends on.
_UNWATCHED_WRAPPERS = (VecFrameStack, VecMonitor, VecTransposeImage, VecVideoRecorder, VecCheckNan)
_UNWATCHED_NAMES = ("class_attributes", "reset_infos", "_seeds", "_options", "results_writer")
_NORMALIZER_STATE = ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward")
_WATCH = "_watch_on_wrappers"


def start_recording(env: VecEnv, *, is_reset: bool) -> bool:
    """Have every env record its episodes. Returns false if the envs cannot be reached, in a VecEnv that we did not build."""
    base = env.unwrapped
    if isinstance(base, DummyVecEnv):
        add_recorders(base.envs, getattr(base, "reset_seeds", [None] * base.num_envs), is_reset)
    elif isinstance(base, WorkerPoolVecEnv):
        base.call_shards("start_recording", is_reset)
    _watch_on_wrappers(env)
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, VecMonitor):
            log_file_of(wrapper)
    if isinstance(base, GymnasiumVecEnv):
        record_single_envs(base, is_reset)
        return True
    if not _is_recording(base):
        return False
    if "set_attr" not in vars(base):
        vars(base)["set_attr"] = partial(_set_attr_as_edit, base, base.set_attr)
    return True


def _set_attr_as_edit(base: VecEnv, set_attr: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """``set_attr``, announced to the recorders. They notice an ``env_method`` call by themselves, but not ``set_attr``."""
    base.env_method(RECORDER, "expect_edit")
    set_attr(*args, **kwargs)


def _watch_on_wrappers(env: VecEnv) -> Watch:
    """The ``Watch`` on the VecEnv wrappers' attributes, such as a normaliser's settings. The first call starts it."""
    wrappers = list(wrappers_of(env))[::-1]
    watched, watch = vars(env.unwrapped).get(_WATCH, (None, None))
    if watched != wrappers:
        roots = {depth: each for depth, each in enumerate(wrappers) if type(each) not in _UNWATCHED_WRAPPERS}
        normalizers = [depth for depth, each in roots.items() if isinstance(each, VecNormalize)]
        listed = [(depth, name) for depth in normalizers for name in _NORMALIZER_STATE]
        watch = Watch(roots, skipped_names=[*_UNWATCHED_NAMES, *listed])
        vars(env.unwrapped)[_WATCH] = wrappers, watch
    return watch


def changed_settings(state: dict[str, Any]) -> set[str]:
    """The names of the VecEnv wrappers' attributes that had been changed when the ``env_state`` was saved."""
    return {path[1] for path, *_ in state.get("wrapper_changes", ())}


def _is_recording(base: VecEnv) -> bool:
    return isinstance(base, (DummyVecEnv, SubprocVecEnv, ShardedVecEnv)) and base.has_attr(RECORDER)


def shield_workers(env: VecEnv, signals: list[int]) -> None:
    """Have the subprocesses of ``env`` ignore ``signals``, which a terminal or a scheduler sends to a whole job."""
    base = env.unwrapped
    if isinstance(base, SubprocVecEnv) and _is_recording(base):
        # At exit, Python would send them SIGTERM and then wait for ever.
        for process in base.processes:
            Finalize(base, process.kill, exitpriority=0)
        base.env_method(RECORDER, "ignore_signals", signals)


def first_env_of(base: VecEnv) -> gym.Env | None:
    """The first env of an unwrapped VecEnv, if it lives in this process."""
    if isinstance(base, WorkerPoolVecEnv):
        return base.own_envs[0]
    return base.envs[0] if isinstance(base, DummyVecEnv) else None


def describe_env(env: VecEnv) -> dict[str, Any]:
    """The env's id, package, arguments, time limit and wrappers. Empty if the env cannot be asked."""
    base = env.unwrapped
    first_env = first_env_of(base)
    if first_env is not None:
        return describe_layers(first_env)
    if isinstance(base, GymnasiumVecEnv):
        return describe_vector_env(base.vector_env)
    try:
        if not (vars(base).get("closed") or vars(base).get("waiting")) and _is_recording(base):
            return base.env_method(RECORDER, "describe", indices=0)[0]
    except (EOFError, OSError, RankError):
        pass  # The workers are gone, which must not stop a model from being saved.
    return {}


def write_episodes(env: VecEnv, episodes: list[dict[str, Any]]) -> None:
    """Add episodes that were played elsewhere to the Monitor file of the first env."""
    base = env.unwrapped
    first_env = first_env_of(base)
    if first_env is not None:
        for episode in episodes:
            write_episode(first_env, episode)
    elif isinstance(base, GymnasiumVecEnv):
        base.monitor.write_episodes(episodes)
    elif episodes and _is_recording(base):
        base.env_method(RECORDER, "write_episodes", episodes, indices=0)


def _stacks(wrapper: VecFrameStack) -> list[Any]:
    return list(getattr(wrapper.stacked_obs, "sub_stacked_observations", {None: wrapper.stacked_obs}).values())


def _wrapper_state(wrapper: VecEnvWrapper) -> Any:
    if isinstance(wrapper, VecNormalize):
        return normalizer_state(wrapper)
    if isinstance(wrapper, VecFrameStack):
        return [stack.stacked_obs.copy() for stack in _stacks(wrapper)]
    if isinstance(wrapper, VecMonitor):
        return {**monitor_state(wrapper), **{name: deepcopy(getattr(wrapper, name)) for name in _MONITOR_COUNTS}}
    return plain_state_of(wrapper) if hasattr(type(wrapper), "state_dict") else None


def _set_wrapper_state(wrapper: VecEnvWrapper, state: Any) -> None:
    if isinstance(wrapper, VecNormalize):
        load_normalizer_state(wrapper, state)
    elif isinstance(wrapper, VecFrameStack):
        for stack, frames in zip(_stacks(wrapper), state, strict=True):
            stack.stacked_obs = frames.copy()
    elif isinstance(wrapper, VecMonitor):
        set_monitor_state(wrapper, state)
        vars(wrapper).update({name: state[name] for name in _MONITOR_COUNTS})
    elif state is not None:
        wrapper.load_state_dict(state)


def vec_wrapper_names(env: VecEnv) -> list[str]:
    """The VecEnv wrappers, outermost first, with our normaliser under SB3's name."""
    return ["VecNormalize" if isinstance(each, VecNormalize) else type(each).__name__ for each in wrappers_of(env)]


def env_state(env: VecEnv, crashed_after: float | None = None) -> dict[str, Any]:
    """The state of every VecEnv wrapper, and each env's episode if it was recorded.

    :param crashed_after: If a simulator has just crashed, the seconds that the run had taken. The envs are then not asked for
        their episodes.
    """
    base = env.unwrapped
    episodes: list[Any] | None
    if crashed_after is not None:
        episodes = [lost_recording("a simulator had crashed", crashed_after)] * base.num_envs
    else:
        episodes = base.env_method(RECORDER, "recording") if _is_recording(base) else None
    own = {"monitor": monitor_state(base._monitor)} if isinstance(base, RemoteVecEnv) else {}
    if isinstance(base, GymnasiumVecEnv):
        own = {"vector_env": vector_env_state(base, has_crashed=crashed_after is not None)}
    return {
        "wrappers": [_wrapper_state(wrapper) for wrapper in wrappers_of(env)],
        "wrapper_changes": [tuple(change) for change in _watch_on_wrappers(env).changes(is_thorough=True)],
        "episodes": episodes,
        **own,
    }


def set_env_state(env: VecEnv, state: dict[str, Any]) -> Replay:
    """Restore an ``env_state``. If the running episodes cannot be restored, everything else still is."""
    _watch_on_wrappers(env).restore(state.get("wrapper_changes", ()))
    for wrapper, wrapper_state in zip(wrappers_of(env), state["wrappers"], strict=True):
        _set_wrapper_state(wrapper, wrapper_state)
    lost = _watch_on_wrappers(env).unrestored(state.get("wrapper_changes", ()))
    base = env.unwrapped
    if isinstance(base, RemoteVecEnv) and "monitor" in state:
        set_monitor_state(base._monitor, state["monitor"])
    if isinstance(base, GymnasiumVecEnv) != ("vector_env" in state):
        raise InputError("Only one of the run's env and this one is a Gymnasium vector env. Build it as the run's was.")
    if isinstance(base, GymnasiumVecEnv):
        replay = set_vector_env_state(base, state["vector_env"])
        return Replay(replay.failure, lost + replay.lost)
    if not start_recording(env, is_reset=False) or state["episodes"] is None:
        return Replay(f"the envs of this {type(base).__name__} are out of reach (build it with sb3_ext.make_vec_env)", lost)
    failures = []
    for index, episode in enumerate(state["episodes"]):
        replay = base.env_method(RECORDER, "replay", episode, indices=index)[0]
        lost += replay.lost
        if replay.failure is not None:
            failures.append(f"env {index} cannot be restored: {replay.failure}")
    base._reset_seeds()  # Loading a model queues its seed for the next reset.
    return Replay(next(iter(failures), None), list(dict.fromkeys(lost)))


def undo_edits(env: VecEnv, state: dict[str, Any]) -> None:
    """Undo the changes made to the attributes of the envs and their wrappers since ``set_env_state``."""
    _watch_on_wrappers(env).restore(state.get("wrapper_changes", ()))
    if _is_recording(env.unwrapped):
        env.unwrapped.env_method(RECORDER, "restore_attributes")
