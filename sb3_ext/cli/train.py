"""Train an algorithm on an env, into a new run folder, or resume a run."""

import argparse
import os
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.base.errors import InputError, RankError, WorkerError, as_input_errors
from sb3_ext.base.ranks import Ranks, is_launched, joined_ranks
from sb3_ext.cli.arguments import (
    add_run_arguments,
    add_study_arguments,
    check_writable,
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
    add_run_arguments(parser, steps_help="replaces the config's n_timesteps; with -i, the additional steps", has_ranks=True)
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
    from sb3_ext.zoo.training import train

    folder, config, is_new, ranks = _run_of_job(args) if is_launched() else (*_run_of(args), None)
    if ranks is not None and not ranks.is_leader:
        if config is None:
            return 0
        stop_signal = train(folder, config, is_new=is_new, verbose=0, progress=False, ranks=ranks)[1]
        return 0 if stop_signal is None else 128 + stop_signal
    if config is None:
        print(f"{folder.path} has finished already. Its model is {folder.model}")
        return 0
    try:
        _, stop_signal = train(folder, config, is_new=is_new, verbose=args.verbose, progress=args.progress, ranks=ranks)
    except KeyboardInterrupt:
        print(f"Interrupted. {_how_to_resume(folder, ranks)}", file=sys.stderr)
        raise
    except (WorkerError, RankError) as error:
        print(f"sb3-ext: error: {error}\n{_how_to_resume(folder, ranks)}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"sb3-ext: error: {error}. {_how_to_resume(folder, ranks)}", file=sys.stderr)
        return 1
    except Exception as error:
        if folder.path.exists():
            error.add_note(_how_to_resume(folder, ranks))
        raise
    if stop_signal is not None:
        print(f"Interrupted by {stop_signal.name}, and saved. {_how_to_resume(folder, ranks)}", file=sys.stderr)
        return 128 + stop_signal
    print(f"Saved {folder.model}")
    return 0


def _how_to_resume(folder: "RunFolder", ranks: Ranks | None) -> str:
    if not folder.path.exists():
        return "Training had not begun, so there is nothing to resume."
    path = str(folder.path.absolute() if str(folder.path).startswith("-") else folder.path)
    program = "torchrun ... -m sb3_ext" if ranks is not None or folder.settings.vec_env == "remote" else "sb3-ext"
    return f"Resume with: {program} {shlex.join(['train', '--resume', path])}"


def _run_of(args: argparse.Namespace) -> tuple["RunFolder", "Config | None", bool]:
    """The run's folder, its config unless it has finished, and whether it is new."""
    from sb3_ext.zoo.run_folder import RunFolder

    with as_input_errors():
        if args.resume is not None:
            folder, config = _earlier_run(args)
            return folder, None if folder.is_finished() else config, False
        check_writable("-f", args.log_folder, is_folder=True)
        check_writable("-tb", args.tensorboard_log, is_folder=True)
        settings = settings_from(args)
        config = _config(args, settings, None)
        return RunFolder.create(args.log_folder, settings, config.written, args.command_line), config, True


def _run_of_job(args: argparse.Namespace) -> tuple["RunFolder", "Config | None", bool, Ranks | None]:
    """The same under torchrun, with the ranks that train it. A restart finds its folder, and an observer never returns."""
    from sb3_ext.envs.remote import serve_envs
    from sb3_ext.zoo import job
    from sb3_ext.zoo.building import prepare
    from sb3_ext.zoo.config import config_from

    ranks = joined_ranks()
    names = job.job_names(ranks)
    if ranks is None:
        return *_leaders_run(args, names), None
    with ranks.failing_together(), as_input_errors():
        description = {"--resume": args.resume}
        if args.resume is None:
            job.check_can_share(settings := settings_from(args))
            description |= job.describe_command(replace(settings, seed=args.seed), _config(args, settings, None).written)
    ranks.check_alike(description)
    with ranks.failing_together():
        if ranks.is_leader:
            folder, config, is_new = _leaders_run(args, names)
            job.check_can_share(folder.settings)
    folder, written, is_new = ranks.leaders((folder, config and config.written, is_new) if ranks.is_leader else None)
    if not ranks.is_leader:
        folder.settings = replace(
            folder.settings, **{name: getattr(args, name) for name in _MACHINE_SETTINGS if args.resume is None}
        )
        config = written and config_from(written, prepare(folder.settings), "rank 0's config")
    if folder.settings.vec_env == "remote":
        serve_envs()
        return folder, config, is_new, None
    return folder, config, is_new, ranks


def _leaders_run(args: argparse.Namespace, names: set[str]) -> tuple["RunFolder", "Config | None", bool]:
    from sb3_ext.zoo import job

    if args.resume is None and (path := job.run_of_job(args.log_folder, settings_from(args), args.command_line, names)):
        args = argparse.Namespace(**{**vars(args), "resume": path})
    folder, config, is_new = _run_of(args)
    if config is not None:
        job.mark(folder, args.command_line, names)
    return folder, config, is_new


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
