"""Restoring an env to the middle of an episode, by replaying the episode's actions.

Pickling would not do: many envs, MuJoCo's among them, pickle only their constructor's arguments.
"""

import hashlib
import math
import signal
import time
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import repeat
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ext.core.objects import fingerprint
from sb3_ext.core.plain_data import is_plain
from sb3_ext.core.watch import Change
from sb3_ext.envs.attributes import adjust, why_not_adjustable
from sb3_ext.envs.carried_state import CarriedState, layers_of
from sb3_ext.envs.monitor import log_file_of, monitor_state, set_monitor_state, write_episode

RECORDER = "episode_recorder"
LONGEST_EPISODE = 100_000
"""Longer episodes are not recorded, so that a checkpoint stays small even if an episode never ends."""
_WALL_TIME_PER_SCAN_TIME = 50  # Between checkpoints, thorough scans take at most 1/50 of the wall time.
_SECONDS_TO_SPARE = 0.1  # How much unused scanning time may be saved up for a burst.
_READ_ONLY_METHODS = (RECORDER, "action_masks", "compute_reward", "render")


class Replay(NamedTuple):
    """The outcome of restoring an episode.

    :param failure: Why the episode could not be restored, or ``None`` if it was.
    :param lost: The names of the attributes that could not be restored.
    """

    failure: str | None
    lost: list[str]


def _fingerprint(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _fingerprint(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_fingerprint(item) for item in value]
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]


def _copy_of(action: Any) -> Any:
    return action if isinstance(action, np.generic) else deepcopy(action)


def _packed(actions: list[Any]) -> Any:
    if actions and isinstance(actions[0], dict):
        return {key: np.array([action[key] for action in actions]) for key in actions[0]}
    return np.array(actions)


def _unpacked(packed: Any) -> list[Any]:
    if isinstance(packed, dict):
        return [dict(zip(packed, values, strict=True)) for values in zip(*packed.values(), strict=True)]
    return list(packed)


def comparable(value: Any) -> Any:
    """An env's argument as plain data, or its type's name if it is something else."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): comparable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [comparable(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__


def describe_layers(env: gym.Env) -> dict[str, Any]:
    """The env's id, package, arguments, time limit and wrappers as plain data, to tell it from another env."""
    *wrappers, base = layers_of(env)
    spec = env.unwrapped.spec
    arguments = {} if spec is None else {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    limits = [int(layer._max_episode_steps) for layer in wrappers if isinstance(layer, gym.wrappers.TimeLimit)]
    unseen = (Monitor, gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing)
    return {
        "id": str(base.metadata.get("name", type(base).__name__)) if spec is None else spec.id,
        "package": type(base).__module__.partition(".")[0],
        "arguments": comparable(arguments),
        "time limit": min(limits, default=None),
        "wrappers": [type(layer).__name__ for layer in wrappers if not isinstance(layer, unseen)],
    }


def lost_recording(reason: str, seconds: float) -> dict[str, Any]:
    """A stand-in for the ``recording`` of an env that cannot be asked. On resuming, its Monitors keep all their rows."""
    return {"every_monitor": {"seconds": seconds, "file_size": None}, "episode": reason}


def _plain(changes: list[Change]) -> list[tuple[Any, ...]]:
    return [tuple(change) for change in changes]


def _stored(state: dict[str, Any]) -> dict[str, Any]:
    return {**state, "changes": _plain(state["changes"])}


class EpisodeRecorder:
    """Records the current episode: how it was reset, its actions, and the changes made to the env between steps.

    Recording does not change the env's behaviour. The recorder replaces the env's ``step``, ``reset`` and ``get_wrapper_attr``
    on the instance, since a wrapper would hide the env from ``set_attr``. A VecEnv calls the recorder's methods as
    ``env_method(RECORDER, name, ...)``.

    :param first_seed: If the env has just had its first reset, the best guess at that reset's seed. ``replay`` detects a wrong
        guess.
    """

    def __init__(self, env: gym.Env, first_seed: int | None = None) -> None:
        self._env = env
        self._env_step = env.step
        self._env_reset = env.reset
        self._env_attribute = env.get_wrapper_attr
        self._carried = None if first_seed is None else CarriedState(env)
        self._seed = first_seed
        self._latest_seed = first_seed
        self._options: dict[str, Any] | None = None
        self._before_reset: dict[str, Any] | None = None
        self._actions: list[Any] = []
        self._last_result: Any = None
        self._edits: dict[int, list[Change]] = {}
        """The changes that were made from outside in this episode, keyed by the number of actions before them."""
        self._adjusted: dict[str, Any] = {}
        """The last value that ``adjust`` gave each name before this episode."""
        self._adjustments: dict[int, list[tuple[str, Any]]] = {}
        """The calls to ``adjust`` in this episode, keyed by the number of actions before them."""
        self._before_edit: list[Change] | None = None
        self._is_edit_thorough = False
        self._thorough_at = 0.0
        self._restored: dict[str, Any] | None = None
        vars(env).update({"step": self._step, "reset": self._reset, "get_wrapper_attr": self._attribute, RECORDER: self._call})
        for monitor in self._monitors():
            log_file_of(monitor)

    def _call(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args)

    def _attribute(self, name: str) -> Any:
        attribute = self._env_attribute(name)
        if callable(attribute) and name not in _READ_ONLY_METHODS:
            self.expect_edit()
        return attribute

    def adjust(self, name: str, value: Any) -> None:
        """Call ``attributes.adjust``. A replay repeats the call, and so also restores state that a ``Watch`` cannot see."""
        adjust(self._env, name, deepcopy(value))
        self._adjustments.setdefault(len(self._actions), []).append((name, value))

    def why_not_adjustable(self, name: str) -> str | None:
        """See ``attributes.why_not_adjustable``."""
        return why_not_adjustable(self._env, name)

    def expect_edit(self) -> None:
        """Snapshot the env's attributes, because outside code such as a curriculum may be about to change them."""
        if self._carried is not None and self._before_edit is None and len(self._actions) <= LONGEST_EPISODE:
            self._is_edit_thorough = time.monotonic() >= self._thorough_at
            self._before_edit = self._changes_around_edit()

    def _changes_around_edit(self) -> list[Change]:
        assert self._carried is not None
        started = time.monotonic()
        changes = self._carried.watch.changes(is_thorough=self._is_edit_thorough)
        if self._is_edit_thorough:
            earliest = max(self._thorough_at, started - _WALL_TIME_PER_SCAN_TIME * _SECONDS_TO_SPARE)
            self._thorough_at = earliest + _WALL_TIME_PER_SCAN_TIME * (time.monotonic() - started)
        return changes

    def _note_edit(self) -> None:
        before = {(change.path, change.how): fingerprint(change.value) for change in self._before_edit or ()}
        after = self._changes_around_edit()
        edits = [change for change in after if before.get((change.path, change.how)) != fingerprint(change.value)]
        if edits:
            self._edits.setdefault(len(self._actions), []).extend(edits)
        self._before_edit = None

    def _reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self._before_edit is not None:
            self._note_edit()
        self._seed = kwargs.get("seed")
        self._options = kwargs.get("options")
        self._actions = []
        self._edits = {}
        for adjustments in self._adjustments.values():
            self._adjusted.update(adjustments)
        self._adjustments = {}
        self._restored = None
        if self._carried is not None:
            # The first episode shows which large values the env changes itself.
            self._before_reset = self._carried.capture(is_thorough=self._before_reset is None)
        result = self._env_reset(**kwargs)
        if self._carried is None:
            self._carried = CarriedState(self._env)
        elif self._seed is not None:
            self._carried.find_generators()
        if self._seed is not None:
            self._latest_seed = self._seed
        self._last_result = result[:1]
        return result

    def _step(self, action: Any) -> tuple[Any, ...]:
        if self._before_edit is not None:
            self._note_edit()
        if len(self._actions) <= LONGEST_EPISODE:
            self._actions.append(action.copy() if type(action) is np.ndarray else _copy_of(action))
        result = self._env_step(action)
        self._last_result = result
        return result

    def _monitors(self) -> list[Monitor]:
        return [layer for layer in layers_of(self._env) if isinstance(layer, Monitor)]

    def _rewind_monitors(self, recording: dict[str, Any]) -> None:
        states = recording["monitors"] if "monitors" in recording else repeat(recording["every_monitor"])
        for monitor, state in zip(self._monitors(), states, strict=False):
            set_monitor_state(monitor, state)

    def recording(self) -> dict[str, Any]:
        """The Monitors' state and the episode so far, as plain data. If there is no episode to replay, a string says why."""
        monitors = [monitor_state(monitor) for monitor in self._monitors()]
        if self._carried is None:
            return {"monitors": monitors, "episode": "it had not been reset"}
        if self._before_edit is not None:
            self._note_edit()
        now = _stored(self._carried.capture(is_thorough=True))
        episode = {
            "latest_seed": self._latest_seed,
            "before_reset": self._before_reset and _stored(self._before_reset),
            "reset": {"seed": self._seed} | ({} if self._options is None else {"options": self._options}),
            "actions": _packed(self._actions),
            "edits": {step: _plain(changes) for step, changes in self._edits.items()},
            "adjusted": dict(self._adjusted),
            "adjustments": deepcopy(self._adjustments),
            "last_result": self._last_result and _fingerprint(self._last_result[:2]),
            "now": now,
        }
        if len(self._actions) > LONGEST_EPISODE:
            failure = f"its episode was longer than {LONGEST_EPISODE:,} steps"
        elif not is_plain(episode):
            failure = "its state_dict(), its reset options or its actions are not plain data"
        else:
            return {"monitors": monitors, "episode": episode}
        attributes = now if is_plain(now) else {"changes": now["changes"]}
        return {"monitors": monitors, "episode": failure, "now": attributes}

    def replay(self, recording: dict[str, Any]) -> Replay:
        """Restore the env to the end of a ``recording``. If the episode cannot be replayed, the attributes are still set."""
        self._rewind_monitors(recording)
        episode = recording["episode"]
        now = recording.get("now") if isinstance(episode, str) else episode["now"]
        try:
            failure = episode if isinstance(episode, str) else self._replay(episode)
            if now is not None and self._carried is None:
                self._reset(seed=0)
            self._restored = now
            self.restore_attributes()
        except Exception as error:  # In a subprocess it would end the worker, and with it the run.
            self._restored = None
            return Replay(f"playing its episode again raised {error!r}", [])
        finally:
            self._rewind_monitors(recording)  # A replay that went astray may have logged an episode.
        if self._restored is None or self._carried is None:
            return Replay(failure, [])
        return Replay(failure, self._carried.watch.unrestored(self._restored.get("changes", ())))

    def restore_attributes(self) -> None:
        """Undo what has been done to the env's attributes since a ``replay``, unless a new episode has begun."""
        if self._restored is not None and self._carried is not None:
            self.expect_edit()
            self._carried.restore_attributes(self._restored)

    def _replay(self, episode: dict[str, Any]) -> str | None:
        # When a large value changed is not known. Assume after the last step, and failing that, before the episode.
        slow_changes = [change for change in map(Change._make, episode["now"].get("changes", ())) if change.is_slow]
        if not (self._play(episode, []) or (slow_changes and self._play(episode, slow_changes))):
            return "playing its episode again gave another observation or reward, so it depends on more than we can see"
        assert self._carried is not None
        self._thorough_at = 0.0
        self.expect_edit()
        self._carried.restore(episode["now"])  # A callback may have changed the env since its last step.
        return None

    def _play(self, episode: dict[str, Any], early_changes: list[Change]) -> bool:
        """Replay ``episode``, with ``early_changes`` applied first. Returns whether its last observation and reward match."""
        if episode["before_reset"] is not None:
            self._reset(seed=episode["latest_seed"])  # Creates the generators whose state is restored next.
            assert self._carried is not None
            self._adjust_again(episode.get("adjusted", {}).items())
            self._carried.restore(episode["before_reset"])
        if self._carried is not None:
            self._carried.watch.restore(early_changes)
        self._reset(**episode["reset"])
        assert self._carried is not None
        edits = episode.get("edits", {})
        adjustments = episode.get("adjustments", {})
        for step, action in enumerate(_unpacked(episode["actions"])):
            self._adjust_again(adjustments.get(step, ()))
            if step in edits:
                self._carried.watch.restore(edits[step])
                self._edits[step] = list(map(Change._make, edits[step]))
            if any(self._step(action)[2:4]):
                return False
        is_same = episode["last_result"] in (None, _fingerprint(self._last_result[:2]))
        self._adjust_again(adjustments.get(len(self._actions), ()))
        return is_same

    def _adjust_again(self, adjustments: Iterable[tuple[str, Any]]) -> None:
        for name, value in adjustments:
            self.adjust(name, value)

    def write_episodes(self, episodes: list[dict[str, Any]]) -> None:
        """See ``write_episode``."""
        for episode in episodes:
            write_episode(self._env, episode)

    def describe(self) -> dict[str, Any]:
        """See ``describe_layers``."""
        return describe_layers(self._env)

    def ignore_signals(self, numbers: list[int]) -> None:
        """Make the env's subprocess ignore the signals that stop the whole job, since saving a checkpoint needs the env."""
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)


def add_recorders(envs: Sequence[gym.Env], reset_seeds: Sequence[int | None], is_reset: bool) -> None:
    """Give an ``EpisodeRecorder`` to each env that has none.

    :param reset_seeds: The seed of each env's latest reset, or ``None`` where it is unknown.
    :param is_reset: Whether the envs have just been reset.
    """
    for env, seed in zip(envs, reset_seeds, strict=True):
        if RECORDER not in vars(env):
            first_seed = env.unwrapped.np_random_seed if seed is None else seed
            EpisodeRecorder(env, first_seed if is_reset else None)
