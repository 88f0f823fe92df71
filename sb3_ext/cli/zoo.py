"""Run RL Zoo's own train or enjoy, with our algorithms added to it."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's script, and the flags that go to it."""
    parser.add_argument("script", choices=("train", "enjoy"))
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="RL Zoo's flags, and --stock to keep SB3's own classes")


def run(args: argparse.Namespace) -> None:
    """Hand over."""
    from sb3_ext.zoo.rl_zoo import hand_over

    hand_over(args.script, args.flags)
