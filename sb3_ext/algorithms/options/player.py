"""Running options in an env, both in the parent process and in the workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.options.networks import Memory
from sb3_ext.algorithms.options.policy import OptionPolicy
from sb3_ext.core.errors import NonFiniteError
from sb3_ext.spaces.batches import rows_of

RewardName = Literal["env", "dense", "sparse"]
_FINAL_REWARDS = {"dense": (-1.0, 1.0), "sparse": (-1.0, 10.0)}


class Settings(NamedTuple):
    """A snapshot, for one rollout, of the model's arguments of the same names."""

    n_steps: int
    gamma: float
    discount: str
    controller_reward: RewardName
    gae_lambda: float
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    learning_rate: float


class Step(NamedTuple):
    """One step of a VecEnv with one env. The fields become the callbacks' ``locals``."""

    actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    option: str


class Decision(NamedTuple):
    """One run of an option. ``reward`` is discounted to its first step, and ``discount`` is 0 if nothing is bootstrapped."""

    features: np.ndarray
    allowed: np.ndarray
    option: int
    reward: float
    discount: float
    length: int
    has_succeeded: bool


class Rollout(NamedTuple):
    """Consecutive decisions of one episode, the controller's memory before them, and the features to bootstrap from."""

    memory: Memory
    decisions: list[Decision]
    last_features: np.ndarray


@dataclass
class Episode:
    """What an episode carries from one rollout to the next."""

    memory: Memory
    milestones: set[int]
    """The options that have succeeded in this episode. The dense reward pays each only once."""


@dataclass
class Player:
    """Collects one rollout.

    :param on_step: Called after each env step. Returning False stops the rollout.
    :param observer: Called with the active option and the observation before each step. Passing one, as cloning does, also
        makes the choice of options uniformly random.
    """

    policy: OptionPolicy
    env: VecEnv
    episode: Episode
    settings: Settings
    on_step: Callable[[Step], bool]
    observer: Callable[[int, Any], None] | None = None

    def play(self, obs: Any) -> Rollout | None:
        """Run ``n_steps`` options from the batched ``obs``, or fewer if the episode ends. ``None`` if it was stopped."""
        policy = self.policy
        first_memory = self.episode.memory
        decisions: list[Decision] = []
        self._obs = rows_of(obs, 0)
        self._has_episode_ended = False
        while len(decisions) < self.settings.n_steps and not self._has_episode_ended:
            features = policy.features(self._obs)
            allowed = policy.allowed(self._obs)
            option, self.episode.memory = policy.decide(features, allowed, self.episode.memory, deterministic=False)
            if self.observer is not None:
                option = int(np.random.choice(np.flatnonzero(allowed)))
            outcome = self._run(option)
            if outcome is None:
                return None
            decisions.append(Decision(features, allowed, option, *outcome))
        return Rollout(first_memory, decisions, policy.features(self._obs))

    def _run(self, index: int) -> tuple[float, float, int, bool] | None:
        """Run an option to its end. Return the last four fields of its ``Decision``, or ``None`` if ``on_step`` stopped it."""
        option = self.policy.options[index]
        gamma = self.settings.gamma
        is_per_step = self.settings.discount == "duration"
        total = 0.0
        weight = 1.0
        length = 0
        state = None
        has_ended = False
        while not has_ended:
            if self.observer is not None:
                self.observer(index, self._obs)
            action, state = self.policy.act(index, self._obs, state)
            actions = action[None]
            new_obs, rewards, dones, infos = self.env.step(actions)
            step = Step(actions, new_obs, rewards, dones, infos, self.policy.names[index])
            length += 1
            info = step.infos[0]
            self._has_episode_ended = bool(step.dones[0])
            self._obs = info["terminal_observation"] if self._has_episode_ended else rows_of(step.new_obs, 0)
            has_ended = self._has_episode_ended or option.has_ended(self._obs, length)
            has_succeeded = has_ended and option.has_succeeded(self._obs)
            is_milestone = has_succeeded and index not in self.episode.milestones
            if is_milestone:
                self.episode.milestones.add(index)
            if self._has_episode_ended:
                self.episode.memory = self.policy.empty_memory()
                self.episode.milestones = set()
            if not self.on_step(step):
                return None
            total += weight * self._reward(step, is_milestone)
            weight *= gamma if is_per_step or has_ended else 1.0
        # The dense and sparse rewards score an episode at its last step, so for them a time limit is a termination.
        is_truncated = info.get("TimeLimit.truncated") and self.settings.controller_reward == "env"
        discount = weight if not self._has_episode_ended or is_truncated else 0.0
        return total, discount, length, has_succeeded

    def _reward(self, step: Step, is_milestone: bool) -> float:
        name = self.settings.controller_reward
        if name == "env":
            reward = float(step.rewards[0])
            if not math.isfinite(reward):
                raise NonFiniteError(f"The env paid {reward} in option {step.option!r}. Look for the cause in the env.")
            return reward
        reward = float(is_milestone and name == "dense")
        if not step.dones[0]:
            return reward
        is_success = step.infos[0].get("is_success")
        if is_success is None:
            raise ValueError(
                f"controller_reward={name!r} needs info['is_success'] at an episode's end. Add it, or pass 'env'."
            )
        return reward + _FINAL_REWARDS[name][bool(is_success)]
