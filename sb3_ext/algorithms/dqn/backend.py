"""What DQN asks of a back end."""

from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import QNetwork


class Backend(Protocol):
    """Runs one ``DQNPolicy``, which stays the only owner of its weights and its optimiser's state."""

    def is_current(self, policy: Any) -> bool:
        """Whether this back end still runs ``policy`` as it now is."""

    def greedy_actions(self, network: QNetwork, obs: Any, n_rows: int) -> np.ndarray:
        """Under the policy's ``q_net``, or under a copy of it."""

    def noise_distance(self, obs: Any, n_rows: int, sigma: float) -> float:
        """The ``softmax_divergence`` from the values to those under fresh noise on the linear layers, for each row its own."""

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Any:
        """A minibatch, in the form that ``gradient`` takes. A prioritized one has ``weights`` and ``indices``."""

    def gradient(self, batch: Any, gamma: float, double_q: bool, is_weighted: bool) -> tuple[float, np.ndarray]:
        """Leave the gradient of ``td_loss`` in each ``grad``, and return the loss and the absolute errors."""

    def clip_gradient(self, max_norm: float) -> float:
        """Scale the gradient to at most ``max_norm``, and return the norm that it had."""

    def apply_gradient(self) -> None:
        """Take one step of the policy's optimiser."""

    def update_target(self, tau: float) -> None:
        """Move the target network by the share ``tau`` of the way to the trained one."""
