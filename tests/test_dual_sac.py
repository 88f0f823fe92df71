"""DualSAC against our SAC, against naive loops over its definition, and as a team."""

import subprocess
import sys
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_ext import SAC, DualPPO, DualSAC, NonFiniteError, cross_play, evaluate, load, make_vec_env, raw_policy
from sb3_ext.cli import main
from sb3_ext.envs import ObserveState
from sb3_ext.persistence import replay_files
from tests.envs import CLOCK_AGENTS, Clock, NoiseEnv, Shifts, TwoRobots, box
from tests.games import Crowd
from tests.helpers import Rows, assert_same, weights
from tests.test_resume import assert_resumes_exactly
from tests.vector_envs import Scripts

both_back_ends = pytest.mark.parametrize("backend", ["tuned", "torch"])
SCALED = {"normalized_image": True, "features_dim": 8}
SMALL = {"batch_size": 16, "learning_starts": 24, "buffer_size": 500, "policy_kwargs": {"net_arch": [8]}, "seed": 0}


def small(env, cls=DualSAC, **kwargs):
    return cls("MlpPolicy", env, **deepcopy(SMALL | kwargs))


def shifts():
    return Shifts(action_spaces={"early": box(1), "late": box(2, bound=3), "tired": box(1)})


class Swarm(Crowd):
    """Each agent is paid for copying its first number."""

    def __init__(self, n_agents=3):
        super().__init__(n_agents)
        self._actions = box(1, bound=2)

    def step(self, actions):
        rewards = {name: -abs(float(actions[name][0] - row[0])) for name, row in zip(actions, self.shown, strict=True)}
        obs, _, *rest = super().step(dict.fromkeys(actions, 0))
        return obs, rewards, *rest


def stand_still(obs):
    return np.zeros(1)


@both_back_ends
@pytest.mark.parametrize(
    "options",
    [{}, {"n_steps": 3, "policy_delay": 2}, {"ent_coef": 0.1, "central_critic": False}, {"target_update_interval": 2}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The env has no second agent")
def test_with_one_agent_it_is_sac(backend, options):
    own = {"backend": backend, "gradient_steps": 2, **options}
    team = small(make_vec_env("Pendulum-v1", 2, normalize=True), **own).learn(450)
    own.pop("central_critic", None)
    single = small(make_vec_env("Pendulum-v1", 2, normalize=True), SAC, **own).learn(450)
    assert team.active_backend == backend
    np.testing.assert_allclose(weights(team.policy.agents["agent"]), weights(single), atol=2e-4)
    np.testing.assert_allclose(team.replay_buffer.actions, single.replay_buffer.actions, atol=1e-3)


def naive_update(policy, batch, is_sequential, tau):
    """The definition, agent by agent in autograd, with random numbers drawn in the same order."""
    names = list(policy.agents)
    actors = [policy.agents[name].actor for name in names]
    critic, target = policy.agents[names[0]].critic, policy.agents[names[0]].critic_target
    own = [batch.agents[name] for name in names]
    alphas = [each.value.exp().item() for each in policy.log_ent_coefs]
    counted = [th.ones(len(each.actions)) > 0 if each.weights is None else each.weights[:, 0] > 0 for each in own]

    def step(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    draws = [actor.action_log_prob(each.observations) for actor, each in zip(actors, own, strict=True)]
    with th.no_grad():
        nexts = [actor.action_log_prob(each.next_observations) for actor, each in zip(actors, own, strict=True)]
        next_q = th.min(*target(batch.next_central, th.cat([actions for actions, _ in nexts], dim=1)))
    q_values = critic(batch.central, th.cat([each.actions for each in own], dim=1))
    loss = 0
    for i, each in enumerate(own):
        penalty = alphas[i] * nexts[i][1]
        if is_sequential:
            penalty = sum(alphas[j] * nexts[j][1] * (own[j].discounts[:, 0] > 0) for j in range(len(own)))
        wanted = each.rewards[:, 0] + each.discounts[:, 0] * (next_q[:, i] - penalty)
        loss += sum(0.5 * (q[:, i] - wanted)[counted[i]].square().mean() for q in q_values) / len(own)
    step(critic.optimizer, loss)

    joint = [actions.detach() for actions, _ in draws]
    for i in np.random.permutation(len(names)) if is_sequential else range(len(names)):
        actions, log_probs = draws[i]
        values = th.min(*critic(batch.central, th.cat([*joint[:i], actions, *joint[i + 1 :]], dim=1)))[:, i]
        step(actors[i].optimizer, (alphas[i] * log_probs - values)[counted[i]].mean())
        log_alpha = policy.log_ent_coefs[i]
        step(log_alpha.optimizer, -log_alpha.value * (log_probs.detach() - actions.shape[1])[counted[i]].mean())
        if is_sequential:
            joint[i] = actors[i].action_log_prob(own[i].observations)[0].detach()
    with th.no_grad():
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.lerp_(fast, tau)


@both_back_ends
@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("env", [TwoRobots, shifts])
def test_an_update_equals_a_naive_loop(backend, is_sequential, env):
    # A large epsilon keeps Adam's step in proportion to the gradient, so that a wrong scale would show.
    policy_kwargs = {"net_arch": [8], "optimizer_kwargs": {"eps": 1.0}}
    options = {"sequential_updates": is_sequential, "learning_starts": 60, "learning_rate": 0.05, "tau": 0.1}
    model, naive = (
        small(make_vec_env(env, normalize=True), backend=each, policy_kwargs=policy_kwargs, **options).learn(60)
        for each in (backend, "torch")
    )
    before = weights(model)
    sb3.common.utils.set_random_seed(1)
    model.train(4, 32)
    sb3.common.utils.set_random_seed(1)
    for _ in range(4):
        naive_update(naive.policy, naive._sample_batch(naive.replay_buffer, 32, False), is_sequential, 0.1)
    assert np.abs(weights(model) - before).max() > 0.05
    np.testing.assert_allclose(weights(model), weights(naive), atol=2e-5)


def replayed(model, n_rows):
    """Each agent's share of the buffer's first transitions, in order."""
    rows = model.replay_buffer.read(np.arange(n_rows), model.n_steps)
    gammas = dict.fromkeys(model.policy.agents, model.gamma) | model._own_gammas
    return model._batches.read(rows, model.get_vec_normalize_env(), gammas, model.networks[0]).agents


def test_each_agent_replays_its_own_episode():
    own = replayed(small(make_vec_env(shifts), gamma=0.5).learn(12), 6)
    np.testing.assert_array_equal(own["early"].weights[:, 0] > 0, [1, 1, 1, 0, 0, 0])
    np.testing.assert_array_equal(own["early"].discounts[:, 0], [0.5, 0.5, 0, 0, 0, 0])
    np.testing.assert_array_equal(own["late"].rewards[:, 0], [0, 0, 2, 2, 2, 2])
    np.testing.assert_array_equal(own["late"].discounts[:, 0], [0, 0, 0.5, 0.5, 0.5, 0.5])
    np.testing.assert_array_equal(own["late"].next_observations[2:, 0], [13, 14, 15, 16])
    # A time limit ends this one alone, so it bootstraps from its last observation.
    np.testing.assert_array_equal(own["tired"].discounts[:, 0], [0.5, 0.5, 0.5, 0.5, 0, 0])
    assert own["tired"].next_observations[3, 0] == 14


def test_n_step_returns_stop_where_any_agent_does():
    model = small(make_vec_env(shifts), gamma=0.5, n_steps=3, agent_kwargs={"late": {"gamma": 0.25}}).learn(12)
    own = replayed(model, 6)
    np.testing.assert_allclose(own["early"].rewards[:3, 0], [1.75, 1.5, 1])
    np.testing.assert_array_equal(own["early"].discounts[:3, 0], 0)
    np.testing.assert_allclose(own["tired"].rewards[:4, 0], [7, 6, 4, 4])
    np.testing.assert_allclose(own["tired"].discounts[:4, 0], [0.125, 0.25, 0.5, 0.5])
    np.testing.assert_array_equal(own["tired"].next_observations[:4, 0], [13, 13, 13, 14])
    np.testing.assert_allclose(own["late"].rewards[2:, 0], [2, 2, 2.5, 2])
    np.testing.assert_allclose(own["late"].discounts[2:, 0], [0.25, 0.25, 0.0625, 0.25])


def test_an_n_step_return_does_not_reach_into_the_next_run():
    model = small(Clock(length=50), agents=CLOCK_AGENTS, gamma=1.0, n_steps=3).learn(4).learn(4)
    np.testing.assert_array_equal(replayed(model, 8)["a"].rewards[:, 0], [6, 6, 4, 2] * 2)


def test_own_rewards_are_replayed_by_their_own_statistics():
    model = small(make_vec_env(TwoRobots, normalize=True), learning_starts=400).learn(400)
    first, second = (own.rewards for own in replayed(model, 400).values())
    assert second.std() / first.std() == pytest.approx(1, abs=0.3)
    assert model.replay_buffer.agent_rewards[:400, 0, 1].mean() < -30


def test_steps_that_only_reset_a_vector_env_teach_nothing():
    agents = {"agent": {"obs": ":", "action": ":", "reward": "own"}}
    buffer = small(Scripts(), agents=agents, learning_starts=100).learn(150).replay_buffer
    acted = buffer.acted[:30, :, 0]
    goes_on_in_time = buffer.next_observations[:30, :, 2] == buffer.observations[:30, :, 2] + 1
    np.testing.assert_array_equal(acted, goes_on_in_time)
    assert not acted.all()


@pytest.mark.parametrize(
    "options", [{"shared_weights": True}, {"shared_weights": True, "agent_ids": True, "central_critic": False}], ids=str
)
def test_a_group_learns_one_policy(options):
    quick = {"gamma": 0.0, "learning_rate": 1e-2, "batch_size": 64, "policy_kwargs": {"net_arch": [32]}}
    model = small(make_vec_env(Swarm, 4), **quick, **options).learn(3000)
    assert len(set(model.policy.agents.values())) == 1
    assert evaluate(model, Swarm, 20).mean_reward > -1.2  # Standing still gives -4.


def test_a_shared_actor_plays_with_more_agents():
    model = small(make_vec_env(Swarm), shared_weights=True).learn(40)
    assert len(evaluate(model, partial(Swarm, 5), 2).agent_rewards) == 5


@both_back_ends
@pytest.mark.parametrize("central_critic", [True, False])
def test_a_frozen_agent_stays_as_it_is(backend, central_critic):
    model = small(TwoRobots(), frozen=["robot2"], backend=backend, central_critic=central_critic)
    before = [weights(policy.actor) for policy in model.policy.agents.values()]
    after = [weights(policy.actor) for policy in model.learn(60).policy.agents.values()]
    assert not np.array_equal(before[0], after[0])
    np.testing.assert_array_equal(before[1], after[1])
    model.unfreeze("robot2")
    model.learn(10, reset_num_timesteps=False)
    assert not np.array_equal(before[1], weights(model.policy.agents["robot2"].actor))


def test_a_partner_acts_from_the_first_step_and_its_actions_teach_nothing():
    env = TwoRobots()
    taken = []
    step = env.step
    env.step = lambda action: taken.append(action.copy()) or step(action)
    model = small(env, partners={"robot2": stand_still}).learn(40)
    assert not np.array(taken)[-40:, 1].any()
    assert np.array(taken)[-40:, 0].all()
    np.testing.assert_array_equal(model.replay_buffer.acted[:40, 0].all(axis=0), [True, False])
    np.testing.assert_allclose(model.replay_buffer.actions[:40, 0], np.array(taken)[-40:], atol=1e-6)


def test_a_like_actor_is_taken_over_and_the_teams_critics_stay():
    donor = small(make_vec_env(TwoRobots, normalize=True), seed=1).learn(60)
    model = small(make_vec_env(TwoRobots, normalize=True)).learn(60)
    critic = weights(model.policy.agents["robot1"].critic)
    model.replace_agent("robot2", donor)
    assert not model.policy.partners
    np.testing.assert_array_equal(weights(model.policy.agents["robot1"].critic), critic)
    obs = np.array([0.3, -0.2], np.float32)
    assert_same(*(raw_policy(each, agent="robot2").predict(obs, deterministic=True)[0] for each in (model, donor)))
    model.unfreeze("robot2")
    model.learn(20, reset_num_timesteps=False)


@pytest.mark.parametrize("policy_kwargs", [{"net_arch": [8]}, {"net_arch": [8], "layer_norm": True}], ids=str)
def test_an_exported_agent_runs_in_stock_sac_without_us(policy_kwargs, tmp_path):
    model = small(make_vec_env(shifts, normalize=True), policy_kwargs=policy_kwargs).learn(60)
    model.export_agent("late", tmp_path / "late.zip")
    script = (
        "import sys, numpy, stable_baselines3; sys.modules['sb3_ext'] = None; "
        "model = stable_baselines3.SAC.load(sys.argv[1]); "
        "print(*model.predict(numpy.array([13.0]), deterministic=True)[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "late.zip"], text=True)
    expected, _ = raw_policy(model, agent="late").predict(np.array([13.0]), deterministic=True)
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)

    other = small(make_vec_env(shifts), partners={"late": [tmp_path / "late.zip"]})
    member = other.policy.partners["late"].members[0]
    assert member.kernels is not None
    np.testing.assert_allclose(
        raw_policy(other, agent="late").predict(np.array([13.0]), deterministic=True)[0], expected, 1e-4
    )


def test_it_crosses_with_dual_ppo():
    teams = [small(TwoRobots()).learn(30), DualPPO("MlpPolicy", TwoRobots(), n_steps=32, batch_size=32, seed=0)]
    alone = [evaluate(team, TwoRobots, 3, seed=0).agent_rewards for team in teams]
    for row, cells in enumerate(cross_play("robot2", teams, teams, TwoRobots, 3)):
        for column, cell in enumerate(cells):
            assert cell.agent_rewards == pytest.approx({"robot1": alone[column]["robot1"], "robot2": alone[row]["robot2"]})


def with_a_pool(env):
    return small(env, partners={"robot2": [small(TwoRobots(), seed=1), stand_still, "random"]}, n_steps=2)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("env", "build"),
    [
        (shifts, partial(small, sequential_updates=True, n_steps=3, buffer_size=100)),
        (Swarm, partial(small, shared_weights=True, central_critic=False, backend="torch", random_steps=100)),
        (partial(TwoRobots, 7), with_a_pool),
    ],
)
def test_it_resumes_exactly(env, build, tmp_path, monkeypatch):
    monkeypatch.setattr(replay_files, "BLOCK_BYTES", 300)
    assert_resumes_exactly(tmp_path, partial(make_vec_env, env, 2, normalize=True), build, save_replay_buffer=True)


def test_a_buffer_of_other_agents_is_refused(tmp_path):
    small(TwoRobots()).learn(10).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match=r"agents \['robot1', 'robot2'\].*agents \['a', 'b'\]"):
        small(Clock(), agents=CLOCK_AGENTS).load_replay_buffer(tmp_path / "buffer")


def test_agents_have_their_own_settings_and_log_keys():
    own = {"robot2": {"learning_rate": 0.0, "ent_coef": 0.3, "policy_kwargs": {"net_arch": [4, 4]}}}
    model = small(TwoRobots(), agent_kwargs=own, critic_learning_rate=0.01)
    logged = Rows(model)
    before = weights(model.policy.agents["robot2"].actor)
    row = model.learn(80) and logged.rows[-1]
    np.testing.assert_array_equal(weights(model.policy.agents["robot2"].actor), before)
    assert len(model.policy.agents["robot2"].actor.latent_pi) == 4
    assert model.policy.agents["robot1"].critic.optimizer.param_groups[0]["lr"] == 0.01
    assert row["train/robot2/ent_coef"] == 0.3
    assert row["train/ent_coef"] == pytest.approx((0.3 + row["train/robot1/ent_coef"]) / 2)
    assert row["rollout/robot2/ep_rew_mean"] < 20 * row["rollout/robot1/ep_rew_mean"] < 0


def test_a_central_critic_reads_an_image_state_through_a_cnn():
    class Watched(Swarm):
        def state(self):
            return np.zeros((36, 36, 3), np.uint8)

    model = small(make_vec_env(lambda: ObserveState(Watched())), central_critic="state", buffer_size=50).learn(28)
    assert type(model.policy.agents["agent_0"].critic.features_extractor).__name__ == "NatureCNN"
    with pytest.raises(ValueError, match=r"hide the images \['state'\].*central_critic=False"):
        small(make_vec_env(lambda: ObserveState(Watched())))


@pytest.mark.parametrize("given", [{}, {"features_extractor_class": NatureCNN, "features_extractor_kwargs": SCALED}])
def test_central_critics_read_a_scaled_image_through_a_cnn(given):
    agents = {"a": {"obs": ":", "action": [0]}, "b": {"obs": ":", "action": [1]}}
    policy_kwargs = {"net_arch": [8], "normalize_images": False, **given}
    model = small(NoiseEnv(spaces.Box(0, 1, (1, 36, 36)), box(2)), agents=agents, policy_kwargs=policy_kwargs).learn(26)
    extractor = model.policy.agents["a"].critic.features_extractor
    assert (type(extractor), extractor.features_dim) == (NatureCNN, 8 if given else 512)


def test_the_critics_rate_comes_before_an_agents_own():
    own = {"robot1": {"learning_rate": 1e-5}}
    policy = small(TwoRobots(), central_critic=False, critic_learning_rate=0.01, agent_kwargs=own).learn(26).policy
    assert [optimizer.param_groups[0]["lr"] for optimizer in policy.own_optimizers("robot1")] == [1e-5, 0.01, 1e-5]


def test_it_acts_within_each_agents_own_space():
    actions = spaces.Dict(arm=spaces.Box(2, 5, (2, 2)), gear=spaces.Box(-3, 3, (1,), np.int32))
    observations = spaces.Dict(level=spaces.Discrete(3, start=7), pose=box(2))
    agents = {"a": {"obs": "pose", "action": "arm"}, "b": {"obs": "level", "action": "gear"}}
    for backend in ("tuned", "torch"):  # The env checks every action.
        model = small(NoiseEnv(observations, actions), agents=agents, backend=backend).learn(40)
        gears = 3 * model.replay_buffer.actions[:40, 0, -1]
        np.testing.assert_allclose(gears, gears.round(), atol=1e-5)


def test_a_reward_that_is_not_finite_is_not_stored():
    def fault(step, result):
        result["info"]["b"] = np.nan if step == 9 else 1.0

    model = small(Clock(fault=fault), agents=CLOCK_AGENTS)
    with pytest.raises(NonFiniteError, match="a reward"):
        model.learn(20)
    assert np.isfinite(model.replay_buffer.agent_rewards).all()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda: gym.make("CartPole-v1"), {}, r"DualSAC needs continuous.*Discrete\(2\).*DualPPO"),
        (partial(Shifts, action_spaces={"early": box(1)}), {}, r"continuous actions, but agent 'late' controls Discrete"),
        (lambda: parallel_to_aec(Swarm()), {}, "take turns.*DualPPO"),
        *((TwoRobots, {name: True}, f"DualSAC does not support {name}") for name in ("use_sde", "self_play", "time_feature")),
        (TwoRobots, {"replay_buffer_class": sb3.HerReplayBuffer}, "does not support replay_buffer_class"),
        (TwoRobots, {"prioritized_replay": True}, "does not support prioritized_replay"),
        (TwoRobots, {"policy_kwargs": {"use_sde": True}}, "does not support use_sde"),
        (TwoRobots, {"agent_kwargs": {"robot1": {"time_feature": 9}}}, "time_feature of agent 'robot1'"),
        (TwoRobots, {"sequential_updates": True, "central_critic": False}, "needs a central_critic"),
        (TwoRobots, {"ent_coef": "auto_x"}, "ent_coef must be"),
        (TwoRobots, {"target_entropy": "high"}, "target_entropy must be"),
        (TwoRobots, {"agent_kwargs": {"robot1": {"ent_coef": -1}}}, "ent_coef of agent 'robot1'"),
        (TwoRobots, {"target_update_interval": 0}, "target_update_interval"),
        (TwoRobots, {"n_steps": 0}, "n_steps"),
    ],
)
def test_what_it_lacks_is_refused_by_name(env, options, message):
    with pytest.raises(ValueError, match=message):
        small(make_vec_env(env), **options)


def test_loading_refuses_what_it_lacks_too(tmp_path):
    small(TwoRobots(), use_sde=False, sde_sample_freq=-1, action_noise=None).save(tmp_path / "team")
    with pytest.raises(ValueError, match="does not support use_sde"):
        load(tmp_path / "team", use_sde=True)


def test_the_command_line_trains_and_scores_it(tmp_path, capsys):
    flags = ["--algo", "dual_sac", "--env", "mamujoco/HalfCheetah-2x3", "-f", str(tmp_path), "-n", "160", "--eval-freq", "-1"]
    assert not main(["train", *flags, "--env-workers", "1", "-params", "learning_starts:80", "buffer_size:200"])
    assert not main(["eval", str(next((tmp_path / "dual_sac").iterdir())), "--episodes", "1"])
    assert "agent_1" in capsys.readouterr().out
