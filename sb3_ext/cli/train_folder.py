"""Which run a ``train`` command means: a new one, one to resume, or the one that a restarted job began."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import check_env_workers, check_writable, overrides_from, settings_from
from sb3_ext.cli.train_arguments import add_arguments
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.distributed.gpus import spread_device
from sb3_ext.distributed.ranks import Ranks, joined_ranks

if TYPE_CHECKING:
    from sb3_ext.zoo.config import Config
    from sb3_ext.zoo.run_folder import RunFolder, RunSettings


def open_or_create_run(args: argparse.Namespace) -> tuple["RunFolder", "Config | None", bool]:
    """Open the run that ``--resume`` names, or create a new one.

    :return: The run's folder, its config or ``None`` if it has finished, and whether the folder is new.
    """
    from sb3_ext.zoo.config_origin import announce_origin
    from sb3_ext.zoo.run_folder import RunFolder

    with as_input_errors():
        if args.resume is not None:
            folder, config = _run_to_resume(args)
            return folder, None if folder.is_finished() else config, False
        settings, config = check_new_run(args)
        announce_origin(config, settings.algo, settings.env)
        return RunFolder.create(args.log_folder, settings, config.written, args.command_line), config, True


def check_new_run(args: argparse.Namespace) -> tuple["RunSettings", "Config"]:
    """Validate the flags of a new run, and return its settings and config. Nothing is written yet."""
    from sb3_ext.zoo.trained_agent import check_model_exists

    if args.trained_agent:
        check_model_exists(Path(args.trained_agent))
    elif args.restart_schedules:
        raise InputError("--restart-schedules is for a run that starts from a model. Pass that as -i, or leave the flag out.")
    check_writable("-f", args.log_folder, is_folder=True)
    check_writable("-tb", args.tensorboard_log, is_folder=True)
    settings = settings_from(args)
    return settings, _config(args, settings, None)


def run_under_torchrun(args: argparse.Namespace) -> tuple["RunFolder", "Config | None", bool, Ranks | None]:
    """``open_or_create_run`` under torchrun. It also returns the ranks, if the run is data-parallel.

    A job that torchrun has restarted finds its earlier folder. With ``--vec-env remote``, only rank 0 returns: the other
    ranks serve its envs, and then exit.
    """
    from sb3_ext.envs.vec.remote import serve_envs
    from sb3_ext.zoo import job
    from sb3_ext.zoo.building import prepare
    from sb3_ext.zoo.config import config_from
    from sb3_ext.zoo.run_folder import MACHINE_SETTINGS

    ranks = joined_ranks()
    names = job.job_names(ranks)
    if ranks is None:
        return *_run_on_leader(args, names), None
    with ranks.failing_together(), as_input_errors():
        description = {"--resume": args.resume}
        if args.resume is None:
            settings = settings_from(args)
            job.check_can_share(settings)
            description |= job.describe_command(replace(settings, seed=args.seed), _config(args, settings, None).written)
    ranks.check_alike(description)
    with ranks.failing_together():
        if ranks.is_leader:
            folder, config, is_new = _run_on_leader(args, names)
            job.check_can_share(folder.settings)
    folder, written, is_new = ranks.broadcast((folder, config and config.written, is_new) if ranks.is_leader else None)
    if not ranks.is_leader:
        if args.resume is None:
            folder.settings = replace(folder.settings, **{name: getattr(args, name) for name in MACHINE_SETTINGS})
        config = written and config_from(written, prepare(folder.settings), "rank 0's config")
    if folder.settings.vec_env == "remote":
        serve_envs()
        return folder, config, is_new, None
    folder.settings = replace(folder.settings, device=spread_device(ranks, folder.settings.device))
    return folder, config, is_new, ranks


def _run_on_leader(args: argparse.Namespace, names: set[str]) -> tuple["RunFolder", "Config | None", bool]:
    from sb3_ext.zoo import job

    if args.resume is None and (path := job.run_of_job(args.log_folder, settings_from(args), args.command_line, names)):
        args = argparse.Namespace(**{**vars(args), "resume": path})
    folder, config, is_new = open_or_create_run(args)
    if config is not None:
        job.mark(folder, args.command_line, names)
    return folder, config, is_new


def _config(args: argparse.Namespace, settings: "RunSettings", default_path: Path | None) -> "Config":
    from sb3_ext.zoo.building import config_for, prepare
    from sb3_ext.zoo.config import config_from

    if args.trial_id is None:
        if args.storage or args.study_name:
            raise InputError("--storage and --study-name name a study. Add --trial-id N to train one of its trials.")
        return config_for(settings, args.conf_file or default_path, overrides_from(args))
    from sb3_ext.zoo.tuning.storage import StudyPlace
    from sb3_ext.zoo.tuning.study import trial_config

    if args.conf_file:
        raise InputError("A trial has a complete config. Leave out -conf, or --trial-id.")
    algorithm = prepare(settings)
    written = trial_config(StudyPlace.of(args.log_folder, settings, args.study_name, args.storage), args.trial_id, settings)
    return config_from(written | overrides_from(args), algorithm, f"trial {args.trial_id}")


def _run_to_resume(args: argparse.Namespace) -> tuple["RunFolder", "Config"]:
    """Open the run of ``--resume``. Other flags may repeat how it was started, but only ``MACHINE_SETTINGS`` may differ."""
    from sb3_ext.core.versions import differences
    from sb3_ext.zoo.building import config_for
    from sb3_ext.zoo.run_folder import MACHINE_SETTINGS, RunFolder
    from sb3_ext.zoo.run_trust import check_may_write

    parser = argparse.ArgumentParser()
    add_arguments(parser)
    folder = RunFolder.open(args.resume)
    check_may_write(folder, args.tensorboard_log)
    if folder.zoo_arguments is not None:
        raise InputError(f"RL Zoo wrote {folder.path}, without the state that resuming needs. Train its model on with -i.")
    folder.settings = replace(folder.settings, n_jobs=args.n_jobs)  # The saved number counted jobs that have ended.
    saved = asdict(folder.settings)
    given = {name: getattr(args, name) for name in saved if name in args and getattr(args, name) != parser.get_default(name)}
    folder.settings = replace(folder.settings, **{name: given.pop(name) for name in MACHINE_SETTINGS if name in given})
    changes = differences(saved, saved | given)
    config = config_for(folder.settings, folder.config)
    if not changes:
        changes = differences(config.written, _config(args, folder.settings, folder.config).written)
    check_env_workers(folder.settings)
    if changes:
        raise InputError(
            f"A run resumes as it was started, but {'; '.join(changes)}. Pass --resume alone, or start a new run."
        )
    return folder, config
