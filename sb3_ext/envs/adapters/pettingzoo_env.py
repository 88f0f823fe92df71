"""PettingZoo's envs as Gymnasium envs."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.core.errors import InputError
from sb3_ext.envs.adapters.turns import OneMoveAtATime, aec_env_of
from sb3_ext.spaces.agents import AgentSpec
from sb3_ext.spaces.masks import MASK_KEY, choice_counts, flat_mask, has_mask_entry
from sb3_ext.spaces.parts import concatenate_spaces, flat_size
from sb3_ext.spaces.presence import ABSENT_KEY, ENDED_KEY, WAITING_KEY


def is_native(space: spaces.Space) -> bool:
    """Whether SB3's policies can read ``space`` as it is."""
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return not np.any(space.start) and len(space.shape or ()) <= 1
    return isinstance(space, (spaces.Box, spaces.MultiBinary))


class _Seat:
    """One agent's part of the joint observation and the joint action."""

    def __init__(self, env: Any, agent: Any) -> None:
        self.agent = agent
        self.name = str(agent)
        self.reward_key = f"reward_{self.name}"
        observation_space = env.observation_space(agent)
        # For each joint key: the key in the agent's own Dict, if it has one, and the space.
        self._sources: dict[str, tuple[Any, spaces.Space]] = {self.name: (None, observation_space)}
        self.obs_selection: Any = self.name
        if isinstance(observation_space, spaces.Dict):
            self._sources = {f"{self.name}/{key}": (key, space) for key, space in observation_space.items()}
            self.obs_selection = {str(own): key for key, (own, _) in self._sources.items()}
        self._flattened = {key for key, (_, space) in self._sources.items() if not is_native(space)}
        self.observation_spaces = {
            key: spaces.flatten_space(space) if key in self._flattened else space for key, (_, space) in self._sources.items()
        }
        self.action_space, self._action_start = self._zero_based(env.action_space(agent))
        self.action_index: Any = self.name
        self.observes_mask = has_mask_entry(observation_space)
        self.everything = np.ones(sum(choice_counts(self.action_space)), np.int8)
        """The mask that allows every action."""

    def _zero_based(self, space: spaces.Space) -> tuple[spaces.Space, Any]:
        if isinstance(space, spaces.Discrete):
            return spaces.Discrete(space.n), int(space.start)
        if isinstance(space, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(space.nvec), space.start
        if isinstance(space, (spaces.Box, spaces.MultiBinary)):
            return space, None
        raise ValueError(
            f"Agent {self.name!r} acts in {space}, but a policy needs Box, Discrete, MultiDiscrete or MultiBinary "
            "actions. Wrap the PettingZoo env to flatten them."
        )

    def write_observation(self, observations: Mapping[Any, Any], joint: dict[str, Any]) -> None:
        """Copy this agent's observation into ``joint``, or zeros if it has none."""
        for key, (own, source_space) in self._sources.items():
            space = self.observation_spaces[key]
            if self.agent not in observations:
                joint[key] = np.zeros(space.shape or (), space.dtype)
                continue
            value = observations[self.agent] if own is None else observations[self.agent][own]
            joint[key] = np.array(spaces.flatten(source_space, value) if key in self._flattened else value, space.dtype)

    def mask_in(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> np.ndarray:
        """This agent's action mask, from its observation or its info. Without one, every action is allowed."""
        holder = (observations if self.observes_mask else infos).get(self.agent) or {}
        if holder.get(MASK_KEY) is None:
            return self.everything
        mask = flat_mask(holder[MASK_KEY])
        if len(mask) != len(self.everything):
            raise InputError(
                f"The action mask of agent {self.name!r} has {len(mask)} flags, but {self.action_space} needs "
                f"{len(self.everything)}, one for each choice. Correct the mask."
            )
        return mask

    def action_from(self, joint_action: Any) -> Any:
        """This agent's part of ``joint_action``, converted to the agent's own action space."""
        action = joint_action[self.action_index]
        if self._action_start is None:
            return np.asarray(action, self.action_space.dtype)
        return action + self._action_start


def _time_limit_of(parallel_env: Any) -> int | None:
    """The time limit of an MPE or MaMuJoCo env. PettingZoo has no standard attribute for one."""
    base = getattr(parallel_env, "unwrapped", parallel_env)
    spec = getattr(getattr(base, "single_agent_env", None), "spec", None)
    return getattr(base, "max_cycles", None) or getattr(spec, "max_episode_steps", None)


def _warn_of_unread_masks(agent_infos: Mapping[str, Mapping[str, Any]]) -> None:
    for name, info in agent_infos.items():
        if MASK_KEY in info:
            warnings.warn(
                f"Agent {name!r} has an action mask in its info, which is ignored. A mask needs discrete actions, and must be "
                "in the infos of reset() too.",
                stacklevel=1,
            )


class PettingZooEnv(gym.Env):
    """A PettingZoo env as one Gymnasium env that publishes its agents to the Dual algorithms.

    The observation is a Dict with each agent's own space under its name, or under ``name/key`` if that space is a Dict. The
    action is the agents' actions concatenated if all are flat Boxes or all are Discrete, and a Dict otherwise. The reward is
    the mean over the agents that were in the game at the start of the step. ``info["reward_<name>"]`` holds each agent's own
    reward, and ``info["agent_infos"]`` the agents' infos. An episode ends when no agent is left.

    :param parallel_env: A parallel env, or a turn-based (AEC) env. With an AEC env, each step is one agent's move.
    """

    def __init__(self, parallel_env: Any) -> None:
        if not hasattr(parallel_env, "possible_agents"):
            raise TypeError(
                f"PettingZooEnv needs an env that lists its possible_agents, not {parallel_env!r}. "
                "Build it with the module's parallel_env() or env()."
            )
        aec_env = aec_env_of(parallel_env)
        if aec_env is not None:
            parallel_env = aec_env
        self.parallel_env = parallel_env
        self.is_turn_based = aec_env is not None
        self._game = parallel_env if aec_env is None else OneMoveAtATime(aec_env)
        self._has_masks: bool | None = None
        self.metadata = {"render_modes": [], **getattr(parallel_env, "metadata", {})}
        # MaMuJoCo keeps its render mode on the env that it wraps.
        self.render_mode = getattr(getattr(parallel_env, "single_agent_env", parallel_env), "render_mode", None)
        self.max_episode_steps = _time_limit_of(parallel_env)
        self._seats = {agent: _Seat(parallel_env, agent) for agent in parallel_env.possible_agents}
        self.agent_spaces = {
            str(agent): (parallel_env.observation_space(agent), parallel_env.action_space(agent)) for agent in self._seats
        }
        self._present: list[_Seat] = []
        entries = [entry for seat in self._seats.values() for entry in seat.observation_spaces.items()]
        if len(dict(entries)) < len(entries):
            raise ValueError(f"The names of agents {list(self._seats)} give two observations one key. Rename an agent.")
        self.observation_space = spaces.Dict(entries)
        self.action_space = self._lay_out_actions()
        self.agent_specs = {
            seat.name: AgentSpec(
                seat.obs_selection,
                [seat.action_index] if isinstance(seat.action_index, int) else seat.action_index,
                seat.reward_key,
            )
            for seat in self._seats.values()
        }

    def _lay_out_actions(self) -> spaces.Space:
        seats = list(self._seats.values())
        joint = concatenate_spaces([seat.action_space for seat in seats])
        if joint is None or any(len(seat.action_space.shape or ()) > 1 for seat in seats):
            return spaces.Dict([(seat.name, seat.action_space) for seat in seats])
        start = 0
        for seat in seats:
            size = flat_size(seat.action_space)
            seat.action_index = start if size is None else slice(start, start + size)
            start += size or 1
        return joint

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, infos = self._game.reset(seed=seed, options=options)
        self._present = [self._seats[agent] for agent in self._game.agents]
        every_info = getattr(self.parallel_env, "infos", infos) if self.is_turn_based else infos
        self._has_masks = self._has_masks or any(
            len(seat.everything) and (seat.observes_mask or MASK_KEY in (every_info.get(agent) or ()))
            for agent, seat in self._seats.items()
        )
        return self._joint_observation(observations), self._joint_info(observations, infos)

    def has_action_masks(self, seed: int | None = None) -> bool:
        """Whether any agent gets action masks. To see the masks in ``info``, this may reset the env with ``seed``."""
        if any(seat.observes_mask for seat in self._seats.values()):
            return True
        if self._has_masks is None and any(len(seat.everything) for seat in self._seats.values()):
            self.reset(seed=seed)
        return bool(self._has_masks)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        playing = self._present
        if not playing:
            raise RuntimeError("No agent is present. Call reset(), which must leave at least one in `env.agents`.")
        acting = [self._seats[self._game.mover]] if self.is_turn_based else playing
        actions = {seat.agent: seat.action_from(action) for seat in acting}
        observations, rewards, terminations, truncations, infos = self._game.step(actions)
        self._present = [
            self._seats[agent] for agent in self._game.agents if not (terminations.get(agent) or truncations.get(agent))
        ]
        info = self._joint_info(observations, infos)
        ended = {}
        total = 0.0
        for seat in playing:
            agent = seat.agent
            reward = float(rewards[agent])
            info[seat.reward_key] = reward
            total += reward
            if seat not in self._present:
                # A value can only be bootstrapped from a last observation.
                ended[seat.name] = bool(truncations.get(agent)) and not terminations.get(agent) and agent in observations
        if ended:
            info[ENDED_KEY] = ended
        done = not self._present
        truncated = done and any(ended.values())
        return self._joint_observation(observations), total / len(playing), done and not truncated, truncated, info

    def _joint_observation(self, observations: Mapping[Any, Any]) -> dict[str, Any]:
        joint: dict[str, Any] = {}
        for seat in self._seats.values():
            seat.write_observation(observations, joint)
        return joint

    def _joint_info(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[str, Any]:
        info: dict[str, Any] = {}
        if self.is_turn_based:
            info[ABSENT_KEY] = tuple(seat.name for agent, seat in self._seats.items() if agent != self._game.mover)
            info[WAITING_KEY] = tuple(seat.name for seat in self._present if seat.agent != self._game.mover)
        elif len(self._present) < len(self._seats):
            info[ABSENT_KEY] = tuple(seat.name for seat in self._seats.values() if seat not in self._present)
        if self._has_masks:
            info[MASK_KEY] = self._joint_mask(observations, infos)
        agent_infos = {seat.name: infos[agent] for agent, seat in self._seats.items() if infos.get(agent)}
        if agent_infos:
            if not self.is_turn_based and "active_agent" in next(iter(agent_infos.values())):
                raise InputError(
                    "The agents take turns, but the env is wrapped as a parallel one, so those who wait would learn from "
                    "actions that they never took. Put the wrappers around the AEC env, and pass that."
                )
            if not self._has_masks:
                _warn_of_unread_masks(agent_infos)
            info["agent_infos"] = agent_infos
            successes = [own["is_success"] for own in agent_infos.values() if "is_success" in own]
            if successes:
                info["is_success"] = all(successes)
        return info

    def _joint_mask(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> np.ndarray | dict[str, np.ndarray]:
        """The mask of the joint action. For an agent that will not act, every action is allowed."""
        masks = {}
        for agent, seat in self._seats.items():
            will_act = agent == self._game.mover if self.is_turn_based else seat in self._present
            if len(seat.everything):
                masks[seat.name] = seat.mask_in(observations, infos) if will_act else seat.everything
        return masks if isinstance(self.action_space, spaces.Dict) else np.concatenate(list(masks.values()))

    def state(self) -> np.ndarray:
        """The env's global state."""
        return self.parallel_env.state()

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()


class ObserveState(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Add the env's ``state()`` to a Dict observation, under the key ``"state"``, for ``central_critic="state"``.

    :param env: A Gymnasium env, or a PettingZoo env.
    :param as_image: Whether a ``uint8`` state with three axes stays an image, for a CNN, instead of becoming ``float32``.
        Models from version 0.3.0 need ``False``.
    """

    def __init__(self, env: gym.Env, as_image: bool = True) -> None:
        if not isinstance(env, gym.Env):
            env = PettingZooEnv(env)
        gym.utils.RecordConstructorArgs.__init__(self, as_image=as_image)
        gym.ObservationWrapper.__init__(self, env)
        if not isinstance(env.observation_space, spaces.Dict) or "state" in env.observation_space.spaces:
            raise ValueError(f"ObserveState needs a Dict observation without a 'state', not {env.observation_space}.")
        env.unwrapped.reset()  # Not every env declares the space of its state.
        try:
            state = np.asarray(env.unwrapped.state())  # type: ignore[attr-defined]
        except (AttributeError, NotImplementedError) as error:
            raise ValueError(f"{env.unwrapped} has no state(). Pass central_critic=True to use all observations.") from error
        is_image = as_image and state.ndim == 3 and state.dtype == np.uint8
        space = spaces.Box(0, 255, state.shape, np.uint8) if is_image else spaces.Box(-np.inf, np.inf, state.shape)
        self._dtype = space.dtype
        self.observation_space = spaces.Dict([*env.observation_space.items(), ("state", space)])

    def _state(self) -> np.ndarray:
        return np.array(self.env.unwrapped.state(), self._dtype)  # type: ignore[attr-defined]

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        return {**observation, "state": self._state()}
