"""Search for good hyperparameters with Optuna.

Each trial trains the config with sampled hyperparameters. The config's
search_space changes what is sampled, and values given with -params stay fixed.
At the end, the best trials and the starting config train again on unseen
seeds. The winner is written to logs/<algo>/study_<name>/best.yml. Repeat the
command to continue an interrupted study. RL Zoo's `train -optimize` also runs
this command.

examples:
  sb3-ext tune --algo ppo --env Pendulum-v1 -n 1e5 --n-jobs 2
  sb3-ext train --algo ppo --env Pendulum-v1 \\
      -conf logs/ppo/study_Pendulum-v1/best.yml
"""

import argparse
import math
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_ext.cli.arguments import (
    add_run_arguments,
    add_study_arguments,
    check_writable,
    job_count,
    overrides_from,
    positive_number,
    section,
    settings_from,
    whole_number,
)
from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.system.passwords import without_password

if TYPE_CHECKING:
    from sb3_ext.zoo.run_folder import RunSettings
    from sb3_ext.zoo.tuning.plan import Plan
    from sb3_ext.zoo.tuning.search import Candidate
    from sb3_ext.zoo.tuning.study import Study

# Scores are comparable only if these flags and the config stay the same, so a continued study must repeat them.
_STUDY_FLAGS = (
    "env",
    "stock",
    "n_timesteps",
    "trial_seconds",
    "n_seeds",
    "n_evaluations",
    "eval_episodes",
    "n_eval_envs",
    "eval_env_kwargs",
    "max_episode_steps",
)
_IGNORED_FLAGS = (("--eval-freq",), ("--save-freq",), ("--log-interval",), ("-tb", "--tensorboard-log"))
_IGNORED_SWITCHES = (("-uuid", "--uuid"), ("--save-replay-buffer",))
_COUNT: dict[str, Any] = {"type": positive_number, "metavar": "N"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``tune``, which are RL Zoo's where it has them."""
    parser.usage = "%(prog)s --env ENV [--algo ALGO] [options]"
    _add_search_arguments(parser)
    add_run_arguments(parser, steps_help="the number of env steps that a trial trains for (default: the config's n_timesteps)")
    add = section(parser, "evaluation").add_argument
    add(
        "--n-evaluations",
        default=4,
        help="how often a trial is evaluated on each seed, the final evaluation included. The pruner acts on the earlier ones "
        "(default: %(default)s)",
        **_COUNT,
    )
    add("--eval-episodes", default=10, help="the number of episodes in each evaluation (default: %(default)s)", **_COUNT)
    add = section(parser, "logging").add_argument
    add("--optimization-log-path", type=Path, metavar="DIR", help="keep each trial's logs and models under DIR/trial_<n>")
    add("--no-optim-plots", action="store_true", help="do not draw history.png and importance.png")
    # RL Zoo's -optimize accepts these flags too, and ignores them.
    for names in (*_IGNORED_FLAGS, *_IGNORED_SWITCHES):
        nargs = 0 if names in _IGNORED_SWITCHES else None
        parser.add_argument(*names, dest="idle", action=_WarnAndIgnore, nargs=nargs, help=argparse.SUPPRESS)


def _add_search_arguments(parser: argparse.ArgumentParser) -> None:
    group = section(parser, "search")
    add = group.add_argument
    add(
        "--n-trials",
        default=40,
        help="the number of trials in the whole study, over all jobs and restarts (default: %(default)s)",
        **_COUNT,
    )
    add("--max-total-trials", help="RL Zoo's name for --n-trials; it wins if both are given", **_COUNT)
    add(
        "--trial-seconds",
        type=_seconds,
        metavar="S",
        help="train for S seconds on each seed, with -n only as a limit, to find the settings that learn fastest in wall time",
    )
    add(
        "--n-seeds", default=1, help="train each trial on N seeds, and score it by their mean (default: %(default)s)", **_COUNT
    )
    add("--sampler", choices=("tpe", "random"), default="tpe", help="Optuna's sampler (default: %(default)s)")
    add(
        "--pruner",
        choices=("median", "halving", "none"),
        default="median",
        help="Optuna's pruner, which stops unpromising trials early (default: %(default)s)",
    )
    add(
        "--n-startup-trials",
        type=whole_number,
        default=10,
        metavar="N",
        help="sample the first N trials at random, and start median pruning only after them (default: %(default)s)",
    )
    add("--n-finalists", default=3, help="the number of best trials to rerun at the end (default: %(default)s)", **_COUNT)
    add("--n-final-seeds", default=3, help="the number of unseen seeds for those reruns (default: %(default)s)", **_COUNT)
    add_study_arguments(group)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


class _WarnAndIgnore(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option_string: str | None = None
    ) -> None:
        print(f"sb3-ext: warning: {option_string} has no effect on tuning.", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    """Validate the flags, and run the study to its budget. Whenever it stops early, print how to continue it."""
    if args.env is None:
        raise InputError("Pass --env, the env to tune on.")
    if args.n_startup_trials < 0:
        raise InputError(f"--n-startup-trials must be at least 0, not {args.n_startup_trials}.")
    n_jobs = job_count(args)
    check_writable("-f", args.log_folder, is_folder=True)
    if args.storage and "://" not in args.storage:
        check_writable("--storage", without_password(args.storage))
    from sb3_ext.system.pool import start_importing

    start_importing(["sb3_ext.zoo.tuning.trial"])
    from sb3_ext.zoo.core_plan import share_of_cores
    from sb3_ext.zoo.tuning.search import StudyStoppedError, TrialCrashedError
    from sb3_ext.zoo.tuning.storage import StudyPlace
    from sb3_ext.zoo.tuning.study import Strategy, Study

    with as_input_errors():
        settings = replace(settings_from(args), eval_freq=-1, save_freq=-1, n_jobs=n_jobs)
        if settings.given_threads is None and n_jobs > 1:
            settings = replace(settings, num_threads=share_of_cores(settings))
        plan = _plan(args, settings)
    place = StudyPlace.of(args.log_folder, settings, args.study_name, args.storage)
    try:
        with place.reporting_errors():
            with as_input_errors():
                place.check_storage()
                place.folder.mkdir(parents=True, exist_ok=True)
                study = Study(place, plan, Strategy(settings.seed, args.sampler, args.pruner, args.n_startup_trials))
            candidates = _search(args, study, settings, n_jobs)
            return _conclude(args, study, candidates)
    except StudyStoppedError as stop:
        print(f"Interrupted by {stop.stop_signal.name}. Continue with: {args.command_line}", file=sys.stderr)
        return 128 + stop.stop_signal
    except KeyboardInterrupt:
        print(f"Interrupted. Continue with: {args.command_line}", file=sys.stderr)
        raise
    except TrialCrashedError as error:
        print(f"{error} Once that is fixed, the same command continues it.", file=sys.stderr)
        return 1


def _plan(args: argparse.Namespace, settings: "RunSettings") -> "Plan":
    from stable_baselines3 import HerReplayBuffer

    from sb3_ext.envs.restoring import describe_env
    from sb3_ext.zoo.building import build_evaluation_env, prepare
    from sb3_ext.zoo.config import config_path, read_config
    from sb3_ext.zoo.core_plan import plan_cores
    from sb3_ext.zoo.search_space import fitted, space_for
    from sb3_ext.zoo.training import unsaved_model
    from sb3_ext.zoo.tuning.clock import ENDLESS_STEPS
    from sb3_ext.zoo.tuning.plan import Plan

    algorithm = prepare(settings)
    path = config_path(args.conf_file, settings.algo)
    endless = {} if args.trial_seconds is None else {"n_timesteps": ENDLESS_STEPS}
    budgeted = read_config(path, algorithm, settings.env, endless | overrides_from(args))
    given = overrides_from(argparse.Namespace(**{**vars(args), "n_timesteps": -1}))
    try:
        start = read_config(path, algorithm, settings.env, given)
    except InputError:  # The config has no n_timesteps of its own.
        start = budgeted
    budget = budgeted.values["n_timesteps"]
    fixed = list(given)
    if start.values.get("replay_buffer_class") is HerReplayBuffer and "learning_starts" not in start.search_space:
        fixed.append("learning_starts")  # HER cannot sample before an episode has ended.
    space = space_for(settings.algo, algorithm, start.search_space, fixed)
    if not space:
        raise InputError("Every setting is fixed, so there is nothing to search. Add a search_space to the config.")
    with unsaved_model(settings, budgeted) as (model, _):  # So that most mistakes show before the study is created.
        build_evaluation_env(settings, budgeted).close()
        episode_steps = describe_env(model.env).get("time limit")  # type: ignore[arg-type]
    if args.verbose >= 1:
        print(f"The starting config trains with {plan_cores(settings, budgeted)}")
    asked = {"algo": settings.algo, **{f"--{name.replace('_', '-')}": getattr(args, name) for name in _STUDY_FLAGS}}
    if args.vec_env == "vector":  # The other choices step the same envs, and give the same scores.
        asked["--vec-env"] = args.vec_env
    written = start.with_whole_numbers()
    asked |= {key: value for key, value in written.items() if args.conf_file or key in given}
    asked |= {f"search_space's {name}": dimension or "fixed" for name, dimension in start.search_space.items()}
    space = fitted(space, budget, start.values.get("n_rollouts") or start.values.get("n_envs", 1), episode_steps)
    return Plan(
        asked,
        settings.algo,
        settings.env,
        written,
        space,
        budget,
        args.n_seeds,
        args.n_evaluations,
        settings.seed,
        args.trial_seconds,
    )


def _search(args: argparse.Namespace, study: "Study", settings: "RunSettings", n_jobs: int) -> list["Candidate"]:
    """Run the trials and the reruns. If no trial is complete, there are no candidates."""
    from sb3_ext.cli.tune_output import StudyProgress
    from sb3_ext.system.pool import Pool
    from sb3_ext.system.signals import collected_signals
    from sb3_ext.zoo.tuning.report import write_table
    from sb3_ext.zoo.tuning.search import Search, ranked_trials
    from sb3_ext.zoo.tuning.trial import run_job

    n_trials = args.max_total_trials or args.n_trials
    with (
        collected_signals() as signals,
        closing(Pool(n_jobs, run_job)) as pool,
        closing(
            StudyProgress(study, n_trials, is_quiet=args.verbose < 1, has_bar=args.verbose >= 1 or args.progress)
        ) as progress,
    ):
        search = Search(study, pool, settings, signals)
        try:
            search.run_trials(n_trials, args.optimization_log_path, progress.show_trial)
        finally:
            write_table(study)
        return search.rerun(args.n_finalists, args.n_final_seeds, progress.show_reruns) if ranked_trials(study) else []


def _flags_to_repeat(args: argparse.Namespace) -> list[str]:
    """The flags that ``train`` needs beside ``best.yml``, since a config cannot hold them."""
    flags = ["--stock"] if args.stock else []
    if args.vec_env == "vector":
        flags += ["--vec-env", args.vec_env]
    if args.gym_packages:
        flags += ["--gym-packages", *args.gym_packages]
    if args.env_python:
        flags += ["--env-python", args.env_python]
    return flags


def _conclude(args: argparse.Namespace, study: "Study", candidates: list["Candidate"]) -> int:
    from sb3_ext.cli.tune_output import print_results
    from sb3_ext.zoo.tuning import report

    winner = max(candidates, key=lambda candidate: candidate.mean, default=None)  # The starting config wins a tie.
    if winner is None or None in winner.scores:
        what = "no trial was completed" if winner is None else "every finalist failed on some seed"
        print(f"sb3-ext: error: {what}; see {study.place.report}. Check the env, or narrow the search_space.", file=sys.stderr)
        return 1
    with as_input_errors():
        report.write_best(study, winner)
        if not args.no_optim_plots:
            report.draw_history(study)
            report.draw_importance(study)
    print_results(study, candidates, winner, with_tables=args.verbose >= 1, flags=_flags_to_repeat(args))
    return 0
