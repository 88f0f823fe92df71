"""`train` with several seeds, algorithms and envs, `train --resume DIR`, and `runs`."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from rich.text import Text

from sb3_ext import load
from sb3_ext.cli import main, train_progress, train_several
from sb3_ext.persistence.run_lock import run_lock
from sb3_ext.zoo import run_summary
from sb3_ext.zoo.run_folder import RunFolder, RunSettings
from sb3_ext.zoo.seeds import derived_seed, stream_seed
from tests.helpers import assert_same, log_rows, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401

SHORT = "-n 256 --eval-freq 128 --eval-episodes 1 -params n_envs:2 n_steps:64"
LEVELS = "--gym-packages tests.tuning_envs --algo a2c -n 20 --eval-freq -1 -params n_envs:1"


def sb3_ext(command):
    return main(shlex.split(command))


def listed(capsys, folder="logs"):
    capsys.readouterr()
    assert main(["runs", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def states(capsys):
    return {(run["env"], run["seed"]): run["state"] for run in listed(capsys)}


def test_each_of_several_runs_is_the_one_that_its_own_command_gives(capsys):
    assert sb3_ext(f"train --algo ppo a2c --env CartPole-v1 --seed 1 2 --n-jobs 2 --label '50% [wide]' {SHORT}") == 0
    assert "[4/4]" in capsys.readouterr().out
    runs = listed(capsys)
    assert [(run["algo"], run["seed"]) for run in runs] == [("a2c", 1), ("a2c", 2), ("ppo", 1), ("ppo", 2)]
    for run in runs:
        assert (run["state"], run["timesteps"], run["label"]) == ("finished", 256, "50% [wide]")
        folder = Path(run["folder"])
        assert run["score"] == np.load(folder / "evaluations.npz")["results"][-1].mean()
        command = shlex.split((folder / "CartPole-v1/command.txt").read_text())
        assert "--n-jobs" not in command
        assert main([*command[1:], "-f", "alone"]) == 0
        alone = Path("alone", *folder.parts[1:])
        assert_same(*(load(each / "CartPole-v1").get_parameters() for each in (folder, alone)))
        for log in ("0.monitor.csv", "1.monitor.csv", "progress.csv"):
            assert log_rows(folder / log) == log_rows(alone / log)


def test_the_own_command_names_a_drawn_seed_and_a_second_ctrl_c_says_how_to_resume(monkeypatch, capsys):
    monkeypatch.setattr(train_several, "_feed", lambda *_, **__: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert sb3_ext("train --algo ppo a2c --env CartPole-v1") == 130
    assert "Resume with: sb3-ext train --resume logs" in capsys.readouterr().err
    runs = listed(capsys)
    assert [run["state"] for run in runs] == ["interrupted"] * 2
    for run in runs:
        assert Path(run["folder"], "CartPole-v1/command.txt").read_text().endswith(f" --seed {run['seed']}\n")


def test_a_narrow_terminal_shows_each_runs_seed_and_progress(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(train_progress, "_SECONDS_BETWEEN_BARS", 0)
    settings = RunSettings("option_a3c", "CartPole-v1", 17, label="a long label " * 4)
    folder = RunFolder.create(Path("logs"), settings, {"n_timesteps": 1e7}, "")
    folder.progress.write_text("time/total_timesteps,rollout/ep_rew_mean\n4200000,-1234\n")
    with closing(train_progress.RunsProgress([folder], 1, verbose=0, wants_bars=True)) as progress:
        progress.show_start(folder)
        progress.refresh()
    line = [line for line in Text.from_ansi(capsys.readouterr().out).plain.splitlines() if "seed 17" in line][-1]
    assert ["42%" in line, "4,200,000 steps, score -1,234" in line, len(line) < 78] == [True, True, True]


def test_runs_ends_quietly_when_its_reader_has_gone():
    RunFolder.create(Path("logs"), RunSettings("ppo", "CartPole-v1", 1), {"n_timesteps": 1}, "")
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "sb3_ext", "runs"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_failed_run_stops_no_other_says_why_and_is_resumed_once_repaired(capsys):
    assert sb3_ext(f"train --env Broken-v0 Dying-v0 Level-v0 --seed 1 {LEVELS}") == 1
    printed = capsys.readouterr()
    assert "2 of 3 runs did not finish. Resume with: sb3-ext train --resume logs" in printed.err
    assert "failed: ValueError: The simulator is broken." in printed.out
    assert "failed: its process ended with status -9" in printed.out
    assert states(capsys) == {("Broken-v0", 1): "failed", ("Dying-v0", 1): "failed", ("Level-v0", 1): "finished"}
    assert "in step" in Path("logs/a2c/Broken-v0_1/Broken-v0/failure.txt").read_text()
    Path("repaired").touch()
    assert sb3_ext("train --resume logs --env Broken-v0 Level-v0") == 0
    assert states(capsys) == {("Broken-v0", 1): "finished", ("Dying-v0", 1): "failed", ("Level-v0", 1): "finished"}


def test_a_run_that_fails_alone_is_listed_as_failed(capsys):
    with pytest.raises(ValueError, match="simulator is broken"):
        sb3_ext(f"train --env Broken-v0 --seed 1 {LEVELS}")
    assert [(run["state"], run["failure"]) for run in listed(capsys)] == [("failed", "ValueError: The simulator is broken.")]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_stopped_runs_leave_no_process_and_resume_exactly_with_those_that_never_started(number, capsys):
    flags = "--env CartPole-v1 -n 12000 --eval-freq -1 --save-freq 1000 --verbose 0 -params n_envs:2 n_steps:64 n_epochs:1"
    command = [sys.executable, "-m", "sb3_ext", "train", *flags.split(), "--seed", "1", "2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while not list(Path("logs/ppo/CartPole-v1_1").glob("rl_model_*.zip")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        family = psutil.Process(process.pid).children(recursive=True)
        for each in family:
            each.suspend()
        try:
            assert set(states(capsys).values()) == {"running"}
            assert sb3_ext("train --resume logs") == 0
            assert capsys.readouterr().err.count("is skipped, since another process is training it") == 2
            process.send_signal(number)
            time.sleep(0.6 * (number == signal.SIGTERM))  # The parent passes it on at its next look.
        finally:
            for each in family:
                each.resume()
        message = process.communicate()[1]
    if number == signal.SIGTERM:
        assert (process.returncode, "Resume with: sb3-ext train --resume logs" in message) == (143, True)
        assert message.count("SIGTERM: saving and stopping") == 1
    _, alive = psutil.wait_procs(family, timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    first, second = listed(capsys)
    assert (first["state"], second["state"], second["timesteps"]) == ("interrupted", "interrupted", 0)
    assert 0 < first["timesteps"] < first["total_timesteps"] == 12_000
    assert sb3_ext("train --resume logs --n-jobs 2") == 0
    for run in (first, second):
        unbroken = train(f"{flags} --seed {run['seed']}")
        assert_same(*(weights(load(Path(each, "CartPole-v1"))) for each in (run["folder"], unbroken)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPole-v1 --seed 1 2 1", "--seed 1 is repeated, and would give the same run twice. Pass --seed 1 2"),
        ("--env CartPole-v1 --algo ppo PPO", "--algo ppo is repeated"),
        ("--env CartPole-v1 CartPol-v1 --seed 1 2", "CartPol-v1"),
        ("--env CartPole-v1 --algo ppo dqn -params n_epochs:2", "DQN has no setting 'n_epochs'"),
        ("--env CartPole-v1 --seed 1 2 --n-jobs 0", "--n-jobs must be at least 1"),
        (f"--env CartPole-v1 --seed {' '.join(map(str, range(10_001)))}", "the most is 10,000"),
        ("--env CartPole-v1 --seed 1 2 -i nothing.zip", "-i needs a model's zip"),
        ("--env CartPole-v1 --seed 1 2 --restart-schedules", "--restart-schedules is for a run that starts from a model"),
    ],
    ids=["seed", "algo", "env", "setting", "jobs", "many", "model", "restart"],
)
def test_a_mistake_in_any_run_is_refused_before_any_folder_is_made(flags, message, capsys):
    assert sb3_ext(f"train {flags}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("logs").exists()


def seeds_of_run(flags):
    """Those of the training envs, and those of the evaluation."""
    logs = Path("training.txt"), Path("evaluation.txt")
    envs = "--env Starts-v0 --env-kwargs log:training.txt --eval-env-kwargs log:evaluation.txt"
    assert sb3_ext(f"train {LEVELS} n_envs:8 {envs} --eval-freq 8 --env-workers 1 {flags}") == 0
    seeds = [set(map(int, log.read_text().split())) for log in logs]
    for log in logs:
        log.unlink()
    return seeds


def test_runs_share_no_env_seed_with_each_other_or_with_an_evaluation():
    (first, evaluation), (second, _), (third, _) = (seeds_of_run(f"--seed {seed}") for seed in (0, 1, 500_000))
    assert len(evaluation) == 5
    assert len(first | second | third | evaluation) == 3 * 8 + 5


def test_a_run_of_the_first_release_keeps_its_seeds():
    seeds_of_run("--seed 3")
    run = Path("logs/a2c/Starts-v0_1")
    arguments = run / "Starts-v0/args.yml"
    arguments.write_text(arguments.read_text().replace("independent_seed: true\n", ""))
    for path in run.glob("*.zip"):
        path.unlink()
    assert sb3_ext(f"train --resume {run}") == 0
    assert set(map(int, Path("training.txt").read_text().split())) == set(range(3, 11))


@pytest.mark.parametrize("first", [0, 2**31 - 500, *np.random.default_rng(0).integers(2**32 - 1000, size=3).tolist()])
def test_a_thousand_consecutive_seeds_leave_room_for_the_most_envs(first):
    seeds = np.sort([stream_seed(first + index) for index in range(1000)])
    assert np.diff(seeds).min() > 100_000
    assert derived_seed("rerun episodes", first) < seeds[0] < seeds[-1] + 100_000 < 2**31


def test_runs_lists_without_torch_and_names_what_is_no_run(capsys):
    finished = train(f"--env CartPole-v1 --seed 1 {SHORT} --eval-freq -1")
    for number in (2, 10, 3, 4):
        shutil.copytree(finished, f"logs/ppo/CartPole-v1_{number}")
    Path("logs/ppo/CartPole-v1_2/CartPole-v1.zip").write_bytes(b"PK cut")
    Path("logs/ppo/CartPole-v1_3/CartPole-v1/args.yml").write_text("algo: [")
    shutil.rmtree("logs/ppo/CartPole-v1_4/CartPole-v1")
    Path("logs/again").symlink_to(Path("logs").absolute())
    script = "import sys; from sb3_ext.cli import main; main(['runs']); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    rows = [line.split() for line in result.stdout.splitlines()[1:4]]
    assert [(row[0][-2:], row[4], row[5]) for row in rows] == [
        ("_1", "finished", "256"),
        ("_2", "interrupted", "256"),
        ("10", "finished", "256"),
    ]
    assert ["CartPole-v1_3" in result.stderr, "CartPole-v1_4 is no run" in result.stderr] == [True, True]
    with run_lock(Path("logs/ppo/CartPole-v1_2")):
        running = listed(capsys)[1]
    rows = (finished / "progress.csv").read_text().splitlines()
    last = dict(zip(rows[0].split(","), rows[-1].split(","), strict=True))
    assert (running["state"], running["score_from"]) == ("running", "training")
    assert running["score"] == float(last["rollout/ep_rew_mean"])
    assert sb3_ext("runs nowhere") == 2


def test_resuming_a_folder_leaves_trials_and_the_runs_of_torchrun_alone(capsys):
    run = train(f"--env CartPole-v1 --seed 1 {SHORT}")
    (run / "CartPole-v1.zip").unlink()
    trial = RunFolder.open(Path(shutil.copytree(run, "logs/trial_0")))
    trial.command.write_text("sb3-ext tune\n")
    RunFolder.open(run).job_mark.touch()
    assert sb3_ext("train --resume logs") == 0
    warnings = capsys.readouterr().err
    assert ["is a trial of a study" in warnings, "torchrun started it" in warnings] == [True, True]
    assert sb3_ext("train --resume logs --seed 7") == 2
    assert "No run in logs has that" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_the_latest_logged_values_are_those_of_a_pass_through_the_whole_file(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(run_summary, "_BLOCK_BYTES", int(rng.integers(1, 200)))
    keys = list(rng.permutation(["time/total_timesteps", "eval/mean_reward", "rollout/ep_rew_mean", "other"]))
    rows = [[str(rng.normal()) if rng.random() < 0.3 else "" for _ in keys] for _ in range(rng.integers(12))]
    ending = str(rng.choice(["\n", "\r\n"]))
    unfinished_row = "1,2,3,4"[: rng.integers(8)]
    (tmp_path / "progress.csv").write_bytes((ending.join(map(",".join, [keys, *rows])) + ending + unfinished_row).encode())
    expected = {key: float(text) for row in rows for key, text in zip(keys, row, strict=True) if text and key != "other"}
    assert run_summary._latest_logged(tmp_path / "progress.csv") == expected


def test_train_says_which_section_it_takes_and_how_to_take_rl_zoos(capsys):
    train(f"--env CartPole-v1 {SHORT}")
    line = capsys.readouterr().out.splitlines()[0]
    assert "the section 'default' of the shipped ppo.yml, which is untuned" in line
    train(f"--env CartPole-v1 {SHORT} {line.partition('RL Zoo has a section for it: pass ')[2]}")
    line = capsys.readouterr().out.splitlines()[0]
    assert line.endswith(f"rl_zoo3{os.sep}hyperparams{os.sep}ppo.yml")
    assert "takes the section 'CartPole-v1' of" in line


@pytest.mark.parametrize("algo", ["ppo -params n_steps:300", "dqn --log-interval 1 -params"])
def test_the_median_and_the_minimum_of_the_returns_are_logged(algo):
    run = train(f"--env CartPole-v1 -n 300 --eval-freq 300 --algo {algo} n_envs:1")
    header, *rows = (line.split(",") for line in (run / "progress.csv").read_text().splitlines())
    logged = {key: float(text) for row in rows for key, text in zip(header, row, strict=True) if text}
    returns = np.loadtxt(run / "0.monitor.csv", delimiter=",", skiprows=2)[:, 0]
    evaluated = np.load(run / "evaluations.npz")["results"][-1]
    assert (logged["rollout/ep_rew_median"], logged["rollout/ep_rew_min"]) == (np.median(returns), returns.min())
    assert (logged["eval/median_reward"], logged["eval/min_reward"]) == (np.median(evaluated), evaluated.min())
