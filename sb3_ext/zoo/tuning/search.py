"""Running a study's trials, and then rerunning its finalists on unseen seeds."""

import secrets
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from sb3_ext.core.errors import InputError
from sb3_ext.system.pool import Message, Pool
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.seeds import derived_seed
from sb3_ext.zoo.tuning.study import Failure, Study, config_of, is_spent
from sb3_ext.zoo.tuning.trial import Job

LEAST_RERUN_EPISODES = 20
_POLL_SECONDS = 0.5
_STEPS_OF = "steps of the "
_FAILURES: dict[str, Failure] = {"death": "died", "mistake": "error", "crash": "error"}


class StudyStoppedError(Exception):
    """A signal has stopped the study."""

    def __init__(self, stop_signal: signal.Signals) -> None:
        self.stop_signal = stop_signal


class TrialCrashedError(Exception):
    """An env or a callback has raised an error, whose traceback is the message."""


@dataclass(frozen=True)
class Candidate:
    """A finalist of the study, or the starting config.

    :param trial: ``None`` for the starting config.
    :param scores: The score on each unseen seed, or ``None`` where training failed.
    """

    trial: FrozenTrial | None
    config: dict[str, Any]
    scores: list[float | None]

    @property
    def name(self) -> str:
        """The candidate's name in the output, and in the keys under which the study stores its reruns."""
        return "the starting config" if self.trial is None else f"trial {self.trial.number}"

    @property
    def mean(self) -> float:
        """The mean score, or minus infinity if any seed failed."""
        return fmean(float("-inf") if score is None else score for score in self.scores)


def ranked_trials(study: Study) -> list[FrozenTrial]:
    """The complete trials, best first."""
    return sorted((each for each in study.trials() if each.state == TrialState.COMPLETE), key=lambda each: -(each.value or 0))


class Search:
    """Runs a study's trials and reruns in a pool of worker processes.

    :param signals: The stop signals received so far. A signal handler appends to this list.
    """

    def __init__(self, study: Study, pool: Pool, settings: RunSettings, signals: list[signal.Signals]) -> None:
        self._study = study
        self._pool = pool
        self._settings = settings
        self._signals = signals

    def _job(self, config: dict[str, Any], seeds: list[int], episode_seed: int) -> Job:
        plan = self._study.plan
        return Job(self._settings, {**config, "n_timesteps": plan.budget}, seeds, episode_seed, seconds=plan.seconds)

    def _stop_if_asked(self) -> None:
        if self._signals:
            raise StudyStoppedError(self._signals[0])

    def run_trials(self, n_trials: int, log_folder: Path | None, on_finished: Callable[[FrozenTrial], None]) -> None:
        """Run trials until ``n_trials`` count towards the budget, including those of other processes."""
        study = self._study
        pool = self._pool
        plan = self._study.plan
        try:
            while pool.keys or sum(map(is_spent, study.trials())) < n_trials:
                self._stop_if_asked()
                # Before start_trial, which after a long pause would take this process's own trials for dead.
                study.keep_alive(pool.keys)
                while pool.has_room and (trial := study.start_trial(n_trials)) is not None:
                    job = self._job(config_of(trial), trial.user_attrs["seeds"], derived_seed("trial episodes", plan.seed))
                    folder = log_folder and log_folder / f"trial_{trial.number}"
                    pool.submit(trial, replace(job, n_evaluations=plan.n_evaluations, log_folder=folder))
                for message in pool.messages(_POLL_SECONDS):
                    if message.kind == "question":
                        pool.answer(message.key, study.should_go_on(message.key, *message.content))
                    else:
                        on_finished(self._finish(message))
        finally:
            for trial in pool.keys:
                study.finish(trial, None, "interrupted")

    def _finish(self, message: Message) -> FrozenTrial:
        trial, kind, content = message
        if kind == "result":
            failure: Failure | None = None if content.divergence is None else "diverged"
            return self._study.finish(trial, content.score, failure, content.divergence, content.timesteps)
        # A signal to the whole job may have ended the trial's envs.
        finished = self._study.finish(trial, None, "interrupted" if self._signals else _FAILURES[kind], content)
        self._raise_errors(message, f"trial {trial.number}")
        return finished

    def _raise_errors(self, message: Message, name: str) -> None:
        self._stop_if_asked()
        if message.kind == "mistake":
            raise InputError(f"The study has stopped, since {name} cannot be built: {message.content}")
        if message.kind == "crash":
            raise TrialCrashedError(f"{message.content}sb3-ext: error: the study has stopped, since {name} raised this error.")

    def rerun(self, n_finalists: int, n_seeds: int, on_progress: Callable[[int, int], None]) -> list[Candidate]:
        """Train the starting config and the best trials on unseen seeds, and evaluate them on unseen episodes.

        The study stores each score, so a rerun that has ended is not repeated when the study continues.
        """
        study = self._study
        pool = self._pool
        plan = self._study.plan
        finalists = ranked_trials(study)[:n_finalists]
        candidates = [Candidate(None, plan.start, []), *(Candidate(each, config_of(each), []) for each in finalists)]
        seeds = [derived_seed("rerun", plan.seed, index) for index in range(n_seeds)]
        settings = replace(self._settings, eval_episodes=max(self._settings.eval_episodes, LEAST_RERUN_EPISODES))
        jobs = {
            _rerun_key(each, seed): replace(
                self._job(each.config, [seed], derived_seed("rerun episodes", plan.seed)), settings=settings
            )
            for each in candidates
            for seed in seeds
        }
        retried: set[str] = set()
        while missing := [key for key in jobs if key not in study.optuna.user_attrs] + pool.keys:
            self._stop_if_asked()
            on_progress(len(jobs) - len(set(missing)), len(jobs))
            # In random order, so that several hosts mostly take different ones.
            for key in secrets.SystemRandom().sample(missing, len(missing)):
                if pool.has_room and key not in pool.keys:
                    pool.submit(key, jobs[key])
            for message in pool.messages(_POLL_SECONDS):
                self._raise_errors(message, f"the {message.key}")
                if message.kind == "result" and message.content.timesteps is not None:
                    study.keep_first(_STEPS_OF + message.key, message.content.timesteps)
                if message.kind == "result" or message.key in retried:
                    study.keep_first(message.key, message.content.score if message.kind == "result" else None)
                retried.add(message.key)
        return [_with_results(each, seeds, study.optuna.user_attrs) for each in candidates]


def _with_results(candidate: Candidate, seeds: list[int], results: dict[str, Any]) -> Candidate:
    """The candidate with the scores of its reruns.

    If the clock ended them, its ``n_timesteps`` becomes their mean step count, so that its schedules decay as they did there.
    """
    keys = [_rerun_key(candidate, seed) for seed in seeds]
    steps = [results[_STEPS_OF + key] for key in keys if _STEPS_OF + key in results]
    config = candidate.config | ({"n_timesteps": round(fmean(steps))} if steps else {})
    return replace(candidate, config=config, scores=[results[key] for key in keys])


def _rerun_key(candidate: Candidate, seed: int) -> str:
    return f"rerun of {candidate.name} on seed {seed}"
