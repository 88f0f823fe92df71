"""Score the model of a run on raw returns."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from sb3_ext.cli.playback_arguments import add_playback_arguments, playback_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The run, the episodes and the form of the output."""
    add_playback_arguments(parser, episodes_help="default: %(default)s")
    parser.set_defaults(episodes=20)
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")


def run(args: argparse.Namespace) -> None:
    """Play the episodes, and print the results."""
    from sb3_ext.zoo.playback import score

    with redirect_stdout(sys.stderr):  # Envs and models print too.
        results = score(playback_from(args), args.episodes)
    if args.json:
        print(json.dumps(results))
        return
    print(
        f"Mean return {results['mean_reward']:.2f} +/- {results['std_reward']:.2f} over {args.episodes} episodes, "
        f"after {results['timesteps']:,} steps of training"
    )
    for name, mean_return in results["agent_rewards"].items():
        print(f"  {name}: {mean_return:.2f}")
    if results["success_rate"] is not None:
        print(f"Success rate {results['success_rate']:.0%}")
    for name, mean in results.get("episode_stats", {}).items():
        print(f"{name} {mean:.4g}")
