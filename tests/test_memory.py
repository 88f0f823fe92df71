"""Recurrent policies: whole sequences against single steps, and the collector against a naive loop."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import A2C, ACKTR, PPO, CheckpointCallback, DualA2C, DualACKTR, DualPPO, evaluate, load, make_vec_env, resume
from sb3_ext.nn.policies.recurrent import RECURRENT_POLICIES
from sb3_ext.nn.policies.sequences import advance, unroll
from sb3_ext.training.on_policy.backend import Loss
from tests.envs import Clock, NoiseEnv, Shifts, TwoRobots, box
from tests.helpers import OnStep, assert_same, collect, weights

SMALL = {"n_steps": 8, "seed": 0, "policy_kwargs": {"net_arch": [8], "memory_size": 6}}
CELLS = pytest.mark.parametrize("policy", ["MlpGruPolicy", "MlpLstmPolicy"])


@pytest.mark.parametrize(("cell", "dtype"), [(th.nn.GRU, th.float32), (th.nn.GRU, th.float64), (th.nn.LSTM, th.float64)])
def test_a_sequence_pass_equals_stepping_for_any_episode_starts(cell, dtype):
    """In float32, the GRU runs on the kernel."""
    rng = np.random.default_rng(0)
    th.manual_seed(0)
    for _ in range(25):
        n, length, size, n_layers = (int(rng.integers(1, high)) for high in (5, 40, 20, 3))
        network = cell(3, size, n_layers).to(dtype)
        starts = rng.random((n, length)) < rng.choice([0, 0.05, 0.5, 1], (n, 1))
        inputs = th.randn(n, length, 3, dtype=dtype, requires_grad=True)
        state = initial = th.randn(1 + (cell is th.nn.LSTM), n_layers, n, size, dtype=dtype)
        steps = []
        for step in range(length):
            outputs, state = advance(network, inputs[None, :, step], state * th.as_tensor(~starts[:, step, None]))
            steps.append(outputs[0])
        expected, actual = th.stack(steps, 1).flatten(0, 1), unroll(network, inputs.flatten(0, 1), initial, starts)
        direction = th.randn_like(expected)
        gradients = [th.autograd.grad(each, [inputs, *network.parameters()], direction) for each in (actual, expected)]
        tolerance = 1e-4 if dtype is th.float32 else 1e-10
        th.testing.assert_close([actual, *gradients[0]], [expected, *gradients[1]], atol=tolerance, rtol=tolerance)


def test_a_pass_calls_the_network_a_few_times_however_many_episodes_start():
    network, calls = th.nn.LSTM(2, 2), []
    network.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[0] * inputs[0].shape[1]))
    starts = np.random.default_rng(0).random((4, 500)) < np.array([[0], [0.01], [0.3], [1]])
    unroll(network, th.zeros(2000, 2), th.zeros(2, 1, 4, 2), starts)
    assert len(calls) <= 5
    assert sum(calls) <= 4 * 2000


def step_through(policy, observations, actions, starts):
    """The values and log-probabilities of one env, one step at a time."""
    state, scores = policy.initial_state(1), []
    for obs, action, start in zip(observations, actions, starts, strict=True):
        remembered, state = policy.step(th.as_tensor(obs)[None], state * (not start))
        log_prob = policy.distribution_after(remembered).log_prob(th.as_tensor(action)[None])
        scores.append([policy.values_after(remembered, None).item(), log_prob.item()])
    return np.array(scores), state


@CELLS
def test_memory_carries_over_rollouts_resets_with_episodes_and_survives_evaluation(policy):
    model, rollouts = A2C(policy, make_vec_env(NoiseEnv, 2), learning_rate=0, **SMALL), []
    watch = OnStep(lambda _: evaluate(model, NoiseEnv, 3))
    watch._on_rollout_end = lambda: rollouts.append(copy.deepcopy(model.rollout_buffer))
    model.learn(32, watch).learn(16, watch, reset_num_timesteps=False)
    for env in range(2):
        obs, actions, starts, values, log_probs = (
            np.concatenate([getattr(each, name)[:, env] for each in rollouts])
            for name in ("observations", "actions", "episode_starts", "values", "log_probs")
        )
        assert 2 < starts.sum() < 12
        np.testing.assert_allclose(step_through(model.policy, obs, actions, starts)[0].T, [values, log_probs], atol=1e-5)


@CELLS
def test_a_time_limit_is_bootstrapped_with_the_episodes_memory(policy):
    model = A2C(policy, make_vec_env(lambda: Clock(5), 2), **SMALL)
    rewards = collect(model).rewards
    episode = np.array([[t, 1, -t, 2] for t in range(6)], np.float32)
    with_memory, without = (
        step_through(model.policy, each, np.zeros((len(each), 2)), [0] * len(each))[0] for each in (episode, episode[5:])
    )
    np.testing.assert_allclose(rewards[4], 1 + 0.99 * with_memory[-1, 0], atol=1e-5)
    assert abs(with_memory[-1, 0] - without[-1, 0]) > 1e-3


class OwnBuffer(RolloutBuffer):
    pass


@CELLS
@pytest.mark.parametrize(
    ("algorithm", "env", "kwargs"),
    [
        (PPO, NoiseEnv, {"batch_size": 24}),
        (PPO, NoiseEnv, {"batch_size": 4, "use_sde": True, "rollout_buffer_class": OwnBuffer}),
        (PPO, lambda: NoiseEnv(action_space=spaces.Discrete(3)), {"batch_size": 6, "sequence_length": 2}),
        (DualPPO, Shifts, {"batch_size": 8, "central_critic": True, "shared_weights": {"all": ["early", "late"]}}),
        (DualPPO, TwoRobots, {"batch_size": 8, "n_rollouts": 6}),
    ],
)
def test_before_the_first_step_every_minibatch_gives_the_scores_with_which_it_acted(policy, algorithm, env, kwargs):
    model = algorithm(policy, make_vec_env(env, 3), **kwargs, **SMALL)
    model.train = lambda: None
    model.learn(2 * 3 * model._rollout_length())
    for learner in model._collector.learners:
        learner.start_update(0)
        n_rows = 0
        for minibatch in learner.backend.minibatches(model.batch_size):
            values, log_probs, _ = learner.backend._evaluate(minibatch)
            kept = slice(None) if minibatch.kept is None else minibatch.kept
            th.testing.assert_close(values[:, 0], minibatch.samples.old_values[kept], atol=1e-5, rtol=1e-5)
            th.testing.assert_close(log_probs, minibatch.samples.old_log_prob[kept], atol=1e-4, rtol=1e-4)
            assert learner.backend.gradient(minibatch, Loss(0, 0.5, True, 0.2)).approx_kl < 1e-6
            n_rows += len(values)
        rows = np.arange(learner.buffer.values.size) if learner.rows() is None else learner.rows()
        assert n_rows == len(rows)
        stored = learner.buffer.log_probs
        expected = stored[rows, 0] if learner.buffer.generator_ready else stored.T.reshape(-1)[rows]
        np.testing.assert_allclose(learner.backend.log_probs(rows), expected, atol=1e-4)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
def test_an_epoch_may_be_one_step_on_the_whole_rollouts_of_a_few_envs(policy, monkeypatch):
    model = PPO(policy, make_vec_env(NoiseEnv, 5), n_steps=8, batch_size=8, n_epochs=6, n_sampled_envs=2, seed=0)
    collect(model)
    backend, drawn = model._collector.learners[0].backend, []
    monkeypatch.setattr(backend, "minibatch_of", lambda rows, own=backend.minibatch_of: (drawn.append(rows), own(rows))[1])
    model.train()
    envs = [tuple(rows[::8] // 8) for rows in drawn]
    assert [rows.tolist() for rows in drawn] == [[8 * env + step for env in pair for step in range(8)] for pair in envs]
    assert (len(envs), {len(set(pair)) for pair in envs}, len(set(envs)) > 2) == (6, {2}, True)


def test_the_huber_loss_reaches_both_back_ends(backend):
    model = A2C("MlpPolicy", Clock(), huber_value_loss=True, backend=backend, n_steps=8, seed=0)
    buffer = collect(model)
    errors = np.abs(buffer.returns - buffer.values)
    model.train()
    assert errors.max() > 2
    expected = np.where(errors < 1, errors**2 / 2, errors - 0.5).mean()
    assert model.logger.name_to_value["train/value_loss"] == pytest.approx(expected, rel=1e-5)


IMAGE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
SPACES = {"Mlp": box(4), "Cnn": IMAGE, "Multi": spaces.Dict(image=IMAGE, vector=box(2), mode=spaces.MultiDiscrete([2, 3]))}


@pytest.mark.parametrize("policy", RECURRENT_POLICIES)
@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_every_policy_resumes_exactly_in_mid_episode_and_is_stored_by_alias(algorithm, policy, tmp_path):
    def env():
        space = next(space for prefix, space in SPACES.items() if policy.startswith(prefix))
        return make_vec_env(lambda: NoiseEnv(copy.deepcopy(space), time_limit=11, end_chance=0), 2)

    model = algorithm(policy, env(), **SMALL, **({"batch_size": 8, "n_epochs": 2} if algorithm is PPO else {}))
    model.learn(64, CheckpointCallback(16, tmp_path))
    assert_same(weights(resume(tmp_path / "rl_model_32_steps.zip", env(), CheckpointCallback(16, tmp_path))), weights(model))
    assert b"sb3_ext.nn" not in (tmp_path / "rl_model_32_steps.zip").read_bytes()
    model.policy.save(tmp_path / "policy.pth")
    obs, twin = env().reset(), type(model.policy).load(tmp_path / "policy.pth")
    assert_same(twin.predict(obs, deterministic=True), model.predict(obs, deterministic=True))


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (DualPPO, {"batch_size": 8, "sequential_updates": True, "central_critic": True, "time_feature": 7}),
        (DualA2C, {"agent_kwargs": {"robot1": {"policy": "MlpLstmPolicy"}}, "n_rollouts": 4}),
    ],
)
def test_each_agent_has_its_own_memory_and_the_team_resumes_exactly(algorithm, options, tmp_path):
    def env():
        return make_vec_env(lambda: TwoRobots(7), 2, normalize=True)

    model = algorithm("MlpGruPolicy", env(), **options, **SMALL).learn(96, CheckpointCallback(16, tmp_path))
    assert_same(weights(resume(tmp_path / "rl_model_32_steps.zip", env(), CheckpointCallback(16, tmp_path))), weights(model))
    own = evaluate(model, TwoRobots, 2, seed=0).agent_rewards
    for policy in ("MlpGruPolicy", "MlpPolicy"):
        other = algorithm(
            policy, env(), partners={"robot2": model}, **{**options, **SMALL, "policy_kwargs": None, "agent_kwargs": None}
        )
        other.learn(16).save(tmp_path / "other")
        assert evaluate(load(tmp_path / "other"), TwoRobots, 2, seed=0).agent_rewards["robot2"] == pytest.approx(own["robot2"])
    state = model.predict(np.zeros((3, 4)))[1]
    assert [part.shape for part in state] == [(3,), *[(1, 3, 6)] * (2 + (algorithm is DualA2C))]
    with pytest.raises(ValueError, match="tuple of"):
        model.predict(np.zeros(4), state)
    with pytest.raises(ValueError, match="'robot1' has memory"):
        model.export_agent("robot1", tmp_path / "robot")


def test_a_late_agents_memory_starts_when_it_joins_in_evaluation_too():
    model, states = DualA2C("MlpGruPolicy", make_vec_env(Shifts), **SMALL), []
    late = model.policy.agents["late"]
    late.memory.register_forward_pre_hook(lambda _, inputs: states.append(inputs[1].abs().sum().item()))
    evaluate(model, Shifts, 1)
    assert [state > 0 for state in states] == [False, False, False, True, True, True]


def test_so_does_a_late_partners_in_training():
    source, states = DualA2C("MlpLstmPolicy", make_vec_env(Shifts), **SMALL), []
    model = DualA2C("MlpGruPolicy", make_vec_env(Shifts), agent_kwargs={"early": {"policy": "MlpPolicy"}}, **SMALL)
    source.policy.agents["late"].memory.bias_ih_l0.data.fill_(1.0)  # So that placeholders would leave a trace.
    model.replace_agent("late", source)
    network = model.policy.partners["late"].actor.memory
    network.register_forward_pre_hook(lambda _, inputs: states.append(inputs[1][0].abs().sum().item()))
    collect(model)
    assert [state > 0 for state in states[:6]] == [False, False, False, True, True, True]


def test_a_loaded_model_plays_anywhere_and_is_checked_when_it_learns(tmp_path):
    PPO("MlpGruPolicy", make_vec_env(NoiseEnv, 4), n_sampled_envs=4, **SMALL).save(tmp_path / "model")
    for kwargs, message in (({}, "from 1 to the 1 envs"), ({"precision": "fp16"}, "needs a CUDA device")):
        model = PPO.load(tmp_path / "model", NoiseEnv(), device="cpu", **kwargs)
        assert model.predict(np.zeros(4))[0].shape == (2,)
        with pytest.raises(ValueError, match=message):
            model.learn(8)


def test_a_subclass_finds_the_buffer_flat_after_an_update_as_in_sb3(backend):
    class Auxiliary(A2C):
        def train(self):
            super().train()
            shapes.append((self.rollout_buffer.observations.shape, self.rollout_buffer.advantages.shape))

    shapes = []
    Auxiliary("MlpPolicy", make_vec_env(NoiseEnv, 2), n_steps=8, backend=backend).learn(16)
    assert shapes == [((16, 4), (16, 1))]


class Recall(gym.Env):
    """Shows a bit, and two steps later pays for naming it."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.t = self.np_random.integers(2), 0
        return np.array([2 * self.bit - 1], np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), float(self.t == 3 and action == self.bit), self.t == 3, False, {}


@CELLS
def test_the_constructors_defaults_learn_to_remember(policy):
    model = PPO(policy, make_vec_env(Recall), seed=0, n_epochs=4).learn(4096)
    assert evaluate_policy(model, make_vec_env(Recall, 4, seed=1), 20)[0] == 1


def test_predict_zeroes_the_memory_where_an_episode_starts_and_checks_its_state():
    model, obs = PPO("MlpLstmPolicy", NoiseEnv()), np.ones((2, 4), np.float32)
    first, state = model.predict(obs, deterministic=True)
    kept = pickle.dumps(state)
    second, _ = model.predict(obs, state, np.array([True, False]), deterministic=True)
    assert ((first == second).all(axis=1).tolist(), pickle.dumps(state)) == ([True, False], kept)
    assert model.predict(obs[0])[0].shape == (2,)
    for wrong in (state[:1], state[0], tuple(part[:, :1] for part in state)):
        with pytest.raises(ValueError, match=r"shapes \[\(1, 2, 64\), \(1, 2, 64\)\].*None to start afresh"):
            model.predict(obs, wrong)
    with pytest.raises(TypeError, match="needs its memory"):
        model.policy.predict_values(th.ones(2, 4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("algorithm", "policy", "kwargs", "message"),
    [
        (PPO, "MlpGruPolicy", {"n_steps": 128, "batch_size": 200}, "whole sequences of 128 steps.*pass sequence_length=8"),
        (PPO, "MlpGruPolicy", {"n_steps": 128, "batch_size": 50}, "whole sequences of 50 steps"),
        (A2C, "MlpGruPolicy", {"sequence_length": 2}, "n_steps=5 must each be a multiple"),
        (PPO, "MlpPolicy", {"sequence_length": 2}, "for a policy with memory"),
        (PPO, "MlpPolicy", {"n_sampled_envs": 2}, "from 1 to the 1 envs"),
        (PPO, "CnnGruPolicy", {}, "A CNN needs an image"),
        (PPO, "MlpLstmPolicy", {"precision": "half"}, "no precision 'half'"),
        (ACKTR, "MlpGruPolicy", {"desired_kl": 0.002}, "ACKTR cannot train MlpGruPolicy"),
        (DualACKTR, "MlpPolicy", {"agent_kwargs": {"robot2": {"policy": "MlpLstmPolicy"}}}, "cannot train MlpLstmPolicy"),
    ],
)
def test_a_mistake_is_refused_when_the_model_is_built(algorithm, policy, kwargs, message):
    with pytest.raises(ValueError, match=message):
        algorithm(policy, TwoRobots(), **kwargs)
