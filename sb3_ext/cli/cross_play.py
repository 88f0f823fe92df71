"""Pair agents from different runs, and score each pairing.

Prints a table of mean returns. In each cell, one agent comes from the row's
run, and the other agents come from the column's run. If the agents compete, it
also prints wins, draws and losses, and without --with, Elo ratings.

examples:
  sb3-ext crossplay logs/dual_ppo/* --agent robot -o crossplay.png
  sb3-ext crossplay logs/dual_ppo/pettingzoo-tictactoe_v3_1 --checkpoints \\
      --score player_1 --stochastic
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.cli.arguments import add_json_argument, positive_number, section
from sb3_ext.cli.comparison import check_output
from sb3_ext.cli.playback_arguments import add_loading_arguments, add_playing_arguments, add_seed_argument, played_model
from sb3_ext.core.errors import InputError, as_input_errors, nearest_hint

if TYPE_CHECKING:
    from sb3_ext.evaluation.results import Evaluation

_MOST_PLAYERS = 64
_TITLES = {"mean_reward": "Mean return", "success_rate": "Success rate"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``crossplay``."""
    parser.usage = "%(prog)s RUN [RUN ...] [--with RUN [RUN ...]] [options]"
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="run folders or zips of a dual_* algorithm. All play in the env of the first",
    )
    add = section(parser, "model").add_argument
    add(
        "--agent",
        metavar="NAME",
        help="the agent or group that is taken from each row's run (default: the one that is scored, or else the first agent)",
    )
    add(
        "--with",
        dest="others",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="the runs of the columns, which play the other agents (default: the same runs as the rows)",
    )
    add("--checkpoints", action="store_true", help="play every checkpoint of each run, as well as its final model")

    episodes = section(parser, "episodes")
    add = episodes.add_argument
    add(
        "--episodes",
        type=positive_number,
        default=20,
        metavar="N",
        help="the number of episodes for each pairing (default: %(default)s)",
    )
    add_seed_argument(episodes)
    add("--stochastic", action="store_true", help="sample actions, so that the episodes of a deterministic game differ")
    add(
        "--score",
        metavar="NAME",
        help="the agent or group whose return the table shows (default: the config's score, or else the env's return)",
    )

    output = section(parser, "output")
    add = output.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="also draw the table as a heat map, in a .png, .svg or .pdf file")
    add(
        "--draw",
        metavar="KEY",
        help="what the heat map shows: mean_reward, success_rate or a key of the env's episode_stats (default: mean_reward)",
    )
    add_json_argument(output)
    add_loading_arguments(parser)
    add_playing_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Print the mean returns, any success rates and episode stats, and if the agents compete, ratings."""
    from sb3_ext.evaluation.results import Evaluation, warn_of_opposed_returns
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.figures import FIGURE_SUFFIXES
    from sb3_ext.zoo.playback import Playback, score_pairs
    from sb3_ext.zoo.played_model import zip_of

    check_output("-o", args.output, FIGURE_SUFFIXES)
    if args.draw is not None and args.output is None:
        raise InputError("--draw says what the heat map shows. Name its file with -o.")
    with redirect_stdout(sys.stderr):  # Envs and models print too.
        first = played_model(args, args.runs[0], args.env, None)
        players = _players(args.runs, [first.path, *map(zip_of, args.runs[1:])], args.checkpoints)
        others = _players(args.others, [*map(zip_of, args.others)], args.checkpoints) if args.others else players
        env_kwargs = parse_assignments(args.env_kwargs)
        playback = Playback(first, args.seed, not args.stochastic, None, env_kwargs, args.max_episode_steps)
        rows = [path for _, path in players]
        columns = [path for _, path in others]
        with as_input_errors():
            score = args.score or playback.config().values.get("score")
        agent, swapped, table = score_pairs(playback, rows, columns, args.agent or score, args.episodes, score)
    if score is None:
        every_episode = [returns for row in table for cell in row for returns in cell.episode_agent_rewards]
        warn_of_opposed_returns(Evaluation(episode_agent_rewards=every_episode))
    results: dict[str, Any] = {"agent": agent, "runs": [label for label, _ in players]}
    for key in ("mean_reward", "success_rate", "agent_rewards"):
        results[key] = [[getattr(cell, key) for cell in row] for row in table]
    if args.others:
        results["with"] = [label for label, _ in others]
    stats = [key for key in table[0][0].episode_stats if all(key in cell.episode_stats for row in table for cell in row)]
    if stats:
        results["episode_stats"] = {key: [[cell.episode_stats[key] for cell in row] for row in table] for key in stats}
    with as_input_errors():
        results |= _contest_results(table, swapped, is_square=not args.others)
    if args.json:
        print(json.dumps(results))
    else:
        _print_results(results)
    if args.output is not None:
        _draw(results, args.draw or "mean_reward", args.output)
        print(f"Saved {args.output}", file=sys.stderr if args.json else sys.stdout)


def _tables_of(results: dict[str, Any]) -> dict[str, list[list[float]]]:
    """The results that have a number for each pairing, by key."""
    tables = {key: results[key] for key in _TITLES} | results.get("episode_stats", {})
    return {key: rows for key, rows in tables.items() if rows[0][0] is not None}


def _draw(results: dict[str, Any], key: str, path: Path) -> None:
    from sb3_ext.zoo.analysis.heat_map import draw_heat_map

    tables = _tables_of(results)
    if key not in tables:
        raise InputError(f"These episodes have no {key!r} to draw. {nearest_hint(key, tables)}")
    columns = results.get("with", results["runs"])
    with as_input_errors():
        draw_heat_map(tables[key], results["runs"], columns, results["agent"], _TITLES.get(key, key), path)


def _players(runs: list[Path], final_zips: list[Path], with_checkpoints: bool) -> list[tuple[str, Path]]:
    """The label and the zip of each model that plays."""
    from sb3_ext.persistence.checkpoint_names import list_checkpoints, steps_of
    from sb3_ext.persistence.model_file import ModelFile
    from sb3_ext.zoo.played_model import is_zip

    players = []
    for given, final in zip(runs, final_zips, strict=True):
        checkpoints = list_checkpoints(given)[::-1] if with_checkpoints and not is_zip(given) else []
        players += [(str(path), path) for path in checkpoints]
        # The last checkpoint is usually the final model, whose games would otherwise count twice in the ratings.
        if not checkpoints or steps_of(checkpoints[-1]) != ModelFile.read(final).stock_data()["num_timesteps"]:
            players.append((str(given), final))
    if with_checkpoints and len(players) > _MOST_PLAYERS:
        raise InputError(
            f"There are {len(players)} checkpoints, and at most {_MOST_PLAYERS} can play. List some zips instead."
        )
    return players


def _contest_results(table: list[list["Evaluation"]], swapped: list[str], is_square: bool) -> dict[str, Any]:
    """If the agents compete: the rows' wins, draws and losses, and Elo ratings if each model played both sides."""
    from sb3_ext.evaluation.ratings import rate
    from sb3_ext.multiagent.contests import outcome_of, tally

    if not any(cell.episode_agent_outcomes for row in table for cell in row):
        return {}
    games = [[[outcome_of(swapped, returns) for returns in cell.episode_agent_rewards] for cell in row] for row in table]
    results: dict[str, Any] = {"outcomes": [list(map(tally, row)) for row in games]}
    if is_square and len(table) > 1:
        results["ratings"] = [rating._asdict() for rating in rate(games)]
    return results


def _print_results(results: dict[str, Any]) -> None:
    from sb3_ext.cli.tables import Interval, print_table, shown

    names = [f"{number}: {label}" for number, label in enumerate(results["runs"], 1)]
    columns = [str(number) for number in range(1, len(names) + 1)]
    if "with" in results:
        columns = [str(len(names) + number) for number in range(1, len(results["with"]) + 1)]
        for number, label in zip(columns, results["with"], strict=True):
            print(f"{number}: {label}")
    header = [f"{results['agent']} of", *(f"with {number}" for number in columns)]
    tables: dict[str, list[list[Any]]] = {_TITLES.get(key, key): rows for key, rows in _tables_of(results).items()}
    if "outcomes" in results:
        tables["Wins-draws-losses"] = [["-".join(map(str, cell.values())) for cell in row] for row in results["outcomes"]]
    for title, rows in tables.items():
        print_table(title, header, [[name, *row] for name, row in zip(names, rows, strict=True)])
    if "ratings" in results:
        rows = []
        for name, rating in zip(names, results["ratings"], strict=True):
            interval = None if rating["low"] is None else shown(Interval(round(rating["low"]), round(rating["high"])))
            rows.append([name, round(rating["elo"]), interval])
        print_table("Ratings", ["model", "Elo", "95% interval"], rows)
