"""A resumed run is the unbroken run, bit for bit, or says why not."""

import os
import random
import shutil
import threading
from copy import deepcopy

import filelock
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common import env_util
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ext import (
    A2C,
    PPO,
    CheckpointCallback,
    DualA2C,
    EpisodeStatsCallback,
    EvalCallback,
    load,
    make_vec_env,
    resume,
)
from sb3_ext.envs import recorder
from tests.envs import Clock, Shifts, TwoRobots, box
from tests.helpers import OnStep, assert_same, disk_is_full, log_rows, weights
from tests.simulators import skip_if_unavailable
from tests.test_model_files import rewrite_manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Homemade(gym.Env):
    """It cannot be pickled, and it draws from `source`, which only a seeded reset renews."""

    observation_space, action_space = box(1, bound=np.inf), box(1)

    def __init__(self, source):
        self.source, self.lock, self.n_episodes = source, threading.Lock(), 0

    def draw(self):
        if self.source == "counter":
            self.number = (self.number * 1103515245 + 12345) % 2**31
            return self.number / 2**31
        return (np.random if self.source == "global" else self.parts["generators"][0]).random()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.number = seed
            self.parts = {"generators": [{"python": random.Random}.get(self.source, np.random.RandomState)(seed)]}
        self.n_episodes += 1
        self.t, self.position = 0, self.draw()
        return np.array([self.position], np.float32), {}

    def step(self, action):
        self.t += 1
        self.position += float(action[0]) + self.draw()
        # The episode count is in no observation, and matters only at an episode's end.
        return np.array([self.position], np.float32), self.n_episodes * (self.t == 11), False, self.t == 11, {}


class Curriculum(gym.Wrapper):
    """State of a kind that must be declared."""

    def __init__(self, env):
        super().__init__(env)
        self.history = []

    def reset(self, **kwargs):
        self.history = [*self.history[-2:], self.np_random.random()]
        return super().reset(**kwargs)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + sum(self.history), *rest

    def state_dict(self):
        return {"history": list(self.history)}

    def load_state_dict(self, state):
        self.history = state["history"]


def assert_resumes_exactly(tmp_path, build_env, build_model, total=192, every=64, **options):
    """From every checkpoint, and again from one that a resumed run wrote."""

    def saver(folder):
        return CheckpointCallback(every // model.n_envs, tmp_path / folder, **options)

    model = build_model(build_env())
    model.learn(total, saver("first"))
    paths = [tmp_path / "first" / f"rl_model_{steps}_steps.zip" for steps in range(every, total, every)]
    for index, path in enumerate([*paths, tmp_path / "0" / paths[-1].name]):
        set_random_seed(99)
        resumed = resume(path, build_env(), saver(str(index)))
        assert resumed.num_timesteps == model.num_timesteps
        assert_same(resumed.get_parameters(), model.get_parameters())
        assert_same(resumed._last_obs, model._last_obs)
        resumed.env.close()
    model.env.close()


def small(cls, policy="MlpPolicy", **kwargs):
    return lambda env: cls(
        policy, env, LinearSchedule(1e-3, 0, 1), seed=0, device="cpu", **deepcopy({"n_steps": 16, **kwargs})
    )


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("env_id", "cls", "policy"),
    [
        ("CartPole-v1", A2C, "MlpPolicy"),
        ("Acrobot-v1", A2C, "MlpPolicy"),
        ("FrozenLake-v1", A2C, "MlpPolicy"),
        ("Hopper-v5", A2C, "MlpPolicy"),
        ("Ant-v5", A2C, "MlpPolicy"),
        ("FetchPickAndPlace-v4", A2C, "MultiInputPolicy"),
        ("dm_control/cartpole-swingup-v0", A2C, "MultiInputPolicy"),
        ("mpe2/simple_speaker_listener_v4", DualA2C, "MlpPolicy"),
        ("mamujoco/Hopper-3x1", DualA2C, "MlpPolicy"),
        (Shifts, DualA2C, "MlpPolicy"),
        (lambda: Shifts(action_spaces={"late": box(2)}), DualA2C, "MlpPolicy"),
        (lambda: Homemade("python"), A2C, "MlpPolicy"),
        (lambda: Homemade("numpy"), A2C, "MlpPolicy"),
        (lambda: Homemade("counter"), A2C, "MlpPolicy"),
        (lambda: Curriculum(TwoRobots()), DualA2C, "MlpPolicy"),
    ],
)
def test_envs_come_back_in_mid_episode(env_id, cls, policy, tmp_path):
    skip_if_unavailable(env_id)
    normalize = env_id != "FrozenLake-v1"
    assert_resumes_exactly(tmp_path, lambda: make_vec_env(env_id, 2, normalize=normalize), small(cls, policy))


@pytest.mark.parametrize("env_id", ["Hopper-v5", "mpe2/simple_speaker_listener_v4"])
def test_envs_in_subprocesses_come_back(env_id, tmp_path):
    agents = {"a": {"obs": ":", "action": "0:1"}, "b": {"obs": ":", "action": "1:"}} if env_id == "Hopper-v5" else None

    def build_env():
        return make_vec_env(env_id, 2, normalize=True, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})

    assert_resumes_exactly(tmp_path, build_env, small(DualA2C, agents=agents))


@pytest.mark.parametrize(
    "build_env",
    [
        lambda: gym.make("Pendulum-v1"),
        lambda: VecFrameStack(VecNormalize(env_util.make_vec_env("CartPole-v1", 2)), 3),
        lambda: VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2)),
    ],
)
def test_sb3s_own_env_stack_comes_back(build_env, backend, tmp_path):
    assert_resumes_exactly(tmp_path, build_env, small(PPO, batch_size=16, n_epochs=2, backend=backend))


OFF_POLICY = {"learning_starts": 80, "buffer_size": 500, "batch_size": 8, "n_steps": 1, "policy_kwargs": {"net_arch": [8]}}


@pytest.mark.parametrize(
    ("env_id", "build_model"),
    [
        ("Pendulum-v1", small(A2C, use_sde=True)),
        ("Pendulum-v1", small(A2C, policy_kwargs={"layer_norm": True, "optimizer_class": RMSpropTFLike})),
        ("Pendulum-v1", small(DualA2C, use_sde=True, sde_sample_freq=5, agents={"a": {"obs": ":", "action": ":"}})),
        ("Pendulum-v1", small(sb3.PPO, batch_size=16, n_epochs=1)),
        ("Pendulum-v1", small(sb3_contrib.TRPO, batch_size=16)),
        ("CartPole-v1", small(sb3_contrib.RecurrentPPO, "MlpLstmPolicy", n_epochs=1, policy_kwargs={"lstm_hidden_size": 8})),
        ("CartPole-v1", small(sb3.DQN, **OFF_POLICY)),
        ("Pendulum-v1", small(sb3.SAC, use_sde=True, **OFF_POLICY)),
        ("Pendulum-v1", small(sb3.TD3, action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)), **OFF_POLICY)),
    ],
)
def test_noise_memory_and_replay_buffers_come_back_also_for_stock_models(env_id, build_model, tmp_path):
    assert_resumes_exactly(tmp_path, lambda: make_vec_env(env_id, 2, normalize=True), build_model, save_replay_buffer=True)


class Counter(stock.BaseCallback):
    """A user's callback with no `state_dict`, whose count steers training."""

    def __init__(self, label="steps"):
        super().__init__()
        self.label, self.rollouts, self.file = label, 0, threading.Lock()

    def _on_rollout_start(self):
        self.rollouts += 1

    def _on_step(self):
        self.locals["rewards"] += self.rollouts
        self.logger.record_mean("own/mean", self.n_calls)
        return True


class Meddler(stock.BaseCallback):
    """Changes the model, the env and its own argument as a run goes on."""

    def __init__(self, bonus=0.01):
        super().__init__()
        self.bonus = bonus

    def _on_rollout_start(self):
        self.model.ent_coef += self.bonus
        self.bonus *= 2

    def _on_step(self):
        if self.n_calls == 15:
            self.model.lr_schedule = lambda _: 0.01
            self.training_env.training = False
            self.training_env.set_attr("n_episodes", 50)
        return True


class CountingEval(EvalCallback):
    def _on_step(self):
        self.count = getattr(self, "count", 0) + 1
        return super()._on_step()


class WithTensors(OnStep):
    def __init__(self):
        super().__init__(lambda callback: callback.network.bias.data.add_(1))
        self.network = th.nn.LayerNorm(1)

    def state_dict(self):
        return self.network.state_dict()

    def load_state_dict(self, state):
        self.network.load_state_dict(state)


def test_what_callbacks_change_on_the_way_comes_back(tmp_path):
    def build_env():
        return VecNormalize(DummyVecEnv([lambda: Homemade("python")]))

    def callbacks(*more):
        return [Meddler(), CountingEval(Homemade("python"), eval_freq=99), WithTensors(), *more]

    expected = small(A2C)(build_env()).learn(64, unbroken := callbacks())
    small(A2C)(build_env()).learn(64, callbacks(CheckpointCallback(16, tmp_path)))
    again = callbacks(CheckpointCallback(None, tmp_path))
    assert_same(weights(resume(tmp_path / "rl_model_16_steps.zip", build_env(), again)), weights(expected))
    assert again[1].count == 64
    assert_same(again[2].state_dict(), unbroken[2].state_dict())


def test_state_that_is_not_plain_data_is_named_and_the_rest_is_saved(tmp_path):
    class Odd(WithTensors):
        def state_dict(self):
            return {"lock": threading.Lock()}

    with pytest.warns(UserWarning, match=r"state_dict\(\) of Odd is not plain data"):
        small(A2C)("Pendulum-v1").learn(16, [Odd(), CheckpointCallback(16, tmp_path)])
    assert load(tmp_path / "rl_model_16_steps").num_timesteps == 16
    with pytest.raises(TypeError, match="config must hold only"):
        CheckpointCallback(config={"out": tmp_path})


def test_a_checkpoint_that_was_copied_away_leaves_the_originals_logs_alone(tmp_path):
    model = small(A2C)("Pendulum-v1")
    model.set_logger(configure(str(tmp_path / "logs"), ["csv"]))
    model.learn(64, CheckpointCallback(16, tmp_path / "checkpoints"), log_interval=1)
    before = (tmp_path / "logs/progress.csv").read_bytes()
    (branch := tmp_path / "branch").mkdir()
    shutil.copy(tmp_path / "checkpoints/rl_model_32_steps.zip", branch)
    finish(branch)
    assert (tmp_path / "logs/progress.csv").read_bytes() == before
    assert log_rows(branch / "progress.csv") == log_rows(tmp_path / "logs/progress.csv")


def test_a_log_that_has_gone_does_not_stop_checkpoints(tmp_path):
    model = small(A2C)("Pendulum-v1")
    model.set_logger(configure(str(tmp_path / "logs"), ["csv"]))
    shutil.rmtree(tmp_path / "logs")
    model.learn(16, CheckpointCallback(16, tmp_path))
    assert load(tmp_path / "rl_model_16_steps").num_timesteps == 16


def test_a_damaged_replay_buffer_is_named_and_the_checkpoint_before_is_used(tmp_path):
    model = small(sb3.DQN, **OFF_POLICY)("CartPole-v1").learn(128, CheckpointCallback(100, tmp_path, save_replay_buffer=True))
    os.truncate(tmp_path / "rl_model_replay_buffer_128_steps.pkl", 500)
    with pytest.warns(UserWarning, match=r"rl_model_replay_buffer_128_steps\.pkl is truncated or damaged"):
        assert_same(weights(finish(tmp_path, "CartPole-v1")), weights(model))


def test_a_change_to_any_argument_of_the_env_is_seen(tmp_path):
    small(A2C)(gym.make("FrozenLake-v1", desc=["SF", "FG"])).learn(16, CheckpointCallback(16, tmp_path))
    with pytest.raises(ValueError, match=r"arguments was .*'SF', 'FG'.* and is now .*'SH', 'FG'"):
        finish(tmp_path, gym.make("FrozenLake-v1", desc=["SH", "FG"]))


def test_a_folder_that_another_process_trains_in_is_refused(run):
    with filelock.FileLock(run[0] / ".rl_model.lock"):
        with pytest.raises(ValueError, match="Another process is training"):
            finish(run[0])
        with pytest.raises(ValueError, match="Another process is training"):
            small(A2C)("Pendulum-v1").learn(16, CheckpointCallback(16, run[0]))


def logged_run(folder):
    return make_vec_env("CartPole-v1", 2, monitor_dir=str(folder), normalize=True), [
        Counter(),
        EpisodeStatsCallback(["r"]),
        stock.CallbackList([CheckpointCallback(80, folder / "checkpoints"), Counter()]),
        EvalCallback("CartPole-v1", eval_freq=50, n_eval_episodes=2, log_path=folder, best_model_save_path=folder, verbose=0),
        stock.LogEveryNTimesteps(170),
    ]


def test_callbacks_and_logs_go_on_with_no_row_lost_or_repeated(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    for folder, more in ((unbroken, []), (broken, [OnStep(lambda callback: 1 / (430 - callback.num_timesteps))])):
        env, callbacks = logged_run(folder)
        model = small(A2C)(env)
        model.set_logger(configure(str(folder), ["csv", "json", "tensorboard"]))
        try:
            model.learn(640, [*callbacks, *more], log_interval=3)
        except ZeroDivisionError:
            assert folder == broken
        model.logger.close()
    logged_run(broken)  # An attempt that dies before it resumes must not cost the logs.
    with pytest.warns(UserWarning, match="The run had OnStep"):
        resume(broken / "checkpoints", *logged_run(broken)).logger.close()

    for name in ("0.monitor.csv", "1.monitor.csv", "progress.csv"):
        assert log_rows(broken / name) == log_rows(unbroken / name) != []
    assert len((broken / "progress.json").read_text().splitlines()) == len(log_rows(unbroken / "progress.csv"))
    assert_same(*(dict(np.load(folder / "evaluations.npz")) for folder in (broken, unbroken)))
    assert_same(*(weights(load(folder / "best_model")) for folder in (broken, unbroken)))
    boards = [EventAccumulator(str(folder)).Reload().Scalars("rollout/ep_rew_mean") for folder in (broken, unbroken)]
    assert_same(*([(event.step, event.value) for event in board] for board in boards))


def test_a_new_run_still_overwrites_old_monitor_files(tmp_path):
    for steps in (20, 10):
        A2C("MlpPolicy", make_vec_env(Clock, monitor_dir=str(tmp_path))).learn(steps)
    assert log_rows(tmp_path / "0.monitor.csv") == [{"r": "5.0", "l": "5"}] * 2


@pytest.fixture
def run(tmp_path):
    """A folder with the checkpoints at 64 and 128 steps of a run of 192, and that run's final weights."""
    model = small(A2C)(make_vec_env("Pendulum-v1", 2, normalize=True)).learn(192, CheckpointCallback(32, tmp_path))
    (tmp_path / "rl_model_192_steps.zip").unlink()
    return tmp_path, weights(model)


def finish(folder, env="Pendulum-v1", **kwargs):
    return resume(folder, env, CheckpointCallback(None, folder / "more"), **kwargs)


def test_an_id_is_enough_and_a_finished_run_is_left_as_it_is(run):
    assert_same(weights(finish(run[0])), run[1])
    assert_same(weights(finish(run[0] / "more")), run[1])


def test_a_damaged_checkpoint_is_named_and_the_last_good_one_is_used(run):
    os.truncate(run[0] / "rl_model_128_steps.zip", 5000)
    with pytest.warns(UserWarning, match=r"rl_model_128_steps\.zip is truncated or damaged"):
        assert_same(weights(finish(run[0])), run[1])
    os.truncate(run[0] / "rl_model_64_steps.zip", 0)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match=r"Every checkpoint .* is damaged"):
        finish(run[0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: "MountainCarContinuous-v0", "id was 'Pendulum-v1' and is now 'MountainCarContinuous-v0'"),
        (lambda: make_vec_env("Pendulum-v1", 3), "n_envs was 2 and is now 3"),
        (lambda: make_vec_env("Pendulum-v1", 2, env_kwargs={"g": 3.0}), r"arguments was \{\} and is now \{'g': 3.0\}"),
        (lambda: make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 9}), "time limit was 200 and is now 9"),
        (lambda: make_vec_env("Pendulum-v1", 2, wrapper_class=Curriculum), r"wrappers was .* and is now \['Curriculum'"),
        (lambda: make_vec_env("Pendulum-v1", 2, normalize={"gamma": 0.5}), "normalize's gamma was 0.99 and is now 0.5"),
        (lambda: VecFrameStack(make_vec_env("Pendulum-v1", 2, normalize=True), 2), "VecEnv wrappers was"),
    ],
)
def test_a_changed_env_is_refused_with_the_difference(run, env, message):
    with pytest.raises(ValueError, match=f"The env has changed.*{message}"):
        finish(run[0], env())


def test_a_changed_config_is_refused_with_the_difference(run):
    with pytest.raises(ValueError, match=r"The config has changed.*mass was None and is now 2"):
        resume(run[0], "Pendulum-v1", CheckpointCallback(None, run[0], config={"mass": 2}))


def test_a_newer_format_is_refused_and_new_libraries_give_a_warning(run):
    newest = run[0] / "rl_model_128_steps.zip"
    rewrite_manifest(newest, lambda manifest: manifest["versions"].update(torch="1.0"))
    with pytest.warns(UserWarning, match=r"torch was '1\.0' and is now.*not exactly"):
        finish(run[0])
    rewrite_manifest(newest, lambda manifest: manifest.update(format=2))
    with pytest.raises(ValueError, match="has format 2"):
        finish(run[0])


def test_what_is_not_a_checkpoint_is_refused(run):
    load(run[0] / "rl_model_64_steps.zip").save(run[0] / "plain")
    with pytest.raises(ValueError, match="not the state of its run"):
        resume(run[0] / "plain", "Pendulum-v1")
    with pytest.raises(FileNotFoundError, match=r"There is no .*empty\. Pass a checkpoint"):
        resume(run[0] / "empty", "Pendulum-v1")
    (run[0] / "empty").mkdir()
    with pytest.raises(ValueError, match="holds no checkpoint"):
        resume(run[0] / "empty", "Pendulum-v1")
    shutil.copy(run[0] / "plain.zip", run[0] / "other_1_steps.zip")
    with pytest.raises(ValueError, match="several runs: other, rl_model"):
        resume(run[0], "Pendulum-v1")
    assert_same(weights(finish(run[0])), run[1])  # The callback's name_prefix decides.


def test_a_users_own_class_must_be_named(tmp_path):
    class Mine(A2C):
        pass

    small(Mine)("Pendulum-v1").learn(32, CheckpointCallback(16, tmp_path))
    with pytest.raises(ValueError, match=r"holds a Mine\. Pass that class"):
        finish(tmp_path)
    assert type(finish(tmp_path, algorithm=Mine)) is Mine


@pytest.mark.parametrize(("source", "reason"), [("global", "another observation"), ("python", "longer than 3 steps")])
def test_an_env_that_cannot_be_restored_starts_new_episodes_and_says_so(source, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "LONGEST_EPISODE", 3 if source == "python" else 100)
    small(A2C)(make_vec_env(lambda: Homemade(source), normalize=True)).learn(48, CheckpointCallback(16, tmp_path))
    with pytest.warns(UserWarning, match=f"Starting new episodes, because env 0 cannot be restored.*{reason}"):
        model = resume(tmp_path / "rl_model_16_steps.zip", lambda: Homemade(source), CheckpointCallback(None, tmp_path))
    assert (model.num_timesteps, round(model.env.ret_rms.count)) == (48, 48)
    assert [episode["l"] for episode in model.ep_info_buffer] == [11, 11, 11]


def test_subprocesses_that_we_did_not_start_cannot_be_restored_and_say_so_early(tmp_path):
    def build_env():
        return SubprocVecEnv([Clock], "fork")

    with pytest.warns(UserWarning, match="cannot be recorded"):
        small(A2C)(build_env()).learn(32, CheckpointCallback(16, tmp_path)).env.close()
    with pytest.warns(UserWarning, match="out of reach|goes on without"):
        resume(tmp_path / "rl_model_16_steps.zip", build_env()).env.close()


def test_a_full_disk_costs_neither_the_run_nor_its_last_checkpoint(tmp_path, monkeypatch):
    def fill_disk(callback):
        if callback.n_calls == 20:
            monkeypatch.setattr(os, "fsync", disk_is_full)

    with pytest.warns(UserWarning, match="No checkpoint was saved.*No space left"):
        model = small(A2C)("Pendulum-v1").learn(64, [CheckpointCallback(16, tmp_path, keep_last=1), OnStep(fill_disk)])
    monkeypatch.undo()
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["rl_model_16_steps.zip"]
    assert_same(weights(resume(tmp_path, "Pendulum-v1", [CheckpointCallback(None, tmp_path), OnStep()])), weights(model))


def test_a_checkpoint_does_not_grow_with_the_run(tmp_path):
    env = make_vec_env(TwoRobots, 8, normalize=True, monitor_dir=str(tmp_path))
    evaluation = EvalCallback(TwoRobots, eval_freq=80, log_path=tmp_path, verbose=0)
    small(DualA2C)(env).learn(25_600, [CheckpointCallback(320, tmp_path), evaluation])
    early, late = ((tmp_path / f"rl_model_{steps}_steps.zip").stat().st_size for steps in (2560, 25_600))
    assert late < early * 1.005
