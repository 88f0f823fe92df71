"""The flags of the commands that play a trained model."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import (
    add_common_arguments,
    add_safe_argument,
    env_count,
    positive_number,
    seed_number,
    sides_from,
    whole_number,
)
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.system.cores import usable_cores

if TYPE_CHECKING:
    from sb3_ext.zoo.playback import Playback
    from sb3_ext.zoo.played_model import PlayedModel, Which


def add_env_config_argument(parser: argparse.ArgumentParser) -> None:
    """The flag that gives a bare zip its env's wrappers."""
    parser.add_argument("-conf", "--conf-file", type=Path, metavar="FILE", help="for a zip, a config with its env's wrappers")


def add_playback_arguments(parser: argparse.ArgumentParser, episodes_help: str, takes_several: bool = False) -> None:
    """The flags that say which run plays, and how. The run is in ``run``, or with ``takes_several`` a list in ``runs``."""
    add = parser.add_argument
    if takes_several:
        add("runs", type=Path, nargs="*", default=None, metavar="RUN", help="run folders, folders above them, or models' zips")
    else:
        add("run", type=Path, nargs="?", metavar="RUN", help="a run's folder, such as logs/ppo/CartPole-v1_1, or a zip")
    add_common_arguments(parser, "change the run's env_kwargs")
    add_safe_argument(parser)
    add_env_config_argument(parser)
    add("-f", "--folder", type=Path, default=Path("logs"), metavar="DIR", help="without RUN, where to look (default: logs)")
    add("--exp-id", type=whole_number, default=0, metavar="N", help="without RUN, the run's number (default: 0, the latest)")
    add("--episodes", type=positive_number, metavar="N", help=episodes_help)
    add("--n-envs", type=env_count, metavar="N", help="envs that play side by side")
    add("--seed", type=seed_number, default=1_000_000, help="of the episodes (default: %(default)s)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--deterministic", action="store_true", help="take the likeliest action (the default)")
    mode.add_argument("--stochastic", action="store_true", help="sample actions")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--load-best", action="store_true", help="play the model that evaluated best, not the final one")
    model.add_argument("--load-checkpoint", type=whole_number, metavar="STEPS", help="play the checkpoint after so many steps")
    model.add_argument("--load-last-checkpoint", action="store_true", help="play the newest checkpoint")


def playback_from(args: argparse.Namespace) -> "Playback":
    """What those flags say about one run."""
    return playback_of(args, args.run or path_named_by_flags(args), is_named_by_flags=args.run is None)


def path_named_by_flags(args: argparse.Namespace) -> Path:
    """The run that RL Zoo's flags name."""
    if args.env is None:
        raise InputError("Name one run: either its folder or a zip, or as in RL Zoo with --algo, --env, -f and --exp-id.")
    from sb3_ext.zoo.run_folder import find_run

    return find_run(args.folder, args.algo or "ppo", args.env, args.exp_id)


def playback_of(args: argparse.Namespace, path: Path, is_named_by_flags: bool) -> "Playback":
    """How the flags play the run or zip at ``path``. If ``--env`` has served to find it, it asks for no other env."""
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.playback import Playback

    which: Which = "best" if args.load_best else "last checkpoint" if args.load_last_checkpoint else args.load_checkpoint
    played = played_model(args, path, None if is_named_by_flags else args.env, which)
    if args.algo not in (None, played.settings.algo):
        raise InputError(f"{path} is a run of {played.settings.algo}. Leave out --algo.")
    played = replace(played, env_config=played.env_config | sides_from(args))
    env_kwargs = parse_assignments(args.env_kwargs)
    return Playback(played, args.seed, not args.stochastic, args.n_envs, env_kwargs, args.max_episode_steps)


def played_model(args: argparse.Namespace, path: Path, env_id: str | None, which: "Which") -> "PlayedModel":
    """The model in a run's folder or in a zip, to be played on this machine."""
    from sb3_ext.zoo.played_model import PlayedModel, is_zip
    from sb3_ext.zoo.run_folder import RunFolder

    if is_zip(path) and which is not None:
        raise InputError(f"{path} is one model. Leave out the --load flag, or pass its run's folder.")
    if not is_zip(path) and (env_id is not None or args.conf_file is not None):
        raise InputError("Name one run: a run's folder says which env it needs, so --env and -conf only go with a zip.")
    with as_input_errors():
        if is_zip(path):
            played = PlayedModel.of_zip(path, env_id, args.conf_file, args.gym_packages, args.env_python)
        else:
            played = PlayedModel.of_run(RunFolder.open(path), which)
    settings = replace(
        played.settings,
        vec_env="dummy",
        env_python=args.env_python or played.settings.env_python,
        device=args.device,
        num_threads=args.num_threads,
        env_workers=usable_cores() if args.env_workers == "auto" else args.env_workers,
        gym_packages=[*played.settings.gym_packages, *args.gym_packages],
    )
    return replace(played, settings=settings)
