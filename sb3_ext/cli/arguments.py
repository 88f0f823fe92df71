"""Argument types and flags that several commands share."""

import argparse
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.core.checks import MOST_ENVS
from sb3_ext.core.errors import InputError
from sb3_ext.core.registry import algorithm_names
from sb3_ext.core.trust import safe_mode
from sb3_ext.system.cores import usable_cores

if TYPE_CHECKING:
    from sb3_ext.zoo.run_folder import RunSettings

ENV_IDS = "a Gymnasium id such as CartPole-v1, pettingzoo/<module>, mpe2/<module> or mamujoco/<Scenario>-<split>"

_PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY:VALUE"}


def whole_number(text: str) -> int:
    """An integer, which may be written as ``1e5`` or ``100_000``."""
    try:
        number = float(text)
        if number.is_integer():
            return int(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def positive_number(text: str) -> int:
    """A whole number from 1 up."""
    number = whole_number(text)
    if number < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return number


def env_count(text: str) -> int:
    """A number of envs."""
    number = positive_number(text)
    if number > MOST_ENVS:
        raise argparse.ArgumentTypeError(f"must be at most {MOST_ENVS:,}, not {text}")
    return number


def seed_number(text: str) -> int:
    """A seed in the range that every random generator accepts."""
    number = whole_number(text)
    if not 0 <= number < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**32 - 1}, not {text}")
    return number


def _or_auto(number: Callable[[str], int]) -> Callable[[str], int | str]:
    def number_or_auto(text: str) -> int | str:
        try:
            return "auto" if text.lower() == "auto" else number(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{error}. Pass a count, or auto") from None

    return number_or_auto


def _interpreter(text: str) -> str:
    """The absolute path, since the run saves it. Symlinks are not resolved, or a venv's Python would lose its packages."""
    found = shutil.which(os.path.expanduser(text))
    return text if found is None else os.path.abspath(found)


def section(parser: argparse.ArgumentParser, title: str) -> "argparse._ArgumentGroup":
    """The section of ``--help`` with this title, created on first use, so that several functions can add flags to it."""
    existing = (group for group in parser._action_groups if group.title == title)
    return next(existing, None) or parser.add_argument_group(title)


def add_env_arguments(parser: argparse.ArgumentParser, env_kwargs_help: str) -> None:
    """Add the flags that say how an env is built."""
    group = section(parser, "environment")
    group.add_argument("--env-kwargs", help=env_kwargs_help, **_PAIRS)
    add_packages_argument(group)
    group.add_argument(
        "--env-python",
        type=_interpreter,
        metavar="PYTHON",
        help="run the envs under this Python interpreter, for a simulator that needs another version",
    )


def add_hardware_arguments(parser: argparse.ArgumentParser, threads_help: str, workers_help: str) -> None:
    """Add ``--device``, ``--num-threads`` and ``--env-workers``."""
    add = section(parser, "hardware").add_argument
    add("--device", default="auto", help="the torch device: auto, cpu, cuda or cuda:N (default: %(default)s)")
    add("--num-threads", type=_or_auto(whole_number), default=-1, metavar="N", help=threads_help)
    add("--env-workers", type=_or_auto(env_count), metavar="N", help=workers_help)


def add_safe_argument(group: "argparse._ActionsContainer") -> None:
    """Add ``--safe``. The command must also have ``--env`` and ``add_env_arguments``, which ``trust_of`` reads."""
    group.add_argument(
        "--safe",
        action="store_true",
        help="for a model that you do not trust: run no code from its files, and import only what --gym-packages names",
    )


def trust_of(args: argparse.Namespace) -> AbstractContextManager[None]:
    """Safe mode, if ``--safe`` was given. The modules, envs and interpreter named on the command line stay allowed."""
    if not getattr(args, "safe", False):
        return nullcontext()
    envs = args.env if isinstance(args.env, list) else [args.env]
    allowed = [*args.gym_packages, *envs, args.env_python, "--track" if getattr(args, "track", False) else None]
    return safe_mode(True, filter(None, allowed))


def add_packages_argument(group: "argparse._ActionsContainer") -> None:
    """Add ``--gym-packages``."""
    group.add_argument(
        "--gym-packages",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="import these modules first, so that they can register envs and algorithms",
    )


def add_json_argument(group: "argparse._ActionsContainer", kind: str = "object") -> None:
    """Add ``--json``. ``kind`` is the JSON type that the command prints."""
    group.add_argument("--json", action="store_true", help=f"print the results as one JSON {kind}, and nothing else")


def add_run_arguments(parser: argparse.ArgumentParser, steps_help: str, is_train: bool = False) -> None:
    """Add the flags that ``train`` and ``tune`` share. As in RL Zoo, -1 selects a number's default.

    :param is_train: Let ``--algo``, ``--env`` and ``--seed`` take several values, and offer ``--vec-env remote``.
    """
    _add_training_arguments(parser, steps_help, nargs="+" if is_train else None)
    add_env_arguments(parser, "arguments for the env's constructor, which replace all of the config's env_kwargs")
    _add_vec_env_argument(parser, with_remote=is_train)
    _add_evaluation_arguments(parser)
    add_hardware_arguments(
        parser,
        threads_help="the number of threads for the networks, in our CPU kernels and in torch, or auto (default: auto, at "
        "most OMP_NUM_THREADS)",
        workers_help="the number of processes that step the envs, the trainer included, or auto to time the env and choose "
        "(default: auto, but 1 if the run uses code of your own)",
    )
    section(parser, "hardware").add_argument(
        "--n-jobs",
        type=whole_number,
        default=1,
        metavar="N",
        help=f"the number of {'runs' if is_train else 'trials'} to train in parallel; -1 is one for each core (default: 1)",
    )
    _add_logging_arguments(parser)


def _add_training_arguments(parser: argparse.ArgumentParser, steps_help: str, nargs: str | None) -> None:
    add = section(parser, "training").add_argument
    add("--env", nargs=nargs, help=f"the env: {ENV_IDS}")
    add("--algo", type=str.lower, nargs=nargs, help=f"the algorithm, one of {', '.join(algorithm_names())} (default: ppo)")
    add("-n", "--n-timesteps", type=whole_number, default=-1, metavar="N", help=steps_help)
    add("--seed", type=whole_number, nargs=nargs, default=-1, help="the random seed (default: drawn at random, and saved)")
    add(
        "-conf",
        "--conf-file",
        type=Path,
        metavar="FILE",
        help="a YAML file of hyperparameters, in RL Zoo's format (default: the algorithm's shipped config)",
    )
    add("-params", "--hyperparams", help="override values of the config, as in gamma:0.99 learning_rate:lin_3e-4", **_PAIRS)
    add("--stock", action="store_true", help="use the class from SB3 or sb3-contrib instead of ours of the same name")
    add(
        "--pool",
        nargs="+",
        action="append",
        metavar=("AGENT", "RUN"),
        help="for a dual_* algorithm: do not train AGENT, but draw a partner to play it in each episode. A RUN is a model's "
        "zip, or a run folder, which gives an early, a middle and its final model",
    )


def _add_vec_env_argument(parser: argparse.ArgumentParser, with_remote: bool) -> None:
    kinds = {
        "dummy": "in this process and its --env-workers",
        "subproc": "in one process each",
        "vector": "in the id's own Gymnasium vector env",
    }
    if with_remote:
        kinds["remote"] = "on torchrun's other ranks"
    described = "; ".join(f"{kind}, {where}" for kind, where in kinds.items())
    section(parser, "environment").add_argument(
        "--vec-env", choices=tuple(kinds), default="dummy", help=f"where the envs run: {described} (default: %(default)s)"
    )


def _add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    group = section(parser, "evaluation")
    add = group.add_argument
    add(
        "--n-eval-envs",
        type=env_count,
        metavar="N",
        help="the number of envs for evaluation (default: one for each episode, up to 10)",
    )
    add("--eval-env-kwargs", help="override these entries of env_kwargs in the evaluation envs", **_PAIRS)
    add(
        "--max-episode-steps",
        type=positive_number,
        metavar="N",
        help="truncate evaluation episodes after N steps (default: 10,000, or the env's time limit if that is longer)",
    )
    add_side_arguments(group)


def _add_logging_arguments(parser: argparse.ArgumentParser) -> None:
    add = section(parser, "logging").add_argument
    add(
        "-f",
        "--log-folder",
        type=Path,
        default=Path("logs"),
        metavar="DIR",
        help="the folder under which the results are written (default: %(default)s)",
    )
    add(
        "--verbose",
        type=int,
        default=1,
        metavar="LEVEL",
        help="0 is quiet, 1 prints logs, and 2 also prints the traceback of an error (default: %(default)s)",
    )
    add("-P", "--progress", action="store_true", help="show a progress bar")


def add_side_arguments(group: "argparse._ActionsContainer") -> None:
    """Add ``--score`` and ``--opponent``, which say whose return counts in a multi-agent env, and against whom."""
    group.add_argument(
        "--score",
        metavar="NAME",
        help="in a multi-agent env, the agent or group whose return is the score (default: the config's score, or else the "
        "env's return)",
    )
    group.add_argument(
        "--opponent",
        metavar="WHO",
        help="who plays the agents outside --score: random, a model's zip, a function's dotted path, or none. Without a "
        "score, the model takes each side in turn (default: the config's opponent)",
    )


def sides_from(args: argparse.Namespace) -> dict[str, str]:
    """The config overrides from ``--score`` and ``--opponent``."""
    return {key: getattr(args, key) for key in ("score", "opponent") if getattr(args, key, None) is not None}


def add_study_arguments(group: "argparse._ActionsContainer") -> None:
    """Add the flags that identify an Optuna study."""
    group.add_argument("--study-name", metavar="NAME", help="the name of the Optuna study (default: the env's id)")
    group.add_argument(
        "--storage",
        metavar="URL",
        help="where the study is stored: a database URL, an SQLite file, or an Optuna journal that ends in .log (default: "
        "study.db in the study's folder)",
    )


def settings_from(args: argparse.Namespace) -> "RunSettings":
    """The settings of a new run, with a random seed if none was given."""
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.run_folder import RunSettings

    if args.seed >= 2**32:
        raise InputError(f"--seed must be below {2**32}, not {args.seed}.")
    parse_assignments(args.eval_env_kwargs)  # Only to report a mistake early: the settings keep the text.
    settings = RunSettings(**{each.name: getattr(args, each.name) for each in fields(RunSettings) if each.name in args})
    check_env_workers(settings)
    seed = args.seed if args.seed >= 0 else secrets.randbelow(2**31)
    return replace(settings, algo=args.algo or "ppo", seed=seed, independent_seed=True)


def job_count(args: argparse.Namespace) -> int:
    """The number of parallel jobs that ``--n-jobs`` asks for."""
    if args.n_jobs == 0 or args.n_jobs < -1:
        raise InputError(f"--n-jobs must be at least 1, or -1 for every core, not {args.n_jobs}.")
    return usable_cores() if args.n_jobs == -1 else args.n_jobs


def check_env_workers(settings: "RunSettings") -> None:
    """Refuse ``--env-workers`` together with a ``--vec-env`` other than ``dummy``."""
    if settings.vec_env != "dummy" and settings.env_workers not in (None, "auto", 1):
        raise InputError(f"--env-workers and --vec-env {settings.vec_env} both say where the envs run. Leave out one of them.")


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    """The config values that the flags override."""
    from sb3_ext.zoo.config import parse_assignments

    overrides = parse_assignments(args.hyperparams) | sides_from(args)
    if args.n_timesteps != -1:
        overrides["n_timesteps"] = args.n_timesteps
    if args.env_kwargs:
        overrides["env_kwargs"] = parse_assignments(args.env_kwargs)
    if args.pool:
        if "partners" in overrides:
            raise InputError("--pool and -params partners both say who the partners are. Leave out one of them.")
        pools: dict[str, list[str]] = {}
        for agent, *sources in args.pool:
            pools.setdefault(agent, []).extend(_pool_members(agent, sources))
        overrides["partners"] = pools
    return overrides


def _pool_members(agent: str, sources: list[str]) -> list[str]:
    from sb3_ext.zoo.population import population_of

    if not sources or os.sep in agent:
        raise InputError("--pool takes an agent's name and then runs or zips, as in --pool human logs/dual_ppo/*")
    return [str(path) for path in population_of([*map(Path, sources)])]


def check_writable(flag: str, path: Path | str | None, is_folder: bool = False) -> None:
    """Refuse an output path that cannot be written, before any work is done."""
    if not path:
        return
    path = Path(path)
    if not is_folder and path.is_dir():
        raise InputError(f"{flag} {path} is a folder. Pass the name of a file in it.")
    parents = list(path.absolute().parents)
    candidates = [path, *parents] if is_folder else parents
    folder = next(each for each in candidates if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {flag} {path}, since {folder} is no folder that you may write to. Choose another.")


def add_output_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    """Add a required ``-o``, and ``--overwrite``."""
    add = section(parser, "output").add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help=output_help)
    add("--overwrite", action="store_true", help="replace the output file if it exists")


def check_output_arguments(args: argparse.Namespace) -> None:
    """Refuse an ``-o`` that cannot be written, or that exists without ``--overwrite``."""
    check_writable("-o", args.output)
    if args.output.exists() and not args.overwrite:
        raise InputError(f"{args.output} exists. Choose another name, or pass --overwrite.")
