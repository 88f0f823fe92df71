"""GAIL: the discriminator against its definition, its rewards against a naive loop, and what it must not learn from."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_ext import A2C, ACKTR, GAIL, PPO, CheckpointCallback, Demonstrations, evaluate, load, make_vec_env, record, resume
from sb3_ext.imitation.adversary import paired_batches
from sb3_ext.imitation.demonstrations import data
from sb3_ext.imitation.demonstrations.episodes import Episode
from sb3_ext.imitation.discriminator import Discriminator, Pairs
from sb3_ext.imitation.discriminator_network import network_of
from sb3_ext.imitation.losses import imitation_reward
from sb3_ext.nn.network import on_backend
from tests.envs import Clock, NoiseEnv, box
from tests.helpers import OnStep, Rows, assert_same, collect, value_of, weights

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "warmup_epochs": 2, "discriminator_arch": [16], "seed": 0}
IMAGE = spaces.Box(0, 255, (8, 8, 1), np.uint8)


def policy_for(env):
    return "MultiInputPolicy" if isinstance(env().observation_space, spaces.Dict) else "MlpPolicy"


def shown(env=NoiseEnv):
    return record(PPO(policy_for(env), env(), seed=1), env, 4, seed=0, deterministic=False)


def gail(env=NoiseEnv, normalize=False, policy=None, **kwargs):
    vec_env = make_vec_env(env, 2, normalize=normalize)
    return GAIL(policy or policy_for(env), vec_env, **{"demonstrations": shown(env), **SMALL, **kwargs})


def learned(model):
    state = model.state_dict()
    return state["parameters"], state["own"]


def by_definition(network, expert, policy, shares):
    """The loss and the penalty in float64, row by row and through the sigmoid."""
    expert, policy = ([each.double() for each in network.tensors(inputs)] for inputs in (expert, policy))
    loss = -network(*expert).sigmoid().log().mean() - (1 - network(*policy).sigmoid()).log().mean()
    penalty = 0
    for row, share in enumerate(shares.tolist()):
        point = tuple(share * e[row : row + 1] + (1 - share) * p[row : row + 1] for e, p in zip(expert, policy, strict=True))
        slopes = th.autograd.functional.jacobian(network, point, create_graph=True)
        penalty += (sum(each.square().sum() for each in slopes).sqrt() - 1) ** 2 / len(shares)
    return loss, penalty


@pytest.mark.parametrize(
    ("is_tuned", "arch", "activation", "space"),
    [
        (True, [100, 100], th.nn.Tanh(), box(17)),
        (True, [5, 19, 3], th.nn.Tanh(), box(2)),
        (True, [], th.nn.Tanh(), box(2)),
        (True, [9, 7], th.nn.LeakyReLU(0.2), box(3)),
        (False, [9, 7], th.nn.Tanh(), box(3)),
        (False, [9], th.nn.Tanh(), spaces.Dict(a=box(3), b=spaces.Box(0, 255, (1, 6, 6), np.uint8))),
    ],
)
def test_the_loss_the_penalty_and_their_gradient_follow_the_definition(is_tuned, arch, activation, space):
    th.manual_seed(0)
    network, rng = Discriminator(space, box(2), arch, 0.0), np.random.default_rng(0)
    for index in range(1, len(network.net), 2):
        network.net[index] = activation
    twin, backend = copy.deepcopy(network).double(), on_backend(network_of(network), is_tuned, None)
    for n_rows in (37, 5):  # The smaller batch meets what the larger left in the scratch arrays.
        images = [rng.integers(256, size=(2, n_rows, 1, 6, 6), dtype=np.uint8) for _ in network.cnns]
        expert, policy = zip(2 * rng.normal(size=(2, n_rows, network.n_inputs)).astype(np.float32), *images, strict=True)
        verdict = backend.update(expert, policy, shares := rng.random(n_rows, np.float32), 10.0)
        loss, penalty = by_definition(twin, expert, policy, shares)
        assert verdict[:2] == pytest.approx((loss.item(), penalty.item()), rel=1e-5)
        for own, expected in zip(network.parameters(), th.autograd.grad(loss + 10 * penalty, twin.parameters()), strict=True):
            np.testing.assert_allclose(own.grad, expected, rtol=1e-3, atol=2e-5)


def test_rewards_follow_their_formulas_and_stay_finite_for_a_discriminator_that_is_certain():
    belief = (logits := th.linspace(-5, 5, 11, dtype=th.float64)).sigmoid()
    formulas = {"logit": belief.log() - (1 - belief).log(), "positive": -(1 - belief).log(), "negative": belief.log()}
    for form, expected in formulas.items():
        np.testing.assert_allclose(imitation_reward(logits, form), expected, atol=1e-12)
        assert imitation_reward(th.tensor([-1e4, 1e4]), form).isfinite().all()


@pytest.mark.parametrize(
    ("n_expert", "n_policy", "n_batches", "size"),
    [(200, 2048, 1, 128), (10**6, 2048, 16, 128), (3, 300, 1, 128), (500, 5, 1, 5)],
)
def test_an_epoch_pairs_whole_batches_until_a_source_runs_out(n_expert, n_policy, n_batches, size):
    expert, policy = paired_batches(n_expert, n_policy, 128, n_policy)
    assert expert.shape == (n_batches, size)
    for rows, n in ((expert, n_expert), (policy, n_policy)):
        assert len(np.unique(rows)) == min(rows.size, n)
        assert rows.max() < n


@pytest.mark.parametrize("width", [3, 3000, 20_000])
def test_batches_that_are_prepared_together_equal_those_that_are_prepared_alone(width):
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(30, width))
    actions = rng.integers(3, size=30)
    discriminator = Discriminator(spaces.Box(-9, 9, (width,)), spaces.Discrete(3), [2], 0.1)
    pairs = Pairs(lambda rows: (obs[rows], actions[rows]), 30, 5)
    numbers = rng.permutation(35).reshape(7, 5)
    alone = [discriminator.inputs(pairs, row) for row in numbers]
    np.testing.assert_array_equal(list(discriminator.input_batches(pairs, numbers)), alone)


def test_the_warm_up_has_its_own_epochs_and_may_freeze_the_normaliser():
    model = gail(normalize=True, warmup_epochs=7, warmup_rollouts=2, discriminator_epochs=3, freeze_normalizer=True).learn(256)
    assert {int(state["step"]) for state in model.discriminator.optimizer.state.values()} == {7 + 7 + 3 + 3}
    assert model.env.obs_rms.count == pytest.approx(2 + 128, abs=0.01)  # The demonstrations never count.


@pytest.mark.parametrize("absorbing", [True, False])
@pytest.mark.parametrize("terminates", [True, False])
def test_a_rollouts_rewards_are_the_updated_discriminators_and_time_limits_are_bootstrapped_after(
    terminates, absorbing, backend
):
    model = gail(lambda: Clock(5, terminates), gamma=0.9, absorbing_states=absorbing, backend=backend, reward_form="positive")
    log, buffer = Rows(model), collect(model)
    assert model.active_backend == backend

    def reward(vector):
        return th.nn.functional.softplus(model.discriminator(th.tensor(vector, dtype=th.float32)[None])).item()

    unscaled, rewards, discounted = np.zeros((3, 32, 2))
    for step, env in np.ndindex(32, 2):
        unscaled[step, env] = reward([*buffer.observations[step, env], *buffer.actions[step, env].clip(-1, 1), 0])
        tail = sum(0.9**k for k in range(1, 300)) * reward([0] * 6 + [1]) * (terminates and absorbing and step % 5 == 4)
        rewards[step, env] = unscaled[step, env] + tail
        discounted[step, env] = rewards[step, env] + 0.9 * discounted[step - 1, env] * (step % 5 > 0)
    (moments := RunningMeanStd()).update(discounted.ravel())
    expected = rewards / np.sqrt(moments.var + 1e-8)
    expected[4::5] += 0.9 * value_of(model.policy, np.array([5, 1, -5, 2], np.float32)) * (not terminates)
    np.testing.assert_allclose(buffer.rewards, expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(buffer.returns[4], expected[4], rtol=1e-4, atol=1e-6)
    model.dump_logs()
    assert log.rows[-1]["rollout/ep_rew_mean"] == 5
    assert log.rows[-1]["rollout/ep_learned_rew_mean"] == pytest.approx(unscaled[:30].sum() / 12, rel=1e-4)


def test_the_discriminator_sees_clipped_actions_from_both_sides_and_absorbing_states_for_terminations():
    wild = [Episode(np.ones((3, 4)), np.full((2, 2), 9.0), terminal) for terminal in (True, False)]
    model = gail(lambda: Clock(8, True), demonstrations=wild, policy_kwargs={"log_std_init": 3}, backend="torch")
    batches = []
    model.discriminator.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].detach()))
    assert abs(collect(model).actions).max() > 5
    expert, policy = batches[0].chunk(2)
    assert expert.unique(dim=0).tolist() == [[0] * 6 + [1], [1] * 6 + [0]]
    assert expert[:, -1].mean() == pytest.approx(1 / 5, abs=0.02)
    assert (len(policy), policy[:, -1].sum(), policy[:, 4:6].abs().max()) == (64 + 8, 8, 1)
    assert not policy[policy[:, -1] == 1, :-1].any()


@pytest.mark.parametrize("update_rule", ["ppo", "a2c", "acktr"])
def test_the_envs_reward_changes_nothing(update_rule, backend):
    rng, demonstrations = np.random.default_rng(0), shown(lambda: gym.make("CartPole-v1"))

    def trained(reward):
        def env():
            return gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=15), reward)

        return gail(env, normalize=True, update_rule=update_rule, backend=backend, demonstrations=demonstrations).learn(256)

    plain, noisy = trained(float), trained(lambda _: 1e3 * rng.normal())
    assert_same(learned(plain), learned(noisy))
    assert plain.ep_info_buffer[-1]["r"] != noisy.ep_info_buffer[-1]["r"]


@pytest.mark.parametrize(("update_rule", "algorithm"), [("ppo", PPO), ("a2c", A2C), ("acktr", ACKTR)])
def test_an_update_is_that_of_the_rules_own_class(update_rule, algorithm):
    imitator = GAIL("MlpPolicy", NoiseEnv(), shown(), update_rule=update_rule)
    plain = algorithm("MlpPolicy", NoiseEnv(), normalize_values=False)
    imitator.warmup_epochs = 1
    plain.policy.load_state_dict(imitator.policy.state_dict())
    collect(plain)
    plain.rollout_buffer = copy.deepcopy(collect(imitator))
    for model in (imitator, plain):
        model.set_random_seed(0)
        model.train()
    assert_same(weights(imitator), weights(plain))
    assert (imitator.n_steps, imitator.gae_lambda) == (plain.n_steps, plain.gae_lambda)


class Exit(gym.Env):
    """Action 1 ends the episode. Nothing else happens, but for a time limit."""

    observation_space, action_space = box(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        self.t += 1
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), 1.0, bool(action), self.t == 20, {}


def length_after_imitating(leaves, **kwargs):
    rng, n = np.random.default_rng(0), 1 if leaves else 20
    expert = [Episode(rng.uniform(-1, 1, (n + 1, 2)), np.full(n, int(leaves)), leaves) for _ in range(10)]
    model = GAIL("MlpPolicy", make_vec_env(Exit, 8), expert, n_steps=64, seed=0, warmup_epochs=20, **kwargs).learn(12_000)
    return np.mean(evaluate(model, Exit, 50, seed=0, deterministic=False).episode_lengths)


@pytest.mark.parametrize("reward_form", ["logit", "positive", "negative"])
def test_it_leaves_at_once_or_stays_as_the_expert_does_whatever_the_sign_of_the_reward(reward_form):
    assert length_after_imitating(leaves=True, reward_form=reward_form) < 1.2
    assert length_after_imitating(leaves=False, reward_form=reward_form) > 15


def test_without_absorbing_states_the_sign_decides():
    assert length_after_imitating(leaves=True, reward_form="positive", absorbing_states=False) > 5
    assert length_after_imitating(leaves=False, reward_form="negative", absorbing_states=False) < 5


@pytest.mark.learning
def test_it_learns_cartpole_from_its_defaults():
    def balance(obs):
        return (obs @ np.array([0.1, 0.5, 10, 2]) > 0).astype(int), None

    teacher = PPO("MlpPolicy", "CartPole-v1")
    teacher.predict = lambda obs, *_: balance(obs)
    demonstrations = record(teacher, "CartPole-v1", 1, seed=0)
    model = GAIL("MlpPolicy", "CartPole-v1", demonstrations, seed=0).learn(50_000)
    assert evaluate(model, "CartPole-v1", seed=1).mean_reward > 300


SPACES = {
    "discrete": (spaces.Discrete(3), spaces.Discrete(2), None, "tuned"),
    "multi": (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2]), None, "tuned"),
    "binary": (box(2, 2), spaces.MultiBinary(2), None, "tuned"),
    "dict": (spaces.Dict(a=box(2), b=spaces.Discrete(3)), box(1, 2), None, "tuned"),
    "image": (spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2), "CnnPolicy", "torch"),
    "memory": (spaces.Dict(image=IMAGE, vector=box(2)), box(2), "MultiInputGruPolicy", "torch"),
}


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.filterwarnings("ignore:The run had CheckpointCallback")
def test_it_trains_and_resumes_exactly_in_any_spaces(kind, tmp_path):
    observation_space, action_space, policy, backend = SPACES[kind]

    def env():
        return NoiseEnv(observation_space, action_space)

    def build(**kwargs):
        demonstrations = record(PPO(policy or policy_for(env), env(), seed=1), env, 3, seed=0, deterministic=False)
        return GAIL(policy or policy_for(env), make_vec_env(env, 2), demonstrations, **SMALL, **kwargs)

    model = build(subsample=2, n_demonstrations=2, cloning_updates=2)
    before = copy.deepcopy(model.discriminator.state_dict())
    model.learn(128, CheckpointCallback(32, tmp_path))
    assert model.active_backend == backend
    assert not any(th.equal(before[name], each) for name, each in model.discriminator.state_dict().items() if "weight" in name)
    resumed = resume(tmp_path / "rl_model_64_steps.zip", make_vec_env(env, 2))
    assert_same(learned(resumed), learned(model))


@pytest.mark.parametrize("update_rule", ["a2c", "acktr"])
@pytest.mark.filterwarnings("ignore:The run had CheckpointCallback")
def test_the_other_rules_resume_exactly(update_rule, tmp_path):
    model = gail(update_rule=update_rule, n_steps=4).learn(192, CheckpointCallback(48, tmp_path))
    assert_same(learned(resume(tmp_path / "rl_model_96_steps.zip", make_vec_env(NoiseEnv, 2))), learned(model))
    with pytest.raises(ValueError, match="was built with update_rule"):
        load(tmp_path / "rl_model_96_steps.zip", update_rule="ppo")


def test_a_ppo_and_a_gail_open_each_others_files(tmp_path):
    (model := gail().learn(64)).save(tmp_path / "gail")
    for algorithm in (sb3.PPO, PPO):
        assert_same(weights(loaded := algorithm.load(tmp_path / "gail", NoiseEnv())), weights(model))
        loaded.learn(32).save(tmp_path / "ppo")
        imitator = GAIL.load(tmp_path / "ppo", NoiseEnv(), demonstrations=shown(), warmup_epochs=1)
        assert_same(weights(imitator), weights(loaded))
        assert imitator.learn(32).num_timesteps == 32
    assert load(tmp_path / "gail", discriminator_arch=(16,)).discriminator.net[0].out_features == 16
    with pytest.raises(ValueError, match=r"was built with discriminator_arch=\[16\]"):
        load(tmp_path / "gail", discriminator_arch=[8])


def test_the_discriminator_sees_actions_between_huge_bounds():
    wide = [Episode(np.ones((3, 4)), np.full((2, 2), 0.5), False)]
    model = GAIL("MlpPolicy", NoiseEnv(action_space=box(2, bound=3e38)), wide)
    assert model.discriminator.inputs(model._expert_pairs(), np.arange(1))[0].tolist() == [[1, 1, 1, 1, 0.5, 0.5, 0]]


def test_a_large_file_is_referred_to_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_MOST_BYTES_IN_A_MODEL", 10)
    (original := shown()).save(path := tmp_path / "demos.npz")
    gail(demonstrations=path).save(model := tmp_path / "model.zip")
    assert_same(list(load(model, NoiseEnv()).learn(32).demonstrations), list(original))
    Demonstrations(original[:2]).save(path)
    with pytest.raises(ValueError, match="no longer holds the demonstrations"):
        load(model, NoiseEnv()).learn(32)
    assert len(load(model, NoiseEnv(), demonstrations=path).learn(32).demonstrations) == 2
    path.unlink()
    load(model).save(model)
    with pytest.raises(ValueError, match=r"demos.npz, which is gone"):
        load(model, NoiseEnv()).learn(32)


def test_a_callback_or_a_hook_changes_no_training_and_is_never_skipped():
    assert_same(learned(gail().learn(128, OnStep())), learned(gail().learn(128)))
    model, calls = gail(), []
    model.discriminator.net[0].register_forward_hook(lambda *_: calls.append(1))
    assert model.learn(64).active_backend == "torch"
    assert calls


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"demonstrations": None}, "GAIL needs demonstrations"),
        ({"n_demonstrations": 5}, "there are 4 episodes"),
        ({"subsample": 0}, "subsample must be a whole number from 1"),
        ({"gradient_penalty": -1}, "gradient_penalty must be"),
        ({"discriminator_arch": [0]}, "discriminator_arch must list"),
        ({"reward_form": "airl"}, "reward_form must be"),
        ({"update_rule": "trpo"}, "update_rule must be"),
        ({"absorbing_states": "false"}, "must be True or False"),
        ({"cloning_updates": True}, "cloning_updates must be a whole number"),
        ({"update_rule": "acktr", "max_grad_norm": -1}, "max_grad_norm must be positive"),
        ({"gamma": 1.0}, "no finite value at gamma=1"),
        ({"kfac_kwargs": {"kl_clip": 1}}, "kfac_kwargs are for"),
        ({"update_rule": "acktr", "policy": "MlpGruPolicy"}, "no rule for memory"),
    ],
)
def test_a_bad_argument_is_refused_at_once(kwargs, message):
    with pytest.raises(ValueError, match=message):
        gail(**kwargs)


def test_a_ppos_file_takes_any_discriminator(tmp_path):
    PPO("MlpPolicy", NoiseEnv()).save(tmp_path / "ppo")
    model = GAIL.load(tmp_path / "ppo", NoiseEnv(), demonstrations=shown(), discriminator_arch=[7], update_rule="ppo")
    assert next(model.discriminator.parameters()).shape[0] == 7
    with pytest.raises(ValueError, match="built with update_rule='ppo'"):
        GAIL.load(tmp_path / "ppo", update_rule="acktr")


def test_a_new_run_forgets_the_learned_returns_of_the_last_and_kfac_logs_its_counters():
    model = gail(Clock, update_rule="acktr").learn(200)
    log = Rows(model)
    model.learn(32)
    assert 0 < len(model._adversary.episode_returns) == len(model.ep_info_buffer)
    assert {"train/failed_decompositions", "time/decomposition_seconds"} <= {*log.rows[-1], *model.logger.name_to_value}


def test_an_experts_episode_that_meets_the_least_of_two_time_limits_did_not_terminate():
    episode = {"obs": np.zeros((201, 3)), "acts": np.zeros((200, 1)), "terminal": True}
    model = GAIL("MlpPolicy", gym.wrappers.TimeLimit(gym.make("Pendulum-v1"), 500), [episode])
    assert not model._expert.terminal.any()
