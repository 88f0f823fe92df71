"""Recording what a model does, beneath the wrappers that prepare its observations."""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ext.base.batches import map_entries, rows_of
from sb3_ext.common.demonstrations.data import Demonstrations
from sb3_ext.common.demonstrations.episodes import Episode
from sb3_ext.common.evaluation import evaluate, evaluation_env
from sb3_ext.envs.preprocessing import preprocessors_of


class _Tap(VecEnvWrapper):
    """Keeps each env's finished episodes, with the ``info`` that ended them."""

    def reset(self) -> Any:
        obs = self.venv.reset()
        self.finished: list[list[tuple[Episode, dict[str, Any]]]] = [[] for _ in range(self.num_envs)]
        self._open: list[Any] = [([_copy(rows_of(obs, env))], [], []) for env in range(self.num_envs)]
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = deepcopy(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        for env, (seen, acts, rews) in enumerate(self._open):
            seen.append(_copy(infos[env]["terminal_observation"] if dones[env] else rows_of(obs, env)))
            acts.append(self._actions[env])
            rews.append(rewards[env])
            if dones[env]:
                is_terminal = not infos[env].get("TimeLimit.truncated", False)
                self.finished[env].append((Episode(seen, acts, is_terminal, np.array(rews)), infos[env]))
                self._open[env] = [_copy(rows_of(obs, env))], [], []
        return obs, rewards, dones, infos


def _copy(obs: Any) -> Any:
    return map_entries(np.array, obs)


def record(
    model: BaseAlgorithm, env: Any, n_episodes: int = 10, *, seed: int | None = None, deterministic: bool = True
) -> Demonstrations:
    """The episodes that ``evaluate`` would play with these arguments, as raw observations and the env's actions."""
    with ExitStack() as stack:
        outer = stack.enter_context(evaluation_env(env, n_episodes))
        if wrappers := preprocessors_of(outer):
            stack.callback(setattr, wrappers[0], "venv", wrappers[0].venv)
            tap = wrappers[0].venv = _Tap(wrappers[0].venv)
        else:
            tap = outer = _Tap(outer)
        result = evaluate(model, outer, n_episodes, seed=seed, deterministic=deterministic)
    # Envs play on past their share. Where each life of a game is an episode, all up to the last counted one belong to it.
    counted, episodes = {id(info) for info in result.episode_infos}, []
    for finished in tap.finished:
        n_kept = max((index + 1 for index, (_, info) in enumerate(finished) if id(info) in counted), default=0)
        episodes += [episode for episode, _ in finished[:n_kept]]
    return Demonstrations(episodes)
