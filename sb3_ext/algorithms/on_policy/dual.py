"""What turns an on-policy algorithm into its Dual form: one policy, buffer and optimiser for each agent."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_ext.algorithms.on_policy.collector import Collector
from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.algorithms.on_policy.rules import Update, UpdateRule
from sb3_ext.algorithms.on_policy.team.arguments import AgentKwargs, central_part, required_time_limit, rollout_length
from sb3_ext.algorithms.on_policy.team.happo import sequential_updates
from sb3_ext.algorithms.on_policy.team.roster import Roster
from sb3_ext.algorithms.on_policy.team.seating import CentralView, TeamSeating
from sb3_ext.base.agents import EVERYTHING, Agents, AgentSpec, Selection, parse_agents, plain_selection
from sb3_ext.base.checks import is_count
from sb3_ext.base.errors import nearest_hint
from sb3_ext.common.central_critic import CENTRAL, CentralCriticPolicy
from sb3_ext.common.extra_inputs import space_with
from sb3_ext.common.log_keys import record_named
from sb3_ext.common.memory.policies import RecurrentPolicy
from sb3_ext.common.split_policy import STOCK_POLICIES, SplitPolicy
from sb3_ext.envs.discovery import count_frames, discover_agents, pettingzoo_spaces
from sb3_ext.envs.factory import as_vec_env

_OVERRIDES = ("learning_rate", "policy", "policy_kwargs", "time_feature")


class SplitBuffer:
    """A Dual model's ``rollout_buffer``. ``agents[name]`` is a stock SB3 buffer, which agents with one policy share."""

    def __init__(self, agents: dict[str, RolloutBuffer]) -> None:
        self.agents = agents

    def reset(self) -> None:
        """Empty every agent's buffer."""
        for buffer in self.agents.values():
            buffer.reset()


class DualBase(Roster):
    """Goes last among a Dual algorithm's bases, so that SB3's constructor passes through it."""

    _option_names: ClassVar[tuple[str, ...]] = (
        *Roster._option_names,
        *("agents", "central_critic", "sequential_updates", "shared_weights", "time_feature", "n_rollouts"),
        *("_n_frames", "_time_limit"),
    )
    _structural_options: ClassVar[tuple[str, ...]] = ("central_critic", "shared_weights", "time_feature")
    agents: Agents | None
    agent_kwargs: AgentKwargs | None
    central_critic: bool | Selection
    sequential_updates: bool
    shared_weights: Mapping[str, Sequence[str]] | None
    time_feature: bool | int
    n_rollouts: int | None
    _agent_spaces: Mapping[str, tuple[spaces.Space, spaces.Space]] = {}
    """Each agent's observation and action space as PettingZoo has them, for ``raw_policy``."""

    def __init__(
        self, policy: Any, env: GymEnv | str | None, *, supported_action_spaces: tuple[type, ...], **kwargs: Any
    ) -> None:
        self._n_frames: int | None = None
        self._time_limit: int | None = None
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
                self._agent_spaces = pettingzoo_spaces(self.env)
        assert self.agents is not None
        self.agents = parse_agents(self.agents)
        if not isinstance(self.central_critic, bool):
            self.central_critic = plain_selection(self.central_critic, "central_critic")
        self._central = central_part(self.central_critic, self.observation_space, self._n_frames)
        super()._setup_model()
        if self.sequential_updates and (groups := [names for names in self.policy.groups.values() if len(names) > 1]):
            raise ValueError(
                f"sequential_updates needs a policy for each agent, but {groups[0]} share one. Leave out one option."
            )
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
        shared: dict[str, Any] = {"policy_class": self.policy_class, "use_sde": self.use_sde, **self._policy_kwargs()}
        if self._central is not None:
            for arguments in (each for each in (shared, *overrides.values()) if "policy_class" in each):
                if (own := arguments["policy_class"]) in STOCK_POLICIES:
                    arguments["policy_class"] = CentralCriticPolicy
                elif not issubclass(own, RecurrentPolicy):
                    raise ValueError(f"central_critic cannot change the critic of {own.__name__}. Leave one of them out.")
            shared["n_central"] = spaces.flatdim(self._central.space)
        return SplitPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self.agents,
            agent_kwargs=overrides,
            n_frames=self._n_frames,
            horizons={name: self._horizon_of(name) for name in self.agents},
            shared_weights=self.shared_weights,
            **shared,
        )

    def _horizon_of(self, name: str) -> int | None:
        asked = (self.agent_kwargs or {}).get(name, {}).get("time_feature", self.time_feature)
        if asked is True:
            self._time_limit = self._time_limit or required_time_limit(self.env)
            return self._time_limit
        if asked is not False and not is_count(asked):
            raise ValueError(f"time_feature must be True, False or a number of steps, not {asked!r}.")
        return int(asked) or None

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

    def _take_action_bounds(self) -> None:
        self.policy.take_action_bounds(self.action_space)

    def _rollout_length(self) -> int:
        return rollout_length(self.n_steps, self.n_rollouts, self.n_envs)

    def _stored_space(self, policy: ActorCriticPolicy) -> spaces.Space:
        if self._central is None:
            return policy.observation_space
        return space_with(
            policy.observation_space, CENTRAL, spaces.Box(-np.inf, np.inf, (spaces.flatdim(self._central.space),))
        )

    def _acting_policies(self) -> list[ActorCriticPolicy]:
        return list(self.policy.agents.values())

    def _make_rollout_buffer(self) -> Any:
        buffers: dict[str, RolloutBuffer] = {}
        for names in self.policy.groups.values():
            buffers |= dict.fromkeys(names, self._buffer_for(self.policy.agents[names[0]], len(names)))
        return SplitBuffer({name: buffers[name] for name in self.policy.agents})

    def _make_collector(self) -> Collector:
        seating = TeamSeating(self.policy, self._central, self.n_envs, self._stats_window_size)
        self._outcomes = seating.outcomes
        views = {name: view if self._central is None else CentralView(view) for name, view in self.policy.views.items()}
        learners = [
            self._make_learner(group, {name: views[name] for name in names}) for group, names in self.policy.groups.items()
        ]
        for learner in learners if self._rollout_length() > self.n_steps else ():
            learner.segment_length = self.n_steps
        return Collector(learners, seating)

    def _members(self, rollout_buffer: Any) -> list[tuple[ActorCriticPolicy, RolloutBuffer]]:
        agents = self.policy.agents
        return [(agents[first], rollout_buffer.agents[first]) for first, *_ in self.policy.groups.values()]

    def _learning(self) -> list[Learner]:
        return [learner for learner in self._collector.learners if not self.policy.frozen.issuperset(learner.agents)]

    def _updates(self, rule: UpdateRule) -> Iterator[tuple[Learner, Update]]:
        if self.sequential_updates:
            return sequential_updates(self._learning(), rule, self.num_timesteps)
        return super()._updates(rule)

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

    def _running_moments(self) -> list[RunningMeanStd]:
        return [*super()._running_moments(), *(scaler.moments for scaler in self._outcomes.scalers.values())]

    def _episode_windows(self) -> dict[Any, Sequence[float]]:
        return dict(self._outcomes.recent_returns)

    def dump_logs(self, iteration: int = 0) -> None:
        for name, returns in (self._pooled_windows or self._episode_windows()).items():
            if returns:
                record_named(self.logger, "rollout", name, "ep_rew_mean", fmean(returns))
        super().dump_logs(iteration)

    def _options(self) -> dict[str, Any]:
        agents = {name: vars(spec) for name, spec in self.policy.split.specs.items()}
        groups = {group: list(names) for group, names in (self.shared_weights or {}).items()}
        return {**super()._options(), "agents": agents, "shared_weights": groups or None}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_outcomes", "_lr_schedules", "_central"]
