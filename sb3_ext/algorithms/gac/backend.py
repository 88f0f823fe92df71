"""What GAC asks of a back end. Random numbers come as arguments, so both back ends compute the same."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.functional.mmd import KernelName


class ActorLoss(NamedTuple):
    """``-mean min Q(s, a) + alpha * MMD``, with the first ``n_critic_samples`` of each state's actions in the first term."""

    alpha: float
    kernel: KernelName
    n_critic_samples: int
    n_nominal_samples: int


class Backend(Protocol):
    """Runs one ``GACPolicy``, which stays the only owner of its weights and its optimisers' state."""

    def is_current(self, policy: Any) -> bool:
        """Whether this back end still runs ``policy`` as it now is."""

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Any:
        """A minibatch, in the form that the gradients take."""

    def critic_gradient(self, batch: Any, latents: np.ndarray, reward_scale: float) -> float:
        """Leave the gradient of the critics' summed squared errors in their ``grad``, and return that loss.

        :param latents: One for each next state, ``(batch, 1, latent_dim)``.
        """

    def actor_gradient(
        self, batch: Any, latents: np.ndarray, uniform: np.ndarray | None, loss: ActorLoss
    ) -> tuple[float, float]:
        """Leave the gradient of ``loss`` in the actor's ``grad``, and return the loss and the MMD.

        :param latents: ``(batch, n_action_samples, latent_dim)``.
        :param uniform: As in ``functional.mmd.squared_mmd``.
        """

    def step_critics(self) -> None:
        """Take one step of the critics' optimiser."""

    def step_actor(self) -> None:
        """Take one step of the actor's optimiser."""

    def update_targets(self, tau: float) -> None:
        """Move the target critics by the share ``tau`` of the way to the critics."""
