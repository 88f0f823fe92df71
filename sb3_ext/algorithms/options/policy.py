"""The hierarchy as one SB3 policy, from raw observations to primitive actions."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.algorithms.options.graph import OptionGraph
from sb3_ext.algorithms.options.loops import GuardedMemory, LoopGuard, unpack_guard
from sb3_ext.algorithms.options.models import ModelPolicy
from sb3_ext.algorithms.options.networks import Behaviours, Controller, Memory
from sb3_ext.algorithms.options.sets import PRIMITIVE, option_set, skills_in
from sb3_ext.core.errors import NonFiniteError
from sb3_ext.optim.shared_adam import SharedAdam
from sb3_ext.spaces.batches import count_rows, rows_of

_NO_OPTION = -1


class OptionPolicy(BasePolicy):
    """A hierarchical policy: ``controller`` picks among ``options``, and ``behaviours`` acts for the cloned options.

    :param options: The options, in the form that ``sets.stored_options`` returns.
    :param features: Maps a raw observation to the vector that the networks read. By default, the features of the skills, or
        else the flattened observation.
    :param net_arch: The widths of the controller's layers before its LSTM.
    :param behaviour_arch: The widths of the layers that the cloned options share.
    """

    optimizer: SharedAdam

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        options: str | Mapping[str, Any],
        features: Callable[[Any], Any] | None = None,
        net_arch: Sequence[int] = (64,),
        lstm_hidden_size: int = 32,
        behaviour_arch: Sequence[int] = (128, 128),
    ) -> None:
        super().__init__(observation_space, action_space)
        self._arguments: dict[str, Any] = {
            "options": options,
            "features": features,
            "net_arch": net_arch,
            "lstm_hidden_size": lstm_hidden_size,
            "behaviour_arch": behaviour_arch,
        }
        named = option_set(options, observation_space, action_space)
        self._skills = skills_in(options)
        skill_features = None if self._skills is None else self._skills.features
        self.has_primitive_options = options == PRIMITIVE
        self.has_own_features = features is not None
        self.names = list(named)
        self.options = list(named.values())
        self._features: Callable[[Any], Any] = features or skill_features or partial(spaces.flatten, observation_space)
        self.models = {
            index: ModelPolicy(name, option.policy[0], option.policy[1], observation_space, action_space)
            for index, (name, option) in enumerate(named.items())
            if isinstance(option.policy, tuple)
        }
        self.cloned = [index for index, option in enumerate(self.options) if option.clone]
        if self.cloned and not isinstance(action_space, spaces.Box):
            raise ValueError(f"Only continuous actions can be cloned, but the env has {action_space}. Pass clone=False.")
        if isinstance(net_arch, Mapping):
            raise ValueError("The controller's policy and value share their layers. Pass net_arch as one list of widths.")
        obs = _example_of(observation_space)
        self.example = obs, np.array(self._features(obs), np.float32).ravel()
        """An observation and its features. They are saved, to detect clones that were trained on other features."""
        n_features = len(self.example[1])
        self.controller = Controller(n_features, len(named), net_arch, lstm_hidden_size)
        self.behaviours = (
            Behaviours(n_features, len(self.cloned), spaces.flatdim(action_space), behaviour_arch) if self.cloned else None
        )
        self.optimizer = SharedAdam(self.controller.parameters(), lr_schedule(1))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces_ = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {**spaces_, "lr_schedule": self._dummy_schedule, **self._arguments}

    def features(self, obs: Any) -> np.ndarray:
        """The networks' input vector for one observation."""
        features = np.array(self._features(obs), np.float32).ravel()
        if not np.isfinite(features).all():
            raise NonFiniteError(
                "An observation or its features are not finite (NaN or infinity). Look for the cause in the env."
            )
        return features

    def allowed(self, obs: Any) -> np.ndarray:
        """A mask of the options that can start at ``obs``, ``(n_options,)``."""
        return np.array([option.can_start is None or bool(option.can_start(obs)) for option in self.options])

    def empty_memory(self) -> Memory:
        """The controller's memory when an episode starts."""
        return th.zeros(1, self.controller.lstm.hidden_size), th.zeros(1, self.controller.lstm.hidden_size)

    @th.no_grad()
    def decide(self, features: np.ndarray, allowed: np.ndarray, memory: Memory, deterministic: bool) -> tuple[int, Memory]:
        """The index of the next option, and the new memory."""
        if not allowed.any():
            raise ValueError("No option can start at this observation. Leave one of them without can_start.")
        logits, _, memory = self.controller(th.from_numpy(features[None]), th.from_numpy(allowed[None]), memory)
        noise = 0 if deterministic else np.random.gumbel(size=len(allowed))
        return int((logits[0].numpy() + noise).argmax()), memory

    @th.no_grad()
    def _decide_without_looping(self, obs: Any, memory: Memory, previous: int, guard: LoopGuard) -> tuple[int, Memory]:
        """Pick the likeliest option, unless ``guard`` finds another one overdue. Option ``previous`` has just ended."""
        features = self.features(obs)
        allowed = self.allowed(obs)
        logits, _, _ = self.controller(th.from_numpy(features[None]), th.from_numpy(allowed[None]), memory)
        has_succeeded = np.array([allowed[index] and option.has_succeeded(obs) for index, option in enumerate(self.options)])
        if previous != _NO_OPTION and (self.options[previous].is_done is None or self.options[previous].has_succeeded(obs)):
            guard.record_good_run(previous)
        overdue = guard.overdue_option(logits[0].softmax(0).numpy(), has_succeeded)
        if overdue is not None:
            allowed = np.arange(len(allowed)) == overdue
        index, memory = self.decide(features, allowed, memory, True)
        guard.record_pick(index, was_overdue=overdue is not None)
        return index, memory

    def act(self, index: int, obs: Any, state: Any = None) -> tuple[np.ndarray, Any]:
        """The action of option ``index``, and the next recurrent state of its policy, if that has one."""
        if index not in self.cloned:
            return self.act_as_given(index, obs, state)
        assert self.behaviours is not None
        with th.no_grad():
            action = self.behaviours(th.from_numpy(self.features(obs)))[self.cloned.index(index)].numpy()
        return self._checked(index, self.unscale_action(action.reshape(self.action_space.shape or ()))), None

    def act_as_given(self, index: int, obs: Any, state: Any = None) -> tuple[np.ndarray, Any]:
        """Like ``act``, but always with the policy that the option was given. For a cloned option, that is its teacher."""
        model = self.models.get(index)
        if model is None:
            return self._checked(index, self.options[index].policy(obs)), None
        action, state = model.act(obs, state)
        return self._checked(index, action), state

    def _checked(self, index: int, given: Any) -> np.ndarray:
        space = self.action_space
        action = np.asarray(given)
        if action.shape == space.shape and action.dtype.kind in "biuf":
            if isinstance(space, spaces.Box):
                cast = action.clip(space.low, space.high).astype(space.dtype)
                if np.isfinite(cast).all():
                    return cast
            else:
                cast = action.astype(space.dtype)
                if (cast == action).all() and space.contains(cast):
                    return cast
        raise ValueError(f"Option {self.names[index]!r} gave the action {given!r}. Make it return one that fits {space}.")

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Primitive actions for raw observations. Pass the returned state to the next call.

        The state has five arrays: the LSTM's hidden state and cell, each ``(1, n_envs, size)``, and then the active option's
        index, its step count and its policy's recurrent state, each ``(n_envs,)``. With ``deterministic``, the last array
        also holds the episode's ``LoopGuard``.

        :param deterministic: Take the likeliest option, except to leave a loop that sampling would have left. Primitive
            actions are always the likeliest, as in SB3.
        """
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("You have passed a tuple to predict(). Gymnasium's reset() returns (obs, info): pass obs alone.")
        is_dict = isinstance(observation, dict)
        observation = {key: np.asarray(each) for key, each in observation.items()} if is_dict else np.asarray(observation)
        is_batch = self.is_vectorized_observation(observation)
        n_envs = count_rows(observation) if is_batch else 1
        if state is None:
            zeros = np.zeros((1, n_envs, self.controller.lstm.hidden_size), np.float32)
            state = zeros, zeros, np.full(n_envs, _NO_OPTION), np.zeros(n_envs, int), np.full(n_envs, None)
        if len(state[2]) != n_envs:
            raise ValueError(f"The state is of {len(state[2])} envs, but there are {n_envs} observations. Pass state=None.")
        state = tuple(each.copy() for each in state)
        hidden, cell, active, n_steps, inner = state
        starts = np.zeros(n_envs, bool) if episode_start is None else np.asarray(episode_start, bool).reshape(n_envs)
        hidden[:, starts] = 0
        cell[:, starts] = 0
        active[starts] = _NO_OPTION
        inner[starts] = None
        is_guarded = deterministic and not self.has_primitive_options
        actions = []
        for env in range(n_envs):
            obs = rows_of(observation, env) if is_batch else observation
            option_memory, guard = unpack_guard(inner[env], len(self.options))
            if active[env] == _NO_OPTION or self.options[active[env]].has_ended(obs, n_steps[env]):
                memory = th.from_numpy(hidden[:, env]), th.from_numpy(cell[:, env])
                if is_guarded:
                    active[env], memory = self._decide_without_looping(obs, memory, active[env], guard)
                else:
                    active[env], memory = self.decide(self.features(obs), self.allowed(obs), memory, deterministic)
                hidden[:, env] = memory[0].numpy()
                cell[:, env] = memory[1].numpy()
                n_steps[env] = 0
                option_memory = None
            action, option_memory = self.act(int(active[env]), obs, option_memory)
            inner[env] = GuardedMemory(option_memory, guard) if is_guarded else option_memory
            n_steps[env] += 1
            actions.append(action)
        return np.stack(actions) if is_batch else actions[0], state

    def for_export(self) -> OptionGraph:
        """A module that computes the deterministic ``predict`` with tensor operations only."""
        return OptionGraph(self, self._skills)

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        raise NotImplementedError("An action depends on the active option. Call predict, and pass its state along.")


def _example_of(space: spaces.Space) -> Any:
    """A fixed sample of ``space``, drawn without advancing the space's own generator."""
    copy = deepcopy(space)
    copy.seed(0)
    return copy.sample()
