"""Whose return counts, against whom, and who won."""

import json
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_ext import PPO, DualPPO, EvalCallback, cross_play, evaluate, load
from sb3_ext.cli import main
from sb3_ext.evaluation.ratings import rate
from sb3_ext.multiagent.contests import are_opposed, outcome_of
from tests.games import Crowd, Duel, Melee, always_one
from tests.helpers import Rows
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401
from tests.test_pools import SMALL, bent_on, duels

TICTACTOE = "--algo dual_ppo --env pettingzoo/tictactoe_v3 -params n_envs:2 n_steps:16 batch_size:16"


def test_a_score_is_an_agents_or_a_groups_return():
    model = DualPPO("MlpPolicy", Melee(), shared_weights={"pair": ["p0", "p1"]}, **SMALL)
    every = evaluate(model, Melee, 12, seed=0).episode_agent_rewards
    assert evaluate(model, Melee, 12, seed=0, score="p2").episode_rewards == [each["p2"] for each in every]
    pair = evaluate(model, Melee, 12, seed=0, score="pair")
    assert pair.episode_rewards == pytest.approx([(each["p0"] + each["p1"]) / 2 for each in every])
    assert pair.outcomes["losses"] == sum(each["p2"] > max(each["p0"], each["p1"]) for each in every)


def test_an_opponent_plays_the_other_agents_and_leaves_the_model_as_it_was():
    model = bent_on(2)
    result = evaluate(model, Duel, 5, score="agent_1", opponent=always_one)
    assert result.mean_reward == 3
    assert result.outcomes == {"wins": 5, "draws": 0, "losses": 0}
    assert result.agent_outcomes["agent_0"] == {"wins": 0, "draws": 0, "losses": 5}
    assert evaluate(model, Duel, 5, score="agent_1").outcomes == {"wins": 0, "draws": 5, "losses": 0}


def test_without_a_score_the_model_takes_each_seat_against_the_opponent():
    model = bent_on(2)
    model.policy.agents["agent_1"].action_net.bias.data[0] = 100.0
    result = evaluate(model, Duel, 7, opponent=bent_on(1))
    assert result.agent_rewards == {"agent_0": 3, "agent_1": -3}
    assert result.outcomes == {"wins": 4, "draws": 0, "losses": 3}


def test_random_play_is_uniform():
    result = evaluate(bent_on(3), Duel, 400, seed=0, score="agent_0", opponent="random")
    assert result.mean_reward == pytest.approx(3 * 3 / 4, abs=0.12)


def test_the_best_model_is_the_one_that_scores_best(tmp_path):
    model = DualPPO("MlpPolicy", duels(), 0.003, **SMALL)
    model.policy.agents["agent_0"].action_net.bias.data[0] = 0.5
    rows = Rows(model).rows
    sides = {"score": "agent_0", "opponent": always_one}
    model.learn(960, EvalCallback(Duel, eval_freq=16, best_model_save_path=tmp_path, verbose=0, **sides))
    evaluations = [row for row in rows if "eval/wins" in row]
    assert (evaluations[0]["eval/losses"], evaluations[-1]["eval/wins"], evaluations[-1]["eval/agent_1/losses"]) == (5, 5, 5)
    assert evaluate(load(tmp_path / "best_model"), Duel, 5, seed=500_000, **sides).mean_reward == 3


def test_a_mean_over_opposed_returns_gives_a_warning():
    with pytest.warns(UserWarning, match="opposed.*score="):
        DualPPO("MlpPolicy", duels(), **SMALL).learn(32, EvalCallback(Duel, eval_freq=16, deterministic=False, verbose=0))


def test_returns_are_opposed_if_they_cancel_or_move_apart():
    rng = np.random.default_rng(0)
    catches = rng.integers(5, size=12) * 10.0
    assert are_opposed([{"hunter": each, "helper": each, "prey": -each - rng.random()} for each in catches])
    assert not are_opposed([{"robot": each, "human": -5 - rng.random()} for each in catches])
    assert not are_opposed([{"a": 0.0, "b": 0.0}] * 12)
    assert [outcome_of([name], {"a": 1, "b": 1, "c": -1}) for name in "abc"] == [1, 1, -1]


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"score": "agnet_1"}, r"no agent 'agnet_1'.*'agent_1'"),
        ({"opponent": []}, "pool of agent 'agent_1' is empty"),
    ],
)
def test_bad_sides_are_refused_before_the_first_step(sides, message):
    model = DualPPO("MlpPolicy", duels(), **SMALL)
    with pytest.raises(ValueError, match=message):
        model.learn(32, EvalCallback(Duel, **sides))
    assert model.num_timesteps == 0


def test_a_single_policy_has_no_sides():
    with pytest.raises(ValueError, match="single policy"):
        evaluate(PPO("MlpPolicy", gym.make("CartPole-v1")), "CartPole-v1", score="left")


def test_agents_that_work_together_have_no_winner():
    assert evaluate(DualPPO("MlpPolicy", Crowd()), Crowd, 20, seed=0, score="agent_0").agent_outcomes == {}


def test_cross_play_scores_the_swapped_agent():
    teams = [bent_on(number) for number in (0, 2)]
    table = cross_play("agent_1", teams, teams, Duel, 2, score="agent_1")
    assert [[cell.mean_reward for cell in row] for row in table] == [[0, -3], [3, 0]]
    with pytest.raises(ValueError, match="holds every agent"):
        cross_play("all", teams, [bent_on(0, shared_weights=True)], Duel)


def test_ratings_find_the_strengths_that_made_the_games():
    rng = np.random.default_rng(0)
    elos = np.array([-200.0, 50.0, 150.0])
    chances = 1 / (1 + 10 ** ((elos[None] - elos[:, None]) / 400))
    games = [[np.where(rng.random(400) < chance, 1, -1) for chance in row] for row in chances]
    for elo, rating in zip(elos, rate(games), strict=True):
        assert rating.low < elo < rating.high < rating.low + 45


def test_a_draw_is_half_a_win_and_a_perfect_record_is_finite():
    first, second = rate([[[], [1, 0] * 50], [[-1, 0] * 50, []]])
    assert first.elo - second.elo == pytest.approx(400 * math.log10(150.5 / 50.5))
    assert 0 < rate([[[], [1]], [[-1], []]])[0].elo < 400


def test_crossplay_scores_the_agent_that_the_config_names(capsys):
    run = train(f"{TICTACTOE} score:player_2 -n 32 --eval-freq -1")
    capsys.readouterr()
    assert main(["crossplay", str(run), "--episodes", "1", "--json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert table["agent"] == "player_2"
    assert table["mean_reward"][0][0] == table["agent_rewards"][0][0]["player_2"]


def test_a_game_from_training_to_ratings(capsys):
    run = train(f"{TICTACTOE} -n 96 --save-freq 64 --eval-freq 32")
    assert sum(scores(run, capsys)["outcomes"].values()) == 3
    assert "outcomes" not in scores(run, capsys, "--opponent", "none")
    own = scores(run, capsys, "--score", "player_2", "--opponent", str(run / "best_model.zip"))
    assert own["mean_reward"] == own["agent_rewards"]["player_2"]
    assert own["outcomes"] == own["agent_outcomes"]["player_2"]

    flags = ["--checkpoints", "--score", "player_1", "--stochastic", "--episodes", "4", "-o", "map.png"]
    assert main(["crossplay", str(run), *flags, "--json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert len(table["ratings"]) == len(table["runs"]) == len(list(run.glob("rl_model_*.zip"))) > 1  # The last one is final.
    assert sum(table["outcomes"][0][1].values()) == 4
    assert Path("map.png").read_bytes().startswith(b"\x89PNG")
    assert main(["crossplay", str(run), str(run), "--episodes", "2"]) == 0
    printed = capsys.readouterr()
    assert re.search(r"(?s)Elo.*\d to -?\d", printed.out)
    assert "opposed" in printed.err

    assert main(["plot", str(run)]) == 0
    assert "opposed" in capsys.readouterr().err
    assert main(["plot", str(run), "--score", "all", "--evaluations"]) == 0
    assert "opposed" not in capsys.readouterr().err


def test_a_config_names_a_pool_and_tune_takes_a_score(capsys):
    Path("pool.yml").write_text(
        "default:\n  n_timesteps: 32\n  n_steps: 16\n  batch_size: 16\n"
        "  partners: {player_2: {members: [random, tests.test_pools.first_legal], hardness: 1}}\n"
    )
    game = ["--algo", "dual_ppo", "--env", "pettingzoo/tictactoe_v3", "-conf", "pool.yml"]
    run = train(" ".join(game), "--score", "player_1")
    assert len(load(run / "best_model").policy.partners["player_2"].members) == 2
    assert main(["tune", *game, "--score", "player_1", "--n-trials", "1", "--n-evaluations", "1", "--verbose", "0"]) == 0
    assert "opposed" not in capsys.readouterr().err


def test_an_unknown_score_leaves_no_trained_run(capsys):
    assert main(["train", *TICTACTOE.split(), "--score", "player_3"]) == 2
    assert "no agent 'player_3'" in capsys.readouterr().err
    assert not list(Path().rglob("*.zip"))
