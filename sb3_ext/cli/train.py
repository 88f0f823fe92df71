"""Train an algorithm on an env, into a new run folder, or resume a run."""

import argparse
import os
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.base.errors import InputError, as_input_errors
from sb3_ext.cli.arguments import (
    add_run_arguments,
    add_study_arguments,
    overrides_from,
    positive_number,
    settings_from,
    whole_number,
)

if TYPE_CHECKING:
    from sb3_ext.zoo.config import Config
    from sb3_ext.zoo.run_folder import RunFolder, RunSettings

_MACHINE_SETTINGS = ("device", "num_threads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """RL Zoo's flags. As there, -1 means the default."""
    add = parser.add_argument
    add_run_arguments(parser, steps_help="replaces the config's n_timesteps; with -i, the additional steps")
    add("--resume", type=Path, metavar="RUN", help="continue a run to its original total, in its own folder")
    add("-i", "--trained-agent", type=_absolute, metavar="ZIP", help="start a new run from a saved model")
    add("--trial-id", type=whole_number, metavar="N", help="train the config of a study's trial")
    add_study_arguments(parser)
    add("-uuid", "--uuid", action="store_true", help="end the folder's name with a UUID")
    add("-tb", "--tensorboard-log", metavar="DIR", help="log to TensorBoard")
    add("--log-interval", type=whole_number, default=-1, metavar="N", help="as in the algorithm's learn(); -2 logs nothing")
    steps: dict[str, Any] = {"type": whole_number, "metavar": "STEPS"}
    add(
        "--eval-freq",
        help="-1 turns evaluation off (default: every twentieth of the run, 25,000 steps apart or more)",
        **steps,
    )
    add("--eval-episodes", type=positive_number, default=5, metavar="N", help="default: %(default)s")
    add("--save-freq", help="-1 saves only on a signal and at the end (default: every minute)", **steps)
    add("--keep-checkpoints", type=whole_number, metavar="K", help="-1 keeps all (default: 3, or all with --save-freq)")
    add("--deterministic-torch", action="store_true", help="needed for exact resume on CUDA, at some cost in speed")
    add("--save-replay-buffer", action="store_true", help="write replay_buffer.pkl beside the final model, for -i")
    add("--track", action="store_true", help="log to Weights & Biases")
    add("--wandb-project-name", default="sb3", metavar="NAME", help="default: %(default)s")
    add("--wandb-entity", metavar="NAME")
    add("--wandb-group", metavar="NAME")
    add("-tags", "--wandb-tags", nargs="+", action="extend", default=[], metavar="TAG")


def _absolute(path: str) -> str | None:
    return os.path.abspath(path) if path else None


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
        _, stop_signal = train(folder, config, is_new=args.resume is None, verbose=args.verbose, progress=args.progress)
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
        if folder.path.exists():
            error.add_note(how_to_resume)
        raise
    if stop_signal is not None:
        print(f"Interrupted by {stop_signal.name}, and saved. {how_to_resume}", file=sys.stderr)
        return 128 + stop_signal
    print(f"Saved {folder.model}")
    return 0


def _new_run(args: argparse.Namespace) -> tuple["RunFolder", "Config"]:
    from sb3_ext.zoo.run_folder import RunFolder

    settings = settings_from(args)
    config = _config(args, settings, None)
    return RunFolder.create(args.log_folder, settings, config.written, args.command_line), config


def _config(args: argparse.Namespace, settings: "RunSettings", default_path: Path | None) -> "Config":
    from sb3_ext.zoo.building import config_for, prepare
    from sb3_ext.zoo.config import config_from, config_path

    if args.trial_id is None:
        if args.storage or args.study_name:
            raise InputError("--storage and --study-name name a study. Add --trial-id N to train one of its trials.")
        return config_for(settings, config_path(args.conf_file or default_path, settings.algo), overrides_from(args))
    from sb3_ext.zoo.tuning.storage import StudyPlace
    from sb3_ext.zoo.tuning.study import trial_config

    if args.conf_file:
        raise InputError("A trial has a complete config. Leave out -conf, or --trial-id.")
    algorithm = prepare(settings)
    written = trial_config(StudyPlace.of(args.log_folder, settings, args.study_name, args.storage), args.trial_id, settings)
    return config_from(written | overrides_from(args), algorithm, f"trial {args.trial_id}")


def _earlier_run(args: argparse.Namespace) -> tuple["RunFolder", "Config"]:
    """The run to resume. Other flags may repeat how it was started, but only the machine's settings may differ."""
    from sb3_ext.common.versions import differences
    from sb3_ext.zoo.building import config_for
    from sb3_ext.zoo.run_folder import RunFolder

    parser = argparse.ArgumentParser()
    add_arguments(parser)
    folder = RunFolder.open(args.resume)
    if folder.zoo_arguments is not None:
        raise InputError(f"RL Zoo wrote {folder.path}, without the state that resuming needs. Train its model on with -i.")
    saved = asdict(folder.settings)
    given = {name: getattr(args, name) for name in saved if getattr(args, name) != parser.get_default(name)}
    folder.settings = replace(folder.settings, **{name: given.pop(name) for name in _MACHINE_SETTINGS if name in given})
    changes = differences(saved, saved | given)
    config = config_for(folder.settings, folder.config)
    if not changes:
        changes = differences(config.written, _config(args, folder.settings, folder.config).written)
    if changes:
        raise InputError(
            f"A run resumes as it was started, but {'; '.join(changes)}. Pass --resume alone, or start a new run."
        )
    return folder, config
