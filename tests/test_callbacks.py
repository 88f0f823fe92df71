"""Our callbacks, on our models and on those of SB3 and sb3-contrib."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.logger import configure

from sb3_ext import (
    A2C,
    CheckpointCallback,
    DualA2C,
    EpisodeStatsCallback,
    EvalCallback,
    PhaseTimerCallback,
    evaluate,
    load,
    make_vec_env,
    resume,
)
from sb3_ext.callbacks import checkpoint, timer
from sb3_ext.training.callback_tree import needs_scores
from tests.envs import CLOCK_AGENTS, Clock
from tests.helpers import OnStep, Rows, assert_same, log_rows, weights

MODELS = {
    "ours": lambda env: A2C("MlpPolicy", env, seed=0),
    "ours on torch": lambda env: A2C("MlpPolicy", env, seed=0, backend="torch"),
    "dqn": lambda env: sb3.DQN("MlpPolicy", env, seed=0, learning_starts=20, buffer_size=200, exploration_final_eps=0.5),
    "recurrent": lambda env: sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy", env, n_steps=20, n_epochs=1, seed=0, policy_kwargs={"lstm_hidden_size": 8}
    ),
}


def steps_saved(folder):
    return sorted(int(path.name.split("_")[-2]) for path in folder.glob("*_steps.zip"))


@pytest.mark.parametrize("name", MODELS)
def test_our_callbacks_never_change_training_and_keep_the_best_model_with_its_statistics(name, tmp_path):
    def build():
        return MODELS[name](make_vec_env("CartPole-v1", 2, normalize=True))

    expected, model = weights(build().learn(160)), build()
    evaluation = EvalCallback("CartPole-v1", eval_freq=13, deterministic=False, best_model_save_path=tmp_path, verbose=0)
    callbacks = [PhaseTimerCallback(), CheckpointCallback(20, tmp_path), evaluation, EpisodeStatsCallback(["r"])]
    assert not needs_scores(stock.CallbackList(callbacks))
    assert_same(weights(model.learn(160, callbacks)), expected)
    best = evaluate(load(tmp_path / "best_model"), "CartPole-v1", 5, seed=evaluation.seed, deterministic=False)
    assert best.mean_reward == evaluation.best_mean_reward
    assert steps_saved(tmp_path) == [40, 80, 120, 160]


def test_a_subclass_that_overrides_a_hook_is_given_every_local():
    class Mine(EvalCallback):
        def _on_step(self):
            return True

    assert needs_scores(stock.EveryNTimesteps(5, Mine("CartPole-v1")))


def test_masked_and_gradient_free_models_are_evaluated_and_saved(tmp_path):
    def masked():
        return InvalidActionEnvDiscrete(dim=5, n_invalid_actions=4, ep_length=10)

    evaluation = EvalCallback(masked, eval_freq=16, verbose=0)
    model = sb3_contrib.MaskablePPO("MlpPolicy", masked(), n_steps=16, batch_size=16)
    model.learn(32, [evaluation, CheckpointCallback(16, tmp_path / "masked")])
    assert evaluation.best_mean_reward == 10  # Only the right action is allowed.
    assert_same(weights(sb3_contrib.MaskablePPO.load(tmp_path / "masked/rl_model_32_steps")), weights(model))
    assert type(load(tmp_path / "masked/rl_model_32_steps")) is sb3_contrib.MaskablePPO

    callbacks = [EvalCallback(Clock, eval_freq=5, verbose=0), CheckpointCallback(10, tmp_path), PhaseTimerCallback()]
    sb3_contrib.ARS("LinearPolicy", Clock(), n_delta=1).learn(20, callbacks)
    assert (callbacks[0].best_mean_reward, steps_saved(tmp_path)) == (5, [10, 20])


def test_evaluation_logs_agents_success_and_keys_and_fires_sb3s_events(tmp_path):
    def eval_env():
        return Clock(fault=lambda step, result: result["info"].update(floor=step, rooms={step, 0}))

    model = DualA2C("MlpPolicy", Clock(), agents=CLOCK_AGENTS)
    log = Rows(model)
    stop = stock.StopTrainingOnNoModelImprovement(1)
    evaluation = EvalCallback(eval_env(), None, stop, 2, 10, tmp_path, episode_keys=["floor", "rooms"], verbose=0)
    assert model.learn(1000, evaluation).num_timesteps == 30
    assert {key.removeprefix("eval/"): value for key, value in log.rows[0].items() if key.startswith("eval/")} == {
        "mean_reward": 5,
        "median_reward": 5,
        "min_reward": 5,
        "mean_ep_length": 5,
        "success_rate": 1,
        "a/mean_reward": 10,
        "b/mean_reward": 15,
        "floor/mean": 7.5,
        "floor/std": 2.5,
        "floor/max": 10,
        "rooms/count": 3,
        "rooms/union": "[0, 5, 10]",
    }
    history = {"timesteps": [10, 20, 30], "results": [[5, 5]] * 3, "ep_lengths": [[5, 5]] * 3, "successes": [[1, 1]] * 3}
    assert_same(dict(np.load(tmp_path / "evaluations.npz")), history)
    assert model.learn(1000, EvalCallback(Clock, stock.StopTrainingOnRewardThreshold(5), eval_freq=7)).num_timesteps == 7


def test_evaluating_on_the_training_env_is_refused():
    model = A2C("MlpPolicy", env := Clock())
    for same in (model.env, env):
        with pytest.raises(ValueError, match="eval_env is the training env"):
            model.learn(5, EvalCallback(same))


def test_a_resumed_evaluation_keeps_a_better_model_that_came_after_the_checkpoint(tmp_path):
    def evaluation(length, n_eval_episodes=1):
        return EvalCallback(Clock(length), None, None, n_eval_episodes, 5, tmp_path, tmp_path, verbose=0)

    state = evaluation(9).state_dict()
    A2C("MlpPolicy", Clock()).learn(5, evaluation(9))
    before, worse = (tmp_path / "best_model.zip").read_bytes(), evaluation(3)
    worse.load_state_dict(state)
    A2C("MlpPolicy", Clock()).learn(5, worse)
    assert (tmp_path / "best_model.zip").read_bytes() == before
    with pytest.raises(ValueError, match="n_eval_episodes was 1 and is now 2"):
        evaluation(3, 2).load_state_dict(state)


def test_checkpoints_wait_for_the_update_and_only_the_runs_own_are_deleted(tmp_path):
    (tmp_path / "rl_model_1_steps.zip").write_text("another run's")
    (tmp_path / ".rl_model_2_steps.zip.abcd.partial").touch()
    with pytest.warns(UserWarning, match="checkpoints of another run"):
        A2C("MlpPolicy", make_vec_env(Clock, normalize=True)).learn(
            40, CheckpointCallback(7, tmp_path, save_vecnormalize=True, keep_last=3)
        )
    assert steps_saved(tmp_path) == [1, 30, 35, 40]
    assert len([path for path in tmp_path.iterdir() if path.suffix != ".lock"]) == 7
    assert load(tmp_path / "rl_model_30_steps")._n_updates == 6


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def pass_time(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(("seconds_per_save", "expected"), [(0, [15, 30, 45, 60]), (0.5, [15, 40, 60])])
def test_timed_checkpoints_are_spread_out_when_saving_is_slow(seconds_per_save, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "time", clock := FakeClock())
    monkeypatch.setattr(checkpoint, "loop_state", lambda model: clock.pass_time(seconds_per_save))
    A2C("MlpPolicy", Clock(fault=lambda *_: clock.pass_time(1))).learn(60, CheckpointCallback(None, tmp_path, save_seconds=12))
    assert steps_saved(tmp_path) == expected


def test_under_an_event_a_checkpoint_is_saved_at_once_as_in_sb3(tmp_path):
    A2C("MlpPolicy", Clock()).learn(20, stock.EveryNTimesteps(7, CheckpointCallback(1, tmp_path)))
    assert steps_saved(tmp_path) == [7, 14]


@pytest.mark.parametrize("name", ["ours", "dqn"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_stops(number, name, tmp_path):
    handler = signal.getsignal(number)

    def callbacks(step):
        sender = OnStep(lambda callback: callback.n_calls != step or os.kill(os.getpid(), number))
        return [sender, CheckpointCallback(None, tmp_path, save_replay_buffer=True)]

    model = MODELS[name](gym.make("CartPole-v1")).learn(100, first := callbacks(38))
    assert (first[1].stop_signal, model.num_timesteps, steps_saved(tmp_path)) == (number, 41, [40])
    assert signal.getsignal(number) == handler
    resumed = resume(tmp_path, "CartPole-v1", callbacks(None))
    assert_same(weights(resumed), weights(MODELS[name](gym.make("CartPole-v1")).learn(100)))


def test_every_checkpoint_callback_of_a_run_hears_a_signal(tmp_path):
    savers = [CheckpointCallback(None, tmp_path / name) for name in ("a", "b")]
    A2C("MlpPolicy", Clock()).learn(100, [*savers, OnStep(lambda _: signal.raise_signal(signal.SIGTERM))])
    assert [saver.stop_signal for saver in savers] == [signal.SIGTERM] * 2
    assert steps_saved(tmp_path / "a") == steps_saved(tmp_path / "b") == [5]


def test_workers_outlive_a_signal_to_the_whole_job_and_not_their_parent(tmp_path):
    script = """
import os, signal, sys
from stable_baselines3.common.vec_env import SubprocVecEnv
from sb3_ext import A2C, CheckpointCallback, EvalCallback, make_vec_env
env, eval_env = (make_vec_env("CartPole-v1", vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}) for _ in "ab")
from tests.helpers import OnStep
stop = OnStep(lambda _: os.killpg(0, signal.SIGTERM))
callbacks = [stop, EvalCallback(eval_env, eval_freq=3), CheckpointCallback(None, sys.argv[1])]
A2C("MlpPolicy", env).learn(100, callbacks)
"""
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, start_new_session=True, check=True, timeout=200)
    assert steps_saved(tmp_path) == [5]


def test_ctrl_c_works_a_second_time_and_after_training_has_raised(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.

    def press_twice(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        A2C("MlpPolicy", Clock()).learn(10, [CheckpointCallback(None, tmp_path), OnStep(press_twice)])
    with pytest.raises(ZeroDivisionError):
        A2C("MlpPolicy", Clock()).learn(10, [CheckpointCallback(None, tmp_path), OnStep(lambda _: 1 / 0)])
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_checkpoints_work_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=A2C("MlpPolicy", Clock()).learn, args=(10, CheckpointCallback(5, tmp_path)))
    thread.start()
    thread.join()
    assert steps_saved(tmp_path) == [5, 10]


@pytest.mark.parametrize("evaluation_class", [EvalCallback, stock.EvalCallback])
@pytest.mark.parametrize("cls", [A2C, sb3.A2C])
def test_each_second_is_charged_to_its_own_phase(cls, evaluation_class, tmp_path, monkeypatch):
    monkeypatch.setattr(timer, "time", clock := FakeClock())
    monkeypatch.setattr(checkpoint, "loop_state", lambda model: clock.pass_time(10_000))
    model = cls("MlpPolicy", Clock(fault=lambda *_: clock.pass_time(1)), device="cpu")
    monkeypatch.setattr(cls, "train", lambda self: clock.pass_time(100))
    eval_env = make_vec_env(lambda: Clock(fault=lambda *_: clock.pass_time(0.01)))
    evaluation, log = evaluation_class(eval_env, n_eval_episodes=1, eval_freq=7, verbose=0), Rows(model)
    model.learn(20, [evaluation, CheckpointCallback(15, tmp_path), phases := PhaseTimerCallback()], log_interval=1)
    n_saves = 4 if evaluation_class is EvalCallback else 2  # Ours has a standby checkpoint before each evaluation.
    assert phases.seconds == pytest.approx({"sample": 20, "train": 400, "eval": 0.1, "save": 10_000 * n_saves})
    assert log.rows[-1]["time/train_seconds"] == pytest.approx(300)


@pytest.mark.parametrize("build", [A2C, lambda *args: sb3.SAC(*args, buffer_size=100)])
def test_episode_statistics_cover_numbers_sets_and_step_means(build, tmp_path):
    def report(step, result):
        result["info"].update(floor=np.int64(-step), force=step, rooms=[(step % 10, "a,\n=b")])

    model = build("MlpPolicy", Clock(fault=report))
    model.set_logger(configure(str(tmp_path), ["stdout", "csv", "tensorboard"]))
    with pytest.warns(UserWarning, match="without 'flor' in its info"):
        model.learn(20, EpisodeStatsCallback(["floor", "rooms", "r", "flor"], step_keys=["force"], window=2), log_interval=1)
    row = {key.removeprefix("rollout/"): value for key, value in log_rows(tmp_path / "progress.csv")[-1].items()}
    numbers = {"floor/mean": -17.5, "floor/std": 2.5, "floor/max": -5, "force/mean": 15.5, "r/max": 5, "rooms/count": 2}
    assert {key: float(row[key]) for key in numbers} == numbers
    assert row["rooms/union"] == repr([(0, "a,\n=b"), (5, "a,\n=b")])


@pytest.mark.parametrize(
    "build",
    [
        lambda: CheckpointCallback(0),
        lambda: CheckpointCallback(save_seconds=-1),
        lambda: CheckpointCallback(keep_last=0),
        lambda: EvalCallback("CartPole-v1", n_eval_episodes=0),
        lambda: EpisodeStatsCallback(),
        lambda: EpisodeStatsCallback(["a"], step_keys=["a"]),
    ],
)
def test_bad_arguments_are_refused_at_once(build):
    with pytest.raises(ValueError, match=r"must be|at least one key"):
        build()
