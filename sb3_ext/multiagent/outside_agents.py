"""Partners, which act in an agent's place: another model's policy, a function, or random play."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.core.errors import InputError
from sb3_ext.multiagent.kernel_actor import KernelActor
from sb3_ext.multiagent.views import JointObservation, View
from sb3_ext.nn.masking import masked
from sb3_ext.spaces.batches import map_entries, rows_of
from sb3_ext.spaces.masks import MaskLayout, choice_counts
from sb3_ext.spaces.policy_spaces import ActionAdapter

RANDOM: Literal["random"] = "random"
"""The partner that draws uniformly from the legal actions."""
Actor = BasePolicy | Callable[[Any], Any] | Literal["random"]
Memory = tuple[np.ndarray, ...] | None


class AgentObservation(NamedTuple):
    """One agent's inputs, with a row for each env: raw observations, the episode's step count, and action masks."""

    raw: Any
    steps: np.ndarray
    masks: np.ndarray | None

    @classmethod
    def of(cls, name: str, view: View, joint: JointObservation) -> "AgentObservation":
        """The agent's own share of ``joint``."""
        return cls(view.part.take(joint.raw), joint.steps, joint.masks.get(name))

    def rows(self, rows: np.ndarray) -> "AgentObservation":
        """The inputs in the envs with these indices."""
        return AgentObservation(rows_of(self.raw, rows), self.steps[rows], None if self.masks is None else self.masks[rows])


def held_memory(before: Memory, after: Memory, acting: np.ndarray | None) -> Memory:
    """A recurrent policy's state after a step: ``after`` where its agent was ``acting``, and ``before`` elsewhere."""
    if acting is None or after is None:
        return after
    earlier = before or tuple(map(np.zeros_like, after))
    return tuple(np.where(acting[:, None], new, old) for new, old in zip(after, earlier, strict=True))


def idle_actions(space: spaces.Space, n_envs: int) -> np.ndarray:
    """Placeholder actions, for the envs in which an agent does not act."""
    return np.zeros((n_envs, *(space.shape or ())), space.dtype)


class Partner:
    """Acts in an agent's place, and never learns.

    :param actor: A policy, ``RANDOM``, or a function from one observation to one action. A function with a parameter
        ``action_masks`` also gets the mask.
    :param file: The zip of the policy's model, which is embedded in the team's own file.
    """

    def __init__(self, name: str, view: View, action_space: spaces.Space, actor: Actor, file: bytes | None) -> None:
        self.name = name
        self.view = view
        self.actor = actor
        self.file = file
        self.take_action_bounds(action_space)
        self._mask_layout = MaskLayout(action_space, f"agent {name!r}") if choice_counts(action_space) else None
        self.kernels: KernelActor | None = None
        """The policy on kernels. If set, it acts instead of ``actor``."""
        self.memory: Any = None
        """A recurrent policy's state in the training envs."""
        self.n_state_arrays = 0
        if isinstance(actor, BasePolicy):
            self.n_state_arrays = len(actor.predict(deepcopy(actor.observation_space).sample(), deterministic=True)[1] or ())
        self._passes_masks = callable(actor) and _has_parameter(actor, "action_masks")

    def take_action_bounds(self, action_space: spaces.Space) -> None:
        """Act within ``action_space`` from now on. A policy keeps the scale that it learned, and its actions are clipped."""
        self.action_space = action_space
        self._actions = ActionAdapter(action_space)
        self._clips = isinstance(self.actor, BasePolicy) and self.actor.action_space != self._actions.space

    def act(self, joint: JointObservation, memory: Any, starts: np.ndarray, deterministic: bool) -> tuple[np.ndarray, Any]:
        """A batch of actions that the env may take, and the memory for the next step."""
        own = AgentObservation.of(self.name, self.view, joint)
        acting = joint.acting.get(self.name)
        if acting is None:
            return self._choose(own, memory, starts, deterministic)
        actions = idle_actions(self.action_space, len(starts))
        return actions, self.act_in(acting, actions, own, memory, starts, deterministic)

    def act_in(
        self,
        acting: np.ndarray,
        actions: np.ndarray,
        own: AgentObservation,
        memory: Any,
        starts: np.ndarray,
        deterministic: bool,
    ) -> Any:
        """Fill the rows of ``actions`` where ``acting`` is true, and return the memory for the next step."""
        if self.n_state_arrays:
            chosen, advanced = self._choose(own, memory, starts, deterministic)
            actions[acting] = chosen[acting]
            return held_memory(memory, advanced, acting)
        rows = acting.nonzero()[0]
        if len(rows):
            actions[rows], _ = self._choose(own.rows(rows), None, starts[rows], deterministic)
        return None

    def _choose(self, own: AgentObservation, memory: Any, starts: np.ndarray, deterministic: bool) -> tuple[np.ndarray, Any]:
        if isinstance(self.actor, str):
            return self._random_actions(own.masks, len(starts)), None
        obs = own.raw if self.view.scaling is None else self.view.scaling.apply(own.raw)
        if self.kernels is not None:
            actions = self.kernels.act(self.view.for_policy(obs, own.steps), len(starts), own.masks, deterministic)
            return self._env_actions(actions), None
        if isinstance(self.actor, BasePolicy):
            with masked(self.actor, own.masks):
                actions, memory = self.actor.predict(self.view.for_policy(obs, own.steps), memory, starts, deterministic)
            return self._env_actions(actions), memory
        masks = [None] * len(starts) if own.masks is None else own.masks
        return np.array([self._call_function(self.actor, rows_of(obs, row), mask) for row, mask in enumerate(masks)]), None

    def _env_actions(self, policy_actions: np.ndarray) -> np.ndarray:
        space = self._actions.space
        if self._clips and isinstance(space, spaces.Box):
            policy_actions = policy_actions.clip(space.low, space.high)
        return self._actions.to_env(policy_actions)

    def _random_actions(self, masks: np.ndarray | None, n_rows: int) -> np.ndarray:
        if self._mask_layout is not None:
            allowed = np.ones((n_rows, self._mask_layout.size), bool) if masks is None else masks
            return self._actions.to_env(self._mask_layout.random_actions(allowed))
        box: Any = self.action_space
        return self._actions.to_env(np.random.uniform(box.low, box.high, (n_rows, *box.shape))).astype(box.dtype)

    def _call_function(self, function: Callable[..., Any], obs: Any, mask: np.ndarray | None) -> np.ndarray:
        own_obs = map_entries(lambda entry: entry.copy(), obs)  # The function may change what it is given.
        action = self._checked_action(
            function(own_obs, action_masks=deepcopy(mask)) if self._passes_masks else function(own_obs)
        )
        layout = self._mask_layout
        if mask is not None and layout is not None and not layout.allows(mask[None], self._actions.to_policy(action)):
            raise InputError(
                f"The function for agent {self.name!r} chose {action}, which the mask {mask.astype(int)} forbids. "
                "Give it a parameter action_masks, and choose among those."
            )
        return action

    def _checked_action(self, given: Any) -> np.ndarray:
        is_from_predict = isinstance(given, tuple) and len(given) == 2 and not np.isscalar(given[1])
        space = self.action_space
        action = np.asarray(None if is_from_predict else given)
        if action.shape == space.shape and action.dtype.kind in "biuf" and np.isfinite(action).all():
            if isinstance(space, spaces.Box):
                return self._actions.to_env(np.minimum(np.maximum(action, space.low), space.high)).astype(space.dtype)
            whole = action.astype(space.dtype)
            if (whole == action).all() and space.contains(whole):
                return whole
        cure = " Pass the model itself, not its predict." if is_from_predict else ""
        raise InputError(f"The function for agent {self.name!r} returned {given!r}, not one action in {space}.{cure}")

    def reset_noise(self, n_envs: int) -> None:
        """Draw new gSDE noise, if the policy has any."""
        if isinstance(self.actor, BasePolicy) and getattr(getattr(self.actor, "actor", self.actor), "use_sde", False):
            self.actor.reset_noise(n_envs)  # type: ignore[operator]


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False
