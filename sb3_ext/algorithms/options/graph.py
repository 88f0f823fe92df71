"""An ``OptionPolicy``'s deterministic step in tensor operations alone, for export. Each row of a batch is an env."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
import torch.nn.functional as F
from gymnasium import spaces
from torch import nn

from sb3_ext.algorithms.options.loops import pause_after_turn
from sb3_ext.algorithms.options.skills.base import Skills
from sb3_ext.core.errors import InputError
from sb3_ext.deployment.graph import PolicyGraph
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.nn.state_slots import StateSlots
from sb3_ext.persistence.model_file import model_preprocessing

if TYPE_CHECKING:
    from sb3_ext.algorithms.options.policy import OptionPolicy

_N_PAUSES = 256
"""A graph has no generator, so the loop guard's draws come from a table. They repeat after this many runs of an option."""


def _python_parts(policy: "OptionPolicy", skills: Skills | None) -> list[str]:
    """Name the user's Python functions that the policy calls, which cannot be exported."""
    parts = ["the features function"] if policy.has_own_features else []
    if skills is not None or policy.has_primitive_options:
        return parts
    for name, option in zip(policy.names, policy.options, strict=True):
        if callable(option.policy) and not option.clone:
            parts.append(f"the policy of option {name!r}")
        parts += [f"the {test} of option {name!r}" for test in ("is_done", "can_start") if getattr(option, test) is not None]
    return parts


def _flattened(obs: Any, space: spaces.Space) -> th.Tensor:
    """``gymnasium.spaces.flatten`` of each row."""
    if isinstance(space, spaces.Dict):
        return th.cat([_flattened(obs[key], member) for key, member in space.items()], dim=1)
    rows = obs.reshape(obs.shape[0], math.prod(space.shape or ()))
    if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return rows.float()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    choices = rows.long() - th.as_tensor(np.ravel(space.start))
    return th.cat([F.one_hot(choices[:, index], size) for index, size in enumerate(sizes)], dim=1).float()


def _argmax_mask(values: th.Tensor) -> th.Tensor:
    """A one-hot mask of each row's argmax."""
    return values.argmax(dim=1, keepdim=True) == th.arange(values.shape[1])


def _any(flags: th.Tensor) -> th.Tensor:
    return flags.float().sum(dim=1, keepdim=True) > 0


class OptionGraph(nn.Module):
    """Replaces an ``OptionPolicy`` in a ``PolicyGraph``.

    The graph has no branches, so the controller runs at every step. Only the rows that need a decision use its outputs.
    """

    reads_raw_observations = True

    def __init__(self, policy: "OptionPolicy", skills: Skills | None) -> None:
        super().__init__()
        parts = _python_parts(policy, skills)
        if parts:
            raise InputError(
                f"ONNX cannot hold Python functions: {', '.join(parts)}. Options that end by max_steps and are models or "
                "cloned can be exported, and so can the ready-made skills."
            )
        self.controller = policy.controller
        self.behaviours = policy.behaviours
        self.models = nn.ModuleDict()
        for index, own in policy.models.items():
            if index not in policy.cloned:
                raw = RawPolicy(own.model, lambda own=own: model_preprocessing(own.model), None)  # type: ignore[misc]
                self.models[str(index)] = PolicyGraph(raw)
        self._names = policy.names
        self._limits = np.array([[option.min_steps, option.max_steps] for option in policy.options], np.float32).T
        self._has_test = np.array([option.is_done is not None for option in policy.options])
        self._cloned = policy.cloned
        self._spaces = policy.observation_space, policy.action_space
        self._skills = skills
        self._is_primitive = policy.has_primitive_options

    def exported_step(self, obs: Any, slots: StateSlots) -> th.Tensor:
        """One step of ``OptionPolicy.predict(deterministic=True)``."""
        features = _flattened(obs, self._spaces[0]) if self._skills is None else self._skills.features(obs)
        controller = self.controller
        size = controller.lstm.hidden_size
        hidden = slots.read(size)
        cell = slots.read(size)
        present = controller.trunk(features)
        past, (next_hidden, next_cell) = controller.lstm(present[None], (hidden[None], cell[None]))
        logits = controller.action_net(th.cat([present, past[0]], dim=1))
        if self._is_primitive:
            slots.write(next_hidden[0], next_cell[0])
            return logits.argmax(dim=1) + int(self._spaces[1].start)  # type: ignore[attr-defined]

        n_options = len(self._names)
        active = slots.read(n_options) > 0
        n_steps = slots.read(1)
        n_runs = slots.read(n_options)
        missed = slots.read(n_options)
        has_succeeded = th.zeros_like(active) if self._skills is None else self._skills.aims_reached(obs)
        min_steps, max_steps = th.as_tensor(self._limits)
        has_ended = (n_steps >= max_steps) | ((n_steps >= min_steps) & has_succeeded)
        decides = ~_any(active & ~has_ended)
        picked, next_missed = self._guarded_pick(logits, active, has_succeeded, n_runs, missed)
        active = (decides & picked) | (~decides & active)
        slots.write(th.where(decides, next_hidden[0], hidden), th.where(decides, next_cell[0], cell), active)
        slots.write(n_steps * ~decides + 1, n_runs + (decides & picked), th.where(decides, next_missed, missed))
        actions = self._actions_of_options(obs, features)
        return (actions * active.reshape(*active.shape, *[1] * (actions.ndim - 2))).sum(dim=1)

    def _guarded_pick(
        self, logits: th.Tensor, previous: th.Tensor, has_succeeded: th.Tensor, n_runs: th.Tensor, missed: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """``LoopGuard`` on tensors: a one-hot mask of the chosen option, and the new ``missed_picks``."""
        was_good = previous & (has_succeeded | ~th.as_tensor(self._has_test))
        missed = th.where(was_good, missed.clamp(max=0), missed)
        probabilities = logits.softmax(dim=1)
        likeliest = _argmax_mask(probabilities)
        is_candidate = (probabilities > 0) & ~likeliest & _any(likeliest & (n_runs > 0))
        is_candidate = is_candidate & ~(has_succeeded & _any(likeliest & has_succeeded))
        missed = missed + probabilities * is_candidate
        is_any_overdue = _any(is_candidate & (missed >= 1))
        overdue = _argmax_mask(missed * is_candidate) & is_any_overdue
        options = range(len(self._names))
        pauses = th.tensor([pause_after_turn(option, run) for option in options for run in range(_N_PAUSES)])
        indices = (n_runs.long() + 1) % _N_PAUSES + _N_PAUSES * th.arange(len(options))
        return overdue | (likeliest & ~is_any_overdue), th.where(overdue, pauses[indices], missed)

    def _actions_of_options(self, obs: Any, features: th.Tensor) -> th.Tensor:
        """Every option's action, ``(batch, n_options, *action_shape)``."""
        space: Any = self._spaces[1]
        actions = {}
        if self.behaviours is not None:
            low, high = (th.as_tensor(bound, dtype=th.float32) for bound in (space.low, space.high))
            scaled = self.behaviours(features).reshape(features.shape[0], len(self._cloned), *space.shape)
            cloned = (low + 0.5 * (scaled + 1) * (high - low)).clamp(low, high)
            actions = {index: cloned[:, head] for head, index in enumerate(self._cloned)}
        for index, graph in self.models.items():
            own_slots = StateSlots(None, features)
            actions[int(index)] = graph.step(obs, own_slots)  # type: ignore[operator]
            if own_slots.next_state() is not None:
                raise InputError(f"The model of option {self._names[int(index)]!r} has memory. Export that model by itself.")
        return th.stack([actions[index] for index in range(len(self._names))], dim=1)
