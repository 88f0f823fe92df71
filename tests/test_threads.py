"""``n_threads``: a setting of the machine, on which no result depends."""

import warnings

import pytest

from sb3_ext import PPO, load, resume
from tests.contract import HALF, NAMES, TOTAL, build, checkpoints, training_env
from tests.helpers import assert_same


@pytest.mark.parametrize("name", NAMES)
def test_every_algorithm_takes_the_number_and_no_file_holds_it(name, tmp_path):
    model = build(name, n_threads=64)
    assert model.n_threads == 64
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").n_threads == 1
    assert load(tmp_path / "model", n_threads="auto").n_threads == "auto"


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "2", "all", None])
def test_a_bad_number_is_refused_wherever_it_is_given(count, tmp_path):
    message = "n_threads must be a whole number from 1, or 'auto'"
    with pytest.raises(ValueError, match=message):
        PPO("MlpPolicy", "CartPole-v1", n_threads=count)
    model = PPO("MlpPolicy", "CartPole-v1")
    with pytest.raises(ValueError, match=message):
        model.n_threads = count
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model", n_threads=count)


@pytest.mark.parametrize(("name", "later"), [("dual_ppo", {"n_threads": 2}), ("sac", {})])
def test_a_run_resumes_exactly_and_silently_with_another_number(name, later, tmp_path):
    unbroken = build(name, n_threads=3).learn(TOTAL, checkpoints(name, tmp_path))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed = resume(tmp_path / f"rl_model_{HALF}_steps.zip", training_env(name), checkpoints(name, tmp_path), **later)
    assert resumed.n_threads == later.get("n_threads", 1)
    assert_same(resumed.get_parameters(), unbroken.get_parameters())
