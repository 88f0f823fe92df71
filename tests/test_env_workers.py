"""The pool of env workers, with SB3's DummyVecEnv as its oracle."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_ext import SAC, CheckpointCallback, DualPPO, load, make_vec_env, resume
from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.envs.single_env import wrapped
from sb3_ext.envs.vec.sharded import divide_envs
from sb3_ext.envs.vec.stepping import Steps
from sb3_ext.envs.workers import messages, pool
from sb3_ext.system import child_process, framing, spinning
from sb3_ext.system.child_process import TIMEOUT_VARIABLE
from tests.envs import NoiseEnv, Shifts, box
from tests.helpers import OnStep, assert_same, log_rows, weights
from tests.worker_envs import Probe, Reporting

ZEROS = np.zeros((2, 1), np.float32)


def probes(deed=None, n_envs=2, n_workers=2):
    env = make_vec_env(partial(Probe, deed, os.getpid()), n_envs, seed=0, n_workers=n_workers, wrapper_class=Reporting)
    env.reset()
    return env


def is_gone(pid, seconds=10):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def without_clock(infos):
    return [{**info, "episode": {**info["episode"], "t": 0}} if "episode" in info else info for info in infos]


MIXED = spaces.Dict(image=spaces.Box(0, 255, (3, 5, 1), np.uint8), count=spaces.Discrete(9), vector=box(3))


@pytest.mark.parametrize(
    ("build", "n_workers"),
    [
        (partial(NoiseEnv, MIXED, spaces.MultiDiscrete([2, 3]), info={"depth": np.float32(0.1), "row": np.arange(3)}), 3),
        (partial(NoiseEnv, spaces.Tuple([box(2), spaces.MultiBinary(3)])), 2),
        (Shifts, 2),
        ("CartPole-v1", 2),
    ],
)
def test_every_step_and_monitor_row_equals_those_of_sb3s_dummy_vec_env(build, n_workers, tmp_path):
    expected = make_vec_env(build, 5, seed=3, monitor_dir=tmp_path / "dummy", vec_env_cls=DummyVecEnv)
    with closing(make_vec_env(build, 5, seed=3, monitor_dir=tmp_path / "pool", n_workers=n_workers)) as env:
        assert (env.observation_space, env.action_space) == (expected.observation_space, expected.action_space)
        history, expected_history = [env.reset()], [expected.reset()]
        for _ in range(60):
            actions = np.array([expected.action_space.sample() for _ in range(5)])
            for each, steps in ((env, history), (expected, expected_history)):
                *arrays, infos = each.step(actions)
                steps.append((arrays, [array.dtype for array in arrays[1:]], without_clock(infos), list(each.reset_infos)))
    assert_same(history, expected_history)  # At the end, so that a later step cannot have changed an earlier one.
    for name in (f"{index}.monitor.csv" for index in range(5)):
        assert log_rows(tmp_path / "pool" / name) == log_rows(tmp_path / "dummy" / name) != []


def test_attributes_methods_options_and_actions_reach_the_right_envs():
    with closing(probes(n_envs=5, n_workers=3)) as env:
        pids = env.env_method("pid")
        assert pids[:2] == [os.getpid()] * 2 and pids[2] == pids[3] and len(set(pids)) == 3
        for index in range(5):
            env.env_method("set_wrapper_attr", "level", index, indices=index)
        assert env.get_attr("level", [4, 0, -2, 4]) == [4, 0, 3, 4]
        assert env.env_method("scaled", 10, offset=1, indices=[3, 1]) == [31, 11]
        env.set_attr("rule", lambda: 5, indices=[1, 4])
        assert env.env_method("rule", indices=[1, 4]) == [5, 5]
        assert env.has_attr("level") and not env.has_attr("rule")
        with pytest.raises(AttributeError, match="'rule'"):
            env.get_attr("rule")
        assert env.env_is_wrapped(Monitor) == [True] * 5 and env.env_is_wrapped(AtariWrapper, 1) == [False]

        with pytest.raises(TypeError):  # Here first, before the workers' answers are read.
            env.env_method("scaled")
        with pytest.raises(WorkerError, match=r"(?s)Traceback.*factor"):
            env.env_method("scaled", indices=[2, 4])
        with pytest.raises(InputError, match=r"cannot be sent.*lock"):
            env.set_attr("guard", threading.Lock())
        env.set_options([{"start": index} for index in range(5)])
        env.reset()
        assert [info["options"] for info in env.reset_infos] == [{"start": index} for index in range(5)]
        actions = np.linspace(-1, 1, 5)[:, None]
        sent = np.array([info["action"] for info in env.step(actions)[3]])
        assert sent.dtype == np.float64 and (sent == actions).all()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):  # As a scheduler sends them to a whole job.
            os.kill(pids[-1], number)
        helper = env.env_method("start_helper", indices=4)[0]
    assert all(map(is_gone, [*pids[2:], helper]))
    with pytest.raises(WorkerError, match="have ended"):
        env.reset()


@pytest.mark.parametrize(
    ("env_id", "wrapper"),
    [("PongNoFrameskip-v4", AtariWrapper), ("HalfCheetah-v5", TimeFeatureWrapper), ("sb3_ext/ScratchAssist-v0", Monitor)],
)
def test_a_worker_does_without_torch_even_with_sb3s_wrappers(env_id, wrapper):
    wrap = partial(wrapped, wrappers=[wrapper, Reporting])
    with closing(make_vec_env(env_id, 2, seed=0, n_workers=2, wrapper_class=wrap)) as env:
        env.reset()
        env.step(np.array([env.action_space.sample()] * 2))
        assert not {"torch", "numba"} & env.env_method("modules", indices=1)[0]


def test_a_worker_has_the_ids_of_a_script_and_the_rest_of_sb3_when_an_env_needs_it():
    class Local(Probe):
        def algorithms(self):
            from sb3_contrib import TQC
            from stable_baselines3 import PPO
            from stable_baselines3.common.type_aliases import GymStepReturn, TrainFreq

            return PPO, TQC, TrainFreq, GymStepReturn

    gym.register("LocalProbe-v0", Local, max_episode_steps=1, kwargs={"level": 4})
    try:
        with closing(make_vec_env(lambda: gym.make("LocalProbe-v0"), 2, n_workers=2)) as env:
            env.reset()
            assert env.step(ZEROS)[2].all() and env.get_attr("level") == [4, 4]
            own, theirs = env.env_method("algorithms")
            assert own == theirs
    finally:
        del gym.registry["LocalProbe-v0"]


def test_a_class_that_travels_by_value_keeps_its_own_state_on_each_side(monkeypatch):
    class Task:
        made = 0

    class Tasked(Probe):
        def new_task(self, _=None):
            Task.made += 1
            return Task(), Task.made

    class Unpicklable(Probe):
        counter = multiprocessing.Value("i")

    monkeypatch.setitem(gym.registry, "Unrelated-v0", EnvSpec("Unrelated-v0", Unpicklable))
    with closing(make_vec_env(Tasked, 2, n_workers=2)) as env:
        Task.made = 7
        made = [env.env_method("new_task", Task, indices=1)[0] for _ in range(2)]
    assert [(type(task), count) for task, count in made] == [(Task, 1), (Task, 2)] and Task.made == 7


def test_the_pool_goes_on_after_an_interrupt_at_any_read_or_write(monkeypatch):
    class Interrupting:
        """Stands in for `os`, and raises just before or just after one of its calls."""

        def __init__(self, moment):
            self.countdown = moment

        def __getattr__(self, name):
            def call(*args):
                self.tick()
                result = getattr(os, name)(*args)
                self.tick()
                return result

            return call

        def tick(self):
            self.countdown -= 1
            if self.countdown == 0:
                raise KeyboardInterrupt

    with closing(probes(n_envs=3, n_workers=3)) as env:
        for moment in range(1, 13):
            monkeypatch.setattr(framing, "os", Interrupting(moment))
            with pytest.raises(KeyboardInterrupt):
                env.step(np.zeros((3, 1)))
            assert [info["action"][0] for info in env.step(np.full((3, 1), moment))[3]] == [moment] * 3
        env.step_async(np.zeros((3, 1)))
        assert env.get_attr("level") == [0, 0, 0]
        with pytest.raises(RuntimeError, match="no call between"):
            env.step_wait()


def test_a_stopped_worker_times_out_in_any_call(monkeypatch):
    with closing(probes()) as env:
        env._workers[1]._chosen_timeout = 0.25
        monkeypatch.setattr(child_process, "_SECONDS_TO_DIE", 0)
        os.kill(env.env_method("pid")[1], signal.SIGSTOP)
        with pytest.raises(WorkerError, match="has not answered"):
            env.has_attr("level")


def test_a_fork_of_the_trainer_does_not_keep_workers_from_closing():
    env = probes()
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    fork.start()
    env.close()
    fork.kill()
    fork.join()
    assert env._workers[1]._process.returncode == 0


def test_stock_sb3_learns_the_same_weights_on_a_pool():
    def trained(n_workers):
        with closing(make_vec_env("Pendulum-v1", 3, n_workers=n_workers)) as env:
            return weights(sb3.A2C("MlpPolicy", env, seed=0).learn(60))

    assert_same(trained(1), trained(2))


@pytest.mark.parametrize(
    "build",
    [
        lambda env: DualPPO(
            "MlpPolicy",
            env,
            agents={"a": {"obs": ":", "action": "0:1"}, "b": {"obs": ":", "action": "1:3"}},
            n_steps=16,
            batch_size=24,
            n_epochs=2,
            seed=0,
        ),
        lambda env: SAC(
            "MlpPolicy", env, learning_starts=30, batch_size=8, buffer_size=600, policy_kwargs={"net_arch": [8]}, seed=0
        ),
    ],
    ids=["DualPPO", "SAC"],
)
def test_a_run_resumes_exactly_with_other_numbers_of_workers(build, tmp_path, recwarn):
    def env(folder, n_workers):
        return closing(make_vec_env("Hopper-v5", 3, monitor_dir=tmp_path / folder, normalize=True, n_workers=n_workers))

    def callbacks(folder, last_step=10**9):
        saving = CheckpointCallback(16, tmp_path / folder, save_replay_buffer=True)
        return [saving, OnStep(lambda callback: callback.num_timesteps < last_step)]

    with env("whole", 1) as whole:
        expected = build(whole).learn(384, callbacks("whole"))
    with env("cut", 2) as first:
        build(first).learn(384, callbacks("cut", 110))
    for checkpoint, n_workers, last_step in ((96, 1, 210), (192, 2, 10**9)):
        with env("cut", n_workers) as later:
            model = resume(tmp_path / "cut" / f"rl_model_{checkpoint}_steps", later, callbacks("cut", last_step))
    assert_same(weights(model), weights(expected))
    assert log_rows(tmp_path / "cut" / "2.monitor.csv") == log_rows(tmp_path / "whole" / "2.monitor.csv") != []
    assert not [each for each in recwarn if "sb3_ext" in each.filename]


@pytest.mark.parametrize(
    ("deed", "kind", "message"),
    [
        ("raise", WorkerError, r"(?s)Traceback.*worker_envs.py.*the solver broke"),
        ("exit", WorkerError, "The worker of env 1 has died with exit code 7"),
        ("hang", WorkerError, f"has not answered for 1 s.*{TIMEOUT_VARIABLE}"),
        ("lock", InputError, r"^The env's info\['handle'\] cannot be .* plain data.$"),
        ("unpicklable", InputError, r"^The env's info\['handle'\] cannot be .*belongs to the simulator.* plain data.$"),
    ],
)
def test_a_failing_worker_stops_the_step_with_its_cause(deed, kind, message, monkeypatch, capfd):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1" if deed == "hang" else "inf")
    with closing(probes(deed)) as env:
        pid = env.env_method("pid")[1]
        with pytest.raises(kind, match=message):
            env.step(ZEROS)
    assert is_gone(pid)
    assert ("in hang" in capfd.readouterr().err) == (deed == "hang")


def test_an_env_that_cannot_be_built_in_a_worker_leaves_no_process():
    before = psutil.Process().children()
    with pytest.raises(WorkerError, match="no licence"):
        probes("build")
    assert psutil.Process().children() == before


def test_a_worker_that_is_killed_in_training_leaves_a_whole_checkpoint(tmp_path):
    def kill(callback):
        if callback.num_timesteps == 40:
            os.kill(callback.locals["infos"][1]["pid"], signal.SIGKILL)

    with closing(probes()) as env, pytest.raises(WorkerError, match="exit code -9"):
        model = SAC("MlpPolicy", env, learning_starts=10, batch_size=4, buffer_size=100, policy_kwargs={"net_arch": [8]})
        model.learn(100, [CheckpointCallback(1000, tmp_path), OnStep(kill)])
    assert_same(weights(load(tmp_path / "rl_model_40_steps")), weights(model))


@pytest.mark.parametrize(
    ("deed", "message"),
    [("global", "global generator.*np_random"), ("global build", "global generator"), ("warn", "the floor is wet")],
)
def test_a_workers_warnings_arrive_here(deed, message):
    with pytest.warns(Warning, match=message), closing(probes(deed)) as env:
        env.step(ZEROS)


TRAINER = """
import sys, time
from sb3_ext.system.child_process import ChildProcess
program = "from tests.worker_envs import Probe; import os; env = Probe(); print(os.getpid(), env.start_helper()); env.hang()"
child = ChildProcess("It", [sys.executable, "-c", program])
time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a stuck worker cannot notice")
def test_a_stuck_worker_and_its_own_children_die_with_a_killed_trainer():
    root = Path(__file__).parents[1]
    with subprocess.Popen([sys.executable, "-c", TRAINER], stdout=subprocess.PIPE, cwd=root) as trainer:
        pids = trainer.stdout.readline().split()
        trainer.kill()
    assert len(pids) == 2 and all(is_gone(int(pid)) for pid in pids)


@pytest.mark.parametrize("n_cores", [1, 2])
def test_workers_wait_awake_only_between_quick_steps_on_spare_cores(n_cores, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: n_cores)
    monkeypatch.setattr(pool, "_LONGEST_PAUSE_AWAKE", 1e9)
    in_steps, in_updates = set(), set()

    class Noting(SAC):
        def update(self, batch):
            in_updates.add(env._shared.is_step_near)
            return super().update(batch)

    with closing(probes()) as env:
        model = Noting("MlpPolicy", env, learning_starts=4, batch_size=4, buffer_size=50, policy_kwargs={"net_arch": [8]})
        model.learn(20, OnStep(lambda _: in_steps.add(env._shared.is_step_near)))
        assert in_steps == {n_cores == 2} and in_updates == {False}
        monkeypatch.setattr(pool, "_LONGEST_PAUSE_AWAKE", 0.0)
        env.step(ZEROS)
        assert not env._shared.is_step_near


def test_a_spin_is_short_and_pauses_once_another_process_wants_the_core(monkeypatch):
    class Clock:
        now, tick = 0.0, 1e-5

        def perf_counter(self):
            self.now += self.tick
            return self.now

    clock, looks, spinner = Clock(), [], spinning.Spinner()
    monkeypatch.setattr(spinning, "time", clock)

    def count_looks(tick):
        clock.tick = tick
        looks.clear()
        spinner.spin_until(lambda: looks.append(1))
        return len(looks)

    assert count_looks(1e-5) == pytest.approx(200, abs=1)
    assert [count_looks(4e-3), count_looks(1e-5)] == [1, 0]
    n_spins = sum(count_looks(4e-3) for _ in range(2500))  # Ten seconds on a busy core.
    assert 20 <= n_spins <= 30
    clock.now += 1
    assert count_looks(1e-5) > 100


def assert_identical(copy, value):
    assert type(copy) is type(value)
    if isinstance(value, dict):
        assert [(key, type(key)) for key in copy] == [(key, type(key)) for key in value]
        for key in value:
            assert_identical(copy[key], value[key])
    else:
        np.testing.assert_array_equal(copy, value, strict=True)
        assert not isinstance(copy, np.ndarray) or copy.flags.writeable


def test_a_steps_messages_keep_values_types_and_shapes():
    rng = np.random.default_rng(0)
    values = [None, True, 2**70, float("nan"), "text", b"bytes", [1, 2], {np.int64(1): 2}, OrderedDict(a=1), {}]
    for dtype in (bool, np.uint8, np.int32, np.int64, np.float16, np.float32, np.float64, np.complex64, "U3", object):
        array = np.clip(rng.normal(size=(4, 6)) * 50, 0, None).astype(dtype)
        values += [array, array.T, array[::2, 1], array[:0], array[0, 0], np.array(array[0, 0], dtype)]
        for actions in (array, array.T, list(array)):
            request = messages.dump_actions(actions)
            assert not messages.is_pickle(request)
            assert_identical(messages.load_actions(request), actions)
    for _ in range(200):
        first, second, third = (values[index] for index in rng.integers(len(values), size=3))
        info = {"a": first, "inner": {"b": second}, "c": third}
        answer = messages.dump_steps(Steps([0.5], [True], [info], [OrderedDict(info)]))
        rewards, dones, (copy,), (reset_copy,) = messages.load_steps(answer)
        assert not messages.is_pickle(answer) and (rewards, dones) == ([0.5], [True])
        assert_identical(copy, info)
        assert_identical(reset_copy, OrderedDict(info))


def test_large_messages_and_an_info_that_refers_to_itself_arrive_whole():
    large = np.random.default_rng(0).normal(size=100_000)
    with closing(probes("loop")) as env:
        env.env_method("set_wrapper_attr", "level", large)
        assert_same(env.get_attr("level"), [large, large])
        info = env.step(ZEROS)[3][1]
    assert info["itself"] is info


def test_envs_are_divided_evenly_and_in_order():
    for n_envs in range(1, 20):
        for n_shards in range(1, 20):
            runs = [range(n_envs)[own] for own in divide_envs(n_envs, n_shards)]
            lengths = list(map(len, runs))
            assert [index for run in runs for index in run] == list(range(n_envs))
            assert len(runs) == min(n_envs, n_shards) and max(lengths) == lengths[0] <= min(lengths) + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_workers": 0}, "from 1 up, not 0"),
        ({"n_workers": 1.5}, "whole number"),
        ({"n_workers": 2, "vec_env_cls": SubprocVecEnv}, "Leave out one"),
        ({"n_workers": 2, "env_kwargs": {"level": threading.Lock()}}, "cannot be sent.*inside the env"),
    ],
)
def test_bad_arguments_are_refused_with_the_cure(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_vec_env(Probe, 2, **arguments)


def test_one_worker_or_one_env_starts_no_process():
    assert isinstance(make_vec_env(Probe, 2, n_workers=1), DummyVecEnv)
    assert isinstance(make_vec_env(Probe, 1, n_workers=8), DummyVecEnv)
