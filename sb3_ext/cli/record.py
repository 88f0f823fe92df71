"""Record a trained model's episodes, for GAIL or behaviour cloning.

example:
  sb3-ext record logs/ppo/CartPole-v1_1 -o expert.npz --episodes 20
"""

import argparse
from statistics import fmean

from sb3_ext.cli.arguments import add_output_arguments, check_output_arguments
from sb3_ext.cli.playback_arguments import add_playback_arguments, playback_from
from sb3_ext.core.errors import as_input_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``record``."""
    parser.usage = "%(prog)s RUN -o FILE [options]"
    add_output_arguments(parser, "the file to write, such as expert.npz")
    add_playback_arguments(parser, "the number of episodes to record (default: %(default)s)")
    # The seed differs from that of `eval`, so that an imitator is not scored on the episodes that it learned from.
    parser.set_defaults(episodes=10, seed=2_000_000)


def run(args: argparse.Namespace) -> None:
    """Play the episodes, and write them."""
    check_output_arguments(args)
    from sb3_ext.zoo.playback import demonstrate

    demonstrations = demonstrate(playback_from(args), args.episodes)
    with as_input_errors():
        demonstrations.save(args.output)
    mean_return = fmean(float(episode.rews.sum()) for episode in demonstrations if episode.rews is not None)
    print(
        f"Saved {len(demonstrations)} episodes, {demonstrations.n_steps:,} steps, mean return {mean_return:.2f}: {args.output}"
    )
