"""Replay buffers in checkpoints, and runs whose simulator crashes."""

import io
import multiprocessing
import os
import pickle
import shutil
import signal
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import env_util
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ext import CheckpointCallback, EvalCallback, NonFiniteError, load, make_vec_env, resume
from sb3_ext.cli import main
from sb3_ext.persistence import replay_files
from tests.contract import FIXTURES, HALF, TOTAL, checkpoints, training_env
from tests.envs import Clock, Fragile, NoiseEnv, box
from tests.helpers import assert_same, disk_is_full, log_rows, weights
from tests.test_gac import small
from tests.test_resume import assert_resumes_exactly


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(replay_files, "BLOCK_BYTES", 300)


def arrays_of(buffer):
    return {name: value for name, value in vars(buffer).items() if isinstance(value, (np.ndarray, int))}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Pendulum-v1", {"buffer_size": 100, "random_steps": 100}),
        ("Pendulum-v1", {"train_freq": 4, "gradient_steps": 3, "n_steps": 3, "backend": "torch"}),
        ("Pendulum-v1", {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}),
        ("FetchReach-v4", {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer, "learning_starts": 110}),
    ],
)
def test_a_buffer_in_blocks_resumes_exactly(env_id, options, tmp_path, small_blocks):
    build_env = partial(make_vec_env, env_id, 2, normalize=True)
    assert_resumes_exactly(tmp_path, build_env, partial(small, **options), save_replay_buffer=True)
    assert any((tmp_path / "first/rl_model_replay_blocks").iterdir())


def test_a_save_at_a_million_transitions_writes_only_what_changed(tmp_path):
    model = small(NoiseEnv(box(4)), buffer_size=10**6)
    model.replay_buffer.observations[:] = np.random.default_rng(0).random((10**6, 1, 4), np.float32)
    model.replay_buffer.full = True
    saver, blocks = CheckpointCallback(None, tmp_path, save_replay_buffer=True, keep_last=2), []
    for _ in range(4):
        model.learn(10, saver, reset_num_timesteps=False)
        blocks.append(set(tmp_path.glob("*/*.block")))
    n_arrays = 6
    assert len(blocks[0]) > 4 * n_arrays
    assert len(blocks[3] - blocks[2]) <= n_arrays and len(blocks[3]) <= len(blocks[0]) + n_arrays
    path = tmp_path / "rl_model_replay_buffer_40_steps.pkl"
    assert path.stat().st_size < 10_000
    (loaded := load(tmp_path / "rl_model_40_steps")).load_replay_buffer(path)
    assert_same(arrays_of(loaded.replay_buffer), arrays_of(model.replay_buffer))


def test_blocks_outlive_cleaning_for_any_prefix_or_copy_and_keep_a_users_arrays(tmp_path, small_blocks):
    model, saver = small(make_vec_env("Pendulum-v1")), CheckpointCallback(10, tmp_path, "a/b", True, keep_last=1)
    model.replay_buffer.priorities = np.ones((500, 1))
    model.learn(10, saver)
    shutil.copy(tmp_path / "a/b_replay_buffer_10_steps.pkl", tmp_path / "a/kept.pkl")
    model.learn(20, saver, reset_num_timesteps=False)
    for name, size in {"kept": 10, "b_replay_buffer_30_steps": 30}.items():
        model.load_replay_buffer(tmp_path / "a" / name)
        assert (model.replay_buffer.size(), model.replay_buffer.priorities.sum()) == (size, 500)
    with pytest.raises(ImportError, match="pass its path to load_replay_buffer"):
        pickle.loads((tmp_path / "a/kept.pkl").read_bytes())


def test_checkpoints_without_the_buffer_say_so_at_the_start(tmp_path):
    with pytest.warns(UserWarning, match="Pass save_replay_buffer=True"):
        small().learn(1, CheckpointCallback(None, tmp_path))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_a_damaged_block_is_named_and_the_checkpoint_before_is_used(damage, tmp_path, small_blocks):
    def saver():
        return CheckpointCallback(50, tmp_path, save_replay_buffer=True)

    model = small(make_vec_env("Pendulum-v1")).learn(100, saver())
    older, newer = (replay_files.BlockedBuffer.read(tmp_path / f"rl_model_replay_buffer_{n}_steps") for n in (50, 100))
    damage(block := newer.folder / min(newer.block_names - older.block_names))
    with pytest.warns(UserWarning, match=f"{block.name}.*the checkpoint before"):
        assert_same(weights(resume(tmp_path, "Pendulum-v1", saver())), weights(model))
    newer.verify()  # The resumed run has mended it.


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, small_blocks, monkeypatch):
    model, saver = small(make_vec_env("Pendulum-v1")), CheckpointCallback(None, tmp_path, save_replay_buffer=True, keep_last=1)
    model.learn(50, saver)
    monkeypatch.setattr(replay_files, "write_atomically", disk_is_full)
    with pytest.warns(UserWarning, match="No checkpoint was saved"):
        model.learn(50, saver, reset_num_timesteps=False)
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_50_steps.pkl")
    assert model.replay_buffer.size() == 50


@pytest.mark.filterwarnings("ignore:Since .* was written")
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("blocks-*")), ids=lambda path: path.name)
def test_every_buffer_in_blocks_ever_released_resumes(folder, tmp_path):
    model = resume(shutil.copytree(folder, tmp_path / "run"), training_env("gac"), checkpoints("gac", tmp_path))
    assert model.num_timesteps == TOTAL
    assert_same(model.replay_buffer.observations[: HALF // 2], np.load(folder / "expected.npz")["stored"])


def crash_saver(folder):
    return CheckpointCallback(None, folder, save_replay_buffer=True)


def test_a_crash_in_this_process_leaves_a_checkpoint_whose_open_episodes_are_cut(tmp_path):
    with pytest.raises(FloatingPointError, match="the integrator failed"):
        small(make_vec_env(partial(Fragile, 33))).learn(50, crash_saver(tmp_path))
    with pytest.warns(UserWarning, match="new episodes.*a simulator had crashed"):
        buffer = resume(tmp_path, make_vec_env(partial(Fragile, 33)), crash_saver(tmp_path)).replay_buffer
    assert buffer.observations[29:34, 0, 0].tolist() == [4, 0, 1, 0, 1]
    assert buffer.timeouts[29:34, 0].tolist() == buffer.dones[29:34, 0].tolist() == [1, 0, 1, 0, 0]


def test_a_worker_that_raises_stops_the_command_with_its_traceback_and_a_way_to_resume(tmp_path, capsys):
    gym.register("Fragile-v0", Fragile, kwargs={"fatal_step": 33})
    arguments = "train --algo gac --env Fragile-v0 --vec-env subproc -n 100 --eval-freq -1 --verbose 0"
    params = "-params n_envs:2 learning_starts:20 batch_size:8 train_freq:5 policy_kwargs:dict(net_arch=[8])"
    run = tmp_path / "gac/Fragile-v0_1"
    assert main([*arguments.split(), "-f", str(tmp_path), *params.split()]) == 1
    message = capsys.readouterr().err
    assert all(text in message for text in ('envs.py", line', "FloatingPointError: the integrator failed", "--resume"))
    assert not multiprocessing.active_children()
    assert main(["train", "--resume", str(run), "--verbose", "0"]) == 0
    assert "a simulator had crashed" in capsys.readouterr().err
    assert load(run / "Fragile-v0").num_timesteps >= 100
    assert len(log_rows(run / "0.monitor.csv")) == 6 + 4


def test_a_worker_that_dies_is_named_and_leaves_a_checkpoint(tmp_path):
    env = make_vec_env(partial(Fragile, 33, lambda: os.kill(os.getpid(), signal.SIGKILL)), vec_env_cls=SubprocVecEnv)
    with pytest.raises(EOFError, match="env 0 exited with code -9"):
        small(env).learn(50, crash_saver(tmp_path))
    env.close()
    with pytest.warns(UserWarning, match="a simulator had crashed"):
        assert resume(tmp_path, partial(Fragile, 33), crash_saver(tmp_path)).replay_buffer.size() == 50


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_worker_that_fails_in_an_evaluation_leaves_a_checkpoint_too(tmp_path):
    with redirect_stderr(io.StringIO()):  # As in a notebook, where it has no file descriptor.
        env = make_vec_env(partial(Fragile, 3), vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    with pytest.raises(RuntimeError, match="the integrator failed"):
        small(make_vec_env(Clock)).learn(50, [crash_saver(tmp_path), EvalCallback(env, eval_freq=40)])
    assert load(tmp_path / "rl_model_40_steps")._n_updates == 19


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_nan_leaves_a_checkpoint_that_gets_past_it_unless_it_spoilt_the_normaliser(is_ours, tmp_path):
    env = partial(Clock, fault=lambda step, result: result.update({"reward": np.nan} if step == 33 else {}))
    with pytest.raises(NonFiniteError):
        stack = make_vec_env(env, normalize=True) if is_ours else VecNormalize(env_util.make_vec_env(env))
        small(stack).learn(50, crash_saver(tmp_path))
    assert any(tmp_path.glob("*.zip")) == is_ours
    if is_ours:
        with pytest.warns(UserWarning, match="a simulator had crashed"):
            assert np.isfinite(weights(resume(tmp_path, env, crash_saver(tmp_path)))).all()
