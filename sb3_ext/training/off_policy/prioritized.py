"""Prioritized experience replay."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.core.checks import check_count
from sb3_ext.core.errors import NonFiniteError
from sb3_ext.core.overrides import trusted
from sb3_ext.nn.kernels.priorities import draw_leaves, empty_trees, fill_leaves, set_leaves
from sb3_ext.spaces.batches import map_entries
from sb3_ext.training.off_policy.reading import read_rows, spans_of

_MIN_PRIORITY = 1e-6
_LARGEST_ERROR = float(np.finfo(np.float32).max)


class PrioritizedSamples(NamedTuple):
    """SB3's samples, with their importance ``weights``, ``(batch, 1)``, and the ``indices`` for ``update_priorities``."""

    observations: Any
    actions: th.Tensor
    next_observations: Any
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None
    weights: th.Tensor
    indices: np.ndarray


def check_exponent(name: str, value: object) -> None:
    """Refuse an ``alpha``, ``beta`` or ``gamma`` outside ``[0, 1]``."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")


@trusted
class PrioritizedReplayBuffer(ReplayBuffer):
    """A replay buffer that samples in proportion to ``(|TD error| + 1e-6) ** alpha`` (Schaul et al., 2016).

    A new transition gets the largest priority so far. Observations may be a Dict. The positional arguments are those of SB3's
    ``ReplayBuffer``, but ``optimize_memory_usage`` is not supported.

    :param alpha: The priority exponent. 0 samples uniformly. A later change affects only the priorities set after it.
    :param beta: The importance-sampling exponent. A sample of probability ``P`` has the weight ``(P / min P) ** -beta``, with
        the minimum over the whole buffer. 1 fully corrects the bias.
    :param n_steps: The number of steps in each sampled return.
    :param gamma: The discount factor of those n-step returns.
    """

    __module__ = "sb3_ext"  # Pickles store this module path, which will never change.
    _next_masks: np.ndarray | None = None
    """For DQN with action masks, the masks of the next observations, ``(positions, n_envs, n_actions)``."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        for name, value in {"alpha": alpha, "beta": beta, "gamma": gamma}.items():
            check_exponent(name, value)
        check_count("n_steps", n_steps)
        if optimize_memory_usage:
            raise ValueError("Prioritized replay does not support optimize_memory_usage. Leave one of them out.")
        self._stock_class(observation_space).__init__(
            self, buffer_size, observation_space, action_space, device, n_envs, False, handle_timeout_termination
        )
        self.alpha = alpha
        self.beta = beta
        self.n_steps = n_steps
        self.gamma = gamma
        self._forget_priorities()

    @staticmethod
    def _stock_class(observation_space: spaces.Space) -> Any:
        return DictReplayBuffer if isinstance(observation_space, spaces.Dict) else ReplayBuffer

    def _forget_priorities(self) -> None:
        # Arrays of the buffer's own, which a checkpoint can cut into blocks.
        self._sums, self._mins = empty_trees(self.dones.size)
        self._largest_priority = 1.0

    def _set_to_largest(self, start: int, stop: int) -> None:
        fill_leaves(self._sums, self._mins, start, stop, float(self._largest_priority**self.alpha))

    def _follow_settings(self, other: "PrioritizedReplayBuffer") -> None:
        """Keep the transitions and the order of their priorities, under the settings of ``other``."""
        if other.alpha != self.alpha:
            leaves = np.arange(self.size() * self.n_envs)
            exponent = other.alpha / self.alpha if self.alpha else 0.0
            set_leaves(self._sums, self._mins, leaves, self._sums[len(self._mins) + leaves] ** exponent)
        self.alpha = other.alpha
        self.n_steps = other.n_steps
        self.gamma = other.gamma

    def _prioritize_all_alike(self) -> None:
        self._forget_priorities()
        self._set_to_largest(0, self.size() * self.n_envs)

    def reset(self) -> None:
        super().reset()
        self._forget_priorities()

    def add(self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any]) -> None:
        first = self.pos * self.n_envs
        self._stock_class(self.observation_space).add(self, obs, next_obs, action, reward, done, infos)
        self._set_to_largest(first, first + self.n_envs)

    def _draw(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._sums[0] > 0:
            raise ValueError("The replay buffer is empty. Add transitions before sampling.")
        indices = np.empty(batch_size, np.int64)
        weights = np.empty(batch_size, np.float32)
        draw_leaves(self._sums, self._mins, np.random.random(batch_size), float(self.beta), indices, weights)
        return indices, weights

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedSamples:  # type: ignore[override]
        """Draw one transition from each of ``batch_size`` equal slices of the total priority.

        :param env: If given, it normalises the observations and rewards.
        """
        indices, weights = self._draw(batch_size)
        rows = read_rows(self, indices, env, self.n_steps, self.gamma)
        return PrioritizedSamples(
            map_entries(self.to_torch, rows.obs),
            self.to_torch(rows.actions),
            map_entries(self.to_torch, rows.next_obs),
            self.to_torch(rows.terminated[:, None]),
            self.to_torch(rows.rewards[:, None]),
            None if self.n_steps == 1 else self.to_torch(np.reshape(rows.discounts, (-1, 1))),
            self.to_torch(weights[:, None]),
            indices,
        )

    def _next_masks_at(self, indices: np.ndarray) -> np.ndarray:
        """The action masks of the next observations of the transitions at ``indices``."""
        assert self._next_masks is not None
        if self.n_steps > 1:
            spans, n_further = spans_of(self, indices, self.n_steps)
            indices = spans[np.arange(len(spans)), n_further]
        return self._next_masks.reshape(self.dones.size, -1)[indices]

    def update_priorities(self, indices: np.ndarray, td_errors: np.ndarray | th.Tensor) -> None:
        """Set the priorities of sampled transitions from their TD errors. If any value is invalid, none is set.

        :param indices: A sample's ``indices``, each ``position * n_envs + env``.
        :param td_errors: One for each index. The sign is ignored.
        """
        td_errors = td_errors.detach().cpu().numpy() if isinstance(td_errors, th.Tensor) else td_errors
        indices = np.asarray(indices).reshape(-1)
        priorities = np.abs(td_errors, dtype=np.float64).reshape(-1) + _MIN_PRIORITY
        if len(indices) != len(priorities) or indices.dtype.kind not in "iu":
            raise ValueError(
                f"Got {len(indices)} indices of {indices.dtype} for {len(priorities)} errors. Pass a sample's own."
            )
        # As unsigned numbers, negative ones are huge.
        indices = indices.astype(np.int64)
        size = self.size() * self.n_envs
        if int(indices.view(np.uint64).max(initial=0)) >= size:
            raise IndexError(f"The buffer holds the transitions 0 to {size - 1}, which {indices.tolist()} go beyond.")
        largest = float(priorities.max(initial=0))
        if not largest <= _LARGEST_ERROR:
            raise NonFiniteError("A TD error is not finite (NaN or infinity), so no priority was changed.")
        self._largest_priority = max(self._largest_priority, largest)
        set_leaves(self._sums, self._mins, indices, priorities**self.alpha)
