"""What Assistive Gym's envs lack: seeding that reaches all their parts, offscreen rendering, and a complete ``close``."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

_WIDTH = 480
_HEIGHT = 360
_EYE = (0.5, -0.75, 1.5)
_TARGET = (-0.2, 0.0, 0.75)
_UP = (0.0, 0.0, 1.0)


class BulletTask:
    """Wraps an env of Assistive Gym 0.1 or 1.0, and forwards all other attributes to it."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def seed(self, seed: int) -> None:
        generator = getattr(self.env, "np_random", None)
        if isinstance(generator, np.random.RandomState):
            # The env's seed() would make a new generator, while its world and human builders keep the old one.
            generator.seed(seed)
        else:
            self.env.seed(seed)

    def open_window(self) -> None:
        self.env.render()

    def render(self) -> np.ndarray:
        """An RGB frame from PyBullet's software renderer, which needs no display."""
        bullet = import_module("pybullet")
        view = bullet.computeViewMatrix(_EYE, _TARGET, _UP)
        projection = bullet.computeProjectionMatrixFOV(60, _WIDTH / _HEIGHT, 0.01, 100)
        pixels = bullet.getCameraImage(_WIDTH, _HEIGHT, view, projection, physicsClientId=self.env.id)[2]
        return np.asarray(pixels, np.uint8).reshape(_HEIGHT, _WIDTH, 4)[..., :3].copy()

    def close(self) -> None:
        self.env.close()
        client = getattr(self.env, "id", None)
        if isinstance(client, int):
            import_module("pybullet").disconnect(client)
            self.env.id = None  # The next env may get the same number.
