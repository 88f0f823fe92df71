"""The off-policy loop for several agents. It acts through the router of the on-policy teams, and replays their steps."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import obs_as_tensor, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.sac.policies import SACPolicy

from sb3_ext.core.log_keys import record_named
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.vec.checked_steps import Step, checked_step
from sb3_ext.envs.vec.infos import Infos, Observations, episode_ends, reset_steps_of
from sb3_ext.envs.vec.reset_steps import expect_reset_steps
from sb3_ext.multiagent import arguments
from sb3_ext.multiagent.arguments import AgentKwargs
from sb3_ext.multiagent.central import CentralTable
from sb3_ext.multiagent.outcomes import cut_short
from sb3_ext.multiagent.router import AgentGroup
from sb3_ext.multiagent.sharing import SharedWeights
from sb3_ext.multiagent.soft_split_policy import SoftSplitPolicy
from sb3_ext.multiagent.sources import Source
from sb3_ext.multiagent.split_policy import SOFT_POLICIES
from sb3_ext.multiagent.team_router import TeamRouter
from sb3_ext.multiagent.views import JointObservation
from sb3_ext.nn.network import Network
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.spaces.agents import EVERYTHING, Agents, Selection
from sb3_ext.spaces.batches import entries_of, map_entries
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.actor_critic import ActorCritic
from sb3_ext.training.off_policy.exploration import random_actions
from sb3_ext.training.off_policy.networked import Networks
from sb3_ext.training.off_policy.replay import draw_uniformly
from sb3_ext.training.off_policy.team_batches import TeamBatch, TeamBatchReader
from sb3_ext.training.off_policy.team_replay import AgentSteps, TeamReplayBuffer, team_buffer_class
from sb3_ext.training.team_model import TeamModel


class OffPolicyTeam(TeamModel, ActorCritic[Networks]):
    """The base class of off-policy teams. ``networks`` begins with each group's actor, and ``update`` gets a ``TeamBatch``."""

    policy_aliases: ClassVar = dict(zip(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), SOFT_POLICIES, strict=True))
    _option_names: ClassVar[tuple[str, ...]] = (
        *ActorCritic._option_names,
        *("agents", "central_critic", "sequential_updates", "shared_weights", "agent_ids", "random_steps", "_n_frames"),
    )
    _structural_options: ClassVar[tuple[str, ...]] = ("central_critic", "shared_weights", "agent_ids")
    policy: SoftSplitPolicy
    replay_buffer: TeamReplayBuffer | None

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        *,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        n_steps: int = 1,
        critic_learning_rate: float | Schedule | None = None,
        random_steps: int = 0,
        agents: Agents | None = None,
        agent_kwargs: AgentKwargs | None = None,
        central_critic: bool | Selection = True,
        sequential_updates: bool = False,
        shared_weights: SharedWeights = None,
        agent_ids: bool = False,
        partners: Mapping[str, Source] | None = None,
        frozen: Sequence[str] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
        _init_setup_model: bool = True,
    ) -> None:
        self.critic_learning_rate = critic_learning_rate
        self.random_steps = random_steps
        self.agents = agents
        self.agent_kwargs = agent_kwargs
        self.central_critic = central_critic
        self.sequential_updates = sequential_updates
        self.shared_weights = shared_weights
        self.agent_ids = agent_ids
        self.backend = backend
        self.n_threads = n_threads
        self.precision = precision
        super().__init__(
            self._agent_policy_class(policy),  # A class, since SB3 refuses the name "MlpPolicy" for Dict observations.
            env if env is None else as_vec_env(env),
            learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            n_steps=n_steps,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        if _init_setup_model:
            self._setup_model()
        if partners or frozen:
            self._configure_partners(partners, frozen)

    # Building.

    def _agent_policy_class(self, policy: str | type) -> type:
        policy_class = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
        if not (isinstance(policy_class, type) and issubclass(policy_class, SACPolicy)):
            raise TypeError(f"Each agent of {type(self).__name__} needs a SACPolicy, not {policy!r}. Pass 'MlpPolicy'.")
        return policy_class

    def _initial_ent_coef(self) -> float | None:
        """The initial value of the learned entropy coefficients, or ``None`` if none is learned."""
        raise NotImplementedError

    def _make_buffer_and_policy(self) -> None:
        name = type(self).__name__
        if not isinstance(self.action_space, (spaces.Box, spaces.Dict)):
            raise ValueError(f"{name} needs continuous (Box) actions, but the env has {self.action_space}. Use DualPPO.")
        self._settle_agents()
        if self._is_turn_based:
            raise ValueError(f"The env's agents take turns, which {name} does not support. Use DualPPO.")
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._convert_train_freq()
        central = self._central_table()
        self.policy = self._make_policy(central)
        self._check_team()
        self._own_gammas = self._own_numbers("gamma")
        self._router = TeamRouter(self.policy, self.n_envs, self._stats_window_size)
        self._batches = TeamBatchReader(self.policy, central, self._router.outcomes.scalers)
        self._networks = None
        self.replay_buffer = team_buffer_class(self.observation_space)(
            self.buffer_size,
            self.observation_space,
            spaces.Box(-1, 1, (self._batches.n_actions,)),
            device=self.device,
            n_envs=self.n_envs,
            agent_names=list(self.policy.views),
        )

    def _central_table(self) -> CentralTable | None:
        assert self.agents is not None and self._n_frames is not None
        if self.sequential_updates and self.central_critic is False:
            raise ValueError("sequential_updates needs a central_critic, through which agents see each other's actions.")
        if self.central_critic is True:
            if [spec.obs for spec in self.agents.values()] == [EVERYTHING]:  # type: ignore[union-attr]
                return None  # A lone agent's own critics see it all.
            entries = entries_of(self.observation_space)
            images = [key for key, member in entries.items() if key is not None and is_image_space(member)]
            if images:
                raise ValueError(
                    f"central_critic=True would hide the images {images} from the critics. Pass the keys that they should "
                    "read, or central_critic=False for critics that see what their agent sees."
                )
        part = arguments.central_part(self.central_critic, self.observation_space, self._n_frames)
        return None if part is None else CentralTable(part, keeps_axes=True)

    def _make_policy(self, central: CentralTable | None) -> SoftSplitPolicy:
        assert self.agents is not None and self._n_frames is not None
        per_agent = {}
        for name, own in self._kwargs_by_agent.items():
            if own.get("time_feature"):
                raise ValueError(f"{type(self).__name__} does not support the time_feature of agent {name!r}. Leave it out.")
            per_agent[name] = arguments.policy_arguments(name, own, type(self).__name__, self._agent_policy_class)
        self._lr_schedules = {name: own["lr_schedule"] for name, own in per_agent.items() if "lr_schedule" in own}
        return SoftSplitPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self.agents,
            central_space=None if central is None else central.space,
            initial_ent_coef=self._initial_ent_coef(),
            agent_kwargs=per_agent,
            n_frames=self._n_frames,
            shared_weights=self.shared_weights,
            agent_ids=self.agent_ids,
            policy_class=self.policy_class,  # type: ignore[arg-type]
            **self.policy_kwargs,
        )

    def _own_numbers(self, key: str) -> dict[str, float]:
        """The value of the setting ``key`` for each agent that overrides it in ``agent_kwargs``."""
        numbers: dict[str, float] = {}
        for group, names in self.policy.groups.items():
            number = arguments.own_number(key, group, names, self._kwargs_by_agent)
            if number is not None:
                numbers |= dict.fromkeys(names, number)
        return numbers

    def _acts_on_kernels(self, networks: Sequence[Network[Any]]) -> bool:
        return all(actor.acts_for(policy) for actor, policy in zip(networks, self.policy.group_policies, strict=False))

    # Collecting.

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps:
            for returns in self._router.recent_returns().values():
                returns.clear()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _prepare_to_collect(self, has_reset_env: bool) -> None:
        assert self.env is not None and self.replay_buffer is not None
        expect_reset_steps(self.env)  # Reset steps are stored as steps in which nobody acted.
        if has_reset_env:
            self._router.restart(self.env)
            self.replay_buffer.cut_episodes()

    def _stepper(self, env: VecEnv) -> Callable[[np.ndarray], Step]:
        assert self._last_episode_starts is not None
        self._router.start_rollout(env, self._last_episode_starts, self._vec_normalize_env)
        step_env = checked_step(env)

        def step(actions: np.ndarray) -> Step:
            obs, rewards, dones, infos = step_env(actions)
            self._router.read(env, rewards, dones, infos)
            self._agent_steps = self._read_agent_steps(dones, infos)
            return obs, rewards, episode_ends(dones, infos), infos

        return step

    def _read_agent_steps(self, dones: np.ndarray, infos: Infos) -> AgentSteps:
        step = self._router.outcomes.latest
        present = np.ones(step.ended.shape, bool) if step.present is None else step.present
        reset_steps = reset_steps_of(infos)
        if reset_steps is not None:
            present = present & ~reset_steps
        terminated = step.ended & present
        is_cut = terminated.any(axis=0) | dones
        acted = present.copy()
        for agent, name in enumerate(self.policy.views):
            if name in self.policy.partners:
                acted[agent] = False
            if True in terminated[agent].tolist():
                terminated[agent, cut_short(name, terminated[agent].nonzero()[0], infos)] = False
        return AgentSteps(np.broadcast_to(step.rewards, acted.shape).T, acted.T, terminated.T, is_cut)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The joint action for the env, and the agents' own in ``[-1, 1]``, side by side."""
        router = self._router
        joint = router.share(self._last_obs)  # type: ignore[arg-type]
        is_random = self.num_timesteps < max(learning_starts, self.random_steps)
        at_random = map_entries(lambda space: random_actions(space, n_envs), self._action_entries()) if is_random else None
        env_actions = []
        own_actions = []
        for index, (group, policy) in enumerate(zip(router.groups, self.policy.group_policies, strict=True)):
            if at_random is None or router.is_frozen(group):
                squashed = self._act(index, group, policy, joint)
            else:
                drawn = [self.policy.own_actions(name, at_random) for name in self.policy.groups[group.name]]  # type: ignore[index]
                squashed = policy.scale_action(np.concatenate(drawn))
            bounded = policy.unscale_action(squashed)
            adapter = self.policy.action_adapters[group.agents[0]]  # type: ignore[index]
            if adapter.is_needed:  # The env gets whole numbers, and the critics learn the value of those.
                squashed = policy.scale_action(adapter.to_env(bounded))
            env_actions.append(bounded)
            own_actions.append(squashed.reshape(len(squashed), -1))
        actions = router.env_actions(env_actions, joint)
        self._stepping_from = self.num_timesteps
        taken = dict(zip(self.policy.views, router.per_agent(own_actions), strict=True))
        for name, of_partner in router.partner_actions.items():  # The critics read them if the agent ever learns again.
            scaled = self.policy.agents[name].scale_action(self.policy.action_adapters[name].to_policy(of_partner))
            taken[name] = scaled.reshape(n_envs, -1)
        return actions, np.concatenate(list(taken.values()), axis=1)

    def _action_entries(self) -> spaces.Space | dict[str, spaces.Space]:
        return dict(self.action_space.spaces) if isinstance(self.action_space, spaces.Dict) else self.action_space

    def _act(self, index: int, group: AgentGroup, policy: SACPolicy, joint: JointObservation) -> np.ndarray:
        obs = group.observe(joint)
        if self._kernel_actor() is None:
            with th.no_grad():
                actions = policy._predict(obs_as_tensor(obs, self.device)).cpu().numpy()
        else:
            actor = self.networks[index]
            actions = actor.act(actor.observe(obs, policy.observation_space))  # type: ignore[arg-type]
        return actions.reshape(len(actions), *(policy.action_space.shape or ()))

    def _store_transition(  # type: ignore[override]
        self,
        replay_buffer: TeamReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        self._check_finite("a reward", self._agent_steps.rewards)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        replay_buffer.add_agent_steps(self._agent_steps)

    # Learning.

    def _sample_batch(self, buffer: ReplayBuffer, batch_size: int, is_tuned: bool) -> TeamBatch:  # type: ignore[override]
        assert isinstance(buffer, TeamReplayBuffer)
        rows = buffer.read(draw_uniformly(buffer, batch_size), self.n_steps)
        gammas = dict.fromkeys(buffer.agent_names, float(self.gamma)) | self._own_gammas
        return self._batches.read(rows, self._vec_normalize_env, gammas, self.networks[0])

    def _critic_optimizers(self) -> list[th.optim.Optimizer]:
        return [policy.critic.optimizer for policy in self.policy.critic_owners]

    def _configure_optimizers(self) -> None:
        super()._configure_optimizers()
        with_own_rate = [] if self.critic_learning_rate is None else self._critic_optimizers()
        for name, schedule in self._lr_schedules.items():
            for optimizer in self.policy.own_optimizers(name):
                if optimizer not in with_own_rate:
                    update_learning_rate(optimizer, schedule(self._current_progress_remaining))

    def _record_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log the metrics. A name ``group/key`` is logged for that group, and SB3's ``key`` holds the mean over groups."""
        by_key: dict[str, list[float]] = {}
        for name, value in metrics.items():
            group, _, key = name.rpartition("/")
            if group:
                record_named(self.logger, "train", group, key, value)
            by_key.setdefault(key, []).append(value)
        super()._record_metrics({key: fmean(values) for key, values in by_key.items()})

    def dump_logs(self) -> None:
        self._record_team_returns(self._router.recent_returns())
        super().dump_logs()

    # Files.

    def _own_state(self) -> dict[str, Any]:
        return {**super()._own_state(), "router": self._router.state_dict()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        self._router.load_state_dict(state["router"])

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_router", "_batches", "_agent_steps", "_lr_schedules", "_own_gammas"]
