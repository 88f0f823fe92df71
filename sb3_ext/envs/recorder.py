"""Bringing an env back to the middle of an episode, by playing the episode again.

Pickling would not do: many envs, MuJoCo's among them, pickle only their constructor's arguments.
"""

import hashlib
import os
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_ext.envs.carried_state import CarriedState, layers_of
from sb3_ext.envs.monitor import monitor_state, set_monitor_state

LONGEST_EPISODE = 100_000
"""Longer episodes are not recorded, so that a checkpoint stays small even if an episode never ends."""


def _fingerprint(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _fingerprint(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_fingerprint(item) for item in value]
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]


def _packed(actions: list[Any]) -> Any:
    if actions and isinstance(actions[0], dict):
        return {key: np.array([action[key] for action in actions]) for key in actions[0]}
    return np.array(actions)


def _unpacked(packed: Any) -> list[Any]:
    if isinstance(packed, dict):
        return [dict(zip(packed, values, strict=True)) for values in zip(*packed.values(), strict=True)]
    return list(packed)


def describe_layers(env: gym.Env) -> dict[str, Any]:
    """What tells one env from another, as plain data."""
    base, spec = env.unwrapped, env.unwrapped.spec
    arguments = {} if spec is None else spec.kwargs
    limits = [vars(layer).get("_max_episode_steps") for layer in layers_of(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    unseen = (EpisodeRecorder, Monitor, gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing)
    return {
        "id": base.metadata.get("name", type(base).__name__) if spec is None else spec.id,
        "package": type(base).__module__.partition(".")[0],
        "arguments": {k: v for k, v in arguments.items() if isinstance(v, (bool, int, float, str)) and k != "render_mode"},
        "time limit": min(limits, default=None),  # type: ignore[type-var]
        "wrappers": [type(layer).__name__ for layer in list(layers_of(env))[:-1] if not isinstance(layer, unseen)],
    }


class EpisodeRecorder(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Notes how the episode under way began, and its actions. It changes nothing that the env does.

    :param first_seed: For an env that has just had its first reset, the seed of that reset, as far as it is known.
        ``replay`` finds out if it was wrong.
    """

    def __init__(self, env: gym.Env, first_seed: int | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._carried = None if first_seed is None else CarriedState(env)
        self._latest_seed = self._seed = first_seed
        self._options: dict[str, Any] | None = None
        self._before_reset: dict[str, Any] | None = None
        self._actions: list[Any] = []
        self._last_result: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._seed, self._options, self._actions = seed, options, []
        self._before_reset = None if self._carried is None else self._carried.capture()
        obs, info = self.env.reset(seed=seed, options=options)
        if self._carried is None:
            self._carried = CarriedState(self.env)
        elif seed is not None:
            self._carried.find_generators()
        self._latest_seed = self._latest_seed if seed is None else seed
        self._last_result = (obs,)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if len(self._actions) <= LONGEST_EPISODE:
            self._actions.append(deepcopy(action) if type(action) is dict else np.array(action))
        result = self.env.step(action)
        self._last_result = result[:2]
        return result

    def _monitors(self) -> list[Monitor]:
        return [layer for layer in layers_of(self.env) if isinstance(layer, Monitor)]

    def _rewind_monitors(self, episode: dict[str, Any]) -> None:
        for monitor, state in zip(self._monitors(), episode["monitors"], strict=False):
            set_monitor_state(monitor, state)

    def recorded_episode(self) -> dict[str, Any]:
        """The episode so far, as plain data."""
        return {
            "monitors": [monitor_state(monitor) for monitor in self._monitors()],
            "seed": self._seed,
            "options": self._options,
            "latest_seed": self._latest_seed,
            "before_reset": self._before_reset and self._carried and self._carried.as_plain_data(self._before_reset),
            "actions": _packed(self._actions) if len(self._actions) <= LONGEST_EPISODE else None,
            "last_result": self._last_result and _fingerprint(self._last_result),
        }

    def replay(self, episode: dict[str, Any]) -> str | None:
        """Return to the end of a ``recorded_episode``, or say why that failed."""
        self._rewind_monitors(episode)
        if episode["actions"] is None:
            return f"its episode was longer than {LONGEST_EPISODE:,} steps"
        try:
            if episode["before_reset"] is not None:
                self.reset(seed=episode["latest_seed"])  # Makes the generators.
                assert self._carried is not None
                self._carried.restore(episode["before_reset"])
            self.reset(seed=episode["seed"], options=episode["options"])
            has_ended = any(any(self.step(action)[2:4]) for action in _unpacked(episode["actions"]))
        except Exception as error:  # In a subprocess it would end the worker, and with it the run.
            return f"playing its episode again raised {error!r}"
        finally:
            self._rewind_monitors(episode)  # A replay that went astray may have logged an episode.
        if has_ended or episode["last_result"] not in (None, _fingerprint(self._last_result)):
            return (
                "playing its episode again gave another observation or reward, so it depends on more than its own generators"
            )
        return None

    def describe_recorded_env(self) -> dict[str, Any]:
        """See ``describe_layers``."""
        return describe_layers(self)

    def leave_process_group(self) -> None:
        """In a subprocess: outlive the Ctrl-C that asks the parent to save, since saving needs this env."""
        if hasattr(os, "setpgid"):
            os.setpgid(0, 0)
