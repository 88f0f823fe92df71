"""Check a YAML config for mistakes, without training.

Reports unknown keys and bad values in every section, each with its line. It
builds no env, and imports nothing that the config names.

example:
  sb3-ext check my_config.yml --algo ppo
"""

import argparse
import sys
from pathlib import Path

from sb3_ext.cli.arguments import add_packages_argument
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.core.registry import algorithm_class, algorithm_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``check``."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a YAML config, as train takes with -conf")
    add("--algo", type=str.lower, help="the algorithm that the config is for (default: the file's name, as in ppo.yml)")
    add("--stock", action="store_true", help="check against the class from SB3 or sb3-contrib instead of ours")
    add_packages_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print a line for each mistake."""
    from sb3_ext.envs.catalog import import_packages
    from sb3_ext.zoo.config import given_config_path, mistakes_in

    with as_input_errors():
        import_packages(args.gym_packages)
        if args.algo is None and args.file.stem not in algorithm_names():
            raise InputError(f"{args.file} is not named after an algorithm. Pass --algo.")
        algorithm = algorithm_class(args.algo or args.file.stem, stock=args.stock)
    mistakes = mistakes_in(given_config_path(args.file), algorithm)
    for mistake in mistakes:
        print(f"sb3-ext: error: {' '.join(mistake.splitlines())}", file=sys.stderr)
    if not mistakes:
        print(f"{args.file} is valid for {algorithm.__name__}.")
    return 2 if mistakes else 0
