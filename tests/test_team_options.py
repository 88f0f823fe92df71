"""Central critics, sequential updates, shared weights, the time feature and n_rollouts."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import CheckpointCallback, DualA2C, DualACKTR, DualPPO, evaluate, load, make_vec_env, resume
from sb3_ext.envs import ObserveState, PettingZooEnv
from sb3_ext.multiagent.central import CENTRAL_ROW
from sb3_ext.nn.policies.central_critic import CENTRAL
from sb3_ext.training.on_policy.backend import Loss, flat_column
from sb3_ext.training.on_policy.rules import A2CRule
from tests.envs import CLOCK_AGENTS, TWO_AGENTS, Clock, NoiseEnv, Shifts, TwoRobots, box
from tests.helpers import OnStep, assert_same, collect, weights

THREE = {name: {"obs": f"{2 * n}:{2 * n + 2}", "action": [n]} for n, name in enumerate("abc")}
ROBOTS = {"robots": ["robot1", "robot2"]}
SMALL = {"n_steps": 8, "seed": 0, "policy_kwargs": {"net_arch": [8]}}


def three_agents(n_envs=2):
    return make_vec_env(lambda: NoiseEnv(box(6), box(3)), n_envs)


def flat(array):
    """Env by env, as updates count rows."""
    return th.as_tensor(np.swapaxes(array, 0, 1).reshape(-1, *array.shape[2:]))


@pytest.mark.parametrize(("selection", "columns"), [(True, [0, 1, 2, 3, 4, 5]), ("4:6", [4, 5])])
def test_a_central_critic_reads_its_selection_and_both_back_ends_give_autograds_gradient(backend, selection, columns):
    model = DualA2C("MlpPolicy", three_agents(), agents=THREE, central_critic=selection, backend=backend, **SMALL)
    seen = []
    buffers = collect(model, OnStep(lambda callback: seen.append(callback.locals["obs_tensor"].numpy().copy()))).agents
    joint, buffer, twin = flat(np.array(seen)), buffers["a"], copy.deepcopy(model.policy.agents["a"])
    values = twin.value_net(twin.mlp_extractor.value_net(th.cat([joint[:, :2], joint[:, columns]], dim=1)))[:, 0]
    np.testing.assert_allclose(flat(buffer.values), values.detach(), atol=1e-5)
    log_probs = twin.get_distribution(joint[:, :2]).log_prob(flat(buffer.actions))
    twin.zero_grad()
    (-(flat(buffer.advantages) * log_probs).mean() + 0.5 * ((values - flat(buffer.returns)) ** 2).mean()).backward()
    learner = model._collector.learners[0]
    learner.start_update(0)
    learner.backend.gradient(next(iter(learner.backend.minibatches(None))), Loss(0.0, 0.5, False))
    for actual, expected in zip(model.policy.agents["a"].parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(actual.grad, expected.grad, atol=1e-5)


def test_a_central_critic_bootstraps_from_the_whole_last_observation(backend):
    model = DualPPO("MlpPolicy", Clock(5), agents=CLOCK_AGENTS, central_critic=True, backend=backend, batch_size=8, **SMALL)
    last = th.tensor([[5.0, 1, -5, 2]])
    value = model.policy.agents["b"].predict_values({"_observation": last[:, 2:], CENTRAL: last}).item()
    assert collect(model).agents["b"].rewards[4, 0] == pytest.approx(3 + 0.99 * value, abs=1e-5)


@pytest.mark.parametrize("env_id", ["mpe2/simple_speaker_listener_v4", "mamujoco/Hopper-3x1"])
def test_a_critic_may_read_the_envs_state_and_the_time_limit_is_found(env_id):
    env = make_vec_env(env_id, wrapper_class=ObserveState)
    model = DualPPO("MlpPolicy", env, central_critic="state", time_feature=True, batch_size=8, **SMALL)
    states = []
    buffer = next(iter(collect(model, OnStep(lambda _: states.append(env.envs[0].unwrapped.state()))).agents.values()))
    np.testing.assert_allclose(model._central.entries[buffer.observations[CENTRAL_ROW][1:, 0, 0]], states[:-1], rtol=1e-6)
    assert {view.horizon for view in model.policy.views.values()} == {25 if "mpe2" in env_id else 1000}
    with pytest.raises(ValueError, match=r"wrap it in sb3_ext\.envs\.ObserveState"):
        DualPPO("MlpPolicy", env_id, central_critic="state")


@pytest.mark.parametrize("standardise", [False, True])
def test_happos_factor_is_the_product_of_the_earlier_agents_ratios(backend, standardise, monkeypatch):
    arguments = {"learning_rate": 0.01, "normalize_advantage": standardise, "backend": backend, **SMALL}
    model = DualA2C("MlpPolicy", three_agents(), agents=THREE, sequential_updates=True, **arguments)
    update, orders = A2CRule.update, set()

    def watched(rule, learner):
        used[learner.group.name] = learner.buffer.advantages.copy(), learner.buffer.generator_ready
        assert not rule.loss.normalize_advantage
        return update(rule, learner)

    monkeypatch.setattr(A2CRule, "update", watched)
    for _ in range(6):
        before, used = copy.deepcopy(collect(model).agents), {}
        model.train()
        orders.add(tuple(used))
        factor = th.ones(16)
        for name, (advantages, is_flat) in used.items():
            own = flat(before[name].advantages)
            expected = factor * ((own - own.mean()) / own.std() if standardise else own)
            np.testing.assert_allclose(advantages[:, 0] if is_flat else flat(advantages), expected, rtol=2e-4, atol=1e-5)
            now = model.policy.agents[name].get_distribution(flat(before[name].observations))
            factor = factor * (now.log_prob(flat(before[name].actions)).detach() - flat(before[name].log_probs)).exp()
        assert (factor - 1).abs().max() > 0.01
    assert len(orders) > 2


def test_happo_leaves_out_the_steps_of_absent_agents(backend, monkeypatch):
    arguments = {"learning_rate": 0.01, "normalize_advantage": True, "backend": backend, **SMALL}
    model = DualA2C("MlpPolicy", make_vec_env(Shifts, 2), sequential_updates=True, **arguments)
    update = A2CRule.update
    used = {}

    def watched(rule, learner):
        used[learner.group.name] = flat_column(learner.buffer, learner.buffer.advantages)[:, 0].copy(), learner.rows()
        return update(rule, learner)

    monkeypatch.setattr(A2CRule, "update", watched)
    n_absent_before_another = 0
    for _ in range(6):
        used.clear()
        before = copy.deepcopy(collect(model).agents)
        model.train()
        factor = th.ones(16)
        for place, (name, (advantages, rows)) in enumerate(used.items()):
            rows = np.arange(16) if rows is None else rows
            own = flat(before[name].advantages)[rows]
            np.testing.assert_allclose(advantages[rows], factor[rows] * (own - own.mean()) / own.std(), rtol=2e-4, atol=1e-5)
            _, log_probs, _ = model.policy.agents[name].evaluate_actions(
                flat(before[name].observations), flat(before[name].actions).squeeze(-1)
            )
            factor[rows] *= (log_probs.detach() - flat(before[name].log_probs)).exp()[rows]
            n_absent_before_another += (16 - len(rows)) * (place < len(used) - 1)
    assert n_absent_before_another > 0


def test_a_shared_gradient_is_the_sum_over_the_agents_divided_by_their_number(backend):
    model = DualA2C("MlpPolicy", three_agents(), agents=THREE, shared_weights={"ends": ["a", "c"]}, backend=backend, **SMALL)
    agents, steps = model.policy.agents, []
    assert agents["a"] is agents["c"] is not agents["b"]
    twin = copy.deepcopy(agents["a"])
    watch = OnStep(
        lambda callback: steps.append([np.asarray(callback.locals[key]).copy() for key in ("obs_tensor", "actions")])
    )
    buffer = collect(model, watch).agents["a"]
    obs, actions = (flat(np.array(column)) for column in zip(*steps, strict=True))
    twin.zero_grad()
    for place, agent in enumerate((0, 2)):
        advantages, returns = (flat(column[:, 2 * place : 2 * place + 2]) for column in (buffer.advantages, buffer.returns))
        values, log_probs, _ = twin.evaluate_actions(obs[:, 2 * agent : 2 * agent + 2], actions[:, agent : agent + 1])
        (-(advantages * log_probs).mean() + 0.5 * ((values[:, 0] - returns) ** 2).mean()).backward()
    learner = model._collector.learners[0]
    learner.start_update(0)
    learner.backend.gradient(next(iter(learner.backend.minibatches(None))), Loss(0.0, 0.5, False))
    for actual, total in zip(agents["a"].parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(actual.grad, total.grad / 2, atol=1e-5)


def test_agents_who_share_weights_keep_their_own_rewards_shifts_and_bootstraps(backend):
    arguments = {"batch_size": 8, "backend": backend, **SMALL}
    model = DualPPO("MlpPolicy", make_vec_env(Shifts), shared_weights={"all": ["early", "late", "tired"]}, **arguments)
    buffer, policy = collect(model).agents["late"], model.policy.agents["late"]
    late, tired = (0.99 * policy.predict_values(th.tensor([[obs]])).item() for obs in (16.0, 14.0))
    expected = [[1, 1, 1, 0, 0, 0], [0, 0, 2, 2, 2, 2 + late], [4, 4, 4, 4 + tired, 0, 0]]
    np.testing.assert_allclose(buffer.rewards[:6].T, expected, atol=1e-5)
    assert len(model._collector.learners[0].rows()) == 11 + 4


def test_the_time_feature_is_the_share_that_is_left_in_training_and_in_predict(backend):
    env = gym.wrappers.TimeLimit(Clock(99), 5)
    arguments = {"agent_kwargs": {"b": {"time_feature": 10}}, "batch_size": 8, "backend": backend, **SMALL}
    model = DualPPO("MlpPolicy", env, agents=CLOCK_AGENTS, time_feature=True, **arguments)
    buffers, policy = collect(model).agents, model.policy.agents["a"]
    steps = np.array([0, 1, 2, 3, 4, 0, 1, 2])
    np.testing.assert_allclose(buffers["a"].observations[:, 0], np.stack([steps, steps * 0 + 1, 1 - steps / 5], 1), atol=1e-6)
    np.testing.assert_allclose(buffers["b"].observations[:, 0, 2], 1 - steps / 10, atol=1e-6)
    assert buffers["a"].rewards[4, 0] == pytest.approx(
        2 + 0.99 * policy.predict_values(th.tensor([[5.0, 1, 0]])).item(), abs=1e-5
    )
    state = None
    for step in steps:
        action, state = model.predict(np.ones(4, np.float32), state, np.array([step == 0]), deterministic=True)
        assert action[0] == pytest.approx(policy.predict(np.array([1, 1, 1 - step / 5]), deterministic=True)[0][0], abs=1e-7)
    assert evaluate_policy(model, model.env, 1)[0] == evaluate(model, env, 1).mean_reward == 5


@pytest.mark.parametrize("space", [spaces.Discrete(3), box(2, 2), spaces.Dict(x=box(2), y=spaces.Discrete(2))])
def test_the_options_take_any_kind_of_observation(space, backend):
    agents = {name: {"obs": ":", "action": [n]} for n, name in enumerate("ab")}
    options = {"time_feature": 7, "central_critic": True, "shared_weights": {"all": ["a", "b"]}}
    model = DualA2C("MlpPolicy", make_vec_env(lambda: NoiseEnv(space), 2), agents=agents, backend=backend, **options, **SMALL)
    assert model.learn(32).predict(space.sample())[0].shape == (2,)


@pytest.mark.parametrize(("algorithm", "kwargs"), [(DualA2C, {}), (DualACKTR, {"monte_carlo_targets": True})])
@pytest.mark.parametrize("n_envs", [1, 2, 6])
def test_n_rollouts_fixes_the_batch_and_each_rollout_bootstraps_alone(algorithm, kwargs, n_envs, backend):
    arguments = {**kwargs, "gamma": 0.9, "gae_lambda": 0.8, "backend": backend, **SMALL}
    model = algorithm("MlpPolicy", make_vec_env(NoiseEnv, n_envs), agents=TWO_AGENTS, n_rollouts=6, **arguments)
    updates = []
    model.train = lambda: updates.append((model.num_timesteps, copy.deepcopy(model.rollout_buffer.agents["left"])))
    model.learn(96)
    assert [steps for steps, _ in updates] == [48, 96]
    buffer = updates[0][1]
    for t, env in np.ndindex(len(buffer.rewards) - 8, n_envs):
        sums = {0.8: 0.0, 1.0: 0.0}
        for k in range(t, t // 8 * 8 + 8):
            goes_on = not buffer.episode_starts[k + 1, env]
            error = buffer.rewards[k, env] + 0.9 * buffer.values[k + 1, env] * goes_on - buffer.values[k, env]
            sums = {decay: total + (0.9 * decay) ** (k - t) * error for decay, total in sums.items()}
            if not goes_on:
                break
        assert buffer.advantages[t, env] == pytest.approx(sums[0.8], abs=1e-4)
        assert buffer.returns[t, env] - buffer.values[t, env] == pytest.approx(sums[1.0 if kwargs else 0.8], abs=1e-4)


def test_each_of_several_rollouts_draws_its_own_gsde_noise():
    model, noises = DualA2C("MlpPolicy", NoiseEnv(), agents=TWO_AGENTS, n_rollouts=3, use_sde=True, **SMALL), []
    model.learn(24, OnStep(lambda _: noises.append(model.policy.agents["left"].action_dist.exploration_mat.sum().item())))
    assert np.flatnonzero(np.diff(noises)).tolist() == [7, 15]


def half_the_first(obs):
    return 0.5 * obs[:1] + np.random.normal(0, 0.1, 1)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (DualPPO, {"central_critic": True}),
        (DualPPO, {"sequential_updates": True}),
        (DualPPO, {"shared_weights": ROBOTS}),
        (DualPPO, {"time_feature": 7}),
        (DualPPO, {"n_rollouts": 4}),
        (DualPPO, {"frozen": ["robot2"]}),
        (DualPPO, {"partners": {"robot1": half_the_first}, "shared_weights": ROBOTS}),
        (DualA2C, {"central_critic": slice(1, 3), "sequential_updates": True, "time_feature": 7, "n_rollouts": 4}),
        (DualACKTR, {"central_critic": True, "shared_weights": ROBOTS, "time_feature": 7, "desired_kl": 0.01}),
        (DualACKTR, {"sequential_updates": True, "central_critic": True}),
    ],
)
def test_a_run_resumes_exactly_with_each_option(algorithm, options, backend, tmp_path):
    def env():
        return make_vec_env(lambda: TwoRobots(7), 2, normalize=True)

    arguments = {**options, **SMALL, "backend": backend} | ({"batch_size": 8, "n_epochs": 2} if algorithm is DualPPO else {})
    model = algorithm("MlpPolicy", env(), **arguments)
    start = weights(model)
    model.learn(96, CheckpointCallback(16, tmp_path))
    assert (weights(model) != start).any()
    resumed = resume(tmp_path / "rl_model_32_steps.zip", env(), CheckpointCallback(16, tmp_path))
    assert_same(resumed.state_dict()["own"], model.state_dict()["own"])
    assert_same(weights(resumed), weights(model))
    scores = [evaluate(each, TwoRobots, 2, seed=0).mean_reward for each in (model, load(tmp_path / "rl_model_96_steps.zip"))]
    assert scores[0] == scores[1]


def test_gsde_and_unknown_callbacks_work_with_shared_weights():
    model = DualA2C("MlpPolicy", three_agents(), agents=THREE, shared_weights={"g": ["a", "c"]}, use_sde=True, **SMALL)
    values = []
    buffers = collect(model, OnStep(lambda callback: values.append(callback.locals["values"].numpy()))).agents
    assert_same(np.array(values), np.stack([buffers["a"].values[:, :2], buffers["b"].values, buffers["c"].values[:, 2:]], 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared_weights": {"g": ["early", "late"]}}, r"'early' sees Box\(.*\(1,\).* but 'late' sees Box\(.*\(2,\)"),
        ({"shared_weights": {"g": ["early", "tird"]}}, "unknown agent 'tird'. Did you mean 'tired'"),
        ({"shared_weights": {"g": ["early"], "h": ["early"]}}, "listed twice"),
        ({"shared_weights": {"late": ["early", "tired"]}}, "name of an agent outside it"),
        ({"shared_weights": ["early", "tired"]}, "must be True, or map names to lists"),
        ({"shared_weights": {"g": ["early", "tired"]}, "agent_kwargs": {"early": {"learning_rate": 1}}}, "same agent_kwargs"),
        ({"shared_weights": {"g": ["early", "tired"]}, "sequential_updates": True}, r"\['early', 'tired'\] share one"),
        ({"shared_weights": {"g": ["early", "tired"]}, "frozen": ["early"]}, "Freeze and unfreeze them together"),
        ({"frozen": ["early", "late", "tired"]}, r"freeze every agent, \['early', 'late', 'tired'\]"),
        ({"frozen": ["erly"]}, "no agent 'erly', and no such group. Did you mean 'early'"),
        ({"time_feature": True}, "needs the env's time limit"),
        ({"time_feature": 0.5}, "must be True, False or a number of steps"),
        ({"n_rollouts": 3}, "multiple of the 2 envs"),
        ({"central_critic": "lat"}, "Did you mean 'late'"),
    ],
)
def test_a_mistake_is_refused_when_the_model_is_built(options, message):
    env = make_vec_env(lambda: PettingZooEnv(Shifts(observation_spaces={"late": box(2)})), 2)
    with pytest.raises((ValueError, TypeError), match=message):
        DualPPO("MlpPolicy", env, **options)
