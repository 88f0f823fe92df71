"""OpenSpiel's games as turn-based envs.

Shimmy has such a wrapper too, but in version 2.1 it pays the last rewards twice and cuts games with chance nodes short.
"""

from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv

from sb3_ext.core.errors import InputError
from sb3_ext.spaces.masks import MASK_KEY


class OpenSpielEnv(AECEnv):
    """An OpenSpiel game as a PettingZoo AEC env.

    A player observes its information state, or its observation if the game has none. Players who move simultaneously are asked
    in turn.

    :param parameters: The game's parameters, such as ``players``.
    """

    def __init__(self, name: str, render_mode: str | None = None, **parameters: Any) -> None:
        super().__init__()
        self.metadata = {"name": name, "render_modes": ["ansi"]}
        self.render_mode = render_mode
        try:
            self._game = pyspiel.load_game(name, parameters)
        except pyspiel.SpielError as error:
            raise InputError(f"OpenSpiel cannot load {name} with {parameters}: {error}") from None
        kind = self._game.get_type()
        self._recalls = kind.provides_information_state_tensor
        if not (self._recalls or kind.provides_observation_tensor):
            raise InputError(f"OpenSpiel's {name} describes itself only as text, which no policy can read.")
        if kind.dynamics == kind.Dynamics.MEAN_FIELD or kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC:
            raise InputError(f"OpenSpiel's {name} does not list its chance outcomes, so no seed could repeat it.")
        size = self._game.information_state_tensor_size() if self._recalls else self._game.observation_tensor_size()
        self._observation_space = spaces.Box(-np.inf, np.inf, (size,))
        self._action_space = spaces.Discrete(self._game.num_distinct_actions())
        self.possible_agents = [f"player_{seat}" for seat in range(self._game.num_players())]
        self.np_random = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._action_space

    def observe(self, agent: str) -> np.ndarray:
        if self.game_state.is_terminal():  # Some games have no observation there, and no value is read from it.
            return np.zeros(self._observation_space.shape, np.float32)
        read = self.game_state.information_state_tensor if self._recalls else self.game_state.observation_tensor
        return np.array(read(self.possible_agents.index(agent)), np.float32)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.game_state = self._game.new_initial_state()
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._paid = np.zeros(len(self.agents))
        self._joint_action: list[int] = []
        self.truncations = dict.fromkeys(self.agents, False)
        self._advance()

    def step(self, action: int | None) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0.0
        if self.game_state.is_simultaneous_node():
            self._joint_action.append(int(action or 0))
        else:
            self.game_state.apply_action(int(action or 0))
        self._advance()

    def _advance(self) -> None:
        """Advance to the next player's decision, and pay the rewards that were earned on the way."""
        state = self.game_state
        seat = self._next_seat()
        returns = np.array(state.returns())
        self.rewards = dict(zip(self.agents, (returns - self._paid).tolist(), strict=True))
        self._paid = returns
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, seat is None)
        self.agent_selection = self.agents[seat or 0]
        self.infos: dict[str, dict[str, np.ndarray]] = {agent: {} for agent in self.agents}
        if seat is not None:
            self.infos[self.agent_selection][MASK_KEY] = np.array(state.legal_actions_mask(seat), np.int8)

    def _next_seat(self) -> int | None:
        state = self.game_state
        while not state.is_terminal():
            if state.is_chance_node():
                outcomes, chances = zip(*state.chance_outcomes(), strict=True)
                bounds = np.cumsum(chances)
                state.apply_action(outcomes[np.searchsorted(bounds, bounds[-1] * self.np_random.random())])
            elif not state.is_simultaneous_node():
                return state.current_player()
            elif len(self._joint_action) == len(self.agents):
                state.apply_actions(self._joint_action)
                self._joint_action = []
            elif state.legal_actions(len(self._joint_action)):
                return len(self._joint_action)
            else:
                self._joint_action.append(pyspiel.INVALID_ACTION)
        return None

    def render(self) -> str:
        return str(self.game_state)

    def close(self) -> None:
        pass
