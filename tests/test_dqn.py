"""DQN against SB3's with the options off, and against the definitions with them on."""

import copy
import itertools
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import obs_as_tensor, set_random_seed
from stable_baselines3.dqn.policies import DQNPolicy
from torch.distributions import Categorical

from sb3_ext import DQN, CheckpointCallback, NonFiniteError, PrioritizedReplayBuffer, SmallCNN, evaluate, load, make_vec_env
from sb3_ext.algorithms.dqn.noise import distance_of_epsilon
from sb3_ext.nn.kernels import q_learning
from sb3_ext.persistence import replay_files
from tests.envs import NoiseEnv, box
from tests.helpers import OnStep, Rows, assert_same, weights
from tests.test_resume import assert_resumes_exactly

OPTIONS = ("double_q", "dueling", "prioritized_replay", "param_noise")
EVERY_OPTION = dict.fromkeys(OPTIONS, True)
SMALL = {
    "learning_rate": 1e-2,
    "buffer_size": 120,
    "learning_starts": 24,
    "batch_size": 8,
    "target_update_interval": 20,
    "seed": 0,
}
SPACES = {
    "box": (box(4), "MlpPolicy"),
    "discrete": (spaces.Discrete(5), "MlpPolicy"),
    "dict": (spaces.Dict(a=box(2), b=spaces.MultiDiscrete([2, 3])), "MultiInputPolicy"),
    "image": (spaces.Box(0, 255, (7, 7, 1), np.uint8), "CnnPolicy"),
    "frames": (spaces.Box(0, 255, (4, 36, 36), np.uint8), "CnnPolicy"),
}


def noise_env(kind="box", n_envs=2, **kwargs):
    return make_vec_env(lambda: NoiseEnv(copy.deepcopy(SPACES[kind][0]), spaces.Discrete(3)), n_envs, **kwargs)


def small(env=None, kind="box", cls=DQN, **kwargs):
    policy_kwargs = {"net_arch": [9, 6]} | ({"features_extractor_class": SmallCNN} if kind == "image" else {})
    return cls(
        kwargs.pop("policy", SPACES[kind][1]), env or noise_env(kind), **{**SMALL, "policy_kwargs": policy_kwargs, **kwargs}
    )


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [
        ("box", {}),
        ("box", {"n_steps": 3, "max_grad_norm": 0.01}),
        ("discrete", {"gamma": 0.5}),
        ("dict", {}),
        ("image", {}),
        ("frames", {"learning_rate": 1e-4}),
    ],
)
def test_with_the_options_off_updates_are_sb3s(kind, kwargs, backend):
    stock = small(noise_env(kind, normalize=kind == "box"), kind, sb3.DQN, **kwargs).learn(150)
    ours = small(stock.env, kind, backend="auto" if kind in ("image", "frames") else backend, **kwargs)
    ours.set_parameters(copy.deepcopy(stock.get_parameters()))
    ours.replay_buffer, logs = stock.replay_buffer, [Rows(each) for each in (ours, stock)]
    for model in (ours, stock):
        set_random_seed(1)
        model.train(3, 16)
        model.logger.dump()
    np.testing.assert_allclose(weights(ours), weights(stock), rtol=1e-4, atol=1e-6)
    assert logs[0].rows[0]["train/loss"] == pytest.approx(logs[1].rows[0]["train/loss"], rel=1e-4)


@pytest.mark.parametrize("callback", [None, OnStep])
def test_with_the_options_off_a_whole_run_and_its_logs_are_sb3s(callback, backend):
    models = []
    for build in (partial(small, backend=backend), partial(small, cls=sb3.DQN)):
        log = Rows(model := build(tau=0.3, exploration_fraction=0.8))
        models.append((model.learn(200, callback and callback()), log))
    (ours, own_log), (stock, stock_log) = models
    assert type(ours.policy) is type(stock.policy)
    assert_same(ours.replay_buffer.actions, stock.replay_buffer.actions)
    assert_same(ours.replay_buffer.next_observations, stock.replay_buffer.next_observations)
    np.testing.assert_allclose(weights(ours), weights(stock), rtol=1e-3, atol=1e-5)
    added = {"rollout/ep_rew_median", "rollout/ep_rew_min"}
    assert [set(row) for row in own_log.rows] == [set(row) | added for row in stock_log.rows]


def values_by_definition(network, obs):
    """In float64, from the weights alone."""

    def stream(modules):
        x = obs.double()
        for module in modules:
            if isinstance(module, th.nn.Linear):
                x = x @ module.weight.double().T + module.bias.double()
            elif isinstance(module, th.nn.LayerNorm):
                x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
            else:
                x = module(x)
        return x

    if isinstance(head := network.q_net, th.nn.Sequential):
        return stream(head)
    return stream(head.value) + stream(head.advantage) - stream(head.advantage).mean(1, keepdim=True)


@pytest.mark.parametrize("options", list(itertools.product([False, True], repeat=4)))
def test_an_update_follows_the_definitions_under_every_mix_of_options(options, backend):
    policy_kwargs = {"net_arch": [19, 6], "activation_fn": th.nn.Tanh if sum(options) == 2 else th.nn.ReLU}
    mix = dict(zip(OPTIONS, options, strict=True))
    model = small(backend=backend, n_steps=2, gamma=0.8, policy_kwargs=policy_kwargs, target_update_interval=999, **mix).learn(
        150
    )
    with th.no_grad():  # So that the two networks disagree.
        for tensor in model.policy.parameters():
            tensor.normal_(0, 0.6)
    model.max_grad_norm, twin, buffer = 0.01, copy.deepcopy(model.policy), model.replay_buffer
    np.random.seed(1)
    batch = buffer.sample(37)
    next_values, choosing = (values_by_definition(each, batch.next_observations) for each in (twin.q_net_target, twin.q_net))
    assert (next_values.argmax(1) != choosing.argmax(1)).any()
    best = next_values[range(37), (choosing if mix["double_q"] else next_values).argmax(1)]
    targets = (batch.rewards + (1 - batch.dones) * batch.discounts * best[:, None]).detach()
    errors = (values_by_definition(twin.q_net, batch.observations).gather(1, batch.actions) - targets).abs()
    loss = (getattr(batch, "weights", 1) * th.where(errors < 1, errors**2 / 2, errors - 0.5)).mean()
    expected = th.cat([each.flatten() for each in th.autograd.grad(loss, list(twin.q_net.parameters()))])
    assert expected.norm() > 0.01
    np.random.seed(1)
    model.train(1, 37)
    gradient = th.cat([each.grad.flatten() for each in model.q_net.parameters()])
    np.testing.assert_allclose(gradient, expected * 0.01 / expected.norm(), rtol=1e-3, atol=1e-7)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    if mix["prioritized_replay"]:
        leaves = buffer._sums[len(buffer._mins) + batch.indices]
        np.testing.assert_allclose(leaves, (errors.detach()[:, 0] + 1e-6) ** 0.6, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_a_time_limit_is_not_terminal(options):
    env = make_vec_env(lambda: NoiseEnv(action_space=spaces.Discrete(2), time_limit=3, end_chance=0))
    buffer = small(env, **options).learn(60).replay_buffer
    assert buffer.dones.any()
    assert not buffer.sample(200).dones.any()


@pytest.mark.parametrize(("steps", "expected"), [(None, lambda at: at / 200), (100, lambda at: min(at / 100, 1))])
def test_beta_rises_to_one(steps, expected):
    model, seen = small(prioritized_replay=True, prioritized_replay_beta0=0.2, prioritized_replay_beta_iters=steps), {}
    model.learn(200, OnStep(lambda _: seen.update({model.num_timesteps - 2: model.replay_buffer.beta})))
    assert [seen[at] for at in (32, 96, 192)] == pytest.approx([0.2 + 0.8 * expected(at) for at in (32, 96, 192)])


def test_each_env_acts_greedily_with_its_own_copy_which_lasts_an_episode_and_has_noise_only_on_linear_layers():
    model, history = small(noise_env("image", 3), "image", param_noise=True, learning_starts=0, learning_rate=0), []

    def watch(callback):
        networks = [model._noise._copies[env].network for env in range(3)]
        obs = obs_as_tensor(model._last_obs, "cpu")
        assert callback.locals["actions"].tolist() == [each(obs)[env].argmax() for env, each in enumerate(networks)]
        history.append(([each.parameters_to_vector() for each in networks], callback.locals["dones"]))

    model.learn(90, OnStep(watch))
    for (before, dones), (after, _) in itertools.pairwise(history):
        assert [not np.array_equal(*pair) for pair in zip(before, after, strict=True)] == dones.tolist()
    is_linear = np.concatenate([np.full(each.numel(), ".cnn." not in name) for name, each in model.q_net.named_parameters()])
    noise = np.array(history[0][0]) - model.q_net.parameters_to_vector()
    assert not noise[:, ~is_linear].any()
    np.testing.assert_allclose(np.cov(noise[:, is_linear]), 1e-4 * np.eye(3), atol=6e-6)


@pytest.mark.parametrize("options", [{"layer_norm": False}, {"dueling": True}])
def test_the_distance_is_that_of_perturbing_every_weight(options, backend):
    model, obs = small(param_noise=True, backend=backend, **options), np.float32([[1, -2, 0.5, 3]])
    vector, twin, distances = model.q_net.parameters_to_vector(), copy.deepcopy(model.q_net), []
    with th.no_grad():
        values = twin(th.tensor(obs))
        for _ in range(1500):
            twin.load_from_vector((vector + np.random.normal(0, 0.1, len(vector))).astype(np.float32))
            distances.append(
                th.distributions.kl_divergence(Categorical(logits=values), Categorical(logits=twin(th.tensor(obs)))).item()
            )
    (q_function,) = model.networks
    measured = q_function.noise_distance(q_function.observe(obs.repeat(20_000, axis=0), model.observation_space), 0.1)
    assert measured == pytest.approx(np.mean(distances), abs=4 * np.std(distances) / 1500**0.5)
    assert model.active_backend == backend


def test_the_divergence_and_its_threshold_follow_their_definitions():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 4)).astype(np.float32)
    p, q = (th.distributions.Categorical(logits=th.tensor(each)) for each in (first, second))
    expected = th.distributions.kl_divergence(p, q).mean().item()
    assert q_learning.softmax_divergence(first, second) == pytest.approx(expected, rel=1e-5)
    assert q_learning.softmax_divergence(np.float32([[1e4, 0]]), np.float32([[0, 1e4]])) == pytest.approx(1e4)
    greedy, mixed = th.distributions.Categorical(th.eye(4)[0]), th.distributions.Categorical(0.7 * th.eye(4)[0] + 0.3 / 4)
    assert distance_of_epsilon(0.3, 4) == pytest.approx(th.distributions.kl_divergence(greedy, mixed).item(), rel=1e-5)


def test_the_scale_adapts_until_the_distance_is_that_of_epsilon_and_both_are_logged(backend):
    fixed = {"exploration_initial_eps": 0.2, "exploration_final_eps": 0.2}
    log = Rows(model := small(noise_env(n_envs=8), param_noise=True, learning_rate=0, backend=backend, **fixed))
    model.learn(8 * 600, log_interval=100)
    assert log.rows[0]["rollout/param_noise_scale"] < log.rows[-1]["rollout/param_noise_scale"] / 2
    assert log.rows[-1]["rollout/param_noise_distance"] == pytest.approx(distance_of_epsilon(0.2, 3), rel=0.25)


def test_noise_never_touches_evaluation_nor_evaluation_the_noise(backend):
    def trained(on_step):
        return small(backend=backend, **EVERY_OPTION).learn(120, OnStep(on_step))

    model = trained(lambda callback: evaluate(callback.model, noise_env(seed=1), 1) and None)
    assert_same(model.state_dict()["own"], trained(lambda _: None).state_dict()["own"])
    model._noise.sigma, obs = 100.0, np.random.uniform(-1, 1, (50, 4)).astype(np.float32)
    model.learn(40, reset_num_timesteps=False)
    assert_same(model.predict(obs, deterministic=True)[0], values_by_definition(model.q_net, th.tensor(obs)).argmax(1))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("box", {}),
        ("box", {**EVERY_OPTION, "n_steps": 3}),
        ("box", {**EVERY_OPTION, "backend": "torch"}),
        ("dict", {**EVERY_OPTION, "n_steps": 2}),
        ("dict", {"n_steps": 2}),
        ("image", {**EVERY_OPTION, "n_steps": 2}),
    ],
)
def test_it_resumes_exactly(kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr(replay_files, "BLOCK_BYTES", 600)
    build_env, build = partial(noise_env, kind, normalize=kind == "box"), partial(small, kind=kind, exploration_fraction=0.9)
    assert_resumes_exactly(tmp_path, build_env, partial(build, **options), save_replay_buffer=True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_files_pass_between_it_and_sb3_and_a_loaded_model_trains_on(tmp_path):
    (model := small(double_q=True, prioritized_replay=True).learn(60)).save(tmp_path / "ours")
    assert_same(weights(stock := sb3.DQN.load(tmp_path / "ours", noise_env())), weights(model))
    stock.learn(60).save(tmp_path / "stock")
    model = DQN.load(tmp_path / "stock", noise_env(), param_noise=True, prioritized_replay=True)
    assert_same(weights(model), weights(stock))
    assert not np.array_equal(weights(model.learn(60)), weights(stock))
    assert type(model.replay_buffer) is PrioritizedReplayBuffer
    with pytest.raises(ValueError, match="was built with dueling=False"):
        load(tmp_path / "ours", dueling=True)


def test_a_dueling_policy_saves_alone_and_a_model_moves_to_other_envs(tmp_path):
    model = small(**EVERY_OPTION).learn(60, CheckpointCallback(None, tmp_path, save_replay_buffer=True))
    for part in (model.policy, model.q_net):
        part.save(tmp_path / "part")
        assert_same(type(part).load(tmp_path / "part").parameters_to_vector(), part.parameters_to_vector())
    assert load(tmp_path / "rl_model_64_steps", noise_env(n_envs=3)).learn(60).num_timesteps == 60
    twin = copy.deepcopy(model)
    for each in (model, twin):
        set_random_seed(0)
        each.learn(60, reset_num_timesteps=False)
    assert_same(weights(twin), weights(model))


def test_a_buffer_of_ones_own_is_sampled_through_its_own_methods(backend):
    class Weightless(PrioritizedReplayBuffer):
        def sample(self, *args, **kwargs):
            return (batch := super().sample(*args, **kwargs))._replace(weights=0 * batch.weights)

    before = weights(model := small(replay_buffer_class=Weightless, backend=backend))
    assert_same(weights(model.learn(60)), before)
    assert model.replay_buffer._largest_priority > 1


def test_the_samples_of_a_uniform_buffer_of_ones_own_are_read_by_name_as_sb3_does(backend):
    class Own(ReplayBuffer):
        def sample(self, *args, **kwargs):
            return SimpleNamespace(indices=None, weights=0, **super().sample(*args, **kwargs)._asdict())

    ours, stock = (small(replay_buffer_class=Own, **own).learn(60) for own in ({"backend": backend}, {"cls": sb3.DQN}))
    np.testing.assert_allclose(weights(ours), weights(stock), atol=1e-5)


def test_a_network_put_in_sb3s_place_for_it_is_trained_as_in_sb3():
    models = []
    for cls in (DQN, sb3.DQN):
        models.append(model := small(cls=cls))
        model.q_net_target = copy.deepcopy(model.q_net)
        model.learn(80)
    np.testing.assert_allclose(*(model.q_net_target.parameters_to_vector() for model in models), atol=1e-6)
    assert not np.array_equal(*(each.q_net_target.parameters_to_vector() for each in (models[0], models[0].policy)))


def test_a_subclass_with_its_own_update_never_binds_kernels_and_a_model_can_be_pickled():
    own = small(cls=type("Own", (DQN,), {"train": sb3.DQN.train})).learn(80)
    assert (own._networks, own.active_backend) == (None, "torch")
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=200, **EVERY_OPTION).learn(120)
    assert_same(weights(pickle.loads(pickle.dumps(model))), weights(model))


def test_a_loss_that_is_not_finite_reaches_no_weight_and_no_priority(backend):
    model = small(prioritized_replay=True, backend=backend).learn(60)
    model.replay_buffer.rewards[:] = np.inf
    before = weights(model), model.replay_buffer._sums.copy()
    with pytest.raises(NonFiniteError, match="the Q-network"):
        model.train(1)
    assert_same((weights(model), model.replay_buffer._sums), before)


class OwnPolicy(DQNPolicy):
    pass


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"prioritized_replay_alpha": 1.5}, "prioritized_replay_alpha must be between 0 and 1"),
        ({"prioritized_replay_beta0": -0.1}, "prioritized_replay_beta0 must be between 0 and 1"),
        ({"prioritized_replay_beta_iters": 0}, "prioritized_replay_beta_iters must be"),
        ({"prioritized_replay": True, "replay_buffer_class": type("Own", (ReplayBuffer,), {})}, "which Own is not"),
        ({"prioritized_replay": True, "replay_buffer_class": sb3.HerReplayBuffer}, "which HerReplayBuffer is not"),
        ({"prioritized_replay": True, "optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"dueling": "false"}, "dueling must be True or False"),
        ({"prioritized_replay": True, "replay_buffer_kwargs": {"alpha": 0.9}}, "Pass prioritized_replay_alpha"),
        ({"dueling": True, "policy": OwnPolicy}, "dueling cannot change the network of OwnPolicy"),
    ],
)
def test_a_bad_option_is_refused_at_once(kwargs, message):
    with pytest.raises(ValueError, match=message):
        small(**kwargs)


def test_a_policy_of_ones_own_gets_noise_but_no_norms(backend):
    model = small(policy=OwnPolicy, param_noise=True, backend=backend).learn(60)
    assert (type(model.policy), model.active_backend, model.layer_norm) == (OwnPolicy, backend, False)
    assert model._noise.sigma > 0.01


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_it_learns_from_its_defaults(options):
    class Guess(NoiseEnv):
        """Pays for the sign of the first observation."""

        def _observe(self):
            self.obs = super()._observe()
            return self.obs

        def step(self, action):
            reward = float(action == (self.obs[0] > 0))
            return self._observe(), reward, True, False, {}

    env = partial(Guess, action_space=spaces.Discrete(2))
    assert evaluate(DQN("MlpPolicy", env(), seed=0, **options).learn(4000), env, 100, seed=0).mean_reward > 0.9


def test_its_state_has_the_phase_of_the_target_and_epsilon():
    trained, fresh = small().learn(72), small()
    fresh.load_state_dict(trained.state_dict())
    assert (fresh._n_calls, fresh.exploration_rate) == (36, trained.exploration_rate)
