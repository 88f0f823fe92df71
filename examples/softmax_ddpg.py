"""An algorithm of your own: DDPG with a softmax over next actions (SD2; Pan et al., 2020, arXiv 2010.09177).

python examples/softmax_ddpg.py [steps]
PYTHONPATH=examples sb3-ext train --algo softmax_ddpg --env Pendulum-v1 --gym-packages softmax_ddpg
"""

import sys
from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.td3.policies import MlpPolicy, MultiInputPolicy

from sb3_ext import evaluate, register_algorithm
from sb3_ext.engine import Batch, Critics, CustomOffPolicyAlgorithm, DeterministicActor, ops


class SoftmaxDDPG(CustomOffPolicyAlgorithm):
    """The target is a softmax-weighted mean of the values of noisy next actions.

    :param beta: The inverse temperature. At 0 the target is their mean, and as it grows, their maximum.
    :param n_samples: How many actions are drawn for each next state.
    :param target_noise: Their deviation around the target actor's action.
    """

    policy_aliases: ClassVar = {"MlpPolicy": MlpPolicy, "MultiInputPolicy": MultiInputPolicy}

    def __init__(self, policy, env, *args, beta: float = 0.05, n_samples: int = 8, target_noise: float = 0.2, **kwargs):
        self.beta = beta
        self.n_samples = n_samples
        self.target_noise = target_noise
        super().__init__(policy, env, *args, **kwargs)

    def make_networks(self):
        policy = self.policy
        actor = DeterministicActor(policy.actor, policy.actor.optimizer, policy.actor_target, name="the actor")
        critics = Critics(policy.critic, policy.critic.optimizer, policy.critic_target, name="the critics")
        return actor, critics

    def update(self, batch: Batch):
        actor, critics = self.networks
        with th.no_grad():
            targets = batch.rewards + batch.discounts * self.softmax_values(batch.next_observations)
        values = critics(batch.observations, batch.actions)
        critic_loss = critics.minimize(ops.squared_error(values, targets))

        action_values = critics.first(batch.observations, actor(batch.observations))
        actor_loss = actor.minimize(-action_values.mean())

        critics.update_target(self.tau)
        actor.update_target(self.tau)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def softmax_values(self, observations):
        """Each state's value, ``(batch, 1)``, by importance sampling around the target actor's action."""
        actor, critics = self.networks
        centres = ops.repeat_rows(actor.target(observations), self.n_samples)
        noise = ops.clip(ops.normal_like(centres), -2.5, 2.5)
        actions = ops.clip(centres + self.target_noise * noise, -1, 1)
        lowest = ops.minimum(critics.target(ops.repeat_rows(observations, self.n_samples), actions))

        values = lowest.reshape(-1, self.n_samples)
        log_densities = -0.5 * ops.row_sum(noise * noise).reshape(-1, self.n_samples)
        log_weights = self.beta * values - log_densities
        weights = ops.exp(log_weights - ops.maximum(log_weights))
        return ops.row_sum(weights * values) / ops.row_sum(weights)


register_algorithm(
    "softmax_ddpg",
    SoftmaxDDPG,
    ranges={"beta": (0, None), "n_samples": (1, None), "target_noise": (0, None)},
    adjustable=["gamma", "tau", "beta", "target_noise"],
    action_spaces=[spaces.Box],
    search_space={"beta": {"low": 0.001, "high": 10.0, "log": True}, "tau": [0.005, 0.02]},
    config={
        "n_timesteps": 10_000,
        "policy": "MlpPolicy",
        "learning_rate": 1e-3,
        "noise_type": "normal",
        "noise_std": 0.1,
        "policy_kwargs": {"net_arch": [64, 64]},
    },
)

if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = SoftmaxDDPG("MlpPolicy", "Pendulum-v1", 1e-3, action_noise=noise, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    model.learn(steps)
    result = evaluate(model, "Pendulum-v1", n_episodes=20)
    print(f"On the {model.active_backend} back end: return {result.mean_reward:.0f}")
