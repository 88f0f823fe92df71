"""Train algorithms on envs, each run into a new folder, or resume runs."""

import argparse

from sb3_ext.cli.train_arguments import add_arguments, each_run
from sb3_ext.cli.train_one import train_one
from sb3_ext.core.errors import InputError
from sb3_ext.distributed.ranks import is_launched

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    """One run trains in this process. Several are shared among jobs."""
    if args.resume is None and args.env is None:
        raise InputError("Pass --env to start a run, or --resume RUN to continue one.")
    from sb3_ext.zoo.run_search import run_paths_below

    runs = each_run(args)
    resumes_several = args.resume is not None and run_paths_below(args.resume) not in ([], [args.resume])
    if len(runs) == 1 and not resumes_several:
        return train_one(runs[0])
    if is_launched():
        raise InputError("Under torchrun the ranks train one run together. Pass one --algo, --env and --seed, or one run.")
    from sb3_ext.cli.train_several import resume_several, start_several

    return start_several(args, runs) if args.resume is None else resume_several(args)
