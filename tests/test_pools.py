"""A partner for each episode, and past selves."""

from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces

from sb3_ext import PPO, DualPPO, PartnerPool, evaluate, load, make_vec_env, raw_policy
from sb3_ext.multiagent.kernel_actor import kernel_actor_of
from tests.games import Crowd, Duel, Melee, always_one, always_three
from tests.helpers import OnStep, weights
from tests.test_resume import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0}


def duels(n_envs=2, **options):
    return make_vec_env(Duel, n_envs=n_envs, seed=0, **options)


def whole_episodes(model):
    games = model.env.get_attr("parallel_env")
    return np.array([episode for game in games for episode in game.episodes if len(episode) == 3])


def bent_on(number, **options):
    """A team that always names one number."""
    model = DualPPO("MlpPolicy", duels(), **SMALL | options)
    set_number(model, number)
    return model


def set_number(model, number):
    for policy in model.policy.agents.values():
        policy.action_net.bias.data[:] = 0.0
        policy.action_net.bias.data[number] = 50.0


def test_each_env_keeps_the_member_that_it_drew_for_an_episode(tmp_path):
    bent_on(0).save(tmp_path / "zero")
    pool = [tmp_path / "zero.zip", always_one, bent_on(2), always_three]
    model = DualPPO("MlpPolicy", duels(8), partners={"agent_1": pool}, **SMALL).learn(1280)
    numbers = whole_episodes(model)[:, :, 1]
    assert (numbers == numbers[:, :1]).all()
    shares = np.bincount(numbers[:, 0]) / len(numbers)
    np.testing.assert_allclose(shares, 0.25, atol=0.07)

    model.save(tmp_path / "model")
    game = Duel()
    evaluate(load(tmp_path / "model"), game, 40, seed=0)
    numbers = np.array([episode for episode in game.episodes if episode])[:, :, 1]
    assert (numbers == numbers[:, :1]).all()
    assert set(numbers[:, 0]) == {0, 1, 2, 3}


def test_a_hard_pool_favours_the_member_that_wins():
    pool = PartnerPool([always_one, always_three], hardness=2)
    model = bent_on(2, learning_rate=0.0, partners={"agent_1": pool}).learn(1920)
    counts = Counter(whole_episodes(model)[:, 0, 1].tolist())
    assert counts[3] > 8 * counts[1] > 0


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))], ids=str)
def test_a_member_on_kernels_acts_as_its_policy_does(action_space):
    policy = sb3.common.policies.ActorCriticPolicy(spaces.Box(-1, 1, (4,)), action_space, lambda _: 0.0, log_std_init=-1)
    policy.action_net.weight.data *= 100
    obs = np.random.default_rng(0).uniform(-1, 1, (30, 4)).astype(np.float32)
    expected, _ = policy.predict(obs, deterministic=True)
    actor = kernel_actor_of(policy)
    np.testing.assert_allclose(actor.act(obs, 30, None, deterministic=True), expected, atol=1e-5)

    sb3.common.utils.set_random_seed(0)
    repeated = np.tile(obs[0], (20_000, 1))
    ours = actor.act(repeated, len(repeated), None, deterministic=False)
    theirs, _ = policy.predict(repeated)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(ours, axis=0), statistic(theirs, axis=0), atol=0.03)


class Counting(OnStep):
    """Has the learners name 0 in the first rollout, 1 in the second, and so on. It keeps what they learn from."""

    def __init__(self):
        super().__init__()
        self.lessons = []

    def _on_rollout_start(self):
        set_number(self.model, min(len(self.lessons), 3))

    def _on_rollout_end(self):
        self.lessons.append([learner.acted for learner in self.model._collector.learners])


@pytest.mark.parametrize("shared_weights", [True, False])
def test_past_selves_take_one_side_and_teach_nothing(shared_weights):
    self_play = {"every": 300, "share": 0.5, "max_size": 2}
    options = {"n_steps": 300, "batch_size": 300, "self_play": self_play, "shared_weights": shared_weights}
    model = DualPPO("MlpPolicy", duels(1), 0.0, **SMALL | options)
    counting = Counting()
    model.learn(1200, counting)

    numbers = whole_episodes(model)[-400:]
    assert (numbers == numbers[:, :1]).all()
    last = numbers[300:].reshape(300, 2)
    assert set(last.ravel()) == {1, 2, 3}, "The oldest has made room."
    assert (last.max(axis=1) == 3).all()
    np.testing.assert_allclose((last < 3).mean(axis=0), 0.25, atol=0.12)
    np.testing.assert_array_equal(np.hstack(counting.lessons[3]), last == 3)

    game = Duel()
    evaluate(model, game, 10, seed=0)
    assert {pair for episode in game.episodes for pair in episode} == {(3, 3)}


def test_self_play_adds_the_learner_to_a_pool_of_partners():
    options = {"n_steps": 120, "batch_size": 120, "self_play": {"every": 120}}
    pool = PartnerPool([always_three], max_size=2)
    model = DualPPO("MlpPolicy", duels(1), 0.0, partners={"agent_1": pool}, **SMALL | options).learn(360, Counting())
    numbers = whole_episodes(model)[-120:, 0, 1].reshape(3, 40)
    assert [set(rollout) for rollout in numbers.tolist()] == [{3}, {0, 3}, {1, 3}]


def first_legal(obs, action_masks):
    return action_masks.argmax()


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_pools_and_past_selves_play_legally_in_turns_and_resume_exactly(policy, tmp_path):
    build_env = partial(make_vec_env, Melee, n_envs=2, seed=0, normalize=True)
    earlier = DualPPO("MlpGruPolicy", build_env(), **SMALL).learn(32)
    options = {
        "partners": {"p2": PartnerPool(["random", first_legal, earlier], max_size=5, hardness=1)},
        "self_play": {"every": 32, "max_size": 2, "hardness": 1},
    }
    assert_resumes_exactly(tmp_path, build_env, lambda env: DualPPO(policy, env, **SMALL, **options))


def test_seats_that_share_weights_store_each_past_self_once():
    model = DualPPO("MlpPolicy", duels(), shared_weights=True, self_play={"every": 32}, **SMALL).learn(96)
    assert len(model._own_state()["roster"]["files"]) == 3


@pytest.mark.parametrize(("max_size", "expected"), [(2, [3, 4]), (5, [1, 2, 3, 4])])
def test_load_may_resize_the_pools_and_keeps_the_newest(max_size, expected, tmp_path):
    def learn_as(model, number):
        model.policy.agents["agent_0"].value_net.bias.data[:] = number
        model.learn(32, reset_num_timesteps=False)

    model = DualPPO("MlpPolicy", duels(), 0.0, self_play={"every": 32, "max_size": 3}, **SMALL)
    for number in range(4):
        learn_as(model, number)
    model.save(tmp_path / "model")
    model = load(tmp_path / "model", duels(), self_play={"every": 32, "max_size": max_size, "hardness": 2})
    learn_as(model, 4)
    pool = model.policy.past_selves["agent_0"]
    assert sorted(member.actor.value_net.bias.item() for member in pool.members) == expected
    assert pool.hardness == 2


def test_a_team_whose_agent_is_a_pool_lends_that_pool():
    lender = DualPPO("MlpPolicy", duels(), partners={"agent_1": [always_one, bent_on(2)]}, **SMALL)
    model = DualPPO("MlpPolicy", duels(), partners={"agent_1": lender}, **SMALL)
    before = weights(model.policy.agents["agent_1"])
    model.learn(128)
    assert set(whole_episodes(model)[:, :, 1].ravel()) == {1, 2}
    np.testing.assert_array_equal(weights(model.policy.agents["agent_1"]), before)
    assert set(raw_policy(model, agent="agent_1").predict(np.zeros((40, 2), np.float32))[0]) == {1, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partners": {"agent_1": []}}, "pool of agent 'agent_1' is empty"),
        ({"partners": {"agent_1": [always_one, 7]}}, "Member 2 of the pool of agent 'agent_1'"),
        ({"self_play": {"evry": 5}}, "no setting 'evry'.*'every'"),
        ({"self_play": {"share": 2}}, "from 0 to 1"),
        ({"self_play": {"max_size": 2}, "partners": {"agent_1": ["random"]}}, "would do nothing"),
        ({"self_play": "yes"}, "must be True, or a dict"),
        ({"self_play": True, "partners": {"agent_1": "random"}}, "needs two sides that learn"),
        ({"self_play": True, "partners": {"agent_1": PartnerPool(["random"], max_size=1)}}, "no room for past selves"),
    ],
)
def test_bad_pools_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DualPPO("MlpPolicy", duels(), **options)


def test_a_member_whose_spaces_do_not_fit_is_named():
    stranger = PPO("MlpPolicy", gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match=r"Member 1 of the pool of agent 'agent_0'.*trained on this agent's spaces"):
        DualPPO("MlpPolicy", Crowd(), partners={"agent_0": [stranger]})
    with pytest.raises(ValueError, match="max_size is 1"):
        PartnerPool(["random", "random"], max_size=1)
