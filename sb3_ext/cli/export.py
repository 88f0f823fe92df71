"""Export a trained policy to ONNX.

The file maps the env's raw observations to deterministic actions. It includes
the model's normalisation and frame stack, and needs no torch. It is written
only once ONNX Runtime has given the same actions as the model.

example:
  sb3-ext export logs/ppo/CartPole-v1_1 -o policy.onnx
"""

import argparse
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path

from sb3_ext.cli.arguments import add_output_arguments, check_output_arguments, section
from sb3_ext.cli.playback_arguments import LOAD_BEST_HELP, RUN_HELP, add_loading_arguments, played_model
from sb3_ext.core.errors import as_input_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``export``."""
    parser.usage = "%(prog)s RUN -o FILE [options]"
    parser.add_argument("run", type=Path, metavar="RUN", help=RUN_HELP)
    add_output_arguments(parser, "the file to write, such as policy.onnx")
    add = section(parser, "model").add_argument
    add("--agent", metavar="NAME", help="for a model of a dual_* algorithm, the agent or group to export")
    add("--load-best", action="store_true", help=LOAD_BEST_HELP)
    add_loading_arguments(parser)
    parser.set_defaults(device="cpu", num_threads=-1, env_workers=1)  # The check plays one env, on the CPU.


def run(args: argparse.Namespace) -> None:
    """Convert the model, check it in its env, and write it."""
    check_output_arguments(args)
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
