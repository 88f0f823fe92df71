"""DDPG against SB3's, its options, and dm_control."""

import copy
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule, set_random_seed

from sb3_ext import DDPG, PrioritizedReplayBuffer, evaluate, load, make_vec_env
from sb3_ext.cli import main
from tests.envs import Clock, NoiseEnv, TwoRobots, box
from tests.helpers import OnStep, Rows, assert_same, weights
from tests.simulators import skip_if_unavailable
from tests.test_cli import in_empty_folder, train  # noqa: F401
from tests.test_resume import assert_resumes_exactly

SMALL = {"learning_rate": 1e-2, "buffer_size": 120, "learning_starts": 24, "batch_size": 8, "seed": 0}
WIDE = spaces.Box(np.float32([0, -4]), np.float32([2, 4]))


def noise_env(space=None, **kwargs):
    return make_vec_env(lambda: NoiseEnv(copy.deepcopy(space), WIDE), 2, **kwargs)


def small(env=None, cls=DDPG, policy_kwargs=None, **kwargs):
    env = env or noise_env()
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return cls(
        policy, env, **copy.deepcopy({**SMALL, "policy_kwargs": {"net_arch": [9, 6], **(policy_kwargs or {})}, **kwargs})
    )


def drift():
    return OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3), dt=1)


def update(model, n_steps=1):
    set_random_seed(1)
    model.train(n_steps, 16)


def twin_of(stock, **kwargs):
    ours = small(stock.env, **kwargs)
    ours.set_parameters(copy.deepcopy(stock.get_parameters()))
    ours.replay_buffer = stock.replay_buffer
    Rows(ours)
    return ours


@pytest.mark.parametrize(
    ("space", "kwargs"),
    [
        (box(4), {"tau": 0.2}),
        (box(4), {"n_steps": 3, "policy_kwargs": {"n_critics": 2, "activation_fn": th.nn.Tanh}}),
        (spaces.Dict(a=box(2), b=box(1, 3)), {"policy_kwargs": {"share_features_extractor": True}}),
    ],
)
def test_with_the_options_off_updates_are_sb3s(space, kwargs, backend):
    stock = small(noise_env(space, normalize=True), sb3.DDPG, **kwargs).learn(80)
    ours = twin_of(stock, backend=backend, **kwargs)
    for model in (ours, stock):
        update(model, 3)
    np.testing.assert_allclose(weights(ours), weights(stock), rtol=1e-3, atol=1e-6)
    for key in ("train/actor_loss", "train/critic_loss"):
        assert ours.logger.name_to_value[key] == pytest.approx(stock.logger.name_to_value[key], rel=1e-4)


def test_with_the_options_off_a_whole_run_is_sb3s(backend):
    ours, stock = (small(action_noise=drift(), **own).learn(60) for own in ({"backend": backend}, {"cls": sb3.DDPG}))
    np.testing.assert_allclose(ours.replay_buffer.actions, stock.replay_buffer.actions, atol=1e-4)
    np.testing.assert_allclose(weights(ours), weights(stock), atol=1e-4)


def test_the_critics_clip_rate_and_decay_and_the_actors_decay_reach_their_own_optimisers(backend):
    stock = small(cls=sb3.DDPG).learn(80)
    options = {"critic_max_grad_norm": 0.01, "actor_weight_decay": 0.2, "critic_weight_decay": 0.05}
    ours = twin_of(stock, backend=backend, critic_learning_rate=lambda remaining: 0.003 * remaining, **options)
    stock._update_learning_rate = lambda _: None
    stock.actor.optimizer.param_groups[0].update(weight_decay=0.2)
    stock.critic.optimizer.param_groups[0].update(weight_decay=0.05, lr=0.003)
    stock.critic.optimizer.register_step_pre_hook(
        lambda *_: th.nn.utils.clip_grad_norm_(stock.critic.parameters(), 0.01) and None
    )
    for model in (ours, stock):
        update(model, 3)
    np.testing.assert_allclose(weights(ours), weights(stock), rtol=1e-3, atol=1e-6)


def test_targets_start_as_copies():
    policy = small().policy
    for name in ("actor", "critic"):
        assert_same(getattr(policy, f"{name}_target").state_dict(), getattr(policy, name).state_dict())


class Constant(ActionNoise):
    def __call__(self):
        return np.float32([0.5, -30])


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, lambda step: 1),
        ({"noise_schedule": LinearSchedule(1, 0, 1), "noise_floor": 0.3}, lambda step: max(1 - step / 40, 0.3)),
        ({"noise_decay": 0.9, "gradient_steps": 2, "noise_floor": 0.01}, lambda step: max(0.9 ** (2 * step), 0.01)),
    ],
)
def test_any_noise_is_annealed_to_its_floor_and_the_action_is_clipped(options, scale, backend):
    env = make_vec_env(lambda: NoiseEnv(action_space=WIDE))
    model = small(env, action_noise=Constant(), learning_starts=0, learning_rate=0, backend=backend, **options).learn(40)
    buffer = model.replay_buffer
    plain = model.policy.scale_action(model.predict(buffer.observations[:40, 0])[0])
    expected = (plain + np.outer([scale(step) for step in range(40)], [0.5, -30])).clip(-1, 1)
    np.testing.assert_allclose(buffer.actions[:40, 0], expected, atol=1e-5)
    assert model.logger.name_to_value["rollout/noise_scale"] == pytest.approx(scale(39))


def test_several_envs_get_their_gaussian_noise_once_and_annealed():
    shift = NormalActionNoise(np.full(2, 0.25), np.zeros(2))
    model = small(make_vec_env(NoiseEnv, 2), action_noise=shift, noise_schedule=0.5, learning_starts=0, learning_rate=0)
    buffer = model.learn(8).replay_buffer
    np.testing.assert_allclose(buffer.actions[:4, 0] - model.predict(buffer.observations[:4, 0])[0], 0.125, atol=1e-5)


@pytest.mark.parametrize("callback", [None, OnStep])
def test_the_drift_of_noise_starts_anew_with_each_envs_episode_and_not_with_updates(callback):
    lengths = iter([3, 5])
    env = make_vec_env(lambda: Clock(next(lengths)), 2)
    rising = OrnsteinUhlenbeckActionNoise(np.full(2, 0.5), np.zeros(2), theta=0.5, dt=1)
    model = small(env, action_noise=rising, learning_starts=0, learning_rate=0).learn(40, callback and callback())
    obs = model.replay_buffer.observations[:20].reshape(40, 4)
    noise = model.replay_buffer.actions[:20].reshape(40, 2) - model.predict(obs)[0]
    np.testing.assert_allclose(noise[:, 0], 0.5 * (1 - 0.5 ** (obs[:, 0] + 1)), atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_resumes_exactly_with_every_option(backend, tmp_path):
    options = {"noise_schedule": lambda remaining: remaining**2, "noise_decay": 0.99, "critic_max_grad_norm": 0.1}
    options |= {"critic_learning_rate": LinearSchedule(0.02, 0, 1), "critic_weight_decay": 0.01, "action_noise": drift()}
    build = partial(small, backend=backend, **options)
    assert_resumes_exactly(tmp_path, partial(noise_env, normalize=True), build, save_replay_buffer=True)


def test_files_pass_between_it_and_sb3(tmp_path):
    (model := small(action_noise=drift()).learn(60)).save(tmp_path / "ours")
    assert_same(weights(stock := sb3.DDPG.load(tmp_path / "ours", noise_env())), weights(model))
    stock.learn(40).save(tmp_path / "stock")
    assert load(tmp_path / "stock", noise_env(), noise_decay=0.5).learn(40).active_backend == "tuned"


@pytest.mark.parametrize(
    "kwargs",
    [
        {"noise_decay": 1.5},
        {"noise_floor": -1},
        {"noise_schedule": None},
        {"critic_learning_rate": np.nan},
        {"actor_weight_decay": "1"},
    ],
)
def test_a_bad_option_is_refused_at_once(kwargs):
    with pytest.raises(ValueError, match=f"{next(iter(kwargs))} must be (a number from|between) 0"):
        small(action_noise=drift(), **kwargs)


def test_a_frozen_actor_stays_while_the_critic_learns_and_a_decay_can_be_taken_back(tmp_path):
    (model := small(critic_weight_decay=0.1)).actor.requires_grad_(False)
    before = [part.parameters_to_vector() for part in (model.actor, model.critic)]
    model.learn(40).save(tmp_path / "model")
    assert_same(model.actor.parameters_to_vector(), before[0])
    assert not np.array_equal(model.critic.parameters_to_vector(), before[1])
    assert load(tmp_path / "model", critic_weight_decay=None).critic.optimizer.param_groups[0]["weight_decay"] == 0


def test_a_prioritized_buffer_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="DDPG never updates priorities"):
        small(replay_buffer_class=PrioritizedReplayBuffer)


def test_a_schedule_without_noise_is_refused(tmp_path):
    small().save(tmp_path / "model")
    with pytest.raises(ValueError, match="no action_noise"):
        DDPG.load(tmp_path / "model", noise_decay=0.5)
    with pytest.raises(ValueError, match="no action_noise to anneal"):
        small(noise_decay=0.9)


@pytest.mark.filterwarnings("ignore")
def test_dm_controls_time_limit_is_a_truncation():
    skip_if_unavailable("dm_control/cartpole-swingup-v0")
    model = small(make_vec_env("dm_control/cartpole-swingup-v0"), buffer_size=1100, learning_starts=1000).learn(1002)
    buffer = model.replay_buffer
    assert (buffer.dones.nonzero()[0].tolist(), buffer.timeouts.nonzero()[0].tolist()) == ([999], [999])
    assert model.active_backend == "tuned"


def test_it_learns_to_copy_its_observation():
    model = DDPG("MlpPolicy", TwoRobots(1), action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.3)), seed=0).learn(400)
    assert evaluate(model, lambda: TwoRobots(1), 50, seed=0).mean_reward > -0.3


@pytest.mark.parametrize("algo", ["sac", "td3", "sac --stock", "td3 --stock", "ddpg --stock", "dqn --stock", "ddpg", "dqn"])
def test_the_command_resumes_any_off_policy_run_exactly_with_its_buffer(algo):
    env = "CartPole-v1" if "dqn" in algo else "Pendulum-v1"
    sizes = "buffer_size:200 learning_starts:20 batch_size:8 policy_kwargs:dict(net_arch=[8])"
    run = train(f"--algo {algo} --env {env} -n 80 --save-freq 40 --eval-freq -1 -params {sizes}")
    expected = weights(load(run / env))
    for path in (run / f"{env}.zip", *run.glob("*_80_steps.*")):
        path.unlink()
    assert main(["train", "--resume", str(run)]) == 0
    assert_same(weights(load(run / env)), expected)
