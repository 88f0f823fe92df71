"""What the sampler learns from failed trials. Studies here are real, but their trials are scored by a formula."""

import math

import optuna
import pytest
from optuna.trial import TrialState

from sb3_ext.zoo.seeds import derived_seed
from sb3_ext.zoo.tuning.plan import Plan
from sb3_ext.zoo.tuning.sampling import make_sampler, suggest
from sb3_ext.zoo.tuning.storage import StudyPlace
from sb3_ext.zoo.tuning.study import Strategy, Study, failure_of, is_spent

SPACE = {"learning_rate": {"low": 1e-5, "high": 1.0, "log": True}, "gamma": [0.9, 0.99, 0.999]}
PLAN = Plan({}, "ppo", "CartPole-v1", {"n_timesteps": 100}, SPACE, budget=100, n_seeds=1, n_evaluations=4, seed=0)
N_TRIALS = 40


def open_study(folder, seed=0, sampler="tpe", n_startup_trials=10):
    place = StudyPlace(f"{sampler} {seed}", folder, folder / f"{sampler}-{seed}.log")
    return Study(place, PLAN, Strategy(seed, sampler, "none", n_startup_trials))


def is_unstable(trial):
    """True of the top 30% of the range, which is also the share that random search wastes."""
    return trial.params["learning_rate"] > 3e-2


def finish(study, trial, failure):
    if is_unstable(trial):
        # A good score on the way must not speak for a trial that then fails.
        study.should_go_on(trial, 3, 100.0)
        study.finish(trial, None, failure)
    else:
        study.finish(trial, -abs(math.log10(trial.params["learning_rate"] / 3e-3)), None)


def run(study, n_trials, failure="diverged"):
    while True:
        trial = study.start_trial(n_trials)
        if trial is None:
            return [each for each in study.trials() if is_spent(each)]
        finish(study, trial, failure)


@pytest.mark.parametrize("failure", ["diverged", "died"])
def test_later_trials_keep_away_from_settings_that_fail(tmp_path, failure):
    later = []
    for seed in range(3):
        study = open_study(tmp_path, seed)
        spent = run(study, N_TRIALS, failure)
        later += spent[N_TRIALS // 2 :]
        unstable = [each for each in study.trials() if is_unstable(each)]
        assert {(each.state, failure_of(each), each.value) for each in unstable} == {(TrialState.FAIL, failure, None)}
        n_retries = len(unstable) // 2 if failure == "died" else 0
        assert (len(spent), len(study.trials())) == (N_TRIALS, N_TRIALS + n_retries)
    assert sum(map(is_unstable, later)) / len(later) < 0.2


def add_failures(study, rates, failure):
    """Trials as every release stores them."""
    for rate in rates:
        study.optuna.enqueue_trial({"learning_rate": rate}, {"failure": failure})
        trial = study.optuna.ask()
        suggest(trial, SPACE)
        study.optuna.tell(trial, state=TrialState.FAIL)


def test_a_stored_study_in_which_every_trial_diverged_looks_elsewhere(tmp_path):
    for seed in range(10):
        add_failures(open_study(tmp_path, seed), [10 ** (-index / 5) for index in range(12)], "diverged")
        assert open_study(tmp_path, seed).start_trial(N_TRIALS).params["learning_rate"] < 3e-3


def test_an_error_says_nothing_about_a_trials_settings(tmp_path):
    proposals = []
    for rate in (1e-5, 1.0):
        folder = tmp_path / str(rate)
        folder.mkdir()
        study = open_study(folder, n_startup_trials=0)
        add_failures(study, [rate] * 5, "error")
        proposals.append(study.start_trial(N_TRIALS).params)
    assert proposals[0] == proposals[1]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_without_failures_the_samples_are_optunas_own(tmp_path, sampler):
    study = open_study(tmp_path, sampler=sampler, n_startup_trials=3)
    plain = optuna.create_study(direction="maximize")
    for number in range(12):
        plain.sampler = make_sampler(sampler, derived_seed("sampler", 0, number), 3)
        expected = plain.ask()
        suggest(expected, SPACE)
        trial = study.start_trial(N_TRIALS)
        assert trial.params == expected.params
        score = trial.params["learning_rate"]
        if number % 3 == 0:
            plain.tell(expected, score)
            study.finish(trial, score, None)
        elif number % 3 == 1:  # The rest are left running.
            expected.report(score, 1)
            plain.tell(expected, state=TrialState.PRUNED)
            study.should_go_on(trial, 1, score)
            study.finish(trial, None, None)
