"""Write a model as an ONNX file, which takes the env's raw observations and needs no torch."""

import argparse
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path

from sb3_ext.cli.arguments import add_env_arguments, add_safe_argument, check_writable
from sb3_ext.cli.playback_arguments import add_env_config_argument, played_model
from sb3_ext.core.errors import InputError, as_input_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The model, the file, and the env in which the export is checked."""
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, such as logs/ppo/CartPole-v1_1, or a zip")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="such as robot.onnx")
    add("--agent", metavar="NAME", help="the agent or group to export, of a Dual model")
    add("--load-best", action="store_true", help="export the model that evaluated best, not the final one")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add_env_arguments(parser, "change the run's env_kwargs")
    add_safe_argument(parser)
    add_env_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Convert the model, check it in its env, and write it."""
    check_writable("-o", args.output)
    if args.output.exists() and not args.overwrite:
        raise InputError(f"{args.output} exists. Choose another name, or pass --overwrite.")
    from sb3_ext.deployment.writing import check_can_export
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.exporting import checked_export
    from sb3_ext.zoo.playback import raw_env_of
    from sb3_ext.zoo.played_model import is_zip

    with as_input_errors(), redirect_stdout(sys.stderr):  # Envs print too.
        check_can_export(args.output)
        says_nothing_of_env = args.env is None and args.conf_file is None and args.env_python is None and not args.env_kwargs
        if is_zip(args.run) and says_nothing_of_env and not (args.load_best or args.gym_packages):
            agreement = checked_export(args.run, args.output, args.agent, None)
        else:
            played = played_model(args, args.run, args.env, "best" if args.load_best else None)
            with closing(raw_env_of(played, parse_assignments(args.env_kwargs))) as env:
                agreement = checked_export(played.path, args.output, args.agent, env)
    print(f"Saved {args.output}, {args.output.stat().st_size / 1000:,.0f} kB.")
    print(f"On {agreement.n_steps} steps, its actions differ from the model's by at most {agreement.largest_difference:.1g}.")
