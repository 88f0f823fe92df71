"""What a step of the env means for each agent: the reward that it learns from, and whether its episode goes on."""

import warnings
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.envs.vec.infos import Infos, is_given, may_have, timeouts_at, values_at
from sb3_ext.envs.vec.normalization import moments_from_state, moments_state, scale_some_rewards
from sb3_ext.multiagent.router import Outcome
from sb3_ext.multiagent.team_steps import Team, TeamStep
from sb3_ext.spaces.agents import AgentSpec
from sb3_ext.spaces.presence import ENDED_KEY


def cut_short(agent: str | None, envs: np.ndarray, infos: Infos) -> np.ndarray:
    """The indices among ``envs`` where a time limit truncated the agent's episode."""
    is_cut = timeouts_at(infos, envs)
    if agent is not None and may_have(infos, ENDED_KEY):
        own_ends = values_at(infos, ENDED_KEY, envs)
        for index in is_given(own_ends).nonzero()[0].tolist():
            is_cut[index] = own_ends[index].get(agent, is_cut[index])
    return envs[is_cut]


class RewardScaler:
    """Scales one agent's rewards from ``info`` as ``VecNormalize`` scales the env's, with statistics of its own."""

    def __init__(self) -> None:
        self.moments = RunningMeanStd(shape=())
        self.returns = np.zeros(0)

    def scale(self, step: Outcome, normalizer: VecNormalize | None) -> np.ndarray:
        """The rewards of ``step`` under the settings of ``normalizer``. Without one they stay raw."""
        if normalizer is None:
            return step.rewards.astype(np.float32)
        return scale_some_rewards(step.rewards, step.ended, step.acted, self.returns, self.moments, normalizer)

    def scale_stored(self, rewards: np.ndarray, normalizer: VecNormalize) -> np.ndarray:
        """Scale replayed rewards by the current statistics, without updating them."""
        scaled = rewards / np.sqrt(self.moments.var + normalizer.epsilon)
        return scaled.clip(-normalizer.clip_reward, normalizer.clip_reward)

    def state_dict(self) -> dict[str, Any]:
        """The statistics, and the discounted returns of the episodes under way."""
        return {"moments": moments_state(self.moments), "returns": self.returns.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.moments = moments_from_state(state["moments"])
        self.returns = state["returns"].copy()


class TeamOutcomes:
    """Turns each env step into an ``Outcome`` for each agent. Agents may have their own rewards, and join or leave.

    :param window: How many of each agent's latest raw returns ``recent_returns`` keeps.
    """

    latest: TeamStep
    """The step that was last read. Where all agents earned the same, its ``rewards`` may be ``(n_envs,)``."""

    def __init__(self, agents: Mapping[str, AgentSpec], window: int) -> None:
        self.team = Team(agents)
        self.scalers = {name: RewardScaler() for name, spec in agents.items() if spec.reward is not None}
        self.recent_returns: dict[str, deque[float]] = {name: deque(maxlen=window) for name in agents}
        self.finished: dict[int, dict[str, float]] = {}
        """The agents' returns in each env whose episode ended in the latest step."""

    def restart(self, env: VecEnv) -> None:
        """Begin new episodes, just after ``env.reset()``."""
        self.team.restart(env)
        for scaler in self.scalers.values():
            scaler.returns = np.zeros(env.num_envs)

    def read(
        self,
        env: VecEnv,
        normalizer: VecNormalize | None,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
        frozen: Collection[str],
    ) -> list[Outcome]:
        """Each agent's outcome of ``env.step``. A ``frozen`` agent counts as not acting, and its own reward stays raw."""
        raw_rewards = rewards if normalizer is None else normalizer.old_reward
        if not self.scalers and not frozen and self.team.all_keep_acting(dones, infos):
            self.team.step_together(raw_rewards)
            self.finished = {}
            self.latest = TeamStep(raw_rewards, None, None, self.team.starts, self.finished)
            return [Outcome(rewards, self.team.starts[0], None)] * len(self.recent_returns)
        step = self.team.step(env, raw_rewards, dones, infos)
        if step.present is not None and type(normalizer) is VecNormalize and normalizer.norm_obs and normalizer.training:
            warnings.warn(
                "An agent is absent, and SB3's VecNormalize takes its placeholder observation into the statistics. "
                "Use sb3_ext.make_vec_env(..., normalize=True), which leaves it out.",
                stacklevel=1,
            )
        self.latest = step
        self.finished = step.finished
        for returns in step.finished.values():
            for name, total in returns.items():
                self.recent_returns[name].append(total)
        outcomes = []
        for agent, name in enumerate(self.recent_returns):
            ended = step.ended[agent]
            present = None if step.present is None else step.present[agent]
            acted = present if step.waited is None else present & ~step.waited[agent]
            if name in frozen:
                present = np.zeros_like(ended)
                acted = present
            own = rewards
            if name in self.scalers:
                raw = Outcome(step.rewards[agent], ended, present)
                own = self.scalers[name].scale(raw, None if name in frozen else normalizer)
            outcomes.append(Outcome(own, ended, acted))
        return outcomes

    def state_dict(self) -> dict[str, Any]:
        """The episodes under way, the scalers and the recent returns."""
        return {
            "team": self.team.state_dict(),
            "scalers": {name: scaler.state_dict() for name, scaler in self.scalers.items()},
            "recent_returns": {name: list(returns) for name, returns in self.recent_returns.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.team.load_state_dict(state["team"])
        for name, scaler in self.scalers.items():
            scaler.load_state_dict(state["scalers"][name])
        for name, returns in self.recent_returns.items():
            self.recent_returns[name] = deque(state["recent_returns"][name], returns.maxlen)
