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
    """A seed that every generator takes."""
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
    """Absolute, since a run remembers it. A link stays a link, or a venv's Python would lose its packages."""
    found = shutil.which(os.path.expanduser(text))
    return text if found is None else os.path.abspath(found)


def add_common_arguments(parser: argparse.ArgumentParser, env_kwargs_help: str, nargs: str | None = None) -> None:
    """``--algo``, and the flags of the env. ``nargs`` is that of ``--algo`` and ``--env``."""
    add = parser.add_argument
    add("--algo", type=str.lower, nargs=nargs, help=f"of {', '.join(algorithm_names())} (default: ppo)")
    add_env_arguments(parser, env_kwargs_help, nargs)


def add_env_arguments(parser: argparse.ArgumentParser, env_kwargs_help: str, nargs: str | None = None) -> None:
    """The flags of every command that builds an env."""
    add = parser.add_argument
    add("--env", nargs=nargs, help="a Gymnasium id, pettingzoo/<module>, mpe2/<module> or mamujoco/<Scenario>-<split>")
    add("--env-kwargs", help=env_kwargs_help, **_PAIRS)
    add("--env-python", type=_interpreter, metavar="PYTHON", help="run the simulators under this interpreter")
    add_packages_argument(parser)
    add("--device", default="auto", help="a torch device (default: %(default)s)")
    add(
        "--num-threads",
        type=_or_auto(whole_number),
        default=-1,
        metavar="N",
        help="the threads of the kernels and of torch, or auto (default: auto, up to OMP_NUM_THREADS)",
    )
    add(
        "--env-workers",
        type=_or_auto(env_count),
        metavar="N",
        help="the processes that step the envs, this one included, or auto (default: in training, auto unless the run has "
        "code of your own)",
    )
    add(
        "--max-episode-steps",
        type=positive_number,
        metavar="N",
        help="cut off an episode that is played or evaluated (default: 10,000, or the env's longer time limit)",
    )


def add_safe_argument(parser: argparse.ArgumentParser) -> None:
    """The flag of the commands that open a model, and have ``add_env_arguments``."""
    description = "run no code from a model's files, and import only what --gym-packages names"
    parser.add_argument("--safe", action="store_true", help=description)


def trust_of(args: argparse.Namespace) -> AbstractContextManager[None]:
    """Safe mode, if the command has ``--safe``. What the user has typed is trusted."""
    if not getattr(args, "safe", False):
        return nullcontext()
    envs = args.env if isinstance(args.env, list) else [args.env]
    typed = [*args.gym_packages, *envs, args.env_python, "--track" if getattr(args, "track", False) else None]
    return safe_mode(True, filter(None, typed))


def add_packages_argument(parser: argparse.ArgumentParser) -> None:
    """The flag that imports the user's modules."""
    description = "import these to register envs and algorithms"
    parser.add_argument("--gym-packages", nargs="+", action="extend", default=[], metavar="MODULE", help=description)


def add_run_arguments(parser: argparse.ArgumentParser, steps_help: str, is_train: bool = False) -> None:
    """The flags that ``train`` and ``tune`` share. As in RL Zoo, -1 means the default."""
    nargs = "+" if is_train else None
    add_common_arguments(parser, "replace the config's env_kwargs", nargs)
    add = parser.add_argument
    add("-n", "--n-timesteps", type=whole_number, default=-1, metavar="N", help=steps_help)
    add("-f", "--log-folder", type=Path, default=Path("logs"), metavar="DIR", help="default: %(default)s")
    add("--seed", type=whole_number, nargs=nargs, default=-1, help="default: a random one, which is saved")
    add("--n-jobs", type=whole_number, default=1, metavar="N", help="trainings at once; -1 is one a core (default: 1)")
    add("-conf", "--conf-file", type=Path, metavar="FILE", help="a YAML config (default: the shipped one)")
    add("-params", "--hyperparams", help="replace values of the config", **_PAIRS)
    add(
        "--vec-env",
        choices=("dummy", "subproc", "vector", "remote") if is_train else ("dummy", "subproc", "vector"),
        default="dummy",
        help="run the envs in this process, or in one each, or as the id's own vector env"
        + ", or on torchrun's other ranks" * is_train,
    )
    add("--stock", action="store_true", help="use SB3's own class where we have one of the same name")
    add("--eval-env-kwargs", help="change env_kwargs for evaluation", **_PAIRS)
    add(
        "--pool",
        nargs="+",
        action="append",
        metavar=("AGENT", "RUN"),
        help="have this agent played by these zips, and by an early, a middle and the final model of these runs",
    )
    add_side_arguments(parser)
    add("--n-eval-envs", type=env_count, metavar="N", help="default: one for each episode, up to 10")
    add("--verbose", type=int, default=1, help="0 is quiet, 1 prints logs, and 2 adds tracebacks (default: %(default)s)")
    add("-P", "--progress", action="store_true", help="show a progress bar")


def add_side_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that say whose return counts, and against whom."""
    add = parser.add_argument
    add("--score", metavar="NAME", help="the agent or group whose return counts (default: the config's, or the env's return)")
    add(
        "--opponent",
        metavar="WHO",
        help="plays the other agents when evaluating: random, a zip, a function's dotted path or none (default: the config's)",
    )


def sides_from(args: argparse.Namespace) -> dict[str, str]:
    """What those flags replace in a config."""
    return {key: getattr(args, key) for key in ("score", "opponent") if getattr(args, key, None) is not None}


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that name a study."""
    parser.add_argument("--study-name", metavar="NAME", help="default: the env's id")
    parser.add_argument(
        "--storage", metavar="URL", help="a database, or a .log journal (default: SQLite in the study's folder)"
    )


def settings_from(args: argparse.Namespace) -> "RunSettings":
    """What the flags say about a new run."""
    from sb3_ext.zoo.config import parse_assignments
    from sb3_ext.zoo.run_folder import RunSettings

    if args.seed >= 2**32:
        raise InputError(f"--seed must be below {2**32}, not {args.seed}.")
    parse_assignments(args.eval_env_kwargs)
    settings = RunSettings(**{each.name: getattr(args, each.name) for each in fields(RunSettings) if each.name in args})
    check_env_workers(settings)
    seed = args.seed if args.seed >= 0 else secrets.randbelow(2**31)
    return replace(settings, algo=args.algo or "ppo", seed=seed, independent_seed=True)


def job_count(args: argparse.Namespace) -> int:
    """What ``--n-jobs`` says."""
    if args.n_jobs == 0 or args.n_jobs < -1:
        raise InputError(f"--n-jobs must be at least 1, or -1 for every core, not {args.n_jobs}.")
    return usable_cores() if args.n_jobs == -1 else args.n_jobs


def check_env_workers(settings: "RunSettings") -> None:
    """Refuse two flags that both say where the envs run."""
    if settings.vec_env != "dummy" and settings.env_workers not in (None, "auto", 1):
        raise InputError(f"--env-workers and --vec-env {settings.vec_env} both say where the envs run. Leave out one of them.")


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags replace in the config."""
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
    """Refuse a place for output before any work is done."""
    if not path:
        return
    path = Path(path)
    if not is_folder and path.is_dir():
        raise InputError(f"{flag} {path} is a folder. Pass the name of a file in it.")
    folder = next(each for each in [*[path] * is_folder, *path.absolute().parents] if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {flag} {path}, since {folder} is no folder that you may write to. Choose another.")
