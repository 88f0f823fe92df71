"""Validate every section of a config, building and importing nothing that it names."""

import argparse
import sys
from pathlib import Path

from sb3_ext.cli.arguments import add_packages_argument
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.core.registry import algorithm_class, algorithm_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The file and its algorithm."""
    parser.add_argument("file", type=Path, metavar="FILE", help="a YAML config")
    parser.add_argument("--algo", type=str.lower, help="default: the one that the file is named after")
    parser.add_argument("--stock", action="store_true", help="check against SB3's own class")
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
