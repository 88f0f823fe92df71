"""Score one agent of each run with the other agents of each run."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.cli.arguments import add_env_arguments, positive_number, seed_number
from sb3_ext.cli.comparison import check_output
from sb3_ext.cli.playback_arguments import add_env_config_argument, played_model
from sb3_ext.core.errors import InputError, as_input_errors

if TYPE_CHECKING:
    from sb3_ext.evaluation.results import Evaluation

_MOST_PLAYERS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The runs, the agent that is swapped, the episodes and the output."""
    add = parser.add_argument
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="run folders or zips of a Dual algorithm; the first one's env is played",
    )
    add_env_arguments(parser, "change the first run's env_kwargs")
    add_env_config_argument(parser)
    add("--checkpoints", action="store_true", help="play every checkpoint of each run's folder, as well as its final model")
    add("--agent", metavar="NAME", help="the agent or group of the rows (default: that of --score, or else the first agent)")
    add("--score", metavar="NAME", help="the agent or group whose return counts (default: the env's return)")
    add("--episodes", type=positive_number, default=20, metavar="N", help="of each cell (default: %(default)s)")
    add("--seed", type=seed_number, default=1_000_000, help="of the episodes (default: %(default)s)")
    add("--stochastic", action="store_true", help="sample actions, so that a game without chance does not repeat itself")
    add("-o", "--output", type=Path, metavar="FILE", help="draw a heat map into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object, and nothing else")


def run(args: argparse.Namespace) -> None:
    """Print the mean returns, any success rates, and if the agents compete, ratings."""
    from sb3_ext.evaluation.results import Evaluation, warn_of_opposed_returns
    from sb3_ext.zoo.analysis.heat_map import draw_heat_map
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.figures import FIGURE_SUFFIXES
    from sb3_ext.zoo.playback import Playback, score_pairs

    check_output("-o", args.output, FIGURE_SUFFIXES)
    with redirect_stdout(sys.stderr):  # Envs and models print too.
        first = played_model(args, args.runs[0], args.env, None)
        players = _players(args, first.path)
        env_kwargs = parse_assignments(args.env_kwargs)
        playback = Playback(first, args.seed, not args.stochastic, None, env_kwargs, args.max_episode_steps)
        paths = [path for _, path in players]
        agent, swapped, table = score_pairs(playback, paths, args.agent or args.score, args.episodes, args.score)
    if args.score is None:
        every_episode = [returns for row in table for cell in row for returns in cell.episode_agent_rewards]
        warn_of_opposed_returns(Evaluation(episode_agent_rewards=every_episode))
    results: dict[str, Any] = {"agent": agent, "runs": [label for label, _ in players]}
    for key in ("mean_reward", "success_rate", "agent_rewards"):
        results[key] = [[getattr(cell, key) for cell in row] for row in table]
    with as_input_errors():
        results |= _contest_results(table, swapped)
        if args.output is not None:
            draw_heat_map(results["mean_reward"], results["runs"], agent, args.output)
    if args.json:
        print(json.dumps(results))
        return
    _print_results(results)
    if args.output is not None:
        print(f"Saved {args.output}")


def _players(args: argparse.Namespace, first_zip: Path) -> list[tuple[str, Path]]:
    """Each one's label and zip."""
    from sb3_ext.persistence.checkpoint_names import list_checkpoints
    from sb3_ext.zoo.played_model import is_zip, zip_of

    players = []
    for given, final in zip(args.runs, [first_zip, *map(zip_of, args.runs[1:])], strict=True):
        if args.checkpoints and not is_zip(given):
            players += [(str(path), path) for path in list_checkpoints(given)[::-1] if path != final]
        players.append((str(given), final))
    if args.checkpoints and len(players) > _MOST_PLAYERS:
        raise InputError(
            f"There are {len(players)} checkpoints, and at most {_MOST_PLAYERS} can play. List some zips instead."
        )
    return players


def _contest_results(table: list[list["Evaluation"]], swapped: list[str]) -> dict[str, Any]:
    """The rows' wins, draws and losses, and the ratings. There are none unless the agents compete."""
    from sb3_ext.evaluation.ratings import rate
    from sb3_ext.multiagent.contests import outcome_of, tally

    if not any(cell.episode_agent_outcomes for row in table for cell in row):
        return {}
    games = [[[outcome_of(swapped, returns) for returns in cell.episode_agent_rewards] for cell in row] for row in table]
    results: dict[str, Any] = {"outcomes": [list(map(tally, row)) for row in games]}
    if len(table) > 1:
        results["ratings"] = [rating._asdict() for rating in rate(games)]
    return results


def _print_results(results: dict[str, Any]) -> None:
    from sb3_ext.cli.tables import Interval, print_table, shown

    names = [f"{number}: {label}" for number, label in enumerate(results["runs"], 1)]
    header = [f"{results['agent']} of", *(f"with {number}" for number in range(1, len(names) + 1))]
    tables = {"Mean return": results["mean_reward"], "Success rate": results["success_rate"]}
    if "outcomes" in results:
        tables["Wins-draws-losses"] = [["-".join(map(str, cell.values())) for cell in row] for row in results["outcomes"]]
    for title, rows in tables.items():
        if rows[0][0] is not None:
            print_table(title, header, [[name, *row] for name, row in zip(names, rows, strict=True)])
    if "ratings" in results:
        rows = [
            [name, round(rating["elo"]), None if rating["low"] is None else shown(Interval(rating["low"], rating["high"]))]
            for name, rating in zip(names, results["ratings"], strict=True)
        ]
        print_table("Ratings", ["model", "Elo", "95% interval"], rows)
