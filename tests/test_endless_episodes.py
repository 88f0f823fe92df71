"""Playing always ends, and a stop signal interrupts an evaluation."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import StopTrainingOnNoModelImprovement
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import (
    A2C,
    DQN,
    CheckpointCallback,
    DualA2C,
    EvalCallback,
    cross_play,
    evaluate,
    load,
    make_vec_env,
    record,
    resume,
)
from sb3_ext.cli import main
from sb3_ext.evaluation import scoring as evaluation
from tests.envs import CLOCK_AGENTS, Clock
from tests.helpers import assert_same, log_rows, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401

ENDLESS = 10**9


@pytest.fixture
def short_cap(monkeypatch):
    monkeypatch.setattr(evaluation, "DEFAULT_STEP_CAP", 30)


def test_an_endless_episode_is_cut_at_the_stated_cap_with_a_warning():
    with pytest.warns(UserWarning, match=r"cut off after 10,000 steps.*time limit.*max_episode_steps"):
        result = evaluate(A2C("MlpPolicy", Clock()), Clock(ENDLESS), 1)
    assert (result.episode_lengths, result.episode_rewards) == ([10_000], [10_000.0])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_longer_time_limit_of_the_envs_own_is_kept(short_cap):
    result = evaluate(A2C("MlpPolicy", Clock()), gym.wrappers.TimeLimit(Clock(ENDLESS), 45), 2)
    assert result.episode_lengths == [45, 45]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("lengths", [(ENDLESS,), (ENDLESS, 3), (9, 3, ENDLESS), (7, 8)])
def test_each_env_plays_its_share_under_a_cap_of_the_users(lengths):
    def build_env():
        return DummyVecEnv([lambda length=length: Clock(length, terminates=True) for length in lengths])

    model = DualA2C("MlpPolicy", Clock(), agents=CLOCK_AGENTS)
    expected = sorted(min(length, 7) for length in lengths for _ in range(3))
    result = evaluate(model, build_env(), 3 * len(lengths), max_episode_steps=7)
    assert sorted(result.episode_lengths) == sorted(result.episode_rewards) == expected
    assert result.episode_agent_rewards == [{"a": 2.0 * length, "b": 3.0 * length} for length in result.episode_lengths]

    episodes = record(model, build_env(), 3 * len(lengths), max_episode_steps=7)
    assert sorted((len(each.acts), each.terminal) for each in episodes) == sorted(
        (min(length, 7), length <= 7) for length in lengths for _ in range(3)
    )
    assert all(each.obs[:, 0].tolist() == list(range(len(each.acts) + 1)) for each in episodes)


def test_a_cut_episode_has_its_raw_return():
    env = make_vec_env(lambda: Clock(ENDLESS), wrapper_class=lambda env: gym.wrappers.TransformReward(env, lambda _: 0.0))
    assert evaluate(A2C("MlpPolicy", Clock()), env, 1, max_episode_steps=6).episode_rewards == [6.0]


def test_the_callback_and_cross_play_take_the_cap():
    callback = EvalCallback(lambda: Clock(ENDLESS), eval_freq=5, max_episode_steps=4, verbose=0)
    model = DualA2C("MlpPolicy", Clock(), agents=CLOCK_AGENTS).learn(5, callback)
    assert callback.last_evaluation.episode_lengths == [4] * 5
    assert cross_play("a", [model], [model], lambda: Clock(ENDLESS), 2, max_episode_steps=3)[0][0].episode_lengths == [3, 3]


@pytest.mark.parametrize("cap", [0, -1, 2.5, "9"])
def test_a_bad_cap_is_refused(cap):
    with pytest.raises(ValueError, match="max_episode_steps must be a whole number"):
        EvalCallback(Clock, max_episode_steps=cap)


def test_every_command_ends_on_an_env_without_a_time_limit(short_cap, capsys):
    run = train("--env CliffWalking-v1 -n 64 --seed 0 --eval-freq 64 --eval-episodes 1 -params n_envs:1 n_steps:64")
    assert "cut off after 30 steps" in capsys.readouterr().err
    assert np.load(run / "evaluations.npz")["ep_lengths"].tolist() == [[30]]
    assert main(["record", str(run), "-o", "walk.npz", "--episodes", "2", "--max-episode-steps", "12"]) == 0
    assert "2 episodes, 24 steps" in capsys.readouterr().out
    assert main(["eval", str(run), "--json", "--episodes", "1", "--max-episode-steps", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_reward"] in (-1, -100)
    assert main(["enjoy", str(run), "--no-render"]) == 0
    assert "cut off after 30 steps" in capsys.readouterr().err


def test_tuning_takes_the_cap(capsys):
    flags = (
        "--env CliffWalking-v1 -n 32 --n-trials 1 --n-evaluations 1 --n-final-seeds 1 --max-episode-steps 3 --no-optim-plots"
    )
    assert main(["tune", "--algo", "a2c", *flags.split(), "--eval-episodes", "1", "--verbose", "0"]) == 0
    score = float(capsys.readouterr().out.partition(", with ")[2].partition(". Train")[0])
    assert -300 <= score <= -3


class Interrupting(gym.Wrapper):
    """Sends its process SIGTERM at one step, and must not be stepped much further."""

    def __init__(self, env, at_step):
        super().__init__(env)
        self.at_step, self.n_steps = at_step, 0

    def step(self, action):
        self.n_steps += 1
        assert self.at_step is None or self.n_steps <= self.at_step, "The evaluation went on after the signal."
        if self.n_steps == self.at_step:
            signal.raise_signal(signal.SIGTERM)
        return super().step(action)


OFF_POLICY = {"learning_starts": 20, "buffer_size": 500, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
MODELS = {
    "on-policy": lambda env: A2C("MlpPolicy", env, n_steps=32, seed=0),
    "off-policy": lambda env: DQN("MlpPolicy", env, seed=0, train_freq=8, prioritized_replay=True, **OFF_POLICY),
    "stock": lambda env: sb3.DQN("MlpPolicy", env, seed=0, train_freq=8, **OFF_POLICY),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("evaluation_number", [0, 2, 5])
def test_a_signal_interrupts_an_evaluation_and_the_run_resumes_exactly(kind, evaluation_number, tmp_path):
    def surroundings(folder, at_step=None):
        eval_env = Interrupting(gym.make("MountainCar-v0", max_episode_steps=10), at_step)
        steering = StopTrainingOnNoModelImprovement(99)
        evaluating = EvalCallback(eval_env, None, steering, 1, 21, folder, folder, verbose=0)
        saver = CheckpointCallback(None, folder, save_replay_buffer=True)
        env = make_vec_env("MountainCar-v0", monitor_dir=str(folder), env_kwargs={"max_episode_steps": 13})
        return env, [saver, evaluating]

    def start(folder, at_step=None):
        env, callbacks = surroundings(folder, at_step)
        model = MODELS[kind](env)
        model.set_logger(configure(str(folder), ["csv"]))
        return model.learn(128, callbacks, log_interval=1), callbacks

    unbroken, unbroken_callbacks = start(tmp_path / "unbroken")
    assert sorted(path.suffix for path in (tmp_path / "unbroken").glob("rl_model*") if path.suffix != ".pkl") == [".zip"]

    stopped, callbacks = start(tmp_path / "broken", 10 * evaluation_number + 4)
    assert (callbacks[0].stop_signal, stopped.num_timesteps) == (signal.SIGTERM, 21 * (evaluation_number + 1))
    rollout = 32 if kind == "on-policy" else 8
    saved_steps = (stopped.num_timesteps - 1) // rollout * rollout
    assert [path.name for path in (tmp_path / "broken").glob("rl_model*.zip*")] == [f"rl_model_{saved_steps}_steps.zip"]

    env, callbacks = surroundings(tmp_path / "broken")
    assert_same(weights(resume(tmp_path / "broken", env, callbacks)), weights(unbroken))
    assert callbacks[1].callback.no_improvement_evals == unbroken_callbacks[1].callback.no_improvement_evals
    assert_same(*(dict(np.load(tmp_path / name / "evaluations.npz")) for name in ("broken", "unbroken")))
    assert_same(*(weights(load(tmp_path / name / "best_model")) for name in ("broken", "unbroken")))
    for log in ("progress.csv", "0.monitor.csv"):
        assert log_rows(tmp_path / "broken" / log) == log_rows(tmp_path / "unbroken" / log)


def test_sigterm_stops_a_command_in_an_endless_evaluation():
    flags = f"--env CliffWalking-v1 -n 256 --seed 0 --eval-freq 100 --max-episode-steps {ENDLESS} -params n_envs:1 n_steps:64"
    run = Path("logs/ppo/CliffWalking-v1_1")
    with subprocess.Popen([sys.executable, "-m", "sb3_ext", "train", *flags.split()], stdout=subprocess.DEVNULL) as process:
        try:
            while not list(run.glob("*.zip.standby")):
                assert process.poll() is None
                time.sleep(0.02)
            os.kill(process.pid, signal.SIGTERM)
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert [path.name for path in run.glob("rl_model*")] == ["rl_model_64_steps.zip"]
