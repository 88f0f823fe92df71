"""Watch the model of a run, or film it."""

import argparse
import os
import sys
from pathlib import Path
from statistics import fmean

from sb3_ext.cli.arguments import check_writable, positive_number
from sb3_ext.cli.playback_arguments import add_playback_arguments, playback_from
from sb3_ext.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The run, the episodes and the video file."""
    add_playback_arguments(parser, episodes_help="default: one for each env, or as many as -n allows")
    parser.add_argument("-n", "--n-timesteps", type=positive_number, metavar="N", help="stop after so many steps")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or a .gif instead of opening a window")
    output.add_argument("--no-render", action="store_true", help="only print the return")


def run(args: argparse.Namespace) -> None:
    """Play the episodes in a window or into a file."""
    check_writable("--video", args.video)
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY") or args.no_render):
        if args.video is None:
            raise InputError("There is no screen to open a window on. Pass --video FILE to film the policy instead.")
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported.

    from sb3_ext.zoo.playback import Length, film, show

    playback = playback_from(args)
    length = Length(args.episodes or (None if args.n_timesteps else args.n_envs or 1), args.n_timesteps)
    returns = show(playback, length, not args.no_render) if args.video is None else film(playback, length, args.video)
    summary = f"Mean return {fmean(returns):.2f}" if returns else f"No episode ended in {args.n_timesteps:,} steps"
    print(summary + ("" if args.video is None else f", filmed in {args.video}"))
