"""Tasks that need memory: CartPole without velocities, and wrappers for MiniGrid and Montezuma's Revenge."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from sb3_ext.spaces.presence import STATS_KEY

_ROOM_ADDRESS = 3
_CELL_CODES = (11, 6, 3)  # How many objects, colours and states MiniGrid has.


class CartPoleWithoutVelocities(CartPoleEnv):
    """CartPole whose observation is only the cart's position and the pole's angle."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        whole: Any = self.observation_space
        self.observation_space = spaces.Box(whole.low[::2], whole.high[::2])

    def reset(self, **kwargs: Any) -> Any:
        obs, info = super().reset(**kwargs)
        return obs[::2], info

    def step(self, action: Any) -> Any:
        obs, *rest = super().step(action)
        return obs[::2], *rest


class MiniGridView(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Remove the text ``mission`` from a MiniGrid env's observation, and report ``info["is_success"]``.

    An episode is a success if it terminates with a positive reward.

    :param one_hot: Whether to encode ``image`` as a flat one-hot vector of each cell's object, colour and state. Otherwise
        these are integer codes that a policy reads as pixels, and a key differs from a ball by 1 in 255.
    """

    def __init__(self, env: gym.Env, one_hot: bool = False) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, one_hot=one_hot)
        gym.ObservationWrapper.__init__(self, env)
        if not isinstance(env.observation_space, spaces.Dict) or "mission" not in env.observation_space.spaces:
            raise ValueError(f"MiniGridView needs a Dict observation with a 'mission', not {env.observation_space}.")
        members = {key: space for key, space in env.observation_space.items() if key != "mission"}
        self._offsets = None
        if one_hot:
            n_cells = math.prod(members["image"].shape[:2])  # type: ignore[index]
            self._offsets = np.cumsum([0, *_CELL_CODES * n_cells])
            members["image"] = spaces.Box(0, 1, (int(self._offsets[-1]),))  # Floats, so that they can be normalised.
        self.observation_space = spaces.Dict(members)

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        result = {key: value for key, value in observation.items() if key != "mission"}
        if self._offsets is not None:
            result["image"] = np.zeros(self._offsets[-1], np.float32)
            result["image"][self._offsets[:-1] + observation["image"].reshape(-1)] = 1
        return result

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, {**info, "is_success": terminated and float(reward) > 0}


class VisitedRooms(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """List the rooms of Montezuma's Revenge that the episode has visited, as ``info["visited_rooms"]``.

    Put this wrapper inside ``AtariWrapper``, where it sees every frame and a lost life does not look like a new game.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        if getattr(env.unwrapped, "_game", None) != "montezuma_revenge":
            raise ValueError(f"VisitedRooms knows only Montezuma's Revenge, not {env.unwrapped}. Remove the wrapper.")
        self._rooms: set[int] = set()

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self._rooms = set()
        return obs, self._with_rooms(info)

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, self._with_rooms(info)

    def _with_rooms(self, info: dict[str, Any]) -> dict[str, Any]:
        ram: np.ndarray = self.env.unwrapped.ale.getRAM()  # type: ignore[attr-defined]
        self._rooms.add(int(ram[_ROOM_ADDRESS]))
        return {**info, "visited_rooms": sorted(self._rooms), STATS_KEY: {"rooms": len(self._rooms)}}
