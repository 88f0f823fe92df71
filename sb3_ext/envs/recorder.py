"""Bringing an env back to the middle of an episode, by playing the episode again.

Pickling would not do: many envs, MuJoCo's among them, pickle only their constructor's arguments.
"""

import hashlib
import math
import signal
from copy import deepcopy
from itertools import repeat
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ext.base.plain_data import is_plain
from sb3_ext.envs.carried_state import CarriedState, layers_of
from sb3_ext.envs.monitor import monitor_state, set_monitor_state, write_episode

RECORDER = "episode_recorder"
LONGEST_EPISODE = 100_000
"""Longer episodes are not recorded, so that a checkpoint stays small even if an episode never ends."""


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


def _comparable(value: Any) -> Any:
    """An env's argument as plain data, or its type's name if it is something else."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_comparable(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return "nan"
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__


def describe_layers(env: gym.Env) -> dict[str, Any]:
    """What tells one env from another, as plain data."""
    (*wrappers, base), spec = layers_of(env), env.unwrapped.spec
    arguments = {} if spec is None else {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
    limits = [int(layer._max_episode_steps) for layer in wrappers if isinstance(layer, gym.wrappers.TimeLimit)]
    unseen = (Monitor, gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing)
    return {
        "id": str(base.metadata.get("name", type(base).__name__)) if spec is None else spec.id,
        "package": type(base).__module__.partition(".")[0],
        "arguments": _comparable(arguments),
        "time limit": min(limits, default=None),
        "wrappers": [type(layer).__name__ for layer in wrappers if not isinstance(layer, unseen)],
    }


def lost_recording(reason: str, seconds: float) -> dict[str, Any]:
    """In place of the ``recording`` of an env that can no longer be asked. Its Monitors go on with the rows that they have."""
    return {"every_monitor": {"seconds": seconds, "file_size": None}, "episode": reason}


class EpisodeRecorder:
    """Notes how the episode under way began, and its actions. It changes nothing that the env does.

    It takes over the env's ``step`` and ``reset``, since a wrapper would hide the env from ``set_attr``. A VecEnv reaches
    its methods as ``env_method(RECORDER, name, ...)``.

    :param first_seed: For an env that has just had its first reset, the seed of that reset, as far as it is known.
        ``replay`` finds out if it was wrong.
    """

    def __init__(self, env: gym.Env, first_seed: int | None = None) -> None:
        self._env, self._env_step, self._env_reset = env, env.step, env.reset
        self._carried = None if first_seed is None else CarriedState(env)
        self._latest_seed = self._seed = first_seed
        self._options: dict[str, Any] | None = None
        self._before_reset: dict[str, Any] | None = None
        self._actions: list[Any] = []
        self._last_result: Any = None
        vars(env).update({"step": self._step, "reset": self._reset, RECORDER: self._call})

    def _call(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args)

    def _reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._seed, self._options, self._actions = kwargs.get("seed"), kwargs.get("options"), []
        self._before_reset = None if self._carried is None else self._carried.capture()
        result = self._env_reset(**kwargs)
        if self._carried is None:
            self._carried = CarriedState(self._env)
        elif self._seed is not None:
            self._carried.find_generators()
        self._latest_seed = self._latest_seed if self._seed is None else self._seed
        self._last_result = result[:1]
        return result

    def _step(self, action: Any) -> tuple[Any, ...]:
        if len(self._actions) <= LONGEST_EPISODE:
            self._actions.append(action.copy() if type(action) is np.ndarray else _copy_of(action))
        self._last_result = result = self._env_step(action)
        return result

    def _monitors(self) -> list[Monitor]:
        return [layer for layer in layers_of(self._env) if isinstance(layer, Monitor)]

    def _rewind_monitors(self, recording: dict[str, Any]) -> None:
        states = recording["monitors"] if "monitors" in recording else repeat(recording["every_monitor"])
        for monitor, state in zip(self._monitors(), states, strict=False):
            set_monitor_state(monitor, state)

    def recording(self) -> dict[str, Any]:
        """The Monitors and the episode so far, as plain data. In place of an episode, a string says why there is none."""
        return {"monitors": [monitor_state(monitor) for monitor in self._monitors()], "episode": self._episode()}

    def _episode(self) -> dict[str, Any] | str:
        if self._carried is None:
            return "it had not been reset"
        if len(self._actions) > LONGEST_EPISODE:
            return f"its episode was longer than {LONGEST_EPISODE:,} steps"
        episode = {
            "latest_seed": self._latest_seed,
            "before_reset": self._before_reset and self._carried.as_plain_data(self._before_reset),
            "reset": {"seed": self._seed} | ({} if self._options is None else {"options": self._options}),
            "actions": _packed(self._actions),
            "last_result": self._last_result and _fingerprint(self._last_result[:2]),
            "now": self._carried.as_plain_data(self._carried.capture()),
        }
        return episode if is_plain(episode) else "its state_dict(), its reset options or its actions are not plain data"

    def replay(self, recording: dict[str, Any]) -> str | None:
        """Return to the end of a ``recording``, or say why that failed."""
        self._rewind_monitors(recording)
        if isinstance(recording["episode"], str):
            return recording["episode"]
        try:
            return self._play(recording["episode"])
        except Exception as error:  # In a subprocess it would end the worker, and with it the run.
            return f"playing its episode again raised {error!r}"
        finally:
            self._rewind_monitors(recording)  # A replay that went astray may have logged an episode.

    def _play(self, episode: dict[str, Any]) -> str | None:
        if episode["before_reset"] is not None:
            self._reset(seed=episode["latest_seed"])  # Makes the generators.
            assert self._carried is not None
            self._carried.restore(episode["before_reset"])
        self._reset(**episode["reset"])
        has_ended = any(any(self._step(action)[2:4]) for action in _unpacked(episode["actions"]))
        if has_ended or episode["last_result"] not in (None, _fingerprint(self._last_result[:2])):
            return "playing its episode again gave another observation or reward, so it depends on more than we can see"
        assert self._carried is not None
        self._carried.restore(episode["now"])  # A callback may have changed the env since its reset.
        return None

    def write_episodes(self, episodes: list[dict[str, Any]]) -> None:
        """See ``write_episode``."""
        for episode in episodes:
            write_episode(self._env, episode)

    def describe(self) -> dict[str, Any]:
        """See ``describe_layers``."""
        return describe_layers(self._env)

    def ignore_signals(self, numbers: list[int]) -> None:
        """In a subprocess: outlive the signals that ask the whole job to stop, since saving needs this env."""
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
