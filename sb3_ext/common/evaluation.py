"""Scoring a model on raw returns."""

import inspect
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.base.presence import STATS_KEY
from sb3_ext.common.model_file import model_preprocessing
from sb3_ext.common.rng import borrowed_rng
from sb3_ext.common.split_policy import SplitPolicy
from sb3_ext.common.team import Team
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.preprocessing import for_evaluation

MAX_EVALUATION_ENVS = 10


@dataclass(frozen=True)
class Evaluation:
    """The episodes of an evaluation, in the order in which they ended. All returns are raw."""

    episode_rewards: list[float] = field(default_factory=list)
    episode_lengths: list[int] = field(default_factory=list)
    episode_agent_rewards: list[dict[str, float]] = field(default_factory=list)
    """The return of each agent that took part."""
    episode_infos: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The ``info`` of the last step."""

    @property
    def mean_reward(self) -> float:
        """The mean return."""
        return float(np.mean(self.episode_rewards))

    @property
    def std_reward(self) -> float:
        """The standard deviation of the return."""
        return float(np.std(self.episode_rewards))

    @property
    def success_rate(self) -> float | None:
        """The mean of ``info["is_success"]`` at the last step, or ``None`` if the env never reports it."""
        successes = [info["is_success"] for info in self.episode_infos if info.get("is_success") is not None]
        return float(np.mean(successes)) if successes else None

    @property
    def episode_stats(self) -> dict[str, float]:
        """The mean of each number in ``info["episode_stats"]`` at the last step, if the env reports any."""
        return _means([info.get(STATS_KEY, {}) for info in self.episode_infos])

    @property
    def agent_rewards(self) -> dict[str, float]:
        """Each agent's mean return, over the episodes in which it took part. Empty for a model without agents."""
        return _means(self.episode_agent_rewards)


def _means(episodes: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for values in episodes for name in values)
    return {name: float(np.mean([values[name] for values in episodes if name in values])) for name in names}


def evaluation_env(env: Any, n_episodes: int) -> AbstractContextManager[VecEnv]:
    """A VecEnv to play on. It is closed afterwards if it was built here."""
    if n_episodes < 1:
        raise ValueError(f"n_episodes must be at least 1, not {n_episodes}.")
    vec_env = as_vec_env(env, n_envs=min(n_episodes, MAX_EVALUATION_ENVS))
    return closing(vec_env) if isinstance(env, str) or callable(env) else nullcontext(vec_env)


def evaluate(
    model: BaseAlgorithm,
    env: Any,
    n_episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    on_step: Callable[[VecEnv], None] | None = None,
) -> Evaluation:
    """Play ``n_episodes`` with the model's own statistics, which stay as they are, like the global generators.

    Each env of a VecEnv plays a fixed share of the episodes, so that short ones are not favoured.

    :param model: Ours, or any other SB3 model.
    :param env: An id, a function that returns an env, an env or a VecEnv. The model's ``VecNormalize`` and
        ``VecFrameStack`` are added where they are missing.
    :param seed: Seeds the envs and the sampling of actions.
    :param on_step: Called with the VecEnv before each step, for instance to render it.
    """
    with ExitStack() as stack:
        stack.enter_context(borrowed_rng(secrets.randbits(32) if seed is None else seed, model.action_space))
        vec_env = stack.enter_context(evaluation_env(env, n_episodes))
        if seed is not None:
            vec_env.seed(seed)
        if vec_env.action_space.shape != model.action_space.shape:
            raise ValueError(
                f"Action spaces do not match: {model.action_space} != {vec_env.action_space}. Pass the model's env."
            )
        if model.env is not None and vec_env.unwrapped is model.env.unwrapped:
            model._last_obs = None  # Its episodes are gone, so the next learn() must reset it.
        vec_env = stack.enter_context(for_evaluation(vec_env, model_preprocessing(model)))
        return _play(model, vec_env, n_episodes, deterministic, on_step)


def _play(
    model: BaseAlgorithm, env: VecEnv, n_episodes: int, deterministic: bool, on_step: Callable[[VecEnv], None] | None
) -> Evaluation:
    takes_masks = "action_masks" in inspect.signature(model.predict).parameters and env.has_attr("action_masks")
    quotas = np.array([(n_episodes + index) // env.num_envs for index in range(env.num_envs)])
    returns, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=int)
    team = Team(model.policy.split.specs) if isinstance(model.policy, SplitPolicy) else None
    predict: Any = model._predictor_for(env, team) if hasattr(model, "_predictor_for") else model.predict
    result = Evaluation()
    obs, state, dones = env.reset(), None, np.ones(env.num_envs, dtype=bool)
    if team is not None:
        team.restart(env)
    while quotas.any():
        if on_step is not None:
            on_step(env)
        masks = {"action_masks": np.stack(env.env_method("action_masks"))} if takes_masks else {}
        actions, state = predict(obs, state, dones, deterministic, **masks)
        obs, rewards, dones, infos = env.step(actions)
        agent_returns = {} if team is None else team.step(env, rewards, dones, infos).finished
        returns += rewards
        lengths += 1
        for index in np.flatnonzero(dones).tolist():
            # A Monitor sees raw rewards and whole Atari games, where wrappers clip rewards and end an episode with each life.
            episode = infos[index].get("episode", {"r": returns[index], "l": lengths[index]})
            is_only_a_life = (
                "episode" not in infos[index] and infos[index].get("lives") and not infos[index].get("TimeLimit.truncated")
            )
            if quotas[index] > 0 and not is_only_a_life:
                quotas[index] -= 1
                result.episode_rewards.append(float(episode["r"]))
                result.episode_lengths.append(int(episode["l"]))
                result.episode_agent_rewards.append(agent_returns.get(index, {}))
                result.episode_infos.append(infos[index])
        returns[dones], lengths[dones] = 0.0, 0
    return result
