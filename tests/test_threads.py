"""``n_threads``: a setting of the machine, on which no result depends."""

import warnings
from copy import deepcopy
from unittest.mock import Mock

import cloudpickle
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import PPO, DualPPO, load, make_vec_env, resume
from sb3_ext.nn.kernels import threads
from sb3_ext.training import algorithm
from sb3_ext.training.on_policy import side_by_side
from tests.contract import HALF, NAMES, TOTAL, build, checkpoints, takes, training_env
from tests.envs import Shifts
from tests.helpers import OnStep, assert_same


@pytest.fixture(autouse=True)
def thread_counts(monkeypatch):
    """As on 5 cores, where all work is divided. It holds the number of threads of each hand-over."""
    counts = []
    run_calls = threads.run_calls

    def counting(board, calls, n_parts, n_threads, work):
        counts.append(n_threads)
        run_calls(board, calls, n_parts, n_threads, work)

    monkeypatch.setattr(algorithm, "usable_cores", lambda: 5)
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(threads, "run_calls", counting)
    yield counts
    threads.use_threads(1)


@pytest.mark.parametrize("name", [name for name in NAMES if takes(name, "backend")])
def test_no_weight_depends_on_the_number(name, thread_counts):
    expected = build(name).learn(HALF).get_parameters()
    assert not thread_counts
    assert_same(build(name, n_threads=3).learn(HALF).get_parameters(), expected)
    assert max(thread_counts) == 3


SHIFTS = {"early": (0, 3, False, 1.0), "late": (1, 6, True, 2.0), "always": (0, 6, True, 4.0), "never": (7, 8, True, 0.0)}


@pytest.mark.parametrize(
    ("options", "is_side_by_side"),
    [
        ({}, True),
        ({"shared_weights": {"two": ["early", "late"]}, "central_critic": True}, True),
        ({"target_kl": 1e-5}, False),
        ({"n_sampled_envs": 1}, False),
        ({"sequential_updates": True}, False),
    ],
)
def test_agents_learn_side_by_side_exactly_as_one_after_another(options, is_side_by_side, monkeypatch):
    def outcome(n_threads):
        env = make_vec_env(lambda: Shifts(SHIFTS), 2)
        model = DualPPO("MlpPolicy", env, n_steps=24, batch_size=16, n_epochs=3, seed=0, n_threads=n_threads, **options)
        return model.learn(96).get_parameters(), repr(model.logger.name_to_value)

    updates = Mock(wraps=side_by_side.updates)
    monkeypatch.setattr(side_by_side, "updates", updates)
    expected = outcome(1)
    assert not updates.called
    assert_same(outcome(3), expected)
    assert updates.called == is_side_by_side


def test_a_rollout_leaves_the_cores_to_envs_in_other_processes(thread_counts, monkeypatch):
    monkeypatch.setattr("sb3_ext.training.on_policy.base.SubprocVecEnv", DummyVecEnv)
    counted_in_steps = []
    build("ppo", n_threads=2).learn(32, OnStep(lambda _: counted_in_steps.extend(thread_counts)))
    assert not counted_in_steps
    assert thread_counts


@pytest.mark.parametrize("name", ["dual_ppo", "sac"])
def test_an_interrupt_amid_a_hand_over_leaves_nothing_behind(name, monkeypatch):
    expected = build(name).learn(HALF).get_parameters()
    with monkeypatch.context() as patch:
        patch.setattr(threads, "run_calls", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            build(name, n_threads=2).learn(HALF)
    assert_same(build(name, n_threads=2).learn(HALF).get_parameters(), expected)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_live_model_takes_a_new_number_and_uses_no_more_threads_than_cores(name, thread_counts):
    model = build(name)
    for asked, used in ((2, 2), (64, 5), (1, 1), ("auto", 5)):
        model.n_threads = asked
        thread_counts.clear()
        model.learn(48)
        assert max(thread_counts, default=1) == used


@pytest.mark.parametrize("copy_of", [deepcopy, lambda model: cloudpickle.loads(cloudpickle.dumps(model))])
def test_a_copy_of_a_model_trains_on_as_the_model_does(copy_of):
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, n_threads=2).learn(HALF)
    del model._logger  # It holds an open file.
    twin = copy_of(model)
    for each in (model, twin):
        each.set_random_seed(1)
        each.learn(HALF)
    assert_same(twin.get_parameters(), model.get_parameters())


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
