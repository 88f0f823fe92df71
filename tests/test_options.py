"""OptionA3C's controller and options, in one process. `test_workers.py` has A3C proper, and `test_fetch.py` the Fetch kit."""

import json
import pickle
import threading
import zipfile
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ext import PPO, CheckpointCallback, NonFiniteError, Option, OptionA3C, evaluate, load, make_vec_env, resume
from sb3_ext.algorithms.options.player import Player
from sb3_ext.algorithms.options.semi_markov import advantages_of
from sb3_ext.algorithms.options.update import compute_gradient
from sb3_ext.optim.shared_adam import SharedAdam
from tests.envs import Clock, Fragile, NoiseEnv, box, clock_options
from tests.helpers import OnStep, Rows, assert_same, weights
from tests.test_cli import train
from tests.test_resume import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("ignore:These steps all go into cloning")


def small(env=None, **kwargs):
    return OptionA3C("MlpPolicy", Clock(12) if env is None else env, **{"options": clock_options(), "seed": 0, **kwargs})


def scripted(model, *names):
    """Make the controller pick these options in turn."""
    picks = iter([model.policy.names.index(name) for name in names])
    model.policy.decide = lambda features, allowed, memory, deterministic: (next(picks), memory)
    return model


def play(model):
    model._setup_learn(100)
    steps = []
    rollout = Player(model.policy, model.env, model._episode, model._settings(), lambda step: not steps.append(step))
    return rollout.play(model._last_obs), steps


@pytest.mark.parametrize("gae_lambda", [0.0, 0.7, 1.0])
def test_advantages_are_the_sum_of_td_errors_under_each_decisions_discount(gae_lambda):
    rewards, discounts, values = th.rand(3, 7, dtype=th.float64, generator=th.Generator().manual_seed(0))
    errors = [rewards[k] + discounts[k] * values[k + 1] - values[k] for k in range(6)]
    expected = [sum(gae_lambda ** (k - t) * discounts[t:k].prod() * errors[k] for k in range(t, 6)) for t in range(6)]
    np.testing.assert_allclose(advantages_of(rewards[:6], discounts[:6], values, gae_lambda), expected)


@pytest.mark.parametrize("ent_coef", [0.0, 0.5])
def test_the_gradient_is_that_of_a_loop_over_decisions_with_the_entropy(ent_coef):
    model = small(Clock(30), gamma=0.9, gae_lambda=1.0, ent_coef=ent_coef, vf_coef=0.3, max_grad_norm=1e9)
    (rollout, _), twin = play(model), deepcopy(model.policy.controller)
    compute_gradient(model.policy.controller, rollout, model._settings())

    memory, outputs = model.policy.empty_memory(), []
    for features in (*(each.features for each in rollout.decisions), rollout.last_features):
        logits, value, memory = twin(th.tensor(features)[None], th.ones(1, 3, dtype=bool), memory)
        outputs.append((logits[0].log_softmax(0), value[0]))
    loss, future = 0, outputs.pop()[1].item()
    for decision, (log_probs, value) in reversed(list(zip(rollout.decisions, outputs, strict=True))):
        future = sum(0.9**step for step in range(decision.length)) + 0.9**decision.length * future
        loss += -log_probs[decision.option] * (future - value.item()) + 0.3 * (future - value) ** 2 / 2
        loss += ent_coef * (log_probs.exp() * log_probs).sum()
    loss.backward()
    for ours, expected in zip(model.policy.controller.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad, expected.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("discount", "terminates", "rewards", "discounts"),
    [
        ("duration", False, [1.75, 1, 1.5], [0.125, 0.5, 0.25]),
        ("duration", True, [1.75, 1, 1.5], [0.125, 0.5, 0]),
        ("decision", False, [3, 1, 2], [0.5, 0.5, 0.5]),
    ],
)
def test_discounts_follow_durations_and_nothing_runs_past_the_episodes_end(discount, terminates, rewards, discounts):
    env = Clock(6, terminates)
    rollout, _ = play(scripted(small(env, gamma=0.5, discount=discount), "three", "even", "three"))
    assert [(each.reward, each.discount) for each in rollout.decisions] == list(zip(rewards, discounts, strict=True))
    assert (env.total_steps, rollout.last_features[0]) == (6, 6)


def test_each_option_has_its_own_action_and_tests_the_newest_observation_wherever_it_is_picked():
    rollout, steps = play(scripted(small(Clock(13)), "even", "even", "three", "even", "late", "late"))
    assert [(each.length, each.has_succeeded) for each in rollout.decisions] == [
        *[(2, True), (2, True), (3, False), (1, True), (3, True), (2, True)]
    ]
    assert [step.actions[0, 0] for step in steps] == [0.5] * 4 + [1] * 3 + [0.5] + [-1] * 5


@pytest.mark.parametrize(
    ("name", "length", "rewards"),
    [("dense", 8, [1, 0, 0, 1]), ("sparse", 8, [0, 0, 0, 10]), ("dense", 3, [1, -1]), ("sparse", 3, [0, -1])],
)
def test_a_milestone_pays_once_and_the_last_step_is_judged(name, length, rewards):
    model = small(Clock(length), controller_reward=name, gamma=1.0)
    for _ in range(2):
        decisions = play(scripted(model, *["even"] * 4))[0].decisions
        assert ([each.reward for each in decisions], decisions[-1].discount) == (rewards, 0)


def test_training_samples_options_and_evaluation_takes_the_likeliest():
    model = small(Clock(600), learning_rate=0.0, n_steps=300)
    model.policy.controller.action_net.weight.data.zero_()
    model.policy.controller.action_net.bias.data = th.tensor([0.2, 0.5, 0.3]).log()
    picks = [each.option for each in play(model)[0].decisions]
    assert np.bincount(picks) / len(picks) == pytest.approx([0.2, 0.5, 0.3], abs=0.08)
    assert set(model.predict(np.zeros((20, 4)), deterministic=True)[1][2]) == {1}


def test_an_option_is_only_picked_where_it_can_start():
    options = {
        name: Option(lambda _: np.zeros(2), max_steps=1, can_start=lambda obs, n=name: obs[0] % 2 == int(n)) for name in "01"
    }
    model, picks = small(options=options), []
    model.learn(24, OnStep(lambda callback: picks.append(callback.locals["option"])))
    assert picks == ["0", "1"] * 12 and np.isfinite(weights(model)).all()
    with pytest.raises(ValueError, match="No option can start"):
        small(options={"0": options["0"]}).learn(5)


def test_predict_carries_the_option_and_the_memory_as_training_does():
    model = small()
    model.policy.controller.action_net.weight.data *= 300
    model.policy.controller.lstm.weight_hh_l0.data *= 5
    np.random.seed(1)
    steps = play(model)[1]
    np.random.seed(1)
    state, options = None, []
    for time in range(12):
        action, state = model.predict(np.array([time, 1, -time, 2], np.float32), state)
        options.append(model.policy.names[state[2][0]])
        assert_same(action, steps[time].actions[0])
    assert options == [step.option for step in steps]

    obs, before = np.ones((2, 4), np.float32), deepcopy(state := model.predict(np.zeros((2, 4)), deterministic=True)[1])
    after, fresh = model.predict(obs, state, np.array([False, True]), True)[1], model.predict(obs, deterministic=True)[1]
    assert_same(state, before)
    assert_same(after[0][:, 1], fresh[0][:, 1])
    assert not np.array_equal(after[0][:, 0], fresh[0][:, 0])


def test_it_learns_from_its_defaults_a_task_that_needs_memory():
    class Cue(gym.Env):
        observation_space, action_space = box(1), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.cue, self.is_shown = self.np_random.integers(2), True
            return np.array([2 * self.cue - 1], np.float32), {}

        def step(self, action):
            is_over, self.is_shown = not self.is_shown, False
            return np.zeros(1, np.float32), float(is_over and action == self.cue), is_over, False, {}

    assert evaluate_policy(OptionA3C("MlpPolicy", Cue(), seed=0).learn(600), Monitor(Cue()), 20) == (1, 0)


def test_each_options_use_length_and_success_are_logged():
    log = Rows(
        model := scripted(
            small(Clock(9)),
            "three",
            "even",
            "even",
            "three",
        )
    )
    model.learn(9, log_interval=1)
    logged = {key.removeprefix("options/"): value for key, value in log.rows[0].items() if key.startswith("options/")}
    expected = {"three/use": 0.5, "three/length": 3, "even/use": 0.5, "even/length": 1.5, "even/success": 1, "late/use": 0}
    assert logged == expected


def test_a_config_names_options_by_dotted_paths_and_zips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PPO("MlpPolicy", "Pendulum-v1").save("swing.zip")
    options = "options:{swing: {policy: swing.zip, is_done: numpy.any}, rest: {policy: tests.test_options.rest, max_steps: 3}}"
    policy = load(
        train("--algo option_a3c --env Pendulum-v1 -n 9 --eval-freq -1 -params", options, "features:numpy.sign")
        / "Pendulum-v1"
    ).policy
    assert (policy.options[0].is_done, policy.options[1].policy, policy.features([3, -2, 0]).tolist()) == (
        np.any,
        rest,
        [1, -1, 0],
    )


def rest(_):
    return [0.0]


def test_an_env_that_workers_could_copy_can_still_be_pickled():
    assert pickle.loads(pickle.dumps(make_vec_env("CartPole-v1"))).num_envs == 1


def test_shared_adam_with_one_worker_is_torchs_adam():
    th.manual_seed(0)
    plain, local = (network := th.nn.Linear(3, 2)), deepcopy(network)
    adam, shared = th.optim.Adam(plain.parameters(), 0.1), SharedAdam(local.parameters(), 0.1).shared_copy()
    assert all(tensor.is_shared() for tensor in shared.tensors()) and len(list(shared.tensors())) == 8
    for inputs in th.randn(20, 5, 3):
        th.nn.utils.vector_to_parameters(th.nn.utils.parameters_to_vector(shared.parameters()).detach(), local.parameters())
        for each in (plain, local):
            each.zero_grad()
            each(inputs).square().sum().backward()
        adam.step()
        shared.step_with(parameter.grad for parameter in local.parameters())
    assert all(map(th.equal, plain.parameters(), shared.parameters()))
    assert_same(shared.state_dict()["state"], adam.state_dict()["state"])


def test_gradients_do_not_pile_up():
    model = small()
    (rollout, _), controller = play(model), model.policy.controller
    gradients = [
        (compute_gradient(controller, rollout, model._settings()), controller.value_net.bias.grad.clone()) for _ in "12"
    ]
    assert_same(*gradients)


def cloned(teacher=lambda obs: np.array([obs[0] / 12, -0.5]), **kwargs):
    options = {**clock_options(), "copy": Option(teacher, max_steps=3, clone=True)}
    return small(**{"options": options, "features": lambda obs: obs / 12, "cloning_steps": 36, **kwargs})


def test_the_cloning_loss_counts_only_the_options_that_could_start():
    options = {
        "copy": Option(lambda _: np.array([0.5, -0.5]), clone=True),
        "barred": Option(lambda _: np.zeros(2), can_start=lambda _: False, clone=True),
    }
    model = cloned(options=options)
    obs = np.ones(model.observation_space.shape, np.float32)
    model._cloner.observe(0, obs)
    outputs = model.policy.behaviours(th.from_numpy(model.policy.features(obs))[None])[0, 0].detach().numpy()
    assert model._cloner.fit(1, 0.0) == pytest.approx(np.mean((outputs - model._cloner._labels[0][0]) ** 2), rel=1e-4)


def test_the_student_drives_the_teacher_labels_the_same_state_and_then_the_clones_are_frozen():
    asked, acted = [], []
    model = cloned(lambda obs: asked.append(obs[0]) or np.array([obs[0] / 12, -0.5]), cloning_steps=360)
    controller = deepcopy(model.policy.controller.state_dict())
    model.learn(24, OnStep(lambda callback: acted.append((callback.locals["option"], callback.locals["actions"][0, 1]))))
    assert -0.5 not in (own := [action for name, action in acted if name == "copy"]) and own
    np.testing.assert_allclose(np.array(model._cloner._labels)[:, 0, 0], np.array(model._cloner._features)[:, 0], atol=1e-6)

    model.learn(336, reset_num_timesteps=False)
    assert_same(model.policy.controller.state_dict(), controller)
    asked.clear()
    behaviours, has_graph = deepcopy(model.policy.behaviours.state_dict()), []
    model.policy.behaviours.register_forward_hook(lambda _, __, output: has_graph.append(output.requires_grad))
    model.learn(36, reset_num_timesteps=False)
    assert model.policy.act(3, np.array([6, 1, -6, 2]))[0] == pytest.approx([0.5, -0.5], abs=0.02)
    assert_same(model.policy.behaviours.state_dict(), behaviours)
    assert (asked, set(has_graph), model._n_updates) == ([], {False}, 3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("n_steps", [1, 32])
def test_it_resumes_exactly_while_cloning_and_in_mid_episode(n_steps, tmp_path):
    def build(env):
        options = {name: Option(lambda obs: obs[:2], lambda obs: obs[0] > 0, 2, min_steps=2, clone=True) for name in "ab"}
        return small(env, options=options, cloning_steps=32, n_steps=n_steps, controller_reward="dense")

    def env():
        return NoiseEnv(time_limit=6 if n_steps == 1 else 4, end_chance=0, info={"is_success": True})

    assert_resumes_exactly(tmp_path, lambda: make_vec_env(env), build, total=60, every=20)


def test_a_crash_leaves_a_checkpoint_and_a_nan_does_not_reach_the_weights(tmp_path):
    with pytest.raises(FloatingPointError, match="the integrator failed"):
        small(Fragile(33)).learn(50, CheckpointCallback(None, tmp_path))
    with pytest.warns(UserWarning, match="a simulator had crashed"):
        assert resume(tmp_path, Fragile(33), CheckpointCallback(None, tmp_path)).num_timesteps == 52
    for fault in ({"reward": np.nan}, {"obs": np.full(4, np.inf)}):
        with pytest.raises(NonFiniteError):
            (model := small(Clock(fault=lambda _, result, fault=fault: result.update(fault)))).learn(50)
        assert np.isfinite(weights(model)).all()


class Halved(PPO):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)[0] / 2, None


@pytest.mark.parametrize("cls", [PPO, RecurrentPPO, Halved])
def test_a_model_is_an_option_with_its_statistics_and_memory_and_travels_in_the_zip(cls, tmp_path):
    env = make_vec_env(Clock, normalize=True)
    inner = cls(next(iter(cls.policy_aliases)), env, n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)
    small(options={"inner": Option(inner, max_steps=2)}).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert "sb3_ext." not in json.dumps(json.loads(archive.read("data")))
    model, state, inner_state = load(tmp_path / "model"), None, None
    for time in range(4):
        obs = np.array([time, 1, -time, 2], np.float32)
        expected, inner_state = inner.predict(env.normalize_obs(obs), inner_state if time % 2 else None, deterministic=True)
        action, state = model.predict(obs, state)
        np.testing.assert_allclose(action, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="The model of option 'inner' maps"):
        small(NoiseEnv(box(3)), options={"inner": Option(inner)})


def test_behaviours_are_taken_from_a_file_whole_or_not_at_all(tmp_path):
    (donor := cloned()).learn(12).save(tmp_path / "early")
    donor.learn(24).save(path := tmp_path / "done.zip")
    model = cloned(behaviours=path, seed=1).learn(12)
    assert_same(model.policy.behaviours.state_dict(), donor.policy.behaviours.state_dict())
    assert model._n_updates == 1 and evaluate(model, Clock, 1).mean_reward == 5
    (copy := cloned()).set_parameters(path)
    for each in (copy, load(tmp_path / "early", Clock(12), behaviours=path)):
        assert_same(each.learn(12).policy.behaviours.state_dict(), donor.policy.behaviours.state_dict())
    with pytest.raises(ValueError, match=r"features function cannot be found"):
        load(path, custom_objects={"features": None})
    with pytest.warns(UserWarning, match="the controller learns nothing"):
        cloned().learn(36)
    with pytest.raises(FileNotFoundError, match=r"cloned behaviours should be in .*absent"):
        cloned(behaviours=tmp_path / "absent")
    for arguments, message in [
        ({"behaviours": tmp_path / "early"}, "no finished clones"),
        ({"options": clock_options()}, r"holds the behaviours \['copy'\], but this model clones \[\]"),
        ({"features": None}, "other observations or features"),
        ({"policy_kwargs": {"behaviour_arch": [8]}}, "other sizes"),
    ]:
        with pytest.raises(ValueError, match=message):
            cloned(**{"behaviours": path, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"options": None}, "no options of its own"),
        (lambda: {"options": "fetch"}, "Fetch options do not fit"),
        (lambda: {"options": "fech"}, "Did you mean 'fetch'"),
        (lambda: {"options": {"a": len}}, r"Pass Option\(policy"),
        (lambda: {"options": {"a": Option("absent.zip")}}, "option 'a' should be in absent.zip"),
        (lambda: {"options": {"a": Option(len, max_steps=0)}}, "min_steps <= max_steps"),
        (lambda: {"options": {"a": Option(lambda _: np.zeros(3))}}, "Option 'a' gave the action.*fits Box"),
        (lambda: {"options": {"a": Option(lambda _: np.full(2, np.nan))}}, "Option 'a' gave the action"),
        (lambda: {"env": "CartPole-v1", "options": {"a": Option(lambda _: 0.5)}}, "fits Discrete"),
        (lambda: {"env": "CartPole-v1", "options": {"a": Option(lambda _: 2)}}, "fits Discrete"),
        (lambda: {"env": "CartPole-v1", "options": {"a": Option(len, clone=True)}}, "Only continuous actions"),
        (lambda: {"env": make_vec_env(Clock, 2)}, "pass n_workers"),
        (lambda: {"env": make_vec_env(Clock, normalize=True)}, "raw observations.*features="),
        (lambda: {"env": NoiseEnv(), "controller_reward": "sparse"}, r"needs info\['is_success'\]"),
        (lambda: {"options": {"a": Option(len, threading.Lock().locked)}}, "Option 'a' cannot be pickled for saving"),
        (lambda: {"options": {"a": Option(small().predict)}}, "a whole SB3 model"),
        (lambda: {"env": "Blackjack-v1", "options": None}, "FlattenObservation"),
        (lambda: {"policy_kwargs": {"net_arch": {"pi": [4]}}}, "one list of widths"),
        (lambda: {"n_workers": 0}, "n_workers must be a whole number"),
        (lambda: {"discount": "step"}, "discount must be one of"),
        (lambda: {"device": "cuda"}, "Pass device='cpu'"),
    ],
)
def test_bad_input_is_refused_with_the_cure(arguments, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        small(**arguments()).learn(10)
