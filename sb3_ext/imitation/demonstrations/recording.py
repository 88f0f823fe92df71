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
class _Trajectory:
    """One env's steps from the start of an episode. It has one observation more than actions."""

    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    is_finished: bool = False

    def episode(self, n_steps: int) -> Episode:
        """The first ``n_steps``, as an ``Episode``."""
        is_whole = self.is_finished and n_steps == len(self.actions)
        is_terminal = is_whole and not self.infos[-1].get("TimeLimit.truncated", False)
        return Episode(self.observations[: n_steps + 1], self.actions[:n_steps], is_terminal, np.array(self.rewards[:n_steps]))


class _VecRecorder(VecEnvWrapper):
    """Records every step of the last ``n_episodes`` envs, since ``evaluate`` counts no episode of the others."""

    handles_reset_steps = True

    def __init__(self, venv: VecEnv, n_episodes: int) -> None:
        super().__init__(venv)
        self.trajectories: dict[int, list[_Trajectory]] = {env: [] for env in range(self.num_envs)[-n_episodes:]}

    def reset(self) -> Any:
        obs = self.venv.reset()
        for env, trajectories in self.trajectories.items():
            trajectories.append(_Trajectory([_copy(rows_of(obs, env))]))
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = deepcopy(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        reset_steps = reset_steps_of(infos)
        for env, trajectories in self.trajectories.items():
            if reset_steps is not None and reset_steps[env]:
                # The env resets only in this step, so the trajectory's first observation was a placeholder.
                trajectories[-1] = _Trajectory([_copy(rows_of(obs, env))])
                continue
            trajectory = trajectories[-1]
            trajectory.observations.append(_copy(infos[env]["terminal_observation"] if dones[env] else rows_of(obs, env)))
            trajectory.actions.append(self._actions[env])
            trajectory.rewards.append(rewards[env])
            trajectory.infos.append(infos[env])
            if dones[env]:
                trajectory.is_finished = True
                trajectories.append(_Trajectory([_copy(rows_of(obs, env))]))
        return obs, rewards, dones, infos


def _counted_episodes(trajectories: list[_Trajectory], last_infos: set[int]) -> list[Episode]:
    """The episodes that ``evaluate`` counted. Envs keep stepping past their share of episodes, and past ``max_episode_steps``.

    :param last_infos: The ``id`` of the last info of each counted episode.
    """
    episodes: list[Episode] = []
    earlier_lives: list[Episode] = []  # Where each life of a game is an episode, only the last life's info is in last_infos.
    for trajectory in trajectories:
        n_steps = next((step for step, info in enumerate(trajectory.infos, 1) if id(info) in last_infos), None)
        if n_steps is not None:
            episodes += [*earlier_lives, trajectory.episode(n_steps)]
            earlier_lives = []
        elif trajectory.is_finished:
            earlier_lives.append(trajectory.episode(len(trajectory.actions)))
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
    """Record a model's episodes as demonstrations, with raw observations and the actions that the env took.

    The episodes are those that ``evaluate`` would play with the same arguments.

    :param env: An id, a function that returns an env, an env or a VecEnv.
    :param seed: Seeds the envs and the sampling of actions.
    :param max_episode_steps: Cut an episode off after this many steps. It then does not count as terminal.
    """
    with ExitStack() as stack:
        outer = stack.enter_context(evaluation_env(env, n_episodes))
        wrappers = preprocessors_of(outer)
        if wrappers:
            innermost = wrappers[0]
            stack.callback(setattr, innermost, "venv", innermost.venv)
            recorder = _VecRecorder(innermost.venv, n_episodes)
            innermost.venv = recorder
        else:
            recorder = _VecRecorder(outer, n_episodes)
            outer = recorder
        result = evaluate(
            model, outer, n_episodes, seed=seed, deterministic=deterministic, max_episode_steps=max_episode_steps
        )
    last_infos = {id(info) for info in result.episode_infos}
    episodes: list[Episode] = []
    for trajectories in recorder.trajectories.values():
        episodes += _counted_episodes(trajectories, last_infos)
    return Demonstrations(episodes)
