"""The tuned back end runs only what it can run exactly, on the policy's own memory."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, PPO, DualA2C, DualPPO, NonFiniteError, evaluate, load, make_vec_env
from tests.envs import CLOCK_AGENTS, TWO_AGENTS, Clock, NoiseEnv, Shifts
from tests.helpers import OnStep, assert_same, collect, weights

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


class OwnPolicy(ActorCriticPolicy):
    pass


class OwnBuffer(RolloutBuffer):
    passes = 0

    def get(self, batch_size=None):
        self.passes += 1
        return super().get(batch_size)


def small_ppo(policy="MlpPolicy", env=None, **kwargs):
    return PPO(policy, env or NoiseEnv(), n_steps=16, batch_size=8, n_epochs=2, seed=0, **kwargs)


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"policy": OwnPolicy}, "OwnPolicy has no tuned form"),
        ({"policy": "CnnPolicy", "env": NoiseEnv(IMAGE)}, "NatureCNN has no tuned form"),
        ({"env": NoiseEnv(IMAGE)}, "images"),
        ({"rollout_buffer_class": OwnBuffer}, "OwnBuffer has no tuned form"),
        ({"policy_kwargs": {"activation_fn": th.nn.Softsign}}, "Softsign has no tuned form"),
        ({"policy_kwargs": {"optimizer_class": th.optim.Adamax}}, "Adamax"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "amsgrad"),
    ],
)
def test_other_policies_train_on_torch_and_say_why(kwargs, reason, capsys):
    model = small_ppo(verbose=1, **kwargs)
    before = weights(model)
    assert model.learn(16).active_backend == "torch"
    assert not np.array_equal(weights(model), before)
    assert reason in capsys.readouterr().out
    with pytest.raises(ValueError, match=f"backend='tuned'.*{reason}.*backend='auto'"):
        small_ppo(backend="tuned", **kwargs)


def test_a_custom_buffer_draws_the_minibatches():
    assert small_ppo(rollout_buffer_class=OwnBuffer).learn(16).rollout_buffer.passes == 2


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="'auto', 'tuned' or 'torch', not 'numba'"):
        small_ppo(backend="numba")


@pytest.mark.parametrize(
    "register",
    [
        lambda policy, hook: policy.action_net.register_forward_hook(hook),
        lambda policy, hook: policy.mlp_extractor.policy_net[1].register_forward_pre_hook(hook),
        lambda policy, hook: policy.value_net.register_full_backward_hook(hook),
        lambda policy, hook: policy.log_std.register_hook(hook),
        lambda policy, hook: policy.optimizer.register_step_post_hook(hook),
        lambda policy, hook: th.nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_a_hook_is_never_skipped(register):
    model, calls = small_ppo().learn(16), []
    with register(model.policy, lambda *_: calls.append(1)):
        assert model.active_backend == "torch"
        model.learn(16)
    assert calls
    assert model.active_backend == "tuned"


def test_a_replaced_method_or_a_frozen_parameter_is_respected():
    model = small_ppo()
    model.policy.predict_values = model.policy.predict_values
    assert model.active_backend == "torch"
    model = small_ppo().learn(16)
    frozen = model.policy.log_std.requires_grad_(False).clone()
    assert th.equal(model.learn(16).policy.log_std, frozen)


def test_sizes_that_do_not_fit_never_reach_the_kernels(tmp_path):
    model = small_ppo()
    model.policy.log_std.data = th.zeros(1)
    assert model.learn(16).active_backend == "torch"

    model = small_ppo()
    model.policy.mlp_extractor.policy_net = th.nn.Sequential(th.nn.Linear(4, 3), th.nn.Tanh())
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.learn(16)

    small_ppo().learn(16).save(tmp_path / "model")
    model = PPO.load(tmp_path / "model", make_vec_env(NoiseEnv, 8))
    model._last_obs = np.zeros((1, 4), np.float32)
    with pytest.raises(ValueError, match="cannot reshape"):
        model.learn(16, reset_num_timesteps=False)

    with pytest.raises(ValueError, match="state is of 1 envs, not 4"):
        make_vec_env(NoiseEnv, 4, normalize=True).load_state_dict(make_vec_env(NoiseEnv, normalize=True).state_dict())


def test_a_learning_rate_that_is_not_finite_never_reaches_the_weights(backend):
    model = small_ppo(learning_rate=lambda progress: 1e-3 if progress >= 0 else np.nan, backend=backend)
    with pytest.raises(NonFiniteError, match="learning rate of the policy is nan after step 32"):
        model.learn(20)
    assert np.isfinite(weights(model)).all()


def replace_optimizer(model, _):
    model.policy.optimizer = th.optim.RMSprop(model.policy.parameters(), eps=1e-3)
    return model


def train_the_actor_alone(model, _):
    model.policy.optimizer.zero_grad()
    for _ in range(30):
        model.policy.action_net.bias.grad = th.ones(2)
        model.policy.optimizer.step()
    return model


def change_activation(model, _):
    for network in (model.policy.mlp_extractor.policy_net, model.policy.mlp_extractor.value_net):
        network[1] = network[3] = th.nn.ReLU()
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model, donor: model.set_parameters(donor.get_parameters()) or model,
        lambda model, donor: model.policy.load_from_vector(weights(donor)) or model,
        lambda model, donor: model.policy.optimizer.zero_grad() or model,
        lambda model, donor: setattr(model, "policy", copy.deepcopy(donor.policy)) or model,
        lambda model, donor: copy.deepcopy(model),
        replace_optimizer,
        change_activation,
        train_the_actor_alone,
    ],
)
def test_whatever_rebinds_the_weights_the_next_update_matches_stock(change):
    donor = small_ppo(learning_rate=0.01).learn(32)
    model = change(small_ppo().learn(16), donor)
    donor_before = copy.deepcopy(donor.get_parameters())
    stock = sb3.PPO("MlpPolicy", NoiseEnv(), n_steps=16, batch_size=8, n_epochs=2, device="cpu")
    stock._setup_learn(1)
    stock.policy = copy.deepcopy(model.policy)
    stock.rollout_buffer = copy.deepcopy(collect(model))
    for each in (model, stock):
        np.random.seed(0)
        each.train()
    assert model.active_backend == "tuned"
    np.testing.assert_allclose(weights(model), weights(stock), atol=1e-6)
    assert_same(donor.get_parameters(), donor_before)


def test_weights_rebound_in_the_middle_of_a_rollout_act_at_once():
    model = small_ppo(policy_kwargs={"log_std_init": -20})
    changed = weights(model) * np.where(weights(model) == -20, 1, 0)
    buffer = collect(model, OnStep(lambda callback: model.policy.load_from_vector(changed)))
    assert np.abs(buffer.actions[0]).max() > 1e-5
    assert np.abs(buffer.actions[1:]).max() < 1e-7


def test_weights_are_aligned_as_torchs_own_are():
    model = small_ppo(policy_kwargs={"net_arch": [7, 3]}).learn(16)
    assert {parameter.data_ptr() % 64 for parameter in model.policy.parameters()} == {0}


def test_the_clipped_gradient_is_left_in_grad(backend):
    model = small_ppo(max_grad_norm=0.01, backend=backend).learn(16)
    assert th.nn.utils.get_total_norm([each.grad for each in model.policy.parameters()]) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("cls", [DualPPO, DualA2C])
def test_a_state_dict_continues_training_exactly(cls, backend):
    def build(env, seed):
        return cls("MlpPolicy", env, n_steps=16, seed=seed, backend=backend)

    model = build(make_vec_env(Shifts, 4, normalize=True), 0).learn(64)
    twin = build(make_vec_env(Shifts, 4, normalize=True), 1)
    twin.env.venv = copy.deepcopy(model.env.venv)
    twin.env.load_state_dict(model.env.state_dict())
    twin.load_state_dict(model.state_dict())
    for each in (model, twin):
        set_random_seed(2)
        each.learn(128, reset_num_timesteps=False)
    for part in ("parameters", "own"):
        assert_same(twin.state_dict()[part], model.state_dict()[part])


def spoil(field, key, value):
    def fault(step, result):
        if step == 20:
            if key is None:
                result[field] = value
            else:
                result[field][key] = value

    return fault


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "normalize", [lambda env: env, VecNormalize, lambda env: make_vec_env(lambda: env.envs[0], normalize=True)]
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("field", "key", "length", "message"),
    [
        ("obs", 3, 7, "an observation.*for agent 'b'\\."),
        ("info", "a", 7, "a reward.*for agent 'a'\\."),
        ("reward", None, 7, "a reward.*for agent 'b'\\."),
    ],
)
def test_a_bad_number_from_the_env_is_named_before_it_reaches_the_weights(
    field, key, length, message, value, normalize, backend
):
    env = normalize(make_vec_env(lambda: Clock(length, fault=spoil(field, key, value))))
    agents = {**CLOCK_AGENTS, "b": {**CLOCK_AGENTS["b"], "reward": None}}
    model = DualA2C("MlpPolicy", env, agents=agents, backend=backend)
    with pytest.raises(NonFiniteError, match=f"At step 20 the env returned {message}"):
        model.learn(100)
    assert np.isfinite(weights(model)).all()


def test_a_bad_last_observation_is_named(backend):
    model = DualA2C("MlpPolicy", Clock(5, fault=spoil("obs", 0, np.nan)), agents=CLOCK_AGENTS, backend=backend)
    with pytest.raises(NonFiniteError, match=r"At step 20 the env returned a last observation.*agent 'a'"):
        model.learn(100)


def test_a_bad_number_stays_out_of_our_statistics():
    model = A2C("MlpPolicy", make_vec_env(lambda: Clock(7, fault=spoil("obs", 0, np.inf)), normalize=True))
    with pytest.raises(NonFiniteError, match="for the policy"):
        model.learn(100)
    assert np.isfinite(model.env.obs_rms.var).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cls", [DualPPO, DualA2C])
def test_a_loss_that_overflows_is_named_before_it_reaches_the_weights(cls, backend):
    model = cls("MlpPolicy", Clock(fault=spoil("info", "b", 1e30)), n_steps=64, agents=CLOCK_AGENTS, backend=backend)
    before = weights(model.policy.agents["b"])
    with pytest.raises(NonFiniteError, match=r"loss of agent 'b' is not finite.*after step 64"):
        model.learn(64)
    assert_same(weights(model.policy.agents["b"]), before)


@pytest.mark.gpu
def test_cuda_runs_on_torch_while_small_mlps_stay_on_the_cpu(tmp_path):
    assert small_ppo().device.type == "cpu"
    assert small_ppo("CnnPolicy", NoiseEnv(IMAGE)).learn(16).device.type == "cuda"
    with pytest.warns(UserWarning, match="on the GPU"):
        model = DualPPO("MlpPolicy", NoiseEnv(), n_steps=64, agents=TWO_AGENTS, device="cuda").learn(128, OnStep())
    assert (model.active_backend, model.policy.device.type) == ("torch", "cuda")
    model.save(tmp_path / "model")
    assert_same(weights(load(tmp_path / "model", device="cpu")), weights(model))
    assert len(evaluate(model, NoiseEnv, 3).episode_rewards) == 3
