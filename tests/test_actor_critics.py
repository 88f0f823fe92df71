"""SAC, TD3 and TQC against SB3's and sb3-contrib's, and their options."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from sb3_ext import DDPG, DQN, GAC, SAC, TD3, TQC, NonFiniteError, make_vec_env
from sb3_ext.nn.features import flat_features
from sb3_ext.training.off_policy.replay import sample_arrays
from tests.envs import NoiseEnv, box
from tests.helpers import OnStep, Rows, assert_same, weights
from tests.test_ddpg import noise_env, small
from tests.test_resume import assert_resumes_exactly

STOCK = {SAC: sb3.SAC, TD3: sb3.TD3, TQC: sb3_contrib.TQC}
every_class = pytest.mark.parametrize("cls", STOCK)
soft_classes = pytest.mark.parametrize("cls", [SAC, TQC])
HER = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 40}


def goal_env(n_envs=2, **kwargs):
    return make_vec_env(lambda: BitFlippingEnv(4, continuous=True, max_steps=5), n_envs, seed=0, **kwargs)


def gradients(model):
    return [each.grad.numpy().copy() for each in model.actor.parameters()]


def assert_updates_alike(cls, backend, env, n_updates=3, **kwargs):
    stock = small(env, STOCK[cls], **kwargs).learn(60)
    ours = small(env, cls, backend=backend, **kwargs)
    ours.set_parameters(copy.deepcopy(stock.get_parameters()))
    if getattr(stock, "log_ent_coef", None) is not None:
        ours.log_ent_coef.data.copy_(stock.log_ent_coef.data)
    ours.replay_buffer, ours._n_updates = stock.replay_buffer, stock._n_updates
    Rows(ours)
    for model in (ours, stock):
        set_random_seed(1)
        model.train(n_updates, 19)
    assert ours.active_backend == backend
    np.testing.assert_allclose(weights(ours), weights(stock), rtol=1e-3, atol=5e-6)
    for own, expected in zip(gradients(ours), gradients(stock), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-2, atol=1e-3 * np.abs(expected).max() + 1e-8)
    expected = {key: value for key, value in stock.logger.name_to_value.items() if key.startswith("train/")}
    assert dict(ours.logger.name_to_value) == pytest.approx(expected, rel=1e-3)


@every_class
@pytest.mark.parametrize(
    ("space", "kwargs"),
    [
        (box(4), {"tau": 0.2}),
        (box(2, 3), {"n_steps": 3, "policy_kwargs": {"n_critics": 3, "activation_fn": nn.Mish}}),
        (spaces.Dict(b=box(3), a=box(2)), {"policy_kwargs": {"optimizer_class": th.optim.AdamW, "net_arch": []}}),
        (box(4), {"policy_kwargs": {"optimizer_class": RMSpropTFLike, "share_features_extractor": True, "n_critics": 1}}),
    ],
)
def test_with_the_options_off_updates_are_stocks(cls, space, kwargs, backend):
    assert_updates_alike(cls, backend, noise_env(space, normalize=True), **kwargs)


@soft_classes
@pytest.mark.parametrize(
    "kwargs",
    [
        {"ent_coef": 0.3, "target_update_interval": 2, "tau": 0.3},
        {"ent_coef": "auto_0.2", "target_entropy": 1.5},
        {"use_sde": True},
        {"use_sde": True, "policy_kwargs": {"clip_mean": 0.1, "log_std_init": -1}},
        {"use_sde": True, "policy_kwargs": {"use_expln": True, "log_std_init": 0.02, "clip_mean": 0.0}},
    ],
)
def test_entropy_and_gsde_are_stocks(cls, kwargs, backend):
    assert_updates_alike(cls, backend, noise_env(), **kwargs)


def test_gsde_with_one_deviation_for_all_actions_is_stocks(backend):
    class Policy(SACPolicy):  # SB3's policy does not pass this option on.
        def make_actor(self, features_extractor=None):
            self.actor_kwargs["full_std"] = False
            return super().make_actor(features_extractor)

    with pytest.MonkeyPatch.context() as patch:
        for cls in (SAC, sb3.SAC):
            patch.setitem(cls.policy_aliases, "MlpPolicy", Policy)
        assert_updates_alike(SAC, backend, noise_env(), use_sde=True)


@every_class
def test_updates_with_hindsight_are_stocks(cls, backend):
    assert_updates_alike(cls, backend, goal_env(), **HER)


@pytest.mark.parametrize(
    ("cls", "kwargs"),
    [
        (SAC, {}),
        (SAC, {"use_sde": True, "sde_sample_freq": 3, "train_freq": 5, "use_sde_at_warmup": True}),
        (TQC, {"use_sde": True, "train_freq": 2}),
        (TD3, {"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.3))}),
    ],
)
@pytest.mark.parametrize("callback", [None, OnStep])
def test_a_whole_run_is_stocks(cls, kwargs, backend, callback):
    ours = small(cls=cls, backend=backend, learning_rate=1e-3, **kwargs).learn(60, callback and callback())
    stock = small(cls=STOCK[cls], learning_rate=1e-3, **kwargs).learn(60)
    np.testing.assert_allclose(ours.replay_buffer.actions, stock.replay_buffer.actions, atol=2e-4)
    np.testing.assert_allclose(weights(ours), weights(stock), atol=2e-4)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_hindsight_is_read_as_sb3_samples_it_while_the_buffer_fills_and_wraps(strategy, n_envs):
    options = {"goal_selection_strategy": strategy, "copy_info_dict": n_envs == 1}
    env = make_vec_env(lambda: BitFlippingEnv(3, continuous=True, max_steps=4), n_envs, seed=0)
    model = small(env, SAC, replay_buffer_kwargs=options, learning_starts=1000, **HER)
    buffer = model.replay_buffer
    model.learn(4 * n_envs)
    for seed in range(50):
        model.learn(1, reset_num_timesteps=False)
        np.random.seed(seed)
        ours = sample_arrays(buffer, 33, None, 1.0)
        np.random.seed(seed)
        stock = buffer.sample(33)
        for name in ("observations", "next_observations"):
            arrays = {key: each.numpy() for key, each in getattr(stock, name).items()}
            assert_same(getattr(ours, name), flat_features(arrays, buffer.observation_space, 33))
        assert_same((ours.actions, ours.rewards), (stock.actions.numpy(), stock.rewards.numpy()))
        assert_same(ours.discounts, 1 - stock.dones.numpy())
    assert buffer.full


def test_hindsight_waits_for_the_first_episode_to_end_and_says_so():
    model = small(goal_env(1), SAC, learning_starts=0, **HER)
    with pytest.warns(UserWarning, match="Raise learning_starts"):
        model.learn(3)
    assert model._n_updates == 0
    with pytest.raises(RuntimeError, match="Raise learning_starts"):
        sample_arrays(model.replay_buffer, 8, None, 1.0)
    assert model.learn(20, reset_num_timesteps=False)._n_updates > 0


@soft_classes
def test_a_delay_holds_back_the_actor_and_the_entropy_coefficient_alone(cls, backend):
    model = small(cls=cls, backend=backend, policy_delay=3).learn(24)

    def parts():
        return [weights(model.actor), model.log_ent_coef.item(), weights(model.critic), weights(model.critic_target)]

    for number in range(1, 7):
        before = parts()
        model.train(1, 8)
        changed = [not np.array_equal(*pair) for pair in zip(before, parts(), strict=True)]
        assert changed == [number % 3 == 0, number % 3 == 0, True, True]


@every_class
def test_the_critics_have_their_own_rate_and_actions_stay_random(cls, backend):
    model = small(cls=cls, backend=backend, learning_rate=0, critic_learning_rate=lambda left: 0.01 * left, random_steps=40)
    actor, critic = weights(model.actor), weights(model.critic)
    model.learn(60)
    assert_same(weights(model.actor), actor)
    assert not np.array_equal(weights(model.critic), critic)
    random = small(cls=cls, learning_starts=60).learn(60)
    is_random = (model.replay_buffer.actions[:30] == random.replay_buffer.actions[:30]).all(axis=(1, 2))
    assert is_random.tolist() == [True] * 20 + [False] * 10


@every_class
def test_priorities_are_the_critics_errors_and_both_back_ends_weigh_alike(cls):
    space = spaces.Dict(x=box(3))
    tuned, torch = (
        small(noise_env(space), cls, backend=name, prioritized_replay=True, n_steps=2, learning_rate=1e-3).learn(50)
        for name in ("tuned", "torch")
    )
    np.testing.assert_allclose(weights(tuned), weights(torch), atol=1e-4)
    np.testing.assert_allclose(tuned.replay_buffer._sums, torch.replay_buffer._sums, rtol=1e-3)
    model = small(cls=cls, prioritized_replay=True, prioritized_replay_alpha=1.0, gamma=0.0, learning_rate=0).learn(40)
    model.train(50, 40)
    buffer = model.replay_buffer
    with th.no_grad():
        outputs = model.critic(*(th.tensor(each[:20]).flatten(0, 1) for each in (buffer.observations, buffer.actions)))
    values = outputs.mean(dim=2) if cls is TQC else th.cat(outputs, dim=1)
    errors = np.abs(values.numpy() - buffer.rewards[:20].reshape(40, 1)).mean(axis=1)
    np.testing.assert_allclose(buffer._sums[len(buffer._mins) :][:40], errors + 1e-6, rtol=1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("cls", "env", "options"),
    [
        (SAC, partial(noise_env, normalize=True), {"use_sde": True, "train_freq": 4, "policy_delay": 3, "n_steps": 2}),
        (TQC, goal_env, {**HER, "random_steps": 80, "train_freq": 2}),
        (TD3, noise_env, {"prioritized_replay": True, "critic_learning_rate": LinearSchedule(0.02, 0, 1), "train_freq": 2}),
    ],
)
def test_it_resumes_exactly_with_every_option(cls, env, options, backend, tmp_path):
    assert_resumes_exactly(tmp_path, env, partial(small, cls=cls, backend=backend, **options), save_replay_buffer=True)


@every_class
def test_files_pass_between_it_and_stock(cls, tmp_path):
    options = {} if cls is TD3 else {"use_sde": True}
    model = small(cls=cls, prioritized_replay=True, **options).learn(60)
    model.save(tmp_path / "ours")
    stock = STOCK[cls].load(tmp_path / "ours", noise_env())
    assert_same(weights(stock), weights(model))
    stock.learn(40).save(tmp_path / "stock")
    back = cls.load(tmp_path / "stock", noise_env())
    assert_same(weights(back), weights(stock))
    if cls is not TD3:
        assert back.log_ent_coef.item() == stock.log_ent_coef.item() != model.log_ent_coef.item()
    assert back.learn(40).active_backend == "tuned"
    assert_same(weights(pickle.loads(pickle.dumps(back.policy))), weights(back))


def test_a_fixed_entropy_coefficient_passed_to_load_takes_effect(tmp_path):
    small(cls=SAC, ent_coef=0.5).save(tmp_path / "model")
    loaded = SAC.load(tmp_path / "model", noise_env(), ent_coef=0.25).learn(30)
    assert loaded.logger.name_to_value["train/ent_coef"] == 0.25


@every_class
def test_a_loss_that_is_not_finite_reaches_no_critic(cls, backend):
    model = small(cls=cls, backend=backend).learn(40)
    model.replay_buffer.rewards[:] = np.inf
    before = weights(model)
    with pytest.raises(NonFiniteError, match=r"after step 40 .* the critics"):
        model.train(1)
    assert_same(weights(model), before)


@every_class
@pytest.mark.parametrize(
    ("policy_kwargs", "reason"),
    [({"activation_fn": nn.Softsign}, "Softsign has no tuned form"), ({"optimizer_class": th.optim.SGD}, "SGD")],
)
def test_what_kernels_lack_runs_on_torch_or_is_refused(cls, policy_kwargs, reason, capsys):
    assert small(cls=cls, policy_kwargs=policy_kwargs, verbose=1).learn(30).active_backend == "torch"
    assert reason in capsys.readouterr().out
    with pytest.raises(ValueError, match=reason):
        small(cls=cls, policy_kwargs=policy_kwargs, backend="tuned")


def test_a_hook_that_is_added_in_mid_run_is_called():
    model, calls = small(cls=SAC), []

    def add_hook(callback):
        if callback.num_timesteps == 30:
            model.critic.register_forward_hook(lambda *_: calls.append(model.num_timesteps))

    assert model.learn(34, OnStep(add_hook)).active_backend == "torch"
    assert calls == [30, 30, 32, 32, 34, 34]


def test_a_policy_that_acts_in_its_own_way_is_obeyed():
    class Timid(SACPolicy):
        def _predict(self, observation, deterministic=False):
            return 0 * super()._predict(observation, deterministic)

    model = SAC(Timid, NoiseEnv(), learning_starts=5, batch_size=4, policy_kwargs={"net_arch": [4]}).learn(10)
    assert not model.replay_buffer.actions[5:10].any()


@every_class
def test_an_empty_subclass_takes_its_parents_short_cuts(cls, monkeypatch):
    model = small(cls=type("Own", (cls,), {}))
    checks = []
    monkeypatch.setattr("sb3_ext.nn.support.why_altered_module", checks.append)
    model.learn(60)
    assert len(checks) == 1


@pytest.mark.parametrize("cls", [SAC, TD3, TQC, DDPG, GAC, DQN, partial(DQN, dueling=True)])
@pytest.mark.parametrize("has_gains", [False, True])
def test_layer_norm_is_offered_by_every_off_policy_mlp(cls, has_gains, tmp_path):
    def build(backend):
        actions = spaces.Discrete(3) if getattr(cls, "func", cls) is DQN else box(2)
        env = make_vec_env(lambda: NoiseEnv(action_space=actions))
        return small(env, cls, {"layer_norm": True, "layer_norm_gains": has_gains}, backend=backend, learning_rate=1e-3)

    tuned, torch = (build(backend).learn(36) for backend in ("tuned", "torch"))
    np.testing.assert_allclose(weights(tuned), weights(torch), atol=2e-4)
    norms = [module for module in tuned.policy.modules() if isinstance(module, nn.LayerNorm)]
    assert len(norms) >= 4 and {norm.elementwise_affine for norm in norms} == {has_gains}
    tuned.save(tmp_path / "model")
    assert_same(weights(type(tuned).load(tmp_path / "model")), weights(tuned))


def test_networks_that_share_a_layer_run_on_torch():
    model = small(cls=TD3, policy_kwargs={"net_arch": [6, 6]})
    model.critic.qf0[2] = model.actor.mu[2]
    model.critic.optimizer = th.optim.Adam(model.critic.parameters())
    assert "share parameters" in model._why_not_tuned(None)


def test_changed_bounds_of_sb3s_deviation_are_obeyed_on_torch(monkeypatch):
    monkeypatch.setattr("stable_baselines3.sac.policies.LOG_STD_MAX", 0)
    assert small(cls=SAC).active_backend == "torch"


def test_hindsight_takes_a_column_of_rewards_and_refuses_one_for_all_goals(monkeypatch):
    model = small(goal_env(), SAC, **HER).learn(20)
    monkeypatch.setattr(BitFlippingEnv, "compute_reward", lambda self, achieved, *_: np.full((len(achieved), 1), 7.0))
    assert (sample_arrays(model.replay_buffer, 10, None, 1.0).rewards == 7).sum() == 8
    monkeypatch.setattr(BitFlippingEnv, "compute_reward", lambda *_: np.float64(7))
    with pytest.raises(ValueError, match=r"1 reward\(s\) for 8 goals"):
        sample_arrays(model.replay_buffer, 10, None, 1.0)


def test_a_buffer_whose_keys_are_in_another_order_is_read_in_the_policys():
    entries = [("b", box(2)), ("a", box(2))]
    buffer = small(noise_env(spaces.Dict(entries)), SAC).learn(24).replay_buffer
    results = []
    for backend in ("tuned", "torch"):
        model = small(noise_env(spaces.Dict(entries[::-1])), SAC, backend=backend)
        Rows(model)
        model.replay_buffer = buffer
        model.train(3, 8)
        results.append(weights(model))
    np.testing.assert_allclose(*results, atol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_arguments_passed_to_load_reach_a_stock_file_or_are_refused(tmp_path):
    small(cls=sb3.SAC, ent_coef=0.1, n_steps=3).save(tmp_path / "model")
    loaded = SAC.load(tmp_path / "model", noise_env(), ent_coef=0.5, gamma=0.5, n_steps=5)
    assert (loaded.ent_coef_tensor, loaded.replay_buffer.gamma, loaded.replay_buffer.n_steps) == (0.5, 0.5, 5)
    with pytest.raises(ValueError, match="between a learned and a fixed one"):
        SAC.load(tmp_path / "model", ent_coef="auto")


def test_dropping_every_quantile_is_refused():
    with pytest.raises(ValueError, match="Lower top_quantiles_to_drop_per_net"):
        small(cls=TQC, top_quantiles_to_drop_per_net=25)
