"""How an env's steps reach the learners, and their actions the env. Any training loop can hold a router."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.envs.vec.infos import Infos, Observations
from sb3_ext.envs.vec.masks import PolicyMasks
from sb3_ext.multiagent.views import JointObservation
from sb3_ext.spaces.extra_inputs import split_extra, with_extra
from sb3_ext.spaces.masks import STORED_MASKS
from sb3_ext.spaces.policy_spaces import ActionAdapter, ObservationAdapter

Shared = Observations | JointObservation
"""What a router computes once for each step. Every group reads its own observations from it."""
Batch = TypeVar("Batch", np.ndarray, th.Tensor)


class Outcome(NamedTuple):
    """The result of one step for an agent or a group, with an entry for each env.

    :param ended: Where the episode ended, so that the next step does not continue this one. Always true for an absent agent.
    :param acted: Where the env took the agent's own action, so that it may learn from the step. ``None`` means everywhere.
    """

    rewards: np.ndarray
    ended: np.ndarray
    acted: np.ndarray | None


class AgentGroup:
    """The agents that one policy acts for. A group's batch concatenates its agents' batches.

    :param name: The name of the group or of its only agent. ``None`` for a single-agent model.
    :param views: For each agent, a function from the step's ``Shared`` to the agent's observations.
    """

    def __init__(self, name: str | None, views: Mapping[str | None, Callable[[Any], Observations]]) -> None:
        self.name = name
        self.agents = list(views)
        self.views = list(views.values())

    def __str__(self) -> str:
        if self.name is None:
            return "the policy"
        return f"{'agent' if len(self.agents) == 1 else 'group'} {self.name!r}"

    def observe(self, shared: Shared) -> Observations:
        """The observations of the group's agents, concatenated."""
        if len(self.views) == 1:
            return self.views[0](shared)
        batches: list[Any] = [view(shared) for view in self.views]
        if isinstance(batches[0], dict):
            return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
        return np.concatenate(batches)


def _unchanged(obs: Observations) -> Observations:
    return obs


def _keeping_masks(view: Callable[[Observations], Observations], shared: Observations) -> Observations:
    obs, masks = split_extra(shared, STORED_MASKS)
    return view(obs) if masks is None else with_extra(view(obs), STORED_MASKS, masks)


class AgentRouter:
    """The router of a single policy, which gets the env's own observations, rewards and episodes.

    A loop calls ``restart`` after it resets the env, and ``start_rollout`` before a run of steps. In each step it calls
    ``share``, each group's ``observe``, ``env_actions`` and ``read``. Every list has an entry for each of ``groups``.

    :param observations: From the env's observations to the policy's, where they differ.
    :param actions: From the policy's actions to the env's, where they differ.
    :param masks: If given, the policy's observations carry its action masks under ``STORED_MASKS``.
    """

    def __init__(
        self,
        observations: ObservationAdapter | None = None,
        actions: ActionAdapter | None = None,
        masks: PolicyMasks | None = None,
    ) -> None:
        self.groups = [AgentGroup(None, {None: _unchanged if observations is None else observations.to_policy})]
        if masks is not None:
            self.groups = [AgentGroup(None, {None: partial(_keeping_masks, self.groups[0].views[0])})]
        self._actions = actions
        self._masks = masks

    def restart(self, env: VecEnv) -> None:
        """Begin new episodes, just after ``env.reset()``."""
        if self._masks is not None:
            self._masks.restart(env)

    def start_rollout(
        self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None, n_steps: int = 0
    ) -> list[np.ndarray]:
        """Prepare for a rollout of ``n_steps``, and return each group's episode-start flags."""
        return [env_starts]

    def waiting(self) -> list[np.ndarray] | None:
        """For each group, where it waits for its turn in the next step. ``None`` if nobody does."""
        return None

    def share(self, obs: Observations) -> Shared:
        """Compute what the groups observe from the env's newest observations."""
        return obs if self._masks is None else with_extra(obs, STORED_MASKS, self._masks.of_newest(obs))

    def share_last(self, obs: Observations, envs: np.ndarray) -> Shared:
        """Like ``share``, for the terminal observations of the episodes that just ended in ``envs``."""
        return obs

    def env_actions(self, actions: Sequence[np.ndarray], shared: Shared) -> np.ndarray:
        """The env's joint action, from each group's actions. Call it once for each step, since partners act here."""
        return actions[0] if self._actions is None else self._actions.to_env(actions[0])

    def join(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """Rebuild this step's joint action from another form of the groups' actions, without running any partner again."""
        return actions[0]

    def per_agent(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Split the groups' batches into one batch for each agent."""
        return batches

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> list[Outcome]:
        """Each group's share of what ``env.step`` just returned. A shared reward is ``rewards`` itself, not a copy."""
        if self._masks is not None:
            self._masks.advance(env, dones, infos)
        return [Outcome(rewards, dones, None)]

    def is_frozen(self, group: AgentGroup) -> bool:
        """Whether updates must leave the group's policy as it is."""
        return False

    def agent_rewards(self) -> dict[str, np.ndarray]:
        """The rewards that were last read, by agent."""
        return {}

    def recent_returns(self) -> Mapping[str, MutableSequence[float]]:
        """The raw returns of each agent's latest episodes."""
        return {}

    def running_moments(self) -> list[RunningMeanStd]:
        """The reward statistics that ``read`` updates."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """Whatever carries over from step to step."""
        return {} if self._masks is None else {"masks": self._masks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        if self._masks is not None and "masks" in state:
            self._masks.load_state_dict(state["masks"])
