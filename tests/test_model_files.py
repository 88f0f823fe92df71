"""One zip holds a whole model, and travels both ways between SB3 and us."""

import importlib.metadata
import io
import json
import os
import subprocess
import sys
import zipfile
from collections import deque

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ext import A2C, PPO, DualA2C, DualPPO, evaluate, load, make_vec_env
from sb3_ext.core import plain_data
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.errors import DamagedFileError
from sb3_ext.core.registry import algorithm_class
from sb3_ext.persistence.model_file import MANIFEST, ModelFile
from tests.envs import TwoRobots
from tests.helpers import assert_same, disk_is_full, weights


@pytest.fixture
def saved(tmp_path):
    model = PPO("MlpPolicy", make_vec_env("Pendulum-v1", 2, normalize=True), n_steps=32, seed=0).learn(128)
    model.save(tmp_path / "model")
    return model, tmp_path / "model.zip"


@pytest.mark.parametrize("cls", [PPO, A2C, DualPPO, DualA2C])
def test_load_finds_the_class_and_restores_everything(cls, backend):
    model = cls("MlpPolicy", make_vec_env(TwoRobots, 2, normalize=True), n_steps=32, backend=backend).learn(128)
    model.save(file := io.BytesIO())
    loaded = load(file)
    assert (type(loaded), loaded.backend) == (cls, backend)
    assert_same(loaded.state_dict(), model.state_dict())
    assert evaluate(loaded, TwoRobots, 2, seed=0).episode_rewards == evaluate(model, TwoRobots, 2, seed=0).episode_rewards
    assert load(file, make_vec_env(TwoRobots, 4)).learn(128, reset_num_timesteps=False).num_timesteps == 256


def test_statistics_survive_a_load_and_save_without_an_env(saved):
    model, path = saved
    load(path).save(path)
    assert_same(load(path, "Pendulum-v1").env.state_dict()["statistics"], model.env.state_dict()["statistics"])


@pytest.mark.parametrize("normalize", [False, True])
def test_statistics_follow_the_model_to_a_new_env(saved, normalize):
    model, path = saved
    later = PPO.load(path)
    later.set_env(make_vec_env("Pendulum-v1", 2, normalize=normalize))
    for each in (later, PPO.load(path, make_vec_env("Pendulum-v1", 3, normalize=normalize))):
        assert_same(vars(each.get_vec_normalize_env().obs_rms), vars(model.env.obs_rms))


def test_an_env_with_statistics_of_its_own_keeps_them_with_a_warning(saved):
    model, path = saved
    mean = model.learn(64).env.obs_rms.mean
    with pytest.warns(UserWarning, match="other statistics"):
        assert PPO.load(path, model.env).env.obs_rms.mean is mean


def test_statistics_that_the_user_set_or_newly_asks_for_are_left_alone(saved):
    env = make_vec_env("Pendulum-v1", normalize=True)
    env.obs_rms.mean += 1
    with pytest.warns(UserWarning, match="other statistics"):
        assert load(saved[1], env).env.obs_rms.mean.tolist() == [1, 1, 1]
    assert not load(saved[1], make_vec_env("Pendulum-v1", normalize={"norm_obs": False})).env.norm_obs


def rewrite_manifest(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(manifest := json.loads(members[MANIFEST]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, MANIFEST: json.dumps(manifest)}.items():
            archive.writestr(name, content)


def test_the_manifest_names_the_env_its_simulator_and_the_schedules(tmp_path):
    PPO("MlpPolicy", "Hopper-v5", LinearSchedule(1e-3, 0, 1)).save(path := tmp_path / "model.zip")
    load(path).save(path)
    file = ModelFile.read(path)
    assert (file.manifest["format"], file.manifest["env"]["id"], file.manifest["env"]["time limit"]) == (1, "Hopper-v5", 1000)
    assert file.manifest["simulators"]["mujoco"] == importlib.metadata.version("mujoco")
    assert file.manifest["schedules"] == {"learning_rate": {"start": 1e-3, "end": 0, "end_fraction": 1}, "clip_range": 0.2}
    assert file.stock_data()["clip_range"] == 0.2
    assert "lr_schedule" not in file.stock_data()


def test_a_schedule_of_the_users_own_survives(tmp_path):
    PPO("MlpPolicy", "CartPole-v1", lambda progress: progress**2, clip_range=lambda progress: progress / 2).save(
        tmp_path / "model"
    )
    model = load(tmp_path / "model")
    assert (model.lr_schedule(0.5), model.clip_range(0.5)) == (0.25, 0.25)


def test_a_newer_format_is_refused_and_a_new_simulator_gives_a_warning(saved):
    rewrite_manifest(saved[1], lambda manifest: manifest["simulators"].update(gymnasium="0.1"))
    with pytest.warns(UserWarning, match="gymnasium was '0.1' and is now"):
        load(saved[1])
    rewrite_manifest(saved[1], lambda manifest: manifest.update(format=99))
    with pytest.raises(ValueError, match=r"has format 99, but this sb3_ext reads up to format 1\. Upgrade"):
        load(saved[1])


def test_damage_anywhere_is_named_or_harmless(saved):
    model, path = saved
    content, rng = path.read_bytes(), np.random.default_rng(0)
    n_named = 0
    # The list of members is at the end.
    for position in [*rng.integers(len(content), size=30), *rng.integers(len(content) - 600, len(content), size=60)]:
        flipped = content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :]
        for damaged in (content[:position], flipped):
            path.write_bytes(damaged)
            try:
                loaded = load(path, "Pendulum-v1")
            except DamagedFileError as error:
                assert "model.zip" in str(error)
                n_named += 1
            else:
                assert_same(weights(loaded), weights(model))
                assert_same(vars(loaded.env.obs_rms), vars(model.env.obs_rms))
    assert n_named > 120


def test_a_wrong_size_in_the_list_of_members_is_named(saved):
    _, path = saved
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"policy.pth"))
    content[entry + 26] ^= 0x10  # A byte of its unpacked size.
    path.write_bytes(content)
    with pytest.raises(DamagedFileError, match=r"model\.zip.*policy\.pth is shorter than listed"):
        load(path)


def test_a_failed_write_leaves_the_old_file_whole(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match=r"No space left on device\. Nothing was overwritten.*model\.zip"):
        model.learn(64).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_model_saves_after_its_subprocesses_have_gone(tmp_path):
    model = A2C("MlpPolicy", make_vec_env("CartPole-v1", vec_env_cls=SubprocVecEnv, normalize=True)).learn(10)
    model.env.close()
    model.save(tmp_path / "model")
    assert_same(weights(load(tmp_path / "model")), weights(model))


@pytest.mark.parametrize("cls", [PPO, A2C])
def test_stock_sb3_loads_and_trains_our_zip_without_our_package(cls, tmp_path):
    env = make_vec_env("Pendulum-v1", normalize=True)
    model = cls("MlpPolicy", env, LinearSchedule(1e-3, 0, 1), n_steps=64).learn(128)
    model.save(tmp_path / "model")
    script = (
        "import sys; sys.modules['sb3_ext'] = None; import gymnasium, numpy, stable_baselines3 as sb3;"
        f"model = sb3.{cls.__name__}.load('model', gymnasium.make('Pendulum-v1'), device='cpu');"
        "numpy.save('weights', model.policy.parameters_to_vector()); model.learn(64)"
    )
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], cwd=tmp_path, check=True)
    assert_same(np.load(tmp_path / "weights.npy"), weights(model))


def test_a_dual_zip_names_none_of_our_modules(tmp_path):
    DualPPO("MlpPolicy", TwoRobots(), n_steps=64).learn(64).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert not any(b"sb3_ext." in archive.read(member) for member in archive.namelist())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name, entry in BUILT_IN.items() if entry.stock is not None])
def test_load_recognises_the_zips_of_sb3_and_contrib(name, tmp_path):
    policy, env_id = "MlpLstmPolicy" if name == "ppo_lstm" else "MlpPolicy", "CartPole-v1" if "dqn" in name else "Pendulum-v1"
    stock = algorithm_class(name, stock=True)(policy, env_id)
    stock.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert type(loaded) is algorithm_class(name)
    assert_same(weights(loaded), weights(stock))


def test_a_stock_model_trains_on_with_its_optimisers_state(tmp_path):
    sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, device="cpu").learn(64).save(tmp_path / "model")
    model = load(tmp_path / "model", "CartPole-v1").learn(64)
    assert model.active_backend == "tuned"
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {20}


def test_the_wrong_class_or_env_is_refused(saved):
    with pytest.raises(ValueError, match=r"holds a single policy, which DualPPO cannot load. Use sb3_ext.load"):
        DualPPO.load(saved[1])
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        load(saved[1], "CartPole-v1")


def test_plain_data_comes_back_with_its_types():
    data = {
        "$": (1, {2}),
        "nested": [{3: None, (4, 5): -np.inf}],
        "array": np.ones((2, 0), np.uint8),
        "x": np.float32(0.1),
        "big": 2**100,
        "more": [frozenset([1]), deque([np.int8(1)], 3), np.str_("a"), th.ones(2), np.bool_(True)],
    }
    assert repr(plain_data.decode(*plain_data.encode(data))) == repr(data)
    with pytest.raises(TypeError, match="not plain data"):
        plain_data.encode({"code": print})
