"""Envs on other ranks, against the same envs in this process."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor

from sb3_ext import GAC, PPO, CheckpointCallback, EvalCallback, make_vec_env, resume
from sb3_ext.core.errors import RankError, WorkerError
from sb3_ext.envs import RemoteVecEnv, serve_envs
from tests.envs import Fragile, NoiseEnv, box
from tests.helpers import assert_same, log_rows, weights
from tests.ranks import on_ranks

SMALL = {"learning_starts": 20, "batch_size": 8, "buffer_size": 500, "seed": 0}


class Placed(NoiseEnv):
    def __init__(self):
        super().__init__(spaces.Dict(a=box(2), b=spaces.Discrete(3)))

    def where(self, add=0):
        return int(os.environ.get("RANK", 0)) + add


def exercise(vec_env_cls):
    env = make_vec_env(Placed, 5, seed=3, vec_env_cls=vec_env_cls)
    history = [env.reset(), env.reset_infos, env.has_attr("time_limit"), env.has_attr("nothing"), env.env_is_wrapped(Monitor)]
    env.env_method("set_wrapper_attr", "time_limit", 3, indices=[4, 0])
    env.set_attr("note", "a", 2)
    history += [env.get_attr("time_limit", [4, 1, 0]), env.get_attr("note", 2)]
    for actions in np.random.default_rng(0).uniform(-1, 1, (12, 5, 2)).astype(np.float32):
        *step, infos = env.step(actions)
        history += [step, [{key: value for key, value in info.items() if key != "episode"} for info in infos]]
    with pytest.raises(AttributeError):
        env.get_attr("nothing")
    places = env.env_method("where", add=10)
    env.close()
    return history, places


def exercise_on_rank(rank):
    serve_envs()
    PPO("MlpPolicy", make_vec_env(NoiseEnv, vec_env_cls=RemoteVecEnv), n_steps=64, distributed=True).learn(1)  # Alone.
    return exercise(RemoteVecEnv)


def test_it_gives_what_a_dummy_vec_env_gives(tmp_path):
    history, places = on_ranks(3, tmp_path, exercise_on_rank).checked()[0]
    assert_same(history, exercise(None)[0])
    assert places == [11, 11, 11, 12, 12]


def train(vec_env_cls, folder, checkpoint=None):
    build = partial(make_vec_env, "Pendulum-v1", env_kwargs={"max_episode_steps": 9}, vec_env_cls=vec_env_cls)
    evaluation = EvalCallback(build(1), eval_freq=15, n_eval_episodes=2, verbose=0)
    callbacks, env = (
        [CheckpointCallback(20, folder, save_replay_buffer=True), evaluation],
        build(3, monitor_dir=folder, normalize=True),
    )
    if checkpoint is not None:
        return weights(resume(f"{folder}/{checkpoint}", env, callbacks)), evaluation.last_mean_reward
    model = GAC("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **SMALL).learn(120, callbacks)
    stock = sb3.SAC("MlpPolicy", build(2), policy_kwargs={"net_arch": [8]}, **SMALL).learn(30)
    return weights(model), evaluation.last_mean_reward, weights(stock)


def train_on_rank(rank, *arguments):
    serve_envs()
    return train(RemoteVecEnv, "remote", *arguments)


def test_any_algorithm_learns_and_evaluates_on_them_and_resumes_exactly_on_another_number(tmp_path):
    expected = train(None, str(tmp_path / "local"))
    assert_same(on_ranks(3, tmp_path, train_on_rank).checked()[0], expected)
    resumed = on_ranks(2, tmp_path, train_on_rank, "rl_model_60_steps.zip").checked()
    assert_same(resumed[0], expected[:2])
    assert resumed.warnings[0] == []
    local, remote = (
        sorted(row["r"] for path in tmp_path.glob(f"{name}/*.csv") for row in log_rows(path)) for name in ("local", "remote")
    )
    assert (remote, len(remote)) == (local, 12)


def fail_on_rank(rank, is_killed):
    serve_envs()
    env = make_vec_env(
        partial(Fragile, 30, partial(signal.raise_signal, signal.SIGKILL) if is_killed else None), vec_env_cls=RemoteVecEnv
    )
    GAC("MlpPolicy", env, **SMALL).learn(100, CheckpointCallback(20, "run", save_replay_buffer=True))


@pytest.mark.parametrize(
    ("is_killed", "error", "message", "steps"),
    [(False, WorkerError, "FloatingPointError: the integrator failed", [20, 29]), (True, RankError, "rank has died", [20])],
)
def test_a_failure_on_an_observer_is_named_and_leaves_a_checkpoint(is_killed, error, message, steps, tmp_path):
    raised, observer = on_ranks(2, tmp_path, fail_on_rank, is_killed)
    assert (type(raised), observer) == (error, -signal.SIGKILL if is_killed else None)
    assert message in str(raised)
    assert sorted(int(each.name.split("_")[2]) for each in tmp_path.glob("run/*.zip")) == steps


def test_without_other_ranks_it_says_how_to_start():
    with pytest.raises(ValueError, match="Start this with torchrun"):
        make_vec_env("CartPole-v1", vec_env_cls=RemoteVecEnv)
