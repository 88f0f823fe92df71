"""Score one agent of each run with the other agents of each run."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from sb3_ext.cli.arguments import add_env_arguments, positive_number, seed_number
from sb3_ext.cli.playback_arguments import add_env_config_argument, played_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The runs, the agent that is swapped, and the episodes."""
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
    add("--agent", metavar="NAME", help="the agent of the rows (default: the first)")
    add("--episodes", type=positive_number, default=20, metavar="N", help="of each cell (default: %(default)s)")
    add("--seed", type=seed_number, default=1_000_000, help="of the episodes (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object, and nothing else")


def run(args: argparse.Namespace) -> None:
    """Print the mean returns, and the success rates if the env reports any."""
    from sb3_ext.cli.tables import print_table
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.playback import Playback, score_pairs
    from sb3_ext.zoo.played_model import zip_of

    with redirect_stdout(sys.stderr):  # Envs and models print too.
        first = played_model(args, args.runs[0], args.env, None)
        playback = Playback(first, args.seed, True, None, parse_assignments(args.env_kwargs), args.max_episode_steps)
        agent, table = score_pairs(playback, [first.path, *map(zip_of, args.runs[1:])], args.agent, args.episodes)
    results = {key: [[getattr(cell, key) for cell in row] for row in table] for key in ("mean_reward", "success_rate")}
    if args.json:
        print(json.dumps({"agent": agent, "runs": list(map(str, args.runs)), **results}))
        return
    for title, rows in zip(("Mean return", "Success rate"), results.values(), strict=True):
        if rows[0][0] is not None:
            header = [f"{agent} of", *(f"with {number}" for number in range(1, len(rows) + 1))]
            print_table(title, header, [[f"{n + 1}: {args.runs[n]}", *row] for n, row in enumerate(rows)])
