"""`sb3-ext tune`, and the ways in which RL Zoo's tuning misleads."""

import csv
import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import psutil
import pytest
import torch as th
import yaml
from optuna.trial import TrialState

from sb3_ext import evaluate, load
from sb3_ext.cli import main
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.registry import algorithm_class
from sb3_ext.system.passwords import without_password
from sb3_ext.zoo.config import config_from, read_config, shipped_config
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.search_space import LEAST_UPDATES, fitted, space_for, with_sample
from sb3_ext.zoo.seeds import derived_seed
from sb3_ext.zoo.training import unsaved_model
from sb3_ext.zoo.tuning import clock
from sb3_ext.zoo.tuning.sampling import decoded, suggest
from sb3_ext.zoo.tuning.study import config_of
from tests.helpers import OnStep, assert_same, start_command, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401

QUICK = "--seed 0 --n-finalists 1 --n-final-seeds 1 --eval-episodes 2 --no-optim-plots"
LEVEL = f"tune --env Level-v0 --gym-packages tests.tuning_envs -conf level.yml -n 16 {QUICK}"
FIXTURE = Path(__file__).parent / "fixtures" / "study-1"


def write_config(levels="{low: 0.0, high: 1.0}", fault=None, start=0.0):
    Path("level.yml").write_text(
        f"default:\n  n_timesteps: 1e3\n  n_steps: 8\n  batch_size: 8\n  env_kwargs: {{level: {start}, fault: {fault}}}\n"
        f"  search_space:\n    env_kwargs.level: {levels}\n"
    )


def tune(arguments, status=0):
    assert main(arguments.split()) == status


def trials(path="logs/ppo/study_Level-v0/study.db"):
    journal = optuna.storages.journal.JournalFileBackend
    storage = optuna.storages.JournalStorage(journal(path)) if path.endswith(".log") else f"sqlite:///{path}"
    return optuna.load_study(study_name=None, storage=storage).trials


def failures():
    return [(trial.user_attrs.get("failure"), trial.user_attrs.get("retry_of")) for trial in trials()]


def test_the_winner_is_a_complete_config_with_the_starting_length_and_reruns_are_no_trials(capsys):
    write_config()
    tune(f"{LEVEL} --n-trials 6 --n-jobs 2 --n-finalists 2 --n-final-seeds 2".replace(" --no-optim-plots", ""))
    done, folder = trials(), Path("logs/ppo/study_Level-v0")
    levels = [trial.params["env_kwargs.level"] for trial in done]
    assert [trial.value for trial in done] == pytest.approx(levels, abs=1e-6)
    assert len(set(levels)) == len({trial.user_attrs["seeds"][0] for trial in done}) == 6
    best = yaml.safe_load((folder / "best.yml").read_text())["Level-v0"]
    assert (best["n_timesteps"], best["env_kwargs"]["level"], "search_space" in best) == (1000, max(levels), False)
    assert all((folder / name).read_bytes().startswith(b"\x89PNG") for name in ("history.png", "importance.png"))
    assert len(list(csv.DictReader(Path("logs/ppo/report_Level-v0.csv").read_text().splitlines()))) == 6
    output = capsys.readouterr().out
    assert all(text in output for text in ("[6/6]", "The best trials", "the starting config", "6 trainings"))
    assert main([*output.partition("Train it with: ")[2].split()[1:], "-n", "8", "--verbose", "0"]) == 0


def test_the_starting_config_wins_if_no_trial_beats_it():
    write_config(start=2.0)
    tune(f"{LEVEL} --n-trials 2")
    assert yaml.safe_load(Path("logs/ppo/study_Level-v0/best.yml").read_text())["Level-v0"]["env_kwargs"]["level"] == 2


def test_a_trial_is_what_train_makes_of_its_config_and_is_scored_after_its_last_update():
    study = f"--env Pendulum-v1 -n 512 {QUICK} --n-trials 1 -params n_envs:2 normalize:true learning_rate:lin_1e-3"
    tune(f"train -optimize {study} --n-seeds 2")
    tune(f"tune {study} --n-seeds 2 --study-name kept --optimization-log-path kept")
    (trial,), (kept,) = (trials(f"logs/ppo/study_{name}/study.db") for name in ("Pendulum-v1", "kept"))
    scores = []
    for number, seed in enumerate(trial.user_attrs["seeds"], start=1):
        model = load(train(f"--env Pendulum-v1 -n 512 --trial-id 0 --seed {seed}") / "Pendulum-v1", "Pendulum-v1")
        assert (model.gamma, model.env.gamma, model.n_steps) == (*[trial.params["gamma"]] * 2, trial.params["n_steps"])
        assert_same(weights(model), weights(load(f"kept/trial_0/ppo/Pendulum-v1_{number}/Pendulum-v1")))
        scores.append(evaluate(model, "Pendulum-v1", 2, seed=derived_seed("trial episodes", 0)).mean_reward)
    assert trial.value == kept.value == pytest.approx(np.mean(scores), rel=1e-12)
    assert "learning_rate" not in trial.params
    assert list(trial.intermediate_values) == list(range(1, 8))
    tune("train --env Pendulum-v1 --trial-id 1", status=2)


@pytest.mark.parametrize("storage", ["study.db", "journal.log"])
def test_a_study_continues_with_new_samples_as_if_it_had_never_stopped(storage):
    write_config()
    for n_trials, folder in ((2, "broken"), (4, "broken"), (4, "broken"), (4, "whole")):
        tune(f"{LEVEL} --n-trials {n_trials} --n-startup-trials 3 --pruner none --storage {folder}/{storage}")
    broken, whole = ([trial.params for trial in trials(f"{folder}/{storage}")] for folder in ("broken", "whole"))
    assert broken == whole
    assert len({params["env_kwargs.level"] for params in broken}) == 4


@pytest.mark.parametrize("pruner", ["median", "halving"])
def test_only_poor_trials_are_pruned(pruner):
    write_config("[1.0, -1.0]")
    tune(f"{LEVEL} --n-trials 10 --n-startup-trials 2 --sampler random --pruner {pruner}")
    assert {trial.params["env_kwargs.level"] for trial in trials() if trial.state == TrialState.PRUNED} == {-1}
    assert len(trials()) == 10


@pytest.mark.parametrize("stock", ["", "--stock"])
def test_a_diverging_trial_fails_and_the_study_goes_on(stock):
    write_config("[1.0, -1.0]", "nan")
    tune(f"{LEVEL} --n-trials 6 {stock}")
    outcomes = {(trial.params["env_kwargs.level"], trial.state, trial.user_attrs.get("failure")) for trial in trials()}
    assert outcomes == {(1, TrialState.COMPLETE, None), (-1, TrialState.FAIL, "diverged")}
    assert len(trials()) == 6


def test_a_broken_env_stops_the_study_and_costs_it_no_trial(capsys):
    write_config("[-1.0]", "raise")
    tune(f"{LEVEL} --n-trials 2", status=1)
    assert "ValueError: The simulator is broken." in capsys.readouterr().err
    Path("repaired").touch()
    tune(f"{LEVEL} --n-trials 2")
    assert [trial.state.name for trial in trials()] == ["FAIL", "COMPLETE", "COMPLETE"]


def test_a_mistake_in_the_space_stops_the_study_and_may_be_corrected(capsys):
    write_config()
    tune(f"{LEVEL} --n-trials 1 -params search_space:{{'env_kwargs.levle':[1]}}", status=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert "trial 0 cannot be built" in line
    tune(f"{LEVEL} --n-trials 1")
    assert failures() == [(None, None)]


def test_a_trial_that_kills_its_process_is_retried_once(capsys):
    write_config("[-1.0]", "die")
    tune(f"{LEVEL} --n-trials 2", status=1)
    assert failures() == [("died", None), ("died", 0), ("died", None), ("died", 2)]
    assert "no trial was completed" in capsys.readouterr().err


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("number", "failure"), [(signal.SIGKILL, None), (signal.SIGTERM, "interrupted")])
def test_a_killed_study_leaves_no_worker_and_continues_to_exactly_its_budget(number, failure):
    write_config(fault="wait")
    process = start_command(*f"{LEVEL} --n-trials 3 --n-jobs 2".split())
    try:
        wait_for(lambda: len(list(Path().glob("waiting_*"))) == 2)
        workers = [psutil.Process(int(path.name.split("_")[1])) for path in Path().glob("waiting_*")]
    finally:
        os.kill(process.pid, number)
        process.join()
    assert process.exitcode == (-number if failure is None else 128 + number)
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers))
    Path("repaired").touch()
    tune(f"{LEVEL} --n-trials 3 --n-jobs 2")
    assert failures() == [(failure, None), (failure, None), (None, 0), (None, 1), (None, None)]
    first, _, retry, *_ = done = trials()
    assert (retry.params, retry.user_attrs["seeds"]) == (first.params, first.user_attrs["seeds"])
    assert [trial.state.name for trial in done] == ["FAIL"] * 2 + ["COMPLETE"] * 3


@pytest.mark.filterwarnings("ignore:Heartbeat")
def test_a_trial_of_another_machine_is_dead_once_its_heartbeat_is_old():
    write_config()
    tune(f"{LEVEL} --n-trials 1")
    storage = optuna.storages.RDBStorage("sqlite:///logs/ppo/study_Level-v0/study.db")
    trial = optuna.load_study(study_name=None, storage=storage).ask()
    trial.set_user_attr("owner", {"machine": "elsewhere", "pid": 1, "started": 0})
    storage.record_heartbeat(trial._trial_id)
    started = time.monotonic()
    with closing(sqlite3.connect("logs/ppo/study_Level-v0/study.db")) as database, database:
        database.execute("UPDATE trial_heartbeats SET heartbeat = datetime('now', '-58 seconds')")
    tune(f"{LEVEL} --n-trials 2")
    assert time.monotonic() - started > 1
    assert failures() == [(None, None), (None, None), (None, 1)]


def test_a_study_of_a_vector_env_stays_on_it(capsys):
    study = (
        "tune --env CartPole-v1 -n 32 --n-trials 1 --no-optim-plots --eval-episodes 1 -params n_envs:2 n_steps:8 n_epochs:1"
    )
    tune(f"{study} --vec-env vector")
    assert "--vec-env vector" in capsys.readouterr().out
    tune(study, status=2)
    assert "--vec-env was" in capsys.readouterr().err


def test_a_changed_study_is_refused_with_the_difference(capsys):
    write_config()
    tune(f"{LEVEL} --n-trials 1")
    tune(f"{LEVEL} --n-trials 2 -n 32 -params gamma:0.5", status=2)
    assert "--n-timesteps was 16 and is now 32; gamma was None and is now 0.5" in capsys.readouterr().err
    foreign = optuna.create_study(study_name="foreign", storage="sqlite:///foreign.db")
    foreign.optimize(lambda trial: 0, n_trials=1)
    tune(f"{LEVEL} --study-name foreign --storage sqlite:///foreign.db", status=2)
    Path("broken.db").write_text("This is no database. " * 100)
    tune(f"{LEVEL} --storage broken.db", status=2)
    assert "broken.db is not a database" in capsys.readouterr().err
    Path("notes.log").write_text("Some notes.")
    tune(f"{LEVEL} --storage notes.log", status=2)
    assert (Path("notes.log").read_text(), list(Path().glob("notes.log?*"))) == ("Some notes.", [])


def test_a_journal_whose_last_record_is_torn_continues():
    write_config()
    tune(f"{LEVEL} --n-trials 1 --storage study.log")
    with open("study.log", "a") as file:
        file.write('{"op_code":8,"worker_id":"ab')
    tune(f"{LEVEL} --n-trials 2 --storage study.log")
    assert len(trials("study.log")) == 2


def test_a_starting_config_that_overshoots_the_budget_is_pointed_out(capsys):
    write_config()
    tune(f"{LEVEL} --n-trials 1 -params n_steps:64 --eval-freq 5")
    errors = capsys.readouterr().err
    assert ("far more than the 16 steps" in errors, "--eval-freq has no effect" in errors) == (True, True)
    assert fitted({"n_delta": [4, 8, 16]}, 30_000, 1, episode_steps=200) == {"n_delta": [4, 8]}


def test_hindsight_keeps_its_warm_up():
    arguments = "replay_buffer_class:HerReplayBuffer learning_starts:60 buffer_size:100 policy_kwargs:dict(net_arch=[4])"
    Path("her.yml").write_text(
        "default:\n  n_timesteps: 64\n" + "".join(f"  {x.replace(':', ': ')}\n" for x in arguments.split())
    )
    tune(f"tune --algo sac --env FetchReach-v4 -conf her.yml --n-trials 1 {QUICK}")
    assert "learning_starts" not in trials("logs/sac/study_FetchReach-v4/study.db")[0].params


@pytest.mark.parametrize("name", ["../../../out", "/tmp/a?b%20", "..", "$x^$[bold]" * 40])
def test_a_studys_name_stays_text_inside_the_log_folder(name):
    write_config()
    assert main([*LEVEL.split(), "--n-trials", "1", "-f", "a/b?c%20", "--study-name", name]) == 0
    (best,) = Path().rglob("best.yml")
    assert best.parents[1] == Path("a/b?c%20/ppo")
    assert {path.parts[:2] for path in Path().rglob("*") if path.is_file()} == {("level.yml",), ("a", "b?c%20")}


def test_a_password_is_hidden():
    assert without_password("--storage=postgresql://me:p@ss:w/rd@host:5/db") == "--storage=postgresql://me:***@host:5/db"
    assert (
        without_password("postgresql://host:5/db?user=me&password=x&a=b") == "postgresql://host:5/db?user=me&password=***&a=b"
    )


def test_a_released_study_opens_and_continues():
    shutil.copytree(FIXTURE, "logs/ppo/study_Level-v0")
    shutil.copy(FIXTURE / "level.yml", ".")
    before = trials()
    tune(f"{LEVEL} --n-trials 3")
    after = trials()
    assert after[:2] == before
    assert [trial.state.name for trial in after] == ["COMPLETE"] * 3
    assert load(train("--env Level-v0 --trial-id 1 -n 8") / "Level-v0").gamma == config_of(before[1])["gamma"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_sample_of_a_shipped_space_fits_the_budget_and_builds(algo, needed):
    algorithm, env = algorithm_class(algo), "CartPole-v1" if algo in ("dqn", "qrdqn", "option_a3c") else "Pendulum-v1"
    start, study = read_config(shipped_config(algo), algorithm, "default"), optuna.create_study()
    study.sampler, n_envs = optuna.samplers.RandomSampler(0), start.values.get("n_envs", 1)
    for budget in (200, 5000, 10**6):
        space = fitted(space_for(algo, algorithm, {}), budget, n_envs)
        for _ in range(10):
            suggest(trial := study.ask(), space)
            config = config_from(
                with_sample(start.written | needed, decoded(trial.params, space), algorithm), algorithm, "sample"
            )
            values = config.values
            longest = max(values.get("n_steps", 1) * n_envs, values.get("learning_starts", 0))
            assert longest * LEAST_UPDATES <= budget
            assert "n_epochs" not in values or values["batch_size"] <= values["n_steps"] * n_envs
        study = optuna.create_study(sampler=study.sampler)
    with unsaved_model(RunSettings(algo, env, 0), config) as (model, _):
        assert model.learning_rate == trial.params["learning_rate"] or model.learning_rate(1) == trial.params["learning_rate"]


def test_a_sample_keeps_schedules_and_the_other_entries_of_a_mapping():
    algorithm = algorithm_class("ppo")
    start = {"learning_rate": "lin_1", "policy_kwargs": "dict(optimizer_class=optim.SGD, net_arch=[1])"}
    sample = {"learning_rate": 0.5, "policy_kwargs.net_arch": [2], "policy_kwargs.activation_fn": "nn.ELU"}
    values = config_from(with_sample(start, sample, algorithm), algorithm, "sample").values
    assert values["learning_rate"](0.5) == 0.25
    assert values["policy_kwargs"] == {"optimizer_class": th.optim.SGD, "net_arch": [2], "activation_fn": th.nn.ELU}
    space = space_for("ppo", algorithm, {"gamma": None, "vf_coef": [1.0]}, fixed=["policy_kwargs"])
    assert ("vf_coef" in space, "gamma" in space, "policy_kwargs.activation_fn" in space) == (True, False, False)


def test_a_study_for_time_prefers_what_is_quick_and_gives_the_steps_that_were_reached():
    Path("paced.yml").write_text(
        "default:\n  n_timesteps: 5\n  n_steps: 2\n  batch_size: 2\n  n_epochs: 1\n  env_kwargs: {pause: 0.1}\n"
        "  search_space:\n    env_kwargs.pause: [0.002]\n"
    )
    study = f"tune --env Paced-v0 --gym-packages tests.tuning_envs -conf paced.yml {QUICK} --n-trials 1 --n-evaluations 1"
    tune(f"{study} --trial-seconds 0.45")
    (trial,) = trials("logs/ppo/study_Paced-v0/study.db")
    text = Path("logs/ppo/study_Paced-v0/best.yml").read_text()
    best = yaml.safe_load(text)["Paced-v0"]
    assert "after 0.45 seconds" in text
    assert best["env_kwargs"] == {"pause": 0.002}
    assert 5 < best["n_timesteps"] <= 0.45 / 0.002 + 1
    assert 5 < config_of(trial)["n_timesteps"] == trial.user_attrs["timesteps"] <= 0.45 / 0.002 + 1
    tune(f"{study} --trial-seconds 1", status=2)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_schedules_follow_a_clock_that_stands_still_while_it_is_paused(algo, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    timer = clock.TrainingClock(8)
    progress = {}

    def tick(callback):
        progress[callback.num_timesteps] = callback.model._current_progress_remaining
        now[0] += 1 / 8 if callback.num_timesteps <= 32 else 1 / 16
        with timer.paused():
            now[0] += 1000

    settings = {"n_steps": 4, "batch_size": 4, "n_epochs": 1} if algo == "ppo" else {"learning_starts": 1000}
    model = algorithm_class(algo)("MlpPolicy", "Pendulum-v1", backend="torch", **settings)
    model.learn(clock.ENDLESS_STEPS, [OnStep(tick), timer])
    assert (model.num_timesteps, timer.seconds_at_end) == (32 + 64, 8)
    # Each shows the progress after the step before it.
    assert [progress[17], progress[33], progress[65]] == pytest.approx([0.75, 0.5, 0.25], abs=0.01)


def test_the_schedule_of_a_stock_on_policy_class_is_refused_with_a_clock():
    model = algorithm_class("a2c", stock=True)("MlpPolicy", "CartPole-v1", learning_rate=lambda progress: 1e-3 * progress)
    with pytest.raises(ValueError, match="cannot follow the clock"):
        model.learn(10, clock.TrainingClock(1))
