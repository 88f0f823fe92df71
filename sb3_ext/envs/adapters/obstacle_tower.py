"""Unity's Obstacle Tower as a Gymnasium env."""

from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.spaces.presence import STATS_KEY

_N_TOWERS, _MOST_WORKERS = 100, 1000
_IMAGE_SIDE, _MOST_KEYS, _LONGEST_TIME = 84, 5, 10_000
_WORKER_IDS = count()


class ObstacleTowerEnv(gym.Env):
    """An env of the package ``obstacle_tower_env``, version 2 or later, built with ``retro=False``.

    The observation is ``visual``, 84 by 84 in bytes, and ``vector``: the keys and the time that is left. Running out of that
    time ends an episode for good. ``info["floor"]`` is the highest floor that the episode has reached.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 12}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, env: Any) -> None:
        if not hasattr(env.observation_space, "spaces"):
            raise ValueError("ObstacleTowerEnv needs the image, the keys and the time apart. Build the env with retro=False.")
        self.tower = env
        visual = spaces.Box(0, 255, (_IMAGE_SIDE, _IMAGE_SIDE, 3), np.uint8)
        self.observation_space = spaces.Dict(visual=visual, vector=spaces.Box(0, np.inf, (2,)))
        self.action_space = spaces.MultiDiscrete(env.action_space.nvec)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.tower.seed(int(self.np_random.integers(_N_TOWERS)))  # One seed would keep it in one tower.
        self._floor = 0
        return self._observe(self.tower.reset()), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, done, info = self.tower.step(np.array(action))
        if "current_floor" not in info:
            raise ValueError("The tower's info has no 'current_floor'. Use version 2 or later of Obstacle Tower.")
        self._floor = max(self._floor, int(info["current_floor"]))
        # Its own info holds Unity's whole message, which a VecEnv would copy at every step.
        return self._observe(obs), float(reward), bool(done), False, {"floor": self._floor, STATS_KEY: {"floor": self._floor}}

    def _observe(self, obs: Any) -> dict[str, np.ndarray]:
        image, keys, time_left, *_ = obs
        self._frame = image if image.dtype == np.uint8 else np.rint(255 * image).astype(np.uint8)
        rows, columns = (np.arange(_IMAGE_SIDE) * side // _IMAGE_SIDE for side in image.shape[:2])
        vector = np.array([keys / _MOST_KEYS, max(np.asarray(time_left).item(), 0) / _LONGEST_TIME], np.float32)
        return {"visual": self._frame[np.ix_(rows, columns)], "vector": vector}

    def render(self) -> Any:
        return self._frame

    def close(self) -> None:
        self.tower.close()


def launch(render_mode: str | None = None, **kwargs: Any) -> ObstacleTowerEnv:
    """Start a tower with the package's own ``kwargs``, such as ``environment_filename``, on a port that is free."""
    try:
        tower_class = import_module("obstacle_tower_env").ObstacleTowerEnv
    except ImportError as error:
        raise ImportError(
            f"obstacle_tower_env cannot be imported ({error}). Get it and its binary from Unity, install it under an old "
            "Python, and pass that as --env-python or python=."
        ) from error
    return launch_with(tower_class, render_mode, **kwargs)


def launch_with(start_tower: Callable[..., object], /, render_mode: str | None = None, **kwargs: Any) -> ObstacleTowerEnv:
    """The same, given the package's class or a function that starts one under another Python."""
    kwargs = {"realtime_mode": render_mode == "human", **kwargs, "retro": False}
    first = kwargs.pop("worker_id", 0)
    for _ in range(_MOST_WORKERS):
        try:
            return ObstacleTowerEnv(start_tower(worker_id=first + next(_WORKER_IDS) % _MOST_WORKERS, **kwargs))
        except Exception as error:  # Its module has moved between releases of ML-Agents.
            if getattr(error, "class_name", type(error).__name__) != "UnityWorkerInUseException":
                raise
    raise OSError(f"The ports of {_MOST_WORKERS} Obstacle Tower workers are taken. End the towers that still run.")
