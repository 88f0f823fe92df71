"""Playing options in an env, for the learner in this process and for workers alike."""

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
    """The model's arguments of these names, as they are for one rollout."""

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
    """One step of a VecEnv of one env, under the names of the callbacks' locals."""

    actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    option: str


class Decision(NamedTuple):
    """An option from its start to its end. ``reward`` is discounted to its start, and ``discount`` is 0 if nothing follows."""

    features: np.ndarray
    allowed: np.ndarray
    option: int
    reward: float
    discount: float
    length: int
    has_succeeded: bool


class Rollout(NamedTuple):
    """Decisions of one episode, the controller's memory before them, and the features that the last one led to."""

    memory: Memory
    decisions: list[Decision]
    last_features: np.ndarray


@dataclass
class Episode:
    """What an episode carries from one rollout to the next."""

    memory: Memory
    milestones: set[int]
    """The options that have reached their aim, and been paid for it."""


@dataclass
class Player:
    """Plays one rollout.

    :param on_step: Hears of each step, and stops the rollout by returning false.
    :param observer: While the options are being cloned, it is shown each observation, and options are picked at random.
    """

    policy: OptionPolicy
    env: VecEnv
    episode: Episode
    settings: Settings
    on_step: Callable[[Step], bool]
    observer: Callable[[int, Any], None] | None = None

    def play(self, obs: Any) -> Rollout | None:
        """From a VecEnv's ``obs``, until ``n_steps`` options or the episode have ended. ``None`` if it was stopped."""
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
            if (outcome := self._run(option)) is None:
                return None
            decisions.append(Decision(features, allowed, option, *outcome))
        return Rollout(first_memory, decisions, policy.features(self._obs))

    def _run(self, index: int) -> tuple[float, float, int, bool] | None:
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
            length = length + 1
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
        # Our own rewards judge the episode by its last step, and so a time limit is its true end.
        goes_on = not self._has_episode_ended or (info.get("TimeLimit.truncated") and self.settings.controller_reward == "env")
        return total, weight if goes_on else 0.0, length, has_succeeded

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
        if (is_success := step.infos[0].get("is_success")) is None:
            raise ValueError(
                f"controller_reward={name!r} needs info['is_success'] at an episode's end. Add it, or pass 'env'."
            )
        return reward + _FINAL_REWARDS[name][bool(is_success)]
