"""Several ranks against one process that has all their data."""

import copy
import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import LinearSchedule

import sb3_ext
from sb3_ext import PPO, CheckpointCallback, EpisodeStatsCallback, EvalCallback, load, make_vec_env, resume
from sb3_ext.core.errors import RankError
from sb3_ext.distributed.averaging import gradients_of, pooled_moments, sums_of
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.distributed.statistics import Moments, merged
from sb3_ext.envs.vec.normalization import statistics_of
from sb3_ext.training.on_policy.backend import Loss
from sb3_ext.training.on_policy.natural import backends
from sb3_ext.training.on_policy.ranked_backend import RankedBackend
from tests.contract import required
from tests.envs import TWO_AGENTS, Clock, NoiseEnv, Shifts, TwoRobots
from tests.helpers import OnStep, Rows, assert_same, collect, log_rows, weights
from tests.ranks import on_ranks

N_STEPS = 16
COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns", "episode_starts")
# Each takes steps on whole rollouts, so that one process meets the same minibatches.
UPDATES = {
    "ppo": ("PPO", {"n_epochs": 3, "max_grad_norm": 0.1, "ent_coef": 0.1, "learning_rate": 0.01}),
    "ppo with target_kl": ("PPO", {"n_epochs": 9, "target_kl": 0.002, "learning_rate": 0.002}),
    "ppo with memory": ("PPO", {"policy": "MlpGruPolicy", "n_epochs": 2, "learning_rate": 0.003, "backend": "torch"}),
    "a2c": ("A2C", {"max_grad_norm": 0.01}),
    "acktr": ("ACKTR", {"kfac_kwargs": {"cold_steps": 1, "refresh_interval": 1}, "normalize_advantage": True}),
    "acktr with desired_kl": ("ACKTR", {"desired_kl": 0.002, "n_critic_steps": 2, "critic_kfac_kwargs": {"cold_steps": 1}}),
    "happo": ("DualPPO", {"agents": TWO_AGENTS, "sequential_updates": True, "n_epochs": 2, "learning_rate": 0.01}),
}


def build(name, n_envs, env=NoiseEnv, normalize=False, **kwargs):
    cls, kwargs = getattr(sb3_ext, name), {"n_steps": N_STEPS, "seed": 0, "policy_kwargs": {"net_arch": [8]}, **kwargs}
    if issubclass(cls, PPO):
        kwargs.setdefault("batch_size", N_STEPS * n_envs)
    return cls(kwargs.pop("policy", "MlpPolicy"), make_vec_env(env, n_envs, normalize=normalize), **kwargs)


def learners_of(model):
    return model._collector.learners


@contextmanager
def same_draws():
    """What an update draws: the agents' order, and the noise on values, which a constant can stand for."""
    np.random.seed(0)
    with patch.object(backends, "_value_noise", lambda n: np.ones(n, np.float32)):
        yield


def update_on_rank(rank, backend):
    results = {}
    for label, (name, kwargs) in UPDATES.items():
        model, rounds = build(name, 2, distributed=True, **{"backend": backend, **kwargs}), []
        for _ in range(3):
            collect(model)
            data = [{column: getattr(each.buffer, column).copy() for column in COLUMNS} for each in learners_of(model)]
            states = copy.deepcopy(learners_of(model)[0].state.sequence_states)
            with same_draws():
                model.train()
            rounds.append((data, states, weights(model), dict(model.logger.name_to_value)))
        results[label] = rounds
    return results


def test_two_ranks_equal_one_process_on_the_concatenated_batch_and_keep_identical_weights(backend, tmp_path):

    first, second = on_ranks(2, tmp_path, update_on_rank, backend).checked()
    for label, (name, kwargs) in UPDATES.items():
        alone = build(name, 4, **{"backend": backend, **kwargs})
        for (data, states, own, logged), (other_data, other_states, other, _) in zip(first[label], second[label], strict=True):
            assert_same(own, other)
            assert not np.array_equal(data[0]["actions"], other_data[0]["actions"])
            collect(alone)
            for learner, *both in zip(learners_of(alone), data, other_data, strict=True):
                vars(learner.buffer).update({key: np.concatenate([each[key] for each in both], axis=1) for key in COLUMNS})
            learners_of(alone)[0].state.sequence_states = [th.cat(pair, 2) for pair in zip(states, other_states, strict=True)]
            with same_draws():
                alone.train()
            np.testing.assert_allclose(own, weights(alone), atol=2e-5, rtol=1e-3, err_msg=label)
            for key in logged.keys() & {"train/value_loss", "train/approx_kl", "train/kl", "train/n_updates"}:
                assert logged[key] == pytest.approx(alone.logger.name_to_value[key], rel=1e-2, abs=1e-6), (label, key)


@pytest.mark.parametrize("seed", range(5))
def test_merged_moments_are_those_of_all_the_data(seed):
    rng = np.random.default_rng(seed)
    past, *new = (1e4 + rng.normal(rng.normal(), rng.random(), (size, 3)) for size in (rng.integers(1, 500), 7, 0, 40))

    def moments_of(*batches):
        running = RunningMeanStd(shape=(3,))
        for batch in filter(len, batches):
            running.update(batch)
        return Moments.of(running)

    result = merged(moments_of(past), [moments_of(past, own) for own in new])
    for actual, expected in zip(result, moments_of(np.concatenate([past, *new])), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


class Rooms(Clock):
    """On rank r an episode takes 4 + 4 r steps, and visits room r."""

    def __init__(self, rank):
        super().__init__(4 + 4 * rank, fault=lambda _, result: result["info"].update(rooms={rank}))


def totals_on_rank(rank):
    env = make_vec_env(partial(Rooms, rank), 2, normalize=True, monitor_dir="run" if rank == 0 else None)
    agents = {"a": {"obs": "0:2", "action": [0], "reward": "a"}, "b": {"obs": "2:4", "action": [1]}}
    model = sb3_ext.DualPPO("MlpPolicy", env, n_steps=16, agents=agents, batch_size=16, distributed=True)
    log, evaluation = Rows(model), EvalCallback(Clock, eval_freq=16, best_model_save_path=f"best{rank}", verbose=0)
    model.learn(128, [EpisodeStatsCallback(["r", "rooms"]), evaluation], progress_bar=True).save(f"model{rank}")
    return (
        model.num_timesteps,
        log.rows[-1:],
        statistics_of(env),
        model._collector.router.outcomes.scalers["a"].state_dict()["moments"],
    )


def test_totals_statistics_best_returns_and_sets_are_those_of_all_ranks_and_one_rank_writes(tmp_path):
    (steps, (row,), *statistics), other = on_ranks(2, tmp_path, totals_on_rank).checked()
    assert other[1] == []
    assert steps == other[0] == row["time/total_timesteps"] == 128
    lengths = [4] * 16 + [8] * 8
    assert sorted(int(each["l"]) for path in tmp_path.glob("run/*.csv") for each in log_rows(path)) == lengths
    assert row["rollout/ep_rew_mean"] == row["rollout/r/mean"] == pytest.approx(np.mean(lengths))
    assert row["rollout/a/ep_rew_mean"] == pytest.approx(2 * np.mean(lengths))
    assert (row["rollout/r/max"], row["rollout/rooms/union"]) == (8, "[0, 1]")
    assert_same(statistics, other[2:])
    times = np.concatenate([np.arange(33) % length for length in (4, 4, 8, 8)])
    observed = statistics[0]["obs"]
    assert (observed["count"], observed["mean"][0], observed["var"][0]) == pytest.approx(
        (132, times.mean(), times.var()), 1e-4
    )
    assert statistics[1]["count"] == pytest.approx(128, abs=0.01)
    assert sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*.zip")) == [
        "best0/best_model.zip",
        "model0.zip",
    ]


def uneven_on_rank(rank):
    shifts = {"always": (0, 6, True, 1.0), "part": (0, 6 - 5 * rank, False, 1.0)}
    models = [
        build("DualPPO", 1, partial(Shifts, shifts), distributed=True, batch_size=4, **kwargs)
        for kwargs in ({}, {"policy": "MlpGruPolicy"}, {"n_sampled_envs": 1})
    ]
    never = partial(Shifts, {**shifts, "part": (9 * rank, 9 * rank + 3, False, 1.0)})
    for kwargs in ({"sequential_updates": True}, {"n_sampled_envs": 1}):
        models.append(build("DualPPO", 1, never, distributed=True, **kwargs))
    falls = partial(NoiseEnv, end_chance=0.9 * rank)  # So that the ranks have different numbers of absorbing states.
    models.append(build("GAIL", 1, falls, distributed=True, warmup_epochs=2, discriminator_batch_size=4, **required("gail")))
    parts = [getattr(model.policy, "agents", {}).get("part", model) for model in models]
    before = [*map(weights, parts)]
    for model in models:
        model.learn(96)
    return before, [*map(weights, parts)], models[-1].discriminator.state_dict()


def test_ranks_with_different_numbers_of_rows_stay_in_step(tmp_path):
    first, second = on_ranks(2, tmp_path, uneven_on_rank, timeout=60).checked()
    assert_same(first, second)
    assert not any(np.array_equal(*pair) for pair in zip(*first[:2], strict=True))


def seeds_on_rank(rank):
    sb3_ext.PPO("MlpPolicy", "CartPole-v1", seed=5)  # Seeds every rank alike, as scripts do.
    models = [build("PPO", 2, seed=seed, distributed=True).learn(64) for seed in (None, 3, 3)]
    return [(weights(each), each.rollout_buffer.observations[0], each.rollout_buffer.actions[0]) for each in models]


def test_ranks_have_their_own_envs_and_streams_and_a_seed_decides_the_run(tmp_path):
    first, second = on_ranks(2, tmp_path, seeds_on_rank).checked()
    for own, other in zip(first, second, strict=True):
        assert_same(own[0], other[0])
        assert not np.isin(own[1], other[1]).any()
        assert not np.isin(own[2], other[2]).any()
    assert_same(first[1], first[2])


def meddling_on_rank(rank):
    model = build("PPO", 1, partial(gym.make, "CartPole-v1"), distributed=True)
    if rank == 0:  # Its optimiser's state too.
        model.set_parameters(build("PPO", 1, partial(gym.make, "CartPole-v1"), seed=1).learn(32).get_parameters())
    alike = model.learn(64).state_dict()["parameters"]
    model.set_env(make_vec_env("CartPole-v1", seed=7))
    model.lr_schedule = lambda _: 0.01 * rank
    model.learn(32, reset_num_timesteps=False)
    first_obs = model.rollout_buffer.observations[0].copy()
    model.learn(64, OnStep(lambda callback: callback.n_calls < 20), reset_num_timesteps=False)
    return alike, weights(model), first_obs


def test_what_is_done_to_one_rank_alone_does_not_part_them(tmp_path):
    first, second = results = on_ranks(2, tmp_path, meddling_on_rank).checked()
    assert_same(first[:2], second[:2])
    assert not np.isin(first[2], second[2]).any()
    assert all("drifted apart" in each for each in results.warnings[0]) and results.warnings[0]


def stopping_on_rank(rank):
    model = build("PPO", 2, distributed=True)
    model.learn(1000, OnStep(lambda callback: rank == 0 or callback.n_calls < 21))
    stopped = model.num_timesteps, weights(model)
    saver = CheckpointCallback(save_path="run")
    model.learn(1000, [saver, OnStep(lambda c: ((rank, c.n_calls) == (1, 3) and signal.raise_signal(signal.SIGTERM)) or None)])
    return stopped, saver.stop_signal


def test_a_callback_or_a_signal_on_one_rank_stops_all(tmp_path):
    first, second = on_ranks(2, tmp_path, stopping_on_rank).checked()
    assert_same(first, second)
    assert (first[0][0], first[1]) == (2 * (32 + 21), signal.SIGTERM)
    assert [each.name for each in tmp_path.glob("run/*.zip")] == ["rl_model_64_steps.zip"]


RUNS = {
    "ppo": ("PPO", {"batch_size": 8, "learning_rate": LinearSchedule(1e-2, 0, 1), "env": partial(gym.make, "Pendulum-v1")}),
    "memory": ("DualA2C", {"policy": "MlpLstmPolicy", "env": partial(TwoRobots, 7), "time_feature": 7}),
    "acktr": ("ACKTR", {"informed_critic": True}),
    "gail": ("GAIL", {"warmup_epochs": 2, "subsample": 2, "cloning_updates": 2, "seed": None}),
}


def callbacks(folder):
    return [CheckpointCallback(N_STEPS, folder), EpisodeStatsCallback(["r"])]


def summary(model):
    return model.num_timesteps, model.get_parameters(), statistics_of(model.env), model._last_obs, model.state_dict()["own"]


def train_on_rank(rank):
    return {
        label: summary(
            build(
                name, 2, normalize=True, distributed=True, **kwargs, **required(name.lower().replace("dual", "dual_"))
            ).learn(256, callbacks(label if rank == 0 else "nowhere"))
        )
        for label, (name, kwargs) in RUNS.items()
    }


def resume_on_rank(rank, labels):
    def resumed(label):
        path = f"{label}/rl_model_128_steps.zip" if rank == 0 else "nowhere"
        env = make_vec_env(RUNS[label][1].get("env", NoiseEnv), 2, normalize=True)
        return summary(resume(path, env, callbacks("again" if rank == 0 else "nowhere"), distributed=True))

    return {label: resumed(label) for label in labels}


def test_a_run_resumes_exactly_on_as_many_ranks_and_says_so_on_any_other_number(tmp_path):
    unbroken = on_ranks(2, tmp_path, train_on_rank).checked()
    resumed = on_ranks(2, tmp_path, resume_on_rank, list(RUNS)).checked()
    assert_same(list(resumed), list(unbroken))
    assert resumed.warnings == [[], []]
    more = on_ranks(3, tmp_path, resume_on_rank, ["memory", "gail"]).checked()
    assert ["written by 2 rank(s), and now there are 3" in each for each in more.warnings[0]] == [True, True]
    for label, (steps, *shared, _, _) in more[0].items():
        assert steps == 128 + 2 * 96
        assert_same(more[2][label][1:3], shared)
    with pytest.warns(UserWarning, match=r"written by 2 rank\(s\), and now there are 1\. .* not exactly"):
        assert resume(tmp_path / "acktr/rl_model_128_steps.zip", NoiseEnv, callbacks(tmp_path / "alone")).num_timesteps == 256
    assert not (tmp_path / "nowhere").exists()


def differing_on_rank(rank):
    errors = []
    attempts = [
        lambda: build("PPO", 2, distributed=True, learning_rate=LinearSchedule(0.1, 0.1 * rank, 1)).learn(64),
        lambda: build("PPO", 2 + rank, distributed=True, batch_size=16).learn(64),
        lambda: build("PPO", 2, distributed=True).learn(64 + rank),
        lambda: build("PPO", 2, distributed=True).learn(64, [EpisodeStatsCallback(["r"])] * rank),
        lambda: resume("missing", NoiseEnv, distributed=True),
    ]
    for attempt in attempts:
        with pytest.raises((ValueError, FileNotFoundError)) as caught:
            attempt()
        errors.append(str(caught.value))
    return errors


def test_ranks_that_differ_are_refused_on_each_with_the_difference(tmp_path):
    for errors in on_ranks(2, tmp_path, differing_on_rank).checked():
        assert "learning_rate is [0.1, 0.05, 0.0] on rank 0 and 0.1 on rank 1" in errors[0]
        assert "n_envs is 2 on rank 0 and 3 on rank 1" in errors[1]
        assert "total_timesteps is 64 on rank 0 and 65 on rank 1" in errors[2]
        assert "[] on rank 0 and ['EpisodeStatsCallback'] on rank 1" in errors[3]
        assert "There is no missing" in errors[4]


def failing_on_rank(rank, how):
    def fail(callback):
        if (rank, callback.n_calls) == (1, 40):
            while how == "sticks" and not Path("given up").exists():
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)

    model = build("PPO", 2, distributed=True)
    build("PPO", 2).learn(32)  # So that no rank has to wait while the other compiles.
    try:
        model.learn(1000, [CheckpointCallback(N_STEPS, "run"), OnStep(fail)])
    finally:
        Path("given up").touch()


@pytest.mark.parametrize("how", ["dies", "sticks"])
def test_a_dead_or_stuck_rank_ends_the_others_and_leaves_the_checkpoint_whole(how, tmp_path):
    build("PPO", 2).learn(32)
    error, exit_code = on_ranks(2, tmp_path, failing_on_rank, how, timeout=8)
    assert (type(error), exit_code) == (RankError, -signal.SIGKILL)
    assert "has not answered within 8 s" in str(error)
    assert load(tmp_path / "run/rl_model_128_steps.zip").num_timesteps == 128


def test_without_other_ranks_the_argument_changes_nothing():
    assert_same(*(weights(build("PPO", 2, distributed=flag).learn(64)) for flag in (True, False)))


def gradient_on_rank(rank, backend):
    """The gradient on this rank's own rows, and that of all ranks. Rank 0 has 3 rows, and rank 1 has 12."""
    model = build("A2C", 1, distributed=True, backend=backend)
    collect(model)
    (learner,) = learners_of(model)
    rows = np.arange(3 + 9 * rank)
    gradients = []
    for each in (learner.backend, RankedBackend(learner.backend, Ranks(), learner.policy)):
        each.start_update(learner.buffer, rows)
        each.gradient(each.minibatch_of(rows), Loss(ent_coef=0.1, vf_coef=0.5, normalize_advantage=False))
        gradients.append(th.cat([part.reshape(-1) for part in gradients_of(learner.policy.optimizer)]).numpy())
    return gradients


def test_each_ranks_gradient_counts_by_its_number_of_rows(backend, tmp_path):
    (few, averaged), (many, _) = on_ranks(2, tmp_path, gradient_on_rank, backend).checked()
    assert np.abs(few - many).max() > 0.01
    np.testing.assert_allclose(averaged, (3 * few + 12 * many) / 15, atol=1e-6)


@pytest.mark.parametrize("sizes", [(5, 1, 40), (0, 7), (3, 0, 0, 2)])
def test_pooled_advantages_have_the_moments_of_all_ranks_values(sizes):
    rng = np.random.default_rng(0)
    parts = [rng.normal(100 * index, 1 + index, size) for index, size in enumerate(sizes)]
    whole = np.concatenate(parts)
    assert pooled_moments([sums_of(part) for part in parts]) == pytest.approx((whole.mean(), whole.std(ddof=1)))
