"""Scoring a model on raw returns."""

import inspect
import secrets
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_ext.core.checks import check_count
from sb3_ext.core.rng import borrowed_rng
from sb3_ext.envs.discovery import has_attribute, time_limit_of
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.restoring import describe_env
from sb3_ext.envs.vec.checked_steps import checked_step
from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv, simulator_of
from sb3_ext.envs.vec.infos import episode_ends, reset_steps_of
from sb3_ext.envs.vec.masks import MaskReader
from sb3_ext.envs.vec.preprocessing import for_evaluation
from sb3_ext.envs.vec.reset_steps import expect_reset_steps
from sb3_ext.evaluation.results import Evaluation
from sb3_ext.evaluation.sides import playing_against, scored_sides
from sb3_ext.multiagent.contests import are_opposed, outcome_of
from sb3_ext.multiagent.sources import Source
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.team_steps import Team
from sb3_ext.persistence.model_file import model_preprocessing

MAX_EVALUATION_ENVS = 10
DEFAULT_STEP_CAP = 10_000
"""An episode is cut off after this many steps, unless the env has a longer time limit."""


def evaluation_env(env: Any, n_episodes: int) -> AbstractContextManager[VecEnv]:
    """A context with a VecEnv to evaluate on. The env is closed afterwards if it was built here."""
    if n_episodes < 1:
        raise ValueError(f"n_episodes must be at least 1, not {n_episodes}.")
    vec_env = as_vec_env(env, n_envs=min(n_episodes, MAX_EVALUATION_ENVS))
    return closing(vec_env) if isinstance(env, str) or callable(env) else nullcontext(vec_env)


def check_step_cap(max_episode_steps: int | None) -> None:
    """Raise unless ``max_episode_steps`` is a positive integer or ``None``."""
    if max_episode_steps is not None:
        check_count("max_episode_steps", max_episode_steps)


def _default_step_cap(env: VecEnv) -> int:
    atari_limit = describe_env(env).get("arguments", {}).get("max_num_frames_per_episode")
    return max(DEFAULT_STEP_CAP, time_limit_of(env) or 0, atari_limit or 0)


def evaluate(
    model: BaseAlgorithm,
    env: Any,
    n_episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    on_step: Callable[[VecEnv], None] | None = None,
    max_episode_steps: int | None = None,
    score: str | None = None,
    opponent: Source | None = None,
) -> Evaluation:
    """Play ``n_episodes`` episodes, and return their raw returns, lengths and other results.

    Observations are normalised with the model's own statistics. Neither those nor the global random generators change. Each
    env of a VecEnv plays a fixed share of the episodes, so that short episodes are not favoured.

    :param model: Any SB3 model, ours or not.
    :param env: An id, a function that returns an env, an env or a VecEnv. The model's ``VecNormalize`` and ``VecFrameStack``
        are added where they are missing.
    :param seed: Seeds the envs and the sampling of actions.
    :param on_step: Called with the VecEnv before each step, for instance to render it.
    :param max_episode_steps: Cut off an episode after this many steps, and count its return so far. The default is 10,000, or
        the env's time limit if that is longer. Reaching the default gives a warning.
    :param score: The agent or group whose return counts.
    :param opponent: Who plays the agents outside ``score``: ``"random"``, or anything else that ``replace_agent`` takes. If
        ``score`` is unset or covers every agent, the model plays each side for an equal share of the episodes.
    """
    check_step_cap(max_episode_steps)
    with ExitStack() as stack:
        stack.enter_context(borrowed_rng(secrets.randbits(32) if seed is None else seed, model.action_space))
        vec_env = stack.enter_context(evaluation_env(env, n_episodes))
        if seed is not None:
            _seed(vec_env, seed)
        if hasattr(model, "_for_agents_of"):
            model = model._for_agents_of(vec_env)
        sides = scored_sides(model, score, opponent)
        if vec_env.action_space.shape != model.action_space.shape:
            raise ValueError(
                f"Action spaces do not match: {model.action_space} != {vec_env.action_space}. Pass the model's env."
            )
        if model.env is not None and simulator_of(vec_env) is simulator_of(model.env):
            model._last_obs = None  # Evaluating ends the training episodes, so the next learn() must reset the env.
        vec_env = stack.enter_context(for_evaluation(vec_env, model_preprocessing(model)))
        step_cap = max_episode_steps or _default_step_cap(vec_env)
        result = Evaluation()
        was_cut = False
        for side, share in zip(sides or [[]], np.array_split(range(n_episodes), len(sides) or 1), strict=True):
            scorer = _Scorer(model, vec_env, len(share), step_cap)
            with playing_against(model, side, opponent):
                _play(model, vec_env, scorer, deterministic, on_step)
            was_cut |= scorer.was_cut
            is_contest = opponent is not None or getattr(model, "_is_turn_based", False)
            _add_episodes(result, scorer.result, side, is_contest, only_side=len(sides) > 1)
    if was_cut and max_episode_steps is None:
        warnings.warn(
            f"An episode was cut off after {step_cap:,} steps, since no time limit of the env's had ended it. "
            "Give the env a time limit, or set another cap with max_episode_steps (--max-episode-steps).",
            stacklevel=2,
        )
    return result


def _add_episodes(result: Evaluation, played: Evaluation, side: list[str], is_contest: bool, only_side: bool) -> None:
    """Append the ``played`` episodes to ``result``, scored for ``side``, or by the env's return if ``side`` is empty.

    :param only_side: Leave out the other agents, since the model plays them in other episodes.
    """
    result.episode_lengths.extend(played.episode_lengths)
    result.episode_infos.extend(played.episode_infos)
    are_all_draws = bool(side) and not any(any(returns.values()) for returns in played.episode_agent_rewards)
    is_contest = is_contest or are_all_draws or are_opposed(played.episode_agent_rewards)
    for total, returns in zip(played.episode_rewards, played.episode_agent_rewards, strict=True):
        own = {name: returns[name] for name in side if name in returns}
        shown = own if only_side else returns
        result.episode_rewards.append(fmean(own.values() or [0.0]) if side else total)
        result.episode_agent_rewards.append(shown)
        if is_contest:
            result.episode_agent_outcomes.append({name: outcome_of([name], returns) for name in shown})
        if is_contest and side and len(own) < len(returns):
            result.episode_outcomes.append(outcome_of(side, returns))


def _seed(env: VecEnv, seed: int) -> None:
    try:
        env.seed(seed)
    except (AttributeError, NotImplementedError):  # SuperSuit's, for one.
        warnings.warn(f"A {type(env).__name__} cannot be seeded, so each evaluation plays other episodes.", stacklevel=1)


class _Scorer:
    """Records episodes until each env has played its quota.

    A VecEnv cannot reset a single env. After an episode is cut off, its env is therefore ignored until that episode ends or
    all envs are reset.
    """

    def __init__(self, model: BaseAlgorithm, env: VecEnv, n_episodes: int, step_cap: int) -> None:
        self.result = Evaluation()
        self._step_cap = step_cap
        self.was_cut = False
        self.team = Team(model.policy.split.specs) if isinstance(model.policy, SplitPolicy) else None
        self._env = env
        self._quotas = np.array([(n_episodes + index) // env.num_envs for index in range(env.num_envs)])
        self._has_monitors = bool(env.env_is_wrapped(Monitor)[0])
        self._is_monitored = self._has_monitors or is_vecenv_wrapped(env, VecMonitor)

    @property
    def is_finished(self) -> bool:
        return not self._quotas.any()

    @property
    def is_anyone_playing(self) -> bool:
        return bool(self._quotas[~self._is_cut_off].any())

    def restart(self) -> None:
        """Call it after each ``env.reset()``."""
        self._returns = np.zeros(self._env.num_envs)
        self._lengths = np.zeros(self._env.num_envs, dtype=int)
        self._is_cut_off = np.zeros(self._env.num_envs, dtype=bool)
        if self.team is not None:
            self.team.restart(self._env)

    def step(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        agent_returns = {} if self.team is None else self.team.step(self._env, rewards, dones, infos).finished
        self._returns += rewards
        reset_steps = reset_steps_of(infos)
        self._lengths += 1 if reset_steps is None else ~reset_steps
        for index in np.flatnonzero(episode_ends(dones, infos) & (self._quotas > 0)).tolist():
            if not self._has_only_lost_a_life(infos[index]):
                self._end(index, infos[index], agent_returns.get(index, {}))
        for index in np.flatnonzero((self._lengths == self._step_cap) & (self._quotas > 0) & ~self._is_cut_off).tolist():
            self._cut(index, infos[index])

    def _has_only_lost_a_life(self, info: dict[str, Any]) -> bool:
        """Atari's wrappers end an episode with each life, and the Monitor inside them sees the whole game."""
        return self._is_monitored and "episode" not in info and bool(info.get("lives")) and not info.get("TimeLimit.truncated")

    def _end(self, index: int, info: dict[str, Any], agent_returns: dict[str, float]) -> None:
        if not self._is_cut_off[index]:
            episode = info.get("episode")
            if isinstance(episode, Mapping) and {"r", "l"} <= episode.keys():  # A Monitor sees rewards before any clipping.
                self._count(index, episode["r"], episode["l"], agent_returns, info)
            else:
                self._count(index, self._returns[index], self._lengths[index], agent_returns, info)
        self._returns[index] = 0.0
        self._lengths[index] = 0
        self._is_cut_off[index] = False

    def _cut(self, index: int, info: dict[str, Any]) -> None:
        self.was_cut = True
        self._is_cut_off[index] = True
        info["TimeLimit.truncated"] = True
        total = self._returns[index]
        length = self._lengths[index]
        base = self._env.unwrapped
        if isinstance(base, GymnasiumVecEnv):
            total = base.monitor.returns[index]
        elif self._has_monitors:
            raw_rewards = self._env.get_attr("rewards", index)[0]
            total = sum(raw_rewards)
            length = len(raw_rewards)
        self._count(index, total, length, {} if self.team is None else self.team.returns_so_far(index, total), info)

    def _count(self, index: int, total: float, length: int, agent_returns: dict[str, float], info: dict[str, Any]) -> None:
        if self._quotas[index] > 0:
            self._quotas[index] -= 1
            self.result.episode_rewards.append(float(total))
            self.result.episode_lengths.append(int(length))
            self.result.episode_agent_rewards.append(agent_returns)
            self.result.episode_infos.append(info)


def _takes_masks(model: BaseAlgorithm, env: VecEnv) -> bool:
    """Whether to pass action masks: to our models if they were trained with masks, and to others if the env has any."""
    if "action_masks" not in inspect.signature(model.predict).parameters:
        return False
    return bool(model.action_masks) if hasattr(model, "action_masks") else has_attribute(env, "action_masks")


def _play(
    model: BaseAlgorithm, env: VecEnv, scorer: _Scorer, deterministic: bool, on_step: Callable[[VecEnv], None] | None
) -> None:
    mask_reader = MaskReader() if _takes_masks(model, env) else None
    predict: Any = model._predictor_for(env, scorer.team) if hasattr(model, "_predictor_for") else model.predict
    step = checked_step(env)
    while not scorer.is_finished:
        obs: Any = env.reset()
        expect_reset_steps(env)
        state = None
        dones = np.ones(env.num_envs, dtype=bool)
        scorer.restart()
        if mask_reader is not None:
            mask_reader.restart(env)
        while scorer.is_anyone_playing:
            if on_step is not None:
                on_step(env)
            masks = {} if mask_reader is None else mask_reader.predict_arguments(obs)
            actions, state = predict(obs, state, dones, deterministic, **masks)
            obs, rewards, dones, infos = step(actions)
            scorer.step(rewards, dones, infos)
            if mask_reader is not None:
                mask_reader.advance(env, dones, infos)
