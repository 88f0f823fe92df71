"""What turns an on-policy algorithm into its Dual form: one policy, buffer and optimiser for each agent."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.checks import is_count
from sb3_ext.envs.discovery import has_pettingzoo_masks
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.multiagent import arguments
from sb3_ext.multiagent.arguments import AgentKwargs
from sb3_ext.multiagent.central import CENTRAL_ROW, ROW_SPACE, CentralTable
from sb3_ext.multiagent.partners import Partners
from sb3_ext.multiagent.self_play import SelfPlay, SelfPlayOption
from sb3_ext.multiagent.sharing import SharedWeights
from sb3_ext.multiagent.sources import Source
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.team_router import TeamRouter
from sb3_ext.spaces.agents import Agents, Selection
from sb3_ext.spaces.batches import entries_of
from sb3_ext.spaces.extra_inputs import space_with
from sb3_ext.spaces.sizes import bytes_of
from sb3_ext.training.on_policy.base import OnPolicyBase
from sb3_ext.training.on_policy.collector import Collector
from sb3_ext.training.on_policy.happo import sequential_updates
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.natural.optimizers import kfacs_of
from sb3_ext.training.on_policy.rules import Update, UpdateRule
from sb3_ext.training.team_model import TeamModel

_CENTRAL_IMAGE_FEATURES = 128


class SplitBuffer:
    """A Dual model's ``rollout_buffer``. ``agents[name]`` is a stock SB3 buffer, which agents with one policy share."""

    def __init__(self, agents: dict[str, RolloutBuffer]) -> None:
        self.agents = agents

    def reset(self) -> None:
        """Empty every agent's buffer."""
        for buffer in self.agents.values():
            buffer.reset()


class Dual(TeamModel, OnPolicyBase):
    """The base class of the on-policy Dual algorithms, listed first. It adds a ``SplitPolicy`` and a ``TeamRouter``."""

    _option_names: ClassVar[tuple[str, ...]] = (
        *OnPolicyBase._option_names,
        *("agents", "central_critic", "sequential_updates", "shared_weights", "agent_ids", "time_feature", "n_rollouts"),
        *("self_play", "_n_frames", "_time_limit", "_is_turn_based"),
    )
    _structural_options: ClassVar[tuple[str, ...]] = ("central_critic", "shared_weights", "agent_ids", "time_feature")
    _more_action_spaces = (spaces.Dict,)
    policy: SplitPolicy  # type: ignore[assignment]

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        agents: Agents | None = None,
        agent_kwargs: AgentKwargs | None = None,
        central_critic: bool | Selection = False,
        sequential_updates: bool = False,
        shared_weights: SharedWeights = None,
        agent_ids: bool = False,
        time_feature: bool | int = False,
        n_rollouts: int | None = None,
        partners: Mapping[str, Source] | None = None,
        frozen: Sequence[str] | None = None,
        self_play: SelfPlayOption = None,
        **kwargs: Any,
    ) -> None:
        """Arguments that are not listed here are those of the single-policy class.

        :param agents: Maps each agent's name to an ``AgentSpec`` or a dict of its fields. By default, the env's own agents.
        :param agent_kwargs: For some agents or groups, their own ``learning_rate``, ``gamma``, ``ent_coef``, ``policy``,
            ``policy_kwargs`` or ``time_feature``.
        :param central_critic: Let every critic also read the joint observation, or this selection of it (MAPPO).
        :param sequential_updates: Update the agents one at a time in random order, weighting each one's advantages by the
            probability ratios of the agents before it (HAPPO).
        :param shared_weights: Maps a group's name to the names or patterns of like agents that share one policy. ``True``
            puts every agent into one group, ``"all"``.
        :param agent_ids: Add each agent's identity within its group to its observation.
        :param time_feature: Add the remaining fraction of the episode to each agent's observation. ``True`` uses the env's
            time limit, and a number gives the limit in steps.
        :param n_rollouts: Update after this many rollouts of ``n_steps``, however many envs there are.
        :param partners: Maps agents to the fixed partners that play them. Each is a ``source`` as for ``replace_agent``.
        :param frozen: The agents that act but do not learn, as after ``freeze``.
        :param self_play: Also train against past selves. ``True``, or a dict with ``every`` (steps), ``share`` (of the
            episodes), ``max_size`` and ``hardness``.
        """
        self.agents = agents
        self.agent_ids = agent_ids
        self.agent_kwargs = agent_kwargs
        self.central_critic = central_critic
        self.sequential_updates = sequential_updates
        self.shared_weights = shared_weights
        self.time_feature = time_feature
        self.n_rollouts = n_rollouts
        self.self_play = self_play
        self._time_limit: int | None = None
        with warnings.catch_warnings():
            # SB3 checks batch_size against n_steps of each env, but these options change the size of the buffer.
            if n_rollouts is not None or shared_weights:
                warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            # A class, since SB3 refuses the name "MlpPolicy" for Dict observations.
            super().__init__(self._agent_policy_class(policy), env if env is None else as_vec_env(env), *args, **kwargs)
        if partners or frozen:
            self._configure_partners(partners, frozen)
        if hasattr(self, "policy"):
            self._check_self_play()

    def _check_self_play(self) -> None:
        if self._self_play is None:
            return
        has_own_pools = not self._partners.donors().keys() <= self.policy.partners.keys()
        unused = sorted(self.self_play.keys() - {"every"}) if isinstance(self.self_play, Mapping) else []
        if unused and not has_own_pools:
            raise ValueError(
                f"Past selves only join the pool under partners, so self_play's {unused} would do nothing. Give max_size and "
                "hardness to a PartnerPool."
            )

    def _agent_policy_class(self, policy: Any) -> Any:
        if isinstance(policy, str):
            return self._get_policy_from_name(policy)
        if policy is SplitPolicy:
            return ActorCriticPolicy
        if isinstance(policy, type) and issubclass(policy, SplitPolicy):
            raise TypeError(f"{policy.__name__} derives from SplitPolicy. Pass the class of each agent's own policy instead.")
        return policy

    def _setup_model(self) -> None:
        # A loaded model probes the env too, so that a resumed run's env has had the same resets.
        has_masks = self.env is not None and has_pettingzoo_masks(self.env, self.seed)
        if self._n_frames is None and self.action_masks is None and has_masks:
            self.action_masks = True
        self._settle_agents()
        assert self._n_frames is not None
        self._self_play = SelfPlay.of(self.self_play)
        if self._is_turn_based and self.central_critic is True and "state" not in entries_of(self.observation_space):
            raise ValueError(
                "The agents that wait for their turn are not observed, so a central critic would learn nothing of them. Wrap "
                "the env in sb3_ext.envs.ObserveState, and pass central_critic='state'."
            )
        part = arguments.central_part(self.central_critic, self.observation_space, self._n_frames)
        self._central = None if part is None else CentralTable(part)
        super()._setup_model()
        if self._is_turn_based and (self._n_frames > 1 or any(view.horizon for view in self.policy.views.values())):
            raise ValueError(
                "A frame stack and time_feature would count the other agents' turns too. Leave them out, and use a policy "
                "with memory, or a PettingZoo wrapper that stacks each agent's own observations."
            )
        self._check_team()

    def _make_policy(self) -> Any:
        assert self.agents is not None and self._n_frames is not None
        per_agent = {
            name: arguments.policy_arguments(name, own, type(self).__name__, self._agent_policy_class)
            for name, own in self._kwargs_by_agent.items()
        }
        self._lr_schedules = {name: own["lr_schedule"] for name, own in per_agent.items() if "lr_schedule" in own}
        shared: dict[str, Any] = {"policy_class": self.policy_class, "use_sde": self.use_sde, **self._policy_kwargs()}
        if self._central is not None:
            shared["n_central"] = spaces.flatdim(self._central.space)
            if self._central.is_image:
                shared |= {"n_central": _CENTRAL_IMAGE_FEATURES, "central_image": self._central.space}
            for kwargs in (shared, *per_agent.values()):
                if "policy_class" in kwargs:
                    kwargs["policy_class"] = arguments.with_central_critic(kwargs["policy_class"])
        return SplitPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self.agents,
            agent_kwargs=per_agent,
            n_frames=self._n_frames,
            horizons={name: self._horizon_of(name) for name in self.agents},
            shared_weights=self.shared_weights,
            agent_ids=self.agent_ids,
            obeys_masks=bool(self.action_masks),
            **shared,
        )

    def _horizon_of(self, name: str) -> int | None:
        asked = self._kwargs_by_agent.get(name, {}).get("time_feature", self.time_feature)
        if asked is True:
            self._time_limit = self._time_limit or arguments.required_time_limit(self.env)
            return self._time_limit
        if asked is not False and not is_count(asked):
            raise ValueError(f"time_feature must be True, False or a number of steps, not {asked!r}.")
        return int(asked) or None

    def _check_env(self, env: VecEnv) -> None:
        self._check_self_play()
        if self._is_turn_based and env.env_is_wrapped(TimeLimit)[0]:
            raise ValueError(
                "Gymnasium's TimeLimit would end the game without paying those who wait. Have the PettingZoo env truncate."
            )

    def _rollout_length(self) -> int:
        return arguments.rollout_length(self.n_steps, self.n_rollouts, self.n_envs)

    def _stored_space(self, policy: ActorCriticPolicy) -> spaces.Space:
        if self._central is None:
            return super()._stored_space(policy)
        return space_with(policy.observation_space, CENTRAL_ROW, ROW_SPACE)

    def _step_bytes(self) -> int:
        return super()._step_bytes() + (0 if self._central is None else bytes_of(self._central.space))

    def _acting_policies(self) -> list[ActorCriticPolicy]:
        return list(self.policy.agents.values())

    def _make_rollout_buffer(self) -> Any:
        buffers: dict[str, RolloutBuffer] = {}
        for names in self.policy.groups.values():
            buffers |= dict.fromkeys(names, self._buffer_for(self.policy.agents[names[0]], len(names)))
        return SplitBuffer({name: buffers[name] for name in self.policy.agents})

    def _make_router(self) -> TeamRouter:
        return TeamRouter(self.policy, self.n_envs, self._stats_window_size, self._central, self._self_play)

    def _make_collector(self) -> Collector:
        collector = super()._make_collector()
        for learner, (group, names) in zip(collector.learners, self.policy.groups.items(), strict=True):
            learner.own_gamma = arguments.own_number("gamma", group, names, self._kwargs_by_agent)
            learner.own_ent_coef = arguments.own_number("ent_coef", group, names, self._kwargs_by_agent)
            if self._central is not None:
                learner.state.central = self._central
                learner.state.n_sharing = len(names)
        return collector

    def _members(self, rollout_buffer: Any) -> list[tuple[ActorCriticPolicy, RolloutBuffer]]:
        agents = self.policy.agents
        return [(agents[first], rollout_buffer.agents[first]) for first, *_ in self.policy.groups.values()]

    def _updates(self, learners: list[Learner], rule: UpdateRule) -> Iterator[tuple[Learner, Update]]:
        if self.sequential_updates:
            return sequential_updates(learners, rule, self.num_timesteps)
        return super()._updates(learners, rule)

    def _train_with(self, rule: UpdateRule, follows_schedule: bool = True) -> None:
        super()._train_with(rule, follows_schedule)
        if self._self_play is None:
            return
        rollout_size = self._rollout_length() * self.n_envs * (1 if self._ranks is None else self._ranks.size)
        if self.num_timesteps % self._self_play.every < rollout_size:
            self._partners.add_past_selves(self._self_play)

    def _record_returns(self, returns: Mapping[str, Sequence[float]]) -> None:
        self._record_team_returns(returns)

    def _schedule_learning_rates(self) -> None:
        agents = self.policy.agents
        self._update_learning_rate([policy.optimizer for policy in agents.values()])
        for name, schedule in self._lr_schedules.items():
            update_learning_rate(agents[name].optimizer, schedule(self._current_progress_remaining))

    @property
    def _partners(self) -> Partners:
        # K-FAC's factors are moving averages, so they need no clearing.
        return Partners(self, clears_optimizers=not any(kfacs_of(each.optimizer) for each in self._acting_policies()))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_lr_schedules", "_central", "_self_play"]
