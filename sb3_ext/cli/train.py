"""Train an algorithm on an env, into a new run folder, or resume a run."""

import argparse
import secrets
import shlex
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.base.algorithms import ALGORITHMS
from sb3_ext.base.errors import InputError, as_input_errors
from sb3_ext.cli.arguments import positive_number, whole_number

if TYPE_CHECKING:
    from sb3_ext.zoo.config import Config
    from sb3_ext.zoo.run_folder import RunFolder

_MACHINE_SETTINGS = ("device", "num_threads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's flags. As there, -1 means the default."""
    add = parser.add_argument
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY:VALUE"}
    add("--algo", type=str.lower, help=f"one of {', '.join(ALGORITHMS)} (default: ppo)")
    add("--resume", type=Path, metavar="RUN", help="continue a run to its original total, in its own folder")
    add("--env", help="a Gymnasium id, mpe2/<module> or mamujoco/<Scenario>-<split>")
    add("-n", "--n-timesteps", type=whole_number, default=-1, metavar="N", help="replaces the config's n_timesteps")
    add("-f", "--log-folder", type=Path, default=Path("logs"), metavar="DIR", help="default: %(default)s")
    add("--seed", type=whole_number, default=-1, help="default: a random one, which is printed and saved")
    add("-conf", "--conf-file", type=Path, metavar="FILE", help="a YAML config (default: the shipped one)")
    add("-params", "--hyperparams", help="replace values of the config", **pairs)
    add("--env-kwargs", help="replace the config's env_kwargs", **pairs)
    add("--gym-packages", nargs="+", action="extend", default=[], metavar="MODULE", help="import these to register envs")
    add("--vec-env", choices=("dummy", "subproc"), default="dummy", help="run the envs in this process, or one in each")
    add("--stock", action="store_true", help="use SB3's own class where we have one of the same name")
    add("--device", default="auto", help="a torch device (default: %(default)s)")
    add("--num-threads", type=whole_number, default=-1, metavar="N", help="torch's threads")
    add("-tb", "--tensorboard-log", metavar="DIR", help="log to TensorBoard")
    add("--log-interval", type=whole_number, default=-1, metavar="N", help="as in the algorithm's learn()")
    steps: dict[str, Any] = {"type": whole_number, "metavar": "STEPS"}
    add(
        "--eval-freq",
        help="-1 turns evaluation off (default: every twentieth of the run, 25,000 steps apart or more)",
        **steps,
    )
    add("--eval-episodes", type=positive_number, default=5, metavar="N", help="default: %(default)s")
    add("--n-eval-envs", type=positive_number, metavar="N", help="default: one for each episode, up to 10")
    add("--save-freq", help="-1 saves only on a signal and at the end (default: every minute)", **steps)
    add("--keep-checkpoints", type=whole_number, metavar="K", help="-1 keeps all (default: 3, or all with --save-freq)")
    add("--deterministic-torch", action="store_true", help="needed for exact resume on CUDA, at some cost in speed")
    add("--verbose", type=int, default=1, help="0 is quiet, 1 prints logs, and 2 adds tracebacks (default: %(default)s)")
    add("-P", "--progress", action="store_true", help="show a progress bar")


def run(args: argparse.Namespace) -> int:
    """Check everything, then train. Whenever the run stops early, say how to resume it."""
    if args.resume is None and args.env is None:
        raise InputError("Pass --env to start a run, or --resume RUN to continue one.")
    from sb3_ext.envs.watched_vec_env import WorkerError
    from sb3_ext.zoo.training import train

    with as_input_errors():
        folder, config = _new_run(args) if args.resume is None else _earlier_run(args)
    if args.resume is not None and folder.is_finished():
        print(f"{folder.path} has finished already. Its model is {folder.model}")
        return 0
    path = str(folder.path.absolute() if str(folder.path).startswith("-") else folder.path)
    how_to_resume = f"Resume with: {shlex.join(['sb3-ext', 'train', '--resume', path])}"
    try:
        stop_signal = train(folder, config, is_new=args.resume is None, verbose=args.verbose, progress=args.progress)
    except KeyboardInterrupt:
        print(f"Interrupted. {how_to_resume}", file=sys.stderr)
        raise
    except WorkerError as error:
        print(f"sb3-ext: error: {error}\n{how_to_resume}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"sb3-ext: error: {error}. {how_to_resume}", file=sys.stderr)
        return 1
    except Exception as error:
        error.add_note(how_to_resume)
        raise
    if stop_signal is not None:
        print(f"Interrupted by {stop_signal.name}, and saved. {how_to_resume}", file=sys.stderr)
        return 128 + stop_signal
    print(f"Saved {folder.model}")
    return 0


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    from sb3_ext.zoo.config import parse_assignments

    overrides = parse_assignments(args.hyperparams)
    if args.n_timesteps != -1:
        overrides["n_timesteps"] = args.n_timesteps
    if args.env_kwargs:
        overrides["env_kwargs"] = parse_assignments(args.env_kwargs)
    return overrides


def _new_run(args: argparse.Namespace) -> tuple["RunFolder", "Config"]:
    from sb3_ext.zoo.building import config_for
    from sb3_ext.zoo.config import shipped_config
    from sb3_ext.zoo.run_folder import RunFolder, RunSettings

    args.algo = args.algo or "ppo"
    if args.seed < 0:
        args.seed = secrets.randbelow(2**31)
    settings = RunSettings(**{field.name: getattr(args, field.name) for field in fields(RunSettings)})
    config = config_for(settings, args.conf_file or shipped_config(args.algo), _overrides(args))
    return RunFolder.create(args.log_folder, settings, config.written, args.command_line), config


def _earlier_run(args: argparse.Namespace) -> tuple["RunFolder", "Config"]:
    """The run to resume. Other flags may repeat how it was started, but only the machine's settings may differ."""
    from sb3_ext.common.versions import differences
    from sb3_ext.zoo.building import config_for
    from sb3_ext.zoo.run_folder import RunFolder

    parser = argparse.ArgumentParser()
    add_arguments(parser)
    folder = RunFolder.open(args.resume)
    saved = asdict(folder.settings)
    given = {name: getattr(args, name) for name in saved if getattr(args, name) != parser.get_default(name)}
    folder.settings = replace(folder.settings, **{name: given.pop(name) for name in _MACHINE_SETTINGS if name in given})
    changes = differences(saved, saved | given)
    config = config_for(folder.settings, folder.config)
    if not changes:
        changes = differences(
            config.written, config_for(folder.settings, args.conf_file or folder.config, _overrides(args)).written
        )
    if changes:
        raise InputError(
            f"A run resumes as it was started, but {'; '.join(changes)}. Pass --resume alone, or start a new run."
        )
    return folder, config
