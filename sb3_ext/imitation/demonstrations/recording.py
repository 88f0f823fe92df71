"""Recording what a model does, beneath the wrappers that prepare its observations."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ext.envs.vec.infos import reset_steps_of
from sb3_ext.envs.vec.preprocessing import preprocessors_of
from sb3_ext.evaluation.scoring import evaluate, evaluation_env
from sb3_ext.imitation.demonstrations.data import Demonstrations
from sb3_ext.imitation.demonstrations.episodes import Episode
from sb3_ext.spaces.batches import map_entries, rows_of


@dataclass
class _Take:
    """One env's steps from the start of an episode. It has one observation more than actions."""

    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    is_finished: bool = False

    def episode(self, n_steps: int) -> Episode:
        """Its first ``n_steps``."""
        is_whole = self.is_finished and n_steps == len(self.actions)
        is_terminal = is_whole and not self.infos[-1].get("TimeLimit.truncated", False)
        return Episode(self.observations[: n_steps + 1], self.actions[:n_steps], is_terminal, np.array(self.rewards[:n_steps]))


class _Tap(VecEnvWrapper):
    """Keeps all that the envs do that have a share of ``n_episodes``, which are the last."""

    handles_reset_steps = True

    def __init__(self, venv: VecEnv, n_episodes: int) -> None:
        super().__init__(venv)
        self.takes: dict[int, list[_Take]] = {env: [] for env in range(self.num_envs)[-n_episodes:]}

    def reset(self) -> Any:
        obs = self.venv.reset()
        for env, takes in self.takes.items():
            takes.append(_Take([_copy(rows_of(obs, env))]))
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = deepcopy(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        reset_steps = reset_steps_of(infos)
        for env, takes in self.takes.items():
            if reset_steps is not None and reset_steps[env]:
                takes[-1] = _Take([_copy(rows_of(obs, env))])  # It had begun with a placeholder.
                continue
            take = takes[-1]
            take.observations.append(_copy(infos[env]["terminal_observation"] if dones[env] else rows_of(obs, env)))
            take.actions.append(self._actions[env])
            take.rewards.append(rewards[env])
            take.infos.append(infos[env])
            if dones[env]:
                take.is_finished = True
                takes.append(_Take([_copy(rows_of(obs, env))]))
        return obs, rewards, dones, infos


def _counted_episodes(takes: list[_Take], last_infos: set[int]) -> list[Episode]:
    """Envs play on past their share, and past the cap. ``last_infos`` has the ids of the infos that ended what counts."""
    episodes: list[Episode] = []
    earlier_lives: list[Episode] = []  # Where each life of a game is an episode, only its last one is counted.
    for take in takes:
        n_steps = next((step for step, info in enumerate(take.infos, 1) if id(info) in last_infos), None)
        if n_steps is not None:
            episodes += [*earlier_lives, take.episode(n_steps)]
            earlier_lives = []
        elif take.is_finished:
            earlier_lives.append(take.episode(len(take.actions)))
        else:
            earlier_lives = []
    return episodes


def _copy(obs: Any) -> Any:
    return map_entries(np.array, obs)


def record(
    model: BaseAlgorithm,
    env: Any,
    n_episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
) -> Demonstrations:
    """The episodes that ``evaluate`` would play with these arguments, as raw observations and the env's actions."""
    with ExitStack() as stack:
        outer = stack.enter_context(evaluation_env(env, n_episodes))
        if wrappers := preprocessors_of(outer):
            stack.callback(setattr, wrappers[0], "venv", wrappers[0].venv)
            tap = wrappers[0].venv = _Tap(wrappers[0].venv, n_episodes)
        else:
            tap = outer = _Tap(outer, n_episodes)
        result = evaluate(
            model, outer, n_episodes, seed=seed, deterministic=deterministic, max_episode_steps=max_episode_steps
        )
    last_infos = {id(info) for info in result.episode_infos}
    return Demonstrations([episode for takes in tap.takes.values() for episode in _counted_episodes(takes, last_infos)])
