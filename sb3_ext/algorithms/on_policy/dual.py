"""What turns an on-policy algorithm into its Dual form: one policy, buffer and optimiser for each agent."""

import warnings
from collections.abc import Mapping
from statistics import fmean
from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_ext.algorithms.on_policy.base import OnPolicyBase
from sb3_ext.algorithms.on_policy.collector import Collector
from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.algorithms.on_policy.outcomes import TeamOutcomes
from sb3_ext.base.agents import EVERYTHING, Agents, AgentSpec, parse_agents
from sb3_ext.base.errors import nearest_hint
from sb3_ext.common.log_keys import record_named
from sb3_ext.common.split_policy import SplitPolicy
from sb3_ext.envs.discovery import count_frames, discover_agents
from sb3_ext.envs.factory import as_vec_env

AgentKwargs = Mapping[str, Mapping[str, Any]]
_OVERRIDES = ("learning_rate", "policy", "policy_kwargs")


class SplitBuffer:
    """A Dual model's ``rollout_buffer``. ``agents[name]`` is a stock SB3 buffer."""

    def __init__(self, agents: dict[str, RolloutBuffer]) -> None:
        self.agents = agents

    def reset(self) -> None:
        """Empty every agent's buffer."""
        for buffer in self.agents.values():
            buffer.reset()


class DualBase(OnPolicyBase):
    """Goes last among a Dual algorithm's bases, so that SB3's constructor passes through it."""

    _option_names: ClassVar[tuple[str, ...]] = (*OnPolicyBase._option_names, "agents", "_n_frames")
    policy: SplitPolicy  # type: ignore[assignment]
    agents: Agents | None
    agent_kwargs: AgentKwargs | None

    def __init__(
        self, policy: Any, env: GymEnv | str | None, *, supported_action_spaces: tuple[type, ...], **kwargs: Any
    ) -> None:
        self._n_frames: int | None = None
        action_spaces = (*supported_action_spaces, spaces.Dict)
        vec_env: Any = None if env is None else as_vec_env(env)
        # A class, since SB3 refuses the name "MlpPolicy" for Dict observations.
        super().__init__(self._agent_policy_class(policy), vec_env, supported_action_spaces=action_spaces, **kwargs)

    def _agent_policy_class(self, policy: Any) -> Any:
        if isinstance(policy, str):
            return self._get_policy_from_name(policy)
        if policy is SplitPolicy:
            return ActorCriticPolicy
        if isinstance(policy, type) and issubclass(policy, SplitPolicy):
            raise TypeError(f"{policy.__name__} derives from SplitPolicy. Pass the class of each agent's own policy instead.")
        return policy

    def _setup_model(self) -> None:
        if self._n_frames is None:
            if self.env is None:
                raise ValueError(f"{type(self).__name__} needs an env to divide among agents. Pass env=.")
            self._n_frames = count_frames(self.env)
            if self.agents is None:
                self.agents = self._agents_of_env()
        assert self.agents is not None
        self.agents = parse_agents(self.agents)
        super()._setup_model()
        if self.verbose >= 1:
            print(self.policy.split.describe())

    def _agents_of_env(self) -> Agents:
        assert self.env is not None
        agents = discover_agents(self.env) or {"agent": AgentSpec(EVERYTHING, EVERYTHING)}
        if len(agents) == 1:
            warnings.warn(
                f"The env has no second agent, so {type(self).__name__} trains one policy. "
                "To divide it, pass agents= or wrap the env in sb3_ext.envs.SplitAgents.",
                stacklevel=2,
            )
        return agents

    def _make_policy(self) -> Any:
        assert self.agents is not None and self._n_frames is not None
        overrides = {name: self._policy_arguments(name, kwargs) for name, kwargs in (self.agent_kwargs or {}).items()}
        self._lr_schedules = {name: own["lr_schedule"] for name, own in overrides.items() if "lr_schedule" in own}
        return SplitPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self.agents,
            agent_kwargs=overrides,
            n_frames=self._n_frames,
            policy_class=self.policy_class,  # type: ignore[arg-type]
            use_sde=self.use_sde,
            **self._policy_kwargs(),
        )

    def _policy_arguments(self, name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        assert self.agents is not None
        if name not in self.agents:
            raise ValueError(f"agent_kwargs names the unknown agent {name!r}. {nearest_hint(name, self.agents)}")
        if not isinstance(overrides, Mapping):
            raise TypeError(f"agent_kwargs[{name!r}] must be a dict with keys from {_OVERRIDES}, not {overrides!r}.")
        for key in overrides:
            if key not in _OVERRIDES:
                raise ValueError(f"agent_kwargs[{name!r}] cannot set {key!r}. {nearest_hint(key, _OVERRIDES)}")
        arguments = dict(overrides.get("policy_kwargs") or {})
        if "use_sde" in arguments:
            raise ValueError(f"agent_kwargs[{name!r}] cannot set use_sde. Pass it to {type(self).__name__}, for all agents.")
        if "optimizer_class" in arguments:
            arguments.setdefault("optimizer_kwargs", None)  # The shared ones were meant for another class.
        if "policy" in overrides:
            arguments["policy_class"] = self._agent_policy_class(overrides["policy"])
        if "learning_rate" in overrides:
            arguments["lr_schedule"] = FloatSchedule(overrides["learning_rate"])
        return arguments

    def _make_rollout_buffer(self) -> Any:
        return SplitBuffer({name: self._buffer_for(policy) for name, policy in self.policy.agents.items()})

    def _make_collector(self) -> Collector:
        split = self.policy.split
        self._outcomes = TeamOutcomes(split.specs, self._stats_window_size)
        learners = [self._make_learner(name, view) for name, view in split.observations.items()]
        return Collector(learners, split.join, self._outcomes)

    def _members(self, rollout_buffer: Any) -> list[tuple[ActorCriticPolicy, RolloutBuffer]]:
        return [(policy, rollout_buffer.agents[name]) for name, policy in self.policy.agents.items()]

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps:
            for returns in self._outcomes.recent_returns.values():
                returns.clear()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _schedule_learning_rates(self) -> None:
        agents = self.policy.agents
        self._update_learning_rate([policy.optimizer for policy in agents.values()])
        for name, schedule in self._lr_schedules.items():
            update_learning_rate(agents[name].optimizer, schedule(self._current_progress_remaining))

    def _record_agent(self, learner: Learner, metrics: dict[str, float]) -> None:
        for key, value in {**metrics, "learning_rate": learner.policy.optimizer.param_groups[0]["lr"]}.items():
            record_named(self.logger, "train", str(learner.name), key, value)

    def dump_logs(self, iteration: int = 0) -> None:
        for name, returns in self._outcomes.recent_returns.items():
            if returns:
                record_named(self.logger, "rollout", name, "ep_rew_mean", fmean(returns))
        super().dump_logs(iteration)

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "agents": {name: vars(spec) for name, spec in self.policy.split.specs.items()}}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_outcomes", "_lr_schedules"]
