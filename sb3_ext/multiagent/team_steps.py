"""Tracking several agents through the steps of a VecEnv: who acts, what each earns, and whose episode ends."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.infos import VectorInfos, may_have, values_at
from sb3_ext.spaces.agents import AgentSpec
from sb3_ext.spaces.presence import ABSENT_KEY, ENDED_KEY, WAITING_KEY, absent_agents


class TeamStep(NamedTuple):
    """One step for every agent. The arrays are ``(n_agents, n_envs)``."""

    rewards: np.ndarray
    """The raw rewards, with 0 for an absent agent."""
    present: np.ndarray | None
    """Which agents were in the game, or ``None`` if every agent was present and acted."""
    waited: np.ndarray | None
    """Which present agents waited for their turn, or ``None`` if none did."""
    ended: np.ndarray
    """Where the agent's next step, if there is one, does not continue this one."""
    finished: dict[int, dict[str, float]]
    """For each env whose episode ended, the return of each agent that took part."""


class Team:
    """Tracks each agent's presence and return in each env. Call ``restart`` whenever the VecEnv is reset."""

    starts: np.ndarray
    """Where an agent's next step begins an episode, ``(n_agents, n_envs)`` like the arrays below."""
    waiting: np.ndarray | None
    """Which agents are in the game, but wait for their turn in the next step. ``None`` if none does."""
    _present: np.ndarray
    _took_part: np.ndarray
    _missed_steps: np.ndarray
    _returns: np.ndarray
    _nowhere: np.ndarray
    _all_present: bool

    def __init__(self, agents: Mapping[str, AgentSpec]) -> None:
        self._reward_keys = {name: spec.reward for name, spec in agents.items()}
        self._begin(np.ones((len(agents), 0), dtype=bool), None)

    def restart(self, env: VecEnv) -> None:
        """Begin new episodes, just after ``env.reset()``."""
        self._begin(*self._presence([], np.ones(env.num_envs, dtype=bool), env))

    @property
    def acting(self) -> np.ndarray | None:
        """Whose actions count in the next step, or ``None`` if everyone's do."""
        if self._all_present:
            return None
        return self._present if self.waiting is None else self._present & ~self.waiting

    def _begin(self, present: np.ndarray, waiting: np.ndarray | None) -> None:
        flags = {"present": present, "took_part": present, "missed_steps": ~present, "starts": np.ones_like(present)}
        self.load_state_dict({**flags, "waiting": waiting, "returns": np.zeros(present.shape)})

    def _presence(
        self, infos: Sequence[dict[str, Any]], dones: np.ndarray, env: VecEnv
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Which agents are in the game in the next step, and which of them wait for their turn."""
        reset_infos = env.unwrapped.reset_infos
        waiting = None
        if may_have(infos, ABSENT_KEY) or may_have(reset_infos, ABSENT_KEY):
            present = self._not_absent(absent_agents(infos, dones, reset_infos))
            waiting_names = absent_agents(infos, dones, reset_infos, WAITING_KEY)
            if any(waiting_names):
                waiting = ~self._not_absent(waiting_names)
                present |= waiting
        else:
            present = np.ones((len(self._reward_keys), len(dones)), dtype=bool)
        if type(infos) is VectorInfos and infos.awaiting_reset is not None:  # Nobody acts in a step that only resets.
            present &= ~infos.awaiting_reset
        return present, waiting

    def _not_absent(self, absent: list[Collection[str]]) -> np.ndarray:
        unknown = {agent for agents in absent for agent in agents} - self._reward_keys.keys()
        if unknown:
            raise InputError(
                f"The env says that {sorted(unknown)} are absent, but the model's agents are {list(self._reward_keys)}. "
                "Give the agents the env's own names, or leave out agents=."
            )
        return np.array([[name not in agents for agents in absent] for name in self._reward_keys])

    def all_keep_acting(self, dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> bool:
        """Whether every agent acted in the step that returned ``dones`` and ``infos``, and acts again in the same episode."""
        return self._all_present and True not in dones.tolist() and not may_have(infos, ABSENT_KEY, ENDED_KEY)

    def step_together(self, shared_rewards: np.ndarray) -> None:
        """A faster ``step``, valid only if ``all_keep_acting`` and no agent has a reward of its own."""
        self._returns += shared_rewards.ravel()
        self.starts = self._nowhere

    def step(self, env: VecEnv, shared_rewards: np.ndarray, dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> TeamStep:
        """Account for what ``env.step`` just returned. ``shared_rewards`` must be raw."""
        present = None if self._all_present else self._present
        rewards = np.empty(self._returns.shape)
        for agent, (name, key) in enumerate(self._reward_keys.items()):
            rewards[agent] = shared_rewards if key is None else self._own_rewards(name, key, infos, self._present[agent])
        if present is not None:
            rewards[~present] = 0.0
        self._returns += rewards
        if self.all_keep_acting(dones, infos):
            self.starts = self._nowhere
            return TeamStep(rewards, None, None, self.starts, {})

        waited = self.waiting
        next_present, self.waiting = self._presence(infos, dones, env)
        has_yet_to_move = self._nowhere if waited is None else self.starts & waited
        self.starts = dones | ~self._present | ~next_present | has_yet_to_move
        if may_have(infos, ENDED_KEY):
            self.starts |= np.array([[name in info.get(ENDED_KEY, ()) for info in infos] for name in self._reward_keys])
        ended = dones.nonzero()[0]
        episodes = values_at(infos, "episode", ended)
        finished = {index: self._close_episode(index, each) for index, each in zip(ended.tolist(), episodes, strict=True)}
        self._present = next_present
        self._all_present = self.waiting is None and bool(next_present.all())
        self._took_part |= next_present
        self._missed_steps |= ~next_present
        return TeamStep(rewards, present, waited, self.starts, finished)

    def _close_episode(self, env: int, episode: object) -> dict[str, float]:
        returns = self.returns_so_far(env, episode.get("r") if isinstance(episode, Mapping) else None)
        self._returns[:, env] = 0.0
        self._took_part[:, env] = False
        self._missed_steps[:, env] = False
        return returns

    def returns_so_far(self, env: int, shared_return: float | None) -> dict[str, float]:
        """The return of each agent that has taken part in an env's episode.

        :param shared_return: The return that the Monitor recorded, before any wrapper changed the shared reward.
        """
        returns = {}
        for agent, (name, key) in enumerate(self._reward_keys.items()):
            if key is None and shared_return is not None and not self._missed_steps[agent, env]:
                returns[name] = float(shared_return)
            elif self._took_part[agent, env]:
                returns[name] = float(self._returns[agent, env])
        return returns

    @staticmethod
    def _own_rewards(name: str, key: str, infos: Sequence[dict[str, Any]], present: np.ndarray) -> list[float] | np.ndarray:
        if type(infos) is VectorInfos:
            values = np.where(present, infos.values_at(key, np.arange(len(infos))), 0.0)
            if {bool, int, float}.issuperset(map(type, values)):  # Otherwise the loop below converts, or names the error.
                return values.astype(float)
        rewards = []
        for info, is_present in zip(infos, present.tolist(), strict=True):
            try:
                rewards.append(float(info[key]) if is_present else 0.0)
            except KeyError:
                raise InputError(
                    f"Agent {name!r} takes its reward from info[{key!r}], but the env's info has only {list(info)}. "
                    "Return it from every env.step(), or set reward=None to train the agent on the shared reward."
                ) from None
            except (TypeError, ValueError):
                raise InputError(
                    f"info[{key!r}], the reward of agent {name!r}, must be a number, not {info[key]!r}."
                ) from None
        return rewards

    def state_dict(self) -> dict[str, Any]:
        """The episodes under way."""
        flags = {"present": self._present, "took_part": self._took_part, "missed_steps": self._missed_steps}
        if self.waiting is not None:
            flags["waiting"] = self.waiting
        return {name: array.copy() for name, array in {**flags, "starts": self.starts, "returns": self._returns}.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._present = state["present"].copy()
        self._took_part = state["took_part"].copy()
        self._missed_steps = state["missed_steps"].copy()
        self._returns = state["returns"].copy()
        self.starts = state["starts"].copy()
        self.waiting = state.get("waiting")
        self._all_present = self.waiting is None and bool(self._present.all())
        self._nowhere = np.zeros_like(self._present)
