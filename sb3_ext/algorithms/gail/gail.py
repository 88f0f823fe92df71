"""GAIL."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar, Self, cast, get_args

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext.algorithms.cloning import clone_behaviour
from sb3_ext.algorithms.gail.updates import AnyRule, RuleName
from sb3_ext.core.checks import check_flag, is_count
from sb3_ext.core.overrides import trusted
from sb3_ext.core.registry import check_against_entry
from sb3_ext.core.schedules import extremes_of
from sb3_ext.imitation.adversary import Adversary
from sb3_ext.imitation.demonstrations.data import Source, as_demonstrations, from_stored_form, stored_form
from sb3_ext.imitation.demonstrations.expert import Expert
from sb3_ext.imitation.discriminator import Discriminator, Pairs
from sb3_ext.imitation.discriminator_network import DiscriminatorMetrics, network_of
from sb3_ext.imitation.losses import RewardForm
from sb3_ext.imitation.router import UnrewardedRouter
from sb3_ext.spaces.actions import env_action_map
from sb3_ext.spaces.batches import map_entries, rows_of
from sb3_ext.spaces.extra_inputs import split_extra
from sb3_ext.spaces.masks import STORED_MASKS
from sb3_ext.training.on_policy.collector import Collector


@trusted
class GAIL(AnyRule):
    """Generative adversarial imitation learning (Ho and Ermon, 2016). Arguments not listed here are as for ``PPO``.

    After each rollout, a discriminator learns to tell the policy's steps from the demonstrated ones. The policy is then
    trained on rewards from the discriminator. The env's own reward is only logged.

    :param demonstrations: Anything that ``Demonstrations`` takes.
    :param n_demonstrations: Use only this many episodes, drawn at random. By default, all.
    :param subsample: Keep one in this many steps of each episode, from a random offset.
    :param update_rule: The policy's update. ``"a2c"`` and ``"acktr"`` use the optimiser and the defaults of A2C and of the
        published ACKTR, and ignore the arguments that only PPO has.
    :param kfac_kwargs: As for ``ACKTR``.
    :param reward_form: With ``D`` the discriminator's probability that a step is the expert's: ``"logit"`` is
        ``log D - log(1 - D)``, ``"positive"`` is ``-log(1 - D)``, and ``"negative"`` is ``log D``.
    :param absorbing_states: Learn a reward for the absorbing state that follows a termination (Kostrikov et al., 2019).
        Otherwise that state is worth 0, and the reward's sign alone biases the policy towards long or short episodes.
    :param scale_rewards: Divide rewards by the running standard deviation of the discounted return.
    :param discriminator_arch: The widths of the discriminator's hidden layers.
    :param discriminator_batch_size: The number of expert steps in a minibatch, and also that of policy steps.
    :param discriminator_epochs: The discriminator's epochs on each rollout.
    :param gradient_penalty: The weight of the discriminator's gradient penalty (Gulrajani et al., 2017).
    :param warmup_epochs: Replaces ``discriminator_epochs`` during the warm-up.
    :param warmup_rollouts: The length of the warm-up, in rollouts.
    :param freeze_normalizer: Freeze the statistics of the env's ``VecNormalize`` after the warm-up.
    :param cloning_updates: Pretrain with this many updates of ``clone_behaviour``, on all the demonstrations.
    """

    _option_names: ClassVar[tuple[str, ...]] = (
        *AnyRule._option_names,
        *("subsample", "discriminator_batch_size", "discriminator_epochs", "warmup_epochs", "warmup_rollouts"),
        "cloning_updates",
        *("n_demonstrations", "reward_form", "absorbing_states", "scale_rewards", "gradient_penalty", "freeze_normalizer"),
        *("discriminator_arch", "discriminator_learning_rate"),
    )
    _structural_options = ("update_rule", "discriminator_arch")
    _shared_state_names = ("demonstrations", "discriminator", "optimizer")
    discriminator: Discriminator

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        demonstrations: Source | None = None,
        *,
        n_demonstrations: int | None = None,
        subsample: int = 1,
        update_rule: RuleName = "ppo",
        kfac_kwargs: dict[str, Any] | None = None,
        reward_form: RewardForm = "logit",
        absorbing_states: bool = True,
        scale_rewards: bool = True,
        discriminator_arch: Sequence[int] = (100, 100),
        discriminator_learning_rate: float = 1e-3,
        discriminator_batch_size: int = 128,
        discriminator_epochs: int = 5,
        gradient_penalty: float = 10.0,
        warmup_epochs: int = 100,
        warmup_rollouts: int = 10,
        freeze_normalizer: bool = False,
        cloning_updates: int = 0,
        **kwargs: Any,
    ) -> None:
        self.demonstrations = demonstrations
        self.n_demonstrations = n_demonstrations
        self.subsample = subsample
        self.reward_form = reward_form
        self.absorbing_states = absorbing_states
        self.scale_rewards = scale_rewards
        self.discriminator_arch = discriminator_arch
        self.discriminator_learning_rate = discriminator_learning_rate
        self.discriminator_batch_size = discriminator_batch_size
        self.discriminator_epochs = discriminator_epochs
        self.gradient_penalty = gradient_penalty
        self.freeze_normalizer = freeze_normalizer
        self.warmup_epochs = warmup_epochs
        self.warmup_rollouts = warmup_rollouts
        self.cloning_updates = cloning_updates
        self._stored_demonstrations: dict[str, Any] | None = None
        super().__init__(policy, env, update_rule=update_rule, kfac_kwargs=kfac_kwargs, **kwargs)

    @classmethod
    def _structure_in_parents_file(cls, name: str, asked: Any) -> Any:
        return "ppo" if name == "update_rule" else asked  # A PPO file has no discriminator, so any discriminator_arch fits.

    def _setup_model(self) -> None:
        self._check_arguments()
        self._adversary = Adversary(self._stats_window_size)
        self._has_cloned = False
        super()._setup_model()
        self._subsample_seed = int(np.random.randint(2**31))
        if self._is_new or (self.demonstrations is not None and self.env is not None):
            self._load_expert()

    def _check_arguments(self) -> None:
        schedules = self._take_schedules()
        check_against_entry(self)
        for name in ("absorbing_states", "scale_rewards", "freeze_normalizer"):
            check_flag(name, getattr(self, name))
        arch = self.discriminator_arch
        if not isinstance(arch, (list, tuple)) or not all(map(is_count, arch)):
            raise ValueError(f"discriminator_arch must list the widths of hidden layers, not {arch!r}.")
        if self.reward_form not in get_args(RewardForm):
            raise ValueError(f"reward_form must be 'logit', 'positive' or 'negative', not {self.reward_form!r}.")
        gamma = max(extremes_of(schedules["gamma"])) if "gamma" in schedules else self.gamma
        if self.absorbing_states and not gamma < 1:
            raise ValueError(
                f"An absorbing state has no finite value at gamma={gamma}. Lower it, or pass absorbing_states=False."
            )

    def _make_collector(self) -> Collector:
        arch = self.discriminator_arch
        rate = self.discriminator_learning_rate
        self.discriminator = Discriminator(self.policy.observation_space, self.policy.action_space, arch, rate).to(self.device)
        return super()._make_collector()

    def _make_router(self) -> UnrewardedRouter:
        return UnrewardedRouter(self._observations, self._actions, self._make_masks())

    def _why_not_tuned(self, buffer: Any) -> str | None:
        reason = network_of(self.discriminator).why_not_tuned()
        return super()._why_not_tuned(buffer) or (reason and f"the tuned back end cannot run the discriminator: {reason}")

    def _load_expert(self) -> None:
        """Read the demonstrations, and check them against the env as it is now."""
        if self.demonstrations is None and self._stored_demonstrations is None:
            raise ValueError(
                "GAIL needs demonstrations. Record some with `sb3-ext record`, and set demonstrations to the file."
            )
        if self.demonstrations is None:
            assert self._stored_demonstrations is not None
            self.demonstrations = from_stored_form(self._stored_demonstrations)
        else:
            self.demonstrations = as_demonstrations(self.demonstrations)
        assert self.env is not None
        self._expert = Expert(self.demonstrations, self.env)
        rng = np.random.default_rng(self._subsample_seed)
        self._expert_steps, self._n_expert_ends = self._expert.subsample(self.n_demonstrations, self.subsample, rng)

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        self._check_arguments()
        if reset_num_timesteps:
            self._adversary.episode_returns.clear()
        ranks = self._join_ranks()
        if ranks is not None:
            self._subsample_seed = ranks.broadcast(self._subsample_seed)
        self._load_expert()
        if ranks is not None:
            ranks.check_alike({"the demonstrations' checksum": self.demonstrations._checksum})  # type: ignore[union-attr]
        if self.cloning_updates and not self._has_cloned and not self._adversary.n_rollouts:
            clone_behaviour(self, self.demonstrations, self.cloning_updates)  # type: ignore[arg-type]
            self._has_cloned = True
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "GAIL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _shared_parts(self) -> list[Any]:
        return [*super()._shared_parts(), self.discriminator, self.discriminator.optimizer]

    def _expert_pairs(self) -> Pairs:
        expert = self._expert
        steps = self._expert_steps
        n_absorbing = self._n_expert_ends if self.absorbing_states else 0

        def fetch(rows: np.ndarray) -> tuple[Any, np.ndarray]:
            return self._policy_obs(expert.observations(steps[rows])), self._policy_actions(expert.actions(steps[rows]))

        return Pairs(fetch, len(steps), n_absorbing)

    def _rollout_pairs(self, buffer: RolloutBuffer, terminated: np.ndarray, steps: np.ndarray | slice = slice(None)) -> Pairs:
        """The rollout's observation-action pairs. ``steps`` indexes the flattened ``(n_steps, n_envs)``."""
        stored, _ = split_extra(buffer.observations, STORED_MASKS)
        obs = map_entries(lambda array: array.reshape(terminated.size, *array.shape[2:])[steps], stored)
        actions = env_action_map(self.policy, 1)(buffer.actions.reshape(terminated.size, *self.action_space.shape or ()))
        # The round trip rounds the actions of an integer space, so that they look like the expert's.
        actions = self._policy_actions(self._env_actions(actions))[steps]
        n_absorbing = int(terminated.sum()) if self.absorbing_states else 0
        return Pairs(lambda rows: (rows_of(obs, rows), actions[rows]), len(actions), n_absorbing)

    def _complete_rewards(self, buffer: RolloutBuffer) -> None:
        """Update the discriminator, and add its rewards to the buffer, which so far holds only time-limit bootstraps."""
        ended, terminated = cast(UnrewardedRouter, self._collector.router).episode_ends(buffer.rewards.shape)
        adversary = self._adversary
        starts = buffer.episode_starts != 0
        acted = self._collector.learners[0].acted
        if acted is not None and not acted.any():
            raise ValueError("Every step of this rollout only reset its env, so GAIL has nothing to judge. Raise n_steps.")
        steps = slice(None) if acted is None else np.flatnonzero(acted)
        rollout = self._rollout_pairs(buffer, terminated, steps)
        self._fit_discriminator(rollout)
        step_rewards, absorbing_reward = adversary.rewards(rollout, self.reward_form)
        rewards = np.zeros(ended.shape)
        rewards.reshape(-1)[steps] = step_rewards
        adversary.record_returns(rewards, starts, ended)
        if self.absorbing_states:
            rewards = rewards + terminated * (absorbing_reward * self.gamma / (1 - self.gamma))
            self.logger.record("train/absorbing_reward", absorbing_reward)
        buffer.rewards += adversary.scaled(rewards, starts, self.gamma, acted) if self.scale_rewards else rewards
        if adversary.episode_returns:
            self.logger.record("rollout/ep_learned_rew_mean", fmean(adversary.episode_returns))

    def _fit_discriminator(self, rollout: Pairs) -> None:
        adversary = self._adversary
        is_tuned = self.backend != "torch" and not network_of(self.discriminator).why_not_tuned()
        adversary.attach(self.discriminator, is_tuned, self._ranks)
        for group in self.discriminator.optimizer.param_groups:
            group["lr"] = float(self.discriminator_learning_rate)
        n_epochs = self.warmup_epochs if adversary.n_rollouts < self.warmup_rollouts else self.discriminator_epochs
        history = adversary.fit(self._expert_pairs(), rollout, n_epochs, self.discriminator_batch_size, self.gradient_penalty)
        for name, values in zip(DiscriminatorMetrics._fields, history.T, strict=False):
            self.logger.record(f"train/discriminator_{name}", fmean(values))
        if self.freeze_normalizer and self._vec_normalize_env is not None and adversary.n_rollouts >= self.warmup_rollouts:
            self._vec_normalize_env.training = False

    def _excluded_save_params(self) -> list[str]:
        own = ["discriminator", "demonstrations", "_stored_demonstrations", "_adversary", "_has_cloned", "_subsample_seed"]
        return [*super()._excluded_save_params(), *own, "_expert", "_expert_steps", "_n_expert_ends"]

    def _own_state(self) -> dict[str, Any]:
        if self.demonstrations is not None:
            self.demonstrations = as_demonstrations(self.demonstrations)
            self._stored_demonstrations = stored_form(self.demonstrations)
        return {
            **super()._own_state(),
            "demonstrations": self._stored_demonstrations,
            "subsample_seed": self._subsample_seed,
            "discriminator": self.discriminator.state_dict(),
            "optimizer": self.discriminator.optimizer.state_dict(),
            "adversary": self._adversary.state_dict(),
            "has_cloned": self._has_cloned,
        }

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        if "adversary" not in state:  # The file was saved by PPO.
            return
        self.discriminator.load_state_dict(state["discriminator"])
        self.discriminator.optimizer.load_state_dict(state["optimizer"])
        self._adversary.load_state_dict(state["adversary"])
        self._subsample_seed = state["subsample_seed"]
        self._has_cloned = state["has_cloned"]
        stored = state["demonstrations"]
        self._stored_demonstrations = stored
        # Demonstrations stored as a path are read only by learn(), so that predict() works without their file.
        if self.demonstrations is None and "arrays" in (stored or ()):
            self.demonstrations = from_stored_form(stored)
