"""The back end that runs any GAC policy, through autograd."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.gac.backend import ActorLoss
from sb3_ext.algorithms.gac.policies import GACPolicy
from sb3_ext.algorithms.off_policy.targets import critics_gradient, discounts_of, follow
from sb3_ext.functional.mmd import mmd


class TorchBackend:
    """See ``Backend``."""

    def __init__(self, policy: GACPolicy) -> None:
        self._policy = policy

    def is_current(self, policy: Any) -> bool:
        return policy is self._policy

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array).to(self._policy.device)

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Any:
        self._policy.set_training_mode(True)
        batch = buffer.sample(batch_size, env=normalizer)
        return batch, discounts_of(batch, gamma)

    def critic_gradient(self, batch: Any, latents: np.ndarray, reward_scale: float) -> float:
        policy, (samples, discounts) = self._policy, batch
        with th.no_grad():
            next_actions = policy.actor(samples.next_observations, self._tensor(latents))[:, 0]
        return critics_gradient(policy, samples, next_actions, reward_scale * samples.rewards, discounts)

    def actor_gradient(
        self, batch: Any, latents: np.ndarray, uniform: np.ndarray | None, loss: ActorLoss
    ) -> tuple[float, float]:
        policy, obs = self._policy, batch[0].observations
        actions = policy.actor(obs, self._tensor(latents))
        distance = mmd(actions, None if uniform is None else self._tensor(uniform), loss.kernel, loss.n_nominal_samples)
        total = loss.alpha * distance - policy.q_values(obs, actions[:, : loss.n_critic_samples]).mean()
        policy.actor.optimizer.zero_grad()
        # Naming the inputs spares autograd the gradients of the critics' weights.
        if trained := [parameter for parameter in policy.actor.parameters() if parameter.requires_grad]:
            total.backward(inputs=trained)
        return total.item(), distance.item()

    def step_critics(self) -> None:
        self._policy.critic.optimizer.step()

    def step_actor(self) -> None:
        self._policy.actor.optimizer.step()

    def update_targets(self, tau: float) -> None:
        follow(self._policy.critic_target, self._policy.critic, tau)
