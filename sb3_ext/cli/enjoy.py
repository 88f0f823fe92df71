"""Watch the model of a run, or film it."""

import argparse
import os
import sys
from pathlib import Path

from sb3_ext.base.errors import InputError
from sb3_ext.cli.arguments import add_playback_arguments, playback_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The run, the episodes and the video file."""
    add_playback_arguments(parser, default_episodes=1)
    parser.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or a .gif instead of opening a window")


def run(args: argparse.Namespace) -> None:
    """Play the episodes in a window or into a file."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        if args.video is None:
            raise InputError("There is no screen to open a window on. Pass --video FILE to film the policy instead.")
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported.

    from sb3_ext.zoo.playback import film, show

    playback = playback_from(args)
    result = show(playback) if args.video is None else film(playback, args.video)
    print(f"Mean return {result.mean_reward:.2f}" + ("" if args.video is None else f", filmed in {args.video}"))
