"""Training the discriminator on a rollout, and turning its logits into that rollout's rewards."""

from collections import deque
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_ext.core.errors import NonFiniteError
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.envs.vec.normalization import moments_from_state, moments_state
from sb3_ext.imitation.discriminator import Discriminator, Pairs
from sb3_ext.imitation.discriminator_network import DiscriminatorNetwork, network_of
from sb3_ext.imitation.losses import RewardForm, imitation_reward
from sb3_ext.nn import ops
from sb3_ext.nn.kernels.normalization import running_returns
from sb3_ext.nn.network import on_backend
from sb3_ext.training.on_policy.backend import passes


def paired_batches(n_expert: int, n_policy: int, batch_size: int, n_usable: int) -> tuple[np.ndarray, np.ndarray]:
    """The shuffled minibatches of one epoch, which ends when either the expert's or the policy's pairs run out.

    Only whole minibatches are made. There is always at least one, for which a small set of expert pairs is repeated.

    :param n_usable: The maximum number of the policy's pairs to use.
    :return: The indices of the expert's pairs and of the policy's, each ``(n_batches, size)``.
    """
    size = min(batch_size, n_usable)
    n_rows = max(min(n_expert, n_usable) // size, 1) * size
    # Unlike the global generator, this one draws a few of a million without shuffling them all.
    rng = np.random.default_rng(np.random.randint(2**31))
    expert, policy = (np.resize(rng.choice(n, min(n, n_rows), replace=False), n_rows) for n in (n_expert, n_policy))
    return expert.reshape(-1, size), policy.reshape(-1, size)


class Adversary:
    """Trains the discriminator and computes its rewards. It holds the running statistics that outlive a rollout.

    :param window: How many episodes' learned returns are kept for the logs.
    """

    discriminator: Discriminator
    network: DiscriminatorNetwork

    def __init__(self, window: int) -> None:
        self.ranks: Ranks | None = None
        self.n_rollouts = 0
        self.episode_returns = deque[float](maxlen=window)
        self._moments = RunningMeanStd()
        self._discounted = self._undiscounted = np.zeros(0)

    def attach(self, discriminator: Discriminator, tuned: bool, ranks: Ranks | None) -> None:
        """Wrap ``discriminator`` for the chosen back end. Call this before each ``fit``, as it may have changed."""
        self.discriminator = discriminator
        self.ranks = ranks
        self.network = on_backend(network_of(discriminator), tuned, vars(self).get("network"))
        self.network.ranks = ranks

    def _all_gather(self, own: Any) -> list[Any]:
        return [own] if self.ranks is None else self.ranks.gather(own)

    def fit(self, expert: Pairs, rollout: Pairs, n_epochs: int, batch_size: int, penalty_weight: float) -> np.ndarray:
        """Train the discriminator. Return a row of ``DiscriminatorMetrics`` per gradient step, averaged over the ranks."""
        self.discriminator.train()
        # Absorbing states make rollouts differ in size, but every rank must take every step.
        n_usable = min(self._all_gather(rollout.size))
        history = []
        for _ in range(n_epochs):
            expert_rows, policy_rows = paired_batches(expert.size, rollout.size, batch_size, n_usable)
            expert_batches = self.discriminator.input_batches(expert, expert_rows)
            policy_batches = self.discriminator.input_batches(rollout, policy_rows)
            all_shares = np.random.random(expert_rows.shape).astype(np.float32)
            for expert_inputs, policy_inputs, shares in zip(expert_batches, policy_batches, all_shares, strict=True):
                try:
                    history.append(self.network.update(expert_inputs, policy_inputs, shares, penalty_weight))
                except NonFiniteError:
                    raise NonFiniteError(
                        f"The discriminator's loss is not finite (NaN or infinity) on rollout {self.n_rollouts + 1}. Its "
                        "weights did not take this step. Lower discriminator_learning_rate, or normalise observations."
                    ) from None
        self.n_rollouts += 1
        return np.mean(self._all_gather(history), axis=0)

    def rewards(self, rollout: Pairs, form: RewardForm) -> tuple[np.ndarray, float]:
        """The reward of each step, and that of the absorbing state."""
        self.discriminator.eval()
        batches = (self.discriminator.inputs(rollout, indices) for indices in passes(np.arange(rollout.n_steps + 1)))
        with th.no_grad():
            logits = np.concatenate([ops.to_numpy(self.network.logits(inputs))[:, 0] for inputs in batches], dtype=np.float64)
        rewards = imitation_reward(th.from_numpy(logits), form).numpy()
        return rewards[:-1], float(rewards[-1])

    def record_returns(self, rewards: np.ndarray, starts: np.ndarray, ended: np.ndarray) -> None:
        """Add every rank's finished episodes to ``episode_returns``. Each argument is ``(n_steps, n_envs)``."""
        self._undiscounted, returns = _running_returns(self._undiscounted, rewards, starts, 1.0)
        for own in self._all_gather(returns[ended].tolist()):
            self.episode_returns.extend(own)

    def scaled(self, rewards: np.ndarray, starts: np.ndarray, gamma: float, counted: np.ndarray | None = None) -> np.ndarray:
        """Divide ``rewards`` by the running standard deviation of the discounted return, without centring or clipping.

        :param counted: A mask of the steps that update the statistics. By default, all.
        """
        self._discounted, returns = _running_returns(self._discounted, rewards, starts, gamma)
        returns = returns if counted is None else returns[counted]
        for moments in self._all_gather((returns.mean(), returns.var(), returns.size)):
            self._moments.update_from_moments(*moments)
        return rewards / np.sqrt(self._moments.var + 1e-8)

    def state_dict(self) -> dict[str, Any]:
        """The counters and running statistics. The discriminator is saved separately."""
        return {
            "n_rollouts": self.n_rollouts,
            "episode_returns": list(self.episode_returns),
            "moments": moments_state(self._moments),
            "sums": [self._discounted, self._undiscounted],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.n_rollouts = state["n_rollouts"]
        self._moments = moments_from_state(state["moments"])
        self.episode_returns = deque(state["episode_returns"], self.episode_returns.maxlen)
        self._discounted, self._undiscounted = state["sums"]


def _running_returns(
    carried: np.ndarray, rewards: np.ndarray, starts: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Continue each env's discounted sum from ``carried``. Return the sums after the rollout, and those at each step.

    The sums restart from 0 if the model now has another number of envs.
    """
    carried = carried.copy() if len(carried) == rewards.shape[1] else np.zeros(rewards.shape[1])
    returns = np.empty(rewards.shape)
    running_returns(rewards, starts, float(gamma), carried, returns)
    return carried, returns
