"""Train each game from its shipped config on one core, and judge the final model in the way that suits the game.

Finished runs stay in --logs, and the same command goes on with the others.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pyspiel
from open_spiel.python.algorithms.exploitability import exploitability
from open_spiel.python.policy import TabularPolicy
from scipy.optimize import linear_sum_assignment
from stable_baselines3.common.base_class import BaseAlgorithm
from time_to_score import cpu_seconds_of_children
from trainer import ONE_THREAD

import sb3_ext
from sb3_ext.envs.catalog import env_constructor

SEED = 1_000_000
SB3_EXT = (sys.executable, "-m", "sb3_ext")
SPREAD = "mpe2/simple_spread_v4"


def tic_tac_toe(model: BaseAlgorithm, env_id: str) -> dict[str, float]:
    """How many lines of play beat it, of all that an opponent has."""
    env = env_constructor(env_id)(render_mode=None)
    players = {agent: sb3_ext.raw_policy(model, agent=agent) for agent in env.possible_agents}

    @cache
    def returns_after(moves: tuple[int, ...], seat: str) -> tuple[float, ...]:
        env.reset()
        for move in moves:
            env.step(move)
        obs, _, terminated, _, _ = env.last()
        if terminated:
            return (env.rewards[seat],)
        if env.agent_selection == seat:
            choices = [int(players[seat].predict(obs, deterministic=True)[0])]
        else:
            choices = np.flatnonzero(obs["action_mask"]).tolist()
        return tuple(result for move in choices for result in returns_after((*moves, move), seat))

    results = {seat: returns_after((), seat) for seat in players}
    return {"lines": sum(map(len, results.values()))} | {f"lost as {seat}": own.count(-1) for seat, own in results.items()}


def two_ply_move(state: pyspiel.State, rng: np.random.Generator) -> int:
    """Win if possible, and otherwise any move after which the opponent cannot."""

    def wins(position: pyspiel.State, move: int) -> bool:
        return position.child(move).returns()[position.current_player()] > 0

    moves = state.legal_actions()
    winning = [move for move in moves if wins(state, move)]
    safe = [move for move in moves if not any(wins(state.child(move), reply) for reply in state.child(move).legal_actions())]
    return int(rng.choice(winning or safe or moves))


def connect_four(model: BaseAlgorithm, env_id: str) -> dict[str, float]:
    """Its share of wins against random play, and against a two-ply search after two random moves by each."""
    env = env_constructor(env_id)(render_mode=None)
    scores = {}
    for seat in env.possible_agents:
        outcomes = sb3_ext.evaluate(model, env_id, 1000, seed=SEED, score=seat, opponent="random").episode_outcomes
        scores[f"wins as {seat}"] = outcomes.count(1) / len(outcomes)
    rng = np.random.default_rng(SEED)
    players = [sb3_ext.raw_policy(model, agent=agent) for agent in env.possible_agents]
    wins = []
    for game in range(400):
        seat = game % 2
        state = pyspiel.load_game("connect_four").new_initial_state()
        env.reset()
        while not state.is_terminal():
            if state.move_number() < 4:
                move = int(rng.choice(state.legal_actions()))
            elif state.current_player() == seat:
                move = int(players[seat].predict(env.last()[0], deterministic=True)[0])
            else:
                move = two_ply_move(state, rng)
            state.apply_action(move)
            env.step(move)
        wins.append(state.returns()[seat] > 0)
    return scores | {"wins against two plies": float(np.mean(wins))}


def kuhn_poker(model: BaseAlgorithm, env_id: str) -> dict[str, float]:
    """OpenSpiel's exploitability of the policies' own probabilities."""
    game = pyspiel.load_game("kuhn_poker")
    table = TabularPolicy(game)
    for row, state in enumerate(table.states):
        policy = model.policy.agents[f"player_{state.current_player()}"]
        obs, _ = policy.obs_to_tensor(np.array(state.information_state_tensor()))
        table.action_probability_array[row] = policy.get_distribution(obs).distribution.probs.detach()[0]
    return {"exploitability": exploitability(game, table)}


def foraging(model: BaseAlgorithm, env_id: str) -> dict[str, float]:
    """The sum of the agents' returns, which is 1 if they eat everything."""
    return {"return": sum(sb3_ext.evaluate(model, env_id, 200, seed=SEED).agent_rewards.values())}


def scripted_spread_return(seed: int) -> float:
    """Each agent heads for the landmark that the shortest assignment gives it, and allows for its own momentum."""
    env = env_constructor(SPREAD)(render_mode=None)
    env.reset(seed=seed)
    world = env.unwrapped.world
    pushes = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]]) * 0.2  # How far each action moves an agent in the end.
    total = 0.0
    while env.agents:
        resting_places = np.array([agent.state.p_pos + 0.4 * agent.state.p_vel for agent in world.agents])
        offsets = np.array([landmark.state.p_pos for landmark in world.landmarks])[None] - resting_places[:, None]
        own_offsets = offsets[linear_sum_assignment(np.linalg.norm(offsets, axis=2))]
        actions = np.linalg.norm(own_offsets[:, None] - pushes, axis=2).argmin(axis=1)
        total += np.mean(list(env.step(dict(zip(env.agents, actions.tolist(), strict=True)))[1].values()))
    return total


def spread(model: BaseAlgorithm, env_id: str) -> dict[str, float]:
    """Its mean return, and a script's."""
    scripted = np.mean([scripted_spread_return(SEED + episode) for episode in range(200)])
    return {"return": sb3_ext.evaluate(model, env_id, 200, seed=SEED).mean_reward, "scripted": float(scripted)}


GAMES: dict[str, tuple[str, Callable[[BaseAlgorithm, str], dict[str, float]]]] = {
    "tic_tac_toe": ("pettingzoo/tictactoe_v3", tic_tac_toe),
    "connect_four": ("pettingzoo/connect_four_v3", connect_four),
    "kuhn_poker": ("open_spiel/kuhn_poker", kuhn_poker),
    "foraging": ("Foraging-8x8-2p-2f-coop-v3", foraging),
    "spread": (SPREAD, spread),
}


def result_of(name: str, seed: int, logs: Path, more_flags: list[str]) -> dict[str, float]:
    env_id, judge = GAMES[name]
    folder = logs / name / f"seed_{seed}"
    record = folder / "result.json"
    if not record.exists():
        flags = ["--algo", "dual_ppo", "--env", env_id, "--seed", str(seed), "-f", str(folder), "--env-workers", "1"]
        flags += ["--num-threads", "1", "--eval-freq", "-1", "--verbose", "0", *more_flags]
        flags += ["-conf", "dual_ppo_shared.yml"] if env_id == SPREAD else []
        before = cpu_seconds_of_children()
        subprocess.run([*SB3_EXT, "train", *flags], check=True, env=os.environ | ONE_THREAD)
        minutes = (cpu_seconds_of_children() - before) / 60
        run = max((folder / "dual_ppo").iterdir(), key=os.path.getmtime)
        model = sb3_ext.load(run / f"{env_id.replace('/', '-')}.zip")
        record.write_text(json.dumps({"steps": model.num_timesteps, "minutes": minutes, **judge(model, env_id)}))
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to `sb3-ext train`.")
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--logs", type=Path, default=Path("logs/games"))
    args, more_flags = parser.parse_known_args()
    print("| Game | Measure | Median | Each seed |\n| --- | --- | --- | --- |")
    for name in args.games:
        results = [result_of(name, seed, args.logs, more_flags) for seed in args.seeds]
        for measure in results[0]:
            values = [result[measure] for result in results]
            print(f"| {name} | {measure} | {np.median(values):.4g} | {'; '.join(f'{value:.4g}' for value in values)} |")


if __name__ == "__main__":
    main()
