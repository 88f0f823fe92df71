"""Watch a trained model play, or save a video of it.

examples:
  sb3-ext enjoy logs/ppo/CartPole-v1_1
  sb3-ext enjoy logs/ppo/CartPole-v1_1 --load-best --video cartpole.mp4
"""

import argparse
import os
import sys
from pathlib import Path
from statistics import fmean

from sb3_ext.cli.arguments import check_writable, positive_number, section
from sb3_ext.cli.playback_arguments import add_playback_arguments, playback_from
from sb3_ext.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``enjoy``."""
    parser.usage = "%(prog)s RUN [--video FILE | --no-render] [options]"
    add = section(parser, "output").add_mutually_exclusive_group().add_argument
    add("--video", type=Path, metavar="FILE", help="write an .mp4 or a .gif instead of opening a window")
    add("--no-render", action="store_true", help="render nothing, and only print the mean return")
    add_playback_arguments(
        parser, "the number of episodes (default: one for each env, or with -n as many as fit)", default_n_envs="1"
    )
    section(parser, "episodes").add_argument(
        "-n", "--n-timesteps", type=positive_number, metavar="N", help="stop after N steps, even within an episode"
    )


def run(args: argparse.Namespace) -> None:
    """Play the episodes in a window or into a file."""
    check_writable("--video", args.video)
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY") or args.no_render):
        if args.video is None:
            raise InputError("There is no screen to open a window on. Pass --video FILE to film the policy instead.")
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported.

    from sb3_ext.zoo.playback import Length, film, show

    playback = playback_from(args)
    n_episodes = args.episodes
    if n_episodes is None and args.n_timesteps is None:
        n_episodes = args.n_envs or 1
    length = Length(n_episodes, args.n_timesteps)
    returns = show(playback, length, not args.no_render) if args.video is None else film(playback, length, args.video)
    summary = f"Mean return {fmean(returns):.2f}" if returns else f"No episode ended in {args.n_timesteps:,} steps"
    print(summary + ("" if args.video is None else f", filmed in {args.video}"))
