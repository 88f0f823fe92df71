"""Evaluating during training."""

import os
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.callbacks.episode_stats import EpisodeSummary, episode_value
from sb3_ext.core.errors import InputError
from sb3_ext.core.log_keys import record_named
from sb3_ext.core.overrides import trusted
from sb3_ext.distributed.ranks import is_leader
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.vec.gymnasium_vector import simulator_of
from sb3_ext.evaluation.history import read_evaluations
from sb3_ext.evaluation.results import Evaluation, successes_in, warn_of_opposed_returns
from sb3_ext.evaluation.scoring import MAX_EVALUATION_ENVS, check_step_cap, evaluate
from sb3_ext.evaluation.sides import check_sides
from sb3_ext.multiagent.sources import Source
from sb3_ext.persistence.model_file import save_model
from sb3_ext.system.atomic import atomic_file
from sb3_ext.system.disk import TrackedFolder, warning_if_unwritten

_GRACE_SECONDS = 2.0
"""How long an evaluation that starts after a stop signal may run. If it ends in time, the current rollout is kept."""


def _simulator_ids(env: VecEnv) -> set[int]:
    base = simulator_of(env)
    return {id(base), *(id(each.unwrapped) for each in getattr(base, "envs", ()))}


class _InterruptedError(Exception):
    pass


@trusted
class EvalCallback(stock.EvalCallback):
    """SB3's ``EvalCallback``, built on ``sb3_ext.evaluate``.

    Evaluating does not affect training, and the best model is saved with its normaliser's statistics. The positional arguments
    are SB3's, but ``eval_env`` may also be an id or a function, and needs no ``VecNormalize``. ``warn`` is accepted and has no
    effect. ``last_evaluation`` holds the latest result.

    :param seed: The seed of every evaluation, so that all play the same episodes and their scores can be compared.
    :param episode_keys: Keys of an episode's last ``info`` to log, as ``EpisodeStatsCallback`` does.
    :param max_episode_steps: Cut off an episode after this many steps, as in ``evaluate``.
    :param score: The agent or group whose return counts, as in ``evaluate``.
    :param opponent: Who plays the agents outside ``score``, as in ``evaluate``.
    """

    _not_state = ("last_evaluation", "_folders", "_interruptible_at", "opponent")

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: stock.BaseCallback | None = None,
        callback_after_eval: stock.BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10000,
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        *,
        seed: int = 500_000,
        episode_keys: Sequence[str] = (),
        max_episode_steps: int | None = None,
        score: str | None = None,
        opponent: Source | None = None,
    ) -> None:
        check_step_cap(max_episode_steps)
        if n_eval_episodes < 1:
            raise ValueError(f"n_eval_episodes must be at least 1, not {n_eval_episodes}.")
        env = as_vec_env(eval_env, min(n_eval_episodes, MAX_EVALUATION_ENVS))
        paths = (None if path is None else os.fspath(path) for path in (log_path, best_model_save_path))
        super().__init__(env, callback_on_new_best, callback_after_eval, n_eval_episodes, eval_freq, *paths)  # type: ignore
        self.deterministic = deterministic
        self.render = render
        self.verbose = verbose
        self.warn = warn
        self.seed = seed
        self.episode_keys = [episode_keys] if isinstance(episode_keys, str) else list(episode_keys)
        self.last_evaluation: Evaluation | None = None
        self.max_episode_steps = max_episode_steps
        self.score = score
        self.opponent = opponent
        self._best_on_disk = -np.inf
        self._folders: dict[Path, TrackedFolder] = {}

    def _init_callback(self) -> None:
        if _simulator_ids(self.eval_env) & _simulator_ids(self.training_env):
            raise ValueError("eval_env is the training env, whose episodes evaluating would cut short. Build a second one.")
        check_sides(self.model, self.score, self.opponent)
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)
        folders = [self.best_model_save_path, self.log_path and Path(self.log_path).parent]
        self._folders = {Path(each): TrackedFolder(each) for each in folders if each is not None and is_leader(self.model)}
        for folder in self._folders.values():
            folder.create()

    def _current_path(self, path: Path) -> Path:
        """``path``, following any rename of its folder since training started."""
        return self._folders[path.parent].path / path.name if path.parent in self._folders else path

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq or not is_leader(self.model):
            return True
        self._interruptible_at = time.monotonic() + _GRACE_SECONDS * self._is_asked_to_stop()
        try:
            result = evaluate(
                self.model,
                self.eval_env,
                self.n_eval_episodes,
                seed=self.seed,
                deterministic=self.deterministic,
                on_step=self._before_step,
                max_episode_steps=self.max_episode_steps,
                score=self.score,
                opponent=self.opponent,
            )
        except _InterruptedError:
            return False
        warn_of_opposed_returns(result)
        self.last_evaluation = result
        self.last_mean_reward = result.mean_reward
        self._log(result)
        if self.log_path is not None:
            self._write_history(result)
        go_on = True
        if result.mean_reward > self.best_mean_reward:
            if self.verbose >= 1:
                print("New best mean reward!")
            if self.best_model_save_path is not None and result.mean_reward >= self._best_on_disk:
                with warning_if_unwritten("best_model.zip"):
                    save_model(self.model, self._current_path(Path(self.best_model_save_path, "best_model.zip")))
            self.best_mean_reward = result.mean_reward
            go_on = self.callback_on_new_best is None or self.callback_on_new_best.on_step()
        return go_on and self._on_event()

    def _is_asked_to_stop(self) -> bool:
        signals = self.locals.get("stop_signals")  # Our CheckpointCallback listens for them.
        return signals is not None and signals.received is not None

    def _before_step(self, env: VecEnv) -> None:
        if self._is_asked_to_stop() and time.monotonic() >= self._interruptible_at:
            self.locals["stop_signals"].has_interrupted = True
            raise _InterruptedError
        if self.render:
            env.render()

    def _log(self, result: Evaluation) -> None:
        if self.verbose >= 1:
            print(
                f"Eval num_timesteps={self.num_timesteps}, episode_reward={result.mean_reward:.2f} +/- {result.std_reward:.2f}"
            )
        self.logger.record("eval/mean_reward", result.mean_reward)
        self.logger.record("eval/median_reward", float(np.median(result.episode_rewards)))
        self.logger.record("eval/min_reward", float(np.min(result.episode_rewards)))
        self.logger.record("eval/mean_ep_length", float(np.mean(result.episode_lengths)))
        if result.success_rate is not None:
            self.logger.record("eval/success_rate", result.success_rate)
        for name, mean_return in result.agent_rewards.items():
            record_named(self.logger, "eval", name, "mean_reward", mean_return)
        self._log_sides(result)
        for name, mean in result.episode_stats.items():
            record_named(self.logger, "eval", name, "mean", mean)
        for key in self.episode_keys:
            summary = EpisodeSummary(key, self.n_eval_episodes)
            for info in result.episode_infos:
                summary.add(episode_value(info, key))
            summary.record(self.logger, "eval")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _log_sides(self, result: Evaluation) -> None:
        returns = result.agent_rewards
        for group, names in getattr(self.model.policy, "groups", {}).items():
            if group not in returns and returns.keys() & names:
                mean_return = fmean(returns[name] for name in names if name in returns)
                record_named(self.logger, "eval", group, "mean_reward", mean_return)
        for key, count in (result.outcomes or {}).items():
            self.logger.record(f"eval/{key}", count)
        for name, counts in result.agent_outcomes.items():
            for key, count in counts.items():
                record_named(self.logger, "eval", name, key, count)

    def _history(self) -> dict[str, list[Any]]:
        """SB3's lists, under their names in ``evaluations.npz``."""
        return {
            "timesteps": self.evaluations_timesteps,
            "results": self.evaluations_results,
            "ep_lengths": self.evaluations_length,
            "successes": self.evaluations_successes,
        }

    def _write_history(self, result: Evaluation) -> None:
        history = self._history()
        history["timesteps"].append(self.num_timesteps)
        history["results"].append(result.episode_rewards)
        history["ep_lengths"].append(result.episode_lengths)
        successes = history["successes"]
        if successes or result.success_rate is not None:
            # An env that sets is_success only when it succeeds has left the earlier evaluations without a row.
            successes += ([False] * len(returns) for returns in history["results"][len(successes) : -1])
            successes.append(successes_in(result.episode_infos))
        with warning_if_unwritten("evaluations.npz"), atomic_file(self._current_path(Path(f"{self.log_path}.npz"))) as file:
            np.savez(file, **{name: column for name, column in history.items() if column})  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        """The best score so far. The history stays in its file, so only its length is here."""
        rows = {name: len(column) for name, column in self._history().items()}
        scores = {"best_mean_reward": self.best_mean_reward, "last_mean_reward": self.last_mean_reward}
        return {**scores, "best_on_disk": self._best_on_disk, "rows": rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``. Evaluations that came after it will be made again."""
        self.best_mean_reward = state["best_mean_reward"]
        self.last_mean_reward = state["last_mean_reward"]
        self._best_on_disk = state["best_on_disk"]
        writes_files = is_leader(getattr(self, "model", None))  # A callback has no model before its first learn().
        if self.log_path is None or not writes_files or not os.path.exists(f"{self.log_path}.npz"):
            return
        try:
            saved = read_evaluations(Path(f"{self.log_path}.npz"))
        except InputError as error:
            warnings.warn(
                f"{getattr(error, 'summary', error)}. The run goes on without its earlier evaluations.", stacklevel=1
            )
            return
        n_episodes = saved["results"].shape[1]
        if n_episodes != self.n_eval_episodes:
            raise ValueError(f"n_eval_episodes was {n_episodes} and is now {self.n_eval_episodes}. Undo that to resume.")
        # A better model may have been saved after the checkpoint, and an inexact resume may not find it again.
        self._best_on_disk = max([self._best_on_disk, *(float(np.mean(row)) for row in saved["results"])])
        for name, column in self._history().items():
            column[:] = saved[name][: state["rows"][name]].tolist() if name in saved else []
