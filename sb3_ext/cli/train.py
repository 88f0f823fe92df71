"""Train an algorithm on an env, into a new run folder."""

import argparse
import secrets
from dataclasses import fields
from pathlib import Path

from sb3_ext.base.algorithms import ALGORITHMS
from sb3_ext.base.errors import as_input_errors
from sb3_ext.cli.arguments import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's flags. As there, -1 means the default."""
    add = parser.add_argument
    pairs = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY:VALUE"}
    add("--algo", default="ppo", type=str.lower, help=f"one of {', '.join(ALGORITHMS)} (default: %(default)s)")
    add("--env", required=True, help="a Gymnasium id, mpe2/<module> or mamujoco/<Scenario>-<split>")
    add("-n", "--n-timesteps", type=whole_number, default=-1, metavar="N", help="replaces the config's n_timesteps")
    add("-f", "--log-folder", type=Path, default=Path("logs"), metavar="DIR", help="default: %(default)s")
    add("--seed", type=whole_number, default=-1, help="default: a random one, which is printed and saved")
    add("-conf", "--conf-file", type=Path, metavar="FILE", help="a YAML config (default: the shipped one)")
    add("-params", "--hyperparams", help="replace values of the config", **pairs)  # type: ignore[arg-type]
    add("--env-kwargs", help="replace the config's env_kwargs", **pairs)  # type: ignore[arg-type]
    add("--gym-packages", nargs="+", action="extend", default=[], metavar="MODULE", help="import these to register envs")
    add("--vec-env", choices=("dummy", "subproc"), default="dummy", help="run the envs in this process, or one in each")
    add("--stock", action="store_true", help="use SB3's own class where we have one of the same name")
    add("--device", default="auto", help="a torch device (default: %(default)s)")
    add("--num-threads", type=whole_number, default=-1, metavar="N", help="torch's threads")
    add("-tb", "--tensorboard-log", metavar="DIR", help="log to TensorBoard")
    add("--log-interval", type=whole_number, default=-1, metavar="N", help="as in the algorithm's learn()")
    add("--verbose", type=int, default=1, help="0 is quiet, 1 prints logs, and 2 adds tracebacks (default: %(default)s)")
    add("-P", "--progress", action="store_true", help="show a progress bar")


def run(args: argparse.Namespace) -> None:
    """Check everything, then train."""
    from sb3_ext.zoo.building import config_for
    from sb3_ext.zoo.config import parse_assignments, shipped_config
    from sb3_ext.zoo.run_folder import RunSettings
    from sb3_ext.zoo.training import train

    if args.seed < 0:
        args.seed = secrets.randbelow(2**31)
    settings = RunSettings(**{field.name: getattr(args, field.name) for field in fields(RunSettings)})
    overrides = parse_assignments(args.hyperparams)
    if args.n_timesteps != -1:
        overrides["n_timesteps"] = args.n_timesteps
    if args.env_kwargs:
        overrides["env_kwargs"] = parse_assignments(args.env_kwargs)
    with as_input_errors():
        config = config_for(settings, args.conf_file or shipped_config(args.algo), overrides)
    folder = train(settings, config, args.log_folder, args.command_line, verbose=args.verbose, progress=args.progress)
    print(f"Saved {folder.model}")
