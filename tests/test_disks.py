"""Disks fill up, folders are renamed, and saves are cut short. The run goes on, and leaves nothing useless behind."""

import errno
import os
import resource
import shutil
import signal
import stat
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure

from sb3_ext import A2C, DQN, CheckpointCallback, EvalCallback, load, make_vec_env, resume
from sb3_ext.cli import main
from sb3_ext.persistence import checkpoint_folder
from tests.helpers import OnStep, assert_same, disk_is_full, log_rows, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

SHORT = "--algo a2c --env CartPole-v1 -n 200 --seed 0 --save-freq 50 --eval-freq 60 --eval-episodes 1 -params n_envs:1"


@contextmanager
def file_size_limit():
    """Lends a function that makes the system refuse to write past so many bytes of any file, or lifts that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, before if size is None else (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("size", [0, 150])
def test_a_full_disk_loses_no_row_and_no_step(size):
    def run(folder, limits):
        model = A2C("MlpPolicy", make_vec_env("CartPole-v1", monitor_dir=folder), seed=0)
        model.set_logger(configure(folder, ["csv", "json", "log", "tensorboard"]))
        evaluating = EvalCallback("CartPole-v1", eval_freq=70, log_path=folder, best_model_save_path=folder, verbose=0)
        filling = OnStep(lambda callback: limit(limits[callback.n_calls]) if callback.n_calls in limits else None)
        model.learn(400, [filling, CheckpointCallback(50, folder), evaluating], log_interval=2).logger.close()
        return model

    with file_size_limit() as limit:
        expected = run("roomy", {})
        with pytest.warns(UserWarning) as caught:
            model = run("full", {12: size, 300: None})
    assert_same(weights(model), weights(expected))
    for name in ("progress.csv", "0.monitor.csv"):
        assert log_rows(Path("full", name)) == log_rows(Path("roomy", name))
        assert sum(f"{name} could not be written" in str(each.message) for each in caught) == 1
    assert len(Path("full/progress.json").read_text().splitlines()) == len(log_rows(Path("roomy/progress.csv")))
    assert load("full/rl_model_400_steps").num_timesteps == 400


def test_a_console_on_a_full_disk_does_not_end_the_command(monkeypatch):
    class Full:
        write = flush = disk_is_full

    monkeypatch.setattr("sys.stdout", Full())
    monkeypatch.setattr("sys.stderr", Full())
    assert main(["train", *SHORT.split()]) == 0


def small_dqn():
    return DQN("MlpPolicy", "CartPole-v1", learning_starts=99, buffer_size=200_000, seed=0)


def saver(folder="run"):
    return CheckpointCallback(20, folder, save_replay_buffer=True, save_vecnormalize=True)


def test_a_buffer_whose_zip_was_never_written_is_removed_when_the_run_goes_on():
    small_dqn().learn(40, saver())
    Path("run/rl_model_40_steps.zip").unlink()
    Path("run/rl_model_40_steps.zip.standby").touch()
    others = [Path("run/rl_model_best_replay_buffer_90_steps.pkl"), Path("run/replay_buffer.pkl")]
    for path in others:
        path.touch()
    resume("run", "CartPole-v1", [saver(), OnStep(lambda _: False)])
    assert sorted(Path("run").glob("*.*[ply]")) == sorted(
        [*others, Path("run/rl_model_20_steps.zip"), Path("run/rl_model_replay_buffer_20_steps.pkl")]
    )
    assert len(list(Path("run/rl_model_replay_blocks").iterdir())) == 2


def test_a_buffer_whose_zip_does_not_fit_is_removed_at_once(monkeypatch):
    monkeypatch.setattr(checkpoint_folder, "save_model", lambda *_, **__: disk_is_full())
    with pytest.warns(UserWarning, match="No checkpoint was saved"):
        small_dqn().learn(20, saver())
    assert [path for path in Path("run").rglob("*") if path.is_file() and path.suffix != ".lock"] == []


class Renaming(BaseCallback):
    """Moves the run's folder at one step, and then lets a new run take its name."""

    is_on = True

    def _on_step(self):
        if self.n_calls == 70 and self.is_on:
            Path("logs/a2c/CartPole-v1_1").rename("baseline")
            Path("logs/a2c/CartPole-v1_1").mkdir()
        return True


def test_a_run_follows_its_folder_when_that_is_renamed(capsys, monkeypatch):
    assert main(["train", *SHORT.split(), "callback:tests.test_disks.Renaming", "--log-interval", "1"]) == 0
    printed = capsys.readouterr()
    assert "was renamed, so the run goes on in" in printed.err
    assert f"Saved {Path('baseline').absolute()}" in printed.out
    assert list(Path("logs/a2c/CartPole-v1_1").iterdir()) == []
    assert scores(Path("baseline"), capsys)["timesteps"] == 200

    expected = weights(load("baseline/CartPole-v1")), log_rows(Path("baseline/progress.csv"))
    for name in ("CartPole-v1.zip", "rl_model_200_steps.zip", "rl_model_150_steps.zip"):
        Path("baseline", name).unlink()
    assert main(["train", "--resume", "baseline", "--verbose", "0"]) == 0
    assert capsys.readouterr().err == ""
    assert_same(weights(load("baseline/CartPole-v1")), expected[0])
    assert log_rows(Path("baseline/progress.csv")) == expected[1]


def test_a_folder_that_was_removed_is_made_again_with_a_warning():
    removing = OnStep(lambda callback: shutil.rmtree("run") if callback.n_calls == 7 else None)
    with pytest.warns(UserWarning, match="run was removed"):
        A2C("MlpPolicy", "CartPole-v1").learn(10, [CheckpointCallback(5, "run"), removing])
    assert load("run/rl_model_10_steps").num_timesteps == 10


@pytest.mark.parametrize(("refuses", "number"), [(stat.S_ISDIR, errno.EACCES), (lambda _: True, errno.EINVAL)])
def test_a_file_system_that_refuses_fsync_is_trained_on(refuses, number, monkeypatch, capsys):
    def fsync(descriptor):
        if refuses(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    assert (train(SHORT) / "rl_model_100_steps.zip").exists()
    assert capsys.readouterr().err == ""


def test_logs_on_another_drive_do_not_stop_checkpoints(monkeypatch):
    def relpath(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    model = A2C("MlpPolicy", "CartPole-v1", seed=0)
    model.set_logger(configure("logs", ["csv"]))
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", relpath)
        model.learn(20, CheckpointCallback(10, "run"), log_interval=1)
    expected = log_rows(Path("logs/progress.csv"))
    resume("run/rl_model_10_steps.zip", "CartPole-v1", CheckpointCallback(10, "run"))
    assert log_rows(Path("logs/progress.csv")) == expected


def test_the_folder_of_a_run_that_cannot_be_built_is_removed_after_its_files_are_closed(monkeypatch):
    open_files, rmtree = [], shutil.rmtree

    def remove(path, **kwargs):
        open_files.append([file.path for file in psutil.Process().open_files() if str(Path(path).resolve()) in file.path])
        rmtree(path, **kwargs)

    monkeypatch.setattr(shutil, "rmtree", remove)
    assert main(["train", "--algo", "ppo", "--env", "CartPole-v1", "-params", "use_sde:true"]) == 2
    assert (open_files, list(Path("logs/ppo").iterdir())) == ([[]], [])
