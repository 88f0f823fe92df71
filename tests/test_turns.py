"""Turn-based games, against a naive loop over PettingZoo's `agent_iter`."""

from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from sb3_ext import PPO, DualA2C, DualACKTR, DualPPO, evaluate, make_vec_env, raw_policy
from sb3_ext.envs import ObserveState, PettingZooEnv
from tests.games import Melee
from tests.helpers import OnStep, collect, value_of, weights
from tests.test_resume import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GAMMA = 0.9
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "seed": 0}


class Noting(Melee):
    """Keeps its seed and its moves, so that the games can be played again."""

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.seed = seed
            self.moves = []
        super().reset(seed, options)

    def step(self, action):
        if action is not None:
            self.moves.append(action)
        super().step(action)


def naive_transitions(played, policies):
    """By the number of each move: its TD error, and the number of its agent's next move in that game."""
    game = Melee(len(played.possible_agents))
    game.reset(seed=played.seed)
    moves = iter(played.moves)
    transitions = {}
    while True:
        last_move = {}
        for agent in game.agent_iter():
            obs, reward, terminated, truncated, _ = game.last()
            value = value_of(policies[agent], obs)
            is_done = terminated or truncated
            if agent in last_move:
                number, earlier_value = last_move[agent]
                error = reward + GAMMA * value * (not terminated) - earlier_value
                transitions[number] = (error, None if is_done else game.n_moves)
            last_move[agent] = (game.n_moves, value)
            action = None if is_done else next(moves, -1)
            if action == -1:
                return transitions
            game.step(action)
        game.reset()


class Lessons(OnStep):
    """For each rollout and env, the advantage of each move that is learned from."""

    def __init__(self):
        super().__init__()
        self.rollouts = []

    def _on_rollout_end(self):
        advantages = defaultdict(dict)
        for learner in self.model._collector.learners:
            buffer = learner.buffer
            (obs,) = (rows for rows in buffer.observations.values() if rows.shape[-1] == 2)
            for step, column in zip(*np.nonzero(learner.acted), strict=True):
                number = round(obs[step, column, 0] * 64)
                advantages[column % self.model.n_envs][number] = buffer.advantages[step, column]
        self.rollouts.append(advantages)


@pytest.mark.parametrize("seed", range(6))
def test_every_move_is_learned_once_with_the_advantage_of_a_naive_loop(seed, backend):
    n_agents = 2 + seed % 3
    games = [Noting(n_agents), Noting(n_agents)]
    unbuilt = iter(games)
    env = make_vec_env(lambda: next(unbuilt), n_envs=2)
    options = {"shared_weights": {"two": ["p0", "p1"]}} if seed % 2 else {}
    n_steps = (2, 7, 32)[seed // 2]
    model = DualA2C("MlpPolicy", env, 0.0, n_steps, gamma=GAMMA, gae_lambda=0.8, seed=seed, backend=backend, **options)
    lessons = Lessons()
    model.learn(2 * 14 * 16, lessons)

    for index, game in enumerate(games):
        transitions = naive_transitions(game, model.policy.agents)
        learned = [rollout[index] for rollout in lessons.rollouts]
        assert sorted(number for rollout in learned for number in rollout) == sorted(transitions)
        for rollout in learned:
            for number, advantage in rollout.items():
                expected = 0.0
                weight = 1.0
                while number in rollout:
                    error, number = transitions[number]
                    expected += weight * error
                    weight *= GAMMA * 0.8
                assert advantage == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_evaluate_gives_the_returns_of_a_naive_loop(policy):
    model = DualPPO(policy, make_vec_env(Melee, n_envs=2), **SMALL).learn(128)
    played = Noting()
    result = evaluate(model, played, 8, seed=3)

    game = Melee()
    game.reset(seed=played.seed)
    players = {agent: raw_policy(model, agent=agent) for agent in game.possible_agents}
    for returns in result.episode_agent_rewards:
        expected = defaultdict(float)
        states = {}
        for agent in game.agent_iter():
            obs, reward, terminated, truncated, info = game.last()
            expected[agent] += reward
            action = None
            if not (terminated or truncated):
                action, states[agent] = players[agent].predict(obs, states.get(agent), None, True, info["action_mask"])
            game.step(action)
        assert returns == pytest.approx(expected, abs=1e-5)
        game.reset()


def test_memory_runs_over_an_agents_own_turns_in_an_update_as_it_did_in_play():
    """At a rate of 0, an update that replays the memory rightly finds the probabilities of the rollout."""
    env = make_vec_env(Melee, n_envs=3)
    model = DualPPO("MlpLstmPolicy", env, 0.0, n_steps=8, batch_size=24, n_epochs=1, sequence_length=4, seed=0)
    for policy in model.policy.agents.values():
        policy.action_net.weight.data *= 300
    for _ in range(12):
        model.learn(24, reset_num_timesteps=False)
        divergences = [value for key, value in model.logger.name_to_value.items() if "approx_kl" in key]
        assert divergences and max(divergences) < 1e-8


def test_the_loser_is_paid():
    env = PettingZooEnv(pettingzoo.make("aec", "classic/tictactoe_v3"))
    env.reset(seed=0)
    for square in (0, 3, 1, 4, 2):
        _, _, terminated, _, info = env.step(np.array([square, square]))
    assert terminated
    assert (info["reward_player_1"], info["reward_player_2"]) == (1, -1)


def test_a_turn_based_parallel_env_trains_as_its_aec_env_does():
    models = [
        DualPPO("MlpPolicy", make_vec_env(build, n_envs=2), **SMALL).learn(128)
        for build in (Melee, lambda: turn_based_aec_to_parallel(Melee()))
    ]
    np.testing.assert_array_equal(*map(weights, models))


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (DualPPO, SMALL),
        (DualPPO, {**SMALL, "policy": "MlpGruPolicy"}),
        (DualPPO, {**SMALL, "sequential_updates": True, "central_critic": True}),
        (DualACKTR, {"n_steps": 8, "seed": 0, "shared_weights": {"all": ["p0", "p1", "p2"]}}),
    ],
)
def test_a_game_resumes_exactly(algorithm, options, tmp_path):
    build_env = partial(make_vec_env, lambda: ObserveState(Melee(mask_in="observation")), n_envs=2, seed=0, normalize=True)
    assert_resumes_exactly(tmp_path, build_env, lambda env: algorithm(**{"policy": "MlpPolicy", "env": env, **options}))


def test_what_would_count_the_turns_of_others_is_refused():
    with pytest.raises(ValueError, match=r"take turns.*Use DualPPO"):
        PPO("MultiInputPolicy", make_vec_env(Melee)).learn(1)
    with pytest.raises(ValueError, match="other agents' turns"):
        DualPPO("MlpPolicy", make_vec_env(Melee), time_feature=10)
    with pytest.raises(ValueError, match="not observed"):
        DualPPO("MlpPolicy", make_vec_env(Melee), central_critic=True)
    with pytest.raises(ValueError, match="without paying"):
        DualPPO("MlpPolicy", gym.wrappers.TimeLimit(PettingZooEnv(Melee()), 5)).learn(1)


def test_a_normalised_board_of_integers_is_stored_as_it_was_seen(backend):
    env = make_vec_env("pettingzoo/tictactoe_v3", 2, normalize=True)
    model = DualPPO("MlpPolicy", env, backend=backend, **SMALL)
    seen = []
    buffer = collect(model, OnStep(lambda callback: seen.append(callback.locals["new_obs"]["player_1/observation"])))
    np.testing.assert_array_equal(buffer.agents["player_1"].observations["observation"][1:], seen[:-1])
