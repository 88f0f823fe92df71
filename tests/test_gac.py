"""GAC's maths, its options, and the faults that other implementations have."""

import math
from copy import deepcopy
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

from sb3_ext import GAC, NonFiniteError, evaluate, load, make_vec_env
from sb3_ext.algorithms.gac import gac
from sb3_ext.algorithms.gac.alpha import Alpha
from sb3_ext.nn import ops
from sb3_ext.training.off_policy import buffered
from sb3_ext.training.off_policy.replay import sample_arrays, sample_tensors
from tests.envs import Clock, NoiseEnv, box
from tests.helpers import OnStep, Rows, assert_same, weights
from tests.test_mmd import double_sum, every_kernel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAMPLERS = {"tuned": sample_arrays, "torch": sample_tensors}


def small(env=None, policy="MlpPolicy", **kwargs):
    settings = {"seed": 0, "buffer_size": 500, "learning_starts": 20, "batch_size": 9, "policy_kwargs": {"net_arch": [13, 7]}}
    return GAC(policy, NoiseEnv() if env is None else env, **{**settings, **kwargs})


def gradient_of(network):
    return th.cat([parameter.grad.flatten() for parameter in network.parameters()]).numpy().copy()


def losses_without_a_step(model, n_rows, seed):
    model.lr_schedule = lambda _: 0.0
    np.random.seed(seed)
    model.train(1, n_rows)
    return [model.logger.name_to_value[f"train/{name}"] for name in ("critic_loss", "actor_loss", "mmd")]


def test_the_losses_are_those_of_a_loop_over_samples(backend):
    options = {"reward_scale": 3.0, "alpha": 0.7, "n_action_samples": 5, "n_critic_samples": 2, "n_nominal_samples": 5}
    model = small(backend=backend, gamma=0.9, **options).learn(60)
    policy = model.policy
    np.random.seed(0)
    samples = model.replay_buffer.sample(30)
    assert 0 < samples.dones.sum() < 30
    next_latents, latents = policy.draw_latents(30, 1), policy.draw_latents(30, 5)
    uniform = np.random.uniform(-1, 1, (30, 5, 2)).astype(np.float32)

    def act(obs, latent):
        return policy.actor.net(th.cat([obs, th.tensor(latent)])).tanh()

    def values(critics, obs, action):
        return [network(th.cat([obs, action])).item() for network in critics.q_networks]

    critic_loss, value, actions = 0, 0, []
    for row, (obs, action, next_obs, done, reward) in enumerate(zip(*samples[:5], strict=True)):
        future = min(values(policy.critic_target, next_obs, act(next_obs, next_latents[row, 0])))
        target = 3 * reward.item() + (0 if done else 0.9 * future)
        critic_loss += sum((each - target) ** 2 for each in values(policy.critic, obs, action)) / 30
        actions.append(th.stack([act(obs, latent) for latent in latents[row]]).detach())
        value += sum(min(values(policy.critic, obs, each)) for each in actions[-1][:2]) / 60
    distance = math.sqrt(double_sum(np.stack(actions), uniform, "energy").mean())
    losses = losses_without_a_step(model, 30, seed=0)
    assert losses == pytest.approx([critic_loss, 0.7 * distance - value, distance], rel=1e-4)


@every_kernel
@pytest.mark.parametrize("seed", range(3))
def test_tuned_gradients_are_autograds(kernel, seed):
    rng = np.random.default_rng(seed)
    n_rows, n_samples, n_actions = rng.integers(1, 70), rng.integers(2, 6), rng.integers(1, 20)
    policy_kwargs = {
        "net_arch": {name: rng.integers(1, 80, rng.integers(3)).tolist() for name in ("pi", "qf")},
        "activation_fn": [None, nn.Tanh, nn.ReLU][seed],
        "n_critics": [2, 1, 3][seed],
    }
    options = {"kernel": kernel, "alpha": 1.3, "reward_scale": 2.0, "n_action_samples": n_samples}
    options |= {"n_critic_samples": rng.integers(1, n_samples + 1), "n_nominal_samples": n_samples if seed else 100}
    model = small(NoiseEnv(box(int(rng.integers(1, 9))), box(int(n_actions))), policy_kwargs=policy_kwargs, **options)
    model.learn(40)
    results = []
    for model.backend in ("tuned", "torch"):
        state = model.state_dict()
        losses = losses_without_a_step(model, n_rows, seed)
        results.append((losses, gradient_of(model.critic), gradient_of(model.actor)))
        model.load_state_dict(state)
    for ours, autograds in zip(*results, strict=True):
        np.testing.assert_allclose(ours, autograds, rtol=1e-3, atol=1e-5 * np.abs(autograds).max())


def goal_env():
    return BitFlippingEnv(4, continuous=True, max_steps=5)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (NoiseEnv, {}),
        (NoiseEnv, {"n_steps": 3, "kernel": "gaussian", "alpha": 0.3}),
        (NoiseEnv, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}),
        (NoiseEnv, {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2)), "train_freq": 5, "gradient_steps": -1}),
        (NoiseEnv, {"learning_rate": LinearSchedule(1e-3, 0, 1), "latent_distribution": "uniform"}),
        (lambda: NoiseEnv(spaces.MultiDiscrete([5, 2])), {"kernel": "mean_action"}),
        (lambda: NoiseEnv(spaces.Dict(b=box(2, 3), a=spaces.Discrete(3))), {"policy": "MultiInputPolicy"}),
        (goal_env, {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}),
    ],
)
@pytest.mark.parametrize("normalize", [False, True])
def test_both_back_ends_train_alike(env, options, normalize):
    normalize = normalize and {"norm_obs": isinstance(env().observation_space, spaces.Box)}
    tuned, torch = (
        small(make_vec_env(env, 2, seed=0, normalize=normalize), backend=name, **deepcopy(options)).learn(60)
        for name in ("tuned", "torch")
    )
    assert tuned._n_updates >= 20
    np.testing.assert_allclose(weights(tuned), weights(torch), atol=2e-4)
    assert tuned._alpha.value == pytest.approx(torch._alpha.value, rel=1e-4)


def test_it_learns_from_its_defaults():
    class Copy(NoiseEnv):
        def _observe(self):
            self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
            return self.obs

        def step(self, action):
            reward = -10 * abs(float(action[0] - self.obs[0]))
            return self._observe(), reward, True, False, {}

    model = GAC("MlpPolicy", Copy(box(1), box(1)), seed=0).learn(600)
    assert model.active_backend == "tuned"
    assert evaluate(model, Copy(box(1), box(1)), n_episodes=50).mean_reward > -1  # At random it is -6.7.


def test_images_and_hooks_run_on_torch():
    images = small(NoiseEnv(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "CnnPolicy")
    before = weights(images.actor)
    assert images.learn(24).active_backend == "torch"
    assert not np.array_equal(weights(images.actor), before)

    model, calls = small(), []

    def add_hook(callback):
        if callback.num_timesteps == 30:
            model.critic.register_forward_hook(lambda *_: calls.append(model.num_timesteps))

    model.learn(32, OnStep(add_hook))
    assert sorted(set(calls)) == [30, 31, 32]


def test_alpha_follows_torchs_adam_and_beta_its_rule():
    alpha, log_alpha, beta = Alpha("auto_1.2", "energy", 1.0, 1.8), nn.Parameter(th.tensor(1.2).double().log()), 0.3
    optimizer, rng, betas = th.optim.Adam([log_alpha], 0.02), np.random.default_rng(0), set()
    for step in range(1, 1501):
        distance = rng.uniform(0, 2 if step < 500 else 0.2)
        loss = log_alpha.abs() if log_alpha.abs() > 5 else log_alpha * (beta - distance)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 and not 1.0 <= log_alpha.exp() <= 1.8:
            beta = min(beta + 0.01, 4) if log_alpha.exp() > 1.8 else max(beta - 0.01, 0.3)
        alpha.update(distance, 0.02)
        assert (alpha.value, alpha.beta) == pytest.approx((log_alpha.exp().item(), beta), rel=1e-5)
        betas.add(round(beta, 2))
    assert len(betas) > 5 and alpha.value < 0.01


@pytest.mark.parametrize("alpha", [0, 0.25])
def test_a_fixed_alpha_stays(alpha):
    log = Rows(model := small(alpha=alpha))
    model.learn(60, log_interval=1)
    assert log.rows[-1]["train/alpha"] == alpha and "train/beta" not in log.rows[-1]


@pytest.mark.parametrize(("n_nominal", "draws_uniform"), [(5, True), (50, False)])
def test_the_arguments_reach_the_losses(n_nominal, draws_uniform, monkeypatch):
    model = small(n_action_samples=5, alpha=0.5, kernel="gaussian", n_critic_samples=3, n_nominal_samples=n_nominal)
    monkeypatch.setattr(gac, "distance_from_uniform", Mock(wraps=gac.distance_from_uniform))
    model.learn(22, OnStep(lambda callback: setattr(model, "alpha", callback.num_timesteps / 100)))
    actions, uniform, *settings = gac.distance_from_uniform.call_args.args
    assert (actions.shape[1], uniform is not None, settings) == (5, draws_uniform, ["gaussian", n_nominal])
    assert model.logger.name_to_value["train/alpha"] == 0.22


def test_options_passed_to_load_take_effect(tmp_path):
    small().learn(30).save(tmp_path / "model")
    loaded = load(tmp_path / "model", eval_latent_scale=0.5, alpha="auto_3", policy_kwargs={"net_arch": [13, 7]})
    assert (loaded.policy.eval_latent_scale, loaded._alpha.value) == (0.5, pytest.approx(3))


def test_a_her_model_loads_without_an_env_and_trains_on_without_its_buffer(tmp_path):
    small(goal_env(), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(30).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert -5 <= evaluate(loaded, goal_env, n_episodes=2).mean_reward <= 0
    loaded.set_env(goal_env())
    assert 10 + 5 <= loaded.learn(10, reset_num_timesteps=False)._n_updates <= 10 + 10


def test_updates_begin_at_learning_starts_while_actions_stay_random(backend):
    model, updates = small(backend=backend, learning_rate=0, learning_starts=10, random_steps=30), []
    nn.init.constant_(model.actor.net[-1].bias, 100)
    model.learn(40, OnStep(lambda _: updates.append(model._n_updates)))
    assert updates == [0] * 11 + list(range(1, 30))
    assert (model.replay_buffer.actions[:40, 0] == 1).all(axis=1).tolist() == [False] * 30 + [True] * 10


def test_deterministic_actions_repeat_unless_the_narrowed_latent_is_asked_for(tmp_path):
    model, obs = small().learn(30), np.zeros((500, 4), np.float32)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    generator_state = np.random.get_state()
    actions = model.predict(obs, deterministic=True)[0]
    assert_same(np.random.get_state(), generator_state)
    np.testing.assert_allclose(actions, np.tile(model.predict(obs[0], deterministic=True)[0], (500, 1)), atol=1e-6)
    for loaded in (load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        assert_same(loaded.predict(obs, deterministic=True)[0], actions)
    narrowed = small(eval_latent_scale=0.5, policy_kwargs={"net_arch": [], "init_gain": 0.01})
    ratio = narrowed.predict(obs, deterministic=True)[0].std(axis=0) / narrowed.predict(obs)[0].std(axis=0)
    assert ratio == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize(("n_actions", "latent_dim"), [(1, 1), (6, 6), (80, 16)])
def test_the_default_latent_stays_small(n_actions, latent_dim):
    assert small(NoiseEnv(action_space=box(n_actions))).actor.net[0].in_features == 4 + latent_dim


def test_the_env_gets_its_own_range_and_the_buffer_the_actors(backend):
    low, high, received = np.array([-3, 0, 2], np.float32), np.array([1, 1, 7], np.float32), []
    model = small(NoiseEnv(action_space=spaces.Box(low, high)), backend=backend)
    model.learn(60, OnStep(lambda callback: received.append(callback.locals["actions"][0])))
    stored = model.replay_buffer.actions[:60, 0]
    np.testing.assert_allclose(received, low + (stored + 1) / 2 * (high - low), atol=1e-6)
    assert (stored.min(axis=0) < -0.5).all() and np.abs(stored).max() <= 1


def test_the_actors_step_computes_no_gradient_for_the_critics(backend):
    model = small(backend=backend).learn(30)
    actor, critics = model.networks
    before = gradient_of(model.critic)
    batch = SAMPLERS[backend](model.replay_buffer, 9, None, 0.99)
    latents = ops.constant(model.policy.draw_latents(9, 1), like=batch.actions)
    actor.minimize(critics(batch.observations, actor(batch.observations, latents)[:, 0]).mean())
    assert_same(gradient_of(model.critic), before)


@pytest.mark.parametrize("arch", [[11, 5], (11, 5), {"pi": (11, 5), "qf": [11, 5]}])
def test_layers_have_the_widths_asked_for_and_the_arguments_are_left_alone(arch):
    kwargs = deepcopy(before := {"net_arch": arch})
    model = small(policy_kwargs=kwargs)
    assert kwargs == before
    for network in (model.actor.net, *model.critic.q_networks, *model.critic_target.q_networks):
        assert [layer.out_features for layer in network[:-1:2]] == [11, 5]


@pytest.mark.parametrize("distribution", ["uniform", "gaussian"])
def test_acting_and_both_losses_draw_the_same_kind_of_latent(distribution):
    model, latents = small(latent_distribution=distribution), {}
    model.actor.register_forward_pre_hook(lambda _, inputs: latents.setdefault(inputs[1].shape[:2], []).append(inputs[1]))
    model.learn(60)
    assert set(latents) == {(1, 1), (9, 1), (9, 4)}
    assert [th.cat(each).abs().max() <= 1 for each in latents.values()] == [distribution == "uniform"] * 3


@pytest.mark.parametrize(("terminates", "discount"), [(False, 0.9), (True, 0.0)])
def test_a_time_limit_is_bootstrapped_and_a_fall_on_the_last_step_is_not(backend, terminates, discount):
    model = small(gym.wrappers.TimeLimit(Clock(5, terminates), 5), backend=backend).learn(20)
    batch = SAMPLERS[backend](model.replay_buffer, 100, None, 0.9)
    times, discounts = batch.next_observations[:, 0], batch.discounts[:, 0]
    assert set(times.tolist()) == {1, 2, 3, 4, 5}
    np.testing.assert_allclose(discounts, np.where(times == 5, discount, 0.9))


def test_parallel_observers_count_every_step_and_update_in_blocks():
    log = Rows(model := small(make_vec_env(Clock, 3), train_freq=50, gradient_steps=50))
    model.learn(300, log_interval=1)
    assert (log.rows[-1]["time/total_timesteps"], model._n_updates, model.replay_buffer.size()) == (300, 100, 100)


def test_a_delayed_actor_and_alpha_step_less_often_than_the_critics(backend):
    model = small(backend=backend, policy_delay=3).learn(31)
    steps = [part.optimizer.state_dict()["state"][0]["step"] for part in (model.critic, model.actor)]
    assert (*steps, model._alpha.state_dict()["n_steps"]) == (11, 3, 3)


def test_a_saved_model_holds_alpha_beta_their_block_and_the_optimisers(tmp_path, backend):
    model = small(backend=backend, alpha="auto_3", alpha_min=1, alpha_max=2).learn(93)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded._alpha.state_dict() == model._alpha.state_dict()
    assert (loaded._alpha.beta, loaded._alpha.band, loaded._alpha.state_dict()["n_steps"]) == (0.31, (1, 2), 73)
    assert_same(loaded.get_parameters(), model.get_parameters())
    assert loaded.critic.optimizer.state_dict()["state"][0]["step"] == 73


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPole-v1"}, "needs continuous actions.*Use PPO"),
        ({"env": NoiseEnv(action_space=box(2, bound=np.inf))}, "finite lower and upper bound.*Give it bounds"),
        ({"n_action_samples": 1}, "n_action_samples must be a whole number from 2"),
        ({"n_critic_samples": 5}, "Lower n_critic_samples"),
        ({"alpha_min": 2, "alpha_max": 1}, "alpha_min <= alpha_max"),
        ({"alpha": "automatic"}, "'auto_1.2'"),
        ({"alpha": -1}, "alpha must be a number from 0"),
        ({"kernel": "gausian"}, "Unknown kernel.*gaussian"),
        ({"env": NoiseEnv(action_space=box(2, bound=np.finfo(np.float32).max))}, "finite lower and upper bound"),
        ({"env": VecFrameStack(make_vec_env(NoiseEnv, normalize=True), 2)}, "FrameStackObservation around each env"),
        ({"random_steps": None}, "random_steps must be a whole number from 0"),
        ({"tau": 5}, "tau must be between 0 and 1"),
        ({"policy_kwargs": {"latent_dim": 5}}, "Pass latent_dim= to GAC"),
        ({"reward_scale": 0}, "reward_scale must be positive"),
        ({"latent_dim": 0}, "latent_dim must be a whole number"),
        ({"latent_distribution": "normal"}, "'gaussian' or 'uniform'"),
        ({"backend": "tuned", "policy_kwargs": {"activation_fn": nn.Softsign}}, "Softsign.*Pass backend='auto'"),
    ],
)
def test_bad_arguments_are_refused_with_the_cure(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


def test_a_buffer_that_will_not_fit_gives_its_size(monkeypatch):
    monkeypatch.setattr(buffered, "available_memory", lambda: 10**8)
    with pytest.warns(UserWarning, match=r"1,000,000 transitions takes 0\.8 GB.*0\.1 GB are free\. Lower buffer_size"):
        buffer = small(NoiseEnv(box(100)), buffer_size=10**6).replay_buffer
    assert sum(each.nbytes for each in vars(buffer).values() if isinstance(each, np.ndarray)) == 820 * 10**6


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"reward": np.nan}, "step 30.*a reward"), ({"obs": np.full(4, np.inf)}, "step 30"), ({"reward": 1e30}, "the critics")],
)
def test_non_finite_values_stop_the_run_before_the_weights(backend, fault, message):
    model = small(Clock(fault=lambda step, result: result.update(fault if step == 30 else {})), backend=backend)
    with pytest.raises(NonFiniteError, match=message):
        model.learn(200)
    assert np.isfinite(weights(model)).all()


@pytest.mark.gpu
def test_cuda_trains_like_the_cpu():
    cuda, cpu = (small(device=device, backend="torch").learn(40) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(weights(cuda), weights(cpu), atol=1e-3)
