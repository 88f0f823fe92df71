"""K-FAC on a plain torch model: REINFORCE on CartPole, without SB3. Usage: kfac_without_sb3.py [STEPS]"""

import sys
from itertools import chain

import gymnasium as gym
import numpy as np
import torch as th
from torch import nn
from torch.distributions import Categorical

from sb3_ext.optim import KFAC

th.manual_seed(0)
env = gym.make("CartPole-v1")
env.reset(seed=0)
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = KFAC(policy, lr=1.0, kl_clip=0.01, momentum=0.0, refresh_interval=1)


def play_episode() -> list[tuple[np.ndarray, int, float]]:
    """Each step's observation, action and discounted return."""
    obs, steps, is_over = env.reset()[0], [], False
    while not is_over:
        with th.no_grad():
            action = int(Categorical(logits=policy(th.as_tensor(obs))).sample())
        steps.append((obs, action))
        obs, _, terminated, truncated, _ = env.step(action)
        is_over = terminated or truncated
    return [(*step, 1 - 0.99 ** (len(steps) - t)) for t, step in enumerate(steps)]  # Each step pays the same.


steps_left = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
while steps_left > 0:
    episodes = [play_episode() for _ in range(10)]
    obs, actions, returns = (th.as_tensor(np.array(column)) for column in zip(*chain(*episodes), strict=True))

    # The actions are samples of the policy, so their log-probabilities give its Fisher matrix.
    with optimizer.statistics_pass() as record:
        log_probs = Categorical(logits=policy(obs)).log_prob(actions)
        record(log_probs)
    optimizer.zero_grad()
    (-log_probs * (returns - returns.mean()) / returns.std()).mean().backward()
    optimizer.step()

    steps_left -= len(obs)
    print(f"mean return {len(obs) / len(episodes):.0f}")
