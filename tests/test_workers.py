"""A3C's worker processes. Each test that starts some pays several seconds for their imports."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from sb3_ext import CheckpointCallback, EpisodeStatsCallback, EvalCallback, load, make_vec_env, resume
from tests.envs import Clock, Fragile
from tests.helpers import OnStep, Rows, log_rows, weights
from tests.test_options import cloned, small


class Signed(Clock):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "pid": os.getpid(), "luck": self.np_random.random()}


def test_two_workers_train_shared_weights_while_callbacks_logs_and_checkpoints_stay_in_the_parent(tmp_path):
    def env():
        return make_vec_env(partial(Signed, 12), monitor_dir=tmp_path)

    def note(callback):
        seen.append((callback.locals["infos"][0], weights(callback.model.policy).sum()))
        return len({info["pid"] for info, _ in seen}) < 3 or callback.num_timesteps < 600

    model, seen = cloned(env=env(), n_workers=2), []
    model.learn(10**6, [CheckpointCallback(120, tmp_path), OnStep(note)])
    assert not multiprocessing.active_children()
    assert {info["pid"] for info, _ in seen[:36]} == {os.getpid()} and len({info["luck"] for info, _ in seen}) == len(seen)
    episodes = np.array([total for _, total in seen[36 : len(seen) // 12 * 12]]).reshape(-1, 12)
    assert (episodes == episodes[:, :1]).all() and len(set(episodes[:, 0])) > 10  # The parent's copy changes between episodes.
    assert len(log_rows(tmp_path / "0.monitor.csv")) == model.num_timesteps // 12

    saved = load(tmp_path / "rl_model_480_steps")
    counts = {state["step"].item() for state in saved.policy.optimizer.state.values()}
    assert saved._n_updates == 37 and min(counts) >= 35 and max(counts) <= 39  # Two may be under way, or have collided.
    stop = OnStep(lambda callback: callback.num_timesteps < 504)
    resumed = resume(tmp_path / "rl_model_480_steps", env(), [CheckpointCallback(120, tmp_path), stop])
    assert resumed._n_updates == 38 and len(log_rows(tmp_path / "0.monitor.csv")) == 504 // 12
    assert min(state["step"] for state in resumed.policy.optimizer.state.values()) > min(counts)


class Chores(Clock):
    """It pays for the option "three" alone, and has a subprocess until it is closed."""

    def __init__(self):
        super().__init__(12)
        self.helper = subprocess.Popen(["sleep", "60"])

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        return obs, float(action[0] == 1), *ends, {"t": self.t, "helper": self.helper.pid}

    def close(self):
        self.helper.terminate()
        self.helper.wait()


def test_workers_learn_until_the_total_and_close_their_envs():
    model, helpers = small(Chores, n_workers=2, n_steps=3, gamma=0.5, learning_rate=0.01, stats_window_size=10), set()
    log, evaluation = Rows(model), EvalCallback(Clock, n_eval_episodes=1, eval_freq=500, verbose=0)
    note = OnStep(lambda callback: helpers.add(callback.locals["infos"][0]["helper"]))
    model.learn(1500, [evaluation, EpisodeStatsCallback(step_keys="t"), note], log_interval=1).env.close()
    assert 1500 <= model.num_timesteps < 1512 and evaluation.n_calls == model.num_timesteps
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 10  # As workers played it. At random it is 4.5.
    assert {row["rollout/t/mean"] for row in log.rows if "rollout/t/mean" in row} == {6.5}
    assert helpers and not any(map(psutil.pid_exists, helpers))


@pytest.mark.parametrize(
    ("crash", "message"),
    [
        (None, r'(?s)worker \d failed.*envs\.py", line.*the integrator failed'),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"worker \d has died with exit code -9"),
    ],
    ids=["raises", "dies"],
)
def test_a_failed_worker_stops_the_run_with_its_cause_and_a_checkpoint(crash, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        (model := small(partial(Fragile, 33, crash), n_workers=2)).learn(10**6, CheckpointCallback(None, tmp_path))
    assert not multiprocessing.active_children()
    assert model.num_timesteps >= 30
    assert np.array_equal(weights(load(tmp_path / f"rl_model_{model.num_timesteps}_steps")), weights(model))


SCRIPT = """
import sys
from stable_baselines3.common.callbacks import ConvertCallback
from sb3_ext import CheckpointCallback, OptionA3C

announce = ConvertCallback(lambda locals_, _: locals_["self"].num_timesteps > 1 or not print(flush=True))
OptionA3C("MlpPolicy", "CartPole-v1", n_workers=2).learn(10**9, [CheckpointCallback(None, sys.argv[1]), announce])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_ctrl_c_or_the_death_of_the_parent(number, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, cwd=Path(__file__).parents[1]) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # A terminal signals the whole group.
        process.stdout.read()  # It ends only when every process that holds it has.
    assert len(children) >= 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, timeout=1)[1])
    assert (process.returncode, any(tmp_path.glob("*.zip"))) == ((0, True) if number == signal.SIGINT else (-9, False))


def test_an_env_that_workers_cannot_build_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"env factory cannot be pickled.*n_workers above 1"):
        small(lambda: Clock(fault=lock.locked), n_workers=2)
    with pytest.raises(ValueError, match="cannot copy a live env"):
        small(Clock(), n_workers=2)
