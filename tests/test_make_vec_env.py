"""Our env stack gives what SB3's gives, for more ids."""

import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import make_vec_env
from sb3_ext.envs import GymnasiumVecEnv
from sb3_ext.envs.env_index import ENV_INDEX
from tests.envs import Clock, NoiseEnv, box
from tests.helpers import assert_same
from tests.simulators import skip_if_unavailable


def dict_env():
    return NoiseEnv(spaces.Dict({"a": box(2, 3), "b": spaces.Discrete(3)}), info={"nested": {"list": [1]}})


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected.keys() - {"t"}:
            assert_close(actual[key], expected[key])
    else:
        assert np.asarray(actual).dtype == np.asarray(expected).dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("env_id", "normalize"),
    [
        ("CartPole-v1", False),
        (dict_env, False),
        ("Hopper-v5", {}),
        ("Hopper-v5", {"clip_obs": 0.5, "clip_reward": 0.5, "gamma": 0.5, "epsilon": 0.1}),
        ("Hopper-v5", {"norm_obs": False}),
        ("Hopper-v5", {"norm_reward": False, "training": False}),
        (dict_env, {"norm_obs_keys": ["a"]}),
    ],
)
def test_steps_equal_those_of_sb3s_stack(env_id, normalize, n_envs):
    ours, stock = make_vec_env(env_id, n_envs, seed=0, normalize=normalize), env_util.make_vec_env(env_id, n_envs, seed=0)
    stock = stock if normalize is False else VecNormalize(stock, **normalize)
    assert isinstance(ours, type(stock))
    assert isinstance(ours.unwrapped, DummyVecEnv)
    assert_close(ours.reset(), stock.reset())
    actions = [np.array([stock.action_space.sample() for _ in range(n_envs)]) for _ in range(120)]
    # Compared only at the end, so that a reused array would show.
    results = [[env.step(action) for action in actions] for env in (ours, stock)]
    assert any(dones.any() for _, _, dones, _ in results[1])
    for (*arrays, infos), (*expected_arrays, expected_infos) in zip(*results, strict=True):
        for actual, expected in zip([*arrays, *infos], [*expected_arrays, *expected_infos], strict=True):
            assert_close(actual, expected)
    if normalize is not False:
        assert_close(ours.get_original_obs(), stock.get_original_obs())
        assert_close(vars(ours.ret_rms), vars(stock.ret_rms))


def test_infos_are_safe_from_an_env_that_reuses_them():
    shared = {"flat": 0, "array": np.zeros(1), "nested": {"list": []}}

    def fault(step, result):
        shared["flat"] = shared["array"][0] = step
        shared["nested"]["list"].append(step)
        result["info"] = shared

    env = make_vec_env(lambda: Clock(fault=fault))
    env.reset()
    first, _ = (env.step(np.zeros((1, 2)))[3][0] for _ in range(2))
    assert_same(first, {"flat": 1, "array": [1], "nested": {"list": [1]}, "TimeLimit.truncated": False})


def test_the_normaliser_pickles_as_the_stock_class(tmp_path):
    env = make_vec_env("Pendulum-v1", 2, normalize=True)
    env.reset()
    env.save(tmp_path / "vecnormalize.pkl")
    assert b"sb3_ext" not in (tmp_path / "vecnormalize.pkl").read_bytes()
    loaded = pickle.loads((tmp_path / "vecnormalize.pkl").read_bytes())
    assert type(loaded) is VecNormalize
    assert_same(vars(loaded.obs_rms), vars(env.obs_rms))


@pytest.mark.parametrize(
    "env_id",
    [
        "FetchReach-v4",
        "ALE/Pong-v5",
        "MiniGrid-Empty-5x5-v0",
        "dm_control/cartpole-swingup-v0",
        "CartPole",
        "ale_py:ALE/Pong-v5",
    ],
)
def test_ids_are_registered_on_demand(env_id):
    skip_if_unavailable(env_id)
    wrapper = (lambda env: gym.wrappers.FilterObservation(env, ["image"])) if "MiniGrid" in env_id else None
    env = make_vec_env(env_id, wrapper_class=wrapper)
    env.reset()
    assert env.step(np.array([env.action_space.sample()]))[1].shape == (1,)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("FetchNew-v9", "gymnasium_robotics", "robotics"),
        ("mamujoco/Ant-2x4", "gymnasium_robotics", "multiagent"),
        ("mpe2/simple_v3", "mpe2", "multiagent"),
        ("ALE/New-v9", "ale_py", "atari"),
        ("MiniGrid-New-v9", "minigrid", "minigrid"),
        ("dm_control/new-v9", "dm_control", "dm-control"),
    ],
)
def test_a_missing_extra_is_named(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*pip install '\.\[{extra}\]'"):
        make_vec_env(env_id)


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("pendulum-v1", "Did you mean: `Pendulum`.*--gym-packages"),
        ("mpe2/simple_spread_v3", "Did you mean 'simple_spread_v4'"),
        ("mamujoco/HalfCheetah-9x9", "cannot split 'HalfCheetah' as '9x9'"),
    ],
)
def test_an_unknown_id_is_refused_with_a_cure(env_id, message):
    with pytest.raises(gym.error.UnregisteredEnv, match=message):
        make_vec_env(env_id)


def test_a_function_sees_the_index_of_every_env_that_it_builds():
    seen = []

    def build():
        seen.append(ENV_INDEX.get())
        return gym.make("CartPole-v1")

    make_vec_env(build, 3, start_index=4)
    assert seen == [4, 5, 6]


def test_a_game_has_no_vector_entry_point():
    with pytest.raises(ValueError, match="has no vector entry point"):
        make_vec_env("pettingzoo/tictactoe_v3", vec_env_cls=GymnasiumVecEnv)


def test_the_wrappers_inside_a_sync_vector_env_are_found():
    env = GymnasiumVecEnv(
        gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1"), lambda: gym.make("CartPole-v1").unwrapped])
    )
    assert env.env_is_wrapped(gym.wrappers.TimeLimit) == [True, False]
