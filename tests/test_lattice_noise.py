"""Exploration that is correlated over actions and over time."""

from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th

from sb3_ext import GAC, SAC, TQC, DualSAC, make_vec_env
from tests.envs import NoiseEnv, TwoRobots, box
from tests.helpers import assert_same, weights
from tests.test_resume import assert_resumes_exactly

every_class = pytest.mark.parametrize("cls", [SAC, TQC, GAC])


def muscles(n_envs=2):
    return make_vec_env(lambda: NoiseEnv(None, box(3, bound=5)), n_envs)


def small(cls, env, **kwargs):
    options = {"learning_starts": 20, "batch_size": 8, "buffer_size": 20_000, "seed": 0, "policy_kwargs": {"net_arch": [4]}}
    return cls("MlpPolicy", env, **options | kwargs)


@every_class
def test_stored_actions_have_the_covariance_of_the_last_layer_and_decay_in_time(cls, backend):
    model = small(
        cls, muscles(50), learning_starts=0, gradient_steps=0, backend=backend, lattice_noise=0.2, lattice_noise_steps=3
    )
    first, *_, head = model.actor.net if cls is GAC else [*model.actor.latent_pi, model.actor.mu]
    with th.no_grad():  # The actor's own action is then 0.
        for parameter in (first.weight, first.bias, head.bias):
            parameter.zero_()
        if cls is not GAC:
            model.actor.log_std.bias.fill_(-20)
    actions = model.learn(10_000).replay_buffer.actions[:200]
    directions = th.nn.functional.normalize(head.weight.detach(), dim=1).numpy()
    for lag in (0, 1, 3):
        covariance = np.einsum("tei,tej->ij", actions[lag:], actions[: 200 - lag]) / (50 * (200 - lag))
        np.testing.assert_allclose(covariance / 0.2**2, np.exp(-lag / 3) * directions @ directions.T, atol=0.08)
    assert abs(np.mean(actions[:, :-1] * actions[:, 1:])) / 0.2**2 < 0.05


def test_the_env_gets_the_stored_action_within_its_bounds_and_the_warm_up_stays_uniform():
    seen = []

    def note(locals_, _):
        seen.append(locals_["actions"].copy())
        return True

    noisy = small(SAC, muscles(), lattice_noise=3).learn(60, note)
    stored = noisy.replay_buffer.actions[:30]
    np.testing.assert_allclose(seen, 5 * stored, atol=1e-6)
    assert np.abs(stored).max() == 1
    assert_same(stored[:10], small(SAC, muscles()).learn(20).replay_buffer.actions[:10])


@every_class
def test_a_run_resumes_exactly(cls, tmp_path):
    build = partial(small, cls, lattice_noise=0.3, train_freq=4)
    assert_resumes_exactly(tmp_path, muscles, build, total=96, every=32, save_replay_buffer=True)


def test_sb3_loads_the_file(tmp_path):
    model = small(SAC, muscles(), lattice_noise=0.3).learn(30)
    model.save(tmp_path / "model.zip")
    assert_same(weights(sb3.SAC.load(tmp_path / "model.zip")), weights(model))


@pytest.mark.parametrize(("name", "value"), [("lattice_noise", -0.1), ("lattice_noise", np.nan), ("lattice_noise_steps", 0)])
def test_bad_values_are_refused_by_name(name, value):
    for cls in (SAC, GAC):
        with pytest.raises(ValueError, match=name):
            small(cls, muscles(), **{name: value})


def test_a_team_refuses_it_by_name():
    with pytest.raises((TypeError, ValueError), match=r"lattice_noise.*raise ent_coef"):
        DualSAC("MlpPolicy", make_vec_env(TwoRobots), lattice_noise=0.3)
