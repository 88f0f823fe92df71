"""Several runs of one ``train`` command. All their folders are made first, so that ``--resume`` finds every one."""

import argparse
import os
import shlex
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from sb3_ext.cli.arguments import job_count, trust_of
from sb3_ext.cli.console import output_into
from sb3_ext.cli.runs import print_runs
from sb3_ext.cli.train_arguments import GRID_FLAGS, arguments_to_resume, values_of
from sb3_ext.cli.train_folder import check_new_run
from sb3_ext.cli.train_one import path_as_argument, train_one
from sb3_ext.cli.train_progress import RunsProgress
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.persistence.run_lock import FolderInUseError
from sb3_ext.system.pool import Message, Pool, start_importing
from sb3_ext.system.signals import collected_signals
from sb3_ext.zoo import run_state
from sb3_ext.zoo.run_folder import TRIAL_COMMAND, RunFolder, RunSettings
from sb3_ext.zoo.run_search import find_runs
from sb3_ext.zoo.run_summary import summarize
from sb3_ext.zoo.run_trust import check_may_write

_POLL_SECONDS = 0.5

Job = tuple[RunFolder, argparse.Namespace]
"""A run, and the flags that resume it. A run without a checkpoint starts from its seed."""


def start_several(args: argparse.Namespace, runs: list[argparse.Namespace]) -> int:
    """Train new runs. Every config is checked before any folder is created."""
    _start_importing()
    from sb3_ext.zoo.config_origin import announce_origin  # Imports torch, in parallel with the jobs' own import.

    n_jobs = min(job_count(args), len(runs))
    with as_input_errors():
        checked = [check_new_run(run) for run in runs]
        variants = {(settings.algo, settings.env): config for settings, config in checked}
        for (algo, env), config in variants.items():
            announce_origin(config, algo, env)
        folders = [
            RunFolder.create(run.log_folder, replace(settings, n_jobs=n_jobs), config.written, _with_seed(run, settings))
            for run, (settings, config) in zip(runs, checked, strict=True)
        ]
    jobs = [(folder, arguments_to_resume(folder.path, n_jobs, args.verbose)) for folder in folders]
    if args.safe:  # Safe mode allows only what the command line names, so the jobs need those flags too.
        allowed = {name: getattr(args, name) for name in ("safe", "gym_packages", "env_python", "track", "tensorboard_log")}
        for _, job_args in jobs:
            vars(job_args).update(allowed)
    return _train(jobs, n_jobs, args, args.log_folder)


def _with_seed(run: argparse.Namespace, settings: RunSettings) -> str:
    """The run's own command, with ``--seed`` added if the seed was drawn at random."""
    return run.command_line if run.seed == settings.seed else f"{run.command_line} --seed {settings.seed}"


def resume_several(args: argparse.Namespace) -> int:
    """Continue the unfinished runs below ``--resume`` that match ``--algo``, ``--env``, ``--seed`` and ``--label``."""
    folders = [folder for folder in find_runs([args.resume]) if _is_chosen(folder, args)]
    if not folders:
        listing = shlex.join(["sb3-ext", "runs", path_as_argument(args.resume)])
        raise InputError(f"No run in {args.resume} has that --algo, --env, --seed and --label. `{listing}` lists them.")
    unfinished = [folder for folder in folders if _can_resume(folder)]
    if not unfinished:
        print_runs([summarize(folder) for folder in folders])
        print("There is nothing to resume.")
        return 0
    for folder in unfinished:  # Before anything is written there.
        check_may_write(folder, args.tensorboard_log)
    _start_importing()
    n_jobs = min(job_count(args), len(unfinished))
    common = vars(args) | {"n_jobs": n_jobs, "progress": False, "label": None, "algo": None, "env": None, "seed": -1}
    jobs = [(folder, argparse.Namespace(**common | {"resume": folder.path})) for folder in unfinished]
    return _train(jobs, n_jobs, args, args.resume)


def _is_chosen(folder: RunFolder, args: argparse.Namespace) -> bool:
    chosen = {name: values_of(args, name) for name in GRID_FLAGS} | {"label": [args.label]}
    return all(values in ([None], [-1]) or getattr(folder.settings, name) in values for name, values in chosen.items())


def _can_resume(folder: RunFolder) -> bool:
    """Whether this command may resume the run. An unfinished run that it must skip gets a warning."""
    state = run_state.state_of(folder)
    if state == "finished":
        return False
    if state == "running":
        reason = "another process is training it"
    elif folder.zoo_arguments is not None:
        reason = "RL Zoo wrote it, without the state that resuming needs"
    elif folder.job_mark.exists() or folder.settings.vec_env == "remote":
        reason = "torchrun started it. Resume it under torchrun"
    elif folder.command.exists() and folder.command.read_bytes().strip() == TRIAL_COMMAND.encode():
        reason = "it is a trial of a study, which may have pruned it. To train it on, name it alone"
    else:
        return True
    warnings.warn(f"{folder.path} is skipped, since {reason}.", stacklevel=1)
    return False


def _start_importing() -> None:
    # Each job keeps as many torch threads as it would have alone, since their number changes the rounding.
    # Idle threads must therefore sleep, or they would take the other jobs' cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    start_importing([__name__, "sb3_ext.zoo.training"])


def _train_in_job(job: Job, _: Callable[[object], object]) -> int | None:
    """Train one run. Return its exit status, or ``None`` if another process is already training it."""
    folder, args = job
    with output_into(folder.output), trust_of(args):
        try:
            return train_one(args)
        except FolderInUseError:
            return None


def _train(jobs: list[Job], n_jobs: int, args: argparse.Namespace, root: Path) -> int:
    folders = [folder for folder, _ in jobs]
    command = shlex.join(["sb3-ext", "train", "--resume", path_as_argument(root), "--n-jobs", str(n_jobs)])
    try:
        with ExitStack() as stack:
            for folder in folders:
                run_state.enqueue(folder)
                stack.callback(run_state.dequeue, folder)
            signals = stack.enter_context(collected_signals())
            pool = stack.enter_context(closing(Pool(n_jobs, _train_in_job, reuses_workers=False)))
            progress = stack.enter_context(closing(RunsProgress(folders, n_jobs, args.verbose, args.progress)))
            n_failed = _feed(pool, deque(jobs), progress, signals, is_new=args.resume is None)
    except KeyboardInterrupt:
        print(f"Interrupted. Resume with: {command}", file=sys.stderr)
        raise
    print_runs([summarize(folder) for folder in folders])
    if signals:
        print(f"Interrupted by {signals[0].name}, and saved. Resume with: {command}", file=sys.stderr)
        return 128 + signals[0]
    if n_failed:
        print(f"sb3-ext: error: {n_failed} of {len(jobs)} runs did not finish. Resume with: {command}", file=sys.stderr)
    return 1 if n_failed else 0


def _feed(pool: Pool, waiting: deque[Job], progress: RunsProgress, signals: list[signal.Signals], is_new: bool) -> int:
    """Submit jobs until all runs have ended or a signal has stopped them. Return how many ended without finishing."""
    n_failed = 0
    while pool.keys or (waiting and not signals):
        while waiting and pool.has_room and not signals:
            job = waiting.popleft()
            pool.submit(job[0], job)
            progress.show_start(job[0])
        if signals:
            progress.show_stop(signals[0])
            pool.ask_to_stop()  # Repeated, since a run that is still being built ignores the request.
        for message in pool.messages(_POLL_SECONDS):
            reason = _why_unfinished(message, is_new)
            n_failed += reason is not None
            run_state.dequeue(message.key)
            progress.show_end(message.key, reason)
        progress.refresh()
    return n_failed


def _why_unfinished(message: Message, is_new: bool) -> str | None:
    """Why a run has not finished, in one line. A failure that the run could not record is recorded here."""
    folder, kind, content = message
    if kind == "result" and content is None:
        return "was left to another process, which is training it"
    if kind == "result" and content == 0:
        return None
    if kind == "result" and content > 128:
        return "was interrupted"
    if kind == "mistake" and not is_new:  # The mistake may be in this command's flags, and not in the run.
        return f"was refused: {content}"
    if kind == "death":
        run_state.record_failure(folder, f"{content}. That is a signal if it is negative, such as -9 when memory ran out")
    elif kind != "result" and not folder.failure.exists():
        run_state.record_failure(folder, f"{content.splitlines()[-1]}\n\n{content}")
    return f"failed: {run_state.failure_of(folder) or f'see {folder.output}'}"
