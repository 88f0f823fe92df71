"""Run RL Zoo's own train or enjoy script with our algorithms.

Needs the package rl_zoo3, which the extra `zoo` installs. The script keeps RL
Zoo's flags and behaviour, which includes evaluating configs as Python.

examples:
  sb3-ext zoo train --algo acktr --env CartPole-v1
  sb3-ext zoo enjoy --algo acktr --env CartPole-v1 -f logs
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``zoo``."""
    parser.add_argument("script", choices=("train", "enjoy"), help="the RL Zoo script to run")
    parser.add_argument(
        "flags",
        nargs=argparse.REMAINDER,
        help="the script's own flags, which `sb3-ext zoo train --help` lists. Add --stock to keep SB3's classes for ppo, sac "
        "and the other names that we share with it",
    )


def run(args: argparse.Namespace) -> None:
    """Run RL Zoo's script with the remaining flags."""
    from sb3_ext.zoo.rl_zoo import run_zoo_script

    run_zoo_script(args.script, args.flags)
