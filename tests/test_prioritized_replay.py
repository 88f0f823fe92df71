"""The trees against naive sums, and the buffer against the formulas and SB3's buffers."""

import pickle

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DQN, NonFiniteError, PrioritizedReplayBuffer, make_vec_env
from sb3_ext.nn.kernels.priorities import draw_leaves, empty_trees, set_leaves
from sb3_ext.training.off_policy.replay import add_plain_step, sample_arrays, try_to_add_usual_step
from tests.envs import NoiseEnv, box
from tests.helpers import assert_same

ACTIONS = spaces.Discrete(3)


def fill(buffer, n_steps, seed=0):
    """The first entry of an observation numbers its transition."""
    rng, n = np.random.default_rng(seed), buffer.n_envs
    for step in range(n_steps):
        obs, next_obs = rng.normal(size=(2, n, 2)).astype(np.float32)
        obs[:, 0], dones = step * n + np.arange(n), rng.random(n) < 0.3
        infos = [{"TimeLimit.truncated": bool(done and rng.random() < 0.5)} for done in dones]
        both = ({"x": obs}, {"x": next_obs}) if isinstance(buffer.observations, dict) else (obs, next_obs)
        buffer.add(*both, rng.integers(3, size=n), rng.normal(size=n), dones, infos)
    return buffer


def prioritized(size=12, n_envs=3, n_added=6, space=None, **kwargs):
    return fill(PrioritizedReplayBuffer(size, space or box(2), ACTIONS, "cpu", n_envs, **kwargs), n_added)


@pytest.mark.parametrize("seed", range(12))
def test_the_trees_hold_naive_sums_and_draw_one_leaf_from_each_slice(seed):
    rng = np.random.default_rng(seed)
    n = [1, 2, 16, 17, 256, 257][seed] if seed < 6 else int(rng.integers(3, 5000))
    (sums, mins), naive = empty_trees(n), np.zeros(n)
    for _ in range(20):
        leaves = rng.integers(n, size=rng.integers(1, 40))
        set_leaves(sums, mins, leaves, values := 10 ** rng.uniform(-6, 6, len(leaves)))
        for leaf, value in zip(leaves, values, strict=True):
            naive[leaf] = value
        assert (sums[0], mins[0]) == (pytest.approx(naive.sum(), rel=1e-12), naive[naive > 0].min())
    for uniform in (rng.random(500), np.zeros(500), np.ones(500)):  # The last goes past the total.
        drawn, weights = np.empty(500, int), np.empty(500, np.float32)
        draw_leaves(sums, mins, uniform, 0.7, drawn, weights)
        assert naive[drawn].all()
        assert np.abs(np.bincount(drawn, minlength=n) - 500 * naive / naive.sum()).max() < 2
        np.testing.assert_allclose(weights, (naive[drawn] / naive[naive > 0].min()) ** -0.7, rtol=1e-6)


@pytest.mark.parametrize("n_added", [3, 4, 9])
def test_frequencies_and_weights_follow_the_formulas_with_several_envs_and_after_wrapping(n_added):
    np.random.seed(0)
    buffer = prioritized(n_added=n_added - 1, alpha=0.6, beta=0.5)
    errors = np.random.uniform(-3, 3, size := 3 * buffer.size())
    buffer.update_priorities(np.arange(size), errors)
    priorities, newest = np.zeros((4, 3)), buffer.pos
    priorities.flat[:size] = np.abs(errors) + 1e-6
    priorities[newest] = max(priorities.max(), 1)
    fill(buffer, 1)
    shares = (priorities**0.6 / (priorities**0.6).sum()).ravel()
    batches = [buffer.sample(5) for _ in range(4000)]
    indices, weights = (np.concatenate([np.ravel(getattr(each, name)) for each in batches]) for name in ("indices", "weights"))
    np.testing.assert_allclose(np.bincount(indices, minlength=12) / len(indices), shares, atol=0.008)
    np.testing.assert_allclose(weights, (shares[indices] / shares[shares > 0].min()) ** -0.5, rtol=1e-5)
    assert_same(batches[0].observations, buffer.observations[np.divmod(batches[0].indices, 3)])


@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.parametrize("n_steps", [1, 2, 5])
@pytest.mark.parametrize("n_added", [7, 10, 23])
def test_a_sample_holds_what_sb3s_n_step_buffer_gives_for_that_transition(n_added, n_steps, is_dict):
    normalizer = VecNormalize(make_vec_env(lambda: NoiseEnv(box(2))), norm_obs=False, clip_reward=0.7)
    space = spaces.Dict(x=box(2)) if is_dict else box(2)
    ours = prioritized(30, 3, n_added, space, n_steps=n_steps, gamma=0.9).sample(3 * min(n_added, 10), normalizer)
    stock = fill(NStepReplayBuffer(30, box(2), ACTIONS, "cpu", 3, n_steps=n_steps, gamma=0.9), n_added).sample(
        2000, normalizer
    )
    fields = [each["x"] if isinstance(each, dict) else each for each in ours[:6]]
    rows = [stock.observations[:, 0].tolist().index(number) for number in fields[0][:, 0].tolist()]
    assert len(set(rows)) == len(rows)
    for own, expected in zip(fields, stock, strict=True):
        np.testing.assert_allclose(0.9 if own is None else own, expected[rows], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("kind", [ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer])
def test_kernels_read_what_sample_gives_and_respect_a_subclass(kind, n_envs):
    space = spaces.Dict(x=box(2)) if kind is DictReplayBuffer else box(2)
    batches = []
    for cls in (kind, type("Own", (kind,), {"is_own": True})):
        np.random.seed(0)
        batch = sample_arrays(fill(cls(30, space, ACTIONS, "cpu", n_envs), 14), 20, None, 0.5)
        batches.append([*(each for each in batch if each is not None), np.random.random()])
    for direct, sampled in zip(*batches, strict=True):
        np.testing.assert_allclose(direct, sampled, rtol=1e-6)


@pytest.mark.parametrize("n_steps", [1, 2, 5])
@pytest.mark.parametrize("n_added", [7, 10, 23])
@pytest.mark.parametrize("settings", [{"norm_reward": False}, {"norm_reward": True}, {"norm_obs": False}])
def test_kernels_normalise_and_sum_steps_as_sb3_samples_them(settings, n_added, n_steps):
    normalizer = VecNormalize(make_vec_env(lambda: NoiseEnv(box(2))), clip_obs=1.5, clip_reward=0.7, **settings)
    if normalizer.norm_obs:
        normalizer.obs_rms.update(np.random.default_rng(0).normal([20, 0.5], [10, 2], (50, 2)))
    buffer = fill(NStepReplayBuffer(30, box(2), ACTIONS, "cpu", 3, n_steps=n_steps, gamma=0.9), n_added)
    np.random.seed(0)
    ours = sample_arrays(buffer, 200, normalizer, 0.9)
    np.random.seed(0)
    stock = buffer.sample(200, normalizer)
    expected = (stock.observations, stock.actions, stock.next_observations, stock.rewards, (1 - stock.dones) * stock.discounts)
    for own, tensor in zip(ours[:5], expected, strict=True):
        np.testing.assert_allclose(own, tensor.numpy(), rtol=1e-5, atol=1e-6)


def test_an_empty_subclass_is_read_directly_as_its_parent_is(monkeypatch):
    class Own(PrioritizedReplayBuffer):
        """It adds nothing."""

    monkeypatch.setattr("sb3_ext.training.off_policy.replay.sample_tensors", None)
    assert len(sample_arrays(fill(Own(30, box(2), ACTIONS, "cpu"), 14), 20, None, 0.5).indices) == 20


def test_a_usual_step_is_stored_as_sb3_would_store_it_and_no_other_is():
    ours, stock = (ReplayBuffer(6, box(4), box(2), "cpu", n_envs=3) for _ in range(2))
    rng = np.random.default_rng(0)

    def usual_step():
        obs, next_obs = rng.normal(size=(2, 3, 4))
        return [obs, next_obs, rng.normal(size=(3, 2)), rng.normal(size=3), np.zeros(3, bool), [{}, {}, {}]]

    for buffer in (ours, stock):
        buffer.dones[:] = buffer.timeouts[:] = 1
    for step in (usual_step() for _ in range(3)):
        assert try_to_add_usual_step(ours, *step)
        stock.add(*step)
    unusual = [
        (0, np.zeros((3, 5))),
        (1, np.zeros((2, 4))),
        (1, np.diag([0, 0, 0, np.inf])[1:]),
        (2, np.zeros((3, 3))),
        (3, np.array([0, 0, np.nan])),
        (4, np.array([False, True, False])),
        (5, [{}, {}, {"TimeLimit.truncated": True}]),
        (5, [{}, {"terminal_observation": np.zeros(4)}, {}]),
    ]
    for place, value in unusual:
        step = usual_step()
        step[place] = value
        assert not try_to_add_usual_step(ours, *step)
    for name in ("pos", "full", "observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(stock, name))


@pytest.mark.parametrize("kind", [ReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize("space", [box(2, 3), spaces.Discrete(9), spaces.MultiDiscrete([4, 5])])
def test_a_plain_step_is_stored_as_the_buffer_would_store_it(kind, space):
    ours, stock = (kind(12, space, box(2), "cpu", n_envs=3) for _ in range(2))
    rng = np.random.default_rng(0)
    for step in range(11):
        obs, next_obs = (np.array([space.sample() for _ in range(3)]) for _ in range(2))
        arrays = obs, next_obs, rng.normal(size=(3, 2)), rng.normal(size=3)
        infos = [{"TimeLimit.truncated": step % 3 == 0}, {}, {}]
        dones = np.full(3, step < 2)
        add_plain_step(ours, *arrays, dones, [infos[0], {"terminal_observation": obs[2]}, {}])
        next_obs[1] = obs[2] if dones[1] else next_obs[1]
        stock.add(*arrays, dones, infos)
        assert pickle.dumps(ours) == pickle.dumps(stock)


def test_a_bad_update_changes_no_priority():
    buffer = prioritized(n_added=2)
    before = pickle.dumps(buffer)
    for bad in (np.nan, np.inf, -np.inf, 1e300):
        with pytest.raises(NonFiniteError):
            buffer.update_priorities(np.array([0, 1]), np.array([5.0, bad]))
    for index in (6, -1):
        with pytest.raises(IndexError, match="transitions 0 to 5"):
            buffer.update_priorities(np.array([0, index]), np.ones(2))
    with pytest.raises(ValueError, match="2 indices of int64 for 1 errors"):
        buffer.update_priorities(np.array([0, 1]), np.ones(1))
    assert pickle.dumps(buffer) == before
    assert b"sb3_ext.algorithms" not in before


def test_a_buffer_that_was_reset_is_empty():
    (buffer := prioritized()).reset()
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(1)
    assert set(fill(buffer, 1).sample(20).indices) == {0, 1, 2}


@pytest.mark.parametrize(
    "kwargs", [{"alpha": 1.1}, {"alpha": -0.1}, {"beta": np.nan}, {"n_steps": 0}, {"optimize_memory_usage": True}]
)
def test_a_bad_setting_is_refused(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        prioritized(**kwargs)


def test_the_trees_take_ten_bytes_for_a_transition():
    assert sum(each.nbytes for each in empty_trees(10**6)) < 10e6


def test_a_saved_buffer_of_another_shape_is_refused_and_one_of_sb3s_gets_priorities(tmp_path):
    stock = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=50).learn(20)
    stock.save_replay_buffer(tmp_path / "buffer")
    for env, needs in {
        "Acrobot-v1": r"\(6,\) .*Discrete\(3\) from 1",
        make_vec_env("CartPole-v1", 2): r"\(4,\) .* from 2",
    }.items():
        own = (model := DQN("MlpPolicy", env, buffer_size=50)).replay_buffer
        with pytest.raises(ValueError, match=rf"has observations of \(4,\) .*Discrete\(2\) from 1 .* needs .*{needs}"):
            model.load_replay_buffer(tmp_path / "buffer")
        assert model.replay_buffer is own
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=10, prioritized_replay=True)
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same(model.replay_buffer.observations, stock.replay_buffer.observations)
    assert sorted(model.replay_buffer.sample(20).indices) == list(range(20))


def test_a_loaded_buffer_takes_the_models_settings_and_keeps_the_order_of_its_priorities(tmp_path):
    def model(**kwargs):
        return DQN("MlpPolicy", "CartPole-v1", buffer_size=50, **kwargs)

    (first := model(prioritized_replay=True).learn(20)).replay_buffer.update_priorities(np.arange(20), th.arange(1.0, 21))
    first.save_replay_buffer(tmp_path / "buffer")
    sharper, uniform = model(prioritized_replay=True, prioritized_replay_alpha=1.0, n_steps=3, gamma=0.5), model()
    for each in (sharper, uniform):
        each.load_replay_buffer(tmp_path / "buffer")
        assert_same(each.replay_buffer.observations, first.replay_buffer.observations)
    batch = sharper.replay_buffer.sample(100)
    np.testing.assert_allclose(batch.weights[:, 0], (batch.indices + 1.0) ** -0.4, rtol=1e-5)
    assert batch.discounts.min() == 0.125
    assert (type(uniform.replay_buffer), uniform.replay_buffer.size()) == (ReplayBuffer, 20)
