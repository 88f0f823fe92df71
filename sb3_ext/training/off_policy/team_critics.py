"""A team's Q-values for one batch, from central critics or from each group's own."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from sb3_ext.nn import ops
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.ops import NetworkInput, Value
from sb3_ext.training.off_policy.team_batches import TeamBatch

Actions = Mapping[str, Value]
"""The actions of every agent that learns, by name."""


class TeamCritics(Protocol):
    """A team's critics, bound to one batch. Values are ``(batch, n_critics)``, and targets ``(batch, 1)``."""

    def values_for(self, name: str, actions: Actions) -> Value:
        """Agent ``name``'s Q-values of ``actions``, at the batch's observations."""

    def next_values(self, actions: Actions) -> dict[str, Value]:
        """Each agent's Q-values of ``actions`` from the target critics, at the batch's next observations."""

    def step(self, targets: Mapping[str, Value]) -> dict[str, float]:
        """Move the values of the batch's own actions towards ``targets``, and return the losses under their log keys."""

    def update_targets(self, tau: float) -> None:
        """Polyak averaging."""


def _critic_loss(values: Mapping[str, Value], targets: Mapping[str, Value], batch: TeamBatch) -> Value:
    """The mean over these agents of SAC's loss."""
    errors = [ops.squared_error(own, targets[name], batch.agents[name].weights) for name, own in values.items()]
    n_critics = next(iter(values.values())).shape[1]
    return 0.5 * n_critics * ops.mean_of(errors)


class CentralCritics:
    """Each critic reads all actions, and has an output for each agent.

    An agent that does not learn counts as a part of the env, since a partner cannot say how it would act in a replayed
    state. The critics read zeros in place of its actions.

    :param action_columns: Each agent's columns in the joint action, in the order in which the critics read them.
    """

    def __init__(self, critics: Critics, action_columns: Mapping[str, slice], batch: TeamBatch) -> None:
        self._critics = critics
        self._batch = batch
        self._names = list(action_columns)
        n_rows = len(next(iter(batch.agents.values())).actions)
        self._zeros = {
            name: critics.constant(np.zeros((n_rows, columns.stop - columns.start)))
            for name, columns in action_columns.items()
            if name not in batch.agents
        }

    def _outputs(self, critics: Critics, central: NetworkInput | None, actions: Actions) -> Value:
        assert central is not None
        everyones = {**self._zeros, **actions}
        return critics(central, ops.concatenate(*(everyones[name] for name in self._names)))

    def _columns_of(self, name: str, outputs: Value) -> Value:
        return outputs[:, self._names.index(name) :: len(self._names)]

    def values_for(self, name: str, actions: Actions) -> Value:
        return self._columns_of(name, self._outputs(self._critics, self._batch.central, actions))

    def next_values(self, actions: Actions) -> dict[str, Value]:
        outputs = self._outputs(self._critics.target, self._batch.next_central, actions)
        return {name: self._columns_of(name, outputs) for name in actions}

    def step(self, targets: Mapping[str, Value]) -> dict[str, float]:
        actions = {name: own.actions for name, own in self._batch.agents.items()}
        outputs = self._outputs(self._critics, self._batch.central, actions)
        values = {name: self._columns_of(name, outputs) for name in actions}
        return {"critic_loss": self._critics.minimize(_critic_loss(values, targets, self._batch))}

    def update_targets(self, tau: float) -> None:
        self._critics.update_target(tau)


class OwnCritics:
    """Each group has critics that read one agent's observation and action.

    :param critics: The critics of each group, by its name.
    """

    def __init__(self, critics: Mapping[str, Critics], groups: Mapping[str, Sequence[str]], batch: TeamBatch) -> None:
        self._batch = batch
        learning = {group: [name for name in names if name in batch.agents] for group, names in groups.items()}
        self._groups = {group: names for group, names in learning.items() if names}
        self._critics = critics
        self._critics_of = {name: critics[group] for group, names in self._groups.items() for name in names}

    def values_for(self, name: str, actions: Actions) -> Value:
        return self._critics_of[name](self._batch.agents[name].observations, actions[name])

    def next_values(self, actions: Actions) -> dict[str, Value]:
        agents = self._batch.agents
        return {name: self._critics_of[name].target(agents[name].next_observations, own) for name, own in actions.items()}

    def step(self, targets: Mapping[str, Value]) -> dict[str, float]:
        actions = {name: own.actions for name, own in self._batch.agents.items()}
        losses = {}
        for group, names in self._groups.items():
            values = {name: self.values_for(name, actions) for name in names}
            losses[f"{group}/critic_loss"] = self._critics[group].minimize(_critic_loss(values, targets, self._batch))
        return losses

    def update_targets(self, tau: float) -> None:
        for group in self._groups:
            self._critics[group].update_target(tau)
