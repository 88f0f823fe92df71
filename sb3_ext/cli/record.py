"""Record the model of a run as demonstrations for GAIL or cloning."""

import argparse
from pathlib import Path
from statistics import fmean

from sb3_ext.cli.arguments import check_writable
from sb3_ext.cli.playback_arguments import add_playback_arguments, playback_from
from sb3_ext.core.errors import InputError, as_input_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The run, the episodes and the file."""
    add_playback_arguments(parser, episodes_help="default: %(default)s")
    parser.set_defaults(episodes=10, seed=2_000_000)  # Not the episodes on which `eval` will score the imitator.
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="such as expert.npz")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> None:
    """Play the episodes, and write them."""
    check_writable("-o", args.output)
    if args.output.exists() and not args.overwrite:
        raise InputError(f"{args.output} exists. Choose another name, or pass --overwrite.")
    from sb3_ext.zoo.playback import demonstrate

    demonstrations = demonstrate(playback_from(args), args.episodes)
    with as_input_errors():
        demonstrations.save(args.output)
    mean_return = fmean(float(episode.rews.sum()) for episode in demonstrations if episode.rews is not None)
    print(
        f"Saved {len(demonstrations)} episodes, {demonstrations.n_steps:,} steps, mean return {mean_return:.2f}: {args.output}"
    )
