"""Interrupting and resuming `sb3-ext train`, and the ways in which RL Zoo loses or misjudges a run."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sb3_ext import evaluate, load
from sb3_ext.cli import main
from tests.helpers import assert_same, log_rows, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

PENDULUM = "--env Pendulum-v1 -params n_envs:2 n_steps:64 normalize:true learning_rate:lin_0.003"


def cut_back(run, steps):
    """Leave the folder as if the run had been killed some time after the checkpoint at `steps`."""
    for path in run.glob("*.zip"):
        if path.name.startswith("Pendulum") or (path.name.startswith("rl_model") and int(path.name.split("_")[2]) > steps):
            path.unlink()
    (run / "Pendulum-v1/vecnormalize.pkl").unlink()


@pytest.fixture
def finished():
    return train(f"{PENDULUM} -n 1024 --save-freq 256 --eval-freq 400 --eval-episodes 1")


# Each run lasts some seconds, so that the signal arrives in its middle. SubprocVecEnv's steps are much slower.
@pytest.mark.parametrize(("number", "vec_env", "total"), [(signal.SIGTERM, "dummy", 20_000), (signal.SIGINT, "subproc", 5000)])
def test_a_signal_saves_marks_the_run_unfinished_and_prints_how_to_resume(number, vec_env, total, capsys):
    arguments = f"{PENDULUM} -n {total} --eval-freq -1 --vec-env {vec_env} --seed 0 --verbose 0"
    command = [sys.executable, "-m", "sb3_ext", "train", *arguments.split(), "-f", "my logs"]
    run = Path("my logs/ppo/Pendulum-v1_1")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not ((run / "progress.csv").exists() and (run / "progress.csv").stat().st_size):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        refusal = main(["train", "--resume", str(run)])
        process.send_signal(signal.SIGCONT)
        os.killpg(process.pid, number)  # As a terminal does, to the whole group.
        message = process.communicate()[1]
    assert (refusal, "Another process is training" in capsys.readouterr().err) == (2, True)
    assert process.returncode == 128 + number, message
    assert not (run / "Pendulum-v1.zip").exists()
    assert 0 < scores(run, capsys)["timesteps"] < total
    assert main([*shlex.split(message.partition("Resume with: ")[2])[1:], "--verbose", "0"]) == 0
    assert_same(weights(load(run / "Pendulum-v1")), weights(load(train(arguments) / "Pendulum-v1")))


def test_a_run_resumes_in_its_own_folder_to_its_original_total(finished, capsys):
    moved = shutil.copytree(finished, Path("elsewhere/run"))
    cut_back(moved, 512)
    assert main(["train", "--resume", str(moved), "--verbose", "0"]) == 0
    assert "warning" not in capsys.readouterr().err
    for model in ("Pendulum-v1", "best_model"):
        assert_same(*(load(run / model).get_parameters() for run in (moved, finished)))
    for log in ("0.monitor.csv", "progress.csv"):
        assert log_rows(moved / log) == log_rows(finished / log)
    assert main(["train", "--resume", str(moved)]) == 0
    assert "has finished already" in capsys.readouterr().out
    assert list(Path("logs/ppo").iterdir()) == [finished]


@pytest.mark.parametrize("steps", [0, 256, 1024])
def test_a_run_killed_before_its_first_evaluation_or_checkpoint_or_at_its_very_end_resumes(finished, steps):
    expected = load(finished / "Pendulum-v1", "Pendulum-v1")
    cut_back(finished, steps)
    assert main(["train", "--resume", str(finished), "--verbose", "0"]) == 0
    resumed = load(finished / "Pendulum-v1", "Pendulum-v1")
    assert_same([weights(resumed), vars(resumed.env.obs_rms)], [weights(expected), vars(expected.env.obs_rms)])
    assert len(log_rows(finished / "0.monitor.csv")) == 2


def test_each_checkpoint_plays_with_its_own_statistics_and_needs_no_other_file(finished, capsys):
    alone = Path(shutil.copy(finished / "rl_model_256_steps.zip", "alone.zip"))
    assert round(load(alone, "Pendulum-v1").env.obs_rms.count) == 256 + 2
    (finished / "Pendulum-v1/vecnormalize.pkl").unlink()
    played = scores(finished, capsys, "--load-checkpoint", "256", "--seed", "3")
    assert played["mean_reward"] == evaluate(load(alone), "Pendulum-v1", 3, seed=3).mean_reward
    assert scores(finished, capsys, "--load-best")["timesteps"] in (400, 800)
    assert main(["eval", str(finished), "--load-checkpoint", "7"]) == 2
    assert "Its models are: Pendulum-v1.zip, best_model.zip" in capsys.readouterr().err
    shutil.rmtree(finished / "Pendulum-v1")
    assert main(["eval", str(finished)]) == 2


def test_a_zip_cut_in_half_is_named_and_the_last_good_one_is_used(finished, capsys):
    expected = weights(load(finished / "Pendulum-v1"))
    for name in ("Pendulum-v1.zip", "rl_model_1024_steps.zip"):
        os.truncate(finished / name, (finished / name).stat().st_size // 2)
    assert main(["eval", str(finished)]) == 2
    assert "truncated or damaged" in capsys.readouterr().err
    assert main(["train", "--resume", str(finished), "--verbose", "0"]) == 0
    assert "rl_model_1024_steps.zip is truncated or damaged" in capsys.readouterr().err
    assert_same(weights(load(finished / "Pendulum-v1")), expected)
    assert list(Path("logs/ppo").iterdir()) == [finished]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 2048", "n_timesteps was 1024 and is now 2048"),
        ("-params gamma:0.5", "gamma was 0.9 and is now 0.5"),
        ("--env CartPole-v1", "env was 'Pendulum-v1' and is now 'CartPole-v1'"),
        ("--algo a2c --seed 5", "algo was 'ppo' and is now 'a2c'; seed was 0 and is now 5"),
        ("", "n_steps was 64 and is now 32"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference_and_left_untouched(finished, flags, message, capsys):
    cut_back(finished, 512)
    if not flags:
        config = finished / "Pendulum-v1/config.yml"
        config.write_text(config.read_text().replace("n_steps: 64", "n_steps: 32"))
    before = {path: path.read_bytes() for path in finished.glob("[!.]*.*")}
    assert main(["train", "--resume", str(finished), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in finished.glob("[!.]*.*")} == before


def test_the_starting_command_may_be_repeated_with_resume(finished):
    cut_back(finished, 512)
    assert train(f"{PENDULUM} -n 1024 --algo ppo --num-threads 1 --resume {finished}") == finished
    assert load(finished / "Pendulum-v1").num_timesteps == 1024


def test_flags_choose_how_many_checkpoints_stay_and_whether_to_evaluate():
    run = train(f"{PENDULUM} -n 1024 --save-freq 128 --keep-checkpoints 2 --eval-freq -1")
    assert {path.stem for path in run.glob("*.zip")} == {"Pendulum-v1", "rl_model_896_steps", "rl_model_1024_steps"}


def test_a_run_survives_sigkill():
    soak = Path(__file__).parents[1] / "benchmarks" / "soak.py"
    result = subprocess.run([sys.executable, soak, "--kills", "4"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
