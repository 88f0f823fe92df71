"""Argument types and flags that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_ext.zoo.playback import Playback


def whole_number(text: str) -> int:
    """An integer, which may be written as ``1e5`` or ``100_000``."""
    try:
        if (number := float(text)).is_integer():
            return int(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def positive_number(text: str) -> int:
    """A whole number from 1 up."""
    if (number := whole_number(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return number


def seed_number(text: str) -> int:
    """A seed that every generator takes."""
    if not 0 <= (number := whole_number(text)) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**32 - 1}, not {text}")
    return number


def add_playback_arguments(parser: argparse.ArgumentParser, default_episodes: int) -> None:
    """The flags that say which run plays, and how."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, such as logs/ppo/CartPole-v1_1")
    parser.add_argument("--episodes", type=positive_number, default=default_episodes, metavar="N", help="default: %(default)s")
    parser.add_argument("--seed", type=seed_number, default=1_000_000, help="of the episodes (default: %(default)s)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--deterministic", action="store_true", help="take the likeliest action (the default)")
    mode.add_argument("--stochastic", action="store_true", help="sample actions")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--load-best", action="store_true", help="play the model that evaluated best, not the final one")
    model.add_argument("--load-checkpoint", type=whole_number, metavar="STEPS", help="play the checkpoint after so many steps")


def playback_from(args: argparse.Namespace) -> "Playback":
    """What those flags say."""
    from sb3_ext.zoo.playback import Playback
    from sb3_ext.zoo.run_folder import RunFolder

    return Playback(
        RunFolder.open(args.run), args.episodes, args.seed, not args.stochastic, args.load_best, args.load_checkpoint
    )
