"""ACKTR's two update rules on the shared collector. `test_kfac.py` covers the optimiser."""

import copy
import json
import zipfile

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from torch.distributions import kl_divergence

from sb3_ext import ACKTR, CheckpointCallback, DualACKTR, NarrowCNN, NonFiniteError, evaluate, load, make_vec_env, resume
from tests.envs import TWO_AGENTS, Clock, NoiseEnv, Shifts, TwoRobots, box
from tests.helpers import Rows, assert_same, collect, value_of, weights

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
WARM = {"cold_steps": 0}
ADAPTIVE = {"desired_kl": 0.002, "n_critic_steps": 3}
INFORMED = {**ADAPTIVE, "informed_critic": True, "monte_carlo_targets": True}
both_rules = pytest.mark.parametrize("rule", [{}, ADAPTIVE], ids=["joint", "adaptive"])
every_action_space = pytest.mark.parametrize(
    "action_space", [box(2), spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str
)


def small(env=NoiseEnv, cls=ACKTR, policy="MlpPolicy", n_envs=2, **kwargs):
    kwargs = {"n_steps": 16, "seed": 0, "policy_kwargs": {"net_arch": [8]}, **kwargs}
    return cls(policy, make_vec_env(env, n_envs), **kwargs)


def optimizer_state(model):
    return copy.deepcopy(model.policy.optimizer.state_dict())


@both_rules
@every_action_space
def test_both_back_ends_gather_the_same_statistics_and_take_the_same_steps(rule, action_space):
    options = {**rule, "kfac_kwargs": WARM, "ent_coef": 0.1, "vf_fisher_coef": 0.7} | (
        {"critic_kfac_kwargs": WARM} if rule else {}
    )
    tuned, torch = (small(lambda: NoiseEnv(None, action_space), backend=name, **options) for name in ("tuned", "torch"))
    logs = Rows(tuned), Rows(torch)
    for _ in range(3):
        tuned.rollout_buffer = copy.deepcopy(collect(torch))
        for model in (tuned, torch):
            set_random_seed(1)
            model.train()
            model.logger.dump()
    np.testing.assert_allclose(weights(tuned), weights(torch), atol=2e-5)
    for ours, theirs in zip(tuned.policy.optimizer.param_groups, torch.policy.optimizer.param_groups, strict=True):
        assert ours["n_steps"] == theirs["n_steps"] > 0
    rows = [{key: value for key, value in log.rows[-1].items() if key.startswith("train")} for log in logs]
    assert rows[0] == pytest.approx(rows[1], rel=1e-2, abs=1e-5)


def test_the_factors_come_from_the_policy_and_noise_and_the_gradient_from_the_loss(backend):
    states = []
    for scale in (1, 100):
        model = small(
            backend=backend, n_steps=1000, vf_fisher_coef=0.5, ent_coef=0.0, learning_rate=0.0, normalize_values=False
        )
        twin, buffer, policy = copy.deepcopy(model.policy), collect(model), model.policy
        buffer.advantages *= scale
        buffer.returns *= scale
        model.train()
        states.append({index: state.get("output_factor") for index, state in optimizer_state(model)["state"].items()})
    assert_same(*states)
    assert policy.optimizer.state[policy.value_net.weight]["output_factor"].item() == pytest.approx(4 * 0.5**2, rel=0.1)

    batch = next(buffer.get())
    values, log_probs, _ = twin.evaluate_actions(batch.observations, batch.actions)
    (-(batch.advantages * log_probs).mean() + 0.5 * (values.flatten() - batch.returns).square().mean()).backward()
    for ours, expected in zip(policy.parameters(), twin.parameters(), strict=True):
        th.testing.assert_close(ours.grad, expected.grad, rtol=1e-3, atol=1e-3)
    scores = batch.actions - twin.get_distribution(batch.observations).mode().detach()  # The deviations are 1.
    th.testing.assert_close(policy.optimizer.state[policy.action_net.weight]["output_factor"], scores.T @ scores / 2000)


@both_rules
def test_rollouts_predictions_and_measurements_are_not_recorded(rule, backend):
    model = small(backend=backend, **rule).learn(64)
    before = optimizer_state(model)
    collect(model)
    evaluate(model, NoiseEnv, n_episodes=2)
    assert_same(optimizer_state(model), before)
    counts = [
        {each.get("n_batches") for each in own["state"].values()} - {None} for own in (before.values() if rule else [before])
    ]
    assert counts == ([{2}, {6}] if rule else [{2}])
    assert list(model.policy.state_dict()) == list(ActorCriticPolicy(box(4), box(2), float, [8]).state_dict())


def test_a_schedule_takes_effect_and_gradients_are_clipped_only_in_the_cold_start(backend):
    def distance(**kwargs):
        model = small(backend=backend, normalize_values=False, **kwargs)  # It would rescale the critic's last step.
        before = weights(model)
        return np.linalg.norm(weights(model.learn(32)) - before)

    free = {**WARM, "kl_clip": 1e9}
    halved = distance(learning_rate=LinearSchedule(0.2, 0.1, 1), kfac_kwargs=free)
    assert halved == pytest.approx(distance(learning_rate=0.2, kfac_kwargs=free) / 2, rel=1e-3)
    assert halved == distance(learning_rate=0.1, kfac_kwargs=free, max_grad_norm=1e-3)
    assert distance(learning_rate=0.1, max_grad_norm=1e-2) == pytest.approx(1e-3, rel=1e-2)


@every_action_space
def test_the_logged_kl_is_that_of_the_step(action_space, backend):
    model = small(lambda: NoiseEnv(None, action_space), backend=backend, kfac_kwargs=WARM, learning_rate=1.0, **ADAPTIVE)
    old = copy.deepcopy(model.policy)
    model.learn(32)
    obs = th.as_tensor(model.rollout_buffer.observations).reshape(-1, 4)
    pairs = [policy.get_distribution(obs).distribution for policy in (old, model.policy)]
    expected = sum(
        kl_divergence(*pair).sum().item() for pair in (zip(*pairs, strict=True) if type(pairs[0]) is list else [pairs])
    )
    assert model.logger.name_to_value["train/kl"] == pytest.approx(expected / 32, rel=0.01)


@pytest.mark.parametrize(
    ("desired_kl", "start", "rates"), [(1e-12, 0.9, [0.6, 0.4]), (10, 0.2, [0.3, 0.45]), (10, 0.8, [1, 1])], ids=str
)
def test_the_rate_follows_the_kl_and_no_schedule_overwrites_it(desired_kl, start, rates):
    with pytest.warns(UserWarning, match="adapts itself"):
        schedule = LinearSchedule(start, 0, 1)
        model = small(desired_kl=desired_kl, n_critic_steps=1, learning_rate=schedule, kfac_kwargs={"kl_clip": 0.01})
    for rate in rates:
        assert model.learn(32).logger.name_to_value["train/learning_rate"] == pytest.approx(rate)
    assert model.policy.optimizer.critic.param_groups[0]["lr"] == 0.001


@pytest.mark.parametrize("informed_critic", [False, True])
def test_the_critic_is_fitted_to_each_rollout(informed_critic):
    options = {"monte_carlo_targets": True, "informed_critic": informed_critic, "critic_kfac_kwargs": {**WARM, "lr": 0.3}}
    model = small(lambda: Clock(terminates=True), n_steps=20, desired_kl=0.002, n_critic_steps=150, **options).learn(40)
    log = model.logger.name_to_value
    assert log["train/explained_variance"] < 0.9 < log["train/fitted_explained_variance"]
    assert model.policy.optimizer.critic.param_groups[0]["n_steps"] == 150


@pytest.mark.parametrize("terminates", [False, True])
def test_monte_carlo_targets_are_discounted_returns_that_bootstrap_at_time_limits(terminates, backend):
    model = small(
        lambda: Clock(5, terminates), n_steps=7, gamma=0.9, gae_lambda=0.3, monte_carlo_targets=True, backend=backend
    )
    at_limit, at_cut = (value_of(model.policy, np.array([t, 1, -t, 2], np.float32)) for t in (5, 2))
    tails = [(5 - t, 0 if terminates else at_limit) for t in range(5)] + [(2, at_cut), (1, at_cut)]
    expected = [sum(0.9**k for k in range(n)) + 0.9**n * value for n, value in tails]
    np.testing.assert_allclose(collect(model).returns[:, 1], expected, rtol=1e-5)


def test_the_informed_critic_reads_the_same_inputs_when_it_predicts_and_when_it_fits():
    model, seen = small(Clock, n_envs=1, n_steps=7, **INFORMED), []
    model.policy.mlp_extractor.value_net.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    old = copy.deepcopy(model.policy)
    model.learn(14)
    predicted, fitted = th.cat([each for each in seen if len(each) == 1]), next(each for each in seen if len(each) == 7)
    # The first entry is the env's own clock. The 5s are time limits, and the second 2 ends the first rollout.
    assert predicted[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 2, 3, 4, 5, 0, 1, 2, 3, 4]
    th.testing.assert_close(predicted[:, -1], predicted[:, 0] / 10)
    th.testing.assert_close(fitted[fitted[:, 0].argsort()], predicted[[0, 6, 1, 7, 2, 3, 4]])
    actions = old.get_distribution(fitted[:, :4]).distribution
    th.testing.assert_close(fitted[:, 4:8], th.cat([actions.mean, actions.stddev], dim=1))


@pytest.mark.parametrize("rule", [{}, ADAPTIVE, INFORMED], ids=["joint", "adaptive", "informed"])
@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space"),
    [
        ("CnnPolicy", IMAGE, spaces.Discrete(3)),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, mode=spaces.Discrete(3)), spaces.MultiBinary(2)),
        ("MlpPolicy", spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
    ],
)
def test_every_layer_of_every_kind_of_policy_trains(rule, policy, observation_space, action_space):
    extractor = {"features_extractor_kwargs": {"features_dim": 16}} if policy == "CnnPolicy" else {}
    options = {"kfac_kwargs": WARM, "n_steps": 8, "policy_kwargs": {"net_arch": [8], **extractor}, **rule}
    model = small(lambda: NoiseEnv(observation_space, action_space), policy=policy, **options)
    before = copy.deepcopy(model.policy.state_dict())
    after = model.learn(16).policy.state_dict()
    assert not [name for name in before if th.equal(before[name], after[name])]
    assert action_space.contains(model.predict(observation_space.sample())[0])


def test_our_classes_are_stored_by_alias(tmp_path):
    options = {"features_extractor_class": NarrowCNN, "net_arch": []}
    atari = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    model = small(lambda: NoiseEnv(atari), policy="CnnPolicy", policy_kwargs=options, informed_critic=True)
    assert model.policy.features_extractor.linear[0].in_features == 1568
    model.save(tmp_path / "model")
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    assert (data["policy_class"], data["policy_kwargs"]["features_extractor_class"]) == (
        "sb3_ext:InformedCriticPolicy",
        "sb3_ext:NarrowCNN",
    )
    assert_same(weights(loaded := load(tmp_path / "model")), weights(model))
    assert loaded.policy_kwargs == options


@pytest.mark.parametrize("cls", [ACKTR, DualACKTR])
@pytest.mark.parametrize(
    "options",
    [
        {"kfac_kwargs": {"cold_steps": 1, "refresh_interval": 3}},
        {"kfac_kwargs": {"cold_steps": 1, "refresh_interval": 3}, "backend": "torch"},
        {**ADAPTIVE, "critic_kfac_kwargs": {"cold_steps": 2}},
        INFORMED,
    ],
)
def test_a_run_resumes_bit_for_bit_between_two_decompositions(cls, options, tmp_path):
    unbroken = small(TwoRobots, cls, **options).learn(192, CheckpointCallback(48, tmp_path))
    resumed = resume(tmp_path / "rl_model_96_steps.zip", make_vec_env(TwoRobots, 2), CheckpointCallback(48, tmp_path / "more"))
    assert_same(resumed.get_parameters(), unbroken.get_parameters())


@both_rules
def test_each_agent_has_its_own_kfac_even_if_it_is_sometimes_absent(rule, backend):
    model = small(Shifts, DualACKTR, backend=backend, agent_kwargs={"late": {"learning_rate": 0.0}}, **rule)
    before = {name: weights(policy) for name, policy in model.policy.agents.items()}
    late_actor = copy.deepcopy(model.policy.agents["late"].action_net.state_dict())
    model.learn(32)
    for name, policy in model.policy.agents.items():
        assert {*(each for group in policy.optimizer.param_groups for each in group["params"])} == {*policy.parameters()}
        assert name == "late" or not np.array_equal(weights(policy), before[name])
    assert_same(model.policy.agents["late"].action_net.state_dict(), late_actor)
    assert "train/late/value_loss" in model.logger.name_to_value


@pytest.mark.filterwarnings("error::RuntimeWarning")
@both_rules
@pytest.mark.parametrize(("obs", "reward"), [(0.0, 0.0), (0.0, 1e25), (1e6, 1e6)])
def test_constant_observations_and_huge_rewards_never_end_a_run(rule, obs, reward, backend):
    def fault(step, result):
        result.update(obs=np.full(4, obs, np.float32), reward=reward * (step % 3))

    model = small(lambda: Clock(fault=fault), backend=backend, n_steps=4, **rule).learn(200)
    assert np.isfinite(weights(model)).all()


def test_failed_decompositions_and_their_time_are_logged(monkeypatch):
    monkeypatch.setattr(th.linalg, "eigh", lambda matrix: (matrix[0] * th.nan, matrix))
    log = small(kfac_kwargs=WARM).learn(32).logger.name_to_value
    assert (log["train/failed_decompositions"], log["train/stale_bases"], log["train/skipped_statistics"]) == (8, 8, 0)
    assert log["time/decomposition_seconds"] > 0


def test_a_gradient_that_is_not_finite_names_the_step_and_spares_the_weights(backend):
    model = small(backend=backend)
    collect(model).returns[0] = np.inf
    before = weights(model)
    with pytest.raises(NonFiniteError, match=r"the policy after step 32.*value_net"):
        model.train()
    assert_same(weights(model), before)


class Normed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = th.nn.LayerNorm(4)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"use_sde": True}, "gSDE's log_std"),
        ({"policy_kwargs": {"features_extractor_class": Normed}}, "no rule for features_extractor.flatten.weight"),
        ({"policy_kwargs": {"optimizer_class": th.optim.SGD}}, "Pass kfac_kwargs"),
        ({"kfac_kwargs": {"dampnig": 1}}, "Did you mean 'damping'"),
        ({"kfac_kwargs": {"lr": 1}}, "Pass learning_rate="),
        ({"critic_kfac_kwargs": {"lr": 1}}, "Only with desired_kl"),
        ({"desired_kl": 0}, "desired_kl must be positive"),
        ({"informed_critic": True, "policy": type("Own", (ActorCriticPolicy,), {})}, "critic of Own"),
        (
            {**ADAPTIVE, "policy_kwargs": {"features_extractor_class": Normed, "share_features_extractor": True}},
            "cannot share layers",
        ),
    ],
)
def test_bad_arguments_are_refused_with_the_cure(kwargs, message):
    with pytest.raises(ValueError, match=message):
        small(**kwargs)


@pytest.mark.learning
@pytest.mark.parametrize(("kwargs", "steps"), [({}, 10_000), ({"desired_kl": 0.01}, 30_000)])
def test_it_learns_cartpole_from_its_defaults(kwargs, steps):
    model = ACKTR("MlpPolicy", "CartPole-v1", seed=0, **kwargs).learn(steps)
    assert evaluate(model, "CartPole-v1", n_episodes=10, seed=1).mean_reward > 120  # A random policy scores 22.


@both_rules
def test_the_longest_name_that_the_console_shows_has_keys_that_stay_apart(rule, capsys):
    agents = {name * 20: spec for name, spec in zip("ab", TWO_AGENTS.values(), strict=True)}
    small(cls=DualACKTR, agents=agents, verbose=1, **rule).learn(64, log_interval=1)
    assert f"{'a' * 20}/explained" in capsys.readouterr().out


def test_settings_passed_to_load_replace_the_saved_ones_and_the_rest_stay(tmp_path):
    model = small(**ADAPTIVE).learn(96)
    model.policy.optimizer.actor.param_groups[0]["momentum"] = 0.5
    model.save(tmp_path / "model")
    saved = [{key: value for key, value in group.items() if key != "params"} for group in model.policy.optimizer.param_groups]
    assert saved[0]["lr"] != 0.03 and saved[0]["kl_clip"] == 0.01
    for overrides, changes in [
        ({}, ({}, {})),
        ({"custom_objects": {"learning_rate": 1e-5}, "desired_kl": 0.02}, ({"lr": 1e-5, "kl_clip": 0.1}, {})),
        ({"kfac_kwargs": {"damping": 3}, "critic_kfac_kwargs": {"lr": 0.5}}, ({"damping": 3, "momentum": 0.9}, {"lr": 0.5})),
    ]:
        groups = load(tmp_path / "model", **overrides).policy.optimizer.param_groups
        for group, before, changed in zip(groups, saved, changes, strict=True):
            assert {key: group[key] for key in before} == before | changed


@pytest.mark.parametrize(
    ("saved", "overrides", "message"),
    [
        ({}, {"desired_kl": 0.01}, "with desired_kl there are two"),
        (ADAPTIVE, {"desired_kl": None}, "not that of one KFAC"),
        ({}, {"informed_critic": True}, "cannot be added to a saved model"),
        (INFORMED, {"informed_critic": False}, "cannot change the critic"),
    ],
)
def test_a_load_that_changes_the_kind_of_model_is_refused(saved, overrides, message, tmp_path):
    small(**saved).save(tmp_path / "model")
    with pytest.raises((TypeError, ValueError), match=message):
        load(tmp_path / "model", **overrides)


def test_an_informed_critic_keeps_the_extractor_of_the_policy_asked_for(tmp_path):
    small(lambda: NoiseEnv(IMAGE), **INFORMED).save(tmp_path / "model")
    assert type(load(tmp_path / "model").policy.pi_features_extractor) is FlattenExtractor


def test_dropout_is_not_mistaken_for_a_change_of_the_policy():
    model = small(learning_rate=0.0, **ADAPTIVE)
    model.policy.mlp_extractor.policy_net.append(th.nn.Dropout(0.5))
    assert model.learn(32).logger.name_to_value["train/kl"] == 0


@pytest.mark.parametrize("options", [{"max_grad_norm": -0.5}, {"n_critic_steps": 2.5}, {"vf_fisher_coef": None}])
def test_numbers_are_checked_before_the_first_rollout(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be positive"):
        small(**options)
