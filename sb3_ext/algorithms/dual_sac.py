"""SAC with an actor for each agent, and optionally HASAC's sequential updates."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.sac.policies import SACPolicy

from sb3_ext.core.overrides import trusted
from sb3_ext.core.ranges import Range
from sb3_ext.multiagent.arguments import refuse_options_of_others
from sb3_ext.multiagent.soft_split_policy import LogCoefficient
from sb3_ext.nn import ops
from sb3_ext.nn.actors import EntropyCoefficient, GaussianActor
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.network import Network
from sb3_ext.nn.ops import Value
from sb3_ext.training.off_policy.team import OffPolicyTeam
from sb3_ext.training.off_policy.team_batches import TeamBatch, acting_rows
from sb3_ext.training.off_policy.team_critics import CentralCritics, OwnCritics, TeamCritics


class _Learner(NamedTuple):
    """A group of agents that share an actor, for one update.

    :param agents: The group's agents that learn.
    :param ent_coef: The entropy coefficient's current value.
    :param learned: The network that holds that coefficient, or ``None`` if it is fixed.
    """

    name: str
    agents: list[str]
    actor: GaussianActor
    ent_coef: float
    learned: EntropyCoefficient | None


@trusted
class DualSAC(OffPolicyTeam[Sequence[Network[Any]]]):
    """SAC with an actor for each agent, and twin critics that see the whole team. Arguments not listed here are as for SAC.

    ``agents``, ``shared_weights``, ``agent_ids``, ``partners`` and ``frozen`` are as for ``DualPPO``.

    :param ent_coef: As in SAC. With ``"auto"``, each agent or group learns its own.
    :param target_entropy: The entropy target of each agent. By default minus the dimension of that agent's action.
    :param agent_kwargs: Overrides by agent or group: ``learning_rate``, ``gamma``, ``policy``, ``policy_kwargs``, or a fixed
        ``ent_coef``.
    :param central_critic: What the critics read besides all actions: ``True`` for the joint observation, or a selection from
        it. With ``False`` each group has its own critics, which read only one agent's observation and action.
    :param sequential_updates: Update the actors in random order, each against the new actions of the earlier ones (HASAC).
    """

    _option_names: ClassVar[tuple[str, ...]] = (*OffPolicyTeam._option_names, "policy_delay")

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        *,
        ent_coef: str | float = "auto",
        target_entropy: str | float = "auto",
        target_update_interval: int = 1,
        policy_delay: int = 1,
        **kwargs: Any,
    ) -> None:
        self.ent_coef = ent_coef
        self.target_entropy = target_entropy
        self.target_update_interval = target_update_interval
        self.policy_delay = policy_delay
        super().__init__(policy, env, **refuse_options_of_others(kwargs, type(self).__name__))

    def _setup_model(self) -> None:
        refuse_options_of_others(vars(self), type(self).__name__)  # load() sets its arguments as attributes.
        super()._setup_model()
        if self.target_entropy != "auto" and self.target_entropy not in Range(-math.inf, is_finite=True):
            raise ValueError(f"target_entropy must be 'auto' or a number, not {self.target_entropy!r}.")
        self._own_ent_coefs = self._own_numbers("ent_coef")
        for name, number in self._own_ent_coefs.items():
            if number < 0:
                raise ValueError(f"The ent_coef of agent {name!r} must be at least 0, not {number!r}.")

    def _initial_ent_coef(self) -> float | None:
        kind, _, start = str(self.ent_coef).partition("_")
        try:
            number = float(start or 1) if kind == "auto" else float(self.ent_coef)
        except ValueError:
            number = math.nan
        if not 0 <= number < math.inf or (kind == "auto" and number == 0):
            raise ValueError(f"ent_coef must be a number from 0, 'auto', or a start like 'auto_0.1', not {self.ent_coef!r}.")
        return number if kind == "auto" else None

    def make_networks(self) -> Sequence[Network[Any]]:
        """Each group's actor, then the critics, and then each group's entropy coefficient if they are learned."""
        policy = self.policy
        actors = [
            GaussianActor(own.actor, own.actor.optimizer, name=f"the actor of {group!r}")
            for group, own in zip(policy.groups, policy.group_policies, strict=True)
        ]
        critics = [Critics(own.critic, own.critic.optimizer, own.critic_target, "the critics") for own in policy.critic_owners]
        logarithms = cast(Sequence[LogCoefficient], policy.log_ent_coefs)
        return (*actors, *critics, *(EntropyCoefficient(each.value, each.optimizer) for each in logarithms))

    def _learners_and_critics(self, batch: TeamBatch) -> tuple[list[_Learner], TeamCritics]:
        groups = self.policy.groups
        actors = [each for each in self.networks if isinstance(each, GaussianActor)]
        critics = [each for each in self.networks if isinstance(each, Critics)]
        coefficients = [each for each in self.networks if isinstance(each, EntropyCoefficient)]
        learners = []
        for index, (group, names) in enumerate(groups.items()):
            agents = [name for name in names if name in batch.agents]
            if not agents:
                continue
            own_ent_coef = self._own_ent_coefs.get(names[0])
            if own_ent_coef is None and coefficients:
                learners.append(_Learner(group, agents, actors[index], coefficients[index].value, coefficients[index]))
            else:
                fixed = float(self.ent_coef) if own_ent_coef is None else own_ent_coef
                learners.append(_Learner(group, agents, actors[index], fixed, None))
        if self.policy.central_space is None:
            return learners, OwnCritics(dict(zip(groups, critics, strict=True)), groups, batch)
        return learners, CentralCritics(critics[0], self._batches.action_columns, batch)

    def update(self, batch: TeamBatch) -> dict[str, float]:  # type: ignore[override]
        """Sample actions, then update the critics, the actors and the target networks, in that order, as SAC does."""
        learners, critics = self._learners_and_critics(batch)
        metrics = {f"{learner.name}/ent_coef": learner.ent_coef for learner in learners}
        updates_actors = (self._n_updates + 1) % self.policy_delay == 0
        samples: dict[str, tuple[Value, Value]] = {}
        if updates_actors:
            for learner in learners:
                samples |= {name: learner.actor.sample(batch.agents[name].observations) for name in learner.agents}

        with th.set_grad_enabled(False):
            targets = self._targets(learners, critics, batch)
        metrics |= critics.step(targets)

        if updates_actors:
            actions = {name: ops.detach(own) for name, (own, _) in samples.items()}
            order = np.random.permutation(len(learners)) if self.sequential_updates else range(len(learners))
            for index in order:
                metrics |= self._step_actor(learners[index], critics, batch, samples, actions)
        if self._gradient_step % self.target_update_interval == 0:
            critics.update_targets(self.tau)
        return metrics

    def _targets(self, learners: list[_Learner], critics: TeamCritics, batch: TeamBatch) -> dict[str, Value]:
        """Each agent's TD target, ``r + discount * (min Q' - alpha log pi)``. HASAC sums the entropy term over the team."""
        next_actions = {}
        penalties = {}
        for learner in learners:
            for name in learner.agents:
                next_actions[name], log_probs = learner.actor.sample(batch.agents[name].next_observations)
                penalties[name] = learner.ent_coef * log_probs
        if self.sequential_updates:
            remaining = [penalties[name] * (own.discounts > 0) for name, own in batch.agents.items()]  # type: ignore[operator]
            penalties = dict.fromkeys(penalties, ops.row_sum(ops.concatenate(*remaining)))
        next_values = critics.next_values(next_actions)
        return {
            name: own.rewards + own.discounts * (ops.minimum(next_values[name]) - penalties[name])
            for name, own in batch.agents.items()
        }

    def _step_actor(
        self,
        learner: _Learner,
        critics: TeamCritics,
        batch: TeamBatch,
        samples: Mapping[str, tuple[Value, Value]],
        actions: dict[str, Value],
    ) -> dict[str, float]:
        """Update one group's actor and entropy coefficient, with the other agents' actions held fixed.

        :param samples: Each agent's sampled actions and their log-probabilities, with gradients.
        :param actions: Each agent's actions without gradients. A sequential update replaces this agent's entry by a sample
            from the updated actor.
        """
        acting_log_probs = np.concatenate([acting_rows(samples[name][1], batch.agents[name]) for name in learner.agents])
        if not len(acting_log_probs):
            return {}
        losses = []
        for name in learner.agents:
            own_actions, log_probs = samples[name]
            values = ops.minimum(critics.values_for(name, actions | {name: own_actions}))
            weights = batch.agents[name].weights
            if weights is not None:
                values = values * weights
                log_probs = log_probs * weights
            losses.append(ops.soft_policy_loss(values, log_probs, learner.ent_coef))
        metrics = {f"{learner.name}/actor_loss": learner.actor.minimize(ops.mean_of(losses))}
        if learner.learned is not None:
            n_actions = own_actions.shape[1]
            target = -n_actions if self.target_entropy == "auto" else float(self.target_entropy)
            metrics[f"{learner.name}/ent_coef_loss"] = learner.learned.update(acting_log_probs, target)
        if self.sequential_updates:
            with th.set_grad_enabled(False):
                actions[name], _ = learner.actor.sample(batch.agents[name].observations)
        return metrics

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DualSAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _update_copies(self, name: str, value: float) -> None:
        super()._update_copies(name, value)
        if name == "ent_coef" and self.policy.log_ent_coefs:
            raise ValueError("This model learns its ent_coef. To schedule it, pass the schedule to the constructor.")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_own_ent_coefs"]
