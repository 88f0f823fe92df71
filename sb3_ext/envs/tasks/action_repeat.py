"""Holding an action for several steps of a simulator."""

from typing import Any, SupportsFloat

import gymnasium as gym

from sb3_ext.core.checks import check_count


class ActionRepeat(gym.Wrapper):
    """Apply each action for ``n_steps`` steps, or until the episode ends, and pay the sum of their rewards.

    In a muscle model, one step is too short for an action to have much effect. Newer versions of Gymnasium have such a
    wrapper, but MyoSuite does not install beside them.
    """

    def __init__(self, env: gym.Env, n_steps: int) -> None:
        check_count("n_steps", n_steps)
        super().__init__(env)
        self.n_steps = n_steps
        if fps := env.metadata.get("render_fps"):  # A film has one frame for each action.
            self.metadata = {**env.metadata, "render_fps": fps / n_steps}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.n_steps):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info
