"""Unity's Obstacle Tower as a Gymnasium env."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.env_index import ENV_INDEX
from sb3_ext.spaces.presence import STATS_KEY

Towers = Literal["training", "evaluation"] | Sequence[int]

_N_TOWERS = 99_999
_EVALUATION_TOWERS = range(1001, 1006)
"""The seeds on which Unity's challenge evaluates."""
_WORKER_STRIDE = 257
"""The gap between the worker ids that one env tries, so that envs that start together never try the same id."""
_MOST_ATTEMPTS = 100
_IMAGE_SIDE = 84
_MOST_KEYS = 5
_LONGEST_TIME = 10_000


def _configured_seed(env: Any) -> int | None:
    """The tower seed that the user set through the package's ``seed()`` or ``config``, if any. A negative one means none."""
    seed = getattr(env, "_seed", None)
    if seed is None:
        seed = (getattr(env, "config", None) or {}).get("tower-seed")
    return None if seed is None or seed < 0 else int(seed)


def _tower_seeds(towers: Towers) -> Sequence[int] | None:
    """Check ``towers``, and return the seeds to play in turn, or ``None`` for the training towers."""
    if isinstance(towers, str) and towers in ("training", "evaluation"):
        return None if towers == "training" else _EVALUATION_TOWERS
    is_list = isinstance(towers, (list, tuple, range)) and len(towers) > 0
    if not is_list or not all(isinstance(seed, (int, np.integer)) and 0 <= seed < _N_TOWERS for seed in towers):
        raise ValueError(f"towers must be 'training', 'evaluation' or a list of seeds below {_N_TOWERS}, not {towers!r}.")
    return list(map(int, towers))


class ObstacleTowerEnv(gym.Env):
    """Unity's Obstacle Tower as a Gymnasium env.

    The observation is a Dict of ``visual``, an 84 by 84 RGB image in bytes, and ``vector``, the number of keys held and the
    time left, both scaled. Running out of time is a termination, not a truncation. ``info["floor"]`` is the highest floor that
    the episode has reached.

    :param env: An env of the package ``obstacle_tower_env``, version 2 or later, built with ``retro=False``.
    :param towers: ``"evaluation"`` plays the towers 1001 to 1005 in turn, and ``"training"`` draws from all the others. A list
        of seeds is played in turn. A ``tower-seed`` that was set on ``env`` overrides this argument.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 12}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, env: Any, *, towers: Towers = "training") -> None:
        if not hasattr(env.observation_space, "spaces"):
            raise ValueError("ObstacleTowerEnv needs the image, the keys and the time apart. Build the env with retro=False.")
        self.tower = env
        own = _configured_seed(env)
        self._towers = _tower_seeds(towers if own is None else [own])
        self._turn = -1
        visual = spaces.Box(0, 255, (_IMAGE_SIDE, _IMAGE_SIDE, 3), np.uint8)
        self.observation_space = spaces.Dict(visual=visual, vector=spaces.Box(0, np.inf, (2,)))
        self.action_space = spaces.MultiDiscrete(env.action_space.nvec)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._turn = self._turn + 1 if seed is None else seed  # Envs with consecutive seeds begin in different towers.
        self.tower.seed(self._draw_tower() if self._towers is None else self._towers[self._turn % len(self._towers)])
        self._floor = 0
        return self._observe(self.tower.reset()), {}

    def _draw_tower(self) -> int:
        seed = int(self.np_random.integers(_N_TOWERS - len(_EVALUATION_TOWERS)))
        return seed if seed < _EVALUATION_TOWERS.start else seed + len(_EVALUATION_TOWERS)

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, done, info = self.tower.step(np.array(action))
        if "current_floor" not in info:
            raise ValueError("The tower's info has no 'current_floor'. Use version 2 or later of Obstacle Tower.")
        self._floor = max(self._floor, int(info["current_floor"]))
        # The tower's info holds Unity's whole message, which a VecEnv would copy at every step.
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
    """``launch`` through ``start_tower``: the package's class, or a function that starts a tower under another Python."""
    kwargs = {"realtime_mode": render_mode == "human", **kwargs, "retro": False}
    towers = kwargs.pop("towers", "training")
    _tower_seeds(towers)  # Refuse a bad value before Unity starts.
    # ML-Agents notices a port that is in use, but not one that another process is just taking.
    first = kwargs.pop("worker_id", 0) + ENV_INDEX.get()
    for attempt in range(_MOST_ATTEMPTS):
        try:
            return ObstacleTowerEnv(start_tower(worker_id=first + attempt * _WORKER_STRIDE, **kwargs), towers=towers)
        except Exception as error:  # Matched by name, since the class has moved between releases of ML-Agents.
            if getattr(error, "class_name", type(error).__name__) != "UnityWorkerInUseException":
                raise
    raise OSError(f"The ports of {_MOST_ATTEMPTS} Obstacle Tower workers are taken. End the towers that still run.")
