"""Two actions are equally good. Which policies keep both? Writes two_modes.png. Usage: two_modes.py [STEPS]"""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3 import SAC

from sb3_ext import GAC, make_vec_env

PEAKS = (0.0, 0.7)  # If they lay either side of 0, keeping the mean action there would be enough to keep both.


def reward(action: np.ndarray) -> np.ndarray:
    return 1 - 3 * np.abs(action - PEAKS).min(axis=-1)


class TwoPeaks(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(1, np.float32), reward(action).item(), True, False, {}


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 16_000
algorithms = {f"GAC, {kernel}": partial(GAC, kernel=kernel) for kernel in ("energy", "gaussian", "mean_action")}
algorithms["SAC"] = partial(SAC, ent_coef="auto_0.1")  # From 1, the weight of its entropy would take long to settle.
figure = Figure((10, 2.6), layout="constrained")
for axes, (name, algorithm) in zip(figure.subplots(1, 4, sharey=True), algorithms.items(), strict=True):
    env = make_vec_env(TwoPeaks, n_envs=8)
    model = algorithm("MlpPolicy", env, 1e-3, learning_starts=1000, policy_kwargs={"net_arch": [64, 64]}, seed=0).learn(steps)
    actions = model.predict(np.zeros((10_000, 1), np.float32))[0]
    left, right = (np.mean(np.abs(actions - peak) < 0.15) for peak in PEAKS)
    print(f"{name}: {left:.0%} of actions near the left peak, {right:.0%} near the right, return {reward(actions).mean():.2f}")

    axes.hist(actions, bins=40, range=(-1, 1), weights=np.full(actions.shape, 1 / len(actions)))
    axes.set(title=name, xlabel="action")
    for peak in PEAKS:
        axes.axvline(peak, color="grey", linestyle=":")
figure.axes[0].set_ylabel("share of actions")
figure.savefig("two_modes.png", dpi=100)
