"""A model that acts on an env's raw observations, with no env at hand."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.adapters.pettingzoo_env import is_native
from sb3_ext.envs.vec.masks import warn_of_missing_masks
from sb3_ext.envs.vec.preprocessing import Preprocessing, for_training
from sb3_ext.envs.vec.raw_frames import RawFrames, frames_needed, raw_space_of
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.views import JointObservation
from sb3_ext.nn.policies.recurrent import starts_of
from sb3_ext.spaces.batches import count_rows, entries_of, from_entries
from sb3_ext.spaces.masks import MaskLayout, flat_mask
from sb3_ext.spaces.parts import select

State = tuple[np.ndarray, ...]


class RawPolicy:
    """A model that acts on raw observations. ``raw_policy`` builds it.

    :param preprocessing: Returns the preprocessing steps between the env and the model. It is a function because they change
        while the model trains.
    :param agent: Act for this one agent of a team, on its own observation.
    """

    observation_space: spaces.Space
    """The space of the raw observations. Where the model normalises them, the bounds may differ from the env's."""
    action_space: spaces.Space
    array_space: spaces.Space
    """``observation_space``, with the PettingZoo spaces that no policy can read flattened."""

    def __init__(self, model: BaseAlgorithm, preprocessing: Callable[[], Preprocessing], agent: str | None) -> None:
        self.model = model
        self.preprocessing = preprocessing
        self.agent = agent
        self.joint_space = raw_space_of(model.observation_space, preprocessing())
        self._n_frames = frames_needed(preprocessing())
        self.observation_space = self.array_space = self.joint_space
        self.action_space = model.action_space
        if agent is not None:
            self._choose_agent(agent)

    def _choose_agent(self, agent: str) -> None:
        team = self.model.policy
        if not isinstance(team, SplitPolicy):
            raise ValueError(f"This {type(self.model).__name__} has a single policy, and no agent {agent!r}. Leave out agent.")
        agent = team.named(agent)[0]
        self.agent = agent
        self.part = select(self.joint_space, team.split.specs[agent].obs, is_action=False)
        self.array_space = self.part.space
        as_trained = self.array_space, team.split.actions[agent].space
        pettingzoo_spaces = getattr(self.model, "_agent_spaces", {})
        self.observation_space, self.action_space = pettingzoo_spaces.get(agent, as_trained)
        self._is_from_pettingzoo = agent in pettingzoo_spaces

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State | None]:
        """The env's action for one raw observation or a batch, and the state to pass to the next call.

        :param state: The state from the previous call: earlier frames, recurrent memory and the step count. ``None`` starts an
            episode.
        :param episode_start: For a batch, the rows in which a new episode starts.
        :param action_masks: The legal actions. A model that was trained with masks also finds them in the observation, if they
            are there.
        """
        masks = self._mask_arguments(action_masks)
        if self.agent is None and not self.preprocessing():
            return self.model.predict(observation, state, episode_start, deterministic, **masks)
        batch, is_batch = self._as_batch(observation)
        starts = starts_of(episode_start, count_rows(batch))
        keeps_frames = self._n_frames > 1 or self._has_time_feature()
        frames, memory = RawFrames.advance(batch, state if keeps_frames else None, starts, self._n_frames)
        actions, memory = self._act(frames, memory if keeps_frames else state, starts, deterministic, masks)
        state = (*frames.state(), *(memory or ())) if keeps_frames else memory
        return (actions if is_batch else _only_row(actions)), state

    def predict_arrays(self, batch: Any, state: State | None, masks: np.ndarray | None) -> tuple[np.ndarray, State | None]:
        """Deterministic ``predict`` for a batch in ``array_space``."""
        flat = copy(self)
        flat.observation_space = self.array_space
        return flat.predict(batch, state, deterministic=True, action_masks=masks)

    def with_preprocessing(self, env: VecEnv) -> VecEnv:
        """Wrap a raw ``env`` in the model's preprocessing."""
        return for_training(env, self.preprocessing())

    def _mask_arguments(self, action_masks: np.ndarray | None) -> dict[str, np.ndarray]:
        if action_masks is None:
            return {}
        if "action_masks" not in inspect.signature(self.model.predict).parameters:
            raise ValueError(f"{type(self.model).__name__} takes no action_masks, and would ignore them. Leave them out.")
        return {"action_masks": action_masks}

    def _has_time_feature(self) -> bool:
        team = self.model.policy
        if self.agent is None or not isinstance(team, SplitPolicy):
            return False
        view = team.partners[self.agent].view if self.agent in team.partners else team.views[self.agent]
        return view.horizon is not None

    def _as_batch(self, observation: Any) -> tuple[Any, bool]:
        if self.agent is not None and self._is_from_pettingzoo:
            observation = _as_in_joint_observation(observation, self.observation_space)
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("You have passed a tuple to predict(). Gymnasium's reset() returns (obs, info): pass obs alone.")
        members = entries_of(self.array_space)
        given = entries_of(observation)
        if not members.keys() <= given.keys():
            raise ValueError(f"The policy reads raw observations in {self.array_space}, but got the entries {list(given)}.")
        arrays = {key: np.asarray(given[key], space.dtype) for key, space in members.items()}
        is_batch = any(array.shape != members[key].shape for key, array in arrays.items())
        for key, array in arrays.items():
            if is_batch and (array.ndim == 0 or array.shape[1:] != members[key].shape):
                raise ValueError(
                    f"The policy reads a raw observation of shape {members[key].shape}, or a batch, but got the shape "
                    f"{array.shape}{'' if key is None else f' under {key!r}'}. Pass it as the env gives it, not stacked."
                )
        batch = {key: array if is_batch else array[None] for key, array in arrays.items()}
        return from_entries(batch), is_batch

    def _act(
        self, frames: RawFrames, memory: Any, starts: np.ndarray, deterministic: bool, masks: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, Any]:
        steps = self.preprocessing()
        team = self.model.policy
        frames = frames if self.agent is None else frames.mapped(self._in_joint_observation)
        obs = frames.through(steps)
        if not isinstance(team, SplitPolicy) or (self.agent is None and not team.reads_raw):
            return self.model.predict(obs, memory, starts, deterministic, **masks)
        unnormalized = frames.through({name: step for name, step in steps.items() if not name.startswith("normalize")})
        if self.agent is None:
            return team.predict_with(lambda _: unnormalized, obs, memory, starts, deterministic, masks.get("action_masks"))
        team.set_training_mode(False)
        own_masks = self._own_masks(team, self.agent, obs, masks.get("action_masks"))
        joint = JointObservation(obs, unnormalized, frames.times, masks=own_masks)
        actions, memory = team.act(self.agent, joint, memory, starts, deterministic)
        if self._is_from_pettingzoo:  # PettingZooEnv counts every agent's choices from 0.
            actions = np.asarray(actions + getattr(self.action_space, "start", 0), self.action_space.dtype)
        return actions, memory

    @staticmethod
    def _own_masks(team: SplitPolicy, agent: str, obs: Any, given: np.ndarray | None) -> dict[str, np.ndarray]:
        if given is not None:
            layout = MaskLayout(team.split.actions[agent].space, f"agent {agent!r}")
            return {agent: layout.checked(flat_mask(given), count_rows(obs))}
        if not (team.obeys_masks and agent in team.masks.layouts):
            return {}
        if not team.masks.are_any_observed:
            warn_of_missing_masks(f"agent {agent!r}")
        return {agent: team.masks.of_agent(agent, obs, None, None)}

    def _in_joint_observation(self, own: Any) -> Any:
        """Embed the agent's observations in joint ones. The other agents' entries are zeros, which it never reads."""
        n_rows = count_rows(own)
        zeros = {key: np.zeros((n_rows, *space.shape), space.dtype) for key, space in entries_of(self.joint_space).items()}
        joint = from_entries(zeros)
        self.part.put(joint, own)
        return joint


def _only_row(actions: np.ndarray) -> Any:
    return actions[0] if actions.dtype.hasobject else np.asarray(actions[0])


def _as_in_joint_observation(observation: Any, space: spaces.Space) -> Any:
    """Convert an agent's observation as ``PettingZooEnv`` does: flatten what no policy can read, and make keys strings."""
    if isinstance(space, spaces.Dict) and isinstance(observation, dict):
        return {str(key): _flattened(observation[key], space[key]) for key in space if key in observation}
    return _flattened(observation, space)


def _flattened(observation: Any, space: spaces.Space) -> Any:
    if is_native(space):
        return observation
    is_batch = (
        isinstance(observation, (list, np.ndarray)) and space.shape is not None and np.ndim(observation) > len(space.shape)
    )
    return np.array([spaces.flatten(space, row) for row in observation]) if is_batch else spaces.flatten(space, observation)
