"""How an env's steps reach the learners, and their actions the env. This is the form for a single policy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.base.policy_spaces import ActionAdapter


class Outcome(NamedTuple):
    """A step of an agent or a learner, with an entry for each env. ``present`` is ``None`` if it learns from all of them."""

    rewards: np.ndarray
    ended: np.ndarray
    present: np.ndarray | None


class Seating:
    """The one learner gets the env's own observations, rewards and episodes.

    :param actions: From the policy's actions to the env's, where they differ.
    """

    def __init__(self, actions: ActionAdapter | None = None) -> None:
        self._actions = actions

    def restart(self, env: VecEnv) -> None:
        """Begin new episodes, just after ``env.reset()``."""

    def start_rollout(self, env: VecEnv, env_starts: np.ndarray, normalizer: VecNormalize | None) -> list[np.ndarray]:
        """Get ready, and say for each learner where its next step begins an episode."""
        return [env_starts]

    def moment(self, obs: Any) -> Any:
        """What the learners' views take, for the env's newest observations."""
        return obs

    def last_moment(self, obs: Any, env: int) -> Any:
        """The same for a batch of one: the observation with which the last step ended an episode in ``env``."""
        return obs

    def env_actions(self, actions: Sequence[np.ndarray], moment: Any) -> np.ndarray:
        """What the env takes, from each learner's actions. Call it once for each step."""
        return actions[0] if self._actions is None else self._actions.to_env(actions[0])

    def join(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """The step's joint action again, from another form of the learners' actions."""
        return actions[0]

    def per_agent(self, batches: Sequence[Any]) -> Sequence[Any]:
        """A batch for each agent, from one for each learner."""
        return batches

    def read(self, env: VecEnv, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> list[Outcome]:
        """Each learner's share of what ``env.step`` just returned. A shared reward is ``rewards`` itself, not a copy."""
        return [Outcome(rewards, dones, None)]

    def finish_rollout(self, buffers: Sequence[RolloutBuffer]) -> None:
        """The last chance to change the rewards of the learners' full buffers, before advantages are computed."""

    def agent_rewards(self) -> dict[str, np.ndarray]:
        """The rewards that were last read, by agent."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Whatever carries over from step to step."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
