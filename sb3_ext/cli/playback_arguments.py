"""The flags of the commands that play a trained model."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import (
    ENV_IDS,
    add_env_arguments,
    add_hardware_arguments,
    add_safe_argument,
    env_count,
    positive_number,
    section,
    seed_number,
    sides_from,
    whole_number,
)
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.system.cores import usable_cores

if TYPE_CHECKING:
    from sb3_ext.zoo.playback import Playback
    from sb3_ext.zoo.played_model import PlayedModel, Which

RUN_HELP = "a run folder, such as logs/ppo/CartPole-v1_1, or a model's zip"
LOAD_BEST_HELP = "load the model with the best evaluation instead of the final one"
_ENV_OF_ZIP_HELP = "with a zip, the env to play (default: the one that the zip or its run folder names)"


def add_loading_arguments(parser: argparse.ArgumentParser, env_help: str = _ENV_OF_ZIP_HELP) -> None:
    """Add the flags that say how a model and its env are loaded."""
    add_safe_argument(section(parser, "model"))
    add = section(parser, "environment").add_argument
    add("--env", help=f"{env_help}. ENV is {ENV_IDS}")
    add("-conf", "--conf-file", type=Path, metavar="FILE", help="with a zip, a YAML config that lists the env's wrappers")
    add_env_arguments(parser, "override these arguments of the env's constructor")


def add_playing_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say on which hardware, and for how long, episodes are played."""
    section(parser, "environment").add_argument(
        "--max-episode-steps",
        type=positive_number,
        metavar="N",
        help="truncate episodes after N steps (default: the value given to train, or else 10,000, or the env's time limit if "
        "that is longer)",
    )
    add_hardware_arguments(
        parser,
        threads_help="the number of torch's threads (default: auto, which leaves it to torch)",
        workers_help="the number of processes that step the envs, this one included, or auto for one on each core "
        "(default: 1)",
    )


def add_playback_arguments(
    parser: argparse.ArgumentParser,
    episodes_help: str,
    default_n_envs: str = "one for each episode, up to 10",
    takes_several: bool = False,
) -> None:
    """Add the flags that select a trained model and say how it is played.

    :param default_n_envs: The default of ``--n-envs``, in words.
    :param takes_several: Parse a list of paths into ``args.runs``, instead of one path into ``args.run``.
    """
    if takes_several:
        runs_help = "run folders, folders above runs such as logs/ppo, or models' zips"
        parser.add_argument("runs", type=Path, nargs="*", default=None, metavar="RUN", help=runs_help)
    else:
        parser.add_argument("run", type=Path, nargs="?", metavar="RUN", help=RUN_HELP)
    _add_episode_arguments(parser, episodes_help, default_n_envs)
    add = section(parser, "model").add_mutually_exclusive_group().add_argument
    add("--load-best", action="store_true", help=LOAD_BEST_HELP)
    add("--load-checkpoint", type=whole_number, metavar="STEPS", help="load the checkpoint that was saved at STEPS steps")
    add("--load-last-checkpoint", action="store_true", help="load the newest checkpoint")
    add_loading_arguments(parser, f"without RUN, the env whose run to load; {_ENV_OF_ZIP_HELP}")
    add_playing_arguments(parser)
    _add_run_lookup_arguments(parser)


def _add_episode_arguments(parser: argparse.ArgumentParser, episodes_help: str, default_n_envs: str) -> None:
    group = section(parser, "episodes")
    add = group.add_argument
    add("--episodes", type=positive_number, metavar="N", help=episodes_help)
    add("--n-envs", type=env_count, metavar="N", help=f"the number of envs that play side by side (default: {default_n_envs})")
    add_seed_argument(group)
    mode = group.add_mutually_exclusive_group()
    mode.add_argument("--deterministic", action="store_true", help="take the most likely action (the default)")
    mode.add_argument("--stochastic", action="store_true", help="sample actions from the policy")


def add_seed_argument(group: "argparse._ActionsContainer") -> None:
    """Add the ``--seed`` of the episodes."""
    group.add_argument("--seed", type=seed_number, default=1_000_000, help="the seed of the episodes (default: %(default)s)")


def _add_run_lookup_arguments(parser: argparse.ArgumentParser) -> None:
    add = section(parser, "without RUN, finding the run of --env as RL Zoo does").add_argument
    add("--algo", type=str.lower, help="the run's algorithm (default: ppo)")
    add("-f", "--folder", type=Path, default=Path("logs"), metavar="DIR", help="the log folder (default: %(default)s)")
    add(
        "--exp-id",
        type=whole_number,
        default=0,
        metavar="N",
        help="the run's number, as in CartPole-v1_N (default: 0, which is the latest run)",
    )


def playback_from(args: argparse.Namespace) -> "Playback":
    """The playback of the single run that the flags select."""
    return playback_of(args, args.run or path_named_by_flags(args), is_named_by_flags=args.run is None)


def path_named_by_flags(args: argparse.Namespace) -> Path:
    """The run folder that ``--algo``, ``--env``, ``-f`` and ``--exp-id`` select, as in RL Zoo."""
    if args.env is None:
        raise InputError("Name one run: either its folder or a zip, or as in RL Zoo with --algo, --env, -f and --exp-id.")
    from sb3_ext.zoo.run_folder import find_run

    return find_run(args.folder, args.algo or "ppo", args.env, args.exp_id)


def playback_of(args: argparse.Namespace, path: Path, is_named_by_flags: bool) -> "Playback":
    """The playback of the run or zip at ``path``.

    :param is_named_by_flags: Whether ``--env`` was used to find the run, and so does not ask for a different env.
    """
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
    """The model in a run folder or a zip, with this command's hardware flags and packages in its settings."""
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
        vec_env=played.vec_env,
        env_python=args.env_python or played.settings.env_python,
        device=args.device,
        num_threads=args.num_threads,
        env_workers=usable_cores() if args.env_workers == "auto" else args.env_workers,
        gym_packages=[*played.settings.gym_packages, *args.gym_packages],
    )
    return replace(played, settings=settings)
