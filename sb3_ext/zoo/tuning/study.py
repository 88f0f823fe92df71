"""A study's bookkeeping: which trials count towards its budget, which have died, and which one comes next.

All of it is derived from the trials in the storage, so a process may be killed between any two writes.
"""

import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.core.versions import differences
from sb3_ext.system.process_identity import ProcessIdentity, is_alive, this_process
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.seeds import derived_seed
from sb3_ext.zoo.tuning.plan import Plan
from sb3_ext.zoo.tuning.sampling import decoded, make_pruner, sample, suggest
from sb3_ext.zoo.tuning.storage import HEARTBEAT_SECONDS, StudyPlace
from sb3_ext.zoo.yaml_file import dump_yaml, parse_yaml, plain

Failure = Literal["diverged", "died", "interrupted", "error"]

_PLAN = "sb3_ext"


@dataclass(frozen=True)
class Strategy:
    """How this process samples and prunes. Other processes on the same study may use other strategies."""

    seed: int
    sampler: str
    pruner: str
    n_startup_trials: int


def failure_of(trial: FrozenTrial) -> Failure | None:
    """Why a trial failed, or ``None`` if it did not. A killed trial has recorded no reason, and counts as ``died``."""
    return trial.user_attrs.get("failure", "died") if trial.state == TrialState.FAIL else None


def _is_owed_a_retry(trial: FrozenTrial) -> bool:
    return failure_of(trial) == "interrupted" or (failure_of(trial) == "died" and not trial.user_attrs.get("has_died"))


def is_spent(trial: FrozenTrial) -> bool:
    """Whether a trial counts towards the budget. A trial that raised an error, or is owed a retry, does not."""
    return trial.state.is_finished() and failure_of(trial) != "error" and not _is_owed_a_retry(trial)


def _is_bad(trial: FrozenTrial) -> bool:
    """Whether a trial failed because of its settings: it diverged, or its process died for the second time."""
    return trial.state == TrialState.FAIL and is_spent(trial)


def config_of(trial: FrozenTrial | optuna.Trial) -> dict[str, Any]:
    """A trial's complete config. If the clock ended the trial, ``n_timesteps`` is the step count that it reached."""
    config = plain(parse_yaml(trial.user_attrs["config"], f"trial {trial.number}"))
    return config | ({"n_timesteps": trial.user_attrs["timesteps"]} if "timesteps" in trial.user_attrs else {})


def _is_known_dead(owner: ProcessIdentity | None) -> bool:
    """Whether a running trial's process is known to be dead. Heartbeats cover other machines, but only after a delay."""
    # An owner is set under the lock that the caller now holds, so a trial without one was killed while it started.
    return owner is None or is_alive(owner) is False


class Study:
    """An Optuna study. A new one is created with ``plan``, and an existing one continues with its stored plan."""

    def __init__(self, place: StudyPlace, plan: Plan, strategy: Strategy) -> None:
        self.place = place
        self._strategy = strategy
        self._lock = place.lock()
        self._last_heartbeat = 0.0
        with self._lock:
            place.repair_journal()
            self._storage = place.open()
            self.optuna = self._create_or_load()
            text = self.optuna.user_attrs.get(_PLAN)
            if text is None and self.trials():
                raise InputError(f"Another tool made {place}, so its trials cannot be compared. Pass another --study-name.")
            saved = None if text is None else Plan.from_text(text, str(place))
            if saved is not None and (changes := differences(saved.asked, plan.asked)):
                if not all(failure_of(trial) in ("error", "interrupted") for trial in self.trials()):
                    raise InputError(
                        f"Since {place} was started, {'; '.join(changes)}. Undo that to go on, or pass a new --study-name."
                    )
                optuna.delete_study(study_name=place.name, storage=self._storage)  # It holds no result.
                self.optuna = self._create_or_load()
                saved = None
            if saved is None:
                self.optuna.set_user_attr(_PLAN, plan.to_text())
        self.plan = saved or plan
        self.optuna.pruner = make_pruner(strategy.pruner, strategy.n_startup_trials, self.plan.n_evaluations)

    def _create_or_load(self) -> optuna.Study:
        return optuna.create_study(
            storage=self._storage, study_name=self.place.name, direction="maximize", load_if_exists=True
        )

    def trials(self) -> list[FrozenTrial]:
        """Every trial, in the order of their numbers. They are not copies."""
        return self.optuna.get_trials(deepcopy=False)

    def start_trial(self, n_trials: int) -> optuna.Trial | None:
        """Start a retry that is owed, or else a new trial. Return ``None`` if spent and running trials fill the budget."""
        with self._lock:
            self._fail_dead_trials()
            trials = self.trials()
            if sum(is_spent(each) or each.state == TrialState.RUNNING for each in trials) >= n_trials:
                return None
            retried = {each.user_attrs.get("retry_of") for each in trials}
            owed = next((each for each in trials if _is_owed_a_retry(each) and each.number not in retried), None)
            if owed is not None:
                has_died = failure_of(owed) == "died" or owed.user_attrs.get("has_died", False)
                kept = {key: value for key, value in owed.user_attrs.items() if key == "seeds"}
                self.optuna.enqueue_trial(owed.params, {**kept, "retry_of": owed.number, "has_died": has_died})
            self.optuna.sampler = self._next_sampler(trials)
            trial = self.optuna.ask()
            self._record_heartbeat(trial)
            trial.set_user_attr("owner", this_process())
            suggest(trial, self.plan.space)
            trial.set_user_attr("config", dump_yaml(self.plan.config_with(decoded(trial.params, self.plan.space))).decode())
            if "seeds" not in trial.user_attrs:
                seeds = [derived_seed("trial", self._strategy.seed, trial.number, index) for index in range(self.plan.n_seeds)]
                trial.set_user_attr("seeds", seeds)
            return trial

    def _next_sampler(self, trials: list[FrozenTrial]) -> optuna.samplers.BaseSampler:
        """A sampler that returns the next trial's parameters. A retry keeps the parameters that it was enqueued with."""
        strategy = self._strategy
        # Each trial has its own seed, so that no job, machine or restart repeats another's samples.
        seed = derived_seed("sampler", strategy.seed, len(trials))
        bad = {each.number for each in trials if _is_bad(each)}
        params = sample(self.plan.space, trials, bad, strategy.sampler, seed, strategy.n_startup_trials)
        return optuna.samplers.PartialFixedSampler(params, optuna.samplers.RandomSampler(seed))

    def _fail_dead_trials(self) -> None:
        optuna.storages.fail_stale_trials(self.optuna)
        for trial in self.trials():
            if trial.state == TrialState.RUNNING and _is_known_dead(trial.user_attrs.get("owner")):
                self.optuna.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _record_heartbeat(self, trial: optuna.Trial) -> None:
        if isinstance(self._storage, optuna.storages.RDBStorage):
            self._storage.record_heartbeat(trial._trial_id)

    def keep_alive(self, trials: list[optuna.Trial]) -> None:
        """Record a heartbeat for these trials if one is due. Call it every second or so."""
        # By the wall clock, which also runs while the machine sleeps.
        if time.time() - self._last_heartbeat >= HEARTBEAT_SECONDS:
            self._last_heartbeat = time.time()
            for trial in trials:
                self._record_heartbeat(trial)

    def should_go_on(self, trial: optuna.Trial, step: int, score: float) -> bool:
        """Record an intermediate score, and return whether the pruner lets the trial continue."""
        try:
            trial.report(score, step)
        except optuna.exceptions.UpdateFinishedTrialError:
            return False  # This machine slept, and another has taken the trial for dead.
        return not trial.should_prune()

    def keep_first(self, key: str, score: float | None) -> None:
        """Store a rerun's result, unless another host has stored one, so that all hosts rank the finalists alike."""
        with self._lock:
            if key not in self.optuna.user_attrs:
                self.optuna.set_user_attr(key, score)

    def finish(
        self,
        trial: optuna.Trial,
        score: float | None,
        failure: Failure | None,
        message: str = "",
        timesteps: int | None = None,
    ) -> FrozenTrial:
        """End a trial: as failed with a ``failure``, or else as complete with a ``score``, or else as pruned.

        :param timesteps: The step count that it reached, if the clock ended it.
        """
        state = TrialState.FAIL if failure else TrialState.PRUNED if score is None else TrialState.COMPLETE
        with self._lock:
            try:
                if timesteps is not None:
                    trial.set_user_attr("timesteps", timesteps)
                if failure:
                    trial.set_user_attr("failure", failure)
                    trial.set_user_attr("message", message)
            except optuna.exceptions.UpdateFinishedTrialError:
                pass
            return self.optuna.tell(trial, score, state, skip_if_finished=True)


def trial_config(place: StudyPlace, number: int, settings: RunSettings) -> dict[str, Any]:
    """The complete config of a trial of an earlier study."""
    if isinstance(place.storage, Path) and not place.storage.exists():
        raise InputError(f"There is no {place.storage}. Pass the -f, --study-name and --storage that tune was given.")
    place.check_storage()
    with place.reporting_errors():
        storage = place.open()
        names = optuna.get_all_study_names(storage)
        if place.name not in names:
            raise InputError(f"There is no such study as {place}. {nearest_hint(place.name, names)}")
        study = optuna.load_study(study_name=place.name, storage=storage)
        trials = {trial.number: trial for trial in study.get_trials(deepcopy=False) if "config" in trial.user_attrs}
    if not trials:
        raise InputError(f"sb3-ext tune has run no trial of {place}. For RL Zoo's studies, use `sb3-ext zoo train`.")
    if number not in trials:
        raise InputError(f"There is no trial {number} of {place}. Its trials go from {min(trials)} to {max(trials)}.")
    plan = Plan.from_text(study.user_attrs[_PLAN], str(place))
    if (plan.algo, plan.env) != (settings.algo, settings.env):
        warnings.warn(f"That trial was of {plan.algo} on {plan.env}, not {settings.algo} on {settings.env}.", stacklevel=1)
    return config_of(trials[number])
