"""What a worker does: train a config as ``train`` would, and score it."""

import io
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.core.errors import NonFiniteError, as_input_errors
from sb3_ext.core.overrides import trusted
from sb3_ext.evaluation.results import warn_of_opposed_returns
from sb3_ext.evaluation.scoring import evaluate
from sb3_ext.zoo.building import build_evaluation_env, prepare, sides_in
from sb3_ext.zoo.config import Config, config_from
from sb3_ext.zoo.run_folder import TRIAL_COMMAND, RunFolder, RunSettings
from sb3_ext.zoo.training import check_weights, close_env, train, train_unsaved
from sb3_ext.zoo.tuning.clock import TrainingClock

_MOST_OVERSHOOT = 1.25


@dataclass(frozen=True)
class Job:
    """A worker's task: to train ``config`` once for each of ``seeds``, and score it.

    :param episode_seed: The seed of the evaluation episodes.
    :param n_evaluations: The number of evaluations on each seed, the final one included.
    :param log_folder: If given, each training is kept as a run below it.
    :param seconds: The training time on each seed, if the clock ends training.
    """

    settings: RunSettings
    config: dict[str, Any]
    seeds: list[int]
    episode_seed: int
    n_evaluations: int = 1
    log_folder: Path | None = None
    seconds: float | None = None


class Outcome(NamedTuple):
    """A job's mean final score, or else the message of its divergence. With neither, the job was pruned."""

    score: float | None = None
    divergence: str | None = None
    timesteps: int | None = None
    """The mean step count over the seeds, if the clock ended training."""


class _PrunedError(Exception):
    pass


@trusted
class _AtMilestones(BaseCallback):
    """Calls ``function(k, model)`` between rollouts, once ``k / n`` of the steps are done, for ``0 < k < n``."""

    _is_stateless = True

    def __init__(self, n: int, function: Callable[[int, BaseAlgorithm], None]) -> None:
        super().__init__()
        self._n = n
        self._function = function
        self._reached = 0

    def _on_rollout_start(self) -> None:
        reached = self.model.num_timesteps * self._n // self.model._total_timesteps
        if reached > self._reached:
            self._reached = reached
            self._function(reached, self.model)

    def _on_step(self) -> bool:
        return True


def run_job(job: Job, should_go_on: Callable[[tuple[int, float]], bool]) -> Outcome:
    """Train and score a job.

    :param should_go_on: Gets ``(step, score)`` for each intermediate evaluation, and returns False to prune the job. The step
        counts evaluations over all seeds, and the score is the mean over the seeds so far.
    """
    finals: list[float] = []
    steps: list[int] = []
    with ExitStack() as closing:
        with as_input_errors():
            config = config_from(job.config, prepare(job.settings), "a trial's config")
            env = build_evaluation_env(job.settings, config)
        closing.callback(close_env, env)

        def score(model: BaseAlgorithm) -> float:
            check_weights(model)
            cap = job.settings.max_episode_steps
            n_episodes = job.settings.eval_episodes
            result = evaluate(model, env, n_episodes, seed=job.episode_seed, max_episode_steps=cap, **sides_in(config))
            warn_of_opposed_returns(result)
            mean = result.mean_reward
            if not math.isfinite(mean):
                raise NonFiniteError(f"The mean return at step {model.num_timesteps} is {mean}.")
            return mean

        def report(milestone: int, latest: float) -> None:
            if not should_go_on((len(finals) * job.n_evaluations + milestone, fmean([*finals, latest]))):
                raise _PrunedError

        def train_by_steps(seed: int) -> BaseAlgorithm:
            milestones = _AtMilestones(job.n_evaluations, lambda milestone, model: report(milestone, score(model)))
            model = _train(job, seed, config, [milestones])
            _warn_of_overshoot(model.num_timesteps, config.values["n_timesteps"], "steps", "-n")
            return model

        def train_by_clock(seed: int, seconds: float) -> BaseAlgorithm:
            clock = TrainingClock(seconds)

            def report_off_the_clock(milestone: int, model: BaseAlgorithm) -> None:
                with clock.paused():
                    report(milestone, score(model))

            with clock.running():
                model = _train(job, seed, config, [clock, _AtMilestones(job.n_evaluations, report_off_the_clock)])
            _warn_of_overshoot(clock.seconds_at_end, seconds, "seconds", "--trial-seconds")
            steps.append(model.num_timesteps)
            return model

        try:
            for seed in job.seeds:
                final = score(train_by_steps(seed) if job.seconds is None else train_by_clock(seed, job.seconds))
                if len(finals) < len(job.seeds) - 1:
                    report(job.n_evaluations, final)
                finals.append(final)
        except _PrunedError:
            return Outcome()
        except NonFiniteError as error:
            return Outcome(divergence=str(error))
    return Outcome(fmean(finals), timesteps=round(fmean(steps)) if steps else None)


def _warn_of_overshoot(spent: float, budget: float, unit: str, flag: str) -> None:
    if spent > _MOST_OVERSHOOT * budget:
        warnings.warn(
            f"Some trainings took far more than the {budget:,} {unit} of a trial, since they end only with a whole rollout. "
            f"That favours them over the others. Raise {flag}.",
            stacklevel=1,
        )


def _train(job: Job, seed: int, config: Config, callbacks: list[BaseCallback]) -> BaseAlgorithm:
    settings = replace(job.settings, seed=seed)
    if job.log_folder is None:
        return train_unsaved(settings, config, callbacks)
    with as_input_errors():
        folder = RunFolder.create(job.log_folder, settings, config.written, TRIAL_COMMAND)
    with redirect_stdout(io.StringIO()):
        model, stop_signal, _ = train(folder, config, is_new=True, verbose=0, progress=False, extra_callbacks=callbacks)
    if stop_signal is not None:
        raise SystemExit(128 + stop_signal)
    return model
